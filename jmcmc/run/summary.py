"""A run as a readable table."""

import math
import textwrap
from typing import Any

import jax
import numpy as np

from jmcmc.core.pytree import entry_name
from jmcmc.core.sampler import moves
from jmcmc.run import health

_MOST_ROWS = 40


class Summary(str):
    """Text that shows as itself at a prompt."""

    def __repr__(self) -> str:
        return str(self)


def summarise(result: Any) -> Summary:
    lines = [*_table(result), ""]
    for (name, part, _), rate in zip(
        moves(result.kernel.sampler), result.tally.acceptance, strict=True
    ):
        block = f"{name}: " if name else ""
        lines.append(f"{block}{part.describe()}, acceptance {np.mean(np.asarray(rate)):.2f}")
    lines += result.kernel.sampler.remarks(jax.device_get(result.state.memory))
    chains = len(result.state.count)
    lines.append(f"{chains:,} chains of {result.draw_count:,} draws. Engine: {result.engine}.")
    lines += map(_bullet, result.sentences(health.NOTABLE))
    lines.append("No problems found." if result.ok else "Problems:")
    lines += map(_bullet, result.problems)
    return Summary("\n".join(lines))


def _bullet(sentence: str) -> str:
    return textwrap.fill(
        sentence, 100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
    )


def _table(result: Any) -> list[str]:
    stats, tree = jax.device_get(result.statistics), result.layout.tree()
    total = len(stats.mean)
    # Of very many, show those that mixed worst.
    ess = np.where(stats.sd == 0, np.inf, np.nan_to_num(np.minimum(stats.ess_bulk, stats.ess_tail)))
    shown = np.sort(np.argsort(ess, kind="stable")[:_MOST_ROWS])
    rows = [["", "mean", "sd", "mcse", "5%", "50%", "95%", "ess", "tail ess", "R-hat"]]
    for n in shown:
        located = [_figure(value, stats.sd[n]) for value in (stats.mean[n], *stats.quantiles[:, n])]
        spreads = [_plain(stats.sd[n], ".3g"), _plain(stats.mcse[n], ".2g")]
        sizes = [_plain(size[n], ",.0f") for size in (stats.ess_bulk, stats.ess_tail)]
        name = entry_name(tree, int(n))
        rows.append(
            [name, located[0], *spreads, *located[1:], *sizes, _plain(stats.rhat[n], ".3f")]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]
    if total > len(shown):
        lines.append(
            f"These are the {len(shown)} of {total:,} with the smallest effective sample size."
        )
    return lines


def _plain(value: float, form: str) -> str:
    return "-" if np.isnan(value) else format(value, form)


def _figure(value: float, sd: float) -> str:
    """With at least three significant digits, and enough to show a tenth of an sd."""
    ratio = abs(float(value)) / float(sd) if np.isfinite(value) and 0 < sd < np.inf else 1
    digits = min(max(math.ceil(math.log10(max(ratio, 1))) + 2, 3), 15)
    return _plain(value, f"#.{digits}g").rstrip(".")
