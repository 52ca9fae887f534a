"""What the searches for discontinuities share: lines among the draws, and nudged parameters."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.dependent import Dependent
from jmcmc.core.support import Support
from jmcmc.core.target import Target
from jmcmc.gradients.batches import map_in_batches
from jmcmc.gradients.branches import NOTHING, PARAMETERS, POSITION, Source, union
from jmcmc.gradients.coordinates import bounds_at, continuous_coordinates, displace
from jmcmc.pytree import PyTree, is_float, take
from jmcmc.tracing.staging import Staged

_FEWEST_LINES, _MOST_LINES = 256, 4096
# No mass crosses a place whose log-density is this far below the lowest among the draws.
_NEGLIGIBLE = 8
NUDGE = 0.01


class Integrand(NamedTuple):
    """All that the parameters reach."""

    target: Target
    f: Staged | None

    def nudged(self, varied: Sequence[int], which: Any, size: Any) -> "Integrand":
        """With leaf `varied[which]` changed by about this share of itself, or of 1."""
        leaves, structure = jax.tree.flatten(self)
        for place, number in enumerate(varied):
            leaves[number] = _nudged(leaves[number], (which == place) * size)
        return structure.unflatten(leaves)

    def sources(self, position: PyTree, varied: Sequence[int], transport: bool) -> list[Source]:
        """For each leaf of `(self, position)`. A draw follows a support that moves."""
        leaves, structure = jax.tree.flatten(self)
        own = [PARAMETERS if n in varied else NOTHING for n in range(len(leaves))]
        target = structure.unflatten(own).target

        def of_leaf(support: Support, leaf: Any) -> Source:
            bounds = target.support if isinstance(support, Dependent) else support
            follows = union(jax.tree.leaves(bounds))
            if support.is_discrete:
                return follows if is_float(leaf) else NOTHING
            return POSITION | (PARAMETERS if transport else follows)

        return own + [of_leaf(*pair) for pair in target.leaves(position)]


class Lines(NamedTuple):
    """Segments in unconstrained coordinates, each from a draw to a point about as far out."""

    positions: PyTree
    starts: jax.Array
    ends: jax.Array

    @classmethod
    def among(cls, target: Target, draws: PyTree) -> "Lines":
        count = len(jax.tree.leaves(draws)[0])
        lines = min(max(count, _FEWEST_LINES), _MOST_LINES)
        positions = take(draws, np.arange(lines) * count // lines)
        starts = jax.vmap(lambda x: continuous_coordinates(target, x))(positions)
        # Differences of draws spread past a bound as a Gaussian would, yet stay fairly typical.
        reach = (1 + 2 / max(starts.shape[1], 1) ** 0.5) / 2**0.5
        shuffled = starts[np.random.default_rng(0).permutation(lines)]
        return cls(
            positions, starts, starts.mean(0) + reach * (shuffled - jnp.roll(shuffled, 1, 0))
        )

    def spaced(self, count: int) -> "Lines":
        """This many of the lines, from all over the run."""
        return take(self, np.arange(count) * len(self.starts) // count)

    def at(self, target: Target, fraction: jax.Array) -> tuple[PyTree, jax.Array]:
        """On one line: the position this far along, and the term that `height` adds there."""
        point = self.starts + fraction * (self.ends - self.starts)
        position, log_jacobian = displace(target, self.positions, point)
        # What rounding does at a declared bound is no jump. An infinite height marks it.
        edges = [bounds_at(s, position).at_edge(leaf) for s, leaf in target.leaves(position)]
        return position, jnp.where(jnp.stack(edges).any(), np.inf, log_jacobian)

    def heights(self, target: Target, fractions: Any) -> jax.Array:
        """The unconstrained log-density at a fraction of the way along each line."""

        def height(line: Lines, fraction: jax.Array) -> jax.Array:
            position, term = line.at(target, fraction)
            return jnp.where(term == np.inf, np.inf, target(position) + term)

        fractions = jnp.full(len(self.starts), fractions, self.starts.dtype)
        return map_in_batches(height, target.cost, self, fractions)

    def levels(self, heights: jax.Array) -> tuple[jax.Array, jax.Array]:
        """From the heights of draws: those below which the density is negligible, and zero."""
        negligible = heights.min() - _NEGLIGIBLE
        return negligible, negligible - 100 - 10 * self.starts.shape[1]


def under_nudges(
    test: Callable[[Integrand], jax.Array],
    model: Integrand,
    varied: Sequence[int],
    sizes: Sequence[float],
    wanted: jax.Array,
    otherwise: jax.Array,
) -> jax.Array:
    """`test` with each leaf nudged by each size, as (leaf, size, ...), if that is `wanted`."""
    turns = len(varied) * len(sizes)

    def try_one(turn: jax.Array, found: jax.Array) -> jax.Array:
        which, size = jnp.divmod(turn, len(sizes))
        return found.at[turn].set(test(model.nudged(varied, which, jnp.array(sizes)[size])))

    found = jnp.broadcast_to(otherwise, (turns, *otherwise.shape))
    found = jax.lax.fori_loop(0, wanted * turns, try_one, found)
    return found.reshape(len(varied), len(sizes), *otherwise.shape)


def irregular(x: jax.Array) -> jax.Array:
    """Numbers from 1 to 2 in size, shaped like `x`. None is round, as a table's spacing may be."""
    pattern = jnp.cos(jnp.arange(1, x.size + 1, dtype=np.float32)).reshape(x.shape)
    return (pattern + jnp.sign(pattern)).astype(x.dtype)


def _nudged(x: jax.Array, size: jax.Array) -> jax.Array:
    """Each entry changed by an irregular amount, but not taken across zero."""
    step = (size * irregular(x) * jnp.maximum(abs(x), 1)).astype(x.dtype)
    return jnp.where(jnp.sign(x) * (x + step) < 0, x / 2, x + step)
