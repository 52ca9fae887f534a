"""Draw the README's chart from a log of `python -m benchmarks posteriors nutpie --log FILE`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from benchmarks.job import Row
from benchmarks.tables import best

CHAINS = 4
TITLES = {
    "eight_schools": "eight schools",
    "kidiq": "kidiq",
    "arK": "arK",
    "sblrc": "sblrc",
    "mixture": "mixture",
    "garch": "GARCH",
    "gp": "Poisson GP",
    "lotka_volterra": "Lotka-Volterra",
}
OURS, NUTPIE = "jmcmc, defaults", "nutpie, where run"
THREADS, VMAP = "best BlackJAX or NumPyro, threaded", "best BlackJAX or NumPyro, under vmap"
STYLES = {
    OURS: {"marker": "o", "color": "#0b63c5", "markersize": 10},
    NUTPIE: {"marker": "^", "color": "#555555"},
    THREADS: {"marker": "s", "color": "#d9730d"},
    VMAP: {"marker": "s", "color": "#d9730d", "markerfacecolor": "white"},
}


def series_of(row: Row) -> str | None:
    if row["job"].startswith("nutpie_peer"):
        return NUTPIE
    if row["job"].startswith("effective.peer"):
        return VMAP if row["layout"] == "vmap" else THREADS
    return OURS if (row.get("sampler"), row.get("engine")) == ("default", "auto") else None


def speeds(rows: list[Row], model: str) -> dict[str, float]:
    """Each series' best effective draws per second, where it has any."""
    rows = [row for row in rows if (row.get("model"), row.get("chains")) == (model, CHAINS)]
    found = {name: best(row for row in rows if series_of(row) == name).speed for name in STYLES}
    if not found[OURS] or not (found[THREADS] or found[VMAP]):
        raise SystemExit(f"The log needs right runs of jmcmc and a peer on {model}, and lacks one.")
    return {name: speed for name, speed in found.items() if speed}


def draw(rows: list[Row]) -> Figure:
    table = {TITLES[model]: speeds(rows, model) for model in TITLES}
    table = dict(sorted(table.items(), key=lambda line: lead(line[1])))
    # Its own white ground keeps it readable on a dark page.
    figure = Figure((7.6, 4), dpi=110, layout="constrained", facecolor="white")
    axes = figure.subplots()
    for height, line in enumerate(table.values()):
        axes.hlines(height, min(line.values()), max(line.values()), color="#cccccc", zorder=1)
        text = f"{lead(line):.1f}×" + " (slower)" * (lead(line) < 1)
        axes.text(1.02, height, text, va="center", transform=axes.get_yaxis_transform())
    for name, style in STYLES.items():
        points = [(line[name], n) for n, line in enumerate(table.values()) if name in line]
        if points:
            axes.plot(*zip(*points, strict=True), linestyle="", label=name, **style)
    axes.text(1.02, 1, "jmcmc over the\nfastest other", va="bottom", transform=axes.transAxes)
    axes.set(axisbelow=True, xscale="log", yticks=range(len(table)), yticklabels=list(table))
    axes.set_xlabel(f"effective draws per second, warm-up included ({CHAINS} chains, log scale)")
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.margins(y=0.07)
    axes.grid(axis="x", color="#eeeeee")
    axes.tick_params(axis="y", length=0)
    axes.spines[["left", "right", "top"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def lead(line: dict[str, float]) -> float:
    return line[OURS] / max(speed for name, speed in line.items() if name != OURS)


def read(log: Path) -> list[Row]:
    return list(map(json.loads, log.read_text().splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("log", type=Path)
    parser.add_argument("picture", type=Path, nargs="?", default=Path("docs/figures/speed.png"))
    parser.add_argument("--reuse", type=Path, help="take the peers' runs from this earlier log")
    options = parser.parse_args()
    earlier = read(options.reuse) if options.reuse else []
    peers = [row for row in earlier if "jmcmc" not in row["libraries"]]
    draw(read(options.log) + peers).savefig(options.picture)


if __name__ == "__main__":
    main()
