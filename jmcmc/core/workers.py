"""Call a user's Python function on a batch of positions, here or in other processes."""

import hashlib
import math
import os
import signal
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jmcmc.pytree import PyTree, take

_IDLE_SECONDS = 60
# Each worker's part of a batch is cut into tasks of about this long, to even out unequal calls.
_TASK_SECONDS = 0.02
_THREAD_LIMITS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# In a worker process, the function that it was started with.
_installed: list[Callable[[Any], Any]] = []


class CallError(Exception):
    """The function failed on the position at `args[0]`, with the traceback `args[1]`."""


def call_each(function: Callable[[Any], Any], batch: PyTree, rows: range) -> list[float]:
    """The function's number at each position in `batch`, which are these `rows` of the whole."""
    values = []
    for index, number in enumerate(rows):
        position = take(batch, index)
        try:
            values.append(float(numbers(function(position), ())))
        except Exception as error:
            raise CallError(number, traceback_of(error)) from error
    return values


def numbers(value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """What the function returned, if that is real numbers of this shape."""
    array = np.asarray(value)
    if array.shape != shape or array.dtype.kind not in "fiu":
        wanted = f"{shape[0]} real numbers, one for each row" if shape else "one real number"
        raise TypeError(f"A black box must return {wanted}, but returned {value!r}.")
    return array


def traceback_of(error: BaseException) -> str:
    """As text, which unlike an exception can always be sent between processes."""
    inner = error.__traceback__ and error.__traceback__.tb_next
    return "".join(traceback.format_exception(type(error), error, inner))


class _Pool(NamedTuple):
    executor: Any
    digest: bytes


class Workers:
    """Processes that each hold a copy of a function. They start when needed, and exit when idle."""

    def __init__(self, function: Callable[[Any], Any], count: int) -> None:
        self._function, self._count = function, count
        self._pool: _Pool | None = None
        self._seconds_a_call = 0.0

    def update(self) -> None:
        """Start afresh if the function, or the data that goes with it, has changed."""
        import cloudpickle
        import loky

        try:
            pickled = cloudpickle.dumps(self._function)
        except Exception as error:
            raise TypeError(
                f"workers= sends the function to other processes, but it cannot be pickled: "
                f"{error}. Open files, locks and connections inside it, or leave workers out."
            ) from error
        digest = hashlib.sha256(pickled).digest()
        if self._pool is None or self._pool.digest != digest:
            # Each process would otherwise start a BLAS thread for every core.
            threads = str(max(loky.cpu_count() // self._count, 1))
            executor = loky.ProcessPoolExecutor(
                self._count,
                timeout=_IDLE_SECONDS,
                initializer=_install,
                initargs=(pickled,),
                env={name: os.environ.get(name, threads) for name in _THREAD_LIMITS},
            )
            self._pool = _Pool(executor, digest)

    def call_each(self, batch: PyTree, count: int) -> list[float]:
        if self._pool is None:
            self.update()
        assert self._pool is not None
        began, share = time.perf_counter(), math.ceil(count / self._count)
        cuts = min(max(round(share * self._seconds_a_call / _TASK_SECONDS), 1), share)
        size = math.ceil(share / cuts)
        parts = [slice(first, first + size) for first in range(0, count, size)]
        try:
            futures = [
                self._pool.executor.submit(_call_installed, take(batch, part), range(count)[part])
                for part in parts
            ]
            values = [value for future in futures for value in future.result()]
        except CallError:
            raise
        except Exception:
            self._pool = None  # A worker has died, and the pool takes no more work.
            raise
        self._seconds_a_call = (time.perf_counter() - began) / share
        return values


def _install(pickled: bytes) -> None:
    import cloudpickle

    # A terminal sends Ctrl-C to the workers too, and a failed call would lose the run's draws.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _installed.append(cloudpickle.loads(pickled))


def _call_installed(batch: PyTree, rows: range) -> list[float]:
    return call_each(_installed[0], batch, rows)
