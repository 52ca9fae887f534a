"""The sampler of examples/barker.py works with every combinator, on both engines."""

import jax.numpy as jnp
import pytest

import jmcmc as jm
from examples.barker import Barker
from tests.checks import assert_mean, key
from tests.contract_cases import SMOOTH

BY_BLOCK = jm.Gibbs({"a": Barker(), "b": jm.Gibbs(Barker())})


@pytest.mark.parametrize("engine", [pytest.param("scan", marks=pytest.mark.slow), "fused"])
@pytest.mark.parametrize(
    "sampler",
    [
        jm.Mixture(BY_BLOCK, jm.Cycle(Barker(), times=2)),
        jm.Tempered(Barker(), 6, scans=2, leap=False),
    ],
    ids=["Mixture, Gibbs, Cycle", "Tempered"],
)
def test_it_is_tuned_and_right(sampler, engine):
    options = {"support": SMOOTH.support, "draws": 4000, "thin": 12, "engine": engine}
    result = jm.sample(key(), SMOOTH.logdensity, {"a": 1, "b": [0, 0]}, sampler, **options)
    assert result.ok and result.engine == engine
    assert_mean(result.draws["a"], 3, 0.2)
    assert_mean((result.draws["b"] - result.draws["a"][..., None]) ** 2, 1, 0.1)
    for rates in result.acceptance.values():
        assert rates.mean() == pytest.approx(0.55, abs=0.15)


def test_without_its_hastings_correction_it_is_caught():
    class Uncorrected(Barker):
        def offer(self, key, target, state, coordinates, log_correction):
            return super().offer(key, target, state, coordinates)

    kernel = jm.kernel(SMOOTH.logdensity, Uncorrected(0.7), SMOOTH.support)
    with pytest.raises(AssertionError, match="not leave its target invariant"):
        jm.testing.check_invariance(key(), kernel, SMOOTH.exact)


class Guided(jm.Sampler):
    """A walk that keeps its direction until it is rejected."""

    def init(self, target, state):
        return state.replace(memory=jnp.ones(()) if state.memory is None else state.memory)

    def step(self, key, target, state):
        position, logdensity = target.evaluate(state.position + state.memory, state.position)
        state = jm.accept(key, state, state.replace(position=position, logdensity=logdensity))
        return state.replace(memory=jnp.where(state.info.accepted, state.memory, -state.memory))


@pytest.mark.parametrize("sampler", [jm.Tempered(Guided(), [1, 0.5]), jm.Gibbs(Guided())])
def test_a_memory_that_a_combinator_would_lose_is_refused(sampler):
    with pytest.raises(ValueError, match=r"Guided keeps a state\.memory"):
        kernel = jm.kernel(lambda x: -(x**2), sampler)
        kernel(key(), kernel.init(0.0))
