"""The odds of an entry's other value once the rest of the position has followed it.

Changed alone, an inclusion indicator with a narrow spike has odds of 1e-4 or less, though it may be
as likely as not. Here a second discrete entry may change with it, or the continuous ones that
depend on it are integrated out by Laplace's approximation with a diagonal Hessian.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.target import Block, Target
from jmcmc.pytree import PyTree, select, take
from jmcmc.run.checks.immobile import neighbours
from jmcmc.run.checks.immobile.neighbours import Survey, evenly, over_grid, score
from jmcmc.run.checks.immobile.totals import Paired
from jmcmc.run.default import differentiable_leaves
from jmcmc.samplers.leaves import block_of

# How many entries of each leaf are tried, and how many if the density is costly.
_TRIED, _FEWER_TRIED = 8, 2
# Partners are so many entries to each side, and so many more from all over.
_NEAR, _ELSEWHERE = 4, 16
_NEWTON_STEPS = 8
# A coordinate depends on an entry if the change shifts its gradient by this many reciprocal sds,
# at either of two points three sds out.
_DEPENDENT = 0.5
# Laplace's approximation is believed only where it adds more than this to the plain log odds.
_LAPLACE_ERROR = 3.0


def continuous(target: Target, position: PyTree) -> Block | None:
    """The block of all continuous leaves, if they have any coordinates."""
    pairs = enumerate(target.leaves(position))
    block = block_of(target, position, [n for n, (support, _) in pairs if not support.is_discrete])
    return block if block.target.dimension(block.value) else None


@functools.partial(jax.jit, static_argnames="mirror")
def odds(
    target: Target,
    states: PyTree,
    rare: jax.Array,
    survey: Survey,
    among: jax.Array,
    paired: Paired | None,
    mirror: bool,
) -> jax.Array:
    """Log odds shaped like the survey's: minus infinity in the rows that are not tried.

    With `mirror`, one candidate is that all the `rare` entries change at once. `paired` has
    the changes that a sampler of pairs makes by itself, which only continuous entries can follow.
    """
    example, parts, first = take(states, 0), [], 0
    for _, leaf in neighbours.countable(target, example):
        count = neighbours.tried(target, leaf.size)
        most = _TRIED if target.cost < neighbours.COSTLY else _FEWER_TRIED
        own = slice(first, first + count)
        parts.append(first + evenly(survey.odds[0, own], among[own], min(count, most))[0])
        first += count
    rows = jnp.concatenate(parts)
    entries, changes, plain = survey.entries[rows], survey.shift[rows], survey.odds[:, rows]

    found = _with_partner(target, states, len(plain), entries, changes, survey.entries, len(rare))
    shifts = (jnp.arange(len(rare)) == entries[:, None]) * changes[:, None]
    shifts = jnp.broadcast_to(shifts, (len(plain), *shifts.shape))
    if paired is not None:
        tied = paired.tied[rows]
        found, plain = jnp.where(tied, -np.inf, found), jnp.where(tied, paired.odds[:, rows], plain)
        shifts = jnp.where(tied[:, None], paired.shifts[:, rows], shifts)
    if mirror:
        found = jnp.maximum(
            found, _all_at_once(target, take(states, slice(len(plain))), rare)[:, None]
        )
    if continuous(target, example) and differentiable_leaves(target.logdensity.program):
        relaxed = _with_continuous(target, states, shifts)
        found = jnp.where(relaxed > plain + _LAPLACE_ERROR, jnp.maximum(found, relaxed), found)
    return jnp.full_like(survey.odds, -np.inf).at[:, rows].set(found.astype(np.float32))


def _with_partner(
    target: Target,
    states: PyTree,
    count: int,
    entries: jax.Array,
    changes: jax.Array,
    surveyed: jax.Array,
    size: int,
) -> jax.Array:
    """The best odds with one more entry changed, by as much in either direction."""
    if size <= 2 * _NEAR + _ELSEWHERE:
        partners = jnp.broadcast_to(jnp.arange(size), (len(entries), size))
    else:
        near = (entries[:, None] + np.arange(-_NEAR, _NEAR + 1)) % size
        elsewhere = surveyed[np.linspace(0, len(surveyed) - 1, _ELSEWHERE).astype(int)]
        partners = jnp.hstack([near, jnp.broadcast_to(elsewhere, (len(entries), _ELSEWHERE))])

    def one(state: jax.Array, row: jax.Array, column: jax.Array, case: jax.Array) -> jax.Array:
        """The partner goes the same way, the other way or nowhere; without the entry, then with."""
        index, partner = jnp.arange(size), partners[row, column]
        theirs = (index == partner) * (partner != entries[row]) * jnp.array([1, -1, 0])[case % 3]
        shift = changes[row] * (theirs + (index == entries[row]) * (case // 3))
        return score(target, take(states, state), shift.astype(np.int32))

    scores = over_grid(one, (count, *partners.shape, 6), target.cost + size)
    # What the partner would gain by itself says nothing about this entry.
    return (scores[..., 3:5] - jnp.maximum(scores[..., :2], scores[..., 2:3])).max((2, 3))


def _all_at_once(target: Target, states: PyTree, rare: jax.Array) -> jax.Array:
    def one(position: PyTree) -> jax.Array:
        _, can_rise = neighbours.shifted(target, position, jnp.ones(len(rare), np.int32))
        shift = jnp.where(can_rise, 1, -1).astype(np.int32) * rare
        before, after = jax.vmap(functools.partial(score, target, position))(
            jnp.stack([0 * shift, shift])
        )
        return after - before

    return jax.lax.map(one, states)


def _with_continuous(target: Target, states: PyTree, shifts: jax.Array) -> jax.Array:
    def locate(position: PyTree) -> jax.Array:
        block = continuous(target, position)
        assert block is not None
        return block.target.unconstrain(block.value)

    points = jax.vmap(locate)(states)
    sds = points.std(0)
    sds = jnp.where(sds > 0, sds, 1e-3 * (1 + abs(points[0])))

    def one(state: jax.Array, row: jax.Array) -> jax.Array:
        shift = shifts[state, row]

        @jax.value_and_grad
        def logdensity(coordinates: jax.Array, changed: jax.Array) -> jax.Array:
            block = continuous(
                target, neighbours.shifted(target, take(states, state), changed * shift)[0]
            )
            assert block is not None
            point = block.target.point(coordinates, block.value)
            return point.logdensity + point.log_jacobian

        # Axes are whether the entry is changed, and then two points.
        evaluate = jax.vmap(jax.vmap(logdensity, (0, None)))
        before, after = _log_masses(
            lambda x: evaluate(x, jnp.arange(2, dtype=np.int32)), points[state], sds
        )
        return after - before

    return over_grid(one, shifts.shape[:2], 12 * target.cost + shifts.shape[2])


def _log_masses(
    evaluate: Callable[[jax.Array], tuple[jax.Array, jax.Array]], start: jax.Array, sds: jax.Array
) -> jax.Array:
    """By Newton's method, over the coordinates in which two log-densities' gradients differ."""
    # Alternate signs keep the cross terms of correlated coordinates from all adding up.
    signs = np.resize(np.array([1, -1], start.dtype), len(start))

    def improve(step: jax.Array, loop: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        best, height, gradient, scale, rate, free = loop
        trial = jnp.where(
            step > 0, best + free * rate[:, None] * gradient * scale**2, start - 3 * signs * sds
        )
        probe = signs * jnp.where(step > 0, free * scale, 6 * sds)
        values, gradients = evaluate(jnp.stack([trial, trial + probe], 1))
        differs = (abs(gradients[1] - gradients[0]) * sds > _DEPENDENT).any(0)
        curvature = abs((gradients[:, 1] - gradients[:, 0]) / probe)
        # A change in the gradient that is lost in rounding means only that the scale is wider.
        measured = jnp.minimum(jax.lax.rsqrt(curvature), 1e3 * scale)
        measured = jnp.where(free & (measured > 0), measured, scale)
        better = values[:, 0] >= height - 0.01  # At the peak, rounding decides.
        kept = jax.vmap(select)(
            better,
            (trial, values[:, 0], gradients[:, 0], measured),
            (best, height, gradient, scale),
        )
        following = (*kept, jnp.where(better, 1, rate / 4).astype(rate.dtype), free)
        return select(step > 0, following, (*loop[:-1], differs))

    both = functools.partial(jnp.broadcast_to, shape=(2, len(start)))
    height = jnp.full(
        2, -np.inf, jax.eval_shape(evaluate, jnp.zeros((2, 2, len(start)), start.dtype))[0].dtype
    )
    first = both(start), height, both(0 * start), both(sds), jnp.ones(2, start.dtype), sds < 0
    _, height, _, scale, _, _ = jax.lax.fori_loop(0, _NEWTON_STEPS + 1, improve, first)
    return height + jnp.log(scale / sds).sum(1)
