"""Graphs given by their edges, with the tables that let a sweep update many sites at once."""

from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jmcmc.core import settings
from jmcmc.core.colouring import colour
from jmcmc.pytree import Array, as_array, namespace
from jmcmc.spins import colouring as colourings
from jmcmc.spins.graphs import Graph, look_up, on_device, whole_numbers

# One more row costs about as much as updating this many more sites.
_CPU_ROW_OVERHEAD, _ACCELERATOR_ROW_OVERHEAD = 8, 1024
_VECTOR = 16
# How much padding is better than a longer program: so many neighbours, and a share of them all.
_FREE_PADDING, _PADDING_SHARE = 2048, 0.06
_MOST_CLASSES = 8
# How many sites with no edge a graph may have, and how many of them need not be asked for.
_MOST_ISOLATED, _MOST_IMPLIED = 2**24, 2**20


class Batches(NamedTuple):
    """Sites of similar degree, in rows of one colour. Each entry of each row has a slot.

    Attributes:
        sites: the site in each slot, with axes (row, entry). Padding holds site 0.
        neighbours: their neighbours' slots, with axes (row, neighbour, entry).
        edges: the edges to those, or the number of edges as padding.
    """

    sites: Any
    neighbours: Any
    edges: Array


class Network(Graph):
    """`weights` are the entries of the matrix that it came from, unless those were all 1."""

    pairs: Any
    weights: Any
    colours: Any
    slots: Any
    batches: tuple[Batches, ...]

    def __repr__(self) -> str:
        return f"graph({self.sites} sites, {self.edge_count} edges)"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.slots.shape[-1:]

    @property
    def edge_count(self) -> int:
        return self.pairs.shape[-1]

    @property
    def edges(self) -> Any:
        return namespace(self.pairs).asarray(self.pairs).T

    @property
    def colouring(self) -> Any:
        return self.colours

    def ends(self, values: jax.Array) -> list[tuple[jax.Array, jax.Array]]:
        return [(look_up(values, self.pairs[0]), look_up(values, self.pairs[1]))]

    def grouped(self, coupling: ArrayLike) -> list[Any]:
        return [coupling]

    def couplings(self, coupling: Any) -> Any:
        if self.weights is None:
            return super().couplings(coupling)
        if coupling.ndim:
            raise ValueError(
                "This graph's matrix already holds a coupling for each edge, so coupling must be "
                "one number, which multiplies them. To give your own, build it from matrix != 0."
            )
        with jax.ensure_compile_time_eval():
            return coupling * self.weights


def graph(edges: Array, sites: int | None = None, *, colouring: Any = None) -> Network:
    """Any graph. Spins on it are a vector, with one entry for each site.

    Args:
        edges: pairs of sites, numbered from 0, with each edge once. Or a SciPy sparse matrix that
            is symmetric or triangular, whose entries multiply a model's coupling.
        sites: how many there are, if the last ones have no edge.
        colouring: your own colour for each site. It is checked.

    >>> graph([(0, 1), (1, 2), (2, 0)]).colouring.tolist()
    [0, 1, 2]
    """
    weights, least, is_stated = None, 0, sites is not None or hasattr(edges, "tocoo")
    if hasattr(edges, "tocoo"):
        least = edges.shape[0]
        edges, weights = _from_matrix(edges.tocoo())
    pairs = _checked_pairs(edges)
    least = max(least, int(pairs.max(initial=0)) + 1)
    sites = least if sites is None else settings.whole(sites, "sites", least=least)
    _refuse_mostly_empty(sites, pairs, is_stated)
    if colouring is None:
        colours = colour(sites, pairs)
    else:
        colours = colourings.checked(colouring, (sites,), pairs)
    arrays = pairs.T.astype(np.int32), weights, colours, *_schedule(pairs, colours)
    return Network(*on_device(arrays))


def _from_matrix(matrix: Any) -> tuple[np.ndarray, np.ndarray | None]:
    if len(matrix.shape) != 2 or matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"A graph's matrix must be square, but got shape {matrix.shape}.")
    if not np.isfinite(matrix.data).all():
        raise ValueError("A graph's matrix must be finite, but holds NaN or infinity.")
    stored, above = matrix.data != 0, matrix.row <= matrix.col
    if (stored & (matrix.row < matrix.col)).any() and (stored & ~above).any():
        if (matrix != matrix.T).nnz:
            raise ValueError(
                "A graph's matrix must be symmetric or triangular, and this is neither. "
                "Symmetrise it with (matrix + matrix.T) / 2."
            )
        stored &= above
    pairs = np.sort(np.stack([matrix.row, matrix.col], 1)[stored])
    order = np.lexsort(pairs.T[::-1])
    weights = as_array(matrix.data[stored][order], "A graph's matrix")
    return pairs[order], None if (weights == 1).all() else weights


