"""Kernels are compiled in the background, and the latest are kept. A failure never is."""

import contextlib
import contextvars
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import Generic, TypeVar

from jmcmc.core import background
from jmcmc.engines.fused.scalar import Unsupported

T = TypeVar("T")
MOST_KEPT = 256

_awaited: contextvars.ContextVar[contextlib.ExitStack | None] = contextvars.ContextVar(
    "awaited", default=None
)


class Failure(RuntimeError):
    """The fused engine could not translate, compile or load a program. It may next time."""


@contextlib.contextmanager
def as_failure() -> Iterator[None]:
    """Whatever goes wrong within this is the engine's fault, not the program's."""
    try:
        yield
    except (Failure, Unsupported):
        raise
    except Exception as error:
        raise Failure(f"{type(error).__name__}: {error}") from error


class Builds(Generic[T]):
    """What has been built, by key. `release` frees an old one, or says that it is still in use."""

    def __init__(self, release: Callable[[Hashable, T], bool] = lambda key, built: True) -> None:
        self._release = release
        self._futures: dict[Hashable, Future[T]] = {}  # the least recently wanted first
        self._lock = threading.RLock()

    def start(self, key: Hashable, build: Callable[[], T]) -> Future[T]:
        """Begin `build`, unless that has been done."""
        with self._lock:
            future = self._futures.pop(key, None) or background.start(build)
            for old in list(self._futures)[: 1 - MOST_KEPT]:
                built = self._futures[old]
                if built.done() and (built.exception() or self._release(old, built.result())):
                    del self._futures[old]
            self._futures[key] = future
        return future

    def result(self, key: Hashable, build: Callable[[], T]) -> T:
        """Wait for `build`."""
        return self._settle(key, self.start(key, build))

    def require(self, key: Hashable, build: Callable[[], T]) -> None:
        """Raise if `build` fails: at once, or else at the end of `deferred`."""
        future, awaited = self.start(key, build), _awaited.get()
        if awaited is None:
            self._settle(key, future)
            return

        @awaited.push
        def settle(kind: type | None, *_: object) -> None:
            if kind is None:
                self._settle(key, future)
            else:
                self._drop_failure(key, future)

    def _settle(self, key: Hashable, future: Future[T]) -> T:
        try:
            return future.result()
        finally:
            self._drop_failure(key, future)

    def _drop_failure(self, key: Hashable, future: Future[T]) -> None:
        """Now, or whenever `future` fails."""

        def drop(_: object) -> None:
            with self._lock:
                if future.exception() and self._futures.get(key) is future:
                    del self._futures[key]

        future.add_done_callback(drop)


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Within this, compilers run beside JAX's, and the caller answers for any `Failure`."""
    with contextlib.ExitStack() as awaited:
        token = _awaited.set(awaited)
        try:
            yield
        finally:
            _awaited.reset(token)


def is_deferred() -> bool:
    """Whether a caller answers for failures."""
    return _awaited.get() is not None
