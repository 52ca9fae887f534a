"""Every format opens. The folders beside this file must stay as they are, for later releases."""

import collections
import dataclasses
import shutil
import zipfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import zarr

import jmcmc as jm
from jmcmc.run.storage import load
from tests.checks import assert_moments, key
from tests.long.test_refusals import contents

HERE = Path(__file__).parent
SUPPORT = {"k": jm.integer(5, 7), "rates": jm.positive}


def logdensity(p):
    return (2 * jnp.log(p["rates"]) - p["rates"]).sum()


def assert_whole(loaded, draws=12):
    assert loaded.draws["rates"].shape == (2, draws, 2) and loaded.draws["k"].dtype == np.int32
    assert set(np.unique(loaded.draws["k"])) <= {5, 6, 7} and (loaded.draws["rates"] > 0).all()
    np.testing.assert_allclose(loaded.mean["rates"], loaded.draws["rates"].mean((0, 1)), rtol=1e-5)
    for name, position in loaded.state.position.items():
        np.testing.assert_array_equal(position, loaded.draws[name][:, -1])
    expected = (2 * np.log(loaded.draws["rates"]) - loaded.draws["rates"]).sum(-1)
    np.testing.assert_allclose(loaded.logdensity, expected, atol=1e-5)
    assert set(loaded.acceptance) == {"k", "rates"} and not loaded.info.divergent.any()


@pytest.mark.quick
@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_a_finished_run_opens(name):
    loaded = jm.load(HERE / name)
    assert_whole(loaded)
    assert not loaded.ok and "effective sample size" in loaded.summary()


def test_an_unfinished_run_of_format_1_opens():
    loaded = jm.load(HERE / "format_1_unfinished")
    assert_whole(loaded, loaded.draw_count)
    assert not loaded.ok and f"{loaded.draw_count} of 40 draws" in loaded.summary()


@pytest.mark.parametrize(
    "name", ["format_1", "format_1_unfinished", "format_1_in_warmup", "format_2"]
)
def test_a_new_run_starts_from_it(name):
    result = jm.sample(key(), logdensity, jm.load(HERE / name), support=SUPPORT, draws=4000)
    assert_moments(result.draws["rates"], 3, 3**0.5)


def test_format_1_is_not_carried_on_in_place(tmp_path):
    path = shutil.copytree(HERE / "format_1_unfinished", tmp_path / "run")
    before = contents(path)
    with pytest.raises(jm.CheckpointError, match=r"jmcmc 0\.2\.0.*jm\.load"):
        init = {"k": 6, "rates": [1.0, 1.0]}
        jm.sample(key(), logdensity, init, support=SUPPORT, chains=2, checkpoint=path)
    assert contents(path) == before


def test_format_1_as_numpy_before_2_2_wrote_it(tmp_path):
    path = shutil.copytree(HERE / "format_1", tmp_path / "run")
    with np.load(path / "jmcmc.npz") as archive:
        saved = dict(archive, allow_pickle=np.False_)
    with zipfile.ZipFile(path / "jmcmc.npz", "w") as archive:
        for name, array in saved.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, array)
    assert_whole(jm.load(path))


@pytest.mark.parametrize(
    ("draw", "value", "message"), [(-1, 2.5, "not where this run's"), (3, np.nan, "blank")]
)
def test_format_1_with_draws_that_are_not_its_own(tmp_path, draw, value, message):
    path = shutil.copytree(HERE / "format_1", tmp_path / "run")
    zarr.open_array(path / "draws.zarr/posterior/rates", mode="r+")[:, draw] = value
    with pytest.raises(jm.CheckpointError, match=message):
        jm.load(path)


def test_a_folder_opens_after_the_statistics_and_the_sampler_s_have_grown(monkeypatch):
    statistics = collections.namedtuple("Statistics", [*load.Statistics._fields, "skew"])
    fields = [field.name for field in dataclasses.fields(load.SamplerStatistics)]
    monkeypatch.setattr(load, "Statistics", statistics)
    monkeypatch.setattr(
        load,
        "SamplerStatistics",
        dataclasses.make_dataclass("SamplerStatistics", ["moves", *fields]),
    )
    loaded = jm.load(HERE / "format_1")
    assert_whole(loaded)
    assert np.isnan(loaded.statistics.skew).tolist() == [True] * 3
