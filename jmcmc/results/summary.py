"""A run as a readable table."""

import html
import math
import textwrap
from typing import TYPE_CHECKING

import jax
import numpy as np

from jmcmc.core.check import FACT, NOTABLE
from jmcmc.core.sampler import moves
from jmcmc.diagnostics import Statistics
from jmcmc.pytree import entry_name

if TYPE_CHECKING:
    from jmcmc.results.result import Result

_MOST_ROWS = 40


class Summary(str):
    """Text that shows as itself at a prompt, and as a table in a notebook."""

    markup: str

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        # The classes tell MathJax that a dollar in a name is text.
        return f'<div class="tex2jax_ignore mathjax_ignore">{self.markup}</div>'


def _summary(text: str, markup: str) -> Summary:
    summary = Summary(text)
    summary.markup = markup
    return summary


def summarise(result: "Result") -> Summary:
    rows, total = _table(result), len(result.statistics.mean)
    cut = f"These are the {_MOST_ROWS} of {total:,} with the smallest effective sample size."
    footnote = [cut] * (total > _MOST_ROWS)
    facts, notes, problems = _facts(result), result.sentences(NOTABLE), result.problems
    verdict = "Problems:" if problems else "No problems found."
    text = [*_aligned(rows), *footnote, "", *facts, *map(_bullet, notes)]
    text += [verdict, *map(_bullet, problems)]
    markup = [
        f"<table><thead><tr>{_tags('th', rows[0])}</tr></thead><tbody>",
        *(f"<tr>{_tags('th', row[:1])}{_tags('td', row[1:])}</tr>" for row in rows[1:]),
        "</tbody></table>",
        _tags("div", footnote + facts),
        _list(notes),
        _tags("strong" if problems else "div", [verdict]),
        _list(problems),
    ]
    return _summary("\n".join(text), "".join(markup))


def summarise_batch(results: list["Result"]) -> Summary:
    """One after another. In a notebook each is folded away, as there may be hundreds."""
    runs = [result.summary() for result in results]
    verdicts = ["ok" if np.all(result.ok) else "not ok" for result in results]
    return _summary(
        "\n\n".join(f"Run {n}\n{run}" for n, run in enumerate(runs)),
        "".join(
            f"<details><summary>Run {n}: {verdicts[n]}</summary>{run.markup}</details>"
            for n, run in enumerate(runs)
        ),
    )


def worst_mixed(stats: Statistics, among: np.ndarray, most: int) -> np.ndarray:
    """The numbers of at most `most` quantities, in order: those that mixed worst."""
    ess = np.where(stats.sd == 0, np.inf, np.nan_to_num(np.minimum(stats.ess_bulk, stats.ess_tail)))
    return np.sort(among[np.argsort(ess[among], kind="stable")[:most]])


def _facts(result: "Result") -> list[str]:
    lines = []
    for (name, part), rate in zip(
        moves(result.kernel.sampler), result.sampler_statistics.acceptance, strict=True
    ):
        block = f"{name}: " if name else ""
        acceptance = _plain(np.mean(np.asarray(rate)), ".2f")
        lines.append(f"{block}{part.traits().label}, acceptance {acceptance}")
    lines += result.sentences(FACT)
    chains = len(result.state.count)
    return [*lines, f"{chains:,} chains of {result.draw_count:,} draws. Engine: {result.engine}."]


def _table(result: "Result") -> list[list[str]]:
    stats, tree = jax.device_get(result.statistics), result.draw_shape.tree()
    rows = [["", "mean", "sd", "mcse", "5%", "50%", "95%", "ess", "tail ess", "R-hat"]]
    for n in worst_mixed(stats, np.arange(len(stats.mean)), _MOST_ROWS):
        located = [figure(value, stats.sd[n]) for value in (stats.mean[n], *stats.quantiles[:, n])]
        spreads = [_plain(stats.sd[n], ".3g"), _plain(stats.mcse[n], ".2g")]
        sizes = [_plain(size[n], ",.0f") for size in (stats.ess_bulk, stats.ess_tail)]
        name = entry_name(tree, int(n))
        rows.append([name, located[0], *spreads, *located[1:], *sizes, rhat_text(stats.rhat[n])])
    return rows


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows
    ]


def _bullet(sentence: str) -> str:
    return textwrap.fill(
        sentence, 100, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False
    )


def _tags(tag: str, texts: list[str]) -> str:
    """The only way by which text enters the markup."""
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)


def _list(sentences: list[str]) -> str:
    return f"<ul>{_tags('li', sentences)}</ul>" if sentences else ""


def rhat_text(rhat: float) -> str:
    """Chains frozen apart give millions, whose digits are rounding noise."""
    return ">99" if rhat > 99 else _plain(rhat, ".3f")


def _plain(value: float, form: str) -> str:
    return "-" if np.isnan(value) else format(value, form)


def figure(value: float, sd: float) -> str:
    """With at least three significant digits, and enough to show a tenth of an sd."""
    ratio = abs(float(value)) / float(sd) if np.isfinite(value) and 0 < sd < np.inf else 1
    digits = min(max(math.ceil(math.log10(max(ratio, 1))) + 2, 3), 15)
    return _plain(value, f"#.{digits}g").rstrip(".")
