import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import jmcmc as jm
from examples import several_modes
from examples.several_modes import mixture
from jmcmc.adaptation import ladder
from jmcmc.samplers.tempering.replicas import Replicas
from tests.checks import assert_mean

KEY = jax.random.key(0)
TWO_MODES = mixture([0.5, 0.5], [[-10.0], [10.0]], [1.0, 1.0])
NORMAL = jax.random.normal, jax.scipy.stats.norm.logpdf


@pytest.fixture(scope="module")
def two_modes():
    return jm.sample(KEY, TWO_MODES, [10.0], jm.Tempered(jm.Metropolis()))


@pytest.mark.quick
def test_two_modes_from_one_start(two_modes):
    assert_mean(two_modes.draws, 0, within=1.0)
    assert_mean(two_modes.draws**2, 101, within=2.0)
    np.testing.assert_allclose(
        two_modes.logdensity[0], jax.vmap(TWO_MODES)(two_modes.draws[0]), 1e-5
    )


def test_warm_up_evens_out_swap_rates_and_tunes_each_rung(two_modes):
    rates = two_modes.state.memory.record.means["swaps"].mean(0)
    assert np.ptp(rates) < 0.1
    (walks,) = two_modes.kernel.sampler.rows
    strides = walks["scale"] * walks["metric"].scale[:, 0]
    assert strides[-1] > 30 * strides[0]
    assert "swap rates" in two_modes.summary() and "round trips" in two_modes.summary()


def test_too_few_round_trips_is_not_ok():
    sampler = jm.Tempered(jm.Metropolis(scale=1.0), rungs=[1.0, 1e-4])
    with pytest.warns(jm.SamplingWarning, match="round trips"):
        result = jm.sample(KEY, lambda x: -(x @ x) / 2, np.zeros(5), sampler)
    assert not result.ok


@pytest.mark.slow
def test_narrow_and_wide_modes_get_their_weights():
    result = several_modes.main()
    assert result.ok
    assert_mean(result.draws["in narrow mode"], 0.8, within=0.04)


def test_twenty_modes_are_all_found_by_swaps_alone():
    centres = np.random.default_rng(0).uniform(0, 10, (20, 2))
    logdensity = mixture([0.05] * 20, centres, [0.1] * 20)
    result = jm.sample(
        KEY, logdensity, centres[0], jm.Tempered(jm.Metropolis(), leap=False), draws=5000
    )
    nearest = ((np.asarray(result.draws)[:, :, None] - centres) ** 2).sum(-1).argmin(-1)
    assert_mean(nearest[..., None] == np.arange(20), 0.05, within=0.03)


def test_around_gibbs_blocks_and_inside_a_cycle():
    def logdensity(p):
        rate = jnp.array([1.0, 1000.0])[p["k"]]
        return (
            jnp.log(jnp.array([0.3, 0.7])[p["k"]])
            + 20 * jnp.log(rate * p["x"])
            - rate * p["x"]
            - jnp.log(p["x"])
        )

    blocks = jm.Gibbs({"x": jm.Metropolis(), "k": jm.Enumerate()})
    sampler = jm.Cycle(jm.Tempered(blocks), jm.Metropolis(scale=0.3))
    support = {"x": jm.positive, "k": jm.integer(0, 1)}
    result = jm.sample(KEY, logdensity, {"x": 20.0, "k": 0}, sampler, support=support)
    assert_mean(result.draws["k"], 0.7, within=0.06)
    assert_mean(np.log(result.draws["x"]), special.digamma(20) - 0.7 * np.log(1000), within=0.4)
    assert "round trips" in result.summary()


def test_hot_rungs_outlive_a_refresh_and_a_new_run(two_modes):
    state = jax.tree.map(lambda x: x[0], two_modes.state)
    lower = jm.kernel(lambda x: TWO_MODES(x) - 3, two_modes.kernel.sampler)
    old, new = state.memory.replicas, lower.refresh(state).memory.replicas
    np.testing.assert_array_equal(new.positions, old.positions)
    np.testing.assert_allclose(new.target, old.target - 3, 1e-5)

    again = jm.sample(KEY, TWO_MODES, two_modes, jm.Tempered(jm.Metropolis()))
    assert (again.state.count == two_modes.state.count + 1000).all()
    scans = again.state.memory.record.scans
    assert (scans == 1000 * two_modes.kernel.sampler.scans).all()
    assert_mean(again.draws, 0, within=1.0)


