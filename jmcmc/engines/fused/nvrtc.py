"""Compile CUDA source to PTX, which the driver then compiles for the GPU."""

import functools
from pathlib import Path
from types import ModuleType

from jmcmc.engines.fused.builds import Builds, Failure
from jmcmc.engines.fused.scalar import Unsupported

# Division and square root round correctly, and nothing is fused unasked: see rounding.py.
_OPTIONS = (f"-I{Path(__file__).parent}", "-std=c++17", "-w", "--fmad=false")
_OLDEST_ARCHITECTURE = 70  # the first with `__match_any_sync`
_LONGEST_MESSAGE = 600
_compiled: Builds[str] = Builds()


def prepare(source: str, capability: str) -> None:
    """Start compiling, if this GPU and its driver could run the result."""
    needed, driver = tuple(_library().nvrtcVersion()[1:]), driver_version()
    if driver and driver < needed:
        raise Unsupported(
            "a driver for CUDA {}.{}, which cannot load the code of NVRTC {}.{} (update the "
            "driver, or install an NVRTC no newer than it)".format(*driver, *needed)
        )
    architecture = _architecture(capability)
    _compiled.require((source, architecture), functools.partial(_compile, source, architecture))


def ptx(source: str, capability: str) -> str:
    architecture = _architecture(capability)
    build = functools.partial(_compile, source, architecture)
    return _compiled.result((source, architecture), build)


def driver_version() -> tuple[int, int] | None:
    """The newest CUDA that the driver supports, or `None` if there is no driver to ask."""
    from cuda.bindings import driver

    try:
        _, version = driver.cuDriverGetVersion()
    except RuntimeError:
        return None
    return (version // 1000, version % 1000 // 10) if version else None


def _library() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise Unsupported("a GPU without NVRTC (pip install 'jmcmc[cuda]')") from error
    return nvrtc


def _architecture(capability: str) -> int:
    """The newest that both NVRTC and the GPU know. A GPU runs the PTX of older ones."""
    known = [n for n in _library().nvrtcGetSupportedArchs()[1] if n >= _OLDEST_ARCHITECTURE]
    usable = [n for n in known if n <= int(capability.replace(".", ""))]
    if not usable:
        raise Unsupported(
            f"a GPU of compute capability {capability}, since this NVRTC needs {min(known) / 10}"
        )
    return max(usable)


def _compile(source: str, architecture: int) -> str:
    nvrtc = _library()
    options = [option.encode() for option in (f"-arch=compute_{architecture}", *_OPTIONS)]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"chain.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            said = log.rstrip(b"\0").decode(errors="replace")[:_LONGEST_MESSAGE]
            raise Failure(f"NVRTC could not compile a kernel. {said}")
        code = bytes(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, code)
        return code.rstrip(b"\0").decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)
