"""Time jmcmc beside its peers, and print Markdown tables."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import jax

from benchmarks import posterior_suites, step_suites, synthetic
from benchmarks.gpu_suite import gpu
from benchmarks.hard import suite as hard_suite
from benchmarks.hard.catalogue import POSTERIORS
from benchmarks.hard.verify import ports
from benchmarks.models import NAMES
from benchmarks.plan import Plan
from benchmarks.runner import Runner
from benchmarks.steps import WALKS

CPU_SUITES = (
    step_suites.walk,
    step_suites.quickstart,
    step_suites.diagnostics,
    posterior_suites.posteriors,
    posterior_suites.nutpie,
    posterior_suites.large,
    posterior_suites.datasets,
    posterior_suites.hard,
    posterior_suites.heldout,
)
SUITES = {suite.__name__: suite for suite in (*CPU_SUITES, gpu, hard_suite.hard_posteriors, ports)}
MODELS = (*NAMES, *synthetic.LARGE, *synthetic.HARD, *synthetic.HELD_OUT, *WALKS, *POSTERIORS)
GPU_SECONDS, CPU_SECONDS = 400, 7200


def parse() -> dict:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name:16} {suite.__doc__}" for name, suite in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add(
        "suites",
        nargs="+",
        choices=[*SUITES, "all"],
        metavar="SUITE",
        help='below, or "all" for those above gpu',
    )
    add("--models", "--only", nargs="+", choices=MODELS, metavar="NAME", help=", ".join(MODELS))
    add("--chains", nargs="+", type=int)
    add("--draws", type=int)
    add("--seeds", type=int)
    add("--samplers", nargs="+", help='of jmcmc: "default", or a class such as NUTS')
    add("--engines", nargs="+", choices=["auto", "scan", "fused"])
    add("--jmcmc-only", action="store_true", help="run no peers")
    add("--cap", type=float, help="seconds that one run may take")
    add("--deadline", type=float, help="seconds after which what is finished is printed")
    add("--log", type=Path, help="append each run to this file as a line of JSON")
    add("--reuse", type=Path, help="take the peers' runs from this earlier log")
    add("--resume", action="store_true", help="repeat no job that --log holds as finished")
    add("--nutpie-python", default=sys.executable, help="a Python that has nutpie and PyMC")
    add(
        "--references",
        type=lambda text: Path(text).resolve(),
        default=Path.home() / ".cache" / "jmcmc-references",
        help="the folder that keeps the references of hard_posteriors (default: %(default)s)",
    )
    options = parser.parse_args()
    if options.resume and not options.log:
        parser.error("--resume needs --log")
    return vars(options)


def main() -> None:
    options, start = parse(), time.monotonic()
    names, deadline = options.pop("suites"), options.pop("deadline")
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Many processes share the GPU.
    device, cores = jax.devices()[0], len(os.sched_getaffinity(0))
    on_gpu = device.platform == "gpu"
    if "gpu" in names and not on_gpu:
        sys.exit("The gpu suite needs a GPU, and JAX found none. Install jmcmc[cuda].")
    print(f"JAX {jax.__version__}, {device.device_kind}, {cores} CPU cores")
    with tempfile.NamedTemporaryFile() as lock:
        seconds = deadline or (GPU_SECONDS if on_gpu else CPU_SECONDS)
        logs = {name: options.pop(name) for name in ("log", "reuse", "resume")}
        plan = Plan(Runner(lock.name, cores if on_gpu else 1, seconds, **logs), on_gpu, **options)
        for suite in CPU_SUITES if "all" in names else map(SUITES.__getitem__, names):
            suite(plan)
            print(f"\n({time.monotonic() - start:.0f} s so far)", flush=True)


if __name__ == "__main__":
    main()
