"""The GPU tests and benchmarks in one command, the most important first."""

import fcntl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from benchmarks import posterior_suites, step_suites
from benchmarks.plan import Plan
from benchmarks.runner import ROOT
from benchmarks.worker import holding

TEST_SECONDS = 180


def gpu(plan: Plan) -> None:
    """The tests marked gpu, then walk, quickstart, posteriors and large."""
    with ThreadPoolExecutor(1) as pool:
        # Compiling these keeps the other cores busy while the tests hold the GPU.
        tests = pool.submit(_tests, plan)
        plan.runner.run(step_suites.quickstart_jobs(plan) + step_suites.walk_jobs(plan))
    print(f"\n### Tests\n\n```\n{tests.result()[1]}```")
    step_suites.walk(plan)
    step_suites.quickstart(plan)
    posterior_suites.posteriors(plan)
    posterior_suites.large(plan)
    if not tests.result()[0]:
        sys.exit("The GPU tests did not pass.")


def _tests(plan: Plan) -> tuple[bool, str]:
    """Whether the tests passed, and the end of their report."""
    workers = str(max(plan.runner.workers // 2, 1))
    pytest = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-n", workers]
    # An interrupted pytest ends its workers and still reports.
    command = ["timeout", "--signal=INT", "--kill-after=5", str(TEST_SECONDS), *pytest]
    with holding(plan.runner.lock, fcntl.LOCK_SH):
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    return done.returncode == 0, (done.stdout + done.stderr)[-3000:]
