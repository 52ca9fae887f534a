"""Sums of discrete entries that the log-density is not linear in, as in `z.sum() == 2`.

Such a sum may be held fixed, so that no entry can change alone. Only shapes are read, and a wrong
answer costs time or a run that is not `ok`, never a wrong draw.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jmcmc.core.support import Countable
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree
from jmcmc.samplers.locality.terms import LINEAR, PRODUCTS, are_numbers
from jmcmc.samplers.locality.trace import Operation, Trace, Value
from jmcmc.tracing.staging import Program, Staged

_TOTALS = {"reduce_sum", "dot_general", "scatter-add"}
# These are too smooth to hold a sum fixed, and are all that a collapsed Dirichlet prior needs.
_GENTLE = {"lgamma", "log", "log1p"}


class Sums(NamedTuple):
    """The arrays of sums in a program, and the numbers of the leaves that they read."""

    trace: Trace
    values: tuple[Value, ...]
    leaves: tuple[int, ...]

    @classmethod
    def of(cls, target: Target, position: PyTree) -> Self | None:
        """`None` if the whole position's log-density has none."""
        countable = tuple(
            isinstance(s, Countable) and x.size > 0 for s, x in target.leaves(position)
        )
        if not any(countable) or not isinstance(target.logdensity, Staged):
            return None
        found = _find(target.logdensity.program, countable)
        return found and cls(*found)

    def at(self, target: Target, position: PyTree) -> list[jax.Array]:
        """Each array of sums, flattened."""
        data = jax.lax.stop_gradient(target.logdensity.data)
        arrays = self.trace.evaluate(self.values, *data, *jax.tree.leaves(position))
        return [jnp.ravel(arrays[value]) for value in self.values]


class _Reads(NamedTuple):
    """What an array is made of.

    Attributes:
        leaves: the countable leaves that it depends on.
        entries: about how many of their entries it keeps apart or adds up.
        sums: those that it is linear in.
        is_plain: whether it depends on no other leaf, and on no sum except linearly.
    """

    leaves: frozenset[int] = frozenset()
    entries: int = 0
    sums: frozenset[Value] = frozenset()
    is_plain: bool = True


@functools.lru_cache(maxsize=16)
def _find(program: Program, countable: tuple[bool, ...]) -> Sums | None:
    trace = Trace(program.closed)
    leaves = [*trace.data, trace.leaf][-len(countable) :]
    reads = {
        leaf: _Reads(frozenset([n]), leaf.aval.size) if countable[n] else _Reads(is_plain=False)
        for n, leaf in enumerate(leaves)
    }
    found: set[Value] = set()
    for operation in trace.leading_to([trace.result]):
        given = [reads.get(value, _Reads()) for value in operation.inputs]
        kept: set[Value] = set()
        lost: set[Value] = set()
        for each, is_linear in zip(given, _linear_in(operation, given), strict=True):
            (kept if is_linear else lost).update(each.sums)
        found |= lost
        own = frozenset[int]().union(*(each.leaves for each in given))
        entries = min(sum(each.entries for each in given), sum(leaves[n].aval.size for n in own))
        is_plain = not lost and all(each.is_plain for each in given)
        for value in operation.outputs:
            if is_plain and _adds_up(operation, given, entries):
                reads[value] = _Reads(own, entries, frozenset([value]))
            else:
                size = getattr(value.aval, "size", 0)
                reads[value] = _Reads(own, min(entries, size), frozenset(kept), is_plain)
    values = tuple(value for value in reads if value in found)
    tied = sorted({number for value in values for number in reads[value].leaves})
    return Sums(trace, values, tuple(tied)) if values else None


def _linear_in(operation: Operation, given: list[_Reads]) -> list[bool]:
    if operation.name in _GENTLE:
        return [True]
    if operation.name == "div":
        return [not given[1].leaves, False]
    if operation.name in PRODUCTS:
        return [not each.leaves for each in reversed(given)]
    return are_numbers(operation) if operation.name in LINEAR else [False] * len(given)


def _adds_up(operation: Operation, given: list[_Reads], entries: int) -> bool:
    """Whether it makes fewer sums than it reads entries, unlike a lattice's sums of neighbours."""
    name, size = operation.name, getattr(operation.outputs[0].aval, "size", 0)
    if name == "add" or (name == "sub" and size == 1):
        return all(each.leaves for each in given) and 0 < 2 * size <= entries
    return name in _TOTALS and 0 < size < entries
