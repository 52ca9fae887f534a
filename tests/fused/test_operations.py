"""Each operation gives what plain JAX gives, on each machine."""

import functools

import jax
import pytest

from tests.fused.machines import assert_same, one_step, run_fused
from tests.fused.operations import FAMILIES, arguments


def job(family, dtype):
    return one_step(FAMILIES[family], *arguments(dtype))


@functools.cache
def expected(family, dtype):
    plain = jax.vmap(FAMILIES[family], (None, 0))
    # The t's derivative cancels, and XLA's own rewrites move it by more than the tolerance.
    plain = plain if family == "special_functions" else jax.jit(plain)
    with jax.default_device(jax.devices("cpu")[0]):
        results = plain(*arguments(dtype))
    return jax.tree.map(lambda x: x[:, None], results)


def cases():
    for family in FAMILIES:
        machines = ["host", "emulated-4", *["packed"] * (family != "parting_ways")]
        yield from ((family, "float32", machine) for machine in machines)
        if family not in ("integers", "rearranging", "parting_ways"):
            yield family, "float64", "host"
        for dtype, lanes in (("float32", 1), ("float32", 64), ("float64", 8)):
            yield pytest.param(family, dtype, f"gpu-{lanes}", marks=pytest.mark.gpu)
    yield from (("elementwise", "float64", machine) for machine in ("packed", "emulated-4"))


@pytest.mark.parametrize(("family", "dtype", "machine"), list(cases()))
def test_operations_match_jax(family, dtype, machine):
    with jax.enable_x64(dtype == "float64"):
        assert_same(run_fused(machine, job(family, dtype))[1], expected(family, dtype))
