"""Whether moves of pairs reach every state that the density's fixed sums allow.

Raising one entry by one rank changes the sums by some vector, its *step*. If the distinct steps are
linearly independent, fixing the sums only fixes how often each step is taken, and trading one
entry's step for another's reaches every such state. Unequal weights and both margins of a table
make them dependent. All the entries may then move, and yet keep to one part of the space.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.target import Target
from jmcmc.pytree import Array, PyTree, take
from jmcmc.run.checks.immobile import neighbours
from jmcmc.run.checks.immobile.neighbours import over_grid, score
from jmcmc.samplers.locality.sums import Sums

# With lower odds of changing in a sweep, a sum changes too seldom for R-hat and ESS to judge it.
_LOOSE_ODDS = 0.01
# The search for other totals makes so many random changes, by up to so many ranks in an entry.
_TRIALS, _FURTHEST = 2048, 64
_HYBRIDS = 16
_ROUNDING = 1e-5


class Held(NamedTuple):
    """Which `sums` the run kept fixed, and which entries are `tied` by those, or `doubtful`."""

    sums: Array
    tied: Array
    doubtful: Array


class Paired(NamedTuple):
    """For some entries, the likeliest change with a partner that keeps the fixed sums.

    Attributes:
        tied: which are in a fixed sum.
        shifts: that change, at each of a few states.
        odds: its log odds there.
        is_free: which are tied, and held back by nothing else.
    """

    tied: Array
    shifts: jax.Array
    odds: jax.Array
    is_free: Array


@jax.jit
def held(target: Target, states: PyTree) -> Held:
    """Find the sums that the run kept fixed, and judge whether pairs can cover what those allow."""
    example, size = take(states, 0), len(neighbours.entries(target, states))
    probed = take(states, slice(neighbours.STATES))
    ranks = jnp.asarray(np.sort(np.append(neighbours.shifts(target, example), np.int32(0))))
    entries, middle = jnp.arange(size), len(ranks) // 2

    def alone(entry: jax.Array) -> tuple[jax.Array, ...]:
        """An entry's steps at the first state, and at each, its odds of changing each sum."""

        def at(position: PyTree) -> tuple[jax.Array, jax.Array]:
            shifts = ranks[:, None] * (entries == entry)
            scores, changes, allowed = jax.vmap(_tried, (None, None, 0))(target, position, shifts)
            odds = jnp.exp(jnp.minimum(scores - scores[middle], 0))
            steps = jnp.where((allowed[1:] & allowed[:-1])[:, None], jnp.diff(changes, axis=0), 0)
            return steps, (odds[:, None] * (changes != 0)).sum(0)

        steps, odds = jax.vmap(at)(probed)
        return steps[0], odds

    steps, odds = jax.lax.map(alone, entries)
    visited = jax.vmap(_sums, (None, 0))(target, states)
    is_constant = (abs(visited - visited[0]) <= _ROUNDING * abs(steps).max((0, 1))).all(0)
    fixed = is_constant & (odds.sum(0).max(0) < _LOOSE_ODDS)
    # A sum of real numbers whose own entries stand still is a statistic of labels that are certain.
    binding = fixed & ((steps == jnp.round(steps)).all((0, 1)) | _is_traded(target, states))
    tied = (binding & (steps != 0)).any((1, 2))
    # A sum that may vary a little still binds its heavy entries, which move only with a partner.
    heavy = ~tied & _changed(target, probed) & (odds.max((1, 2)) < _LOOSE_ODDS)
    steps = jnp.where(binding | heavy[:, None, None], steps, 0)
    dependent = _dependent(steps.reshape(-1, len(fixed))).reshape(size, -1).any(1)
    return Held(
        binding, tied, dependent | (tied & _has_other_total(target, example, binding, size))
    )


