"""Each operation gives what plain JAX gives, on each machine."""

import functools

import jax
import pytest

from tests.fused.machines import assert_same, on_gpu, one_step, run_fused
from tests.fused.operations import FAMILIES, arguments


def job(family, dtype):
    return one_step(FAMILIES[family], *arguments(dtype))


@functools.cache
def expected(family, dtype):
    with jax.default_device(jax.devices("cpu")[0]):
        results = jax.jit(jax.vmap(FAMILIES[family], (None, 0)))(*arguments(dtype))
    return jax.tree.map(lambda x: x[:, None], results)


@pytest.mark.parametrize("machine", ["host", "emulated-4", *on_gpu(1, 8, 64)])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("family", FAMILIES)
def test_operations_match_jax(family, dtype, machine):
    with jax.enable_x64(dtype == "float64"):
        assert_same(run_fused(machine, job(family, dtype))[1], expected(family, dtype))
