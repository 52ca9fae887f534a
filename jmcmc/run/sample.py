"""`jm.sample` and `jm.warmup`."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc import diagnostics
from jmcmc.core import blackbox
from jmcmc.core.callbacks import require_callable
from jmcmc.core.errors import SamplingError, SamplingWarning
from jmcmc.core.kernel import Kernel
from jmcmc.core.pytree import PyTree, as_arrays, is_float, is_traced, namespace
from jmcmc.core.sampler import Sampler
from jmcmc.core.seal import frozen, sealed
from jmcmc.core.staging import Staged, stage
from jmcmc.core.state import Fault, State
from jmcmc.core.target import float_dtype
from jmcmc.engines import Engine
from jmcmc.run import coding, draw, health, probes
from jmcmc.run import progress as progress_bar
from jmcmc.run.result import Layout, Result
from jmcmc.run.setup import Setup, Start, prepare
from jmcmc.run.warmup import place, warm_up
from jmcmc.samplers import settings

# `jm.warmup` takes this many draws too, to check what it returns.
_TRIAL_DRAWS = 32


def sample(
    key: Any,
    logdensity: Any,
    init: Any,
    sampler: Sampler | None = None,
    *,
    support: PyTree = None,
    chains: int | None = None,
    warmup: int | None = None,
    draws: int = 1000,
    thin: int = 1,
    keep: Callable[[PyTree], PyTree] | None = None,
    store: bool = True,
    engine: str = "auto",
    progress: bool | None = None,
) -> Result:
    """Tune a sampler, draw from a density, and check the draws. Works under `jit` and `vmap`.

    Args:
        key: a JAX key.
        logdensity: position -> scalar, up to a constant. `None` if no sampler needs it.
        init: one position, which is any pytree; or `key -> position`, called for each chain; or an
            earlier `Result`, whose positions, tuning and step count are carried on.
        sampler: left out, one is chosen from the supports and the density.
        support: a prefix of the position's tree, such as `{"tau": jm.positive}`.
        chains: 4, or as many as the earlier run had.
        warmup: steps of tuning, which are not recorded. Left out, the sampler chooses.
        draws: how many to record in each chain.
        thin: steps for each recorded draw.
        keep: position -> pytree, to record in place of the position.
        store: `False` keeps running statistics only, in constant memory.
        engine: `"auto"`, `"scan"` or `"fused"`.
        progress: left out, a bar appears in a terminal or notebook if the run is slow.

    Raises:
        SamplingError: the draws are known to be invalid. Its `result` holds them.

    Warns:
        SamplingWarning: the draws are in doubt, and `result.ok` is false.

    >>> result = sample(jax.random.key(0), lambda x: 2 * jnp.log(x) - x, 1.0, support=jm.positive)
    >>> result.ok, round(float(result.mean))
    (True, 3)
    """
    setup = prepare(key, logdensity, init, sampler, support, chains, warmup, engine)
    result = run(setup, draws, thin, keep, store, progress)
    if not is_traced(result.checks) and not result.ok:
        warnings.warn(" ".join(result.problems), SamplingWarning, stacklevel=2)
    return result


def warmup(
    key: Any,
    logdensity: Any,
    init: Any,
    sampler: Sampler | None = None,
    *,
    support: PyTree = None,
    chains: int | None = None,
    warmup: int | None = None,
    engine: str = "auto",
    progress: bool | None = None,
) -> tuple[Kernel, State]:
    """The tuned kernel, and the states of all chains with a leading chain axis.

    The arguments are those of `jm.sample`. It raises as that does, but judging the draws that you
    go on to make is up to you: see `jm.diagnostics`.
    """
    setup = prepare(key, logdensity, init, sampler, support, chains, warmup, engine)
    result = run(setup, _TRIAL_DRAWS, 1, None, True, progress)
    return result.kernel, result.state


def run(
    setup: Setup, draws: int, thin: int, keep: Any, store: bool, progress: bool | None
) -> Result:
    """The checked result of a run. Raises if it is invalid and that can be known."""
    draws, thin = settings.whole(draws, "draws"), settings.whole(thin, "thin")
    if setup.warmup + draws * thin >= 2**32 - 1:
        raise ValueError(f"A chain takes under 2**32 steps, but got {draws * thin}. Add chains.")
    if keep is not None:
        require_callable(keep, "keep")
    setup, keep, decode = coding.encode(setup, keep)
    shape = setup.example
    if keep is not None:
        keep = stage(lambda x, keep=keep: as_arrays(keep(x), "What keep returns"), setup.example)
        shape = keep.shape()
        if not sum(leaf.size for leaf in jax.tree.leaves(shape)):
            raise ValueError("keep must return at least one number.")
    pieces = functools.partial(
        progress_bar.pieces_for, setup.start.kernel, setup.example, setup.chains
    )
    plan = draw.make_plan(
        shape, setup.chains, draws, thin, store, pieces(draws * thin, bool(progress))
    )
    stepwise = pieces(setup.warmup, bool(progress)) > 1
    if not stepwise and plan.capacity == draws and not progress:
        progress = False
    # Under a trace the calls come later, and a black box's failure is raised through XLA.
    eager = not is_traced((setup.start, keep, jnp.zeros(())))
    with blackbox.watching(blackbox.boxes_in(setup.start.kernel) if eager else set()) as watch:
        body = functools.partial(_run, setup, plan, stepwise, progress, watch)
        result = sealed(body, setup.start, keep)
    # Under `grad` alone the verdicts are known, and must still raise or warn.
    result = result.replace(checks=frozen(result.checks))
    if is_traced(result.checks) or not result.failed(health.INVALID):
        return decode(result)
    if setup.engine == "auto" and any(
        c.topic == "MISTRANSLATED" and c.failed for c in result.checks
    ):
        result = run(setup._replace(engine="scan"), draws, thin, keep, store, progress)
        return decode(result).replace(engine=Engine("scan", "the fused engine disagreed with JAX"))
    raise SamplingError(" ".join(result.sentences(health.INVALID)), decode(result))


def _run(
    setup: Setup,
    plan: draw.Plan,
    stepwise: bool,
    progress: bool | None,
    watch: blackbox.Watch,
    start: Start,
    keep: Staged | None,
) -> Result:
    rehearsal = None
    if is_traced((start, keep, jnp.zeros(()))):
        progress = False
    elif plan.store:
        shape = setup.chains, plan.draws, sum(leaf.size for leaf in jax.tree.leaves(plan.shape))
        precision = float_dtype(plan.shape), jax.enable_x64.value
        rehearsal = draw.rehearse_summary(shape, *precision, setup.ranked)
    with progress_bar.bar(setup.warmup + plan.draws * plan.thin, progress) as report:
        warm, placing = warm_up(setup, start, stepwise, watch.checking(report))
        drawn, engine = draw.draw(
            warm.kernel, keep, start.key, warm.states, plan, setup.engine, report, watch.has_failed
        )
    if watch.has_failed(drawn):
        watch.raise_failure(_partial_result(warm.kernel, drawn, engine, plan))

    faults = warm.faults | start.faults
    if engine == "fused" and drawn.states.logdensity is not None:
        again, _ = place(placing, drawn.states.position, start.steps_taken, drawn.states.memory)
        faults = _with_mistranslation(faults, drawn.states.logdensity, again.states.logdensity)
    anchor = None
    if setup.chains >= diagnostics.MANY_CHAINS:
        anchor = jax.tree.leaves(warm.anchor if keep is None else _keep_all(keep, warm.anchor))
    if rehearsal:
        rehearsal.result()
    statistics = draw.summarise(drawn, anchor, setup.ranked)
    evidence = health.Evidence(
        warm.kernel,
        setup.example,
        drawn.states,
        drawn.tally,
        statistics,
        [warm.anchor, warm.states.position, drawn.states.position],
        faults,
        warm.restarted,
        _continuous(warm.kernel, setup.example, plan.shape, keep),
        plan.draws * plan.thin,
    )
    draws, info, logdensity = drawn.records or (None, None, None)
    result = Result(
        draws,
        info,
        logdensity,
        warm.kernel,
        drawn.states,
        engine,
        statistics,
        drawn.tally,
        health.assess(evidence),
        Layout.of(plan.shape),
        plan.draws,
    )
    if is_traced(result.checks):
        return _blanked(result)
    return probes.follow_up(result, placing, start.key)


def _partial_result(
    kernel: Kernel, drawn: draw.Drawn, engine: Engine, plan: draw.Plan
) -> Result | None:
    """What was drawn before a black box failed, if anything was."""
    drawn, count = draw.before_failure(drawn)
    if not count:
        return None
    text = "The run stopped early, because the black box failed."
    checks = (health.Check(np.True_, {}, "black box", health.INVALID, sentence=text),)
    parts = kernel, drawn.states, engine, draw.summarise(drawn, None), drawn.tally, checks
    return Result(*drawn.records, *parts, Layout.of(plan.shape), count)  # type: ignore[call-arg]


@jax.jit
def _keep_all(keep: Staged, positions: PyTree) -> PyTree:
    return jax.vmap(keep)(positions)


def _with_mistranslation(faults: Any, fused: Any, plain: Any) -> Any:
    """Rounding can upset an ill-conditioned density at a point or two, but not at many."""
    xp = namespace((faults, fused, plain))
    faults, fused, plain = map(xp.asarray, (faults, fused, plain))
    with np.errstate(invalid="ignore"):
        agree = abs(fused - plain) <= 0.02 + 1e3 * np.finfo(plain.dtype).eps * abs(plain)
    wrong = ~agree & (xp.isfinite(fused) | xp.isfinite(plain))
    return faults | (wrong & (wrong.mean() > 0.1)) * np.uint16(Fault.MISTRANSLATED)


def _continuous(kernel: Kernel, example: PyTree, shape: PyTree, keep: Any) -> np.ndarray:
    if keep is not None:
        return np.zeros(sum(leaf.size for leaf in jax.tree.leaves(shape)), bool)
    pairs = kernel.target.leaves(example)
    return np.concatenate([np.full(leaf.size, not support.is_discrete) for support, leaf in pairs])


def _blanked(result: Result) -> Result:
    """Under a trace nothing can raise, so invalid floating-point draws become NaN."""
    invalid = result.failed(health.INVALID)
    draws, statistics = jax.tree.map(
        lambda x: jnp.where(invalid, np.nan, x) if is_float(x) else x,
        (result.draws, result.statistics),
    )
    return result.replace(draws=draws, statistics=statistics)
