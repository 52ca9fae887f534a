"""What a person at the terminal sees and does during a run: the bar, and Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

Report = Callable[[int, Any], None]


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped a run between pieces. `result` holds the draws so far."""

    def __init__(self, result: Any) -> None:
        super().__init__()
        self.result = result


@contextlib.contextmanager
def bar(total: int, done: int, progress: bool | None) -> Iterator[Report]:
    """Gives `report(steps, arrays)`, to call with each piece's length and what it returns."""
    if progress is False:
        yield lambda steps, arrays: None
        return
    from tqdm.auto import tqdm  # Slow to import, and short runs never get here.

    options = {"disable": False} if progress else {"disable": None, "delay": 2, "leave": False}
    with tqdm(total=total, initial=done, unit="step", **options) as shown:

        def report(steps: int, arrays: Any) -> None:
            jax.block_until_ready(arrays)
            shown.update(steps)

        yield report


@contextlib.contextmanager
def deferring_interrupt(wanted: bool) -> Iterator[threading.Event]:
    """Within this, the first Ctrl-C only sets the event. A second raises as usual."""
    pressed = threading.Event()

    def note(number: int, frame: Any) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pressed.set()

    # Other threads get no signals, and a program with its own handler has its own plans.
    is_ours = (
        wanted
        and threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    )
    if is_ours:
        signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        if is_ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
