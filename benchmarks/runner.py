"""Run jobs in fresh processes, and keep their rows."""

import json
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from benchmarks.job import Job, Row
from benchmarks.worker import MESSAGE

ROOT = Path(__file__).parent.parent


class Runner:
    """With several workers, jobs compile side by side and take turns to be timed."""

    def __init__(
        self, lock: str, workers: int, seconds: float, log: Path | None, reuse: Path | None
    ) -> None:
        self.lock, self.workers, self.log = lock, workers, log
        self.deadline = time.monotonic() + seconds
        self.writing = threading.Lock()
        self.done: dict[str, list[Row]] = defaultdict(list)
        for row in map(json.loads, reuse.read_text().splitlines() if reuse else []):
            if "jmcmc" not in row["libraries"] and "error" not in row:
                self.done[row["job"]].append(row)

    def seconds_left(self) -> float:
        return max(self.deadline - time.monotonic(), 0)

    def run(self, jobs: Sequence[Job], python: str = sys.executable) -> list[Row]:
        """The rows of these jobs, which start in the order given. None is run twice."""
        cores = threading.Semaphore(self.workers)
        with ThreadPoolExecutor(len(jobs) or 1) as pool:
            started = []
            for job in jobs:
                if not self.done[_name(job)]:
                    cores.acquire()
                    started.append(pool.submit(self._run, job, python, cores))
            for each in started:
                each.result()
        return [row for job in jobs for row in self.done[_name(job)]]

    def _run(self, job: Job, python: str, cores: threading.Semaphore) -> None:
        command = [python, "-m", "benchmarks.worker", json.dumps(asdict(job)), self.lock]
        holds_core, if_capped = True, {}
        try:
            if not self.seconds_left():
                return
            with (
                tempfile.TemporaryFile("w+") as errors,
                subprocess.Popen(
                    command, stdout=subprocess.PIPE, stderr=errors, text=True, cwd=ROOT
                ) as worker,
            ):
                timer = threading.Timer(self.seconds_left(), worker.kill)
                timer.daemon = True
                timer.start()
                for line in filter(lambda line: line.startswith(MESSAGE), worker.stdout or []):
                    kind, row = json.loads(line.removeprefix(MESSAGE))
                    if kind == "row":
                        self._record(job, row)
                    elif kind == "if capped":
                        if_capped = row
                    elif self.workers > 1:  # It has compiled, and now only waits for its turn.
                        holds_core = False
                        cores.release()
                timer.cancel()
                if worker.wait() == -signal.SIGALRM:
                    self._record(job, if_capped)
                elif worker.returncode and self.seconds_left():
                    errors.seek(0)
                    error = errors.read()[-1000:] or f"exit status {worker.returncode}"
                    print(f"{_name(job)} failed:\n{error}", file=sys.stderr, flush=True)
                    self._record(job, {"error": error})
        finally:
            if holds_core:
                cores.release()

    def _record(self, job: Job, row: Row) -> None:
        row = {"job": _name(job), "libraries": job.libraries} | job.arguments | row
        with self.writing:
            self.done[row["job"]].append(row)
            if self.log:
                with self.log.open("a") as log:
                    print(json.dumps(row), file=log)


def _name(job: Job) -> str:
    return " ".join([job.task, *(f"{key}={value}" for key, value in job.arguments.items())])
