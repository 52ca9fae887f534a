"""`jm.expectation` and `jm.relative_log_normalizer`."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.callbacks import require_callable
from jmcmc.core.errors import SamplingWarning
from jmcmc.core.pytree import PyTree, as_arrays, is_traced
from jmcmc.core.sampler import Sampler
from jmcmc.core.seal import frozen, seal
from jmcmc.core.staging import Staged, stage
from jmcmc.core.target import Target
from jmcmc.gradients import carry, reweight
from jmcmc.gradients.estimate import Estimate, as_inexact
from jmcmc.gradients.guard import guard
from jmcmc.gradients.jackknife import Jackknife
from jmcmc.gradients.jumps import Model
from jmcmc.gradients.transport import check_size
from jmcmc.run import health
from jmcmc.run.execute import run
from jmcmc.run.result import Result
from jmcmc.run.setup import Setup, prepare
from jmcmc.samplers import settings


def expectation(
    key: Any,
    f: Callable[[PyTree], PyTree],
    logdensity: Any,
    init: Any,
    sampler: Sampler | None = None,
    *,
    transport: bool = False,
    **options: Any,
) -> Estimate:
    """The mean of `f` under a density, with right derivatives of every order, in either mode.

    Parameters may reach `f`, `logdensity` and `support` by closure or as pytrees. The draws are
    frozen and reweighted, so nothing is differentiated through the sampler, and any sampler will
    do. A step in `f` or in the density must not move with the parameters.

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
    setup, finish = begin(key, logdensity, init, sampler, transport, **options)
    staged = stage(lambda x: _averageable(f(x), transport), setup.example)
    return reported(estimate_from(setup.start.kernel.target, staged, finish(), transport))


def relative_log_normalizer(
    key: Any,
    logdensity: Any,
    init: Any,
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
    setup, finish = begin(key, logdensity, init, sampler, transport, **options)
    return reported(estimate_from(setup.start.kernel.target, None, finish(), transport))


def estimate_from(
    target: Target, f: Staged | None, result: Result, transport: bool = False
) -> Estimate:
    """The mean of `f`, or with none the relative log Z, from a run's stored draws of `target`.

    `target` has the parameters' derivatives. `result` must have none: see `frozen`.
    """
    if f is None:
        jackknife = reweight.log_ratio(target, result.draws, transport)
    else:
        jackknife = reweight.average(target, f, result.draws, transport)
    jackknife, flaws = guard(jackknife, Model(target, f), result.draws, transport)
    if is_traced(invalid := result.failed(health.INVALID)):
        jackknife = _blanked(jackknife, invalid)
    state, statistics = seal((result.state, result.statistics), target)
    return Estimate.of(jackknife, result.replace(state=state, statistics=statistics), flaws)


def begin(
    key: Any,
    logdensity: Any,
    init: Any,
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
    mesh: Any = None,
    progress: bool | None = None,
) -> tuple[Setup, Callable[[], Result]]:
    """Check the arguments. The function that comes back does the sampling."""
    if logdensity is None:
        raise ValueError("An estimate weighs its draws by the logdensity, but got None. Give one.")
    if keep is not None or not store:
        raise ValueError(
            "An estimate weighs whole positions, so it takes neither keep= nor store=False. Save "
            "memory with thin=, or use jm.sample for a mean that needs no derivative."
        )
    earlier = getattr(init, "result", init)
    if isinstance(earlier, Result) and sampler is None:
        carry.refuse_stale_moves(earlier)
    setup = prepare(
        key, logdensity, earlier, sampler, support, chains, warmup, engine, mesh, checkpoint
    )
    count = setup.chains * settings.whole(draws, "draws")
    if not 2 <= count < 2**31:
        raise ValueError(f"An estimate needs from 2 to 2**31 draws in all, but got {count}.")
    if transport:
        pairs = setup.start.kernel.target.leaves(setup.example)
        sizes = [np.prod(s.free_shape(x.shape), dtype=int) for s, x in pairs if not s.is_discrete]
        check_size(sum(sizes), count)
    start = frozen(setup.start)
    if isinstance(earlier, Result) and support is not None:
        start = carry.follow_supports(start, earlier)
    # In a training loop, sorting each step's draws for R-hat would cost more than making them.
    setup = setup._replace(ranked=bool(setup.warmup) or not isinstance(earlier, Result))

    def finish() -> Result:
        result = run(setup._replace(start=start), draws, thin, None, True, progress)
        # A checkpoint may have left them on disk.
        return result.replace(draws=jax.tree.map(jnp.asarray, result.draws))

    return setup, finish


def _averageable(value: PyTree, transport: bool) -> PyTree:
    for leaf in jax.tree.leaves(as_arrays(value, "What f returns")):
        if transport and not jnp.issubdtype(leaf.dtype, jnp.inexact):
            raise TypeError(
                f"transport=True needs an f with no steps, but f returns {leaf.dtype}. Leave "
                "transport out, or return floats if f reads only discrete leaves."
            )
    return as_inexact(value, "f")


def _blanked(jackknife: Jackknife, invalid: jax.Array) -> Jackknife:
    """A product, so that derivatives are NaN too."""
    factor = jnp.where(invalid, np.nan, 1)
    return jackknife._replace(whole=jax.tree.map(lambda x: x * factor, jackknife.whole))


def reported(estimate: Estimate) -> Estimate:
    """`estimate`, after warning the caller's caller of any doubt that is known."""
    if not is_traced(estimate.ok) and not estimate.ok:
        warnings.warn(" ".join(frozen(estimate).problems), SamplingWarning, stacklevel=3)
    return estimate
