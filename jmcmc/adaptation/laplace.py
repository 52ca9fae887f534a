"""Fit a `Noncentring` at one point, from the likelihood's gradient and Hessian there."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.adaptation.hierarchy import Group
from jmcmc.adaptation.metric import matmul
from jmcmc.adaptation.noncentring import Dense, Diagonal, Noncentring, Prior, Scales
from jmcmc.adaptation.traced import Traced
from jmcmc.tracing.location_scale import Term
from jmcmc.tracing.ranges import indices, joined, part, size, with_parts

# Differences of gradients that estimate a group's diagonal. It is exact if the group is no larger,
# or if its entries are independent.
_PROBES = 16
# As a share of a coordinate's precision among the draws, the least that it is taken to have.
_FLOOR = 0.02
# A prior is followed until its sd is this many roundings of its location.
_ROUNDINGS = 64
# Gradients are differenced over this many conditional sds: clear of rounding, and of skewness.
_STEP = 0.3


class Moments(NamedTuple):
    """Of draws: their mean and variances, and the mean squares of their gradients."""

    mean: jax.Array
    variances: jax.Array
    information: jax.Array


def fit(traced: Traced, moments: Moments) -> Noncentring:
    """The approximation at the draws' mean. Where that fails, it is not finite."""
    point, variances, _ = moments
    groups, noise, layout, _ = traced.hierarchy
    log_noise, *logs = traced.log_factors([noise, *(group.prior for group in groups)], point)
    # With each prior's residual held at its scale, the rest of the density is the likelihood, and
    # the derivative in that residual is the prior's precision: exactly, if it is normal.
    held = {
        group.prior: jnp.broadcast_to(jnp.exp(-log), math.prod(group.prior.residual.shape))
        for group, log in zip(groups, logs, strict=True)
    }

    def density(residuals: list[jax.Array]) -> jax.Array:
        return traced.logdensity(point, dict(zip(held, residuals, strict=True)))

    pulls = jax.grad(density)(list(held.values()))
    weights = [abs(pull) * scale for pull, scale in zip(pulls, held.values(), strict=True)]
    priors = tuple(
        _prior(traced, *pair, point, variances) for pair in zip(groups, weights, strict=True)
    )
    blank = Noncentring.blank(layout, point.dtype)
    dense = blank.dense._replace(origin=joined(layout.dense, point))
    new = blank.replace(priors=priors, dense=dense, log_noise=log_noise)
    return _with_likelihood(new, traced, held, moments)


def _prior(
    traced: Traced, group: Group, weights: jax.Array, point: jax.Array, variances: jax.Array
) -> Prior:
    anchor = part(point, group.coordinates)
    residual, pull_back = jax.vjp(
        lambda x: traced.residual(group.prior, with_parts(point, {group.coordinates: x})), anchor
    )
    if group.is_rotated:
        rows = jax.vmap(pull_back)(jnp.eye(len(residual), dtype=anchor.dtype))[0].T
        precision, basis = jnp.linalg.eigh(matmul(rows * weights, rows.T))
        is_null = precision < 8 * jnp.finfo(anchor.dtype).eps * precision[-1]
        covariance = matmul(basis * jnp.where(is_null, 0, 1 / precision), basis.T)
        inverse, precision = matmul(covariance, rows * weights), jnp.where(is_null, 0, precision)
    else:
        (slope,) = pull_back(jnp.ones_like(anchor))
        inverse, basis, precision = 1 / slope, None, weights * slope**2
    prior = Prior(anchor, anchor, inverse, basis, precision, anchor)
    centre = prior.location(residual)
    squares = centre**2 + part(variances, group.coordinates) * bool(group.locations)
    squares = jnp.full_like(squares, squares.max()) if group.is_rotated else squares
    least = (_ROUNDINGS * jnp.finfo(anchor.dtype).eps) ** 2 * squares * (group.effect is None)
    return prior._replace(centre=centre, least_variance=least)


