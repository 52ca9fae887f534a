"""Run the machine's C++ compiler, and load what it makes."""

import ctypes
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax

from jmcmc.engines.fused.builds import Failure
from jmcmc.engines.fused.scalar import Unsupported

# Never -ffast-math: samplers rely on NaN and infinity. Loops come vectorised, so -O1 is enough.
FLAGS = (
    *("-std=c++17", "-O1", "-march=native", "-fexpensive-optimizations", "-fipa-ra"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math", "-fwrapv", "-fno-exceptions"),
    # Caps on two passes that are quadratic in the number of scalars, as from very many leaves.
    *("--param=ira-max-conflict-table-size=4", "--param=max-cselib-memory-locations=40"),
    # On ARMv8.0, atomic operations are calls into libgcc.
    *("-w", "-pipe", "-shared", "-fPIC", "-nodefaultlibs", "-lm", "-lgcc", "-lc"),
)
_OPTIONAL = ("-march=native", "-fexpensive-optimizations", "-fipa-ra", "-lgcc")
_HERE = Path(__file__).parent
_LONGEST_MESSAGE = 600
_rejected: dict[tuple[str, ...], set[str]] = {}  # flags, by compiler


def compile_library(source: str) -> ctypes.CDLL:
    compiler = _compiler()
    try:
        # NFS cannot remove a folder that holds a loaded library.
        with tempfile.TemporaryDirectory(prefix="jmcmc", ignore_cleanup_errors=True) as folder:
            library = os.path.join(folder, "kernel.so")
            known = _rejected.get(compiler, set())
            outcome = _run(compiler, source, library, known)
            if outcome.returncode and (rejected := _rejected_flags(compiler, library)) > known:
                outcome = _run(compiler, source, library, rejected)
                _rejected[compiler] = rejected
            if outcome.returncode:
                said = " ".join(outcome.stderr.split())[:_LONGEST_MESSAGE]
                raise Failure(f"{compiler[0]} exited with status {outcome.returncode}. {said}")
            return ctypes.CDLL(library)
    except OSError as error:
        raise Failure(f"a kernel could not be built or loaded. {error}") from error


def _compiler() -> tuple[str, ...]:
    """$CXX, which may have arguments, as in `ccache g++ -pthread`."""
    command = os.environ.get("CXX", "").strip() or "c++"
    name, *arguments = [command] if shutil.which(command) else shlex.split(command)
    path = shutil.which(name)
    if path is None:
        raise Unsupported("this machine, which has no C++ compiler (c++ on PATH, or $CXX)")
    return path, *arguments


def _rejected_flags(compiler: Sequence[str], library: str) -> set[str]:
    """The optional flags with which even an empty file does not build."""

    def accepts(*flags: str) -> bool:
        return not _run(compiler, "", library, set(_OPTIONAL).difference(flags)).returncode

    if accepts(*_OPTIONAL) or not accepts():
        return set()
    return {flag for flag in _OPTIONAL if not accepts(flag)}


def _run(
    compiler: Sequence[str], source: str, library: str, without: set[str]
) -> subprocess.CompletedProcess[str]:
    includes = f"-I{_HERE}", f"-I{jax.ffi.include_dir()}"
    flags = [flag for flag in FLAGS if flag not in without]
    return subprocess.run(
        [*compiler, *includes, "-xc++", "-", "-o", library, *flags],
        input=source,
        capture_output=True,
        text=True,
        errors="replace",
        start_new_session=True,  # or the first Ctrl-C, which lets a chunk finish, would end it
    )
