"""`jm.load`."""

import dataclasses
import os
from typing import Any, NoReturn

import jax
import numpy as np

from jmcmc.core.check import DOUBTFUL, FACT, SEVERITIES, stated
from jmcmc.core.errors import CheckpointError
from jmcmc.core.kernel import Kernel
from jmcmc.core.sampler import Sampler, Traits
from jmcmc.core.state import State
from jmcmc.core.support import real
from jmcmc.core.target import Target, float_dtype
from jmcmc.core.wrapper import shared_statistics
from jmcmc.diagnostics import Statistics, pytrees
from jmcmc.engines import Engine
from jmcmc.pytree import PyTree, static
from jmcmc.results.result import DrawShape, Result
from jmcmc.results.sampler_statistics import SamplerStatistics
from jmcmc.run.storage import arrays, folder, format_1, outline, report
from jmcmc.run.storage.folder import Saved
from jmcmc.tracing.scans import stable_scan


class Recorded(Sampler):
    """What a loaded run has for a sampler. It can say what each block's was, and cannot move.

    Attributes:
        blocks: the name, label and named statistics of each.
    """

    blocks: tuple[tuple[str, str, frozenset[str]], ...] = static()

    def traits(self) -> Traits:
        parts = {name: Recorded((("", *rest),)) for name, *rest in self.blocks if name}  # type: ignore[arg-type]
        statistics = shared_statistics([names for _, _, names in self.blocks])
        return Traits(self.blocks[0][1], parts, statistics=statistics)

    def bind(self, target: Target, position: PyTree) -> NoReturn:
        raise TypeError(
            "A run from jm.load has no model, and so no kernel. For the tuned kernel, make its "
            "jm.sample call again with the same checkpoint=, which draws nothing new."
        )


@stable_scan()
def load(checkpoint: str | os.PathLike[str]) -> Result:
    """Open the run in a checkpoint folder, finished or not, without its model.

    It changes nothing, and may be called while the run goes on. An unfinished run is not `ok`.
    Draws are NumPy arrays, or past 64 MiB, arrays that read from the folder when they are used.
    Containers other than dicts, lists and tuples come back as dicts. The `kernel` cannot be run.

    Raises:
        FileNotFoundError: there is no such folder.
        CheckpointError: it is damaged, or is not a checkpoint.
    """
    path = folder.as_folder(checkpoint)
    saved = folder.read(path.resolve(strict=True))
    if saved is None:
        raise CheckpointError(f"Nothing has been saved in {path} yet.")
    if saved.facts["format"] == 1:
        saved = format_1.with_statistics(format_1.with_positions(saved))
    facts, shown = saved
    count = facts["progress"][-1]
    draw_shape = DrawShape.of(outline.shapes(facts["draw"]))
    records: tuple[Any, Any, Any] = None, None, None
    if facts["records"] is not None:
        records = arrays.Arrays(path, saved).records()
        if facts["format"] == 1 and count:
            format_1.check_draws(path, saved, records[0], records[2])

    unfinished = f"The run is unfinished: {count:,} of {facts['planned']:,} draws are saved."
    verdict = (facts["verdict"] or {DOUBTFUL: [unfinished]}) | {FACT: facts["remarks"]}
    checks = [stated("saved", level, text) for level in verdict for text in verdict[level]]
    checks += [stated("none", level, "").replace(failed=np.False_) for level in SEVERITIES]
    blocks = tuple((name, label, frozenset(names)) for name, label, names in facts["blocks"])
    # Any other support is not saved, and must be given again.
    support = None if facts["had_supports"] else real
    return Result(
        *records,
        Kernel(Target(None, support), Recorded(blocks)),
        State(_positions(saved), shown.get("logdensity"), shown["count"], None),  # type: ignore[arg-type]
        Engine(*facts["engine"]),
        _statistics(saved, records[0], draw_shape),
        _sampler_statistics(saved),
        tuple(checks),
        draw_shape,
        count,
        thin=np.asarray(report.thin(facts), np.uint32),
    )


def _sampler_statistics(saved: Saved) -> SamplerStatistics:
    """Only the acceptance is shown, so a folder does not depend on what else a run counts."""
    blank = dict.fromkeys((field.name for field in dataclasses.fields(SamplerStatistics)), ())
    return SamplerStatistics(**blank | {"acceptance": tuple(saved.arrays["acceptance"])})  # type: ignore[arg-type]


def _positions(saved: Saved) -> PyTree:
    shapes, structure = jax.tree.flatten(outline.shapes(saved.facts["position"]))
    return structure.unflatten(
        saved.arrays[f"position/{n}"].view(shape.dtype) for n, shape in enumerate(shapes)
    )


def _statistics(saved: Saved, draws: PyTree, draw_shape: DrawShape) -> Statistics:
    """Those saved, or else those of the draws. NaN for any that cannot be known."""
    with jax.enable_x64(any(leaf.dtype.itemsize == 8 for leaf in draw_shape.leaves)):
        if "statistics/mean" not in saved.arrays and saved.facts["progress"][-1]:
            return pytrees.statistics(draws, None)
        size, dtype = sum(leaf.size for leaf in draw_shape.leaves), float_dtype(draw_shape.leaves)
    chains = saved.facts["chains"]
    rows = {"quantiles": (3,), "chain_mean": (chains,), "chain_sd": (chains,)}
    return Statistics._make(
        saved.arrays.get(f"statistics/{name}", np.full((*rows.get(name, ()), size), np.nan, dtype))
        for name in Statistics._fields
    )
