"""What can be checked of the CUDA path without a GPU: NVRTC, and the choices from shapes."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmcmc import engines
from jmcmc.engines import fused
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
