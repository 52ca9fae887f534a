"""What a checkpoint says of its run, in plain numbers and words."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jmcmc.core.check import FACT, SEVERITIES
from jmcmc.core.kernel import Kernel
from jmcmc.core.sampler import moves
from jmcmc.core.support import Real
from jmcmc.core.version import VERSION
from jmcmc.diagnostics import Statistics
from jmcmc.diagnostics import running as sums
from jmcmc.pytree import PyTree
from jmcmc.results.result import Result
from jmcmc.run.packing import decode_all
from jmcmc.run.plan import Plan
from jmcmc.run.state import RunState
from jmcmc.run.storage import arrays, outline
from jmcmc.run.storage.folder import Saved
from jmcmc.spins.forms import Form


def versions() -> str:
    return f"jmcmc {VERSION} with JAX {jax.__version__} on a {jax.default_backend().upper()}"


def thin(facts: dict[str, Any]) -> int:
    """Of the saved draws. A folder that does not say has that of its call."""
    return facts.get("thin", facts["identity"]["thin"])


def of_plan(plan: Plan, kernel: Kernel, state: RunState) -> dict[str, Any]:
    """The facts that hold throughout a call."""
    states = state.states
    info, logdensity = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((), x.dtype), (states.info, states.logdensity)
    )
    pairs = kernel.target.leaves(states.position)
    return {
        "versions": versions(),
        "chains": len(states.count),
        "draw": outline.of(plan.shape),
        "records": arrays.describe((plan.shape, info, logdensity)) if plan.store else None,
        "had_supports": not all(isinstance(support, Real) for support, _ in pairs),
    }


def of_progress(kernel: Kernel, state: RunState) -> Saved:
    """For a run that is under way."""
    blocks, states = _blocks(kernel.tuned(state.adapter)), state.states
    facts, shown = _of_positions(_decoded(kernel, states.position))
    facts |= {"blocks": blocks, "remarks": [], "verdict": None}
    shown["count"] = np.asarray(states.count)
    if state.engine is None:
        facts["engine"] = ["none", "no draws yet"]
        shown["acceptance"] = np.full((len(blocks), len(states.count)), np.nan, np.float32)
        return Saved(facts, jax.device_get(shown))
    facts["engine"] = dataclasses.astuple(state.engine)
    shown["acceptance"] = np.stack(state.sampler_statistics.acceptance)
    if state.running is not None:
        so_far = sums.resize(state.running, sum(state.running.counts.tolist()))
        shown |= _named(sums.statistics(so_far))
    return Saved(facts, jax.device_get(shown))


def of_result(result: Result) -> Saved:
    """What a run that has ended adds to that."""
    state = result.state
    facts, shown = _of_positions(state.position)
    facts |= {
        "blocks": _blocks(result.kernel),
        "remarks": result.sentences(FACT),
        "verdict": {
            severity: result.sentences(severity) for severity in SEVERITIES if severity != FACT
        },
    }
    if state.logdensity is not None:
        shown["logdensity"] = np.asarray(state.logdensity)
    return Saved(facts, jax.device_get(shown | _named(result.statistics)))


def _blocks(kernel: Kernel) -> list[tuple[str, str, list[str]]]:
    traits = {name: part.traits() for name, part in moves(kernel.sampler)}
    return [(name, own.label, sorted(own.statistics)) for name, own in traits.items()]


def _of_positions(positions: PyTree) -> Saved:
    leaves = {f"position/{n}": leaf for n, leaf in enumerate(jax.tree.leaves(positions))}
    return Saved({"position": outline.of(positions)}, leaves)


def _decoded(kernel: Kernel, positions: PyTree) -> PyTree:
    model = kernel.target.logdensity
    return decode_all(model, positions) if isinstance(model, Form) else positions


def _named(statistics: Statistics) -> dict[str, Any]:
    return {f"statistics/{name}": value for name, value in statistics._asdict().items()}