def rung_p_values():
    """Start each rung of Gamma(3, 1) from an exact draw, and test it after a few steps."""
    betas, count = np.array([1.0, 0.5, 0.2], np.float32), 4000
    laws = stats.gamma(3 * betas, scale=1 / betas)  # The density of log x, raised to beta.
    sampler = jm.Tempered(jm.Metropolis(scale=0.5), betas, scans=8)
    kernel = jm.kernel(lambda x: 2 * jnp.log(x) - x, sampler, jm.positive)

    def run(key, positions):
        state = kernel.init(positions[0])
        replicas = state.memory.replicas._replace(positions=positions)
        state = kernel.refresh(state.replace(memory=state.memory.replace(replicas=replicas)))
        return kernel(key, state).memory.replicas.positions

    starts = laws.rvs((count, 3), np.random.default_rng(0)).astype(np.float32)
    ends = jax.jit(jax.vmap(run))(jax.random.split(KEY, count), starts)
    return stats.kstest(laws.cdf(ends), "uniform").pvalue


def test_every_rung_keeps_its_own_law(monkeypatch):
    assert rung_p_values().min() > 1e-4
    # The test has power: it sees swaps that leave out the Jacobian.
    right = Replicas.log_swap_ratios
    monkeypatch.setattr(
        Replicas, "log_swap_ratios", lambda self, b: right(self._replace(base=0 * self.base), b)
    )
    monkeypatch.setattr("jmcmc.core.kernel._advance", jm.Kernel.advance)
    assert rung_p_values().min() < 1e-10


@settings(max_examples=30)
@given(st.lists(st.floats(0, 1), min_size=7, max_size=7), st.booleans())
def test_placing_keeps_the_ends_and_the_order(rejection, has_reference):
    betas = ladder.first_guess(8, has_reference).astype(np.float32)
    placed = np.asarray(jax.jit(ladder.equalise)(betas, np.float32(rejection)))
    assert placed[0] == 1 and placed[-1] == betas[-1] and (np.diff(placed) < 0).all()


def tempered_block():
    blocks = jm.Gibbs({"a": jm.Tempered(jm.Metropolis()), "b": jm.Metropolis()})
    jm.sample(KEY, lambda p: -(p["a"] ** 2) - p["b"] ** 2, {"a": 0.0, "b": 0.0}, blocks)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: jm.Tempered(jm.Cycle(jm.Gibbs({"a": jm.Conditional(min)}))), "cannot heat"),
        (lambda: jm.Tempered(jm.RatioMetropolis(lambda key, x: (x, 0.0))), "cannot heat"),
        (lambda: jm.Tempered(jm.Metropolis), "Call it"),
        (lambda: jm.Tempered(jm.Metropolis(), 1), "rungs must be from 2"),
        (lambda: jm.Tempered(jm.Metropolis(), [1, 2, 4]), "fall from 1"),
        (lambda: jm.Tempered(jm.Metropolis(), [1, 0]), "stay above 0"),
        (lambda: jm.Tempered(jm.Metropolis(), [1, 0.5], NORMAL), "to 0"),
        (lambda: jm.Tempered(jm.Metropolis(), reference=NORMAL[1]), "a pair"),
        (lambda: jm.kernel(TWO_MODES, jm.Tempered(jm.Metropolis(1.0))), "jm.warmup"),
        (lambda: jm.sample(KEY, TWO_MODES, [0.0], jm.Tempered(jm.HMC(), 4, NORMAL)), "shape"),
        (lambda: jm.sample(KEY, TWO_MODES, [0.0], jm.Tempered(jm.Tempered(jm.HMC()))), "outermost"),
        (tempered_block, "outermost"),
    ],
)
def test_refusals(attempt, message):
    with pytest.raises((TypeError, ValueError), match=message):
        attempt()
