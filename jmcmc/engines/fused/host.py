"""Compile a program with the machine's C++ compiler, and run it on all the cores."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np

from jmcmc.engines.fused.program import Program
from jmcmc.engines.fused.scalar import DTYPES, Unsupported

# Never -ffast-math: samplers rely on NaN and infinity. Loops come vectorised, so -O1 is enough.
FLAGS = (
    *("-std=c++17", "-O1", "-march=native", "-fexpensive-optimizations", "-ffp-contract=fast"),
    *("-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-fno-exceptions", "-w", "-pipe"),
    # Caps on two passes that are quadratic in the number of scalars, as from very many leaves.
    *("--param=ira-max-conflict-table-size=4", "--param=max-cselib-memory-locations=40"),
    *("-shared", "-fPIC", "-nodefaultlibs"),
)
_TARGET = "jmcmc_fused"
_HERE = Path(__file__).parent
compilers = ThreadPoolExecutor(thread_name_prefix="jmcmc-compiler")
_kernels: dict[int, Future[ctypes.CDLL]] = {}


def compile_library(source: str) -> ctypes.CDLL:
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    if compiler is None:
        raise Unsupported("this machine, which has no C++ compiler (c++ on PATH, or $CXX)")
    with tempfile.TemporaryDirectory(prefix="jmcmc") as folder:
        library = os.path.join(folder, "kernel.so")
        includes = f"-I{_HERE}", f"-I{jax.ffi.include_dir()}"
        command = compiler, *FLAGS, *includes, "-xc++", "-", "-o", library, "-lm", "-lc"
        try:
            # In a session of its own, or Ctrl-C would end it, and the failure would stay cached.
            options: Any = {"text": True, "capture_output": True, "start_new_session": True}
            subprocess.run(command, input=source, check=True, **options)
            return ctypes.CDLL(library)
        except (subprocess.CalledProcessError, OSError) as error:
            details = getattr(error, "stderr", None) or str(error)
            raise Unsupported(f"this machine, whose {compiler} failed: {details[:1500]}") from error


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_uint64, ctypes.c_void_p, ctypes.c_int)
def _wait_for(kernel: int, message: int, capacity: int) -> int | None:
    """Called by a kernel's first launch, so that its compiler runs beside JAX's."""
    try:
        return ctypes.cast(_kernels[kernel].result().chain, ctypes.c_void_p).value
    except Exception as error:
        text = f'A fused kernel did not build; use engine="scan". {error!r}'.encode()
        ctypes.memmove(message, text[: capacity - 1] + b"\0", min(len(text) + 1, capacity))
        return None


@functools.cache
def _runtime() -> Future[ctypes.CDLL]:
    return compilers.submit(compile_library, '#include "runtime.cc"')


@functools.cache
def _register() -> None:
    library = _runtime().result()
    hook = ctypes.c_void_p.in_dll(library, "wait_for")
    hook.value = ctypes.cast(_wait_for, ctypes.c_void_p).value
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(library.handler), platform="cpu")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def source(program: Program) -> tuple[str, int]:
    """The kernel, and the bytes of scratch memory that it needs."""
    pack = program.pack
    lines = ['#include "host.h"', program.functions]
    if pack:
        lines += [
            f"constexpr int W = vector_width({pack.width}, {pack.bits});",
            f"using Mask = Vector<i{pack.bits}, W>;",
            '#include "packs.h"',
        ]
    lines.append(
        'extern "C" void chain(char** buffers, const i64* rows, char* scratch, int count) {'
    )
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
        _runtime()

    def objection(self, program: Program, chains: int) -> str | None:
        """Why XLA would do better, if it would."""
        if program.largest_product * min(chains, 64) > 3_000_000:
            return "XLA is faster at large matrix products"
        return None

    def prepare(self, program: Program, chains: int) -> str:
        """Start the compiler. Returns how the chains will run."""
        self._start(program)
        _register()
        sharing = f", {program.pack.width} chains to a vector" if program.pack else ""
        return f"native code on all cores{sharing}"

    def _start(self, program: Program) -> tuple[int, int]:
        text, scratch_bytes = source(program)
        kernel = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1
        if kernel not in _kernels:
            _kernels[kernel] = compilers.submit(compile_library, text)
        return kernel, scratch_bytes

    def launch(
        self, program: Program, inputs: Sequence[jax.Array], chains: int
    ) -> Sequence[jax.Array]:
        """Run on `inputs` of shape (rows, size). Gives the outputs not empty, as (chains, size)."""
        kernel, scratch_bytes = self._start(program)
        outputs = [
            jax.ShapeDtypeStruct((chains, x.size), DTYPES[x.dtype])
            for x in program.outputs
            if x.size
        ]
        width, run = (program.pack.width, program.pack.chains) if program.pack else (1, 1)
        return jax.ffi.ffi_call(_TARGET, outputs)(
            *inputs,
            chains=np.int64(chains),
            kernel=np.int64(kernel),
            run=np.int64(run),
            scratch_bytes=np.int64(scratch_bytes),
            threads=np.int64(_cores()),
            width=np.int64(width),
        )
