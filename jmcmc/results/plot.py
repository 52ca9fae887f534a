"""Each quantity's traces, beside its marginal distribution."""

import math
import re
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jmcmc.pytree import PyTree, entry_name, leaf_names
from jmcmc.results import summary

if TYPE_CHECKING:
    from jmcmc.results.result import Result

_MOST_ROWS = 10
_MOST_NAMED_ROWS = 40
_MOST_READ = 2_000_000
_MOST_POINTS = 1000
_MOST_LINES = 8
_CHAINS_IN_BAND = 256
_BINS = 40
_LONGEST_NAME = 36
# In inches. Matplotlib's own layout takes longer than all the drawing.
_WIDTH, _ROW, _TOP, _BOTTOM = 9.0, 1.45, 0.7, 0.5
# Red is kept for stuck chains.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#9467bd", "#56b4e9", "#8c564b", "#cc79a7", "#bcbd22"]
_STUCK = "#d62728"
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


class _Line(NamedTuple):
    chain: int
    colour: str
    label: str


def plot(result: "Result", names: str | list[str] | None) -> Figure:
    tree, stats = result.draw_shape.tree(), jax.device_get(result.statistics)
    chosen = np.arange(len(stats.mean)) if names is None else _named(tree, names)
    shown = summary.worst_mixed(stats, chosen, _MOST_ROWS if names is None else _MOST_NAMED_ROWS)
    chains, draws = len(result.state.count), result.draw_count
    stride = math.ceil(chains * draws / _MOST_READ)

    height = _TOP + _ROW * len(shown) + _BOTTOM
    margins = {"left": 0.1, "right": 0.98, "top": 1 - _TOP / height, "bottom": _BOTTOM / height}
    figure, rows = pyplot.subplots(
        len(shown),
        2,
        figsize=(_WIDTH, height),
        squeeze=False,
        sharey="row",
        width_ratios=[4, 1],
        gridspec_kw={"hspace": 0.4, "wspace": 0.02, **margins},
    )
    for quantity, (traces, marginal) in zip(shown, rows, strict=True):
        _row(traces, marginal, _read(result.draws, quantity, stride), stride)
        name = _shortened(entry_name(tree, int(quantity)))
        if not np.isnan(rhat := stats.rhat[quantity]):
            name += f"    R-hat {summary.rhat_text(rhat)}, ess {stats.ess_bulk[quantity]:,.0f}"
        traces.set_title(name, loc="left", fontsize=9, pad=4, **_AS_TEXT)
        traces.tick_params(labelsize=8, labelbottom=quantity == shown[-1])
    rows[-1, 0].set_xlabel("draw", fontsize=9)
    caption = f"{chains:,} chains of {draws:,} draws."
    if chains > _MOST_LINES:
        caption += " Lines are the oddest chains; grey holds 90% and 50%."
    if len(shown) < len(chosen):
        caption += f"\nThe {len(shown)} of {len(chosen):,} quantities that mixed worst."
    caption += "" if result.ok else " Not ok: see summary()."
    figure.text(margins["left"], 1 - 0.1 / height, caption, va="top", fontsize=9, **_AS_TEXT)
    return figure


def _named(tree: PyTree, names: str | list[str] | None) -> np.ndarray:
    """The numbers of the quantities in leaves such as `beta`, or entries such as `beta[2]`."""
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise TypeError(f'names must be a list such as ["tau", "beta[2]"], but got {names!r}.')
    leaves = list(zip(leaf_names(tree), jax.tree.leaves(tree), strict=True))
    firsts = np.cumsum([0, *(leaf.size for _, leaf in leaves)])
    chosen: list[int] = []
    for name in names or [""]:
        found = len(chosen)
        for first, (leaf_name, leaf) in zip(firsts, leaves, strict=False):
            if leaf_name.startswith(f"{name}."):
                chosen.extend(first + np.arange(leaf.size))
            elif match := re.fullmatch(re.escape(leaf_name) + r"(\[[\d, ]*\])?", name):
                index = tuple(map(int, re.findall(r"\d+", match[1] or "")))
                if len(index) <= leaf.ndim and all(np.less(index, leaf.shape[: len(index)])):
                    chosen.extend(first + np.arange(leaf.size).reshape(leaf.shape)[index].ravel())
        if len(chosen) == found:
            shapes = {leaf_name: leaf.shape for leaf_name, leaf in leaves}
            raise ValueError(f"There is no quantity {name!r} to plot. The draws hold {shapes}.")
    return np.unique(chosen)


def _shortened(name: str) -> str:
    name, half = " ".join(name.split()), _LONGEST_NAME // 2
    return name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[-half:]}"


def _read(draws: PyTree, quantity: int, stride: int) -> np.ndarray:
    """One quantity, shaped (chain, draw). The leaf may be on disk, and larger than memory."""
    for leaf in jax.tree.leaves(draws):
        if quantity < (size := math.prod(leaf.shape[2:])):
            index = map(int, np.unravel_index(quantity, leaf.shape[2:]))
            return np.asarray(leaf[:, ::stride, *index])
        quantity -= size
    raise IndexError(quantity)


