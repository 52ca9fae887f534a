"""`ess=` goes on until the smallest effective sample size is reached, or says that it gave up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc as jm
from jmcmc.run.storage import memory
from tests.checks import assert_moments, assert_trees_equal, doubtful, key
from tests.long.test_checkpoints import ctrl_c, disk_fills


def sample(run=jm.sample, scale=1.0, **options):
    def logdensity(x):
        return 2 * jnp.log(x) - x

    return run(key(), logdensity, 1.0, jm.Metropolis(scale), support=jm.positive, **options)


def smallest(result):
    return min(result.ess, result.ess_tail)


@pytest.fixture(scope="module")
def whole():
    return sample(ess=5000)


@pytest.mark.quick
def test_it_goes_on_with_the_same_chains_and_no_further_than_it_needs(whole):
    assert 5000 <= smallest(whole) < 7000 and whole.draws.shape == (4, whole.draw_count)
    assert_moments(whole.draws, 3, 3**0.5)
    np.testing.assert_allclose(whole.draws, sample(draws=whole.draw_count).draws, rtol=1e-5)


def test_a_run_that_has_enough_makes_its_draws():
    assert_trees_equal(sample(ess=100).draws, sample().draws)


def test_it_gives_up_and_says_so():
    with pytest.warns(jm.SamplingWarning, match=r"gave up on ess=500 after 12,500 draws a chain"):
        assert not sample(ess=500, scale=0.02).ok


def test_it_reads_what_keep_returns_and_no_constant():
    result = sample(ess=3000, keep=lambda x: {"one": 1, "x": x}, store=False)
    assert result.draws is None and 3000 <= result.ess["x"] < 6000
    assert abs(result.mean["x"] - 3) < 4.5 * result.mcse["x"]


def test_a_checkpoint_resumes_to_the_same_draws(whole, tmp_path):
    with disk_fills(after=700):
        sample(ess=5000, checkpoint=tmp_path)
    assert 1250 < jm.load(tmp_path).draw_count < whole.draw_count
    for _ in range(2):
        resumed = sample(ess=5000, checkpoint=tmp_path)
        np.testing.assert_allclose(resumed.draws, whole.draws, rtol=1e-5)
    assert jm.load(tmp_path).ok


def test_ctrl_c_in_a_later_round_keeps_the_draws():
    with ctrl_c(memory.Storage, after=2):
        result = sample(doubtful, ess=5000)
    assert result.draws.shape == (4, 2500) and "interrupted after 2,500" in result.problems[0]


def test_what_cannot_be_done_is_refused():
    with pytest.raises(ValueError, match="ess= lets the draws decide"):
        jax.jit(lambda: sample(ess=100))()
    with pytest.raises(ValueError, match="ess must be from 1"):
        sample(ess=0)
    with pytest.raises(ValueError, match="GB"):
        sample(ess=2 * 10**9, keep=lambda x: jnp.full(1000, x))
