"""Standardise groups, given their scales, by a Gaussian approximation to their posterior.

Each group is taken as deviations from its prior's location, whose prior precision is read from the
trace at the present scales. The likelihood's precision is learned once. Their sum interpolates
between the non-centred form, where data are weak, and the centred one (Papaspiliopoulos, Roberts
and Sköld 2007; Osmundsen, Kleppe and Liesenfeld 2021). It is diagonal but for one small dense
block, so its Cholesky factor is cheap. The map is triangular, whatever has been learned.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jax.typing import DTypeLike

from jmcmc.adaptation.fisher import finite_or_zero
from jmcmc.adaptation.hierarchy import Group, Layout
from jmcmc.adaptation.metric import matmul
from jmcmc.adaptation.traced import Traced
from jmcmc.pytree import Array, Frozen
from jmcmc.tracing.ranges import Parts, concatenated, joined, part, size, split, with_parts

# The squares of scales within this log stay finite in float32.
_LARGEST_LOG_SCALE = 35.0


class Prior(NamedTuple):
    """A group's prior, with its residual made linear about `anchor`.

    Attributes:
        centre: its location, while the coordinates that it depends on are as they were.
        inverse: the residual's Jacobian, inverted: a vector, or a matrix for a rotated group.
        basis: for a rotated group, the columns in which its prior is diagonal.
        precision: of each deviation, at unit scale.
        least_variance: below this, rounding would hide a deviation from its location.
    """

    anchor: Array
    centre: Array
    inverse: Array
    basis: Array | None
    precision: Array
    least_variance: Array

    def location(self, residual: jax.Array) -> Array:
        """From the residual at the anchor."""
        is_matrix, residual = self.basis is not None, finite_or_zero(residual)
        return self.anchor - (
            matmul(self.inverse, residual) if is_matrix else self.inverse * residual
        )


class Diagonal(NamedTuple):
    """One group's log-likelihood, `slope @ y - curvature @ (y + shift)**2 / 2` and terms without y.

    `shift` is the dense block's distance from its origin, times `coupling`.
    """

    curvature: Array
    slope: Array
    coupling: Array


class Dense(NamedTuple):
    """The dense block's log-likelihood about `origin`. `curvature` is its Schur complement.

    `floor` is a little precision for coordinates that would otherwise have none.
    """

    origin: Array
    slope: Array
    curvature: Array
    floor: Array


class Scales(NamedTuple):
    """By group: the prior's precision, and the log of a non-centred group's scale."""

    precision: Parts
    log_stretch: Parts
    noise: jax.Array


class Noncentring(Frozen):
    """The map from standardised coordinates to unconstrained ones."""

    priors: tuple[Prior, ...]
    diagonal: tuple[Diagonal, ...]
    dense: Dense
    # The log of what multiplied the likelihood's residual when its precision was learned.
    log_noise: Array

    @classmethod
    def blank(cls, layout: Layout, dtype: DTypeLike) -> Self:
        """One of the right shapes, which has learned nothing."""
        zeros, ones = (functools.partial(make, dtype=dtype) for make in (np.zeros, np.ones))
        width = size(layout.dense)

        def prior(count: int, residuals: int) -> Prior:
            inverse = zeros((count, residuals) if residuals else count)
            basis = np.eye(count, dtype=dtype) if residuals else None
            return Prior(zeros(count), zeros(count), inverse, basis, ones(count), zeros(count))

        return cls(
            tuple(map(prior, map(len, layout.groups), layout.rotated)),
            tuple(
                Diagonal(ones(n), zeros(n), zeros((width, n))) for n in map(len, layout.diagonal)
            ),
            Dense(zeros(width), zeros(width), zeros((width, width)), ones(width)),
            zeros(()),
        )

    def forward(self, traced: Traced, white: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Unconstrained coordinates, and the log Jacobian."""
        layout, scales = traced.hierarchy.layout, self.scales(traced, white)
        precisions, lower, shift = self._gaussian(layout, scales)
        moved = shift + joined(layout.dense, white)
        if layout.dense:
            moved = solve_triangular(lower, moved, trans="T", lower=True)
        deviations = split(layout.dense, self.dense.origin + moved)
        for own, each, precision in zip(layout.diagonal, self.diagonal, precisions, strict=True):
            mean = _conditional_mean(each, moved, scales.noise, precision)
            deviations[own] = mean + part(white, own) * jax.lax.rsqrt(precision)
        coordinates = self.assemble(traced, white, deviations, scales)
        return coordinates, _log_jacobian(precisions, lower, scales)

    def inverse(self, traced: Traced, coordinates: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Standardised coordinates, and the log Jacobian."""
        layout, scales = traced.hierarchy.layout, self.scales(traced, coordinates)
        precisions, lower, shift = self._gaussian(layout, scales)
        deviations = self.deviations(traced, coordinates, scales)
        moved = concatenated([deviations[own] for own in layout.dense], coordinates)
        moved -= self.dense.origin
        white = split(layout.dense, matmul(moved, lower) - shift)
        for own, each, precision in zip(layout.diagonal, self.diagonal, precisions, strict=True):
            mean = _conditional_mean(each, moved, scales.noise, precision)
            white[own] = (deviations[own] - mean) * jnp.sqrt(precision)
        return with_parts(coordinates, white), -_log_jacobian(precisions, lower, scales)

    def scales(self, traced: Traced, vector: jax.Array) -> Scales:
        """They are read from only those coordinates that the map leaves alone."""
        groups, noise, layout, _ = traced.hierarchy
        fixed = split(layout.dense, self.dense.origin) | self._anchors(layout)
        wanted = [noise, *(term for group in groups for term in (group.prior, group.effect))]
        log_noise, *logs = map(_bounded, traced.log_factors(wanted, with_parts(vector, fixed)))
        precision, log_stretch = {}, {}
        for group, prior, own, effect in zip(
            groups, self.priors, logs[::2], logs[1::2], strict=True
        ):
            exact = prior.precision * jnp.exp(2 * _bounded(own - effect))
            # A deviation that rounds to zero escapes its prior. So the funnel resumes above that.
            precision[group.coordinates] = exact / (1 + exact * prior.least_variance)
            if group.effect:
                log_stretch[group.coordinates] = jnp.broadcast_to(effect, prior.precision.shape)
        return Scales(precision, log_stretch, jnp.exp(2 * (log_noise - self.log_noise)))

    def deviations(self, traced: Traced, coordinates: jax.Array, scales: Scales) -> Parts:
        """Each group's distance from its location, in its basis and as the likelihood sees it."""
        layout = traced.hierarchy.layout
        found = {own: part(coordinates, own) for own in layout.dense + layout.diagonal}
        known = self._anchors(layout)
        for group, prior in zip(traced.hierarchy.groups, self.priors, strict=True):
            own = group.coordinates
            found[own] -= _location(traced, group, prior, with_parts(coordinates, known))
            if prior.basis is not None:
                found[own] = matmul(found[own], prior.basis)
            if group.effect:
                found[own] *= jnp.exp(scales.log_stretch[own])
            del known[own]
        return found

    def assemble(
        self, traced: Traced, vector: jax.Array, deviations: Parts, scales: Scales
    ) -> jax.Array:
        """The inverse of `deviations`. `vector` gives the coordinates that are left alone."""
        known = deviations | self._anchors(traced.hierarchy.layout)
        for group, prior in zip(traced.hierarchy.groups, self.priors, strict=True):
            own = group.coordinates
            deviation = deviations[own]
            if group.effect:
                deviation *= jnp.exp(-scales.log_stretch[own])
            if prior.basis is not None:
                deviation = matmul(prior.basis, deviation)
            known[own] = deviation + _location(traced, group, prior, with_parts(vector, known))
        return with_parts(vector, known)

    def _anchors(self, layout: Layout) -> Parts:
        pairs = zip(layout.groups, self.priors, strict=True)
        return {own: jnp.asarray(prior.anchor) for own, prior in pairs}

    def _gaussian(
        self, layout: Layout, scales: Scales
    ) -> tuple[list[jax.Array], jax.Array, jax.Array]:
        """The diagonal precisions; the dense block's marginal factor L; and L.T times its mean."""
        noise, origin = scales.noise, jnp.asarray(self.dense.origin)
        own = [
            scales.precision.get(each, jnp.zeros(len(each), origin.dtype)) for each in layout.dense
        ]
        prior = concatenated(own, origin)
        matrix = noise * self.dense.curvature + jnp.diag(prior + self.dense.floor)
        slope, precisions = noise * self.dense.slope - prior * origin, []
        for coordinates, each in zip(layout.diagonal, self.diagonal, strict=True):
            likelihood, prior = noise * each.curvature, scales.precision[coordinates]
            precisions.append(likelihood + prior)
            # As a product, this loses nothing to rounding where the prior dominates.
            pooling = prior / precisions[-1]
            matrix += matmul(each.coupling * (likelihood * pooling), each.coupling.T)
            slope += noise * matmul(each.coupling, each.slope * pooling)
        if not layout.dense:
            return precisions, matrix, slope
        # Rounding must not make it indefinite along a ridge, which would cut the target short.
        matrix += jnp.diag(4 * len(matrix) * jnp.finfo(matrix.dtype).eps * jnp.diagonal(matrix))
        lower = jnp.linalg.cholesky(matrix, symmetrize_input=False)
        return precisions, lower, solve_triangular(lower, slope, lower=True)


def _location(traced: Traced, group: Group, prior: Prior, vector: jax.Array) -> Array:
    return prior.location(traced.residual(group.prior, vector)) if group.locations else prior.centre


def _conditional_mean(
    each: Diagonal, moved: jax.Array, noise: jax.Array, precision: jax.Array
) -> jax.Array:
    return noise * (each.slope - each.curvature * matmul(moved, each.coupling)) / precision


def _log_jacobian(precisions: list[jax.Array], lower: jax.Array, scales: Scales) -> jax.Array:
    diagonal = sum(jnp.log(precision).sum() for precision in precisions) / 2
    stretch = sum(each.sum() for each in scales.log_stretch.values())
    return -(diagonal + jnp.log(jnp.diagonal(lower)).sum() + stretch)


def _bounded(log_scale: jax.Array) -> jax.Array:
    # In a branch not taken, a scale may be NaN where the target has mass. The map must not be.
    return jnp.clip(
        jnp.where(jnp.isnan(log_scale), 0, log_scale), -_LARGEST_LOG_SCALE, _LARGEST_LOG_SCALE
    )
