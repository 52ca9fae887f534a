"""Run a program on all the cores of the host."""

import os
from collections.abc import Sequence
from typing import ClassVar

import jax
import numpy as np

from jmcmc.engines.fused import runtime
from jmcmc.engines.fused.program import Translation
from jmcmc.engines.fused.scalar import DTYPES


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def source(program: Translation) -> tuple[str, int]:
    """The kernel, and the bytes of scratch memory that it needs."""
    pack = program.pack
    lines = ['#include "host.h"', program.functions]
    if pack:
        lines += [
            f"constexpr int W = vector_width({pack.width}, {pack.bits});",
            f"using Mask = Vector<i{pack.bits}, W>;",
            '#include "packs.h"',
        ]
    lines.append('extern "C" KERNEL(chain) {')
    lines += ["for (int done = 0; done < count; done += W) {" if pack else "{"]
    arrays = [(x.array, x.per_chain) for x in program.inputs]
    for k, ((name, dtype, size), own) in enumerate(
        arrays + [(x, True) for x in program.outputs if x.size]
    ):
        start = f"({dtype}*)buffers[{k}] + rows[{k}] * {size}"
        if pack and own:
            lines.append(
                f"Rows<{dtype}, {size}> {name}{{{start} + i64(done) * {size}, count - done}};"
            )
        else:
            lines.append(f"{dtype}* __restrict {name} = {start};")
    offset = 0
    for array in (*program.scratch, *program.common):
        width = pack.width if pack and array in program.scratch else 1
        type_ = f"Packed<{array.dtype}>" if width > 1 else f"{array.dtype}*"
        lines.append(f"{type_} {array.name}{{({array.dtype}*)(scratch + {offset})}};")
        offset += -(-array.bytes * width // 64) * 64
    return "\n".join([*lines, program.body, "}}"]), max(offset, 64)


class Host:
    platform: ClassVar[str] = "cpu"
    on_host: ClassVar[bool] = True

    def __init__(self) -> None:
        runtime.begin()

    def objection(self, program: Translation, chains: int) -> str | None:
        """Why XLA would do better, if it would."""
        if program.largest_product * min(chains, 64) > 3_000_000:
            return "XLA is faster at large matrix products"
        return None

    def prepare(self, program: Translation, chains: int) -> str:
        """Start the compiler. Returns how the chains will run."""
        runtime.prepare(runtime.KernelSource.of(source(program)[0]))
        sharing = f", {program.pack.width} chains to a vector" if program.pack else ""
        return f"native code on all cores{sharing}"

    def launch(
        self, program: Translation, inputs: Sequence[jax.Array], chains: int
    ) -> Sequence[jax.Array]:
        """Run on `inputs` of shape (rows, size). Gives the outputs not empty, as (chains, size)."""
        text, scratch_bytes = source(program)
        kernel = runtime.KernelSource.of(text)
        outputs = [
            jax.ShapeDtypeStruct((chains, x.size), DTYPES[x.dtype])
            for x in program.outputs
            if x.size
        ]
        width, run = (program.pack.width, program.pack.chains) if program.pack else (1, 1)
        return jax.ffi.ffi_call(runtime.TARGET, outputs)(
            *inputs,
            chains=np.int64(chains),
            kernel=np.int64(kernel.number),
            run=np.int64(run),
            scratch_bytes=np.int64(scratch_bytes),
            source=kernel.packed,
            threads=np.int64(_cores()),
            width=np.int64(width),
        )
