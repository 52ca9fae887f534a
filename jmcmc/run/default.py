"""Choose a sampler from the supports and the traced log-density. Data has no say."""

import functools
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jmcmc.core.blackbox import boxes_in
from jmcmc.core.model import Model
from jmcmc.core.pytree import PyTree, is_float, leaf_names
from jmcmc.core.sampler import Sampler
from jmcmc.core.staging import Program
from jmcmc.core.support import Permutation, Real
from jmcmc.core.target import Target, Undeclared
from jmcmc.samplers.cycle import Cycle
from jmcmc.samplers.enumerate import Enumerate
from jmcmc.samplers.fitted import FittedMetropolis
from jmcmc.samplers.gibbs import Gibbs
from jmcmc.samplers.hmc import HMC
from jmcmc.samplers.metropolis import Metropolis
from jmcmc.samplers.permute import Permute

_MOST_ENUMERATED = 4096
_MOST_ENUMERATED_BY_CALLS = 8
_MOST_REPEATS = 64
# A draw may repeat a random-walk step until it has cost about this many scalar operations.
_DRAW_BUDGET = 10**6


def refuse_undeclared(support: PyTree, position: PyTree) -> None:
    for name, (kind, leaf) in zip(
        leaf_names(position), Target(None, support).leaves(position), strict=True
    ):
        if isinstance(kind, Undeclared):
            raise ValueError(
                f"{name} starts as {leaf.dtype}, which can be read two ways. If it is continuous, "
                "start it at a float, such as 0.0. If it is discrete, give it a support: "
                "jm.integer(low, high), jm.discrete(values) or jm.permutation."
            )


def default_sampler(target: Target, position: PyTree) -> Sampler:
    """HMC where there is a gradient, exact draws on finite leaves, and Metropolis for the rest."""
    if target.logdensity is None:
        raise ValueError("With no logdensity, give a sampler that needs none: jm.Conditional, say.")
    if isinstance(target.logdensity, Model):
        return target.logdensity.sampler()
    slopes = _slopes(target.logdensity.program)
    kinds: dict[str, list[str]] = {}
    empty: list[str] = []
    rough_dimension = 0
    most = _MOST_ENUMERATED_BY_CALLS if boxes_in(target) else _MOST_ENUMERATED
    pairs: list[Any] = target.leaves(position)
    for number, (name, (support, leaf)) in enumerate(zip(leaf_names(position), pairs, strict=True)):
        if isinstance(support, Permutation):
            kind = "permutation"
        elif support.is_discrete:
            kind = "finite" if (support.count or np.inf) <= most else "countable"
        # A flat density on a constrained leaf still has the Jacobian's gradient.
        elif slopes is not None and (slopes[number] or not isinstance(support, Real)):
            kind = "smooth"
        else:
            kind, rough_dimension = "rough", rough_dimension + leaf.size
        (kinds.setdefault(kind, []) if leaf.size else empty).append(name)
    next(iter(kinds.values())).extend(empty)

    def sampler_for(kind: str) -> Sampler:
        if kind == "rough":
            # A random walk takes a few steps for each dimension to forget where it was.
            times = min(4 * rough_dimension, _MOST_REPEATS, _DRAW_BUDGET // max(target.cost, 1))
            return Cycle(Metropolis(), times=times) if times > 1 else FittedMetropolis()
        if kind == "countable":
            return Gibbs(Cycle(Metropolis(), times=4))
        return {"smooth": HMC, "finite": Enumerate, "permutation": Permute}[kind]()

    if len(kinds) == 1:
        return sampler_for(*kinds)
    return Gibbs({tuple(names): sampler_for(kind) for kind, names in kinds.items()})


@functools.lru_cache(maxsize=256)
def _slopes(program: Program) -> tuple[bool, ...] | None:
    """For each leaf, whether the gradient can be other than zero. `None` if there is none."""
    inputs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in program.closed.in_avals]
    data, leaves = inputs[: -program.inputs.num_leaves], inputs[-program.inputs.num_leaves :]
    if not any(map(is_float, leaves)):
        return None

    def pull_back(weight: Any, data: Any, leaves: Any) -> Any:
        evaluate = functools.partial(core.jaxpr_as_fun(program.closed), *data)
        return jax.vjp(evaluate, *leaves)[1]([weight])

    weight = jax.ShapeDtypeStruct((), program.closed.out_avals[0].dtype)
    try:
        jaxpr = jax.make_jaxpr(pull_back)(weight, data, leaves).jaxpr
    except (TypeError, ValueError, NotImplementedError):
        return None  # How JAX refuses: a callback, a while loop, a primitive with no rule.
    reached = {id(jaxpr.invars[0])}
    for equation in jaxpr.eqns:
        if any(id(var) in reached for var in equation.invars):
            reached.update(map(id, equation.outvars))
    return tuple(id(var) in reached for var in jaxpr.outvars)
