"""Time one job in this process: `python -m benchmarks.worker JOB LOCK`. Prints JSON messages."""

import fcntl
import json
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

from benchmarks.job import Job, Row, Trial

MESSAGE = "benchmark: "
COMPILE_SECONDS = 120  # added to the cap for a call that compiles too, perhaps beside many others
LONG_SECONDS = 1.5  # A compiled program's first run, if this long, is as good as a second one.
RACE = 0.7  # A trial under this share of its best rival's speed has lost,
RACE_SECONDS = 1  # once it has been timed for this long.


def main(job: Job, lock: str) -> None:
    _, importing = timed(lambda: [import_module(library) for library in job.libraries])
    module, function = job.task.split(".")
    trials = getattr(import_module(f"benchmarks.{module}"), function)(**job.arguments)
    trials = [replace(each, label=each.label | {"trial": i}) for i, each in enumerate(trials)]
    preparing = [prepare(trial, job, lock) for trial in trials]
    say("compiled")
    for trial, seconds in zip(trials, preparing, strict=True):
        for row in measure(trial, job, lock, seconds):
            say("row", trial.label | row | {"cold": importing + row["first_call"]})


def prepare(trial: Trial, job: Job, lock: str) -> float:
    """Compile, by a first call if there is no other way, and return the seconds taken."""
    if trial.compile:
        return timed(trial.compile)[1]
    with holding(lock, fcntl.LOCK_SH), capped(job.cap + COMPILE_SECONDS, trial.label):
        return timed(partial(trial.run, 0))[1]


def measure(trial: Trial, job: Job, lock: str, first_call: float) -> Iterator[Row]:
    """A scored row for each seed."""
    cap = min(job.cap, max(trial.most / job.bar, 1)) if job.bar else job.cap

    def run(seed: int) -> tuple[Any, float]:
        with holding(lock, fcntl.LOCK_EX), capped(cap, trial.label | {"bound": trial.most / cap}):
            return timed(partial(trial.run, seed))

    spent = fastest = 0.0
    for seed in range(1, job.seeds + 1):
        output, seconds = run(seed)
        if trial.compile and seed == 1:
            first_call += seconds
            if seconds < LONG_SECONDS:
                output, seconds = run(job.seeds + 1)
        row = trial.score(output) | {"seed": seed, "seconds": seconds, "first_call": first_call}
        del output
        yield row
        spent += seconds
        fastest = max(fastest, row["work"] / seconds * row.get("right", True))
        if spent > job.patience or (spent > RACE_SECONDS and 0 < fastest < RACE * job.bar):
            return


def timed(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return function(), time.perf_counter() - start


@contextmanager
def holding(lock: str, mode: int) -> Iterator[None]:
    """Hold the device: alone for a timed run, or shared for other use."""
    with open(lock) as file:
        fcntl.flock(file, mode)
        yield


@contextmanager
def capped(seconds: float, row: Row) -> Iterator[None]:
    """End the process after `seconds`, leaving `row`: nothing else interrupts compiled code."""
    say("if capped", row | {"capped": seconds})
    signal.setitimer(signal.ITIMER_REAL, seconds)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)


def say(kind: str, row: Row | None = None) -> None:
    print(MESSAGE + json.dumps([kind, row]), flush=True)


if __name__ == "__main__":
    main(Job(**json.loads(sys.argv[1])), sys.argv[2])
