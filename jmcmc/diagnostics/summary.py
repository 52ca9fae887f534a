"""Everything that a run's summary needs, in one call that shares its sorts and transforms."""

import math
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from jmcmc.diagnostics import moments, series
from jmcmc.diagnostics.backend import Array, Backend, as_draws, dispatch
from jmcmc.diagnostics.stored import Stored

# The groups that nested R-hat compares, each of two chains or more (Margossian and others 2024).
SUPERCHAINS = 16
MANY_CHAINS = 2 * SUPERCHAINS
# Sixteen times a default run, in the four chains that Vehtari and others (2021) ask for.
RANKED_VALUES, _FEWEST_RANKED_CHAINS = 2**16, 4
# Ranking a value costs more than drawing it, so many chains share a budget between quantities.
_RANKED_IN_ALL = 2**18
_FEWEST_RANKED_VALUES = 2**12
_SHORT_CHAIN = 32  # Geyer's sum leaves out the last few lags, which below this is much of a chain.


class Statistics(NamedTuple):
    """Each field is shaped (quantity,), except where it says otherwise."""

    mean: Array
    sd: Array
    mcse: Array
    ess_bulk: Array
    ess_tail: Array
    rhat: Array
    nested_rhat: Array
    kurtosis: Array  # 3 for a normal. Running statistics estimate it from their batches.
    # From the widths w of the central 50%, 90% and 98% of the draws.
    tail_width: Array  # w98 / w50: 3.4 for a normal, 4.2 for an exponential, 5.9 for t(3)
    tail_growth: Array  # (w98 - w90) / (w90 - w50): 1 for exponential tails, more for heavier
    quantiles: Array  # (3, quantity): 5%, 50% and 95%
    chain_mean: Array  # (chain, quantity)
    chain_sd: Array  # (chain, quantity)


def statistics(
    draws: ArrayLike, anchor: ArrayLike | None = None, *, ranked: bool = True
) -> Statistics:
    """Summarise draws shaped (chain, draw, quantity).

    `anchor`, shaped (chain, quantity), is where each chain was well before its first draw. With
    `MANY_CHAINS` or more, `nested_rhat` compares `SUPERCHAINS` groups of chains with similar
    anchors, and so measures whether the chains have forgotten them. Otherwise it is NaN.

    Moments and nested R-hat use every draw. Past `RANKED_VALUES` draws of each quantity, or fewer
    if there are many chains and quantities, the rest use evenly spaced whole chains, at least four,
    and sample sizes are scaled up to the whole run. The means of all the chains can then still
    raise `rhat` and `mcse`.

    For `MANY_CHAINS` or more of under 32 draws, sample sizes come from the scatter of the chains'
    means, which needs only one draw a chain.

    `ranked=False` sorts nothing, and under `jit` calls no Python. There are then
    no quantiles, and split R-hat and all the sample sizes are those of the mean.
    """
    array = as_draws(draws)
    if array.ndim != 3 or not array.size:
        raise ValueError(
            f"draws must have shape (chain, draw, quantity) with at least one quantity, but got "
            f"{array.shape}. Reshape it, as in draws.reshape(chains, draws, -1)."
        )
    summarise = _statistics if ranked else _without_ranks
    return dispatch(summarise, array, as_anchor(anchor, array.shape[::2]))


def as_anchor(anchor: Any, shape: tuple[int, ...]) -> Array | None:
    """`anchor` as an array, or None where there are too few chains to use it."""
    if anchor is not None and np.shape(anchor) != shape:
        raise ValueError(
            f"anchor must have shape (chain, quantity) = {shape}, but got {np.shape(anchor)}."
        )
    return None if anchor is None or shape[0] < MANY_CHAINS else as_draws(anchor)


def from_moments(
    xp: ModuleType, chains: moments.Moments, draws: Any, anchor: Array | None
) -> Statistics:
    """What the means and spreads of chains with `draws` draws each can tell on their own."""
    count = len(chains.origin)
    pooled = moments.pool(xp, chains)
    unknown = xp.full_like(pooled.mean, xp.nan)
    nested = unknown
    if anchor is not None:
        order = xp.argsort(anchor.T[:, : count - count % SUPERCHAINS], stable=True)
        groups = order.reshape(len(order), SUPERCHAINS, -1)
        nested = moments.nested_scale_reduction(xp, pooled, groups, draws)
    sd = pooled.spread * moments.bessel(1.0 * count * draws) ** 0.5
    size = unknown
    if count >= MANY_CHAINS:
        size = moments.size_from_chain_means(xp, pooled.means, pooled.variances, draws)
    rhat = moments.scale_reduction(xp, pooled.means, pooled.variances, draws)
    return Statistics(
        mean=pooled.mean,
        sd=sd,
        mcse=sd / xp.sqrt(size),
        ess_bulk=size,
        ess_tail=size,
        rhat=xp.where(draws >= series.FEWEST_DRAWS, rhat, xp.nan),
        nested_rhat=nested,
        kurtosis=unknown,
        tail_width=unknown,
        tail_growth=unknown,
        quantiles=xp.stack([unknown] * 3),
        chain_mean=chains.origin + chains.offset,
        chain_sd=chains.spread * moments.bessel(draws) ** 0.5,
    )


