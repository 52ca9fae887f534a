"""Values that are not finite, and precision that runs out."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy import stats

import jmcmc as jm
from jmcmc.tracing.nan_gradients import dropping_nan_terms
from tests.checks import assert_moments, doubtful, key


def test_a_start_with_no_finite_density_is_an_error():
    def sample(data, init):
        return jm.sample(key(), lambda x: stats.expon.logpdf(data, x).sum(), init, jm.Metropolis())

    with pytest.raises(ValueError, match=r"chain 0 has log-density -inf, at x = 5"):
        sample(np.array([1.0, 2.0]), 5.0)
    with pytest.raises(ValueError, match=r"data of shape \(2,\) holds NaN"):
        sample(np.array([1.0, np.nan]), 0.0)


@pytest.mark.parametrize("sampler", [None, jm.Gibbs({"a": jm.Slice(), ("b", "c"): jm.NUTS()})])
def test_a_start_with_no_gradient_is_left_behind(sampler):
    def logdensity(p):
        return -(p["a"] ** 2) - jnp.sqrt(p["b"] ** 2) - p["c"] ** 2

    start = {"a": 0.0, "b": 0.0, "c": 0.0}
    assert_moments(doubtful(key(), logdensity, start, sampler, draws=8000).draws["b"], 0, 2**0.5)
    with pytest.raises(ValueError, match=r"gradient that is not finite, in b,"):
        jm.kernel(logdensity, jm.HMC(0.1, 3)).init(start)


TRIALS = np.arange(12.0)
SHOCKED = (np.random.default_rng(0).random((40, 12)) < 0.8**TRIALS).astype(float)


def learning(p):
    """At the first trial a shock is certain, where JAX's gradient is NaN."""
    return stats.bernoulli.logpmf(SHOCKED, p**TRIALS).sum()


def test_nan_from_a_branch_that_is_not_taken_is_left_out_of_the_gradient():
    def without_that_branch(p):
        return stats.bernoulli.logpmf(SHOCKED[:, 1:], p ** TRIALS[1:]).sum()

    assert np.isnan(jax.grad(learning)(0.7))
    exact = float(jax.grad(without_that_branch)(0.7))
    assert jax.grad(dropping_nan_terms(learning))(0.7) == pytest.approx(exact, rel=1e-5)

    grid = np.linspace(0.6, 0.95, 2000)
    weights = jax.nn.softmax(jax.vmap(learning)(grid))
    mean = weights @ grid
    result = jm.sample(key(), learning, 0.5, support=jm.interval(0, 1))
    assert_moments(result.draws, mean, (weights @ (grid - mean) ** 2) ** 0.5)
    assert result.ess > 1500, "with no force at all it would be a random walk"
    assert jax.jit(lambda earlier: jm.sample(key(1), learning, earlier))(result).ok
    assert np.isfinite(result.kernel.init(0.5).cache.gradient).all()


@pytest.mark.parametrize("sampler", [None, jm.Metropolis(), jm.Slice()])
def test_nan_proposals_are_rejected_counted_and_located(sampler):
    with pytest.warns(jm.SamplingWarning, match=r"NaN in [\d,]+ steps .* at x = -\d"):
        result = jm.sample(key(), lambda x: jnp.log(x) - x, 1.0, sampler, draws=20_000)
    assert_moments(result.draws, 2, 2**0.5)


@pytest.mark.parametrize("sampler", [jm.HMC(), jm.NUTS()])
def test_a_gradient_that_is_nan_on_half_the_line_does_not_halve_the_target(sampler):
    def logdensity(x):
        return -(x**2) / 2 + jnp.where(x < 0, 0.0, 0 * jnp.sqrt(x))

    assert np.isnan(jax.grad(logdensity)(-1.0))
    assert_moments(doubtful(key(), logdensity, 1.0, sampler, draws=10_000).draws, 0, 1)


@pytest.mark.parametrize("sampler", [None, jm.Slice()])
def test_plus_infinity_is_an_error_that_keeps_the_draws(sampler):
    with pytest.raises(jm.SamplingError, match=r"\+inf") as error:
        jm.sample(key(), lambda x: jnp.where(x > 2, np.inf, -(x**2) / 2), 0.0, sampler)
    assert error.value.result.draws.shape == (4, 1000) and not error.value.result.ok


@pytest.mark.parametrize("sampler", [None, jm.Metropolis(1.0), jm.Slice(), jm.HMC(), jm.NUTS()])
def test_a_flat_direction_is_an_error_in_bounded_time(sampler):
    with pytest.raises(jm.SamplingError, match=r"flat.*improper"):
        jm.sample(key(), lambda p: -(p["a"] ** 2), {"a": 0.0, "flat": 0.0}, sampler, draws=200)


