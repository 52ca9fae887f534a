"""What can be checked of the CUDA path without a GPU: NVRTC, and the choices from shapes."""

import re
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jmcmc as jm
from jmcmc import engines
from jmcmc.engines import fused
from jmcmc.engines.fused import nvrtc
from jmcmc.engines.fused.cuda import Cuda
from tests.fused import test_jobs
from tests.fused.machines import assert_same, machine, one_step, run_scan
from tests.fused.operations import FAMILIES, arguments

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is installed on Linux only")


def lower(job, lanes=None, only_if_faster=False):
    def run(shared, carry):
        h100 = Cuda("9.0", 132, lanes)
        return fused.run(job._replace(shared=shared, carry=carry), h100, only_if_faster)[:2]

    return jax.jit(run).trace(job.shared, job.carry).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("family", "dtype"),
    [("elementwise", "float32"), ("elementwise", "float64"), ("reductions", "float32")],
)
def test_nvrtc_compiles_the_operations(family, dtype):
    with jax.enable_x64(dtype == "float64"):
        assert ".entry run" in lower(one_step(FAMILIES[family], *arguments(dtype)), 8)


@pytest.mark.quick
@pytest.mark.parametrize("lanes", [1, 128])
def test_nvrtc_compiles_a_job(lanes):
    assert ("bar.sync" in lower(test_jobs.job(), lanes)) == (lanes > 32)


def mean_job(rows, chains, function=jnp.sum):
    def step(y, x):
        return function(jnp.exp(x * y))

    return one_step(step, *(jax.ShapeDtypeStruct((n,), np.float32) for n in (rows, chains)))


@pytest.mark.parametrize(
    ("rows", "chains", "blocks", "threads"),
    [(2, 4096, 128, 32), (20_000, 256, 256, 256)],
    ids=["a thread for a small model", "a block for a long sum"],
)
def test_lanes_follow_the_shapes(rows, chains, blocks, threads):
    text = lower(mean_job(rows, chains))
    assert f"grid_x = {blocks} " in text
    assert f"block_x = {threads} " in text


@pytest.mark.parametrize(
    ("job", "reason"),
    [
        (mean_job(100_000, 4), "too few"),
        (mean_job(100_000, 1024, jnp.max), "caches"),
        (mean_job(500, 1024, lambda y: jnp.outer(y, y) @ y), "matrix products"),
    ],
)
def test_what_is_left_to_xla(job, reason):
    with pytest.raises(fused.Unprofitable, match=reason):
        lower(job, only_if_faster=True)


def test_a_call_that_lands_on_the_cpu_runs_there():
    job = test_jobs.job()
    run = jax.jit(lambda shared: fused.run(job._replace(shared=shared), Cuda("9.0", 132))[:2])
    assert_same(run(jax.device_put(job.shared, jax.devices("cpu")[0])), run_scan(job))


@pytest.mark.gpu
def test_auto_follows_the_default_device():
    for name, word in (("gpu-0", "CUDA"), ("host", "native")):
        with jax.default_device(machine(name)[1]):
            _, _, engine = jax.jit(lambda: engines.run(test_jobs.job()))()
        assert engine == "fused"
        assert word in engine.reason


@pytest.mark.skipif(not shutil.which("ptxas"), reason="needs the CUDA toolkit's ptxas")
def test_float64_nuts_in_2000_dimensions_fits_in_shared_memory(monkeypatch, tmp_path):
    sources = []
    monkeypatch.setattr(fused, "default_machine", lambda: Cuda("9.0", 132))
    monkeypatch.setattr(nvrtc, "prepare", lambda source, _: sources.append(source))

    def sample(key):
        start = jnp.zeros(2000)
        return jm.sample(key, lambda x: -(x**2).sum() / 2, start, jm.NUTS(), engine="fused").mean

    with jax.enable_x64():
        jax.eval_shape(sample, jax.random.key(0))
    assert len(sources) == 2
    for source in sources:
        # The installed ptxas may be older than NVRTC.
        code = re.sub(r"\.version \S+", ".version 8.0", nvrtc.ptx(source, "9.0"))
        (tmp_path / "run.ptx").write_text(code)
        subprocess.run(["ptxas", "-O0", "-arch=sm_90", "run.ptx"], cwd=tmp_path, check=True)


def test_division_and_products_round_as_written():
    text = lower(one_step(lambda s, x: (1 - x / s >= 0, x * s - 1 >= 0), np.float32(3), np.ones(2)))
    assert "div.rn.f32" in text and "mul.rn.f32" in text and "fma" not in text


@pytest.mark.parametrize(
    ("capability", "driver", "reason"),
    [("7.0", (99, 0), "compute capability 7.0"), ("9.0", (12, 2), "a driver for CUDA 12.2")],
)
def test_an_old_gpu_or_driver_is_left_to_scan(capability, driver, reason, monkeypatch):
    monkeypatch.setattr(fused, "default_machine", lambda: Cuda(capability, 80))
    monkeypatch.setattr(nvrtc, "driver_version", lambda: driver)
    engine = test_jobs.chosen(jnp.sin)
    assert engine == "scan"
    assert reason in engine.reason


def test_a_gpu_newer_than_nvrtc_gets_the_newest_code_that_it_makes(monkeypatch):
    monkeypatch.setattr(fused, "default_machine", lambda: Cuda("99.0", 80))
    assert test_jobs.chosen(jnp.sin) == "fused"


def test_a_kernel_that_nvrtc_refuses_is_left_to_scan_once(monkeypatch):
    monkeypatch.setattr(fused, "default_machine", lambda: Cuda("9.0", 80))
    with monkeypatch.context() as patch:
        patch.setattr(nvrtc, "_OPTIONS", ("--no-such-option",))
        assert "NVRTC could not compile" in test_jobs.chosen(jnp.cos).reason
    assert test_jobs.chosen(jnp.cos) == "fused"
