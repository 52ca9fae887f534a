"""Find jumps that move with the parameters: walls and ledges in the density, and steps in f.

Mass crosses such a jump, and no frozen draw can tell. To find one, aim lines a little past the
draws and bisect them. Then nudge each array of parameters, and see whether the jump is still there.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jmcmc.core.dependent import Dependent
from jmcmc.core.pytree import PyTree, select, take
from jmcmc.core.staging import Staged
from jmcmc.core.support import Support
from jmcmc.core.target import Target
from jmcmc.gradients.batches import batch_size
from jmcmc.gradients.branches import PARAMETERS, POSITION, can_move_step
from jmcmc.gradients.coordinates import bounds_at, continuous_coordinates, displace

_LINES = 64
_HALVINGS = 16
_NUDGE = 0.01
# A jump in the log-density matters if its upper side is within this of the lowest among some draws.
_NEGLIGIBLE = 8
# As a share of the change in f along the line, and among the draws.
_LEAST_STEP = 0.02
# In nats. Lower ledges come of rounding, or of a solver that adapts its steps.
_LEAST_LEDGE = 0.1


class Model(NamedTuple):
    """All that the parameters reach."""

    target: Target
    f: Staged | None


# (model, position, log Jacobian) -> reading; and (fractions, model) -> readings along the lines.
Gauge = Callable[[Any, PyTree, jax.Array], jax.Array]
Reader = Callable[[jax.Array, Model], jax.Array]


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

    def marks(self, *fractions: float) -> jax.Array:
        """These fractions of the way along every line, as (fraction, line)."""
        return jnp.outer(jnp.array(fractions, self.starts.dtype), jnp.ones_like(self.starts[:, 0]))

    def read(self, gauge: Gauge, model: Model, cost: int, fractions: jax.Array) -> jax.Array:
        """The gauge at each row of fractions of the way along."""
        batch = min(len(self.starts), 1 << batch_size(cost).bit_length() - 1)

        def along(fractions: jax.Array) -> jax.Array:
            points = self.starts + fractions[:, None] * (self.ends - self.starts)
            return jax.lax.map(
                lambda line: gauge(model, *displace(model.target, *line)),
                (self.positions, points),
                batch_size=batch,
            )

        return along(fractions[0])[None] if len(fractions) == 1 else jax.lax.map(along, fractions)


def moving_walls(model: Model, lines: Lines, varied: Sequence[int], transport: bool) -> jax.Array:
    """For each of the `varied` leaves, whether it moves a place where the density vanishes."""

    def heights(fractions: jax.Array, model: Model = model) -> jax.Array:
        return lines.read(_height, model, model.target.cost, fractions)

    at_start, at_end = heights(lines.marks(0, 1))
    floor = at_start.min() - _NEGLIGIBLE
    abyss = floor - 100 - 10 * lines.starts.shape[1]
    fallen = ~(at_end > abyss)

    def halve(_: Any, bracket: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        inner, outer, inside = bracket
        half = (inner + outer) / 2
        (middle,) = heights(half[None])
        return jax.vmap(select)(middle > abyss, (half, outer, middle), (inner, half, inside))

    whole = *lines.marks(0, 1), at_start
    _, outer, inside = jax.lax.fori_loop(0, fallen.any() * _HALVINGS, halve, whole)
    walls = fallen & (inside > floor) & (inside < np.inf)

    def revives(nudged: Model) -> jax.Array:
        (outside,) = heights(outer[None], nudged)
        return walls & (outside > abyss) & (outside < np.inf)

    if transport:
        return jnp.full(len(varied), walls.any())
    return _under_nudges(revives, model, varied, walls).any((1, 2))


def moving_ledges(model: Model, lines: Lines, varied: Sequence[int], transport: bool) -> jax.Array:
    """For each of the `varied` leaves, whether it moves a finite jump in the log-density."""
    if not _suspect(lambda m, x: m.target(x), model, lines, varied, transport):
        return jnp.zeros(len(varied), bool)

    def heights(fractions: jax.Array, model: Model) -> jax.Array:
        found = lines.read(_height, model, model.target.cost, fractions)[..., None]
        return jnp.where(jnp.isfinite(found), found, np.nan)

    first = heights(lines.marks(0, 0.5, 1), model)
    eps = jnp.finfo(first.dtype).eps
    # Far from zero, floats are coarse beside the spread of the draws, and any slope is a stair.
    grain = jnp.nanmax(eps * abs(lines.starts).max(0) / lines.starts.std(0))
    least = _LEAST_LEDGE + 10 * grain + 20 * eps * abs(first[0])
    bracket, sides = _close_in(heights, model, lines, first, least)
    counted = sides.max((0, 2)) > jnp.nanmin(first[0]) - _NEGLIGIBLE
    sides = jnp.where(counted[:, None], sides, 0)
    return _moved(heights, model, varied, transport, bracket, sides, least)


def moving_steps(model: Model, lines: Lines, varied: Sequence[int], transport: bool) -> jax.Array:
    """For each of the `varied` leaves, whether it moves a place where f jumps."""
    if model.f is None or not _suspect(lambda m, x: m.f(x), model, lines, varied, transport):
        return jnp.zeros(len(varied), bool)
    cost = model.f.program.cost

    def values(fractions: jax.Array, model: Model) -> jax.Array:
        return lines.read(lambda m, x, _: ravel_pytree(m.f(x))[0], model, cost, fractions)

    first = values(lines.marks(0, 0.5, 1), model)
    floats = jnp.finfo(first.dtype)
    rounding = 1e4 * floats.eps * abs(first).max(0) + floats.tiny / _LEAST_STEP
    least = _LEAST_STEP * (abs(first[2] - first[0]) + first[0].std(0) + rounding)
    bracket, sides = _close_in(values, model, lines, first, least)
    return _moved(values, model, varied, transport, bracket, sides, least)


def _height(model: Model, position: PyTree, log_jacobian: jax.Array) -> jax.Array:
    # What rounding does at a declared bound is no jump. An infinite height marks it.
    pairs = model.target.leaves(position)
    edge = jnp.stack([bounds_at(s, position).at_edge(leaf) for s, leaf in pairs]).any()
    return jnp.where(edge, np.inf, model.target(position) + log_jacobian)


def _suspect(
    function: Callable[..., Any], model: Model, lines: Lines, varied: Sequence[int], transport: bool
) -> bool:
    """Whether `function(model, position)` could have a step that moves past the draws."""
    leaves, structure = jax.tree.flatten(model)
    sources = structure.unflatten(PARAMETERS * (n in varied) for n in range(len(leaves)))
    position = take(lines.positions, 0)

    def of_leaf(support: Support) -> int:
        bounds = sources.target.support if isinstance(support, Dependent) else support
        follows = transport or any(jax.tree.leaves(bounds))
        return 0 if support.is_discrete else POSITION | PARAMETERS * follows

    of_position = [of_leaf(support) for support, _ in sources.target.leaves(position)]
    return can_move_step(function, (model, position), jax.tree.leaves(sources) + of_position)


def _size(changes: jax.Array, least: jax.Array) -> jax.Array:
    """The largest of each line's changes, as a multiple of the least that counts."""
    return jnp.nanmax(abs(changes) / least, -1)


