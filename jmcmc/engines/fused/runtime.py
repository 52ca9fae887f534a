"""Python's side of `runtime.cc`: it builds the kernels that XLA asks for, and unloads old ones."""

import base64
import ctypes
import functools
import hashlib
import time
import zlib
from collections.abc import Hashable
from typing import NamedTuple

import jax

from jmcmc.engines.fused import toolchain
from jmcmc.engines.fused.builds import Builds

TARGET = "jmcmc_fused"
_STOPPING_SECONDS = 0.05  # long enough for a loop of launches to reach its next
_loaded: list[ctypes.CDLL] = []  # the runtime, once XLA has it


class KernelSource(NamedTuple):
    """A kernel's source. XLA's program holds it, so it outlives the kernel's library."""

    number: int
    packed: str

    @classmethod
    def of(cls, text: str) -> "KernelSource":
        number = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1
        return cls(number, base64.b64encode(zlib.compress(text.encode(), 1)).decode())

    def build(self) -> ctypes.CDLL:
        return toolchain.compile_library(zlib.decompress(base64.b64decode(self.packed)).decode())


def _unload(number: Hashable, library: ctypes.CDLL) -> bool:
    assert isinstance(number, int)
    if _loaded and not _loaded[0].forget(ctypes.c_uint64(number)):
        return False
    ctypes.CDLL(None).dlclose(ctypes.c_void_p(library._handle))
    return True


kernels: Builds[ctypes.CDLL] = Builds(_unload)
_runtimes: Builds[ctypes.CDLL] = Builds()
_build_runtime = functools.partial(toolchain.compile_library, '#include "runtime.cc"')


@ctypes.CFUNCTYPE(
    ctypes.c_void_p,
    ctypes.c_uint64,
    ctypes.c_void_p,
    ctypes.c_size_t,
    ctypes.c_void_p,
    ctypes.c_int,
)
def _wait_for(number: int, packed: int, length: int, message: int, capacity: int) -> int | None:
    """Called by a kernel's first launch, so that its compiler runs beside JAX's."""
    try:
        source = KernelSource(number, ctypes.string_at(packed, length).decode())
        return ctypes.cast(kernels.result(number, source.build).chain, ctypes.c_void_p).value
    except BaseException as error:  # Nothing can be raised through C, not even Ctrl-C.
        text = (str(error) or repr(error)).encode()
        ctypes.memmove(message, text[: capacity - 1] + b"\0", min(len(text) + 1, capacity))
        return None


def prepare(source: KernelSource) -> None:
    """Have XLA ready to launch `source`."""
    if not _loaded:
        library = _runtimes.result(TARGET, _build_runtime)
        hook = ctypes.c_void_p.in_dll(library, "wait_for")
        hook.value = ctypes.cast(_wait_for, ctypes.c_void_p).value
        jax.ffi.register_ffi_target(TARGET, jax.ffi.pycapsule(library.handler), platform="cpu")
        _loaded.append(library)
    kernels.require(source.number, source.build)


def begin() -> None:
    """Start building the runtime, which every kernel needs."""
    _runtimes.start(TARGET, _build_runtime)


def stop_kernels() -> None:
    """Make the launches in progress end with an error."""
    if _loaded:
        _loaded[0].toggle_stop()
        try:
            time.sleep(_STOPPING_SECONDS)
        finally:
            _loaded[0].toggle_stop()
