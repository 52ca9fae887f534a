"""Check a colouring that the user gives: no edge may join two sites of one colour."""

from typing import Any

import numpy as np

from jmcmc.spins.graphs import whole_numbers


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
