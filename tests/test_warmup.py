"""Warm-up needs no hints, whatever the units, the start, the dimension or the number of chains."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy import stats

import jmcmc as jm
from jmcmc.adaptation import metric, schedule
from tests.checks import assert_mean, assert_moments, assert_trees_equal, doubtful, key
from tests.contract_cases import SMOOTH


@given(st.integers(0, 10**7))
def test_windows_add_up(steps):
    lengths = schedule.window_lengths(steps)
    assert lengths.sum() == steps and (lengths > 0).all() and len(lengths) <= schedule.MAX_WINDOWS


@pytest.mark.parametrize(
    "sampler, thin",
    [
        (None, 1),
        (jm.NUTS(), 2),
        (jm.MALA(), 5),
        (jm.Metropolis(), 20),
        (jm.Slice(), 2),
        (jm.Gibbs(jm.Metropolis()), 10),
    ],
)
def test_scales_twelve_orders_apart_from_a_start_far_off(sampler, thin):
    sds = np.array([1e-6, 1, 1e6])

    def logdensity(x):
        return stats.norm.logpdf(x, 30 * sds, sds).sum()

    result = jm.sample(key(), logdensity, np.zeros(3), sampler, thin=thin)
    assert_moments(result.draws, 30 * sds, sds)


@pytest.mark.parametrize("chains, draws", [(1, 8000), (10_000, 10)])
def test_the_default_works_with_any_number_of_chains(chains, draws):
    init = {"a": 1.0, "b": [0.0, 0.0]}
    options = {"support": SMOOTH.support, "chains": chains, "draws": draws}
    result = jm.sample(key(), SMOOTH.logdensity, init, **options)
    assert abs(result.mean["a"] - 3) < 4.5 * result.mcse["a"] < 0.15
    assert result.sd["b"] == pytest.approx(2, rel=0.05)


def test_a_low_rank_metric_finds_loose_and_stiff_directions_in_high_dimension():
    size = 400
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(size, 2)))[0]
    stretch, scales = np.array([30, 0.05]), np.geomspace(0.1, 10, size)

    def logdensity(x):
        z = x / scales - 1
        return -((z + basis @ ((1 / stretch - 1) * (z @ basis))) ** 2).sum() / 2

    result = jm.sample(key(), logdensity, np.zeros(size))
    assert isinstance(result.kernel.sampler.metric, metric.LowRank)
    assert_moments((result.draws / scales - 1) @ basis, 0, stretch)
    assert result.info.steps.mean() < 30, "a diagonal metric would need hundreds"


@pytest.mark.slow
def test_a_large_dense_metric_is_pieced_together_from_windows_shorter_than_it():
    size = 400
    rotation = np.linalg.qr(np.random.default_rng(0).normal(size=(size, size)))[0]
    whiten = rotation / np.geomspace(0.1, 10, size)
    result = doubtful(key(), lambda x: -(((x - 1) @ whiten) ** 2).sum() / 2, np.zeros(size))
    assert_moments(((result.draws - 1) @ whiten)[..., ::57], 0, 1)
    assert result.info.steps.mean() < 20, "any other metric would need hundreds"


def test_chains_far_out_in_an_exponential_tail_do_not_spoil_the_metric():
    rng = np.random.default_rng(0)
    x = rng.normal(0, 1.2, (40, 15))
    counts = rng.poisson(np.exp(rng.normal(0.5, 0.5, (40, 1)) + rng.normal(0.2, 0.2, (40, 1)) * x))

    def logdensity(u):
        mean, log_sd, z = u[:2, None], u[2:4, None], u[4:].reshape(2, 40)
        intercept, slope = (mean + jnp.exp(log_sd) * z)[..., None]
        log_rate = intercept + slope * x
        prior = (log_sd - jnp.exp(log_sd) - mean**2 / 8).sum() - (z**2).sum() / 2
        return prior + (counts * log_rate - jnp.exp(log_rate)).sum()

    def init(key):
        return jax.random.uniform(key, (84,), minval=-2, maxval=2)

    for seed in range(8):
        assert doubtful(key(seed), logdensity, init, draws=20).info.steps.mean() < 15


def test_no_matrix_and_no_history_grows_with_a_high_dimension_or_a_long_warm_up():
    size = 100_000

    def largest_array(warmup):
        def run(key):
            return jm.sample(
                key, lambda x: -x @ x, np.zeros(size), warmup=warmup, keep=jnp.sum, engine="scan"
            )

        def sizes(jaxpr):
            for equation in jaxpr.eqns:
                yield from (np.prod(var.aval.shape, dtype=int) for var in equation.outvars)
                for inner in jax.extend.core.jaxprs_in_params(equation.params):
                    yield from sizes(getattr(inner, "jaxpr", inner))

        return max(sizes(jax.make_jaxpr(run)(key()).jaxpr))

    assert largest_array(200) == largest_array(2000) < 50 * size


def test_settings_given_are_kept_and_the_rest_are_tuned():
    def tuned(sampler):
        return jm.warmup(key(), lambda x: stats.norm.logpdf(x, 3, 5).sum(), [0, 0], sampler)[
            0
        ].sampler

    fixed_step = tuned(jm.HMC(0.5))
    assert fixed_step.step_size == 0.5 and fixed_step.metric.sd() == 1
    assert 5 * np.pi / 2 < fixed_step.length < 15 * np.pi / 2
    fixed_count = tuned(jm.HMC(steps=3, metric="diagonal"))
    assert fixed_count.steps == 3 and fixed_count.metric.scale == pytest.approx([5, 5], rel=0.01)


@pytest.mark.slow
def test_a_tuned_kernel_is_pure_and_a_pytree():
    sampler = jm.Gibbs({"a": jm.Metropolis(), "b": jm.Mixture(jm.Slice(), jm.NUTS())})
    init = {"a": 1.0, "b": [0.0, 0.0]}
    kernel, states = jm.warmup(key(), SMOOTH.logdensity, init, sampler, support=SMOOTH.support)
    assert jm.testing.check_invariance(key(1), kernel, SMOOTH.exact, samples=5000) > 1e-5
    assert_trees_equal(jax.tree.unflatten(*jax.tree.flatten(kernel)[::-1]), kernel)
    assert states.position["b"].shape == (4, 2)


def test_heavy_tails_do_not_carry_warm_up_away():
    for seed in range(8):
        result = doubtful(key(seed), stats.cauchy.logpdf, 0.0, draws=8000)
        assert_mean(abs(result.draws) < 1, 0.5, 0.1)


def test_an_empty_leaf_is_carried_along():
    init = {"x": 0.0, "empty": np.zeros(0), "nothing": None}
    result = jm.sample(key(), lambda p: stats.norm.logpdf(p["x"], 2), init)
    assert result.draws["empty"].shape == (4, 1000, 0)
    assert_moments(result.draws["x"], 2, 1)


def truncated(x):
    return jnp.where((x > 1).all(), -(x**2).sum() / 2, -np.inf)


def step(x):
    return -(x**2).sum() / 2 + 3 * (x > 1).sum()


def stairs(x):
    return -((jnp.round(x) - 2) ** 2).sum() / 2


def no_gradient(x):
    return jax.lax.while_loop(lambda y: y > 0, lambda y: y - 1, -((x - 2) ** 2).sum() / 2)


ABOVE, BELOW = np.exp(3) * 0.158655, 0.841345
MISLEADING = {
    "box": (lambda x: jnp.where(((x > 1) & (x < 4)).all(), 0.0, -np.inf), 2.5, "Metropolis"),
    "truncated": (truncated, 1.525135, "HMC"),
    "step": (step, 0.241971 * (np.exp(3) - 1) / (ABOVE + BELOW), "HMC"),
    "stairs": (stairs, 2, "Metropolis"),
    "no gradient": (no_gradient, 2, "Metropolis"),
}


@pytest.mark.parametrize("name", MISLEADING)
def test_the_default_is_right_where_the_gradient_is_no_guide(name):
    logdensity, mean, chosen = MISLEADING[name]
    result = doubtful(key(), logdensity, [1.5, 1.5], draws=10_000)
    assert_mean(result.draws, mean, 0.15)
    assert chosen in result.summary()


def test_the_default_warm_up_goes_on_while_the_chains_are_still_on_their_way():
    def valley(x):
        return -((x[0] - 1) ** 2) / 2 - 50 * (x[1] - x[0] ** 2) ** 2

    far_up = np.array([300.0, 9e4])
    assert not doubtful(key(), valley, far_up, warmup=300, thin=1, draws=4000).ok
    draws = doubtful(key(), valley, far_up, thin=1, draws=4000).draws
    assert_moments(draws[..., 0], 1, 1)
