"""What a checkpoint says of its run in plain numbers and words, and `jm.load`, which reads that."""

import dataclasses
import os
from typing import Any

import jax
import numpy as np

from jmcmc.core.errors import CheckpointError
from jmcmc.core.kernel import Kernel
from jmcmc.core.model import Coded
from jmcmc.core.pytree import PyTree
from jmcmc.core.sampler import moves
from jmcmc.core.scans import stable_scan
from jmcmc.core.state import State
from jmcmc.core.support import Real
from jmcmc.core.target import Target, float_dtype
from jmcmc.core.version import VERSION
from jmcmc.diagnostics import Statistics
from jmcmc.diagnostics import running as sums
from jmcmc.engines import Engine
from jmcmc.run import health, measure
from jmcmc.run.checkpoint import arrays, folder, format_1, outline
from jmcmc.run.checkpoint.folder import Saved
from jmcmc.run.checkpoint.recalled import Recalled
from jmcmc.run.coding import decode_all
from jmcmc.run.judge import stated
from jmcmc.run.keeper import Drawn, Warm
from jmcmc.run.plan import Plan
from jmcmc.run.result import Layout, Result
from jmcmc.run.tally import Tally

_SEVERITIES = health.INVALID, health.DOUBTFUL, health.NOTABLE


def versions() -> str:
    return f"jmcmc {VERSION} with JAX {jax.__version__} on a {jax.default_backend().upper()}"


def of_plan(plan: Plan, warm: Warm) -> dict[str, Any]:
    """The facts that hold throughout a call."""
    states = warm.states
    info, logdensity = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((), x.dtype), (states.info, states.logdensity)
    )
    pairs = warm.kernel.target.leaves(states.position)
    return {
        "versions": versions(),
        "chains": len(states.count),
        "planned": plan.draws,
        "draw": outline.of(plan.shape),
        "records": arrays.describe((plan.shape, info, logdensity)) if plan.store else None,
        "had_supports": not all(isinstance(support, Real) for support, _ in pairs),
    }


def of_progress(warm: Warm, drawn: Drawn | None) -> Saved:
    """For a run that is under way."""
    blocks = _blocks(warm.kernel)
    states = warm.states if drawn is None else drawn.states
    facts, shown = _of_positions(_decoded(warm.kernel, states.position))
    facts |= {"blocks": blocks, "remarks": [], "verdict": None}
    shown["count"] = states.count
    if drawn is None or drawn.engine is None:
        facts["engine"] = ["none", "no draws yet"]
        shown["acceptance"] = np.full((len(blocks), len(states.count)), np.nan, np.float32)
        return Saved(facts, jax.device_get(shown))
    facts["engine"] = dataclasses.astuple(drawn.engine)
    shown["acceptance"] = np.stack(drawn.tally.acceptance)
    if drawn.running is not None:
        so_far = sums.resize(drawn.running, sum(drawn.running.counts.tolist()))
        shown |= _named(sums.statistics(so_far))
    return Saved(facts, jax.device_get(shown))


def of_result(result: Result) -> Saved:
    """What a run that has ended adds to that."""
    state = result.state
    facts, shown = _of_positions(state.position)
    facts |= {
        "blocks": _blocks(result.kernel),
        "remarks": list(result.kernel.sampler.remarks(jax.device_get(state.memory))),
        "verdict": {severity: result.sentences(severity) for severity in _SEVERITIES},
    }
    if state.logdensity is not None:
        shown["logdensity"] = state.logdensity
    return Saved(facts, jax.device_get(shown | _named(result.statistics)))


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
        saved = format_1.with_positions(saved)
    facts, shown = saved
    count = facts["progress"][-1]
    layout = Layout.of(outline.shapes(facts["draw"]))
    records: tuple[Any, Any, Any] = None, None, None
    if facts["records"] is not None:
        records = arrays.Arrays(path, saved).records()
        if facts["format"] == 1 and count:
            format_1.check_draws(path, saved, records[0], records[2])

    unfinished = f"The run is unfinished: {count:,} of {facts['planned']:,} draws are saved."
    verdict = facts["verdict"] or {health.DOUBTFUL: [unfinished]}
    checks = [stated("saved", level, text) for level in verdict for text in verdict[level]]
    checks += [stated("none", level, "").replace(failed=np.False_) for level in _SEVERITIES]
    blocks, remarks = tuple(map(tuple, facts["blocks"])), tuple(facts["remarks"])
    return Result(
        *records,
        Kernel(Target(None, None), Recalled(blocks, remarks, facts["had_supports"])),
        State(_positions(saved), shown.get("logdensity"), shown["count"], None),  # type: ignore[arg-type]
        Engine(*facts["engine"]),
        _statistics(saved, records[0], layout),
        _tally(saved),
        tuple(checks),
        layout,
        count,
    )


def _blocks(kernel: Kernel) -> list[list[str]]:
    return [[name, part.describe()] for name, part, _ in moves(kernel.sampler)]


def _of_positions(positions: PyTree) -> Saved:
    leaves = {f"position/{n}": leaf for n, leaf in enumerate(jax.tree.leaves(positions))}
    return Saved({"position": outline.of(positions)}, leaves)


def _decoded(kernel: Kernel, positions: PyTree) -> PyTree:
    model = kernel.target.logdensity
    return decode_all(model, positions) if isinstance(model, Coded) else positions


def _tally(saved: Saved) -> Tally:
    """Only the acceptance is shown, so a folder does not depend on what else a run counts."""
    blank = dict.fromkeys((field.name for field in dataclasses.fields(Tally)), ())
    return Tally(**blank | {"acceptance": tuple(saved.arrays["acceptance"])})  # type: ignore[arg-type]


def _named(statistics: Statistics) -> dict[str, Any]:
    return {f"statistics/{name}": value for name, value in statistics._asdict().items()}


def _positions(saved: Saved) -> Any:
    shapes, structure = jax.tree.flatten(outline.shapes(saved.facts["position"]))
    return structure.unflatten(
        saved.arrays[f"position/{n}"].view(shape.dtype) for n, shape in enumerate(shapes)
    )


def _statistics(saved: Saved, draws: Any, layout: Layout) -> Statistics:
    """Those saved, or else those of the draws. NaN for any that cannot be known."""
    with jax.enable_x64(any(leaf.dtype.itemsize == 8 for leaf in layout.leaves)):
        if "statistics/mean" not in saved.arrays and saved.facts["progress"][-1]:
            return measure.statistics(draws, None)
        size, dtype = sum(leaf.size for leaf in layout.leaves), float_dtype(layout.leaves)
    chains = saved.facts["chains"]
    rows = {"quantiles": (3,), "chain_mean": (chains,), "chain_sd": (chains,)}
    return Statistics._make(
        saved.arrays.get(f"statistics/{name}", np.full((*rows.get(name, ()), size), np.nan, dtype))
        for name in Statistics._fields
    )
