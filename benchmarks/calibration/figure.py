"""The ranks' distribution functions, less the uniform one."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.calibration.simulation import RANKED, Ranks

_LINE = "#2a78d6"
_BUG = "#d9601f"


def draw(path: Path, panels: dict[str, tuple[Ranks, Ranks]]) -> None:
    """A panel for each model, with its ranks as they are and with a planted bug."""
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    grid = np.arange(RANKED + 2) / (RANKED + 1)
    for axes, (name, pair) in zip(
        figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True
    ):
        band = 1.96 * np.sqrt(grid * (1 - grid) / len(pair[0].ok))
        axes.fill_between(grid, -band, band, color="0.88", label="95% band at each point")
        for ranks, colour, label in zip(
            pair, (_LINE, _BUG), ("jm.sample", "a Jacobian dropped"), strict=True
        ):
            columns = np.hstack([ranks.parameters, ranks.likelihood])
            excess = (columns < np.arange(RANKED + 2)[:, None, None]).mean(1) - grid[:, None]
            if colour == _BUG:
                excess = excess[:, [abs(excess).max(0).argmax()]]
            axes.plot(grid, excess, color=colour, linewidth=1)[0].set_label(label)
        axes.set(title=name, xlabel="rank of the truth, as a fraction", xlim=(0, 1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("distribution function\nless uniform")
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)
