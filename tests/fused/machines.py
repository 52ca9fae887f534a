"""The machines that the tests run kernels on, and the comparison with plain JAX."""

import ctypes
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jmcmc.engines import Job, fused, scan
from jmcmc.engines.fused import packs
from jmcmc.engines.fused.cuda import Cuda
from jmcmc.engines.fused.host import Host
from jmcmc.engines.fused.toolchain import compile_library


class Emulated(Cuda):
    """Runs the CUDA source itself on the host, with cooperating lanes."""

    platform = "cpu"

    def prepare(self, program, chains):
        return "emulated"

    def call(self, kernel, inputs, outputs):
        header = Path(__file__).with_name("emulator.h")
        entry = "static void start_lane() { call(run); }"
        library = compile_library(f'#include "{header}"\n{kernel.source}\n{entry}')

        def emulate(*arrays):
            results = [np.full(x.shape, 77, x.dtype) for x in outputs]
            buffers = [*map(np.ascontiguousarray, arrays), *results]
            pointers = (ctypes.c_void_p * len(buffers))(*(x.ctypes.data for x in buffers))
            library.emulate(pointers, kernel.blocks, kernel.threads, self.fixed_lanes)
            return [x.view(np.uint8) for x in results]

        # As bytes, since a callback's thread may not have x64 on.
        raw = [
            jax.ShapeDtypeStruct((x.shape[0], x.shape[1] * x.dtype.itemsize), np.uint8)
            for x in outputs
        ]
        results = jax.pure_callback(emulate, raw, *(x.view(np.uint8) for x in inputs))
        return [result.view(x.dtype) for result, x in zip(results, outputs, strict=True)]


def machine(name):
    """`host`, `packed`, `emulated-LANES` or `gpu-LANES`. 0 lanes are as the engine chooses."""
    kind, _, lanes = name.partition("-")
    if kind in ("host", "packed"):
        return Host(), jax.devices("cpu")[0]
    if kind == "emulated":
        return Emulated("9.0", 132, int(lanes)), jax.devices("cpu")[0]
    if jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")
    device = jax.devices()[0]
    return Cuda(device.compute_capability, device.core_count, int(lanes) or None), device


def on_gpu(*lanes):
    return [pytest.param(f"gpu-{count}", marks=pytest.mark.gpu) for count in lanes]


def fuse(name, job):
    """Trace `job` for this machine. The host packs chains into vectors only if it is `packed`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packs, "GAIN", 1e-9 if name == "packed" else 1e9)
        patch.setattr(packs, "FEWEST_CHAINS", 1)
        if name == "packed":  # However long the loops and large the arrays.
            patch.setattr(packs, "LONGEST_SUM", np.inf)
            patch.setattr(packs, "_CACHED_ELEMENTS", np.inf)
        carry, records, how = fused.run(job, machine(name)[0])
    assert ("to a vector" in how) == (name == "packed")
    return carry, records


def run_fused(name, job):
    with jax.default_device(machine(name)[1]):
        return jax.jit(lambda s, c: fuse(name, job._replace(shared=s, carry=c)))(
            job.shared, job.carry
        )


def run_scan(job):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.jit(lambda s, c: scan.run(job._replace(shared=s, carry=c)))(
            job.shared, job.carry
        )


def one_step(function, shared, carry):
    """A job that records `function(shared, carry)`."""
    return Job(lambda shared, carry, _: (carry, function(shared, carry)), shared, carry, 1, 1)


def assert_same(actual, expected, slack=1.0):
    """Integers agree exactly, and floats to within `slack` times some hundred roundings."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    wrong = []
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), jax.tree_util.keystr(path)
        if jnp.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, b = jax.random.key_data(a), jax.random.key_data(b)
        tolerance = 200 * slack * np.finfo(a.dtype).eps if a.dtype.kind == "f" else 0
        try:
            if tolerance:
                np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)
            else:
                np.testing.assert_array_equal(a, b)
        except AssertionError as error:
            wrong.append(f"{jax.tree_util.keystr(path)}{error}")
    assert not wrong, "\n".join(wrong)
