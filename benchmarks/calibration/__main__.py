"""python -m benchmarks.calibration [ranks] [easy] [hard]

`ranks` is simulation-based calibration. `easy` and `hard` count false alarms and missed errors,
and measure the coverage of `mean ± 2 mcse`. docs/calibration.md explains the tables.
"""

import argparse
import math
import multiprocessing
import warnings
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path

import numpy as np
from scipy.stats import binomtest

import jmcmc as jm
from benchmarks.calibration import simulation
from benchmarks.calibration.verdicts import CASES, Verdicts, study
from benchmarks.tables import table

PARTS = ("ranks", *CASES)


def _rate(flags: np.ndarray) -> str:
    """A percentage, with its exact 95% interval."""
    low, high = binomtest(int(flags.sum()), len(flags)).proportion_ci()
    return f"{100 * flags.mean():.1f} ({100 * low:.1f}–{100 * high:.1f})"


def _rank_row(name: str, bug: str, ranks: simulation.Ranks) -> dict[str, object]:
    return {
        "Model": name,
        "Planted bug": bug,
        "Runs": len(ranks.ok),
        "p, parameters": f"{simulation.p_value(ranks.parameters):.2g}",
        "p, log-likelihood": f"{simulation.p_value(ranks.likelihood):.2g}",
        "Not `ok`, %": _rate(~ranks.ok),
    }


def _verdict_row(name: str, found: Verdicts) -> dict[str, object]:
    runs, known = len(found.ok), not np.isnan(found.covered).any()
    # One run's means are correlated, so the interval comes from the scatter between runs.
    margin = 1.96 * found.covered.std() / math.sqrt(runs)
    return {
        "Target": name,
        "Runs": runs,
        "Not `ok`, %": _rate(~found.ok),
        "Wrong, %": f"{100 * found.wrong.mean():.1f}" * known,
        "Wrong and `ok`, %": _rate(found.wrong & found.ok) * known,
        "Coverage, %": f"{100 * found.covered.mean():.1f} ± {100 * margin:.1f}" * known,
    }


def _report_ranks(jobs: dict[str, Future], path: Path | None) -> None:
    found = {name: job.result() for name, job in jobs.items()}
    table("ranks", [_rank_row(name, *each) for name in found for each in found[name].items()])
    if path:
        from benchmarks.calibration import figure

        bug = next(iter(simulation.BUGS))
        figure.draw(path, {name: (each[""], each[bug]) for name, each in found.items()})


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help="all, if left out")
    parser.add_argument("--only", default="", help="only targets whose names hold this text")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the numbers of runs")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, help="processes; one for each core if left out")
    parser.add_argument("--figure", type=Path, help="where to draw the ranks")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"The parts are {', '.join(PARTS)}, but got {', '.join(unknown)}.")

    context, quiet = multiprocessing.get_context("spawn"), ("ignore", jm.SamplingWarning)
    with ProcessPoolExecutor(options.workers, context, warnings.simplefilter, quiet) as pool:

        def submit(part: str) -> dict[str, Future]:
            work = (study, part) if part in CASES else (simulation.study,)
            names = CASES[part]() if part in CASES else simulation.SIMULATORS
            return {
                name: pool.submit(*work, name, options.scale, options.seed)
                for name in names
                if options.only in name
            }

        for part, jobs in {part: submit(part) for part in options.parts}.items():
            if part in CASES:
                table(part, [_verdict_row(name, job.result()) for name, job in jobs.items()])
            elif jobs:
                _report_ranks(jobs, options.figure)


if __name__ == "__main__":
    main()
