"""Many devices. JAX counts them once, so a machine with one runs these in a subprocess."""

import functools
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jmcmc as jm
from jmcmc.run import draw, warmup
from tests.checks import assert_mean, assert_trees_equal, key
from tests.long import model

ROOT = Path(__file__).parents[2]
four_devices = pytest.mark.skipif(jax.device_count() != 4, reason="runs in a subprocess")


def start(*arguments, devices):
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "PYTEST_ADDOPTS": ""}
    return subprocess.Popen(
        [sys.executable, "-m", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | settings,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(*processes):
    try:
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(outputs)
    return outputs


@pytest.mark.skipif(jax.device_count() == 4, reason="this is the subprocess")
@pytest.mark.slow
def test_on_virtual_devices():
    (output,) = finish(start("pytest", "-q", __file__, "-k", "sharded", devices=4))
    assert "passed" in output and "skipped" not in output


def test_two_processes_give_the_posterior_of_one(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    finish(*(start("tests.long.process", address, rank, tmp_path, devices=2) for rank in (0, 1)))
    first, second = (dict(np.load(tmp_path / f"{rank}.npz")) for rank in (0, 1))
    saved = jm.load(tmp_path / "run")
    assert_trees_equal((first, second), (saved.draws, saved.draws))
    model.assert_right(saved)
    alone = model.sample(chains=7)
    for name, draws in first.items():
        assert_mean(draws - np.asarray(alone.draws[name])[::-1], 0, within=0.3)


@four_devices
@pytest.mark.parametrize(("engine", "chains"), [("fused", 8), ("scan", 5)])
def test_sharded_by_default(engine, chains):
    result = model.sample(chains=chains, engine=engine)
    assert result.ok and result.engine == engine and "on 4 devices" in str(result.engine)
    assert result.draws["shift"].shape == (chains, 1000)
    assert len(np.unique(result.draws["shift"][:, -1])) == chains
    if chains == 8:
        assert {part.data.shape for part in result.draws["shift"].addressable_shards} == {(2, 1000)}
    model.assert_right(result)
    assert model.sample(init=result, engine=engine).ok


@four_devices
def test_sharded_chains_are_the_chains_of_one_device():
    options = {"sampler": jm.Metropolis(scale=1.0), "chains": 6, "warmup": 0, "draws": 50}
    with pytest.warns(jm.SamplingWarning):
        shared = model.sample(**options, engine="scan")
        alone = model.sample(**options, engine="scan", mesh=jax.devices()[3:])
    assert alone.draws["shift"].devices() == {jax.devices()[3]}
    np.testing.assert_array_equal(shared.info.accepted, alone.info.accepted)
    np.testing.assert_allclose(shared.draws["rates"], alone.draws["rates"], rtol=1e-4)


@four_devices
def test_sharded_checkpoints_and_running_statistics(tmp_path):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"))
    whole = model.sample(chains=8, mesh=mesh)
    model.sample(chains=8, mesh=mesh, draws=500, checkpoint=tmp_path)
    model.assert_same_draws(model.sample(chains=8, mesh=mesh, checkpoint=tmp_path), whole)
    summed = model.sample(chains=8, mesh=mesh, store=False)
    np.testing.assert_allclose(summed.mean["rates"], whole.mean["rates"], rtol=1e-5)


@four_devices
def test_sharded_steps_do_not_communicate(monkeypatch):
    """In the compiled programs, no collective lies inside the loop over steps."""
    programs = {}

    def spy(function, *arguments):
        programs[function] = function.lower(*arguments).compile().as_text()
        return function(*arguments)

    for module, name in ((draw, "_chunk"), (warmup, "_run_windows")):
        monkeypatch.setattr(module, name, functools.partial(spy, getattr(module, name)))
    model.sample(chains=5, engine="scan")
    collective = r" (?:all-gather|all-reduce|all-to-all|collective-permute)\(.*op_name=\"([^\"]*)"
    assert len(programs) == 2
    for text in programs.values():
        assert "shard_map/while/body" in text
        places = re.findall(collective, text)
        assert places and not any("shard_map/while" in place for place in places)


@four_devices
def test_sharded_data_is_left_where_it_is():
    mesh = jax.make_mesh((2,), ("row",), (AxisType.Auto,), devices=jax.devices()[:2])
    shapes = jax.device_put(model.SHAPES, NamedSharding(mesh, PartitionSpec("row")))
    result = model.sample(logdensity=model.density(shapes))
    assert result.engine.devices == 1
    model.assert_right(result)
    with pytest.raises(ValueError, match="on no mesh"):
        model.sample(logdensity=model.density(shapes), mesh=mesh)


@four_devices
def test_sharded_gradient():
    def mean(shapes):
        options = {"support": model.SUPPORT, "chains": 8}
        estimate = jm.expectation(
            key(), lambda p: p["rates"].sum(), model.density(shapes), model.INIT, **options
        )
        assert estimate.result.engine.devices == 4
        return estimate

    slope = jm.derivative(mean)(model.SHAPES)
    np.testing.assert_array_less(abs(slope.value - 1), 4.5 * slope.stderr)
    assert (slope.stderr < 0.05).all()


@pytest.mark.parametrize("mesh", [4, [], "cpu", jax.devices()[:1] * 2])
def test_a_bad_mesh_is_refused(mesh):
    with pytest.raises(TypeError, match="distinct devices"):
        model.sample(mesh=mesh)
