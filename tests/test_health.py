"""The verdict on a run: alarms where they are due, and none where they are not."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy import stats

import jmcmc as jm
from benchmarks import synthetic
from benchmarks.calibration.targets import lingering
from jmcmc.core import random
from jmcmc.core.check import DOUBTFUL, NOTABLE, Check
from jmcmc.run.checks import mixing
from tests.checks import assert_moments, doubtful, key


def odd_one_out(chains, move):
    """A run of exact N(0, 1) draws, but for chain 2, which draws `move(noise)`."""
    odd = jax.random.key_data(random.fold(key(), 2**32 - 1, 2))

    def init(key):
        return {"x": 0.0, "odd": (jax.random.key_data(key) == odd).all()}

    def draw(key, p):
        noise = jax.random.normal(key)
        return {"x": jnp.where(p["odd"], move(noise), noise), "odd": p["odd"]}

    sampler = jm.Conditional(draw)
    return doubtful(key(), None, init, sampler, chains=chains, warmup=0)


def test_a_constant_chain_is_not_ok():
    with pytest.warns(jm.SamplingWarning, match="x never moved"):
        assert not jm.sample(key(), stats.norm.logpdf, 0.0, jm.Metropolis(1e9)).ok


def test_one_chain_frozen_at_the_mean_is_named():
    assert "x is frozen in chain 2" in odd_one_out(4, lambda noise: 0.0).summary()


def test_one_chain_of_64_stuck_elsewhere_is_named():
    result = odd_one_out(64, lambda noise: 4 + noise)
    assert not result.ok and "in chain 2 lie apart" in " ".join(result.problems)


def test_copies_of_one_chain_are_not_ok():
    def ignores_its_key(_, x):
        return (x * 9821 + 0.211327) % 1

    with pytest.warns(jm.SamplingWarning, match="All chains are the same"):
        jm.sample(key(), None, 0.3, jm.Conditional(ignores_its_key), draws=300)


@pytest.mark.parametrize("chains, draws, size", [(4096, 10, 10), (4, 1000, 1000)])
def test_sheer_numbers_raise_no_alarm(chains, draws, size):
    sampler = jm.Conditional(lambda key, x: jax.random.exponential(key, (size,)))
    for seed in range(3):
        result = jm.sample(key(seed), None, np.ones(size), sampler, chains=chains, draws=draws)
        assert result.ok
    assert len(result.summary().splitlines()) < 50


def test_many_short_chains_are_judged_by_whether_they_have_forgotten_their_past():
    def sample(gap):
        def logdensity(x):
            return jax.nn.logsumexp(stats.norm.logpdf(x, gap * jnp.array([-1, 1])))

        def init(key):
            return 10 * jax.random.normal(key)

        return doubtful(key(), logdensity, init, jm.Metropolis(1.0), chains=1024, draws=10)

    mixed, split = sample(jnp.ones(2) / 2), sample(jnp.ones(2) * 10)
    assert mixed.rhat > 1.1 and mixed.ok
    assert not split.ok and "Tempered" in " ".join(split.problems)


def test_many_short_chains_from_one_start_are_not_ok_until_they_settle():
    def sample(seed, start, warmup):
        options = {"sampler": jm.Metropolis(0.5), "chains": 1024, "warmup": warmup, "draws": 10}
        return doubtful(key(seed), lambda x: 4 * x - jnp.exp(x), start, **options)

    # From the mean, only the spread drifts.
    for start in (-3.0, 1.256):
        assert "drifted together" in " ".join(sample(0, start, 0).problems)
    for seed in range(10):
        settled = sample(seed, -3.0, 200)
        assert settled.rhat > 1.1 and settled.ok


def test_discrete_chains_can_drift_too():
    sampler, init = lingering(np.full(2, 0.4), 20), {"x": np.zeros(2, bool)}
    result = doubtful(key(), None, init, sampler, chains=1024, warmup=0, draws=10)
    assert "drifted together" in " ".join(result.problems)


@pytest.mark.quick
@given(st.integers(0, 2**32), st.floats(1, 30), st.integers(-30, 30))
def test_drift_is_told_from_chance_at_any_scale_and_with_any_tails(seed, freedom, exponent):
    unit = np.float32(10.0**exponent)
    before, after = np.random.default_rng(seed).standard_t(freedom, (2, 512, 3)).astype("f4") * unit
    assert mixing._largest_drift(np, [before], [after]) == 0
    assert mixing._largest_drift(np, [before], [before + unit]) > 0


def test_an_integer_that_seldom_changes_is_judged_by_its_absolute_error():
    def sample(probability, steps, init=None, **options):
        sampler = lingering(np.full(50, probability), steps)
        return doubtful(key(), None, init or {"x": np.zeros(50, bool)}, sampler, **options)

    assert sample(0.001, 5).ok
    assert not sample(0.001, 5, keep=lambda p: 1.0 * p["x"]).ok
    assert not sample(0.3, 50).ok
    stuck = sample(0.5, 1e30, lambda key: {"x": jax.random.bernoulli(key, shape=(50,))})
    assert "never changes within one" in stuck.problems[0] and "R-hat" not in str(stuck.problems)


def autoregression(seed, memory, skew=1e-2, **options):
    """Exact N(0, 1) draws with this correlation, of which `exp(skew * x)` is recorded."""
    memory, skew = np.full(1, memory), np.full(1, skew)

    def draw(key, x):
        return memory * x + (1 - memory**2) ** 0.5 * jax.random.normal(key)

    options |= {"keep": lambda x: jnp.exp(skew * x)}
    return doubtful(key(seed), None, np.zeros(1), jm.Conditional(draw), **options)


def test_a_lone_chain_is_ok_by_its_effective_size_and_not_by_luck():
    # The effective sizes are 333 and 111. By chance, the first passes an R-hat of 1.01 in 4%.
    assert sum(autoregression(seed, 0.5, chains=1).ok for seed in range(100)) >= 97
    assert not any(autoregression(seed, 0.8, chains=1).ok for seed in range(20))


def test_exact_draws_with_heavy_tails_are_ok_and_their_rough_sd_is_noted():
    light, heavy = (autoregression(0, 0.0, skew, chains=1) for skew in (0.1, 2.0))
    assert light.ok and "standard error of about" not in light.summary()
    assert heavy.ok and "standard error of about" in heavy.sentences(NOTABLE)[0]


def test_short_chains_are_not_excused_where_a_few_carry_the_variance():
    def ok(memory, skew):
        return autoregression(0, memory, skew, chains=1024, draws=10).ok

    assert ok(0.8, 0.1) and ok(0.0, 3.0) and not ok(0.8, 3.0)


def test_a_sentence_with_no_details_is_given_verbatim():
    stated = Check(np.True_, {}, "mine", DOUBTFUL, sentence="x{0} and {block}")
    result = autoregression(0, 0.0, chains=1).replace(checks=(stated,))
    assert result.problems == ["x{0} and {block}"]


def two_modes(log_weight, wide):
    """N(-20, 1) with weight 1, and N(20, wide) with the given one. Starts fall in both."""

    def logdensity(x):
        modes = stats.norm.logpdf(x, -20), stats.norm.logpdf(x, 20, wide) + log_weight
        return jnp.logaddexp(*(mode.sum() for mode in modes))

    return doubtful(
        key(), logdensity, lambda key: jnp.full(8, 20.0) * jax.random.rademacher(key, ()), chains=16
    )


@pytest.mark.slow
def test_only_chains_in_modes_of_negligible_mass_are_restarted():
    negligible = two_modes(jnp.full(8, -5.0), jnp.ones(8))
    assert negligible.ok and "restarted" in negligible.summary()
    assert_moments(negligible.draws, -20, 1)
    # The second has a density 37 nats lower, and as much mass.
    for wide in (jnp.ones(8), jnp.full(8, 0.01)):
        real = two_modes(jnp.zeros(8), wide)
        assert not real.ok and "restarted" not in real.summary()
        assert "Tempered" in " ".join(real.problems)


def test_chains_that_share_a_start_are_spread_on_their_own_scale():
    def sd(init):
        # So short a step forgets nothing, so the spread is still there at the end.
        sampler = jm.Metropolis(1e-3)
        result = doubtful(key(), stats.norm.logpdf, init, sampler, chains=8192, warmup=100, draws=1)
        return float(result.state.position.std())

    # An sd over n chains has a relative standard error of 1 / sqrt(2 n).
    assert sd(0.0) / sd(lambda key: 0.0) > 1 + 4.5 / 8192**0.5


@pytest.mark.parametrize("name", synthetic.HARD)
@pytest.mark.slow
def test_hard_geometry_is_right_and_ok(name):
    model = synthetic.model(name)
    for seed in range(5):
        result = jm.sample(key(seed), model.logdensity, model.init, support=model.support)
        draws = model.reported(result.draws)
        for leaf, mean in model.mean.items():
            assert_moments(draws[leaf], mean, model.sd[leaf], within=0.5)


def test_nuts_reports_divergences_and_tree_depth():
    def sample(step_size):
        return doubtful(key(), stats.norm.logpdf, 1.0, jm.NUTS(step_size, max_depth=3), warmup=0)

    rough, slow = sample(50.0), sample(1e-3)
    assert rough.info.divergent.mean() > 0.5 and "divergent" in " ".join(rough.problems)
    assert slow.info.hit_max_depth.mean() > 0.9 and slow.info.steps.max() == 7
    assert "maximum tree depth" in slow.summary()


def test_the_summary_shows_significant_digits():
    result = jm.sample(key(), lambda p: stats.norm.logpdf(p["k{0}"], 3e-4, 1e-6), {"k{0}": 0.0})
    name, mean, sd = result.summary().splitlines()[1].split()[:3]
    assert name == "k{0}" and float(mean) == pytest.approx(3e-4, abs=2e-7)
    assert float(sd) == pytest.approx(1e-6, rel=0.1) and "HMC" in result.summary()


@pytest.mark.gpu
def test_very_many_chains_are_judged_on_the_gpu():
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")

    def sample(scale):
        sampler = jm.Metropolis(scale)
        return doubtful(key(), lambda x: -x @ x, np.ones(4), sampler, chains=65_536, draws=20)

    assert sample(0.8).ok and "never moved" in " ".join(sample(1e9).problems)
