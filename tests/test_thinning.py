"""The default call draws again, with more steps for each draw, if the chains mixed slowly."""

import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import jmcmc as jm
from benchmarks.calibration import targets, verdicts
from jmcmc.run import plan, progress, thinning
from jmcmc.run.storage import arrays, checkpoint, folder, memory
from tests.checks import assert_moments, assert_trees_equal, doubtful, key
from tests.long.test_checkpoints import ctrl_c, disk_fills

TRUNCATED = stats.truncnorm(1, np.inf)


def sample(run=jm.sample, low=1.0, init=(2.0, 2.0), **options):
    """A normal with an undeclared bound, at which most trajectories are rejected."""
    low = jnp.asarray(low, np.float32)

    def logdensity(x):
        return jnp.where((x > low).all(), -x @ x / 2, -jnp.inf)

    return run(key(), logdensity, np.array(init) if isinstance(init, tuple) else init, **options)


@pytest.fixture(scope="module")
def first():
    return sample(doubtful, thin=1)


@pytest.fixture(scope="module")
def whole():
    return sample()


@pytest.mark.quick
def test_slow_draws_become_warmup(first, whole):
    assert not first.ok and whole.ok and whole.thin > 1 and whole.draws.shape == (4, 1000, 2)
    assert_moments(whole.draws, TRUNCATED.mean(), TRUNCATED.std())
    assert_trees_equal(whole.draws, sample(init=first, thin=int(whole.thin)).draws)
    assert f"Each draw took {whole.thin} steps" in whole.summary()


def test_a_run_that_is_ok_stands_and_another_round_compiles_nothing(first, compilations):
    easy = sample(low=-10)
    assert easy.thin == 1 and "Each draw" not in easy.summary()
    assert_trees_equal(easy.draws, sample(low=-10, thin=1).draws)
    with compilations() as compiled:
        assert sample().thin > 1
    assert not compiled


def test_only_the_default_call_chooses(first):
    assert sample(doubtful, sampler=jm.HMC()).thin == sample(doubtful, init=first).thin == 1
    assert sample(doubtful, ess=100).thin == 1


def test_carrying_on_keeps_the_choice(whole):
    more = sample(init=whole)
    assert more.thin == whole.thin
    assert (more.state.count == whole.state.count + 1000 * whole.thin).all()
    assert jax.tree.structure(more) == jax.tree.structure(whole)
    assert_trees_equal(jax.jit(lambda earlier: sample(init=earlier).draws)(whole), more.draws)


def test_under_jit_it_gives_the_same(whole):
    traced = jax.jit(sample)()
    assert traced.ok and traced.thin == whole.thin and traced.summary() == whole.summary()
    assert_trees_equal((traced.draws, traced.state.count), (whole.draws, whole.state.count))


@pytest.mark.slow
def test_under_vmap_each_run_chooses(compilations):
    def batch():
        return jax.vmap(lambda low: sample(low=low))(jnp.array([-10.0, 1.0]))

    results = batch()
    assert results.ok.all() and results.thin[0] == 1 < results.thin[1]
    assert results.state.count[0, 0] == 1300
    assert_moments(results.draws[1], TRUNCATED.mean(), TRUNCATED.std())
    with compilations() as compiled:
        batch()
    assert len(compiled) <= 1  # Warm-up's stages, and not the rounds.


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda call: call, jax.jit])
def test_it_reads_running_statistics_of_what_keep_returns(wrap):
    result = wrap(lambda: sample(keep=jnp.sum, store=False))()
    assert result.ok and result.thin > 1 and result.draws is None
    assert abs(result.mean - 2 * TRUNCATED.mean()) < 4.5 * result.mcse


def test_shorter_chunks_give_the_same_draws(whole, monkeypatch):
    monkeypatch.setattr(plan, "_CHUNK_WORK", 10**8)
    assert_trees_equal(sample().draws, whole.draws)


def test_it_says_when_the_budget_ran_out(first, monkeypatch):
    monkeypatch.setattr(thinning, "BUDGET", 1)
    with pytest.warns(jm.SamplingWarning, match="budget of steps ran out at thin=1. To go"):
        assert_trees_equal(sample().draws, first.draws)


