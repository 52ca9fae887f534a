"""The table of jmcmc beside nutpie, with each run's verdict and whether it is right."""

import math
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean, median
from textwrap import shorten

from benchmarks.hard import models, reference
from benchmarks.hard.catalogue import POSTERIORS
from benchmarks.hard.reference import Reference
from benchmarks.job import Job, Row, speed
from benchmarks.plan import Plan
from benchmarks.runner import ROOT
from benchmarks.tables import Outcome, number, outcomes, table

LARGEST_LOW_RANK = 120  # dimensions
OUR_CAP, PEER_CAP = 300, 90  # seconds for one run
# A first call of more seconds is not repeated. On other models, so long a call is mostly compiling.
LONG_FIRST_CALL = {"election88": 30}


@dataclass(frozen=True)
class Case:
    name: str
    known: Reference
    ours: Outcome
    peer: Outcome

    @property
    def ratio(self) -> float | None:
        """Of the measured scores, if neither is zero."""
        ours, peer = _speed(self.ours), _speed(self.peer)
        return ours / peer if ours and peer and self.ours.runs and self.peer.runs else None

    @property
    def ratio_text(self) -> str:
        ours, peer = _speed(self.ours), _speed(self.peer)
        sign = "< " * _is_bound(self.ours) + "> " * _is_bound(self.peer)
        if not self.ours.rows or not self.peer.rows or sign == "< > ":
            return ""
        if not peer:
            return "∞" if ours and self.ours.runs and self.peer.runs else ""
        return sign + number(ours / peer) if ours else "0"


def hard_posteriors(plan: Plan) -> None:
    """The quick start and the twenty posteriors in $HARD_POSTERIORS, against nutpie."""
    paths = {name: _reference(plan, name) for name in plan.among(POSTERIORS)}
    cases = [_run(plan, name, path) for name, path in paths.items()]
    table("Hard posteriors: jmcmc, then nutpie, 4 chains", [_line(case) for case in cases])
    print("\n".join(f"- {remark}" for remark in [*_totals(cases), *_notes(cases)]))
    table("The references", [_reference_line(case) for case in cases])


def _reference(plan: Plan, name: str) -> Path:
    path = reference.path(plan.references, name)
    if not path.exists():
        print(f"Making the reference {path}", file=sys.stderr, flush=True)
        command = [plan.nutpie_python, "-m", "benchmarks.hard.peer", str(plan.references), name]
        subprocess.run(command, cwd=ROOT, check=True)
    return path


def _run(plan: Plan, name: str, path: Path) -> Case:
    draws = plan.draws or POSTERIORS[name].draws
    arguments = {"model": name, "draws": draws, "reference_path": str(path)}

    def job(task: str, library: str, cap: float, **more: list[str]) -> Job:
        usual = plan.job(f"hard.{task}.trials", library, arguments | more, seeds=1)
        limits = {"cap": plan.cap or cap, "long_first_call": LONG_FIRST_CALL.get(name)}
        return replace(usual, patience=math.inf, trials_race=True, **limits)

    ours = Outcome(plan.runner.run([job("ours", "jmcmc", OUR_CAP)]))
    adaptations = ["low_rank", "diag"] if models.dimension(name) <= LARGEST_LOW_RANK else ["diag"]
    peers = [] if plan.jmcmc_only else [job("peer", "nutpie", PEER_CAP, adaptations=adaptations)]
    peer = _best_metric(plan.runner.run(peers, plan.nutpie_python))
    progress = f"jmcmc {_speed_text(ours)}, nutpie {_speed_text(peer)}"
    print(f"{name}: {progress}", file=sys.stderr, flush=True)
    return Case(name, Reference.load(path), ours, peer)


def _best_metric(rows: list[Row]) -> Outcome:
    """The fastest right runs, or else a bound. The metrics share the time taken to compile."""
    runs = [row for row in rows if "work" in row]
    compiling = runs[0]["cold"] - runs[0]["seconds"] if runs else 0
    rows = [row | {"cold": compiling + row["seconds"]} if "work" in row else row for row in rows]
    return max(
        outcomes(rows),
        key=lambda each: (bool(each.runs and _speed(each)), _speed(each), bool(each.runs)),
        default=Outcome(),
    )


