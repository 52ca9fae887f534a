"""Colour a graph's sites so that no edge joins two of one colour."""

from typing import Any

import numpy as np

from jmcmc.spins.graphs import whole_numbers


def derive(sites: int, edges: np.ndarray) -> np.ndarray:
    """Two colours if two are enough, and else Welsh and Powell's (1967) greedy colouring."""
    from scipy import sparse

    first, second = np.concatenate([edges, edges[:, ::-1]]).T
    adjacency = sparse.csr_array((np.ones(len(first), bool), (first, second)), (sites, sites))
    # A site and its twin in the double cover are connected only through an odd cycle.
    cover = sparse.block_array([[None, adjacency], [adjacency, None]])
    own, twin = sparse.csgraph.connected_components(cover, directed=False)[1].reshape(2, sites)
    if (own != twin).all():
        return (own > twin).astype(np.int32)
    colours, starts, neighbours = [-1] * sites, adjacency.indptr, adjacency.indices
    for site in np.argsort(-np.diff(starts), kind="stable").tolist():
        taken = {colours[other] for other in neighbours[starts[site] : starts[site + 1]].tolist()}
        colours[site] = min(set(range(len(taken) + 1)) - taken)
    return np.array(colours, np.int32)


def checked(colouring: Any, shape: tuple[int, ...], edges: np.ndarray) -> np.ndarray:
    """The user's colouring, renumbered from 0."""
    given = whole_numbers(colouring, "colouring")
    if given.shape != shape:
        raise ValueError(
            f"colouring must have one colour for each site, shape {shape}, but got {given.shape}."
        )
    first, second = given.ravel()[edges].T
    if (clashes := np.flatnonzero(first == second)).size:
        sites = edges[clashes[0]]
        raise ValueError(
            f"colouring gives the neighbours {sites[0]} and {sites[1]} the same colour, "
            f"{first[clashes[0]]}, so updating a colour at once would sample the wrong "
            f"distribution ({len(clashes)} edges clash). Leave it out to have one derived."
        )
    return np.unique(given, return_inverse=True)[1].reshape(shape).astype(np.int32)