def _with_likelihood(
    fitted: Noncentring, traced: Traced, held: dict[Term, jax.Array], moments: Moments
) -> Noncentring:
    point, variances, information = moments
    layout, scales = traced.hierarchy.layout, fitted.scales(traced, point)
    origin = with_parts(point, fitted.deviations(traced, point, scales))

    def likelihood(vector: jax.Array) -> jax.Array:
        deviations = {own: part(vector, own) for own in layout.dense + layout.diagonal}
        return traced.logdensity(fitted.assemble(traced, point, deviations, scales), held)

    inside, width = indices(layout.dense), size(layout.dense)
    probes = [_probes(own, len(point)) for own in layout.diagonal]
    directions = np.concatenate([inside[:, None] == np.arange(len(point)), *probes], dtype=np.int8)
    steps = _steps(traced, scales, information)
    gradient, products = _differences(jax.grad(likelihood), origin, directions, steps)
    columns, *images = jnp.split(products, np.cumsum([width, *map(len, probes[:-1])]))
    columns /= steps[inside, None]

    curvature, slope, diagonal = columns[:, inside], gradient[inside], []
    for own, probe, image in zip(layout.diagonal, probes, images, strict=True):
        entries = jnp.maximum(part((probe.astype(point.dtype) * image).sum(0) / steps, own), 0)
        cross = columns[:, own.start : own.stop]
        coupling = jnp.where(entries > 0, cross / entries, 0)
        # A direction that has neither prior nor likelihood still needs some precision.
        entries = jnp.maximum(
            entries, jnp.where(scales.precision[own] > 0, 0, 1e-6 * entries.max())
        )
        diagonal.append(
            Diagonal(entries, part(gradient, own) + entries * part(origin, own), coupling)
        )
        curvature -= matmul(coupling, cross.T)
        slope -= matmul(coupling, part(gradient, own))

    is_plain = ~np.isin(inside, indices(layout.groups))
    floor = jnp.where(is_plain, _FLOOR / variances[inside], 0)
    dense = Dense(origin[inside], slope, _positive_part(curvature, floor), floor)
    return fitted.replace(diagonal=tuple(diagonal), dense=dense)


def _steps(traced: Traced, scales: Scales, information: jax.Array) -> jax.Array:
    """For each coordinate, or each deviation of a group, the step to difference over."""
    steps, changed = _STEP * jax.lax.rsqrt(information), {}
    for group in traced.hierarchy.groups:
        own = part(steps, group.coordinates)
        own = jnp.full_like(own, own.mean()) if group.is_rotated else own
        changed[group.coordinates] = own * jnp.exp(scales.log_stretch.get(group.coordinates, 0))
    return with_parts(steps, changed)


def _differences(
    gradient: Callable[[jax.Array], jax.Array],
    origin: jax.Array,
    rows: np.ndarray,
    steps: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The gradient, and minus the Hessian times each row of steps.

    Differences need no second derivative, which an ODE solver or a custom rule may not have.
    """
    signs = np.concatenate([rows, -rows, np.zeros_like(rows[:1])])
    found = jax.lax.map(lambda sign: gradient(origin + sign.astype(steps.dtype) * steps), signs)
    return found[-1], (found[len(rows) : -1] - found[: len(rows)]) / 2


def _probes(own: range, dimension: int) -> np.ndarray:
    """Rows that share out a group's entries. Random signs make others' terms average out."""
    rows = np.zeros((min(_PROBES, len(own)), dimension), np.int8)
    signs = np.random.default_rng(0).choice([-1, 1], len(own))
    rows[np.arange(len(own)) % len(rows), own] = signs
    return rows


def _positive_part(matrix: jax.Array, floor: jax.Array) -> jax.Array:
    """Without its negative eigenvalues, found in units in which rounding harms no coordinate."""
    if not len(matrix):
        return matrix
    units = jnp.sqrt(abs(jnp.diagonal(matrix)) + floor)
    units = jnp.where(units > 0, units, 1)
    values, vectors = jnp.linalg.eigh(matrix / jnp.outer(units, units))
    root = units[:, None] * vectors * jnp.sqrt(jnp.maximum(values, 0))
    return matmul(root, root.T)
