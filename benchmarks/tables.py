"""Rows summarised over seeds, and printed as Markdown."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median
from typing import Any

from benchmarks.job import Row


@dataclass(frozen=True)
class Outcome:
    """One trial's rows: a run for each seed, or the note that it was capped or failed."""

    rows: Sequence[Row] = ()

    def __getitem__(self, name: str) -> Any:
        return self.rows[0].get(name) if self.rows else None

    @property
    def runs(self) -> list[Row]:
        return [row for row in self.rows if "work" in row]

    @property
    def speed(self) -> float:
        """Median work per second of the right runs; for a capped trial, an upper bound."""
        speeds = [row["work"] / row["seconds"] for row in self.runs if row.get("right", True)]
        return median(speeds) if speeds else self["bound"] or 0.0

    @property
    def seconds(self) -> float | None:
        return median(row["seconds"] for row in self.runs) if self.runs else None

    @property
    def name(self) -> str:
        parts = [self["sampler"], self["engine"], self["layout"]]
        warmup = [f"warm-up {self['warmup']}"] if self["warmup"] else []
        return ", ".join([*filter(None, parts), *warmup])

    def speed_text(self) -> str:
        if self.speed:
            return ("< " if self["capped"] else "") + number(self.speed)
        if self.runs:
            return "wrong"
        return "capped" if self["capped"] else "failed" if self["error"] else "not run"

    def count(self, flag: str) -> str:
        flags = [row[flag] for row in self.runs if flag in row]
        return f"{sum(flags)}/{len(flags)}" if flags else ""


def outcomes(rows: Iterable[Row], **matching: Any) -> list[Outcome]:
    """The trials among `rows` that match, fastest first."""
    trials = defaultdict(list)
    for row in rows:
        if all(row.get(name, value) == value for name, value in matching.items()):
            trials[row["job"], row.get("trial")].append(row)
    return sorted(map(Outcome, trials.values()), key=lambda outcome: -outcome.speed)


def best(rows: Iterable[Row], **matching: Any) -> Outcome:
    return next(iter(outcomes(rows, **matching)), Outcome())


def compare(title: str, cases: dict[str, tuple[Outcome, Outcome]]) -> None:
    """Print jmcmc beside its rival in each case, with the ratios' geometric means."""
    lines, ratios, cold_ratios, signs = [], [], [], set()
    for case, (ours, rival) in cases.items():
        sign = "<" * bool(ours["capped"]) + ">" * bool(rival["capped"])
        ratio = ours.speed / rival.speed if rival.speed and sign != "<>" else 0
        if ratio:
            ratios.append(ratio)
            signs.add(sign)
        if ours["cold"] and rival["cold"]:
            cold_ratios.append(ours["cold"] / rival["cold"])
        lines.append(
            {
                "Case": case,
                "jmcmc": ours.speed_text(),
                "Rival": rival.speed_text() if rival.rows else "",
                "Ratio": f"{sign} {number(ratio)}".strip() if ratio else "",
                "Right": ours.count("right"),
                "ok": ours.count("ok"),
                "Engine": (ours["ran_on"] or "").split(" ")[0].rstrip(":,"),
                "Warm s": number(ours.seconds),
                "Compile s": number(ours.seconds and max(ours["first_call"] - ours.seconds, 0)),
                "Cold s": number(ours["cold"]),
                "Rival's cold s": number(rival["cold"]),
                "Rival is": rival.name,
                "Rival right": rival.count("right"),
            }
        )
    table(title, lines)
    if ratios:
        sign = "".join(sorted(signs)).replace("<>", "roughly")
        mean = f"{sign} {number(geometric_mean(ratios))}".strip()
        print(f"Geometric mean ratio, {len(ratios)} of {len(cases)} cases: **{mean}**.")
    if cold_ratios:
        print(f"Cold time, as a share of the rival's: {number(geometric_mean(cold_ratios))}.")
    if not ratios and (speeds := [ours.speed for ours, _ in cases.values() if ours.speed]):
        mean = number(geometric_mean(speeds))
        print(f"Geometric mean speed, {len(speeds)} of {len(cases)} cases: **{mean}**.")


def table(title: str, lines: Sequence[dict[str, Any]]) -> None:
    """Print the columns that have something in them."""
    columns = [name for name in (lines[0] if lines else ()) if any(x[name] != "" for x in lines)]
    print(f"\n### {title}\n")
    for cells in [columns, ["---"] * len(columns), *([x[c] for c in columns] for x in lines)]:
        print("| " + " | ".join(map(str, cells)) + " |")
    print(flush=True)


def number(value: Any) -> str:
    """Three significant figures, with k, M or G; nothing for a missing value."""
    if not isinstance(value, int | float):
        return ""
    for unit, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= unit * 0.9995:
            return f"{value / unit:.3g}{suffix}"
    return f"{value:.3g}"
