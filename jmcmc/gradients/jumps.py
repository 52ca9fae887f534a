"""Find jumps that move with the parameters: walls in the density, and steps in f.

Mass crosses such a jump, and no frozen draw can tell. To find one, aim lines a little past the
draws and bisect them. Then nudge each array of parameters, and see whether the jump is still there.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.flatten_util import ravel_pytree

from jmcmc.core.pytree import PyTree, select, take
from jmcmc.core.staging import Staged
from jmcmc.core.target import Target
from jmcmc.gradients.batches import batch_size
from jmcmc.gradients.coordinates import continuous_coordinates, displace

_LINES = 64
_HALVINGS = 16
_NUDGE = 0.01
# A wall matters if the log-density just inside is within this of the lowest among some draws.
_NEGLIGIBLE = 8
# As a share of the change in f along the line, and among the draws.
_LEAST_STEP = 0.02
_STEPPING = frozenset(
    ["lt", "le", "gt", "ge", "sign", "floor", "ceil", "round", "rem", "argmax", "argmin", "sort"]
)


class Model(NamedTuple):
    """All that the parameters reach."""

    target: Target
    f: Staged | None


class Lines(NamedTuple):
    """Segments in unconstrained coordinates, each from a draw to a point about as far out."""

    positions: PyTree
    starts: jax.Array
    ends: jax.Array

    @classmethod
    def among(cls, target: Target, draws: PyTree) -> "Lines":
        count = len(jax.tree.leaves(draws)[0])
        lines = min(_LINES, count)
        positions = take(draws, np.arange(lines) * count // lines)
        starts = jax.vmap(lambda x: continuous_coordinates(target, x))(positions)
        # Differences of draws spread past a wall as a Gaussian would, yet stay fairly typical.
        reach = (1 + 2 / max(starts.shape[1], 1) ** 0.5) / 2**0.5
        spread = jnp.roll(starts, lines // 3, 0) - jnp.roll(starts, -1, 0)
        return cls(positions, starts, starts.mean(0) + reach * spread)

    def tips(self) -> jax.Array:
        """The fractions of the way along at the starts and at the ends."""
        return jnp.ones(len(self.starts), self.starts.dtype) * jnp.arange(2)[:, None]

    def read(self, gauge: Callable[..., Any], model: Model, cost: int, fractions: Any) -> Any:
        """`gauge(model, position, log Jacobian)` at these fractions of the way along."""
        points = self.starts + fractions[:, None] * (self.ends - self.starts)
        batch = min(len(points), 1 << batch_size(cost).bit_length() - 1)
        return jax.lax.map(
            lambda line: gauge(model, *displace(model.target, *line)),
            (self.positions, points),
            batch_size=batch,
        )


def moving_walls(model: Model, lines: Lines, varied: Sequence[int], transport: bool) -> jax.Array:
    """For each of the `varied` leaves, whether it moves a place where the density vanishes."""

    def height(model: Model, position: PyTree, log_jacobian: jax.Array) -> jax.Array:
        # What rounding does at a declared bound is no wall. An infinite height marks it.
        edge = jnp.stack([s.at_edge(leaf) for s, leaf in model.target.leaves(position)]).any()
        return jnp.where(edge, np.inf, model.target(position) + log_jacobian)

    def heights(fractions: jax.Array, model: Model = model) -> jax.Array:
        return lines.read(height, model, model.target.cost, fractions)

    at_start, at_end = jax.lax.map(heights, lines.tips())
    floor = at_start.min() - _NEGLIGIBLE
    abyss = floor - 100 - 10 * lines.starts.shape[1]
    fallen = ~(at_end > abyss)
    (_, outer), (inside, _) = _bisect(
        heights,
        lines.tips(),
        (at_start, at_end),
        lambda _, middle, __: middle > abyss,
        fallen.any(),
    )
    walls = fallen & (inside > floor) & (inside < np.inf)

    def revives(nudged: Model) -> jax.Array:
        outside = heights(outer, nudged)
        return walls & (outside > abyss) & (outside < np.inf)

    if transport:
        return jnp.full(len(varied), walls.any())
    return _under_nudges(revives, model, varied, walls).any((1, 2))


def moving_steps(model: Model, lines: Lines, varied: Sequence[int], transport: bool) -> jax.Array:
    """For each of the `varied` leaves, whether it moves a place where f jumps."""
    if model.f is None or not _can_step(model.f.program.closed.jaxpr):
        return jnp.zeros(len(varied), bool)
    cost = model.f.program.cost

    def values(fractions: jax.Array, model: Model = model) -> jax.Array:
        return lines.read(lambda m, x, _: ravel_pytree(m.f(x))[0], model, cost, fractions)

    at_tips = jax.lax.map(values, lines.tips())
    floats = jnp.finfo(at_tips.dtype)
    rounding = 1e4 * floats.eps * abs(at_tips).max(0) + floats.tiny
    unit = abs(at_tips[1] - at_tips[0]) + at_tips[0].std(0) + rounding

    def gap(a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.nanmax(abs(a - b) / unit, 1)

    bracket, sides = _bisect(
        values, lines.tips(), at_tips, lambda a, middle, b: gap(middle, b) > gap(a, middle), True
    )
    steps = gap(*sides) > _LEAST_STEP

    def vanishes(nudged: Model) -> jax.Array:
        across = gap(*jax.lax.map(lambda side: values(side, nudged), jnp.stack(bracket)))
        return steps & (across < 0.1 * gap(*sides))

    if transport:
        return jnp.full(len(varied), steps.any())
    # A step whose height is nudged to nothing in one direction has not moved.
    return _under_nudges(vanishes, model, varied, steps).all(1).any(1)


def _bisect(
    read: Callable[..., Any], bracket: Any, readings: Any, beyond: Callable[..., Any], needed: Any
) -> Any:
    """Narrow each line's bracket. `beyond(first, middle, last)` says to keep the further half."""

    def halve(_: Any, loop: Any) -> Any:
        (near, far), (first, last) = loop
        half = (near + far) / 2
        middle = read(half)
        further, nearer = ((half, far), (middle, last)), ((near, half), (first, middle))
        return jax.vmap(select)(beyond(first, middle, last), further, nearer)

    trips = jnp.where(needed, _HALVINGS, 0)
    return jax.lax.fori_loop(0, trips, halve, (tuple(bracket), tuple(readings)))


