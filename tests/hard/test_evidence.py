import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import norm
from scipy import special, stats

import jmcmc as jm
from examples import model_evidence, several_modes

KEY = jax.random.key(0)


def assert_within_error(estimate, expected, largest_error):
    assert estimate.ok
    assert abs(estimate.value - expected) < 4 * estimate.stderr < 4 * largest_error


@pytest.mark.slow
def test_conjugate_regressions():
    for degree, estimate in model_evidence.main().items():
        assert_within_error(estimate, model_evidence.exact(degree), 0.15)


@pytest.mark.slow
def test_narrow_and_wide_modes():
    wide = (lambda key: 6 * jax.random.normal(key, (5,)), lambda x: norm.logpdf(x, 0, 6).sum())
    estimate = jm.log_normalizer(
        KEY,
        lambda x: several_modes.logdensity(x) + 7,
        [5.0] * 5,
        jm.Metropolis(),
        reference=wide,
        engine="scan",
    )
    assert_within_error(estimate, 7, 0.1)


@pytest.mark.slow
def test_ising_model_to_second_order():
    coins = (
        lambda key: 2 * jax.random.bernoulli(key, shape=(4, 4)) - 1,
        lambda spins: -16 * np.log(2),
    )

    def log_z(beta):
        def logdensity(s):
            return beta * (s * (jnp.roll(s, 1, 0) + jnp.roll(s, 1, 1))).sum()

        start = np.ones((4, 4), int)
        return jm.log_normalizer(
            KEY, logdensity, start, reference=coins, support=jm.discrete([-1, 1])
        )

    beta = jnp.float32(0.4)
    assert_within_error(log_z(beta), 14.561093, 0.02)
    assert_within_error(jm.derivative(log_z)(beta), 22.065864, 0.3)
    assert_within_error(jm.derivative(jm.derivative(log_z))(beta), 81.251523, 3)


def gamma_evidence(key, init=0.5, reach=40.0, claimed=40.0, offset=0.0):
    """Of x^3 exp(-x), against a uniform reference that also reaches off the support."""
    reach, claimed, offset = (np.float32([x]) for x in (reach, claimed, offset))
    reference = (
        lambda key: jax.random.uniform(key, (), minval=-10, maxval=jnp.sum(reach)),
        lambda x: jax.scipy.stats.uniform.logpdf(x, -10, claimed + 10).sum(),
    )

    def logdensity(x):
        return (3 * jnp.log(x) - x + offset).sum()

    options = {"reference": reference, "support": jm.positive}
    return jm.log_normalizer(
        key, logdensity, init, jm.Tempered(jm.Metropolis(), leap=False), **options
    )


@pytest.mark.slow
def test_error_bars_cover_at_their_stated_rate():
    truth, runs = special.gammaln(4), 80
    estimates = [gamma_evidence(jax.random.key(seed)) for seed in range(runs)]
    covered = sum(bool(low < truth < high) for low, high in (e.interval() for e in estimates))
    assert stats.binomtest(covered, runs, 0.95).pvalue > 1e-3
    scores = np.array([(e.value - truth) / e.stderr for e in estimates])
    assert abs(scores.mean()) < 4 / runs**0.5
    assert abs(scores.std() - 1.03) < 4 / (2 * runs) ** 0.5  # Student's t, with 31 degrees.


def test_carrying_on_after_the_density_has_changed():
    estimate = gamma_evidence(KEY, gamma_evidence(KEY), offset=-3000.0)
    assert estimate.result.state.count[0] == 2500
    assert_within_error(estimate, special.gammaln(4) - 3000, 0.02)


@pytest.mark.quick
@pytest.mark.parametrize("start", [0.5, 9.0])
def test_a_reference_that_misses_part_of_the_target_is_refused(start):
    with pytest.raises(jm.SamplingError, match="does not cover"):
        gamma_evidence(KEY, start, reach=8.0, claimed=8.0)


def test_a_reference_whose_draws_are_not_its_density_is_caught():
    with pytest.warns(jm.SamplingWarning, match="draws disagree"):
        assert not gamma_evidence(KEY, reach=20.0).ok
    with pytest.raises(jm.SamplingError, match="own log-density is not finite"):
        gamma_evidence(KEY, reach=60.0)


def test_refusals():
    normal = jax.random.normal, norm.logpdf
    with pytest.raises(TypeError, match="a pair"):
        jm.log_normalizer(KEY, norm.logpdf, 0.0, reference=None)
    with pytest.raises(ValueError, match="stop short"):
        jm.log_normalizer(KEY, norm.logpdf, 0.0, jm.Tempered(jm.HMC(), [1, 0.1]), reference=normal)
    with pytest.raises(ValueError, match="cannot heat"):
        jm.log_normalizer(KEY, norm.logpdf, 0.0, jm.Conditional(lambda k, x: x), reference=normal)
