"""Prove from a traced log-density that many entries of a leaf can be redrawn at once.

trace.py    the program, as a flat list of operations
terms.py    its result, as a sum of terms
reach.py    which entries each term depends on
sums.py     sums of entries that the terms are not linear in, which call for moves of pairs

Entries that share no term are independent given the rest. With all of them changed at once, one
evaluation of the terms gives each of them its own conditional log-density.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.colouring import colour
from jmcmc.pytree import Array, PyTree
from jmcmc.samplers.locality.reach import Dependencies, Entangled
from jmcmc.samplers.locality.terms import Sum
from jmcmc.samplers.locality.trace import Trace
from jmcmc.tracing.staging import Program, stage

# A round of many entries costs as much as several turns of one, so it must hold this many.
_FEWEST_A_ROUND = 4
Density = Callable[[jax.Array], jax.Array]
Shares = Callable[[jax.Array], jax.Array]
Update = Callable[[jax.Array, Shares, Any], Any]


class Factorisation(NamedTuple):
    """What the program alone shows.

    Attributes:
        rounds: about how many sets of independent entries it takes to cover the leaf.
        colours: each entry's round, or `None` if data decides which entries share a term.
    """

    total: Sum
    reach: Dependencies
    rounds: int
    colours: np.ndarray | None


class Locality(NamedTuple):
    """A log-density over one leaf, as terms that each read a few of its entries."""

    structure: Factorisation
    data: tuple[Any, ...]

    @classmethod
    def of(cls, logdensity: Density, leaf: Any) -> Self | None:
        """`None` unless taking entries together is both provably right and faster."""
        if leaf.size < 2 * _FEWEST_A_ROUND:
            return None
        staged = stage(logdensity, leaf)
        structure = _structure(staged.program)
        return structure and cls(structure, staged.data)

    def sweep(self, update: Update, carry: PyTree) -> Any:
        """Call `update(chosen, shares, carry)` with masks of independent entries, to cover all.

        `shares(leaf)` is, for each entry, the sum of the terms that read it. While only chosen
        entries change, that is each one's conditional log-density.
        """
        total, reach, count, colours = self.structure
        data, leaf = jax.lax.stop_gradient(self.data), total.trace.leaf.aval
        owners = reach.owners(data)

        def shares(x: jax.Array) -> jax.Array:
            own = jnp.zeros(leaf.size, total.trace.result.aval.dtype)
            for terms, rows in zip(total.weighted(data, x), owners, strict=True):
                own += sum(_by_owner(terms.ravel(), column, leaf.size) for column in rows.T)
            return own.reshape(leaf.shape)

        def take_turn(chosen: jax.Array, carry: PyTree) -> Any:
            return update(chosen.reshape(leaf.shape), shares, carry)

        if colours is None:
            return _by_priority(owners, leaf.size, take_turn, carry)
        if count == 1:
            return take_turn(jnp.ones(leaf.size, bool), carry)
        return jax.lax.fori_loop(0, count, lambda n, carry: take_turn(n == colours, carry), carry)


def sweep(logdensity: Density, leaf: jax.Array, update: Update, carry: PyTree) -> Any:
    """`Locality.sweep`, or where nothing can be proved, the same with one entry at a time."""
    if locality := Locality.of(logdensity, leaf):
        return locality.sweep(update, carry)
    entries = jnp.arange(leaf.size).reshape(leaf.shape)

    def shares(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(logdensity(x), leaf.shape)

    return jax.lax.fori_loop(0, leaf.size, lambda n, c: update(n == entries, shares, c), carry)


def rounds(logdensity: Density, leaf: Array) -> int:
    """About how many times `sweep` calls its `update`."""
    locality = Locality.of(logdensity, leaf)
    return locality.structure.rounds if locality else leaf.size


@functools.lru_cache(maxsize=16)
def _structure(program: Program) -> Factorisation | None:
    if program.closed.effects:
        return None
    total = Sum.of(Trace(program.closed))
    try:
        reach = Dependencies(total.trace, total.terms)
    except Entangled:
        return None
    size = total.trace.leaf.aval.size
    shared = [rows for rows in reach.sources if rows.shape[1] > 1]
    if shared and reach.lookups:
        # At most this many on average. Two lookups may well turn out to find the same entry.
        neighbours = sum(rows.size * (rows.shape[1] - 1) for rows in shared) // size
        return Factorisation(total, reach, neighbours + 1, None) if 2 * neighbours < size else None
    colours = _colours(shared, size) if shared else np.zeros(size, np.int32)
    count = int(colours.max()) + 1
    return Factorisation(total, reach, count, colours) if _FEWEST_A_ROUND * count <= size else None


def _colours(shared: list[np.ndarray], size: int) -> np.ndarray:
    """Colours for the entries, which differ wherever two are in one row of sources."""
    from scipy import sparse

    def incidence(rows: np.ndarray) -> Any:
        terms, slots = np.nonzero(rows)
        where = terms, rows[terms, slots] - 1
        return sparse.csr_array((np.ones(len(terms), bool), where), (len(rows), size))

    reads = sparse.vstack([incidence(rows) for rows in shared])
    return colour(size, np.column_stack(sparse.triu(reads.T @ reads, 1).nonzero()))


def _by_priority(owners: list[Any], size: int, take_turn: Callable[..., Any], carry: PyTree) -> Any:
    """An entry goes once no neighbour that ranks above it waits (Jones and Plassmann 1993)."""
    # Distinct priorities in no order, so that no long queue forms. Each step here is one to one.
    priorities = jnp.arange(size + 1, dtype=np.uint32)
    for _ in range(2):
        priorities *= np.uint32(0x9E3779B1)
        priorities ^= priorities >> 15

    def next_round(loop: tuple[jax.Array, Any]) -> tuple[jax.Array, Any]:
        waiting, carry = loop
        highest = waiting
        for rows in owners:
            if rows.shape[1] > 1:
                highest = highest.at[rows].max(waiting[rows].max(1, keepdims=True))
        chosen = (waiting == highest) & (waiting > 0)
        return jnp.where(chosen, 0, waiting), take_turn(chosen[1:], carry)

    return jax.lax.while_loop(lambda loop: loop[0].any(), next_round, (priorities, carry))[1]


def _by_owner(terms: jax.Array, owners: Any, size: int) -> jax.Array:
    """For each entry, the sum of the terms that have it as their owner."""
    if isinstance(owners, np.ndarray) and np.array_equal(owners, np.arange(1, size + 1)):
        return terms
    return jnp.zeros(size + 1, terms.dtype).at[owners].add(terms)[1:]
