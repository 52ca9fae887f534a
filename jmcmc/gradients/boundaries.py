"""Find places where the density is zero, and where the parameters would make it positive."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.support.countable import Countable
from jmcmc.gradients.batches import map_in_batches
from jmcmc.gradients.branches import Source, mark
from jmcmc.gradients.lines import NUDGE, Integrand, Lines, under_nudges
from jmcmc.pytree import PyTree, select, take

_LINES = 64
_HALVINGS = 16
_FEWEST_NEIGHBOURS, _MOST_NEIGHBOURS = 256, 4096


def moving_bounds(
    model: Integrand, lines: Lines, varied: Sequence[int], transport: bool
) -> jax.Array:
    """For each of the `varied` leaves, whether it moves a place where the density vanishes."""
    lines = lines.spaced(_LINES)
    ends = jnp.arange(2, dtype=lines.starts.dtype)[:, None] * jnp.ones(_LINES, lines.starts.dtype)
    at_start, at_end = jax.lax.map(lambda end: lines.heights(model.target, end), ends)
    negligible, vanished = lines.levels(at_start)
    fallen = ~(at_end > vanished)

    def halve(_: object, bracket: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        inner, outer, inside = bracket
        half = (inner + outer) / 2
        middle = lines.heights(model.target, half)
        return jax.vmap(select)(middle > vanished, (half, outer, middle), (inner, half, inside))

    _, outer, inside = jax.lax.fori_loop(0, fallen.any() * _HALVINGS, halve, (*ends, at_start))
    bounds = fallen & (inside > negligible) & (inside < np.inf)

    def revives(nudged: Integrand) -> jax.Array:
        outside = lines.heights(nudged.target, outer)
        return (bounds & (outside > vanished) & (outside < np.inf)).any()

    if transport:
        return jnp.full(len(varied), bounds.any())
    sizes = NUDGE, -NUDGE
    return under_nudges(revives, model, varied, sizes, bounds.any(), jnp.bool_(False)).any(1)


def new_outcomes(model: Integrand, draws: PyTree, varied: Sequence[int]) -> jax.Array:
    """For each of the `varied` leaves, whether it would give an impossible discrete value mass."""
    target, position = model.target, take(draws, 0)
    pairs = enumerate(target.leaves(position))
    discrete = [n for n, (support, x) in pairs if isinstance(support, Countable) and x.size]
    if not discrete:
        return jnp.zeros(len(varied), bool)
    program = jax.make_jaxpr(lambda model, x: model.target(x))(model, position)
    if Source.LOG not in mark(program, model.sources(position, varied, False)).sources:
        return jnp.zeros(len(varied), bool)
    parts = [_neighbours(model, draws, number) for number in discrete]
    neighbours, allowed = jax.tree.map(lambda *rows: jnp.concatenate(rows), *parts)

    def possible(model: Integrand) -> jax.Array:
        return map_in_batches(model.target, target.cost, neighbours) > -np.inf

    impossible = allowed & ~possible(model)
    sizes = NUDGE**2, -(NUDGE**2)
    return under_nudges(
        lambda nudged: (impossible & possible(nudged)).any(),
        *(model, varied, sizes, impossible.any(), jnp.bool_(False)),
    ).any(1)


def _neighbours(model: Integrand, draws: PyTree, number: int) -> tuple[PyTree, jax.Array]:
    """Draws with one entry of a discrete leaf changed, and which of those are on the support."""
    leaves = jax.tree.leaves(draws)
    support: Any = model.target.leaves(take(draws, 0))[number][0]
    size, others = leaves[number][0].size, max((support.count or 5) - 1, 1)
    count = min(max(size * others, _FEWEST_NEIGHBOURS), _MOST_NEIGHBOURS)
    turns = np.random.default_rng(0).choice(max(size * others, count), count, replace=False)
    offsets, entries = np.divmod(turns % (size * others), size)

    def change(position: PyTree, entry: jax.Array, offset: jax.Array) -> tuple[PyTree, jax.Array]:
        block = model.target.entry(position, number, entry)
        own: Any = block.target.support
        if support.count is None:
            value = block.value + jnp.array([-2, -1, 1, 2])[offset]
        else:
            value = own.value((own.rank(block.value) + 1 + offset) % support.count)
        neighbour = block.put(value.astype(block.value.dtype))
        inside = model.target.contains(neighbour)
        return select(inside, neighbour, position), inside

    spaced = take(draws, np.arange(count) * len(leaves[0]) // count)
    return jax.vmap(change)(spaced, entries, offsets)
