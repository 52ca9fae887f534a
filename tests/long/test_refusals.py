"""A folder that cannot be used is refused, and left as it was."""

import shutil
import zipfile

import filelock
import jax
import numpy as np
import pytest

import jmcmc as jm
from jmcmc.run.storage import arrays, checkpoint, folder
from tests.checks import key
from tests.long import model


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("original")
    model.sample(checkpoint=path)
    return path


@pytest.fixture
def run(original, tmp_path):
    """With no lock file, so that a refusal that made one would show."""
    return shutil.copytree(original, tmp_path / "run", ignore=shutil.ignore_patterns("*.lock"))


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


def assert_refused(path, message, **options):
    before = contents(path)
    with pytest.raises(jm.CheckpointError, match=message):
        model.sample(checkpoint=path, **{"draws": 2000} | options)
    assert contents(path) == before


@pytest.mark.quick
@pytest.mark.parametrize(
    ("part", "change"),
    [
        ("model", {"logdensity": model.density(centre=2.000001)}),
        ("data", {"logdensity": model.density(np.nextafter(model.SHAPES, 9))}),
        ("support", {"support": {"rates": jm.interval(0, 1e3)}}),
        ("sampler", {"sampler": jm.HMC(acceptance=0.95)}),
        ("sampler", {"sampler": jm.Metropolis()}),
        ("key", {"key": key(1)}),
        ("init", {"init": model.INIT | {"shift": 1.0}}),
        ("chains", {"chains": 5}),
        ("warmup", {"warmup": 77}),
        ("thin", {"thin": 2}),
        ("keep", {"keep": lambda p: p["shift"]}),
        ("store", {"store": False}),
    ],
)
def test_another_run(run, part, change):
    assert_refused(run, f"differs in its .*{part}", **change)


def test_the_same_run_written_another_way(run):
    init = {"shift": np.float64(0), "rates": np.ones(2)}
    model.sample(checkpoint=run, key=jax.random.PRNGKey(0), init=init, chains=4, progress=False)
    assert jm.load(run).ok


def flip(path):
    damaged = bytearray(path.read_bytes())
    place = len(damaged) // 2
    if path.suffix == ".npz":  # Its middle may be a zip header's time stamp, which nothing reads.
        with zipfile.ZipFile(path) as archive:
            member = max(map(archive.read, archive.namelist()), key=len)
        place = damaged.index(member) + len(member) // 2
    damaged[place] ^= 1
    path.write_bytes(damaged)


@pytest.mark.parametrize(
    "harm",
    [flip, lambda path: path.write_bytes(path.read_bytes()[:-9]), lambda path: path.unlink()],
)
@pytest.mark.parametrize(
    "name",
    ["jmcmc.npz", "draws.zarr/posterior/rates/c.0.0.0", "draws.zarr/sample_stats/faults/c.0.0"],
)
def test_a_damaged_file(run, name, harm):
    harm(run / name)
    assert_refused(run, "damaged")
    with pytest.raises(jm.CheckpointError, match="damaged"):
        jm.load(run)


@pytest.mark.parametrize("edit", [("1000", "999"), ("float32", "int32"), ("{", "")])
def test_damaged_metadata(run, edit):
    path = run / "draws.zarr/posterior/shift/zarr.json"
    path.write_text(path.read_text().replace(*edit))
    assert_refused(run, "damaged")


def assert_neither_loads_nor_resumes(path, message, **options):
    assert_refused(path, message, **options)
    with pytest.raises(jm.CheckpointError, match=message):
        jm.load(path)


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    path = tmp_path_factory.mktemp("other")
    model.sample(checkpoint=path, key=key(1))
    return path


@pytest.mark.parametrize("part", ["", "posterior/shift", "sample_stats/logdensity"])
def test_the_draws_of_another_run(run, other, part):
    shutil.copytree(other / "draws.zarr" / part, run / "draws.zarr" / part, dirs_exist_ok=True)
    assert_neither_loads_nor_resumes(run, "another run")


