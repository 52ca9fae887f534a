"""Long runs: kills, a full disk, the cost of saving, peak memory, and 1e8 running draws.

python -m benchmarks.checkpoints [kills] [cost] [memory] [running] [--small-disk FOLDER]
"""

import argparse
import collections
import contextlib
import errno
import io
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc as jm
from benchmarks import synthetic
from benchmarks.tables import table
from jmcmc.run.storage import checkpoint, folder

VICTIM = {"warmup": 2000, "draws": 60_000}


def gammas(dimension: int = 3, **options: Any) -> jm.Result:
    shapes = np.linspace(3, 9, dimension)

    def logdensity(x: jax.Array) -> jax.Array:
        return ((shapes - 1) * jnp.log(x) - x).sum()

    return jm.sample(jax.random.key(0), logdensity, shapes, support=jm.positive, **options)


def in_child(function: str, *arguments: Any) -> subprocess.Popen:
    code = f"import sys, benchmarks.checkpoints as b; b.{function}(*sys.argv[1:])"
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.Popen(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE)


def victim(path: str) -> None:
    """Saves at every chance, so that most kills land in a write, and prints a line at each."""
    checkpoint._SAVE_SECONDS, checkpoint._SAVING_SHARE, write = 0, np.inf, folder.write

    def announced(*arguments: Any) -> None:
        write(*arguments)
        print(flush=True)

    folder.write = announced
    gammas(**VICTIM, checkpoint=path)


def saved_so_far(path: Path, unbroken: jm.Result, before: int) -> int:
    """How many steps are saved, after checking that the draws are the unbroken run's."""
    loaded = jm.load(path)
    np.testing.assert_array_equal(loaded.draws, np.asarray(unbroken.draws)[:, : loaded.draw_count])
    assert loaded.state.count[0] >= before, "saved steps were lost"
    return int(loaded.state.count[0])


def assert_resumes(path: Path, unbroken: jm.Result) -> None:
    jax.tree.map(np.testing.assert_array_equal, gammas(**VICTIM, checkpoint=path), unbroken)


def kills(scratch: Path, count: int, signals: Sequence[int]) -> collections.Counter:
    """Kill runs at random, each again and again until it ends. Says where the kills fell."""
    unbroken, rng = gammas(**VICTIM), np.random.default_rng(0)
    fell: collections.Counter = collections.Counter()
    for number in itertools.count():
        path, steps = scratch / str(number), 0
        while fell.total() < count:
            with in_child("victim", path) as child:
                for _ in range(rng.integers(1, 24)):
                    child.stdout.readline()
                time.sleep(rng.uniform(0, 0.04))
                child.send_signal(signals[fell.total() % len(signals)])
            if child.returncode == 0:
                break
            assert child.returncode < 0, "the run failed by itself"
            steps = saved_so_far(path, unbroken, steps)
            fell["warm-up" if steps <= VICTIM["warmup"] else "drawing"] += 1
            if steps == sum(VICTIM.values()):
                break
        assert_resumes(path, unbroken)
        if fell.total() == count:
            break
    return fell


def full_disk(disk: Path) -> int:
    """Give a run a little more room each time that it fills the disk. Says how often it did."""
    unbroken, steps = gammas(**VICTIM), 0
    with tempfile.TemporaryDirectory(dir=disk) as scratch:
        path, ballast = Path(scratch, "run"), Path(scratch, "ballast")
        size = shutil.disk_usage(disk).free - 200_000
        if size > 2**30:
            raise SystemExit(f"This fills {disk}, so give a disk of its own, under 1 GiB.")
        ballast.write_bytes(bytes(size))
        checkpoint._SAVE_SECONDS, checkpoint._SAVING_SHARE = 0, np.inf
        failures = 0
        while True:
            try:
                assert_resumes(path, unbroken)
                return failures
            except OSError as error:
                assert error.errno == errno.ENOSPC
            steps = saved_so_far(path, unbroken, steps)
            failures, size = failures + 1, size - 300_000
            os.truncate(ballast, size)


def cost(scratch: Path) -> None:
    """Warm calls of a few seconds, with and without a checkpoint and a bar, taken in turn."""
    jobs = {
        "hierarchical regression": ("hierarchical", {"draws": 4000}),
        "logistic, 50,000 rows": ("logistic", {"draws": 300}),
        "Student regression, 1,024 chains, thin=10": (
            "student_regression",
            {"chains": 1024, "draws": 400, "thin": 10},
        ),
        "radon, 100,000 draws": ("radon", {"draws": 100_000}),
    }
    rows = []
    for label, (name, options) in jobs.items():
        model = synthetic.model(name)
        call = jax.random.key(0), model.logdensity, model.init
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for number, saved in enumerate([False, True] * 4):
            watched = {"checkpoint": scratch / f"{name}{number}", "progress": True} if saved else {}
            with model.precision(), contextlib.redirect_stderr(io.StringIO()):
                began = time.perf_counter()
                result = jm.sample(*call, support=model.support, **options, **watched)
                seconds[saved].append(time.perf_counter() - began)
        plain, slower = (median(seconds[saved][1:]) for saved in (False, True))
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(result.draws)) / 1e6
        figures = {"Seconds without": f"{plain:.2f}", "With": f"{slower / plain - 1:+.1%}"}
        rows.append({"Run": label, "MB of draws": f"{size:.0f}", **figures})
    table("A checkpoint and a bar", rows)


def peak(path: str, draws: str) -> None:
    gammas(100, draws=int(draws), checkpoint=path)
    # Linux's `ru_maxrss` would start from the parent's.
    print(int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) // 1024)


def memory(scratch: Path) -> None:
    rows = []
    for draws in (100_000, 1_000_000):
        with in_child("peak", scratch / f"peak{draws}", draws) as child:
            rows.append(
                {"MB of draws": draws * 1600 // 10**6, "Peak MiB": int(child.stdout.read())}
            )
    table("Memory", rows)


def running(scratch: Path) -> None:
    """One chain of 1e8 steps in float32, far from zero, beside the exact values."""
    began = time.perf_counter()
    result = jm.sample(
        *(jax.random.key(0), lambda x: 2 * jnp.log(x - 1000) - (x - 1000), 1003.0),
        sampler=jm.Metropolis(),
        support=jm.interval(1000, np.inf),
        chains=1,
        draws=10**8,
        store=False,
    )
    print(
        f"mean {result.mean:.4f} (1003), sd {result.sd:.4f} (1.7321), mcse {result.mcse:.5f}, "
        f"ess {result.ess:.3g}, R-hat {result.rhat:.5f}, acceptance {result.acceptance[''][0]:.3f}"
        f", {time.perf_counter() - began:.0f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["kills", "cost", "memory", "running"])
    parser.add_argument("--small-disk", type=Path, help="a file system of 32 MB or so, to fill")
    options = parser.parse_args()
    warnings.simplefilter("ignore", jm.SamplingWarning)
    parts = {
        "kills": lambda scratch: print("Resumed after", kills(scratch, 100, [signal.SIGKILL])),
        "cost": cost,
        "memory": memory,
        "running": running,
    }
    for name in options.parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
    if options.small_disk:
        print(f"Resumed after a full disk {full_disk(options.small_disk)} times")


if __name__ == "__main__":
    main()
