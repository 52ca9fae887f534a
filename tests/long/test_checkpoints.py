"""A run with a checkpoint stops anywhere, and goes on to the same bits."""

import collections
import contextlib
import errno
import itertools
import os
import signal
import stat
import tempfile
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from hypothesis import given, settings
from hypothesis import strategies as st

import jmcmc as jm
from benchmarks import checkpoints as benchmark
from jmcmc.diagnostics import pytrees
from jmcmc.run import progress
from jmcmc.run.storage import arrays, carried, checkpoint, memory
from tests.checks import assert_trees_equal, doubtful, key
from tests.contract_cases import CASES
from tests.long import model


@pytest.fixture(scope="module")
def whole():
    return model.sample()


@contextlib.contextmanager
def disk_fills(after):
    """Save at every chance, and fail at one of the flushes of a file that saving makes."""
    flushes = itertools.count()

    def flush(descriptor):
        if stat.S_ISREG(os.fstat(descriptor).st_mode) and next(flushes) == after:
            raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoint, "_SAVE_SECONDS", 0)
        patch.setattr(checkpoint, "_SAVING_SHARE", np.inf)
        patch.setattr(os, "fsync", flush)
        with pytest.raises(OSError, match="is safe"):
            yield


@contextlib.contextmanager
def ctrl_c(kind, after):
    chunks, add_chunk = itertools.count(1), kind.add_chunk

    def pressed(*arguments):
        if next(chunks) == after:
            signal.raise_signal(signal.SIGINT)
        add_chunk(*arguments)

    # A process that was started in the background ignores the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kind, "add_chunk", pressed)
        yield


@pytest.mark.quick
def test_a_checkpoint_changes_nothing_and_loads_whole(tmp_path, whole, compilations):
    saved = model.sample(checkpoint=tmp_path / "new" / "run")
    assert_trees_equal(saved, whole)
    with compilations() as compiled:
        assert_trees_equal(model.sample(checkpoint=str(tmp_path / "new" / "run")), whole)
    assert not compiled
    loaded = jm.load(tmp_path / "new" / "run")
    model.assert_same_draws(loaded, whole)
    assert loaded.ok and loaded.summary() == whole.summary()
    assert_trees_equal(*((r.mean, r.rhat, r.acceptance, r.state.position) for r in (loaded, whole)))


@settings(max_examples=5)
@given(st.lists(st.integers(1, 60), min_size=1, max_size=3))
def test_stops_at_any_write_and_resumes_to_the_same_bits(whole, stops):
    with tempfile.TemporaryDirectory() as folder:
        count = 0
        for stop in stops:
            with disk_fills(after=stop):
                model.sample(checkpoint=folder)
            so_far = jm.load(folder)
            assert count <= (count := so_far.draw_count) < 1000
            assert not so_far.ok and "unfinished" in so_far.summary()
            model.assert_same_draws(so_far, whole)
        assert_trees_equal(model.sample(checkpoint=folder), whole)


def test_a_resume_that_forgets_the_state_is_caught(tmp_path, whole, monkeypatch):
    with disk_fills(after=5):
        model.sample(checkpoint=tmp_path)
    assert 0 < jm.load(tmp_path).state.count[0] < whole.state.count[0] - 1000
    monkeypatch.setattr(carried, "restore", lambda name, fresh, saved: fresh)
    with pytest.raises(AssertionError), warnings.catch_warnings(action="ignore"):
        model.assert_same_draws(model.sample(checkpoint=tmp_path), whole)


@pytest.mark.slow
def test_killed_processes_resume_to_the_same_bits(tmp_path):
    assert sum(benchmark.kills(tmp_path, 2, [signal.SIGKILL, signal.SIGTERM]).values()) == 2


def test_more_draws_extend_a_run(tmp_path, whole):
    with warnings.catch_warnings(action="ignore"):
        model.assert_same_draws(model.sample(checkpoint=tmp_path, draws=993), whole)
    assert_trees_equal(model.sample(checkpoint=tmp_path), whole)
    with pytest.raises(jm.CheckpointError, match="already holds 1,000 draws"):
        model.sample(checkpoint=tmp_path, draws=999)