def _row(traces: Axes, marginal: Axes, raw: np.ndarray, stride: int) -> None:
    values = np.where(np.isfinite(raw), raw, np.nan).astype(float)
    is_whole = raw.dtype.kind in "biu"
    marginal.set_axis_off()
    traces.spines[["top", "right"]].set_visible(False)
    traces.set_xlim(0, max(stride * (values.shape[1] - 1), 1))
    traces.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    traces.xaxis.set_major_formatter(lambda draw, _: f"{draw:,.0f}")
    traces.yaxis.set_major_locator(MaxNLocator(4, integer=is_whole, min_n_ticks=1))
    if np.isnan(values).all():
        traces.text(0.5, 0.5, "no finite draws", ha="center", transform=traces.transAxes)
        return
    lines = _lines(values)
    low, high = _limits(values, lines)
    margin = max(0.05 * (high - low), 0.5 * is_whole) or 0.1 * abs(low) or 1
    traces.set_ylim(low - margin, high + margin)
    if 0 < high - low < 0.01 * abs(low):  # Matplotlib would write an offset over the title.
        traces.yaxis.set_major_formatter(lambda y, _: summary.figure(y, 100 * margin))
    _traces(traces, values, lines, stride, is_whole)
    moving = [line for line in lines if line.colour != _STUCK and 1 < len(values) <= _MOST_LINES]
    _marginal(marginal, values, moving, low, high, is_whole)


def _lines(values: np.ndarray) -> list[_Line]:
    """All of a few chains, and of many the oddest."""
    labels = dict.fromkeys(range(min(len(values), _MOST_LINES)), "")
    repeats = (values[:, 1:] == values[:, :-1]).sum(1)
    if len(values) > _MOST_LINES:
        means = values.mean(1)
        picks = {"lowest": means.argmin(), "highest": means.argmax(), "stillest": repeats.argmax()}
        labels = {int(chain): f"{word}: {chain}" for word, chain in picks.items()}
    lines = {
        chain: _Line(chain, colour, label)
        for (chain, label), colour in zip(labels.items(), _COLOURS, strict=False)
    }
    stuck = np.flatnonzero(repeats == values.shape[1] - 1)
    # A rare discrete value leaves most chains flat, with nothing wrong.
    if 0 < len(stuck) <= len(values) / 2:
        others = f" and {len(stuck) - 1:,} more" if len(stuck) > 1 else ""
        lines |= {chain: _Line(chain, _STUCK, "") for chain in stuck[:_MOST_LINES]}
        lines[stuck[0]] = _Line(stuck[0], _STUCK, f"stuck: chain {stuck[0]}{others}")
    return list(lines.values())


def _limits(values: np.ndarray, lines: list[_Line]) -> tuple[float, float]:
    """All the draws, unless a heavy tail would flatten the rest. No line is mostly cut off."""

    def ends(sample: np.ndarray, share: float) -> Any:
        finite = sample[~np.isnan(sample)]
        return np.quantile(finite, [share, 1 - share]) if finite.size else []

    bulk = np.concatenate([ends(values, 0.02), *(ends(values[line.chain], 0.1) for line in lines)])
    reach = np.ptp(bulk) or np.inf
    return max(bulk.min() - reach, np.nanmin(values)), min(bulk.max() + reach, np.nanmax(values))


def _traces(axes: Axes, values: np.ndarray, lines: list[_Line], stride: int, whole: bool) -> None:
    every = math.ceil(values.shape[1] / _MOST_POINTS)
    steps, values = stride * np.arange(values.shape[1])[::every], values[:, ::every]
    if len(values) > _MOST_LINES:
        typical = values[:: math.ceil(len(values) / _CHAINS_IN_BAND)]
        bands = np.quantile(typical, [[0.05, 0.95], [0.25, 0.75]], 0, method="nearest")
        for (bottom, top), shade in zip(bands, ("0.87", "0.7"), strict=True):
            axes.fill_between(steps, bottom, top, color=shade, linewidth=0, step="mid")
    for chain, colour, label in lines:
        style: dict[str, Any] = {"linewidth": 0.5, "alpha": 0.75}
        if colour == _STUCK:
            style = {"linewidth": 1.8, "zorder": 3}
        elif len(steps) == 1 or (whole and len(steps) > 100):  # Lines would fill the panel.
            style |= {"linestyle": "", "marker": ".", "markersize": 2}
        axes.plot(steps, values[chain], color=colour, label=label or None, **style)
    if any(line.label for line in lines):
        tight: dict[str, Any] = {"borderaxespad": 0, "handlelength": 1, "columnspacing": 1}
        axes.legend(
            loc="lower right", bbox_to_anchor=(1.26, 1), ncols=4, fontsize=7, frameon=False, **tight
        )


def _marginal(
    axes: Axes, values: np.ndarray, lines: list[_Line], low: float, high: float, whole: bool
) -> None:
    """The pooled histogram, filled, and an outline for each of a few chains."""
    if low == high:
        axes.text(0.05, 0.5, f"always {low:g}", va="center", fontsize=8, transform=axes.transAxes)
        return
    if whole:
        low, high = math.floor(low) - 0.5, math.ceil(high) + 0.5
    width = math.ceil((high - low) / _BINS) if whole else (high - low) / _BINS
    bins = math.ceil((high - low) / width) if whole else _BINS
    edges = low + width * np.arange(bins + 1)

    def shares(sample: np.ndarray) -> np.ndarray:
        inside = sample[(sample >= low) & (sample <= high)]
        places = np.minimum((inside - low) / width, bins - 1).astype(int)
        return np.bincount(places, minlength=bins) / sample.size

    axes.stairs(shares(values), edges, orientation="horizontal", fill=True, color="0.8")
    for chain, colour, _ in lines:
        axes.stairs(
            shares(values[chain]), edges, orientation="horizontal", color=colour, linewidth=0.7
        )
