"""`jm.log_normalizer`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.core import random, settings
from jmcmc.core.check import DOUBTFUL, INVALID, check
from jmcmc.core.errors import SamplingError
from jmcmc.core.kernel import Kernel
from jmcmc.core.sampler import Sampler, blank_info
from jmcmc.core.state import State
from jmcmc.core.target import Target
from jmcmc.gradients import bridges
from jmcmc.gradients.estimate import Estimate, reported
from jmcmc.gradients.expectation import begin, estimate_from
from jmcmc.pytree import PyTree, is_traced, select, take
from jmcmc.results.result import Result
from jmcmc.run.default import default_sampler
from jmcmc.run.setup import prepare
from jmcmc.samplers.conditional import MISMATCH_LIMIT, Conditional, ConditionalTest, Flows, mismatch
from jmcmc.samplers.tempering.reference import Reference
from jmcmc.samplers.tempering.tempered import Tempered
from jmcmc.tracing.no_gradients import stop_gradients
from jmcmc.tracing.scans import stable_scan

_TEST_CHAINS, _TEST_STEPS = 32, 256
_UNCOVERED = (
    "The reference does not cover the target: its log-density is not finite at {share:.2%} of the "
    "target's draws. Use a reference that is positive wherever the target is, such as the prior."
)
_MISMATCH = (
    "The reference's draws disagree with its log-density, by {score:.0f} standard errors. They "
    "must be one distribution, whose log-density is -inf wherever it never draws."
)


@stable_scan()
def log_normalizer(
    key: ArrayLike,
    logdensity: Callable[[PyTree], ArrayLike] | None,
    init: PyTree,
    sampler: Sampler | None = None,
    *,
    reference: Any,
    transport: bool = False,
    **options: Any,
) -> Estimate:
    """log Z, the log of the integral or sum of `exp(logdensity)`: a model's log evidence.

    It tempers from `reference` to the target. Derivatives are those of
    `jm.relative_log_normalizer`, and `jm.derivative` gives them error bars.

    Args:
        key: a JAX key.
        logdensity: position -> scalar, with all the constants that Z should have.
        init: as for `jm.sample`. An earlier `Estimate` carries its chains on, with no warm-up.
        sampler: for each rung; or a `jm.Tempered`, to set its rungs. Left out, one is chosen.
        reference: a pair `(draw, logdensity)` for a normalised distribution that is positive
            wherever the target is, in the user's units. The prior will do, if it is proper.
        transport: as for `jm.expectation`.
        options: those of `jm.expectation`.

    Raises:
        SamplingError: the reference does not cover the target, or the draws are invalid.

    Warns:
        SamplingWarning: the estimate is in doubt, and its `ok` is false.

    >>> normal = jax.random.normal, jax.scipy.stats.norm.logpdf
    >>> log_z = log_normalizer(jax.random.key(0), lambda x: -x**4, 0.0, reference=normal)
    >>> round(float(log_z.value), 1)
    0.6
    """
    support, chains = options.get("support"), options.get("chains")
    plain = prepare(key, logdensity, init, sampler, support, chains, None, "auto")
    draws = settings.whole(options.get("draws", 1000), "draws")
    thin = settings.whole(options.get("thin", 1), "thin")
    if sampler is None:
        sampler = plain.start.kernel.sampler
        if getattr(sampler, "reference", None) is None:  # No ladder of this kind to carry on.
            sampler = default_sampler(plain.start.kernel.target, plain.example)
    tempered = _tempered(sampler, Reference.of(reference))
    bridged = bridges.Bridged(tempered, plain.chains, draws, thin)
    call = begin(key, logdensity, init, bridged, transport, **options)
    result = _checked(call.sample(), stop_gradients(call.setup.start.key), call.setup.example)

    estimate = estimate_from(call, None, result)
    whole, shifts = bridges.log_ratio(
        result.kernel.sampler.betas,  # type: ignore[attr-defined]
        result.state.memory.record,
        draws,
    )
    relative = estimate.jackknife
    total = relative._replace(whole=relative.whole + whole, shifts=relative.shifts + shifts)
    return reported(estimate.with_statistic(total))


def _tempered(sampler: Sampler, reference: Reference) -> Tempered:
    if not isinstance(sampler, Tempered):
        return Tempered(sampler, reference=reference)
    if sampler.betas is not None and sampler.reference is None:
        raise ValueError(
            "These rungs stop short of any reference. Give Tempered the same reference=, or give "
            "log_normalizer a sampler whose rungs are left to warm-up."
        )
    return sampler.replace(reference=reference)


def _checked(result: Result, key: jax.Array, example: PyTree) -> Result:
    """`result`, with verdicts on its reference. Raises if that is known to be unfit."""
    draw, logdensity = result.kernel.sampler.reference  # type: ignore[attr-defined]
    target = Target(logdensity, result.kernel.target.support)
    exact = Conditional(lambda key, _: draw(key)).bind(target, example)
    score = np.float32(0)
    if ConditionalTest().start(exact, target, example).settings():
        score = _mismatch(Kernel(target, exact), key, take(result.state.position, 0))
    share = result.state.memory.record.means["uncovered"].mean()
    checks = (
        check("uncovered", INVALID, share > 0, _UNCOVERED, share=share),
        check("reference", DOUBTFUL, score > MISMATCH_LIMIT, _MISMATCH, score=score),
    )
    result = result.replace(checks=result.checks + checks)
    if not is_traced(result.checks) and result.failed(INVALID):
        raise SamplingError(" ".join(result.sentences(INVALID)), result)
    return result


@jax.jit
def _mismatch(kernel: Kernel, key: jax.Array, position: PyTree) -> jax.Array:
    """By how many standard errors a `Conditional`'s draws disagree with its target."""
    sampler, target, test = kernel.sampler, kernel.target, ConditionalTest()
    state = State(position, target(position), jnp.zeros((), np.uint32), blank_info(sampler))

    def of_chain(chain: jax.Array) -> Flows:
        def step(number: jax.Array, flows: Flows) -> Flows:
            own = random.fold(random.fold(key, 0, random.MAX_CHAINS - 1), number, chain)
            moved = sampler.step(own, target, state)
            # A reference may reach beyond the support. Such draws are no evidence either way.
            return select(moved.info.accepted, test.probe(own, target, moved, flows), flows)

        return jax.lax.fori_loop(0, _TEST_STEPS, step, test.init(sampler, target, state))

    return mismatch(jax.vmap(of_chain)(jnp.arange(_TEST_CHAINS)))
