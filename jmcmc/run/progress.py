"""What a person at the terminal sees and does during a run: the bar, and Ctrl-C."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Self

import jax

from jmcmc.pytree import PyTree
from jmcmc.results.result import Result

_WORTH_KEEPING_SECONDS = 1.0

Report = Callable[[int, PyTree], None]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the draws so far in `result`."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


@contextlib.contextmanager
def bar(total: int, done: int, progress: bool | None) -> Iterator[Report]:
    """Gives `report(steps, arrays)`, to call with each chunk's length and what it returns."""
    if progress is False:
        yield lambda steps, arrays: None
        return
    from tqdm.auto import tqdm  # Slow to import, and short runs never get here.

    options = {"disable": False} if progress else {"disable": None, "delay": 2, "leave": False}
    with tqdm(total=total, initial=done, unit="step", **options) as shown:

        def report(steps: int, arrays: PyTree) -> None:
            jax.block_until_ready(arrays)
            shown.update(steps)

        yield report


class Interruption:
    """Within this, the first Ctrl-C is only noted, so that no draws are lost. A second raises."""

    pressed = False

    def __enter__(self) -> Self:
        self._began = time.monotonic()
        # Other threads get no signals, and a program with its own handler has its own plans.
        self._listening = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if self._listening:
            signal.signal(signal.SIGINT, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        if self._listening:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _note(self, number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self.pressed = True

    def pass_on(self, result: Result) -> None:
        """For a run that has ended all the same. A loop of quick ones should simply stop."""
        if self.pressed:
            is_slow = time.monotonic() - self._began > _WORTH_KEEPING_SECONDS
            raise Interrupted(result) if is_slow else KeyboardInterrupt
