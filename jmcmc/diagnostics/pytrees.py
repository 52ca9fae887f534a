"""The statistics of a pytree of draws. Those in memory are ranked, and all others are streamed."""

import functools
import math
from concurrent.futures import Future
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmcmc.core import background
from jmcmc.core.target import float_dtype
from jmcmc.diagnostics import running as sums
from jmcmc.diagnostics import summary
from jmcmc.diagnostics.backend import difference, is_wide_integer
from jmcmc.pytree import PyTree, namespace, on_host

# Leaves of more values than this are summarised where they lie, and not copied side by side.
_JOINED_VALUES = 1 << 22
_JOINED_ON_ACCELERATOR = 1 << 28
# Of draws on disk, how many values are read at a time, and how many are held for quantiles.
_READ_VALUES = 1 << 21
_HELD_VALUES = 1 << 22
_FEWEST_FOR_QUANTILES = 400


# Running statistics can be many times the size of a chunk, so they are changed in place.
@functools.partial(jax.jit, donate_argnums=0)
def absorb(running: sums.Running, records: PyTree, count: Any) -> sums.Running:
    """Take in the first `count` draws of `records`."""
    leaves, dtype = jax.tree.leaves(records), running.origin.dtype

    def lost_from(x: jax.Array) -> jax.Array:
        if not is_wide_integer(x):
            return jnp.zeros(x.shape, dtype)
        return difference(jnp, x, x.astype(dtype).astype(x.dtype), dtype)

    lost = (
        side_by_side(list(map(lost_from, leaves)), 2) if any(map(is_wide_integer, leaves)) else None
    )
    return sums.update(running, side_by_side(leaves, 2), count, lost)


def statistics(
    draws: PyTree, running: sums.Running | None, anchor: PyTree = None, ranked: bool = True
) -> summary.Statistics:
    """Of every recorded quantity. `anchor` is a record from well before the first."""
    leaves = jax.tree.leaves(draws)
    if running is not None:
        return sums.statistics(running, anchor and side_by_side(anchor, 1))
    if not isinstance(leaves[0], jax.Array | np.ndarray):
        return _in_one_pass(leaves, anchor and side_by_side(anchor, 1))
    if not any(map(is_wide_integer, leaves)):
        return _in_memory(leaves, anchor, ranked)
    is_host = all(map(on_host, leaves))
    origin, leaves = (
        _centred(np, list(map(np.asarray, leaves))) if is_host else _centred_by_xla(jnp, leaves)
    )
    found = _in_memory(leaves, anchor, ranked)
    located = ("mean", "quantiles", "chain_mean")
    return found._replace(**{name: getattr(found, name) + origin for name in located})


def _centred(xp: ModuleType, leaves: list[Any]) -> tuple[Any, list[Any]]:
    """Each quantity's origin, and the leaves less theirs: for wide integers, their first draw."""
    dtype = float_dtype(leaves)
    origins = [
        x[0, 0].astype(dtype) if is_wide_integer(x) else xp.zeros(x.shape[2:], dtype)
        for x in leaves
    ]
    centred = [difference(xp, x, x[:1, :1], dtype) if is_wide_integer(x) else x for x in leaves]
    return xp.concatenate([origin.ravel() for origin in origins]), centred


_centred_by_xla = jax.jit(_centred, static_argnums=0)


def _in_memory(leaves: list[Any], anchor: PyTree, ranked: bool) -> summary.Statistics:
    anchors = jax.tree.leaves(anchor) or [None] * len(leaves)
    most = _JOINED_VALUES if jax.default_backend() == "cpu" else _JOINED_ON_ACCELERATOR
    large = [leaf.size > most for leaf in leaves]
    groups: list[list[int]] = []
    for number in range(len(leaves)):
        if not groups or large[number] or large[number - 1]:
            groups.append([])
        groups[-1].append(number)
    parts = [
        summary.statistics(
            side_by_side([leaves[n] for n in group], 2),
            anchor and side_by_side([anchors[n] for n in group], 1),
            ranked=ranked,
        )
        for group in groups
        if any(leaves[n].size for n in group)
    ]
    if len(parts) == 1:
        return parts[0]
    xp = namespace(parts)
    return jax.tree.map(lambda *columns: xp.concatenate(columns, -1), *parts)


def _in_one_pass(leaves: list[Any], anchor: Any) -> summary.Statistics:
    """Running statistics of draws on disk, with the quantiles of as many as can be held."""
    chains, count = leaves[0].shape[:2]
    row = sum(leaf.size for leaf in leaves) // count
    rows, stride = max(_READ_VALUES // row, 1), math.ceil(row * count / _HELD_VALUES)
    dtype = float_dtype(leaves)
    running = sums.start(chains, row // chains, dtype, count)
    blocks = [np.zeros((chains, rows, *leaf.shape[2:]), leaf.dtype) for leaf in leaves]
    held = np.zeros((row // chains, chains, math.ceil(count / stride)), dtype)
    for first in range(0, count, rows):
        taken = min(rows, count - first)
        for block, leaf in zip(blocks, leaves, strict=True):
            block[:, :taken] = leaf[:, first : first + taken]
        running = jax.block_until_ready(absorb(running, blocks, taken))
        if (offset := -first % stride) < taken:
            spaced = side_by_side([block[:, offset:taken:stride] for block in blocks], 2)
            held[..., math.ceil(first / stride) :][..., : spaced.shape[1]] = spaced.transpose(
                2, 0, 1
            )
    found = jax.device_get(sums.statistics(running, anchor))
    if held[0].size < _FEWEST_FOR_QUANTILES:
        return found
    held = held.reshape(len(held), -1)
    quantiles = np.quantile(held, (0.05, 0.5, 0.95), 1, overwrite_input=True)
    return found._replace(quantiles=quantiles.astype(dtype))


def side_by_side(tree: PyTree, leading: int) -> Any:
    """All the leaves as one float array, with every axis past the `leading` ones flattened."""
    leaves, dtype = jax.tree.leaves(tree), float_dtype(tree)
    if not all(map(on_host, leaves)):
        return _joined(leaves, leading, dtype)
    flat = [np.asarray(x, dtype).reshape(*x.shape[:leading], -1) for x in leaves if x.size]
    return flat[0] if len(flat) == 1 else np.concatenate(flat, -1)


@functools.partial(jax.jit, static_argnames=("leading", "dtype"))
def _joined(leaves: list[jax.Array], leading: int, dtype: DTypeLike) -> jax.Array:
    flat = [x.astype(dtype).reshape(*x.shape[:leading], -1) for x in leaves if x.size]
    return jnp.concatenate(flat, -1)


@functools.lru_cache(maxsize=64)
def compile_ahead(shape: tuple[int, int, int], dtype: DTypeLike, x64: bool, ranked: bool) -> Future:
    """Compile the statistics of (chain, draw, quantity) while other programs compile.

    It is for accelerators, where they take longer to compile than the sampler does.
    """

    def on_zeros() -> None:
        if math.prod(shape) <= _JOINED_ON_ACCELERATOR:
            with jax.enable_x64(x64):
                anchor = jnp.zeros(shape[::2], dtype) if shape[0] >= summary.MANY_CHAINS else None
                summary.statistics(jnp.zeros(shape, dtype), anchor, ranked=ranked)

    return background.start(on_zeros)
