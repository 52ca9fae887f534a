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
        self,
        lock: str,
        workers: int,
        seconds: float,
        log: Path | None,
        reuse: Path | None,
        resume: bool,
    ) -> None:
        """The peers' finished jobs are taken from `reuse`. To `resume`, all those in `log` are."""
        self.lock, self.workers, self.log = lock, workers, log
        self.deadline = time.monotonic() + seconds
        self.writing = threading.Lock()
        self.done: dict[str, list[Row]] = defaultdict(list)
        if reuse:
            peers = _finished(reuse).items()
            self.done |= {name: rows for name, rows in peers if "jmcmc" not in rows[0]["libraries"]}
        if resume and log and log.exists():
            self.done |= _finished(log)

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
        holds_core, rows, if_capped, raised = True, [], {}, {}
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
                        rows.append(row)
                    elif kind == "raised":
                        raised = row
                    elif kind == "if capped":
                        if_capped = row
                    elif self.workers > 1:  # It has compiled, and now only waits for its turn.
                        holds_core = False
                        cores.release()
                timer.cancel()
                if worker.wait() == -signal.SIGALRM:
                    rows.append(if_capped)
                elif worker.returncode and self.seconds_left():
                    errors.seek(0)
                    error = errors.read()[-1000:] or f"exit status {worker.returncode}"
                    print(f"{_name(job)} failed:\n{error}", file=sys.stderr, flush=True)
                    rows.append({"error": error} | raised)
                self._record(job, rows, finished=worker.returncode in (0, -signal.SIGALRM))
        finally:
            if holds_core:
                cores.release()

    def _record(self, job: Job, rows: list[Row], finished: bool) -> None:
        shared = {"job": _name(job), "libraries": job.libraries, "unfinished": not finished}
        rows = [shared | job.arguments | row for row in rows]
        with self.writing:
            self.done[_name(job)] += rows
            if self.log:
                with self.log.open("a") as log:
                    log.write("".join(f"{json.dumps(row)}\n" for row in rows))


def _finished(log: Path) -> dict[str, list[Row]]:
    """The rows of each job that neither failed nor was cut short."""
    jobs = defaultdict(list)
    for row in map(json.loads, log.read_text().splitlines()):
        if not row.get("unfinished"):
            jobs[row["job"]].append(row)
    return jobs


def _name(job: Job) -> str:
    return " ".join([job.task, *(f"{key}={value}" for key, value in job.arguments.items())])
