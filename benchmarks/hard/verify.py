"""Check that the JAX models, their PyMC ports and the references' forms are the same posteriors."""

import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jmcmc as jm
from benchmarks.hard import models
from benchmarks.hard.catalogue import POSTERIORS
from benchmarks.models import Model, Position
from benchmarks.plan import Plan
from benchmarks.runner import ROOT
from benchmarks.tables import table

SPREADS = (0.1, 0.3, 1.0, 1.0, 2.0, 2.0)  # of each point about the start, when unconstrained
TOLERANCE = 1e-12  # as a share of the log-density


def ports(plan: Plan) -> None:
    """Untimed: the models of hard_posteriors against their PyMC ports, in float64."""
    with jax.enable_x64(True):
        targets = {name: models.posterior(name) for name in plan.among(POSTERIORS)}
        points = {name: _points(target) for name, target in targets.items()}
        ours = {name: [float(targets[name].logdensity(p)) for p in points[name]] for name in points}
    command = [plan.nutpie_python, "-m", "benchmarks.hard.port_logdensity"]
    question = json.dumps(jax.tree.map(lambda x: x.tolist(), points))
    theirs = json.loads(subprocess.check_output(command, input=question, text=True, cwd=ROOT))
    errors = {name: [mismatch(ours[name], form) for form in theirs[name]] for name in ours}
    lines = [
        {"Posterior": name, "Port": f"{port:.0e}", "Reference's form": f"{reference:.0e}"}
        for name, (port, reference) in errors.items()
    ]
    table("Largest relative error in a difference of log-densities", lines)
    if differing := [name for name, each in errors.items() if not np.max(each) < TOLERANCE]:
        sys.exit(f"These models differ from their ports: {', '.join(differing)}.")


def mismatch(ours: list[float], theirs: list[float]) -> float:
    """How far two log-densities, at the same points, are from differing by a constant."""
    gaps, sizes = np.subtract(ours, theirs), np.abs(theirs) + 1
    return float(np.max(np.abs(gaps[1:] - gaps[0]) / (sizes[1:] + sizes[0])))


def _points(model: Model) -> list[Position]:
    rng = np.random.default_rng(0)

    def moved(name: str, spread: float) -> jax.Array:
        support = model.support.get(name, jm.real)
        start = support.unconstrain(jnp.asarray(model.init[name], float))
        return support.constrain(start + spread * rng.standard_normal(start.shape))[0]

    return [{name: moved(name, spread) for name in model.init} for spread in SPREADS]
