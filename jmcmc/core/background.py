"""Do work in another thread, even from a thread that has outlived the main one."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def start(work: Callable[[], T]) -> Future[T]:
    """Begin `work`. A `ThreadPoolExecutor` would refuse it once the main thread has ended."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="jmcmc").start()
    except RuntimeError:  # The process is ending, or has all the threads that it may.
        run()
    return future
