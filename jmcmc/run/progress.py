"""What a person at the terminal sees and does during a run: the bar, and Ctrl-C."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable
from typing import Self

import jax

from jmcmc.pytree import Array, PyTree
from jmcmc.results.result import Result

_WORTH_KEEPING_SECONDS = 1.0


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, with the draws so far in `result`."""

    def __init__(self, result: Result) -> None:
        super().__init__()
        self.result = result


class Bar(contextlib.ExitStack):
    """A bar for each round of a run. `progress` is `jm.sample`'s."""

    def __init__(self, progress: bool | None) -> None:
        super().__init__()
        self._progress = progress
        self._update: Callable[[int], object] | None = None

    def begin(self, total: int, done: int, is_quick: bool) -> None:
        """End any earlier bar, and begin one of `total` steps."""
        self.close()
        self._update = None
        if self._progress is False or (is_quick and not self._progress):
            return
        from tqdm.auto import tqdm  # Slow to import, and short runs never get here.

        unasked = {"disable": None, "delay": 2, "leave": False}
        options = {"disable": False} if self._progress else unasked
        shown = self.enter_context(tqdm(total=total, initial=done, unit="step", **options))
        self._update = shown.update

    def report(self, steps: int | Array, arrays: PyTree) -> None:
        """To call with each chunk's length and what it returns."""
        if self._update is not None:
            jax.block_until_ready(arrays)
            self._update(int(steps))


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
