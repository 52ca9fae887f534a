"""Lay a program out on a GPU, and have XLA launch it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import jax
import numpy as np

from jmcmc.engines.fused import nvrtc
from jmcmc.engines.fused.program import Translation
from jmcmc.engines.fused.scalar import DTYPES

WARP = 32
LANES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_SHARED_A_BLOCK = 47 * 1024  # CUDA's limit on static shared memory, less room for sums
_FEW_SERIAL_INSTRUCTIONS = 2**14
_SHARED_A_CORE = 160 * 1024


class CudaKernel(NamedTuple):
    source: str
    blocks: int
    threads: int
    scratch_bytes: int  # in global memory
    chain_minor: bool  # whether the outputs have the chains on their last axis


@dataclass(frozen=True)
class Cuda:
    capability: str
    cores: int  # streaming multiprocessors
    fixed_lanes: int | None = None
    platform: ClassVar[str] = "cuda"
    on_host: ClassVar[bool] = False

    def cycles(self, program: Translation, chains: int, lanes: int) -> float:
        """A rough time for one step of all chains."""
        in_loops = sum(work * -(-n // lanes) for n, work in program.work.items() if n > 1)
        steps = math.log2(min(lanes, WARP)) + (lanes > WARP) * (4 + lanes / WARP)
        serial = program.work[1] + 4 * steps * program.exchanges
        # A core issues four instructions a cycle. A lone warp waits some cycles for each result,
        # though less in a loop, whose turns overlap.
        queue = max(1, chains * lanes / WARP / (4 * self.cores))
        together = max(1, WARP // lanes)
        memory = together * sum(array.bytes for array in program.scratch)
        spilled = max(0, 1 - self.room(-(-chains // together)) / max(memory, 1))
        return (serial * (3 + queue) + in_loops * (1 + queue / 2)) * (1 + 1.5 * spilled)

    def room(self, blocks: int) -> int:
        """The shared memory that a block may use, so that enough blocks fit on a core."""
        return min(_SHARED_A_BLOCK, _SHARED_A_CORE // min(16, -(-blocks // self.cores)))

    def lanes(self, program: Translation, chains: int) -> int:
        return self.fixed_lanes or min(LANES, key=functools.partial(self.cycles, program, chains))

    def objection(self, program: Translation, chains: int) -> str | None:
        """Why XLA would do better, if it would."""
        if program.largest_product * max(chains, 1024) > 2**26:
            return "XLA is faster at large matrix products"
        if program.work[1] > _FEW_SERIAL_INSTRUCTIONS:  # XLA would launch kernels for each turn.
            return None
        if max(program.work) > 2**15 and 2 * chains < self.cores:
            return "the chains are too few to fill the GPU, and XLA spreads a long axis over it"
        memory = sum(array.bytes for array in program.scratch)
        if memory > 2**17 and memory * chains > 2**26:
            return "the chains' arrays are too large for the GPU's caches"
        return None

    def prepare(self, program: Translation, chains: int) -> str:
        rows = [chains if x.per_chain else 1 for x in program.inputs]
        nvrtc.prepare(self.kernel(program, rows, chains).source, self.capability)
        return "one CUDA kernel for the whole chain"

    def kernel(self, program: Translation, rows: Sequence[int], chains: int) -> CudaKernel:
        lanes = self.lanes(program, chains)
        threads = max(lanes, WARP)
        together = threads // lanes
        blocks = -(-chains // together)
        parameters, lines = [], []
        for ((name, dtype, size), *_), count in zip(program.inputs, rows, strict=True):
            parameters.append(f"const {dtype}* __restrict__ {name}_all")
            row = f" + chain / {chains // count} * {size}" if count > 1 else ""
            lines.append(f"const {dtype}* {name} = {name}_all{row};")
        for name, dtype, size in filter(lambda array: array.size, program.outputs):
            parameters.append(f"{dtype}* __restrict__ {name}_all")
            stride, start = (chains, "chain") if together > 1 else (1, f"chain * {size}")
            lines.append(f"Strided<{dtype}, i64, {stride}> {name}{{{name}_all + {start}}};")
        room, spilled = self.room(blocks), 0  # The smallest arrays go in shared memory.
        for array in sorted(program.scratch, key=lambda array: array.bytes):
            name, dtype, size = array
            needed = -(-array.bytes * together // 128) * 128
            if needed <= room:
                room -= needed
                lines.append(f"__shared__ {dtype} {name}_all[{size * together}];")
            else:
                lines.append(f"{dtype}* {name}_all = ({dtype}*)(SPILLED + {spilled});")
                spilled += needed
            lines.append(f"Strided<{dtype}, i32, {together}> {name}{{{name}_all + slot}};")
        # After each block's own memory comes that of each data set.
        sets = max(n for n, x in zip(rows, program.inputs, strict=True) if not x.per_chain)
        scratch_bytes = blocks * spilled
        for array in program.common:
            name, dtype, size = array
            start = f"({dtype}*)(scratch + {scratch_bytes}ll) + chain / {chains // sets} * {size}"
            lines.append(f"{dtype}* {name} = {start};")
            scratch_bytes += -(-array.bytes * sets // 128) * 128
        parameters += ["u8* scratch"] * (scratch_bytes > 0)
        source = (
            f"constexpr int LANES = {lanes}, CHAINS = {chains};",
            '#include "cuda.h"',
            program.functions,
            f"#define SPILLED scratch + blockIdx.x * {spilled}ll",
            f'extern "C" __global__ void __launch_bounds__(BLOCK) run({", ".join(parameters)}) {{',
            *("PLACE;", *lines, program.body, "}"),
        )
        return CudaKernel("\n".join(source), blocks, threads, scratch_bytes, together > 1)

    def launch(
        self, program: Translation, inputs: Sequence[jax.Array], chains: int
    ) -> Sequence[jax.Array]:
        kernel = self.kernel(program, [len(x) for x in inputs], chains)
        types = [
            jax.ShapeDtypeStruct(
                (size, chains) if kernel.chain_minor else (chains, size), DTYPES[t]
            )
            for _, t, size in program.outputs
            if size
        ]
        scratch = jax.ShapeDtypeStruct((kernel.scratch_bytes // 128, 128), np.uint8)
        outputs = self.call(kernel, inputs, types + [scratch] * (kernel.scratch_bytes > 0))
        return [x.T if kernel.chain_minor else x for x in outputs[: len(types)]]

    def call(
        self,
        kernel: CudaKernel,
        inputs: Sequence[jax.Array],
        outputs: Sequence[jax.ShapeDtypeStruct],
    ) -> Sequence[jax.Array]:
        """This target is internal to XLA. It passes the kernel the inputs, then the outputs."""
        ptx = nvrtc.ptx(kernel.source, self.capability)
        escaped = ptx.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        sizes = {"grid_x": kernel.blocks, "block_x": kernel.threads, "shared_mem_bytes": 0}
        sizes |= dict.fromkeys(("grid_y", "grid_z", "block_y", "block_z"), 1)
        numbers = ", ".join(f"{name} = {size} : i32" for name, size in sizes.items())
        config = f'{{name = "run", kernel_type = "ptx", kernel_data = "{escaped}", {numbers}}}'
        return jax.ffi.ffi_call(
            "__gpu$xla.gpu.ptx", outputs, custom_call_api_version=1, legacy_backend_config=config
        )(*inputs)
