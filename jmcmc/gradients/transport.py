"""Let the draws move with the parameters, so that their weights need to change less.

Under a map z + v(z), a draw's score becomes score + div v + v · grad log p. Any v gives the right
derivative. This one is affine, and fitted by least squares to make that sum nearly constant. The
fit is linear in the score, so autodiff makes it for every parameter at once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.kernel import Kernel
from jmcmc.core.target import Target
from jmcmc.gradients.batches import sum_groups
from jmcmc.gradients.change import change
from jmcmc.gradients.coordinates import continuous_coordinates, follow
from jmcmc.gradients.reach import with_density
from jmcmc.pytree import PyTree, take

MOST_COORDINATES = 500
_MOST_COUPLED = 30
_DRAWS_PER_COEFFICIENT = 20
_RIDGE = 1e-5
# Which of the continuous coordinates move. It is empty with no transport.
Transported = tuple[int, ...]


class Field(NamedTuple):
    """The map z + shift + slope (z - centre), on some coordinates.

    It is the identity, but has derivatives.
    """

    moved: jax.Array
    centre: jax.Array
    shift: jax.Array
    slope: jax.Array
    log_determinant: jax.Array

    def __call__(self, coordinates: jax.Array) -> jax.Array:
        step = self.shift + self.slope @ (coordinates[self.moved] - self.centre)
        return coordinates.at[self.moved].add(change(step))


def transported(kernel: Kernel, example: PyTree, count: int) -> Transported:
    """The coordinates that may move, among `count` draws.

    Moves of the user's own may keep a leaf on a circle or a sphere, which a field would leave.
    """
    pairs = zip(kernel.target.leaves(example), with_density(kernel, example), strict=True)
    parts = [
        np.full(s.free_shape(x.shape), has_density)
        for (s, x), has_density in pairs
        if not s.is_discrete
    ]
    free = [bool(flag) for part in parts for flag in part.flat]
    if any(free) or not free:
        _check_size(sum(free), count)
    return tuple(np.flatnonzero(free).tolist())


def _check_size(dimension: int, count: int) -> None:
    if not 0 < dimension <= MOST_COORDINATES:
        raise ValueError(
            f"transport=True moves from 1 to {MOST_COORDINATES} continuous coordinates, but the "
            f"position has {dimension}. Leave it out."
        )
    if count < (needed := 2 * dimension * _DRAWS_PER_COEFFICIENT):
        raise ValueError(
            f"transport=True needs {needed} draws in all to fit {dimension} coordinates, but got "
            f"{count}. Take more draws or chains, or leave it out."
        )


def fit_fields(target: Target, draws: PyTree, middle: int, transport: Transported) -> Field:
    """A field for the draws before `middle` and one for the rest, each fitted on the other part."""
    coordinates = jax.vmap(lambda x: continuous_coordinates(target, x))(draws)
    count, dimension, moved = len(coordinates), len(transport), np.array(transport)
    frames = map(_whiten, jnp.split(coordinates[:, moved], [middle]))
    centres, roots, inverses = map(jnp.stack, zip(*frames, strict=True))
    # The slope is symmetric in white coordinates. That spans every change to a Gaussian.
    affordable = count >= _DRAWS_PER_COEFFICIENT * dimension * (dimension + 3) // 2
    coupled = affordable and dimension <= _MOST_COUPLED
    rows, columns = np.tril_indices(dimension) if coupled else np.diag_indices(dimension)
    frozen = jax.lax.stop_gradient(target)
    origin = follow(target, take(draws, 0), coordinates[0])[1]

    def regressors(x: PyTree, z: jax.Array, half: jax.Array) -> jax.Array:
        force = jax.grad(lambda z: follow(frozen, x, z)[1])(z)[moved] @ roots[half]
        white = inverses[half] @ (z[moved] - centres[half])
        pairs = force[rows] * white[columns] + force[columns] * white[rows] + 2 * (rows == columns)
        return jnp.concatenate([jnp.ones(1, z.dtype), force, pairs.astype(z.dtype)])

    def normal_equations(batch: PyTree, counted: jax.Array, half: jax.Array) -> PyTree:
        design = counted[:, None] * jax.vmap(lambda x, z: regressors(x, z, half))(*batch)
        scores = change(jax.vmap(lambda x, z: follow(target, x, z)[1])(*batch) - origin)
        return design.T @ design, scores.astype(design.dtype) @ design

    def solve(gram: jax.Array, moments: jax.Array, *frame: jax.Array) -> Field:
        centre, root, inverse = frame
        ridge = jnp.diag(_RIDGE * (jnp.diag(gram) + gram[0, 0]))
        factor = jax.scipy.linalg.cho_factor(gram + ridge)
        coefficients = change(-jax.scipy.linalg.cho_solve(factor, moments))
        lower = jnp.zeros_like(root).at[rows, columns].set(coefficients[1 + dimension :])
        slope = lower + lower.T
        log_determinant = jnp.linalg.slogdet(jnp.eye(dimension, dtype=slope.dtype) + slope)[1]
        shift = root @ coefficients[1 : 1 + dimension]
        slope = root @ slope @ inverse
        return Field(jnp.asarray(moved), centre, shift, slope, change(log_determinant))

    edges, cost = np.array([0, middle, count]), 3 * target.cost + 4 * len(rows)
    sums = sum_groups(normal_equations, (draws, coordinates), edges, cost)
    return take(jax.vmap(solve)(*sums, centres, roots, inverses), slice(None, None, -1))


def _whiten(coordinates: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The mean, a square root of the covariance, and its inverse."""
    centre, sd = coordinates.mean(0), coordinates.std(0)
    sd = jnp.where(sd > 0, sd, 1)
    standard = (coordinates - centre) / sd
    variances, axes = jnp.linalg.eigh(standard.T @ standard / len(standard))
    lengths = jnp.sqrt(jnp.maximum(variances, _RIDGE))
    return centre, sd[:, None] * (axes * lengths) @ axes.T, (axes / lengths) @ axes.T / sd