def _under_nudges(
    test: Callable[[Model], jax.Array], model: Model, varied: Sequence[int], suspects: jax.Array
) -> jax.Array:
    """`test` with each leaf nudged each way, as (leaf, way, line). Skipped with no suspects."""

    def try_one(turn: jax.Array, found: jax.Array) -> jax.Array:
        leaves, structure = jax.tree.flatten(model)
        for place, number in enumerate(varied):
            leaves[number] = _nudged(leaves[number], (turn // 2 == place) * (1 - 2 * (turn % 2)))
        return found.at[turn].set(test(jax.tree.unflatten(structure, leaves)))

    nothing = jnp.zeros((2 * len(varied), len(suspects)), bool)
    found = jax.lax.fori_loop(0, suspects.any() * len(nothing), try_one, nothing)
    return found.reshape(len(varied), 2, -1)


def _nudged(x: jax.Array, sign: jax.Array) -> jax.Array:
    """Each entry changed by a small, irregular amount, but not taken across zero."""
    pattern = jnp.cos(jnp.arange(x.size, dtype=np.float32)).reshape(x.shape)
    step = (sign * _NUDGE * (pattern + jnp.sign(pattern)) * jnp.maximum(abs(x), 1)).astype(x.dtype)
    return jnp.where(jnp.sign(x) * (x + step) < 0, x / 2, x + step)


def _can_step(jaxpr: Any) -> bool:
    def truncates(equation: Any) -> bool:
        return jnp.issubdtype(equation.params.get("new_dtype", float), jnp.integer)

    return any(
        equation.primitive.name in _STEPPING
        or truncates(equation)
        or any(_can_step(getattr(j, "jaxpr", j)) for j in core.jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )
