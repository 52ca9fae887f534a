"""Time one job in this process: `python -m benchmarks.worker JOB LOCK`. Prints JSON messages."""

import fcntl
import json
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from importlib import import_module
from statistics import median
from typing import Any

from benchmarks.job import Job, Row, Trial, speed

MESSAGE = "benchmark: "
COMPILE_SECONDS = 120  # added to the cap for a call that compiles too, perhaps beside many others
LONG_SECONDS = 1.5  # A compiled program's first run, if this long, is as good as a second one.
RACE = 0.7  # A trial under this share of its best rival's speed has lost,
RACE_SECONDS = 1  # once it has been timed for this long.


def main(job: Job, lock: str) -> None:
    _, importing = timed(lambda: [import_module(library) for library in job.libraries])
    module, function = job.task.rsplit(".", 1)
    trials = getattr(import_module(f"benchmarks.{module}"), function)(**job.arguments)
    trials = [replace(each, label=each.label | {"trial": i}) for i, each in enumerate(trials)]
    preparing = [prepare(trial, job, lock) for trial in trials]
    say("compiled")
    for trial, (output, seconds) in zip(trials, preparing, strict=True):
        speeds = []
        for row in measure(trial, job, lock, seconds, output):
            say("row", trial.label | row | {"cold": importing + row["first_call"]})
            speeds.append(speed(row))
        if job.trials_race:
            job = replace(job, bar=max(job.bar, median(speeds)))


def prepare(trial: Trial, job: Job, lock: str) -> tuple[Any, float]:
    """Compile, by a first call if need be. Returns its output if it counts, and its seconds."""
    if trial.compile:
        return None, timed(trial.compile)[1]
    with holding(lock, fcntl.LOCK_SH), capped(job.cap + COMPILE_SECONDS, trial.label):
        output, seconds = timed(partial(trial.run, 0))
    return output if job.long_first_call and seconds > job.long_first_call else None, seconds


def measure(
    trial: Trial, job: Job, lock: str, first_call: float, first_output: Any
) -> Iterator[Row]:
    """A scored row for each seed. `first_output`, if there is one, takes the place of the last."""
    cap = min(job.cap, max(trial.most / job.bar, 1)) if job.bar else job.cap

    def run(seed: int) -> tuple[Any, float]:
        with holding(lock, fcntl.LOCK_EX), capped(cap, trial.label | {"bound": trial.most / cap}):
            return timed(partial(trial.run, seed))

    spent = fastest = 0.0
    seeds = range(1, job.seeds + 1)
    if first_output is not None:
        seeds = seeds[:-1]
        times = {"seconds": first_call, "first_call": first_call, "includes_compiling": True}
        yield trial.score(first_output) | {"seed": 0} | times
    for seed in seeds:
        output, seconds = run(seed)
        if trial.compile and seed == 1:
            first_call += seconds
            if seconds < LONG_SECONDS:
                output, seconds = run(job.seeds + 1)
        row = trial.score(output) | {"seed": seed, "seconds": seconds, "first_call": first_call}
        del output
        yield row
        spent += seconds
        fastest = max(fastest, speed(row))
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
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Or a sampler returns a part of its draws.
    try:
        main(Job(**json.loads(sys.argv[1])), sys.argv[2])
    except Exception as error:
        say("raised", {"raised": "".join(traceback.format_exception_only(error)).strip()})
        raise
