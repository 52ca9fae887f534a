"""Choose a sampler from the supports and the traced log-density. Data has no say."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jmcmc.bridges import paths
from jmcmc.core.blackbox import boxes_in
from jmcmc.core.model import Model
from jmcmc.core.sampler import Sampler
from jmcmc.core.support import Integer, Permutation, Real
from jmcmc.core.target import Target, Undeclared
from jmcmc.pytree import PyTree, is_float, leaf_names
from jmcmc.samplers.cycle import Cycle
from jmcmc.samplers.enumerate import Enumerate
from jmcmc.samplers.fitted import FittedMetropolis
from jmcmc.samplers.gibbs import Gibbs
from jmcmc.samplers.hmc import HMC
from jmcmc.samplers.integer_walk import IntegerWalk
from jmcmc.samplers.leaves import block_of
from jmcmc.samplers.locality import Locality
from jmcmc.samplers.locality.sums import Sums
from jmcmc.samplers.metropolis import Metropolis
from jmcmc.samplers.pairs import Pairs
from jmcmc.samplers.permute import Permute
from jmcmc.tracing import jaxprs
from jmcmc.tracing.staging import Program

# Enumeration is exact, and takes an evaluation for each value. These bound a step's time, and are
# not tuned. Each evaluation of a black box is a call to Python.
_MOST_ENUMERATED, _MOST_ENUMERATED_BY_CALLS = 4096, 8
# A walk in d dimensions takes about 3.3 d steps for an independent draw. This serves up to 16.
_MOST_REPEATS = 64
# A draw may repeat a random-walk step until it has cost about this many scalar operations.
_DRAW_BUDGET = 10**6
# Pairs take turns. Past this many operations a sweep, entries that can move in rounds keep to that.
_MOST_FOR_PAIRS = 3 * 10**7
# With up to this many values, an entry's pair moves need no scale.
_MOST_UNTUNED = 8
Maker = Callable[[], Sampler]


def refuse_undeclared(support: PyTree, position: PyTree) -> None:
    """Raise if a leaf's dtype is all that says whether it is discrete."""
    pairs = Target(None, support).leaves(position)
    for name, (kind, leaf) in zip(leaf_names(position), pairs, strict=True):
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
    supports, leaves = zip(*target.leaves(position), strict=True)
    blocks: dict[Maker, dict[str, int]] = {}
    empty: dict[str, int] = {}
    makers = [_maker(target, position, *pair) for pair in enumerate(supports)]
    makers = _with_pairs(target, position, makers)
    for name, leaf, make in zip(leaf_names(position), leaves, makers, strict=True):
        (blocks.setdefault(make, {}) if leaf.size else empty)[name] = leaf.size
    next(iter(blocks.values())).update(empty)
    samplers = {
        tuple(sizes): _random_walk(target, sum(sizes.values())) if make is Metropolis else make()
        for make, sizes in blocks.items()
    }
    return Gibbs(samplers) if len(samplers) > 1 else samplers.popitem()[1]


def _maker(target: Target, position: PyTree, number: int, support: Any) -> Maker:
    """What makes the sampler for a leaf. Leaves with the same one form a block."""
    if isinstance(support, paths.Path) and support.reads(position):
        return paths.sampler
    if isinstance(support, Permutation):
        return Permute
    if not support.is_discrete:
        has_gradient = differentiable_leaves(target.logdensity.program)
        # A flat density on a constrained leaf still has the Jacobian's gradient.
        is_smooth = has_gradient is not None and (
            has_gradient[number] or not isinstance(support, Real)
        )
        return HMC if is_smooth else Metropolis
    most = _MOST_ENUMERATED_BY_CALLS if boxes_in(target) else _MOST_ENUMERATED
    if (support.count or np.inf) <= most:
        return Enumerate
    own, leaf, _ = block_of(target, position, number)
    is_whole = isinstance(support, Integer) and not is_float(leaf)
    return IntegerWalk if is_whole and Locality.of(own, leaf) else _entry_by_entry


def _with_pairs(target: Target, position: PyTree, makers: list[Maker]) -> list[Maker]:
    """`makers`, with one block for the leaves whose entries are tied by a sum."""
    sums = None if boxes_in(target) else Sums.of(target, position)
    if sums is None or any(makers[number] is paths.sampler for number in sums.leaves):
        return makers
    blocks = [block_of(target, position, number) for number in sums.leaves]
    is_costly = sum(leaf.size for _, leaf, _ in blocks) * target.cost > _MOST_FOR_PAIRS
    if is_costly and all(Locality.of(own, leaf) for own, leaf, _ in blocks):
        return makers

    def make() -> Sampler:
        # A Gibbs block of several leaves is a dict, which JAX orders by name.
        names = leaf_names(position)
        numbers = sorted(sums.leaves, key=names.__getitem__) if has_blocks else sums.leaves
        pairs = Pairs.within(sums, target, position, tuple(numbers))
        if any(makers[number] is not Enumerate for number in numbers):
            return pairs
        has_few = all(own.support.count <= _MOST_UNTUNED for own, _, _ in blocks)
        return Cycle(Enumerate(), pairs.untuned() if has_few else pairs)

    sizes = [leaf.size for leaf in jax.tree.leaves(position)]
    has_blocks = np.count_nonzero(sizes) > len(sums.leaves)
    return [make if number in sums.leaves else maker for number, maker in enumerate(makers)]


def _random_walk(target: Target, dimension: int) -> Sampler:
    # It takes a few steps for each dimension to forget where it was.
    times = min(4 * dimension, _MOST_REPEATS, _DRAW_BUDGET // max(target.cost, 1))
    return Cycle(Metropolis(), times=times) if times > 1 else FittedMetropolis()


def _entry_by_entry() -> Sampler:
    return Gibbs(Cycle(Metropolis(), times=4))


@functools.lru_cache(maxsize=256)
def differentiable_leaves(program: Program) -> tuple[bool, ...] | None:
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
    return tuple(0 in inputs for inputs in jaxprs.dependencies(jaxpr))