def test_weights_that_cannot_be_drawn_from_are_an_error():
    def sample(table):
        return jm.sample(key(), lambda k: jnp.asarray(table)[k], 0, support=jm.integer(0, 2))

    with pytest.raises(jm.SamplingError, match="Enumerate found a value whose log-density is NaN"):
        sample(np.array([0, np.nan, 1]))
    with pytest.raises(jm.SamplingError, match="-inf"):
        sample(np.full(3, -np.inf))


def test_a_conditional_off_its_support_or_its_density_is_an_error():
    def sample(support):
        sampler = jm.Gibbs({"x": jm.Conditional(lambda key, p: jax.random.normal(key))})
        jm.sample(key(), lambda p: stats.expon.logpdf(p["x"]), {"x": 1.0}, sampler, support=support)

    with pytest.raises(jm.SamplingError, match=r"Conditional \(block x\) drew a value that is off"):
        sample(jm.positive)
    with pytest.raises(jm.SamplingError, match="disagrees with the log-density"):
        sample(None)


def test_a_log_q_that_denies_its_own_proposal_is_an_error():
    sampler = jm.Independence(jax.random.normal, stats.expon.logpdf)
    with pytest.raises(jm.SamplingError, match="log_q is not finite"):
        jm.sample(key(), stats.norm.logpdf, 1.0, sampler)


@pytest.mark.parametrize("sampler", [None, jm.Metropolis()])
def test_float32_that_cannot_resolve_the_target_is_an_error(sampler):
    def sample(mean, sd, constant):
        mean, sd, constant = jnp.array([[mean], [sd], [constant]])
        return jm.sample(
            key(), lambda x: (stats.norm.logpdf(x, mean, sd) + constant).sum(), mean, sampler
        )

    with pytest.raises(jm.SamplingError, match=r"constant.*float64"):
        sample(0, 1, -1e8)
    with pytest.raises(jm.SamplingError, match=r"spacing of floats.*float64"):
        sample(1e6, 0.01, 0)


def test_float64_resolves_it_and_float32_stays_float32_beside_it():
    with jax.enable_x64(True):
        wide = jm.sample(key(), lambda x: stats.norm.logpdf(x, 1e6, 0.01), 1e6, draws=2000)
        narrow = jm.sample(key(), lambda x: stats.norm.logpdf(x, np.float64(2)), np.float32(0))
        assert (wide.draws.dtype, narrow.draws.dtype) == (np.float64, np.float32)
        assert_moments(wide.draws, 1e6, 0.01)
        assert_moments(narrow.draws, 2, 1)


def test_mass_lost_to_rounding_at_a_bound_is_reported():
    with pytest.warns(jm.SamplingWarning, match="within rounding of a support's boundary"):
        jm.sample(key(), lambda x: stats.beta.logpdf(x, 1, 0.05), 0.5, support=jm.interval(0, 1))


def test_a_walk_on_integers_that_floats_skip_is_reported():
    with pytest.warns(jm.SamplingWarning, match="integers too large"):
        jm.sample(key(), lambda k: -1.0 * abs(k - 10**8), 10**8, support=jm.integer(0))


def test_under_a_trace_invalid_draws_are_nan_and_each_run_has_its_verdict():
    def sample(mean):
        return jm.sample(key(), lambda x: stats.norm.logpdf(x, mean), 0.0)

    results = jax.jit(jax.vmap(sample))(jnp.array([3.0, np.nan]))
    assert results.ok.tolist() == [True, False]
    assert_moments(results.draws[0], 3, 1)
    assert np.isnan(results.draws[1]).all() and np.isnan(results.mean[1])
    assert results.problems[0] == [] and "started off its support" in results.problems[1][0]
    assert "Run 1" in results.summary()


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["scan", "fused"])
def test_a_regression_density_on_a_gpu_is_not_rounded_to_tf32(engine):
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    rng = np.random.default_rng(0)
    x, beta = rng.normal(size=(512, 16)), rng.normal(size=16)
    y = x @ beta + 0.1 * rng.normal(size=512)
    options = {"warmup": 0, "draws": 1, "engine": engine}
    for chains in (1, 1024):
        density = lambda b: -((y - x @ b) ** 2).sum() / 0.02  # noqa: E731
        result = doubtful(key(), density, beta, jm.Metropolis(1e-3), chains=chains, **options)
        exact = [density(b) for b in np.asarray(result.state.position, float)]
        np.testing.assert_allclose(result.state.logdensity, exact, rtol=1e-5)
