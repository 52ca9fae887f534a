"""`jm.expectation` and `jm.relative_log_normalizer`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jmcmc.core import settings
from jmcmc.core.callbacks import require_callable
from jmcmc.core.check import INVALID
from jmcmc.core.sampler import Sampler
from jmcmc.gradients import carry, reweight, verdict
from jmcmc.gradients.estimate import Estimate, as_inexact, reported
from jmcmc.gradients.guard import guard
from jmcmc.gradients.jackknife import Jackknife
from jmcmc.gradients.lines import Integrand
from jmcmc.gradients.reach import Reach
from jmcmc.gradients.transport import Transported, transported
from jmcmc.pytree import PyTree, as_arrays, is_traced
from jmcmc.results.result import Result
from jmcmc.run.execute import run
from jmcmc.run.setup import Setup, prepare
from jmcmc.tracing.no_gradients import forbid_gradients, stop_gradients
from jmcmc.tracing.scans import stable_scan
from jmcmc.tracing.staging import Staged, stage


class Call(NamedTuple):
    """A call whose arguments are checked. `setup` has the derivatives, and `sample()` has none."""

    setup: Setup
    reach: Reach
    transport: Transported
    sample: Callable[[], Result]


@stable_scan()
def expectation(
    key: ArrayLike,
    f: Callable[[PyTree], PyTree],
    logdensity: Callable[[PyTree], ArrayLike] | None,
    init: PyTree,
    sampler: Sampler | None = None,
    *,
    transport: bool = False,
    **options: Any,
) -> Estimate:
    """The mean of `f` under a density, with right derivatives of every order, in either mode.

    Parameters may reach `f`, `logdensity` and `support` by closure or as pytrees. The draws are
    frozen and reweighted, so nothing is differentiated through the sampler, and any sampler will
    do. A derivative that this would get wrong, as across a step that moves, is refused.

    Args:
        key: a JAX key.
        f: position -> any pytree of numbers.
        logdensity: position -> scalar, up to a constant, which may depend on the parameters.
        init: as for `jm.sample`. An earlier `Estimate` carries its chains on, with no warm-up.
        sampler: as for `jm.sample`.
        transport: also move the draws with the parameters, which can cut a derivative's variance
            many times over. `f` and the density must have no steps at all in continuous leaves.
        options: those of `jm.sample`, except `keep` and `store=False`.

    Raises:
        SamplingError: the draws are known to be invalid. Under `jit`, the value is NaN.
        ValueError: a derivative is refused. Under `jit` or `vmap`, it is NaN.

    Warns:
        SamplingWarning: the estimate is in doubt, and its `ok` is false.

    >>> def mean(rate):  # of a Gamma(3, rate), which is 3 / rate
    ...     gamma = lambda x: 2 * jnp.log(x) - rate * x
    ...     key = jax.random.key(0)
    ...     return expectation(key, lambda x: x, gamma, 1.0, support=jm.positive).value
    >>> round(float(jax.grad(mean)(1.0)))
    -3
    """
    require_callable(f, "f")
    call = begin(key, logdensity, init, sampler, transport, **options)
    staged = stage(lambda x: _averageable(f(x), transport), call.setup.example)
    return reported(estimate_from(call, staged, call.sample()))


@stable_scan()
def relative_log_normalizer(
    key: ArrayLike,
    logdensity: Callable[[PyTree], ArrayLike] | None,
    init: PyTree,
    sampler: Sampler | None = None,
    *,
    transport: bool = False,
    **options: Any,
) -> Estimate:
    """log Z(θ) - log Z(θ₀), where θ₀ is θ held fixed: exactly 0, with the derivatives of log Z.

    That is all that maximum likelihood and empirical Bayes need, and it takes draws at θ₀ only.
    Values at two different θ₀ cannot be compared. The arguments are those of `jm.expectation`.

    >>> def log_z(sd):  # log sd, plus a constant
    ...     normal = lambda x: -(x / sd) ** 2 / 2
    ...     return relative_log_normalizer(jax.random.key(0), normal, 0.0).value
    >>> round(float(jax.grad(log_z)(0.5)))
    2
    """
    call = begin(key, logdensity, init, sampler, transport, **options)
    return reported(estimate_from(call, None, call.sample()))


def estimate_from(call: Call, f: Staged | None, result: Result) -> Estimate:
    """The mean of `f`, or with none the relative log Z, from the result of `call.sample()`."""
    target, draws, unseen = call.setup.start.kernel.target, result.draws, np.False_
    if f is None:
        jackknife = reweight.log_ratio(target, draws, call.transport)
    else:
        jackknife = reweight.average(target, f, draws, call.transport)
        unseen = verdict.unseen_event(target, f, call.setup.example, stop_gradients(jackknife))
    jackknife, flaws, differentiated = guard(
        jackknife, Integrand(target, f), call.reach, draws, bool(call.transport)
    )
    if is_traced(invalid := result.failed(INVALID)):
        jackknife = _blanked(jackknife, invalid)
    state, statistics = forbid_gradients((result.state, result.statistics), target)
    result = result.replace(state=state, statistics=statistics)
    hidden = np.True_ if f is None else differentiated
    return Estimate.of(jackknife, result, flaws | {"unseen": unseen}, hidden)


def begin(
    key: ArrayLike,
    logdensity: Callable[[PyTree], ArrayLike] | None,
    init: PyTree,
    sampler: Sampler | None,
    transport: bool,
    *,
    support: PyTree = None,
    chains: int | None = None,
    warmup: int | None = None,
    draws: int = 1000,
    thin: int = 1,
    keep: None = None,
    store: bool = True,
    engine: str = "auto",
    checkpoint: Any = None,
    mesh: Mesh | Sequence[jax.Device] | None = None,
    progress: bool | None = None,
) -> Call:
    """Check the arguments."""
    if logdensity is None:
        raise ValueError("An estimate weighs its draws by the logdensity, but got None. Give one.")
    if keep is not None or not store:
        raise ValueError(
            "An estimate weighs whole positions, so it takes neither keep= nor store=False. Save "
            "memory with thin=, or use jm.sample for a mean that needs no derivative."
        )
    earlier = init.result if isinstance(init, Estimate) else init
    if isinstance(earlier, Result) and sampler is None:
        carry.refuse_stale_moves(earlier)
    setup = prepare(key, logdensity, earlier, sampler, support, chains, warmup, engine, mesh)
    count = setup.chains * settings.whole(draws, "draws")
    if not 2 <= count < 2**31:
        raise ValueError(f"An estimate needs from 2 to 2**31 draws in all, but got {count}.")
    kernel = setup.start.kernel
    moved = transported(kernel, setup.example, count) if transport else ()
    # An earlier estimate has answered for its own start.
    starts = None if isinstance(init, Estimate) else setup.start.positions
    start = stop_gradients(setup.start)
    if isinstance(earlier, Result) and support is not None:
        start = carry.follow_supports(start, earlier)
    # In a training loop, sorting each step's draws for R-hat would cost more than making them.
    setup = setup._replace(ranked=bool(setup.warmup) or not isinstance(earlier, Result))

    def sample() -> Result:
        result = run(
            setup._replace(start=start), draws, thin, progress=progress, checkpoint=checkpoint
        )
        # A checkpoint may have left them on disk.
        return result.replace(draws=jax.tree.map(jnp.asarray, result.draws))

    return Call(setup, Reach.of(kernel, setup.example, starts), moved, sample)


def _averageable(value: PyTree, transport: bool) -> PyTree:
    for leaf in jax.tree.leaves(as_arrays(value, "What f returns")):
        if transport and not jnp.issubdtype(leaf.dtype, jnp.inexact):
            raise TypeError(
                f"transport=True needs an f with no steps, but f returns {leaf.dtype}. Leave "
                "transport out, or return floats if f reads only discrete leaves."
            )
    return as_inexact(value, "f")


def _blanked(jackknife: Jackknife, invalid: ArrayLike) -> Jackknife:
    """A product, so that derivatives are NaN too."""
    factor = jnp.where(invalid, np.nan, 1)
    return jackknife._replace(whole=jax.tree.map(lambda x: x * factor, jackknife.whole))
