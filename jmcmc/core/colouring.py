"""Colour a graph, so that no edge joins two sites of one colour."""

import numpy as np


def colour(sites: int, edges: np.ndarray) -> np.ndarray:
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
