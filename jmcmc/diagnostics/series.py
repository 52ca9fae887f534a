"""Split R-hat and effective sample size (Vehtari et al. 2021) of (quantity, chain, draw) arrays."""

import math
from types import ModuleType

from jmcmc.diagnostics.backend import Array, Backend, NumpyBackend
from jmcmc.diagnostics.moments import (
    bessel,
    mean_and_variance,
    scale_reduction,
    standardize,
)

FEWEST_DRAWS = 4
TAILS = (0.05, 0.95)
_FEW_LAGS = 24


def flatten(rows: Array) -> Array:
    """All the chains of each quantity, end to end."""
    return rows.reshape(len(rows), rows.shape[1] * rows.shape[2])


def split(xp: ModuleType, rows: Array) -> Array:
    """Each chain as two, without the middle draw of an odd number."""
    *leading, chains, draws = rows.shape
    half = draws // 2
    if draws % 2:
        rows = xp.concatenate([rows[..., :half], rows[..., half + 1 :]], axis=-1)
    return rows.reshape(*leading, 2 * chains, half)


def rank_normalize(backend: Backend, rows: Array) -> tuple[Array, Array]:
    """The normal scores of the ranks, with ties averaged; and each quantity's sorted values."""
    xp = backend.xp
    ordered, order = backend.sort(flatten(rows))
    changes = ordered[:, 1:] != ordered[:, :-1]
    starts = xp.concatenate([xp.ones((len(rows), 1), bool), changes], axis=-1)
    scores = backend.unsort(backend.normal_scores(starts, rows.dtype), order)
    return scores.reshape(rows.shape), ordered


def rank_rhat(backend: Backend, halves: Array, scores: Array, ordered: Array) -> Array:
    """The larger of the bulk and the folded R-hat, given `rank_normalize(halves)`."""
    size = ordered.shape[-1]
    below, above = ordered[:, (size - 1) // 2, None, None], ordered[:, size // 2, None, None]
    # Twice the distance to the median, which itself may lie between two floats.
    folded, _ = rank_normalize(backend, abs((halves - below) + (halves - above)))
    moments = mean_and_variance(backend, backend.xp.stack([scores, folded]))
    # A fair bit folds to a constant, which says nothing against it.
    return backend.xp.fmax(*scale_reduction(backend.xp, *moments, halves.shape[-1]))


def quantile(ordered: Array, probability: float) -> Array:
    """By linear interpolation in sorted rows."""
    place = probability * (ordered.shape[-1] - 1)
    below, above = ordered[:, math.floor(place)], ordered[:, math.ceil(place)]
    return below + (place % 1) * (above - below)


def tail_indicators(rows: Array, ordered: Array) -> list[Array]:
    """Whether each draw is at most the 5% quantile, and at most the 95% quantile."""
    places = (math.floor(tail * (ordered.shape[-1] - 1)) for tail in TAILS)
    sides = (rows <= ordered[:, place, None, None] for place in places)
    # Flipped to start at 0, which changes no sample size and leaves a constant exactly 0.
    return [(side != side[:, :1, :1]).astype(rows.dtype) for side in sides]


def tail_size(xp: ModuleType, sizes: Array, draws: float) -> Array:
    """The tail ESS, from those of the two `tail_indicators` of so many draws."""
    # A discrete quantity's indicator can be constant, and is then known from every draw.
    return xp.where(xp.isnan(sizes), draws, sizes).min(0)


def rescale(xp: ModuleType, rows: Array) -> Array:
    """The draws shifted and scaled so that their products neither overflow nor cancel."""
    return standardize(xp, flatten(rows))[0].reshape(rows.shape)


def varies(xp: ModuleType, rows: Array) -> Array:
    """Whether each quantity is finite and takes more than one value."""
    low, high = flatten(rows).min(-1), flatten(rows).max(-1)
    return xp.isfinite(low) & xp.isfinite(high) & (low < high)


def effective_size(backend: Backend, halves: Array) -> Array:
    """By Geyer's (1992) initial monotone sequence, over the last two axes. NaN for a constant."""
    draws = halves.shape[-1]
    means = halves.mean(-1, keepdims=True)
    centred = halves - means
    if not isinstance(backend, NumpyBackend) or draws < 2 * _FEW_LAGS:
        return _geyer(backend, _all_lags(backend, centred), means, draws)[0]
    # For chains that mix well the sequence ends within a few lags, which need no transform.
    size, ended = _geyer(backend, backend.lagged_products(centred, _FEW_LAGS), means, draws)
    if not ended.all():
        slow = ~ended
        size[slow] = _geyer(backend, _all_lags(backend, centred[slow]), means[slow], draws)[0]
    return size


def _all_lags(backend: Backend, centred: Array) -> Array:
    """As `lagged_products`, for all the lags that Geyer's sequence may use."""
    draws = centred.shape[-1]
    length = min(odd << (-(-2 * draws // odd) - 1).bit_length() for odd in (1, 3, 5))
    power = backend.power_spectrum(centred, length)
    return backend.xp.fft.irfft(power, length)[..., : 2 * max(0, (draws - 3) // 2) + 2] * length


def _geyer(backend: Backend, products: Array, means: Array, draws: int) -> tuple[Array, Array]:
    """The effective size, and whether the sequence ended within the lags of `products`."""
    xp = backend.xp
    chains = means.shape[-2]
    total = chains * draws
    covariance = products / total
    within = covariance[..., :1]
    variance = within + means.var(-2) * bessel(chains)
    correlation = 1 - (within * bessel(draws) - covariance) / variance
    pair = xp.arange(products.shape[-1] // 2)
    even = xp.where(pair == 0, 1, correlation[..., ::2])
    sums = even + correlation[..., 1::2]

    stop = xp.argmax((sums <= 0) | (pair == len(pair) - 1), axis=-1, keepdims=True)
    # The even lag of the pair that ends the sum steadies the estimate for antithetic chains.
    closing = xp.where((pair == stop) & ((even > 0) | (sums >= 0)), even, 0)
    time = xp.where(pair < stop, 2 * backend.running_minimum(sums), closing).sum(-1) - 1
    size = total / xp.maximum(time, 1 / math.log10(total))
    return xp.where(variance[..., 0] > 0, size, xp.nan), ~(sums > 0).all(-1)