def _statistics(backend: Backend, draws: Array, anchor: Array | None) -> Statistics:
    xp = backend.xp
    chains, count, _ = draws.shape
    whole = from_moments(xp, moments.chain_moments(backend, draws), count, anchor)

    budget = RANKED_VALUES
    if chains >= MANY_CHAINS:
        budget = min(budget, max(_RANKED_IN_ALL // draws.shape[2], _FEWEST_RANKED_VALUES))
    ranked = min(chains, max(_FEWEST_RANKED_CHAINS, budget // count))
    chosen = np.linspace(0, chains - 1, ranked).round().astype(int) if ranked < chains else ...
    rhat, sizes, shape, quantiles = backend.by_quantity(_from_ranks, draws[chosen])
    finite = xp.isfinite(whole.mean)
    rhat = xp.where(finite, rhat, xp.nan)
    mean_size, bulk, *tails = xp.where(finite, sizes.T * (chains / ranked), xp.nan)
    if ranked < chains:
        rhat = xp.fmax(rhat, whole.rhat)
        mean_size = xp.fmin(mean_size, whole.ess_bulk)
        bulk = xp.where(xp.isnan(bulk), mean_size, bulk)  # A rare event can miss the subset.
    split = count - count % 2 if count >= series.FEWEST_DRAWS else count
    tail = series.tail_size(xp, xp.stack(tails), float(chains * split))
    tail = xp.where(xp.isnan(bulk), xp.nan, tail)
    kurtosis, tail_width, tail_growth = xp.where(finite, shape.T, xp.nan)
    return whole._replace(
        mcse=whole.sd / xp.sqrt(mean_size),
        ess_bulk=bulk,
        ess_tail=tail,
        rhat=rhat,
        kurtosis=kurtosis,
        tail_width=tail_width,
        tail_growth=tail_growth,
        quantiles=xp.where(finite, quantiles.T, xp.nan),
    )


def _without_ranks(backend: Backend, draws: Array, anchor: Array | None) -> Statistics:
    xp = backend.xp
    chains, count, _ = draws.shape
    whole = from_moments(xp, moments.chain_moments(backend, draws), count, anchor)
    if count < series.FEWEST_DRAWS:
        return whole

    def of_block(block: Array) -> tuple[Array, Array | None]:
        stored = Stored(backend, backend.rows(block))
        return stored.unranked_rhat(), stored.ess_mean() if chains < MANY_CHAINS else None

    rhat, size = backend.in_blocks(of_block, draws, 2)
    size = whole.ess_bulk if size is None else size
    return whole._replace(mcse=whole.sd / xp.sqrt(size), ess_bulk=size, ess_tail=size, rhat=rhat)


def _from_ranks(backend: Backend, rows: Array) -> tuple[Array, ...]:
    """R-hat; sample sizes of the mean, the bulk and each tail; the tails' shape; quantiles."""
    xp, stored, (_, chains, count) = backend.xp, Stored(backend, rows), rows.shape
    unknown = xp.full(len(rows), xp.nan, rows.dtype)
    # One transform serves the four series.
    stack = xp.stack([stored.rescaled, stored.ranks[0], *stored.tail_indicators()], 1)
    rhat, ordered = stored.rhat() if stored.is_long_enough else unknown, stored.ordered
    if chains >= MANY_CHAINS and count < _SHORT_CHAIN:
        rejoined = stack.reshape(*stack.shape[:2], chains, math.prod(stack.shape[2:]) // chains)
        means, variances = moments.mean_and_variance(backend, rejoined)
        sizes = moments.size_from_chain_means(xp, means, variances, count)
    elif stored.is_long_enough:
        sizes = series.effective_size(backend, stack)
    else:
        sizes = xp.stack([unknown] * 4, 1)
    low, high = series.TAILS
    quantiles = xp.stack([series.quantile(ordered, p) for p in (low, 0.5, high)], 1)
    w50, w90, w98 = (
        series.quantile(ordered, 1 - p) - series.quantile(ordered, p) for p in (0.25, 0.05, 0.01)
    )
    kurtosis = moments.kurtosis(backend, series.flatten(stack[:, 0]))
    return rhat, sizes, xp.stack([kurtosis, w98 / w50, (w98 - w90) / (w90 - w50)], 1), quantiles
