"""`jm.sample` and `jm.warmup`."""

import os
import warnings
from collections.abc import Callable, Sequence

import jax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jmcmc.core.errors import SamplingWarning
from jmcmc.core.kernel import Kernel
from jmcmc.core.sampler import Sampler
from jmcmc.core.state import State
from jmcmc.pytree import PyTree, is_traced
from jmcmc.results.result import Result
from jmcmc.run import thinning
from jmcmc.run.execute import run
from jmcmc.run.plan import Chosen
from jmcmc.run.progress import Interrupted
from jmcmc.run.setup import prepare
from jmcmc.tracing.scans import stable_scan

# `jm.warmup` takes this many draws too, to check what it returns.
_TRIAL_DRAWS = 32


@stable_scan()
def sample(
    key: ArrayLike,
    logdensity: Callable[[PyTree], ArrayLike] | None,
    init: PyTree,
    sampler: Sampler | None = None,
    *,
    support: PyTree = None,
    chains: int | None = None,
    warmup: int | None = None,
    draws: int = 1000,
    ess: int | None = None,
    thin: int | None = None,
    keep: Callable[[PyTree], PyTree] | None = None,
    store: bool = True,
    engine: str = "auto",
    checkpoint: str | os.PathLike[str] | None = None,
    mesh: Mesh | Sequence[jax.Device] | None = None,
    progress: bool | None = None,
) -> Result:
    """Tune a sampler, draw from a density, and check the draws. Works under `jit` and `vmap`.

    After warm-up, Ctrl-C returns the draws so far, with a warning.

    Args:
        key: a JAX key.
        logdensity: position -> scalar, up to a constant. `None` if no sampler needs it.
        init: one position, which is any pytree; or `key -> position`, called for each chain; or an
            earlier `Result`, whose positions, tuning, `keep` and step count are carried on.
        sampler: left out, one is chosen from the supports and the density.
        support: a prefix of the position's tree, such as `{"tau": jm.positive}`.
        chains: 4, or as many as the earlier run had.
        warmup: steps of tuning, which are not recorded. Left out, the sampler chooses.
        draws: how many to record in each chain.
        ess: go on past `draws` until every bulk and tail effective sample size reaches this. At 100
            times as many draws in all, the run gives up and is not `ok`. Not under `jit` or `vmap`.
        thin: steps for each recorded draw. Left out with `sampler` and `ess`, draws that mixed too
            slowly are made again with more, up to 64 and within a budget of operations. Carrying
            on keeps that choice. Otherwise it is 1.
        keep: position -> pytree, to record in place of the position.
        store: `False` keeps running statistics only, in constant memory.
        engine: `"auto"`, `"scan"` or `"fused"`.
        checkpoint: a folder to save the run in. The same call then carries on from what is saved,
            and a larger `draws` extends it. `jm.load` opens it.
        mesh: a `jax.sharding.Mesh`, or a list of devices, to share the chains between. Left out,
            all devices.
        progress: left out, a bar appears in a terminal or notebook if the run is slow.

    Raises:
        SamplingError: the draws are known to be invalid. Its `result` holds them.
        CheckpointError: the folder holds another run or something else, is damaged, or is in use.

    Warns:
        SamplingWarning: the draws are in doubt, and `result.ok` is false.

    >>> result = sample(jax.random.key(0), lambda x: 2 * jnp.log(x) - x, 1.0, support=jm.positive)
    >>> result.ok, round(float(result.mean))
    (True, 3)
    """
    setup = prepare(key, logdensity, init, sampler, support, chains, warmup, engine, mesh)
    if keep is None and isinstance(init, Result):
        keep = init.keep
    steps = _default_thin(init, sampler, ess) if thin is None else thin
    try:
        result = run(setup, draws, steps, keep, store, progress, checkpoint, ess)
    except Interrupted as interruption:
        result = interruption.result
    if not is_traced(result.checks) and not result.ok:
        warnings.warn(" ".join(result.problems), SamplingWarning, stacklevel=2)
    return result


def _default_thin(init: PyTree, sampler: Sampler | None, ess: int | None) -> int | Chosen:
    earlier = getattr(init, "result", init)
    if not isinstance(earlier, Result) or earlier.request is None:  # Then it is tuned afresh.
        return Chosen(1, may_grow=True) if sampler is None and ess is None else 1
    if sampler is None and thinning.was_chosen(earlier):
        return Chosen(earlier.thin if is_traced(earlier.thin) else int(earlier.thin), False)
    return 1


@stable_scan()
def warmup(
    key: ArrayLike,
    logdensity: Callable[[PyTree], ArrayLike] | None,
    init: PyTree,
    sampler: Sampler | None = None,
    *,
    support: PyTree = None,
    chains: int | None = None,
    warmup: int | None = None,
    engine: str = "auto",
    mesh: Mesh | Sequence[jax.Device] | None = None,
    progress: bool | None = None,
) -> tuple[Kernel, State]:
    """The tuned kernel, and the states of all chains with a leading chain axis.

    The arguments are those of `jm.sample`. It raises as that does, but judging the draws that you
    go on to make is up to you: see `jm.diagnostics`.
    """
    setup = prepare(key, logdensity, init, sampler, support, chains, warmup, engine, mesh)
    result = run(setup, _TRIAL_DRAWS, progress=progress)
    return result.kernel, result.state