@pytest.mark.parametrize("name", ["Chromatic", "Gibbs with Enumerate, shuffled"])
def test_other_samplers_resume_too(tmp_path, name):
    case = CASES[name]
    call = key(), case.model.logdensity, case.model.exact, case.sampler
    options = {"support": case.model.support, "warmup": 120, "draws": 64, "thin": 2}
    unbroken = doubtful(*call, **options, progress=True)
    for stop in (4, 30):
        with disk_fills(after=stop):
            doubtful(*call, **options, checkpoint=tmp_path)
    assert_trees_equal(doubtful(*call, **options, checkpoint=tmp_path), unbroken)
    assert jm.load(tmp_path).summary() == unbroken.summary()


def test_running_statistics_resume_and_extend(tmp_path, whole, monkeypatch):
    monkeypatch.setattr("jmcmc.run.plan._STREAMED_CHUNK_BYTES", 48 * 100)
    unbroken = model.sample(store=False)
    with disk_fills(after=19):
        model.sample(store=False, checkpoint=tmp_path / "same")
    so_far = jm.load(tmp_path / "same")
    assert 0 < so_far.draw_count < 1000 and so_far.draws is None and so_far.ess["shift"] > 100
    expected = whole.draws["rates"][:, : so_far.draw_count].mean((0, 1))
    np.testing.assert_allclose(so_far.mean["rates"], expected, rtol=1e-5)
    assert_trees_equal(model.sample(store=False, checkpoint=tmp_path / "same"), unbroken)

    with warnings.catch_warnings(action="ignore"):
        model.sample(store=False, checkpoint=tmp_path / "longer", draws=300)
    longer = model.sample(store=False, checkpoint=tmp_path / "longer")
    assert_trees_equal(longer.state, whole.state)
    np.testing.assert_allclose(longer.statistics[:2], whole.statistics[:2], rtol=1e-5)


@pytest.mark.quick
def test_large_draws_stay_on_disk(tmp_path, whole, monkeypatch):
    monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 50_000)
    monkeypatch.setattr(pytrees, "_READ_VALUES", 1300)
    monkeypatch.setattr(pytrees, "_HELD_VALUES", 4000)
    for result in (model.sample(checkpoint=tmp_path), jm.load(tmp_path)):
        rates, expected = result.draws["rates"], np.asarray(whole.draws["rates"])
        assert isinstance(rates, arrays.OnDisk) and result.ok
        for index in (np.s_[1, 5:90:7], np.s_[..., -1], np.s_[:, ::-1], np.s_[[0, 2]], None):
            np.testing.assert_array_equal(rates[index], expected[index])
        with pytest.raises(IndexError):
            rates[4]
        assert (rates > 3).mean() == (expected > 3).mean() and rates.max() == expected.max()
        np.testing.assert_array_equal(jnp.asarray(rates), expected)
        np.testing.assert_allclose(result.statistics[:2], whole.statistics[:2], rtol=1e-5)
        quantiles = np.quantile(expected[:, ::3], [0.05, 0.5, 0.95], (0, 1))
        np.testing.assert_allclose(result.statistics.quantiles[:, :2], quantiles, rtol=1e-5)


def test_xarray_opens_the_draws(tmp_path, whole):
    model.sample(checkpoint=tmp_path)
    tree = xarray.open_datatree(tmp_path / "draws.zarr", engine="zarr", consolidated=False)
    assert tree["posterior/rates"].dims == ("chain", "draw", "rates_dim_0")
    np.testing.assert_array_equal(tree["posterior/rates"], whole.draws["rates"])
    np.testing.assert_array_equal(tree["sample_stats/logdensity"], whole.logdensity)


def test_any_tree_and_any_names_come_back(tmp_path):
    pair = collections.namedtuple("Pair", "z a")
    names = [
        "../up",
        "/root",
        "a/b",
        "A",
        "a",
        "a.b",
        "zarr.json",
        "chain",
        "σ",
        "x" * 300,
        "",
        ".",
    ]

    def keep(p):
        x = p["shift"]
        tree = {name: x + n for n, name in enumerate(names)}
        tree["a"] = {"b": pair(x > 2, [x.astype(jnp.bfloat16), (None, jnp.zeros((0, 2)))])}
        return tree | {"numbers": {3: x.astype(np.int8), 1: jnp.zeros(2, int)}}

    with warnings.catch_warnings(action="ignore"):
        kept, saved = model.sample(keep=keep), model.sample(keep=keep, checkpoint=tmp_path / "run")
    assert_trees_equal(saved.draws, kept.draws)
    loaded = jm.load(tmp_path / "run")
    assert loaded.draws["a"]["b"]["a"][0].dtype == jnp.bfloat16
    assert_trees_equal(*(jax.tree.leaves((r.draws, r.mean)) for r in (loaded, kept)))
    assert set(loaded.draws) == set(kept.draws) and loaded.summary() == kept.summary()
    assert os.listdir(tmp_path) == ["run"]
    tree = xarray.open_datatree(tmp_path / "run/draws.zarr", engine="zarr", consolidated=False)
    assert len(tree["posterior"].data_vars) == len(jax.tree.leaves(kept.draws))