def _speed(outcome: Outcome) -> float:
    """The median ESS per second, a wrong run scoring zero; for a capped trial, an upper bound."""
    return median(map(speed, outcome.runs)) if outcome.runs else outcome["bound"] or 0.0


def _is_bound(outcome: Outcome) -> bool:
    return bool(outcome["bound"])


def _speed_text(outcome: Outcome) -> str:
    return number(_speed(outcome)) if outcome.runs else outcome.speed_text()


def _line(case: Case) -> Row:
    marks = " †" * (not case.known.converged) + " (float64)" * models.posterior(case.name).float64
    peer = {f"nutpie {column}": cell for column, cell in _cells(case.peer).items()}
    return (
        {"Posterior": case.name + marks, "d": f"{models.dimension(case.name):,}"}
        | _cells(case.ours)
        | {"nutpie's metric": case.peer["adaptation"] or ""}
        | peer
        | {"× nutpie": case.ratio_text}
    )


def _cells(outcome: Outcome) -> Row:
    runs = outcome.runs
    return {
        "ok": _flag(outcome, "ok") if runs else _why_no_run(outcome),
        "right": _flag(outcome, "right"),
        "ESS": f"{median(row['work'] for row in runs):,.0f}" if runs else "",
        "warm s": number(outcome.seconds) + " ‡" * bool(outcome["includes_compiling"]),
        "cold s": number(outcome["cold"]),
        "ESS/s": _speed_text(outcome) if runs or _is_bound(outcome) else "0" * bool(outcome.rows),
    }


def _flag(outcome: Outcome, flag: str) -> str:
    count = outcome.count(flag)
    return {"1/1": "yes", "0/1": "no"}.get(count, count)


def _why_no_run(outcome: Outcome) -> str:
    if not outcome.rows:
        return "not run"
    if outcome["capped"]:
        return f"stopped at {number(outcome['capped'])} s"
    return "refused" if (outcome["raised"] or "").startswith("jmcmc.") else "error"


def _totals(cases: list[Case]) -> list[str]:
    sides = {"jmcmc": [case.ours for case in cases], "nutpie": [case.peer for case in cases]}
    remarks = [_counts(side, each) for side, each in sides.items() if any(x.rows for x in each)]
    if ratios := [case.ratio for case in cases if case.ratio]:
        remarks.append(
            f"Geometric mean ratio: **{number(geometric_mean(ratios))}**, over the {len(ratios)} "
            f"of {len(cases)} posteriors where both have a score. jmcmc is slower on "
            f"{sum(ratio < 1 for ratio in ratios)} of those."
        )
    return remarks


def _counts(side: str, results: list[Outcome]) -> str:
    verdicts = [(row["ok"], row["right"]) for outcome in results for row in outcome.runs]
    return (
        f"Runs of {side}: {verdicts.count((True, True))} ok and right, "
        f"{verdicts.count((False, True))} right but not ok, "
        f"{verdicts.count((False, False))} wrong and not ok, "
        f"**{verdicts.count((True, False))} wrong but ok**. "
        f"It scores zero on {sum(bool(x.rows) and not _speed(x) for x in results)} of "
        f"{len(results)} posteriors, and was stopped on {sum(bool(x['capped']) for x in results)}."
    )


def _notes(cases: list[Case]) -> list[str]:
    notes = [
        f"{side} on {case.name}: {shorten(row.get('raised', row['error']), 200)}"
        for case in cases
        for side, outcome in (("jmcmc", case.ours), ("nutpie", case.peer))
        for row in outcome.rows
        if "error" in row
    ]
    if not all(case.known.converged for case in cases):
        notes.append("† The reference has not converged, so rightness is in doubt.")
    if any(case.ours["includes_compiling"] for case in cases):
        notes.append("‡ The first call was long, and counts as a run, with its compiling.")
    return notes


def _reference_line(case: Case) -> Row:
    run, known = POSTERIORS[case.name].reference, case.known
    return {
        "Posterior": case.name,
        "Non-centred": ", ".join(run.non_centred),
        "Draws a chain": f"{run.draws:,}",
        "ESS": f"{known.ess:,.0f}",
        "R-hat": f"{known.rhat:.3f}",
        "Divergent": f"{known.divergent_share:.2%}",
        "Converged": "yes" if known.converged else "no",
    }
