"""Means and standard deviations of chains, and the diagnostics that need nothing more."""

from types import ModuleType
from typing import Any, NamedTuple

from jmcmc.diagnostics.backend import Array, Backend


class Moments(NamedTuple):
    """Mean `origin + offset` and root-mean-square deviation `spread`, of each chain.

    The origin is one of the draws. So a constant chain has a spread of exactly 0, and the
    differences between means survive in float32 however far from 0 they lie.
    """

    origin: Array
    offset: Array
    spread: Array


class Pooled(NamedTuple):
    """The mean and spread of all chains, and each chain's mean and variance on that scale."""

    mean: Array
    spread: Array
    means: Array
    variances: Array


def standardize(xp: ModuleType, rows: Array) -> tuple[Array, Array]:
    """Each row less its first value and scaled into [-1, 1], safe to square; and the scale."""
    shifted = rows - rows[..., :1]
    unit = xp.maximum(shifted.max(-1), -shifted.min(-1))
    shifted /= xp.where(unit == 0, 1, unit)[..., None]
    return shifted, unit


def mean_and_variance(backend: Backend, rows: Array) -> tuple[Array, Array]:
    """Along the last axis, dividing by its length."""
    mean = rows.mean(-1)
    return mean, backend.sum_of_squares(rows - mean[..., None]) / rows.shape[-1]


def kurtosis(backend: Backend, rows: Array) -> Array:
    """The fourth standardised moment along the last axis."""
    mean, variance = mean_and_variance(backend, (rows - rows.mean(-1, keepdims=True)) ** 2)
    return 1 + variance / mean**2


def chain_moments(backend: Backend, draws: Array) -> Moments:
    """Moments, shaped (chain, quantity), of draws shaped (chain, draw, quantity)."""

    def of_block(block: Array) -> Moments:
        rows = backend.rows(block)
        scaled, unit = standardize(backend.xp, rows)
        mean, variance = mean_and_variance(backend, scaled)
        return Moments(rows[..., 0].copy(), unit * mean, unit * backend.xp.sqrt(variance))

    def of_chains(chains: Array) -> Moments:
        return Moments(*(part.T for part in backend.in_blocks(of_block, chains, axis=2)))

    return backend.in_blocks(of_chains, draws, axis=0)


def pool(xp: ModuleType, moments: Moments, weights: Array | float = 1.0) -> Pooled:
    """Pool moments over their first axis, which goes last. `weights` average 1 along it."""
    # Reductions along the last axis of a copy are pairwise in NumPy, and so stay accurate.
    origins, offsets, spreads = (xp.moveaxis(part, 0, -1).copy() for part in moments)
    offsets = origins - origins[..., :1] + offsets
    offset = (weights * offsets).mean(-1)
    deviations = offsets - offset[..., None]
    unit = xp.maximum(abs(deviations), spreads).max(-1, keepdims=True)
    unit = xp.where(unit == 0, 1, unit)
    means, variances = deviations / unit, (spreads / unit) ** 2
    spread = xp.sqrt((weights * (means**2 + variances)).mean(-1, keepdims=True))
    mean = origins[..., 0] + offset
    return Pooled(mean, (unit * spread)[..., 0], means / spread, variances / spread**2)


def bessel(count: Any) -> Any:
    """The factor that makes a variance of `count` values unbiased; 1 for a single value."""
    return count / (count - 1 + (count == 1))


def scale_reduction(xp: ModuleType, means: Array, variances: Array, draws: Any) -> Array:
    """Gelman and Rubin's (1992) R-hat, from the moments of chains along the last axis."""
    between = means.var(-1) * bessel(means.shape[-1])
    return xp.sqrt((1 + between / variances.mean(-1)) / bessel(draws))


def nested_scale_reduction(xp: ModuleType, pooled: Pooled, groups: Array, draws: Any) -> Array:
    """Nested R-hat (Margossian et al. 2024). `groups` is (quantity or 1, superchain, chain)."""
    means, variances = (
        xp.take_along_axis(part[:, None], groups, axis=-1)
        for part in (pooled.means, pooled.variances)
    )
    superchains, chains = groups.shape[1:]
    between = means.mean(-1).var(-1) * bessel(superchains)
    within = means.var(-1) * bessel(chains) + variances.mean(-1) * bessel(draws)
    return xp.sqrt(1 + between / within.mean(-1))


def size_from_chain_means(xp: ModuleType, means: Array, variances: Array, draws: Any) -> Array:
    """The effective sample size that the scatter of independent chains' means implies."""
    chains = means.shape[-1]
    size = (chains - 1) * (1 + variances.mean(-1) / means.var(-1))
    # The same ceiling as on Geyer's estimate: copies of one chain have no scatter at all.
    total = xp.asarray(1.0 * chains * draws, means.dtype)
    return xp.minimum(size, total * xp.log10(total))