def test_float64_loads_as_float64(tmp_path):
    with jax.enable_x64(True):
        result = doubtful(key(), lambda x: x - x * x, 0.0, jm.Metropolis(), checkpoint=tmp_path)
    assert_trees_equal(jm.load(tmp_path).draws, np.asarray(result.draws))


def test_a_loaded_run_starts_a_new_one(tmp_path, whole):
    model.sample(checkpoint=tmp_path)
    loaded = jm.load(tmp_path)
    with pytest.raises(ValueError, match="support= again"):
        model.sample(init=loaded, support=None)
    with pytest.raises(TypeError, match="no kernel"):
        loaded.kernel.init(model.INIT)
    more = model.sample(init=loaded)
    assert (more.state.count == 2 * whole.state.count).all()
    model.assert_right(more)


@pytest.mark.quick
def test_ctrl_c_hands_back_the_draws_so_far(whole):
    with ctrl_c(memory.Storage, 3), pytest.warns(jm.SamplingWarning, match="after 96 of 1,000"):
        result = model.sample(progress=True)
    assert not result.ok and result.draws["shift"].shape == (4, 96)
    model.assert_same_draws(result, whole)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    with ctrl_c(memory.Storage, 3), pytest.raises(KeyboardInterrupt):
        call = key(), lambda p: p["shift"], model.density(), model.INIT
        jm.expectation(*call, support=model.SUPPORT, progress=True)


def test_ctrl_c_in_the_last_piece_keeps_a_slow_run_and_stops_a_quick_one(whole, monkeypatch):
    monkeypatch.setattr(progress, "_WORTH_KEEPING_SECONDS", 0)
    with ctrl_c(memory.Storage, 1):
        assert_trees_equal(model.sample(), whole)
    monkeypatch.setattr(progress, "_WORTH_KEEPING_SECONDS", np.inf)
    with ctrl_c(memory.Storage, 1), pytest.raises(KeyboardInterrupt):
        model.sample()


@pytest.mark.parametrize("chains", [4, 256])
def test_ctrl_c_early_in_an_endless_run_gives_running_errors(chains, monkeypatch):
    monkeypatch.setattr("jmcmc.run.plan._STREAMED_CHUNK_BYTES", 48 * 1000)
    with ctrl_c(memory.Storage, 9), pytest.warns(jm.SamplingWarning, match="interrupted"):
        result = model.sample(chains=chains, draws=10**6, store=False)
    assert len(result.problems) == 1 and (result.mcse["rates"] < 0.05).all()
    assert (abs(result.mean["rates"] - model.SHAPES) < 4.5 * result.mcse["rates"]).all()


def test_ctrl_c_saves_all_that_was_drawn(tmp_path, whole):
    with ctrl_c(checkpoint.Checkpoint, 3), pytest.warns(jm.SamplingWarning, match="interrupted"):
        model.sample(checkpoint=tmp_path)
    assert jm.load(tmp_path).draw_count == 96 and not jm.load(tmp_path).ok
    assert_trees_equal(model.sample(checkpoint=tmp_path), whole)


def test_a_black_box_resumes_after_failing_and_must_not_change(tmp_path):
    calls, state = itertools.count(), {"fails_at": 600, "rate": 1.0}

    def simulator(x):
        if next(calls) == state["fails_at"]:
            raise RuntimeError("The licence server is down.")
        return 2 * np.log(x) - state["rate"] * x

    call = key(), jm.blackbox(simulator), 1.0, jm.Metropolis(scale=1.0)
    options = {"support": jm.positive, "warmup": 0, "draws": 300}
    with pytest.raises(jm.SamplingError, match="licence") as failure:
        doubtful(*call, **options, checkpoint=tmp_path)
    assert 100 < failure.value.result.draw_count == jm.load(tmp_path).draw_count < 300
    state["rate"] = 1.01
    with pytest.raises(jm.CheckpointError, match="differs in its model"):
        doubtful(*call, **options, checkpoint=tmp_path)
    state["rate"] = 1.0
    resumed = doubtful(*call, **options, checkpoint=tmp_path)
    np.testing.assert_array_equal(resumed.draws, doubtful(*call, **options).draws)
