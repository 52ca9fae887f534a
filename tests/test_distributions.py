"""Ways to get a wrong distribution with clean diagnostics, and the right answer to each."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jmcmc as jm
from tests.checks import assert_mean, assert_moments, doubtful, key
from tests.contract_cases import GAMMA, SMOOTH, draw_b, scale_up, scale_up_density, shift


@pytest.mark.parametrize(
    "sampler", [jm.MetropolisHastings(scale_up, scale_up_density), jm.Metropolis(propose=shift)]
)
def test_users_proposals_get_the_hastings_correction_and_no_jacobian(sampler):
    result = jm.sample(key(), GAMMA.logdensity, 1, sampler, support=jm.positive, draws=20_000)
    assert_moments(result.draws, 3, 3**0.5)


def test_an_off_centre_independence_proposal():
    sampler = jm.Independence(
        lambda key: 1 + 2 * jax.random.normal(key), lambda x: stats.norm.logpdf(x, 1, 2)
    )
    assert_moments(jm.sample(key(), stats.norm.logpdf, 0.0, sampler, draws=5000).draws, 0, 1)


def test_the_density_is_never_evaluated_off_the_support():
    seen = []

    def logdensity(x):
        jax.debug.callback(seen.append, x)
        return -x

    sampler = jm.Metropolis(propose=shift)
    result = doubtful(key(), logdensity, 1.0, sampler, support=jm.positive, warmup=0, draws=50)
    assert len(seen) >= 200 and min(seen) > 0 and not result.info.accepted.all()


@pytest.mark.parametrize("by_coordinate", [False, True])
def test_blocks_never_use_a_stale_density(by_coordinate):
    def logdensity(p):
        return -(p["x"] ** 2 - 1.8 * p["x"] * p["y"] + p["y"] ** 2) / (2 * 0.19)

    blocks = jm.Metropolis() if by_coordinate else {"x": jm.Metropolis(), "y": jm.Metropolis()}
    draws = jm.sample(key(), logdensity, {"x": 0, "y": 0}, jm.Gibbs(blocks), thin=100).draws
    assert_moments(draws["x"], 0, 1, within=0.1)
    assert_mean(draws["x"] * draws["y"], 0.9, 0.12)


def test_a_bound_that_depends_on_another_block():
    def logdensity(p):
        return jnp.where(p["b"] < p["a"], -jnp.log(p["a"]), -np.inf)

    support = {"a": jm.interval(1, 3), "b": jm.positive}
    sampler = jm.Gibbs({"a": jm.Slice(), "b": jm.Metropolis()})
    draws = jm.sample(key(), logdensity, {"a": 2, "b": 1}, sampler, support=support, thin=20).draws
    assert_mean(draws["a"], 2, 0.06)
    assert_mean(draws["b"], 1, 0.06)


def test_a_narrow_nuts_block_beside_a_discrete_one():
    def logdensity(p):
        return stats.norm.logpdf(p["x"], 2, 1e-3) + p["k"] * np.log(3)

    sampler, support = jm.Gibbs({"x": jm.NUTS(), "k": jm.Enumerate()}), {"k": jm.integer(0, 1)}
    result = jm.sample(key(), logdensity, {"x": 0.0, "k": 0}, sampler, support=support, draws=3000)
    assert_moments(result.draws["x"], 2, 1e-3)
    assert_mean(result.draws["k"], 0.75, 0.03)
    assert list(result.acceptance) == ["x", "k"] and "x: NUTS" in result.summary()


def test_enumerate_gives_values_and_takes_entries_in_turn():
    def logdensity(p):
        return jnp.where(p["last"] == 299, 0.0, -1e3) + p["spins"][0] * p["spins"][1]

    init = {"value": 5, "last": 0, "bits": [False, False], "spins": [1, 1]}
    support = {
        "value": jm.discrete([5, 6, 7]),
        "last": jm.integer(0, 299),
        "spins": jm.discrete([-1, 1]),
    }
    result = jm.sample(key(), logdensity, init, support=support, draws=5000)
    draws = jax.device_get(result.draws)
    assert_mean(draws["value"][..., None] == [5, 6, 7], 1 / 3, 0.03)
    assert (draws["last"] == 299).all()
    assert_mean((draws["bits"] @ [1, 2])[..., None] == np.arange(4), 1 / 4, 0.03)
    assert_mean(draws["spins"].prod(-1), np.tanh(1), 0.04)
    assert result.ok, "a value that is certain is no fault"


def test_a_conditional_that_disagrees_with_the_density_is_caught():
    def sampler(centre, sd):
        def draw(key, p):
            return p["a"] + centre + sd * (draw_b(key, p) - p["a"])

        return jm.Gibbs({"a": jm.Metropolis(), "b": jm.Conditional(draw)})

    model = key(), SMOOTH.logdensity, {"a": 1.0, "b": [0.0, 0.0]}
    jm.testing.check_conditionals(*model, sampler(*jnp.array([0, 1.0])), support=SMOOTH.support)
    for bug in jnp.array([[0.1, 1], [0, 1.15]]):
        with pytest.raises(AssertionError, match="block b disagrees"):
            jm.testing.check_conditionals(*model, sampler(*bug), support=SMOOTH.support)
    with pytest.warns(jm.SamplingWarning, match="block b disagrees"):
        assert not jm.sample(*model, sampler(0.0, 2.0), support=SMOOTH.support).ok


def test_conditionals_need_no_density():
    def given(other):
        return jm.Conditional(lambda key, p: 1 + p[other] / 2 + 0.75**0.5 * jax.random.normal(key))

    sampler = jm.Gibbs({"x": given("y"), "y": given("x")})
    result = jm.sample(key(), None, {"x": 0, "y": 0}, sampler, draws=3000)
    assert_moments(result.draws["x"], 2, 1)


@pytest.mark.parametrize(
    "sampler, message",
    [
        (jm.Metropolis(propose=scale_up), "not leave its target invariant"),
        (
            jm.MetropolisHastings(scale_up, lambda to, given: scale_up_density(given, to)),
            "not leave its target invariant",
        ),
        (jm.Metropolis(propose=lambda key, x: x), "never moved x"),
    ],
)
def test_the_invariance_test_catches_planted_bugs(sampler, message):
    with pytest.raises(AssertionError, match=message):
        kernel = jm.kernel(GAMMA.logdensity, sampler, GAMMA.support)
        jm.testing.check_invariance(key(), kernel, GAMMA.exact)


def test_chains_from_one_start_move_independently():
    result = doubtful(key(), stats.norm.logpdf, 0.0, jm.Metropolis(0.01), chains=64, warmup=0)
    correlations = np.corrcoef(np.diff(result.draws, axis=1)) - np.eye(64)
    assert abs(correlations).max() < 5 / np.sqrt(999)


def test_a_move_with_probability_1e_20_is_never_accepted_in_1e8_tries():
    sampler = jm.RatioMetropolis(lambda key, x: (x + 1, np.log(1e-20)))
    result = doubtful(key(), None, 0, sampler, chains=16, warmup=0, draws=10, thin=625_000)
    assert (result.state.count == 6_250_000).all() and (result.draws == 0).all()
    assert any("accepted nothing" in problem for problem in result.problems)
