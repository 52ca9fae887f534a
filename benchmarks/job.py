"""What the harness and its worker processes say to each other."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Row = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """Work for one fresh process: time the trials that the function `task` returns."""

    task: str  # "module.function", within this package
    arguments: dict[str, Any]
    libraries: tuple[str, ...]  # Importing these counts towards the cold time.
    seeds: int
    cap: float  # The process is ended if one run takes longer, in seconds.
    patience: float  # No further seed is started after this many seconds of timed runs.
    bar: float = 0.0  # The best rival's work per second: a trial far under it stops early.
    long_first_call: float | None = None  # A first call of more seconds is timed, not repeated.
    trials_race: bool = False  # The trials are rivals, so each raises the bar for those after it.


@dataclass(frozen=True)
class Trial:
    """One program to time."""

    run: Callable[[int], Any]  # seed -> output, returning only when the work is done
    score: Callable[[Any], Row]  # output -> `work` (ESS or steps), and `right`, `ok`, `engine`...
    most: float  # The most work that a run can do, which bounds the speed of a capped one.
    label: Row = field(default_factory=dict)
    compile: Callable[[], Any] | None = None  # Compiles `run` without running it.


def speed(row: Row) -> float:
    """A run's work per second. A wrong run scores zero."""
    return row["work"] / row["seconds"] * row.get("right", True)
