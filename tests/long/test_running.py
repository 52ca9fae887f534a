"""Running statistics over very long runs, and over runs whose length changes."""

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jmcmc as jm
from jmcmc.diagnostics import running
from tests.checks import STANDARD_ERRORS, key

ROOM = 400


@pytest.mark.quick
@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 100), st.integers(0, 900)), min_size=1, max_size=4),
    st.sampled_from([3, 256]),
)
def test_moments_survive_any_changes_of_plan(stretches, chains):
    """Each stretch takes some draws, of a run that was to take some more."""
    total = sum(taken for taken, _ in stretches)
    x = np.random.default_rng(total).gamma(2, size=(chains, total + ROOM, 2)) * [1, 0] + 100
    x, done = x.astype(np.float32), 0
    state = running.start(chains, 2, np.float32, sum(stretches[0]))
    for taken, more in stretches:
        state = running.resize(state, done + taken + more)
        state = running.update(state, x[:, done : done + ROOM], taken)
        done += taken
    found, seen = running.statistics(running.resize(state, total)), x[:, :total].astype(float)
    np.testing.assert_allclose(found.chain_mean, seen.mean(1), rtol=1e-6)
    np.testing.assert_allclose(found.sd, seen.std((0, 1), ddof=1), rtol=1e-4)


def test_errors_stay_right_after_an_extension():
    x = np.random.default_rng(0).exponential(size=(4, 2000, 200)).astype(np.float32)
    state = running.update(running.start(4, 200, np.float32, 1300), x, 1300)
    state = running.update(running.resize(state, 2000), np.roll(x, -1300, 1), 700)
    # Each estimate is good to about 25%. Uneven batches overstate the error by a few per cent.
    np.testing.assert_allclose(np.mean(running.statistics(state).mcse ** 2), 1 / 8000, rtol=0.2)


@pytest.mark.slow
def test_1e8_steps_in_float32():
    def logdensity(x):  # 100 + Gamma(3)
        return jnp.where(x > 100, 2 * jnp.log(x - 100) - (x - 100), -np.inf)

    call = key(), logdensity, 103.0, jm.Metropolis(scale=4.0)
    result = jm.sample(*call, chains=1, draws=10**8, store=False)
    assert result.ok and result.mcse < 1e-3
    # An estimate from 32 batches is good to a quarter.
    expected = 1000 * jm.diagnostics.ess_mean(jm.sample(*call, chains=1, draws=10**5).draws)
    assert abs(np.log(result.ess / expected)) < STANDARD_ERRORS * 0.25
    assert abs(result.mean - 103) < STANDARD_ERRORS * result.mcse
    assert abs(result.sd - 3**0.5) < STANDARD_ERRORS * 1.5 * result.mcse
    # The acceptance rate of a random walk is the mean of min(1, ratio) over exact draws.
    rng = np.random.default_rng(0)
    x = rng.gamma(3, size=10**6)
    y = np.maximum(x + 4 * rng.normal(size=x.shape), 0)
    rate = np.minimum(1, (y / x) ** 2 * np.exp(x - y)).mean()
    assert abs(result.acceptance[""][0] - rate) < STANDARD_ERRORS * 1e-3
