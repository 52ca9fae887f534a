"""Statistics of a run in constant memory, for draws that are not kept.

Each chain is cut into a fixed number of consecutive batches, of which only the mean and spread
remain. Sums are compensated, so that float32 stays accurate over billions of draws.
"""

from types import ModuleType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jmcmc.diagnostics import moments, series, summary
from jmcmc.diagnostics.backend import Array, Backend, dispatch

# Batch means need about 30 (Schmeiser 1982).
_BATCHES = 32
_CHAINS_AS_BATCHES = 256  # From here on the chains' own means give the error, to within 5%.


class _Open(NamedTuple):
    """The batch being filled, shaped (chain, quantity). Each sum is a (value, lost) pair."""

    total: tuple[Array, Array]
    squares: tuple[Array, Array]  # about the batch's mean, in units of `unit` squared
    unit: Array


class Running(NamedTuple):
    """What is remembered of the draws so far."""

    sizes: Array  # (batch,): how many draws each will hold
    counts: Array  # (batch,): how many it holds
    origin: Array  # (chain, quantity): the first draw
    offsets: Array  # (batch, chain, quantity): means, less the origin
    spreads: Array  # (batch, chain, quantity)
    open: _Open


def start(chains: int, quantities: int, dtype: DTypeLike, total_draws: int) -> Running:
    """Nothing seen yet, of `total_draws` draws a chain."""
    if not 0 < total_draws < 2**32 - 1:
        raise ValueError(f"total_draws must be from 1 to {2**32 - 2}, but got {total_draws}.")
    batches = 2 if chains >= _CHAINS_AS_BATCHES else min(_BATCHES, total_draws // 2 * 2 or 2)
    sizes = np.diff(-(-np.arange(batches + 1) * total_draws // batches)).astype(np.int32)

    def zeros(*leading: int) -> Array:
        return np.zeros((*leading, chains, quantities), jnp.promote_types(dtype, jnp.float32))

    empty = _Open((zeros(), zeros()), (zeros(), zeros()), zeros())
    return Running(sizes, np.zeros_like(sizes), zeros(), zeros(batches), zeros(batches), empty)


@jax.jit
def update(running: Running, chunk: Array, count: ArrayLike, lost: Array = None) -> Running:
    """Take in the first `count` draws of `chunk`, shaped (chain, draw, quantity).

    `lost`, of the same shape, is what rounding the draws to floats took from them.
    """
    if chunk.ndim != 3 or chunk.shape[::2] != running.origin.shape:
        raise ValueError(
            f"chunk must have shape (chain, draw, quantity) with (chain, quantity) = "
            f"{running.origin.shape}, as given to start, but got {chunk.shape}."
        )
    capacity, dtype = chunk.shape[1], running.origin.dtype
    count = jnp.minimum(jnp.asarray(count, jnp.int32), capacity)
    origin = jnp.where(running.counts[0] == 0, chunk[:, 0].astype(dtype), running.origin)
    # A window never crosses the end of a batch. At this width, at most half the work is masked.
    width = min(capacity, max(16, -(-capacity // len(running.sizes))))

    def take_window(loop: tuple[Array, Running]) -> tuple[Array, Running]:
        done, running = loop
        room = running.sizes - running.counts
        batch = jnp.argmax(room > 0)
        taken = jnp.minimum(jnp.minimum(room[batch], width), count - done)
        first = jnp.minimum(done, capacity - width)
        index = first + jnp.arange(width)
        valid = ((index >= done) & (index < done + taken))[:, None, None]

        def rows(array: Array) -> Array:
            part = jax.lax.dynamic_slice_in_dim(array, first, width, axis=1)
            return jnp.swapaxes(part, 0, 1).astype(dtype)

        window = rows(chunk) - origin + (0 if lost is None else rows(lost))
        return done + taken, _merge(running, batch, window, valid, taken)

    def unfinished(loop: tuple[Array, Running]) -> Array:
        done, running = loop
        return (done < count) & (running.counts < running.sizes).any()

    loop = (jnp.int32(0), running._replace(origin=origin))
    return jax.lax.while_loop(unfinished, take_window, loop)[1]


def statistics(running: Running, anchor: ArrayLike | None = None) -> summary.Statistics:
    """As `diagnostics.statistics`, but not by ranks: no quantiles, and `ess_tail` is `ess_bulk`.

    Before all the draws are in, the moments are those so far. With under 256 chains R-hat, sample
    sizes and the standard error are then NaN, unless you `resize` to the draws so far.
    """
    return dispatch(_statistics, running, summary.as_anchor(anchor, running.origin.shape))


def resize(running: Running, total_draws: int) -> Running:
    """The same draws, of a run that is to end after `total_draws` instead. Needs real values."""
    if total_draws == np.asarray(running.sizes).sum():
        return running
    old = jax.device_get(running)
    ends = np.cumsum(old.counts, dtype=np.int64)
    if total_draws < ends[-1]:
        raise ValueError(f"total_draws is {total_draws}, but {ends[-1]} draws are in already.")
    chains, quantities = old.origin.shape
    fresh = start(chains, quantities, old.origin.dtype, total_draws)
    # Batches can be joined but not split, so each new end moves to the nearest old one. A last
    # batch much shorter than the others would be mistaken for poor mixing.
    cuts = np.append(0, ends[(old.counts == old.sizes) & (total_draws - ends >= old.sizes / 2)])
    wanted = np.cumsum(fresh.sizes, dtype=np.int64)
    nearest = cuts[abs(cuts[:, None] - wanted).argmin(0)]
    edges = np.unique([0, *np.where(wanted < ends[-1], nearest, wanted)])
    if len(edges) < 3:
        return running  # With no two halves to compare, it stays a run that is not complete.

    counts = np.diff(np.minimum(edges, ends[-1]))
    offsets, spreads = np.zeros((2, len(counts), *old.origin.shape), old.origin.dtype)
    homes = np.searchsorted(edges, ends) - 1
    for batch in np.flatnonzero(counts):
        joined = (homes == batch) & (old.counts > 0)
        parts = old.offsets[joined], old.spreads[joined], old.counts[joined].astype(offsets.dtype)
        with np.errstate(all="ignore"):
            offsets[batch], spreads[batch] = _combine(np, *parts)
    last, nothing = max(homes[-1], 0), fresh.origin
    count = offsets.dtype.type(counts[last])
    total, squares = offsets[last] * count, np.sign(spreads[last]) * count
    still_open = _Open((total, nothing), (squares, nothing), unit=spreads[last])
    sizes = np.diff(edges).astype(np.int32)
    return Running(sizes, counts.astype(np.int32), old.origin, offsets, spreads, still_open)


def _add(pair: tuple[Array, Array], term: Array) -> tuple[Array, Array]:
    """Kahan's compensated sum."""
    value, lost = pair
    term = term + lost
    total = value + term
    return total, term - (total - value)


def _merge(running: Running, batch: Array, window: Array, valid: Array, taken: Array) -> Running:
    """Add the valid rows of `window` to `batch`, by the formula of Chan, Golub and LeVeque."""
    before, added = running.counts[batch].astype(window.dtype), taken.astype(window.dtype)
    old = jax.tree.map(lambda part: jnp.where(before == 0, 0, part), running.open)
    window = jnp.where(valid, window, 0)
    largest = jnp.maximum(old.unit, abs(window).max(0))
    unit = jnp.where(largest == 0, 1, largest)
    shrink = jnp.where(largest == old.unit, 1, (old.unit / unit) ** 2)

    total = window.sum(0)
    mean = total / added
    jump = (mean - old.total[0] / jnp.maximum(before, 1)) / unit
    within = (jnp.where(valid, (window - mean) / unit, 0) ** 2).sum(0)
    between = jump**2 * (before * added / (before + added))
    squares = _add((old.squares[0] * shrink, old.squares[1] * shrink), within + between)
    new = _Open(_add(old.total, total), squares, largest)
    return running._replace(
        counts=running.counts.at[batch].add(taken),
        offsets=running.offsets.at[batch].set(new.total[0] / (before + added)),
        spreads=running.spreads.at[batch].set(unit * jnp.sqrt(squares[0] / (before + added))),
        open=new,
    )


def _combine(xp: ModuleType, offsets: Array, spreads: Array, counts: Array) -> tuple[Array, Array]:
    """The offset and spread of consecutive batches taken together."""
    parts = moments.Moments(xp.zeros_like(offsets), offsets, spreads)
    pooled = moments.pool(xp, parts, counts / counts.mean())
    return pooled.mean, pooled.spread


def _statistics(backend: Backend, running: Running, anchor: Array | None) -> summary.Statistics:
    xp, origin = backend.xp, running.origin
    batches, chains, _ = running.offsets.shape
    counts = running.counts.astype(origin.dtype)
    draws = counts.sum()
    parts = (running.offsets, running.spreads, counts)
    whole = summary.from_moments(xp, moments.Moments(origin, *_combine(xp, *parts)), draws, anchor)

    early, late = (
        moments.Moments(origin, *_combine(xp, *(part[half] for part in parts)))
        for half in (slice(batches // 2), slice(batches // 2, None))
    )
    halves = moments.pool(xp, moments.Moments(*map(xp.concatenate, zip(early, late, strict=True))))
    rhat = moments.scale_reduction(xp, halves.means, halves.variances, draws / 2)

    size = whole.ess_bulk
    if batches == _BATCHES or (chains < summary.MANY_CHAINS and batches >= series.FEWEST_DRAWS):
        # Batches may be shorter than the chain's memory, so allow for their own correlation.
        means = ((origin - origin[0] + running.offsets) / whole.sd).T
        independent = series.effective_size(backend, series.split(xp, means))
        # Noise alone makes batches look anticorrelated, which would understate the error.
        independent = xp.minimum(independent, chains * batches)
        total = chains * draws
        size = xp.minimum(independent / series.flatten(means).var(-1), total * xp.log10(total))
    complete = (running.counts == running.sizes).all()
    by_chain = chains >= _CHAINS_AS_BATCHES
    size = xp.where(complete | by_chain, size, xp.nan)
    rhat = xp.where(complete, rhat, whole.rhat if by_chain else xp.nan)
    rhat = xp.where(draws >= series.FEWEST_DRAWS, rhat, xp.nan)
    whole = whole._replace(mcse=whole.sd / xp.sqrt(size), ess_bulk=size, ess_tail=size, rhat=rhat)
    if batches < _BATCHES:
        return whole
    # The kurtosis at which so many independent draws would leave the variance this uncertain.
    centred = (origin - origin[0] + running.offsets) / whole.sd
    squares = (centred - centred.mean((0, 1))) ** 2 + (running.spreads / whole.sd) ** 2
    return whole._replace(kurtosis=1 + squares.var((0, 1)) * size / (batches * chains))