@jax.jit
def paired(target: Target, states: PyTree, held: Held, chosen: jax.Array) -> Paired:
    """Try every partner for the `chosen` entries."""
    size, count = len(held.tied), min(len(jax.tree.leaves(states)[0]), neighbours.STATES)
    entries, ranks = jnp.arange(size), jnp.asarray(neighbours.shifts(target, take(states, 0)))

    def best(state: jax.Array, entry: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        position = take(states, state)

        def shift(partner: jax.Array, rank: jax.Array) -> jax.Array:
            return ranks[rank] * (entries == entry) - ranks[rank] * (entries == partner)

        def one(partner: jax.Array, rank: jax.Array) -> tuple[jax.Array, jax.Array]:
            height, changes, allowed = _tried(target, position, shift(partner, rank))
            keeps = allowed & (partner != entry) & ~(held.sums & (changes != 0)).any()
            return jnp.where(keeps, height, -np.inf), keeps

        heights, keeps = over_grid(one, (size, len(ranks)), target.cost + size)
        likeliest = shift(*jnp.unravel_index(heights.argmax(), heights.shape))
        return likeliest, (heights.max() - target(position)).astype(np.float32), keeps.any()

    grid = jnp.repeat(jnp.arange(count), len(chosen)), jnp.tile(chosen, count)
    shifts, odds, has_partner = (
        x.reshape(count, len(chosen), *x.shape[1:]) for x in jax.lax.map(lambda p: best(*p), grid)
    )
    any_moved = (_changed(target, states) & held.tied).any()
    # With no partner an entry is certain, as in a row whose sum is 0.
    is_free = any_moved & ((odds > -np.inf).any(0) | ~has_partner.any(0))
    return Paired(held.tied[chosen], shifts, odds, held.tied[chosen] & is_free)


def _changed(target: Target, states: PyTree) -> jax.Array:
    leaves = neighbours.countable(target, states)
    return jnp.concatenate([(x != x[0]).any(0).ravel() for _, x in leaves])


def _sums(target: Target, position: PyTree, less: PyTree = None) -> jax.Array:
    """All the sums, less those at another position. Integers are subtracted exactly."""
    sums = Sums.of(target, position)
    assert sums is not None
    values = sums.at(target, position)
    if less is not None:
        signed = [x.astype(jnp.promote_types(x.dtype, np.int32)) for x in values]
        values = [
            x - old.astype(x.dtype) for x, old in zip(signed, sums.at(target, less), strict=True)
        ]
    return jnp.concatenate([x.astype(jnp.result_type(float)) for x in values])


def _tried(target: Target, position: PyTree, shift: jax.Array) -> tuple[jax.Array, ...]:
    """After a shift: the log-density, the change in the sums, and whether it is on the support."""
    moved, allowed = neighbours.shifted(target, position, shift)
    return score(target, position, shift), _sums(target, moved, position), allowed.all()


def _dependent(steps: jax.Array) -> jax.Array:
    """Which steps are left once all are removed that are the only kind to change some sum."""
    weights = 1 + random.uniform(jax.random.key(0), steps.shape[1:], steps.dtype)
    kinds, changes = abs((steps * weights).sum(1))[:, None], steps != 0

    def remove(loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        among = changes & loop[0][:, None]
        least, most = jnp.where(among, kinds, np.inf).min(0), jnp.where(among, kinds, 0).max(0)
        removed = (among & (most <= least * (1 + _ROUNDING))).any(1)
        return loop[0] & ~removed, removed.any()

    return jax.lax.while_loop(lambda loop: loop[1], remove, (changes.any(1), jnp.ones((), bool)))[0]


def _is_traded(target: Target, states: PyTree) -> jax.Array:
    """Which sums change when entries are taken at random from two of the states."""
    first, count = take(states, 0), len(jax.tree.leaves(states)[0])

    def changed(number: jax.Array) -> jax.Array:
        def mixed(ours: jax.Array, theirs: jax.Array) -> jax.Array:
            coins = random.bits(jax.random.key(0), ours.shape, number) & 1
            return jnp.where(coins, ours, theirs)

        return _sums(target, jax.tree.map(mixed, first, take(states, number % count)), first) != 0

    return jax.lax.map(changed, jnp.arange(_HYBRIDS)).any(0)


def _has_other_total(target: Target, position: PyTree, fixed: jax.Array, size: int) -> jax.Array:
    """Whether some random change alters a fixed sum at good odds, as if it need only be even."""

    def odds(trial: jax.Array) -> jax.Array:
        key = random.fold(jax.random.key(0), trial)
        share, rising, reach = random.uniform(key, (3,))
        chosen, rises, length = random.uniform(key, (3, size), stream=1)
        lengths = jnp.ceil(length * _FURTHEST ** (2 * reach - 1)).astype(np.int32)
        shift = (chosen < size**-share) * jnp.where(rises < 2 * rising - 0.5, lengths, -lengths)
        shift *= neighbours.shifted(target, position, shift)[1]
        height, changes, _ = _tried(target, position, shift)
        return jnp.where((fixed & (changes != 0)).any(), height, -np.inf)

    best = over_grid(odds, (_TRIALS,), target.cost + size).max()
    return best - target(position) > np.log(_LOOSE_ODDS)