def test_the_draws_of_another_run_beside_a_run_in_warm_up(tmp_path, other, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(checkpoint.Checkpoint, "add_windows", lambda *_: 1 / 0)
        model.sample(checkpoint=tmp_path)
    shutil.copytree(other / "draws.zarr", tmp_path / "draws.zarr")
    assert_neither_loads_nor_resumes(tmp_path, "another run")


def test_arrays_that_have_changed_places(run):
    shift, logdensity = (
        run / "draws.zarr" / name / "c.0.0"
        for name in ("posterior/shift", "sample_stats/logdensity")
    )
    shutil.copy(logdensity, shift)
    assert_neither_loads_nor_resumes(run, "does not hold the draws")


@pytest.mark.parametrize("draws", [1010, 2000], ids=["still part-filled", "since filled"])
@pytest.mark.parametrize("in_memory", [1 << 26, 0], ids=["small", "large"])
def test_an_older_copy_of_one_file(run, draws, in_memory, monkeypatch):
    path = run / "draws.zarr/posterior/rates/c.0.0.0"
    older = path.read_bytes()
    model.sample(checkpoint=run, draws=draws)
    path.write_bytes(older)
    monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", in_memory)
    assert_neither_loads_nor_resumes(run, "older copy")


def test_draws_on_disk_outlast_an_extension_but_not_a_replacement(run, other, monkeypatch):
    expected = jm.load(run).draws["shift"]
    with monkeypatch.context() as patch:
        patch.setattr(arrays, "IN_MEMORY_BYTES", 0)
        shift = jm.load(run).draws["shift"]
    model.sample(checkpoint=run, draws=2000)
    np.testing.assert_array_equal(shift[..., -5:], expected[..., -5:])
    shutil.copytree(other, run, dirs_exist_ok=True)
    with pytest.raises(jm.CheckpointError, match="another run"):
        shift[0, 3]


def test_a_stale_soft_lock(run, monkeypatch):
    monkeypatch.setattr(filelock, "FileLock", filelock.SoftFileLock)
    (run / "jmcmc.lock").write_text("1\nanother-machine\n")
    assert_refused(run, r"delete .*jmcmc\.lock")
    (run / "jmcmc.lock").unlink()
    assert model.sample(checkpoint=run).ok


def test_a_run_that_was_written_while_this_one_started(tmp_path, other, monkeypatch):
    resume = checkpoint.Checkpoint.resume

    def overtaken(*arguments):
        shutil.copytree(other, tmp_path, dirs_exist_ok=True)
        return resume(*arguments)

    monkeypatch.setattr(checkpoint.Checkpoint, "resume", overtaken)
    with pytest.raises(jm.CheckpointError, match="while this one was starting"):
        model.sample(checkpoint=tmp_path)
    assert (tmp_path / "jmcmc.npz").read_bytes() == (other / "jmcmc.npz").read_bytes()


def test_a_later_format(run, monkeypatch):
    saved = folder.read(run)
    with monkeypatch.context() as patch:
        patch.setattr(folder, "FORMAT", 3)
        folder.write(run, saved)
    assert_refused(run, "format 3.*Upgrade")


def test_a_second_writer_but_not_a_reader(tmp_path, monkeypatch):
    add_chunk, tried = checkpoint.Checkpoint.add_chunk, []

    def intrude(*arguments):
        if not tried:
            tried.append(jm.load(tmp_path))
            assert_refused(tmp_path, "Another run is writing")
        add_chunk(*arguments)

    monkeypatch.setattr(checkpoint.Checkpoint, "add_chunk", intrude)
    assert model.sample(checkpoint=tmp_path).ok and not tried[0].ok


def test_something_else(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    assert_refused(tmp_path, r"holds thesis\.tex")
    with pytest.raises(jm.CheckpointError, match="is a file"):
        model.sample(checkpoint=tmp_path / "thesis.tex")
    with pytest.raises(jm.CheckpointError, match="not a checkpoint"):
        jm.load(tmp_path)
    with pytest.raises(FileNotFoundError):
        jm.load(tmp_path / "elsewhere")


def test_a_bad_start_leaves_the_folder_free(tmp_path):
    with pytest.raises(ValueError, match="off the support"):
        model.sample(checkpoint=tmp_path, init=model.INIT | {"rates": [-1.0, 1.0]})
    assert model.sample(checkpoint=tmp_path).ok


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match="path of a folder"):
        model.sample(checkpoint=True)
    with pytest.raises(ValueError, match="mounted file system"):
        model.sample(checkpoint="")
    with pytest.raises(ValueError, match="under jit"):
        jax.jit(lambda: model.sample(checkpoint=tmp_path))()