def _close_in(
    read: Reader, model: Model, lines: Lines, first: jax.Array, least: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A short bracket on each line, round a jump if it has one, and the readings at its ends.

    `first` holds the readings at the start, the middle and the end. Of five even readings, the
    third differences cancel a parabola, and the larger one lies over the half with the jump.
    """

    def halve(number: jax.Array, loop: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        near, three = loop
        width = jnp.exp2(-number.astype(near.dtype))
        between = read(near + width * lines.marks(0.25, 0.75), model)
        five = jnp.stack([three[0], between[0], three[1], between[1], three[2]])
        nearer, further = _size(jnp.diff(five, 3, axis=0), least)
        onward = further > nearer
        return near + onward * width / 2, jnp.where(onward[:, None], five[2:], five[:3])

    near, three = jax.lax.fori_loop(0, _HALVINGS, halve, (lines.marks(0)[0], first))
    return near + lines.marks(0, 0.5**_HALVINGS), three[::2]


def _moved(
    read: Reader,
    model: Model,
    varied: Sequence[int],
    transport: bool,
    bracket: jax.Array,
    sides: jax.Array,
    least: jax.Array,
) -> jax.Array:
    """For each of the `varied` leaves, whether it takes a jump out of its `bracket`."""
    gaps = _size(sides[1] - sides[0], least)
    if transport:
        return jnp.full(len(varied), (gaps > 1).any())

    def vanishes(nudged: Model) -> jax.Array:
        near, far = read(bracket, nudged)
        return (gaps > 1) & (_size(far - near, least) < 0.1 * gaps)

    # A jump whose height is nudged to nothing in one direction has not moved.
    return _under_nudges(vanishes, model, varied, gaps > 1).all(1).any(1)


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
