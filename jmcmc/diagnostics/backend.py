"""Where diagnostics run: in NumPy for arrays in host memory, and in JAX otherwise.

NumPy sorts many times faster than XLA does on a CPU, and has nothing to compile, so there even
traced draws are handed to it. The formulas are written once, against `backend.xp`. This file holds
the few operations that the two spell apart.
"""

import functools
import os
from collections.abc import Callable
from statistics import NormalDist
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jmcmc.core import background
from jmcmc.pytree import on_host
from jmcmc.tracing.scans import stable_scan

Array = Any  # NumPy's or JAX's
Formula = Callable[["Backend", Array], Any]
_BLOCKS_WORTH_THREADS = 6


class NumpyBackend:
    """NumPy, on blocks that stay in the processor's cache."""

    xp: ModuleType = np
    block_values = 2**16

    def sort(self, rows: Array) -> tuple[Array, Array]:
        """Each row in order, and the permutation that `unsort` undoes."""
        if rows.dtype == np.float32 and rows.size < 2**32:
            # Sorting integers that hold a value above its index is thrice as fast as argsort.
            bits = rows.view(np.int32)
            order = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64) << 32
            order |= np.arange(rows.size).reshape(rows.shape)
            order.sort()
            order &= 0xFFFFFFFF
        else:
            order = np.argsort(rows) + np.arange(0, rows.size, rows.shape[-1])[:, None]
        return rows.take(order), order

    def unsort(self, ordered: Array, order: Array) -> Array:
        rows = np.empty(ordered.size, ordered.dtype)
        rows[order.ravel()] = ordered.ravel()
        return rows.reshape(ordered.shape)

    def normal_scores(self, starts: Array, dtype: Any) -> Array:
        """Scores for sorted rows in which `starts` marks the first of each run of equal values."""
        size = starts.shape[-1]
        table = _score_table(size, dtype)
        scores = np.tile(table[::2], len(starts))
        # Only ties need more work. Each stretch of them has its first value just before it.
        tied = ~starts.ravel()
        edges = np.flatnonzero(np.append(tied[1:], False) != tied)
        first, last = edges[::2], edges[1::2]
        shared = table.take(first + last - first // size * (2 * size))
        scores[first] = shared
        scores[np.flatnonzero(tied)] = shared.repeat(last - first)
        return scores.reshape(starts.shape)

    def lagged_products(self, series: Array, lags: int) -> Array:
        """For each of a few lags, the products of (..., chain, draw) with itself, summed."""
        *leading, chains, draws = series.shape
        size = chains * (draws + lags)
        padded = np.zeros((*leading, size + lags - 1), series.dtype)
        padded[..., :size].reshape(*leading, chains, -1)[..., :draws] = series
        later = np.lib.stride_tricks.sliding_window_view(padded, size, axis=-1)
        return np.vecdot(later[..., :1, :], later)

    def power_spectrum(self, series: Array, length: int) -> Array:
        """The squared unitary transform of (..., chain, draw), padded, and summed over chains."""
        # NumPy's transform is vectorised only when it is given a norm and has no padding to do.
        padded = np.zeros((*series.shape[:-1], length), series.dtype)
        padded[..., : series.shape[-1]] = series
        parts = np.fft.rfft(padded, norm="ortho").view(series.dtype)
        squares = np.einsum("...cf,...cf->...f", parts, parts)
        return squares[..., ::2] + squares[..., 1::2]

    def sum_of_squares(self, rows: Array) -> Array:
        return np.vecdot(rows, rows)

    def running_minimum(self, rows: Array) -> Array:
        return np.minimum.accumulate(rows, axis=-1)

    def rows(self, draws: Array) -> Array:
        """(chain, draw, quantity) as floating-point (quantity, chain, draw)."""
        dtype = np.promote_types(draws.dtype, np.float32)
        return np.ascontiguousarray(draws.transpose(2, 0, 1), dtype)

    def in_blocks(
        self, function: Callable[[Array], Any], array: Array, axis: int, width: int = 0
    ) -> Any:
        """Apply `function` to slices along `axis`, and join its results along their first axis.

        The slices are `width` wide, or by default hold about `block_values` values. Those of a
        large array hold more, so that threads wait less for the interpreter.
        """
        values = min(max(array.size // 16, self.block_values), 4 * self.block_values)
        width = width or _block_width(array, axis, values)
        blocks = np.split(array, range(width, array.shape[axis], width), axis)
        if len(blocks) == 1:
            return function(array)

        @np.errstate(all="ignore")
        def work(numbers: Array) -> list[Any]:
            return [function(blocks[number]) for number in numbers]

        # NumPy lets go of the interpreter.
        threads = (os.cpu_count() or 1) if len(blocks) >= _BLOCKS_WORTH_THREADS else 1
        own, *others = np.array_split(np.arange(len(blocks)), min(threads, len(blocks)))
        started = [background.start(functools.partial(work, numbers)) for numbers in others]
        results = work(own) + [result for future in started for result in future.result()]
        return jax.tree.map(lambda *parts: np.concatenate(parts), *results)

    def by_quantity(self, formula: Formula, draws: Array) -> Any:
        """Apply `formula` to the `rows` of `draws`. Its results lead with the quantity axis."""
        return self.in_blocks(lambda block: formula(self, self.rows(block)), draws, 2)


class Traced:
    """JAX, with the same methods as `NumpyBackend`."""

    xp: ModuleType = jnp
    block_values = 2**25

    def sort(self, rows: Array) -> tuple[Array, Array]:
        index = jax.lax.broadcasted_iota(jnp.int32, rows.shape, 1)
        return jax.lax.sort_key_val(rows, index, is_stable=False)

    def unsort(self, ordered: Array, order: Array) -> Array:
        row = jnp.arange(len(order))[:, None]
        return jnp.empty_like(ordered).at[row, order].set(ordered, unique_indices=True)

    def normal_scores(self, starts: Array, dtype: DTypeLike) -> Array:
        size = starts.shape[-1]
        index = jnp.arange(size)
        edges = jnp.stack([starts, jnp.roll(starts, -1, axis=-1)[:, ::-1]])
        first, from_end = jax.lax.cummax(jnp.where(edges, index, 0), axis=2)
        twice_rank = first + (size - 1 - from_end[:, ::-1])
        # Counting from the nearer tail keeps float32 accurate.
        side = twice_rank - (size - 1)
        from_tail = (size - 1 - abs(side)).astype(dtype) / 2
        return -jnp.sign(side) * jax.scipy.special.ndtri(_blom(from_tail, size))

    def power_spectrum(self, series: Array, length: int) -> Array:
        spectrum = jnp.fft.rfft(series, length, norm="ortho")
        return (spectrum.real**2 + spectrum.imag**2).sum(-2)

    def sum_of_squares(self, rows: Array) -> Array:
        return (rows * rows).sum(-1)  # A dot product would be rounded to TF32 on a GPU.

    def running_minimum(self, rows: Array) -> Array:
        return jax.lax.cummin(rows, axis=rows.ndim - 1)

    def rows(self, draws: Array) -> Array:
        return draws.transpose(2, 0, 1).astype(jnp.promote_types(draws.dtype, jnp.float32))

    def in_blocks(
        self, function: Callable[[Array], Any], array: Array, axis: int, width: int = 0
    ) -> Any:
        size, width = array.shape[axis], width or _block_width(array, axis, self.block_values)
        if width >= size:
            return function(array)
        # The last block overlaps the one before it, so that one program serves them all.
        results = jax.lax.map(
            lambda start: function(jax.lax.dynamic_slice_in_dim(array, start, width, axis)),
            jnp.arange(0, size, width),
        )
        wanted = np.arange(size)
        wanted[size - size % width :] += -size % width
        return jax.tree.map(lambda blocks: jax.lax.collapse(blocks, 0, 2)[wanted], results)

    def by_quantity(self, formula: Formula, draws: Array) -> Any:
        def in_xla(draws: Array) -> Any:
            return self.in_blocks(lambda block: formula(self, self.rows(block)), draws, 2)

        if jax.default_backend() != "cpu":
            return in_xla(draws)
        shapes = jax.eval_shape(in_xla, draws)
        in_numpy = jax.custom_jvp(functools.partial(_called_back, formula, shapes))
        in_numpy.defjvp(functools.partial(jax.jvp, in_xla))
        return in_numpy(draws.astype(jnp.promote_types(draws.dtype, jnp.float32)))


Backend = NumpyBackend | Traced
HOST, TRACED = NumpyBackend(), Traced()


@stable_scan()
def dispatch(function: Callable[..., Any], *arrays: Any) -> Any:
    """Call `function(backend, *arrays)` with the backend that suits where the arrays are."""
    if all(map(on_host, jax.tree.leaves(arrays))):
        with np.errstate(all="ignore"):
            return function(HOST, *jax.tree.map(np.asarray, arrays))
    return _compiled(function, *arrays)


def as_draws(draws: Any) -> Array:
    """`draws` as an array of real numbers with a chain axis and a draw axis."""
    if not isinstance(draws, jax.Array):
        traced = isinstance(draws, list | tuple) and not all(map(on_host, jax.tree.leaves(draws)))
        draws = jnp.asarray(draws) if traced else np.asarray(draws)
    if not any(jnp.issubdtype(draws.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(
            f"draws must be one array of real numbers, but got dtype {draws.dtype}. "
            "For a pytree of draws, use jax.tree.map."
        )
    if draws.ndim < 2 or 0 in draws.shape[:2]:
        raise ValueError(
            f"draws must have shape (chain, draw, ...) with at least one of each, but got "
            f"{draws.shape}. For a single chain, pass draws[None]."
        )
    return draws


def is_wide_integer(array: Array) -> bool:
    """Whether its dtype holds integers that float32 would round."""
    return array.dtype.kind in "iu" and array.dtype.itemsize >= 4


def difference(xp: ModuleType, integers: Array, origin: Array, dtype: DTypeLike) -> Array:
    """`integers - origin` as floats, subtracted before any rounding and with no overflow."""
    gap = xp.maximum(integers, origin) - xp.minimum(integers, origin)
    size = gap.view(f"uint{8 * gap.dtype.itemsize}").astype(dtype)
    return xp.where(integers < origin, -size, size)


def _called_back(formula: Formula, shapes: Any, draws: Array) -> Any:
    """`HOST.by_quantity` under a trace. Under `vmap` it is one call, with more quantities."""
    dtype = draws.dtype

    # Floats travel as 32-bit words, because the thread of a callback may not have x64 on.
    def call(words: Array) -> Any:
        draws = np.asarray(words).view(dtype)
        *batch, chains, count, quantities = draws.shape
        joined = np.moveaxis(draws, (-3, -2), (0, 1)).reshape(chains, count, -1)
        with np.errstate(all="ignore"):
            results = HOST.by_quantity(formula, joined)

        def packed(x: Array) -> Array:
            x = x.reshape(*batch, quantities, *x.shape[1:])
            return np.ascontiguousarray(x, dtype).view(np.uint32)

        return jax.tree.map(packed, results)

    words = jax.eval_shape(lambda tree: jax.tree.map(lambda x: x.view(np.uint32), tree), shapes)
    results = jax.pure_callback(call, words, draws.view(np.uint32), vmap_method="expand_dims")
    return jax.tree.map(lambda x: x.view(dtype), results)


@functools.partial(jax.jit, static_argnums=0)
def _compiled(function: Callable[..., Any], *arrays: Any) -> Any:
    return function(TRACED, *arrays)


def _block_width(array: Array, axis: int, values: int) -> int:
    return max(1, values * array.shape[axis] // max(1, array.size))


def _blom(rank: Array, size: int) -> Array:
    """Blom's (1958) probability for a rank counted from 0."""
    return (rank + 5 / 8) / (size + 1 / 4)


@functools.lru_cache(maxsize=2)
def _score_table(size: int, dtype: DTypeLike) -> Array:
    """The normal scores of ranks 0, 1/2, 1 .. size - 1. Importing SciPy would take longer."""
    lower = np.fromiter(map(NormalDist().inv_cdf, _blom(np.arange(size) / 2, size)), dtype, size)
    return np.concatenate([lower, -lower[-2::-1]])