def test_the_budget_counts_long_trajectories(first):
    def chosen(steps):
        info = first.state.info.replace(steps=np.full(4, steps))
        return thinning.review(first.replace(state=first.state.replace(info=info)), 12, 32)[0]

    assert (chosen(1), chosen(32), chosen(48), chosen(1000)) == (16, 12, 8, 0)


def test_it_spends_nothing_where_that_is_hopeless():
    assert sample(doubtful, draws=150).thin == 1
    modes = targets.two_modes(20)
    result = doubtful(key(), modes.logdensity, modes.init, chains=16)
    assert result.thin == 1 and not result.ok and "budget" not in " ".join(result.problems)


@pytest.mark.slow
def test_a_black_box_is_not_multiplied():
    box = jm.blackbox(
        lambda x: np.where((x > 1).all(-1), -(x * x).sum(-1) / 2, -np.inf), vectorized=True
    )
    result = doubtful(key(), box, np.full(3, 2.0), warmup=100, draws=200)
    assert result.thin == 1 and "budget of steps ran out" in result.problems[-1]


def test_ctrl_c_returns_the_round_before(first, monkeypatch):
    monkeypatch.setattr(plan, "_CHUNK_WORK", 10**8)
    monkeypatch.setattr(progress, "_WORTH_KEEPING_SECONDS", 0)
    for chunk in (1, 3):
        with ctrl_c(memory.Storage, after=chunk):
            result = sample(doubtful)
        assert_trees_equal((result.draws, result.thin), (first.draws, 1))
    assert "interrupted while it drew again" in result.problems[0]


def test_a_checkpoint_resumes_in_any_round_and_extends(first, whole, tmp_path):
    with ctrl_c(checkpoint.Checkpoint, after=50):
        assert_trees_equal(sample(doubtful, checkpoint=tmp_path).draws, first.draws)
    so_far = jm.load(tmp_path)
    assert so_far.thin == whole.thin and 0 < so_far.draw_count < 1000
    with disk_fills(after=20):
        sample(checkpoint=tmp_path)
    assert_trees_equal(sample(checkpoint=tmp_path), whole)
    assert jm.load(tmp_path).summary() == whole.summary()
    with pytest.raises(jm.CheckpointError, match="differs in its thin"):
        sample(checkpoint=tmp_path, thin=1)
    longer = sample(checkpoint=tmp_path, draws=1024)
    assert_trees_equal((longer.draws[:, :1000], longer.thin), (whole.draws, whole.thin))


@pytest.mark.slow
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_failure_between_rounds_damages_nothing(first, tmp_path, monkeypatch, on_disk):
    if on_disk:
        monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(progress, "_WORTH_KEEPING_SECONDS", 0)
    unbroken, seen = sample(checkpoint=tmp_path / "unbroken"), set()
    with ctrl_c(checkpoint.Checkpoint, after=32):  # In the last chunk of the first round.
        assert sample(doubtful, checkpoint=tmp_path / "first").draw_count == 1000
    for stop in (0, 1, 8, 30):
        path = shutil.copytree(tmp_path / "first", tmp_path / str(stop))
        with disk_fills(after=stop):
            sample(checkpoint=path)
        so_far = jm.load(path)
        own = (first if so_far.thin == 1 else unbroken).draws[:, : so_far.draw_count]
        np.testing.assert_array_equal(so_far.draws, own)
        np.testing.assert_array_equal(sample(checkpoint=path).draws, unbroken.draws)
        seen.add((int(so_far.thin) > 1, so_far.draw_count > 0))
    assert seen == {(False, True), (True, False), (True, True)}


def test_a_finished_folder_is_never_drawn_again(first, tmp_path):
    sample(doubtful, checkpoint=tmp_path, thin=1)
    facts, saved = folder.read(tmp_path)
    del facts["thin"], facts["final"]  # Not every folder of format 2 has them.
    folder.write(tmp_path, folder.Saved(facts, saved))
    assert jm.load(tmp_path).thin == 1
    assert_trees_equal(sample(doubtful, checkpoint=tmp_path).draws, first.draws)


@pytest.mark.slow
def test_a_heavy_tail_is_wrong_little_more_often_than_with_exact_draws():
    runs, exact_rate = 200, 0.09
    found = verdicts.verdicts(targets.Case(targets.student(3)), runs, 0)
    assert found.ok.mean() > 0.8
    assert (found.wrong & found.ok).sum() <= stats.binom.isf(0.001, runs, 2 * exact_rate)