def _checked_pairs(edges: Array) -> np.ndarray:
    pairs = whole_numbers(sorted(edges) if isinstance(edges, set) else edges, "edges")
    pairs = pairs.reshape(0, 2) if pairs.shape == (0,) else pairs
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise ValueError(
            f"edges must be pairs of sites, shape (edges, 2), but got shape {pairs.shape}. For an "
            "adjacency matrix pass scipy.sparse.coo_array(matrix)."
        )
    if pairs.size and not 0 <= pairs.min() <= pairs.max() < 2**31 - 1:
        raise ValueError(
            f"Sites are numbered from 0 in 32 bits, but edges has {pairs.min()} to {pairs.max()}."
        )
    if (loops := pairs[pairs[:, 0] == pairs[:, 1]]).size:
        raise ValueError(f"Site {loops[0, 0]} has a self-loop. Remove it: it adds only a constant.")
    codes = np.sort(pairs.min(1) << 32 | pairs.max(1))
    if (repeats := codes[1:][codes[1:] == codes[:-1]]).size:
        raise ValueError(
            f"The edge {divmod(int(repeats[0]), 2**32)} is a duplicate. Give each edge once, in "
            "either direction, with the sum of its couplings."
        )
    return pairs


def _refuse_mostly_empty(sites: int, pairs: np.ndarray, is_stated: bool) -> None:
    """Every site takes memory and time, so identifiers in place of indices would exhaust both."""
    isolated = sites - pairs.size
    if isolated > (_MOST_ISOLATED if is_stated else _MOST_IMPLIED):
        meant = f" If they are meant, pass sites={sites}." if isolated <= _MOST_ISOLATED else ""
        raise ValueError(
            f"Sites are numbered from 0, so this graph has {sites:,}, of which {isolated:,} or "
            f"more have no edge.{meant} To turn identifiers into indices, use "
            "np.unique(edges, return_inverse=True)[1]."
        )


def _schedule(pairs: np.ndarray, colours: np.ndarray) -> tuple[np.ndarray, tuple[Batches, ...]]:
    """Each site's slot, and the batches."""
    degrees = np.bincount(pairs.ravel(), minlength=len(colours))
    classes = _degree_classes(degrees)
    groups = [_rows(np.flatnonzero(classes == c), colours) for c in np.unique(classes)]
    order = np.concatenate([rows.ravel() for rows in groups])
    slots = np.zeros(len(colours), np.int32)
    slots[order[order >= 0]] = np.flatnonzero(order >= 0)

    # Entry 2e + k of the flattened pairs is end k of edge e. The extra last edge is padding.
    by_site = np.append(np.argsort(pairs.ravel(), kind="stable"), pairs.size)
    firsts, end_slots = np.cumsum(degrees) - degrees, np.append(slots[pairs.ravel()], [0, 0])
    batches = []
    for rows in groups:
        counts = np.where(rows >= 0, degrees[rows], 0)[:, None]
        rank = np.arange(max(counts.max(), 1))[:, None]
        ends = by_site[np.where(rank < counts, firsts[rows][:, None] + rank, -1)]
        tables = np.maximum(rows, 0), end_slots[ends ^ 1], ends // 2
        batches.append(Batches(*(table.astype(np.int32) for table in tables)))
    return slots, tuple(batches)


def _degree_classes(degrees: np.ndarray) -> np.ndarray:
    """Sites are padded to the largest degree in their class. Split where that wastes most."""
    values, counts = np.unique(degrees, return_counts=True)
    tops, affordable = [values[-1]], _FREE_PADDING + _PADDING_SHARE * degrees.sum()
    below = np.cumsum(counts)
    while len(tops) < _MOST_CLASSES:
        padding = np.array(tops)[np.searchsorted(tops, values)] - values
        if padding @ counts <= affordable:
            break
        earlier = np.maximum.accumulate(np.where(padding == 0, below, 0))
        tops = sorted([*tops, values[np.argmax(padding * (below - earlier))]])
    return np.searchsorted(tops, degrees)


def _rows(sites: np.ndarray, colours: np.ndarray) -> np.ndarray:
    """`sites` in rows of one colour, padded with -1, at the width that costs least."""
    sites = sites[np.argsort(colours[sites], kind="stable")]
    counts = np.unique(colours[sites], return_counts=True)[1]
    widths = -(-counts.max() // np.unique(np.geomspace(1, counts.max(), 64).astype(int)))
    widths = np.where(widths > _VECTOR, widths + -widths % _VECTOR, widths)
    overhead = _CPU_ROW_OVERHEAD if jax.default_backend() == "cpu" else _ACCELERATOR_ROW_OVERHEAD
    width = min(widths, key=lambda width: (-(-counts // width)).sum() * (width + overhead))
    parts = np.split(sites, np.cumsum(counts)[:-1])
    padded = [np.pad(part, (0, -len(part) % width), constant_values=-1) for part in parts]
    return np.concatenate(padded).reshape(-1, width)
