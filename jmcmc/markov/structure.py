"""What follows from which moves are possible: classes and periods."""

from typing import Any, NamedTuple

import numpy as np


class Classes(NamedTuple):
    """Communicating classes, numbered in the order of their first states."""

    classes: np.ndarray  # (state,): each state's class
    recurrent: np.ndarray  # (class,): whether nothing leaves it
    period: int  # the least common multiple of the recurrent classes' periods

    def members(self, recurrent_only: bool) -> list[np.ndarray]:
        """The states of each class."""
        order = np.argsort(self.classes, kind="stable")
        groups = np.split(order, np.bincount(self.classes).cumsum()[:-1])
        wanted = np.flatnonzero(self.recurrent | (not recurrent_only))
        return [groups[index] for index in wanted]


def analyse(matrix: Any) -> Classes:
    from scipy.sparse import csgraph, csr_array

    links = csr_array(matrix > 0)
    count, found = csgraph.connected_components(links, connection="strong")
    firsts = np.unique(found, return_index=True)[1]
    classes = np.argsort(np.argsort(firsts))[found]
    source, target = links.nonzero()
    recurrent = np.ones(count, bool)
    recurrent[classes[source[classes[source] != classes[target]]]] = False

    # A class's period divides the amount by which each move departs from the shortest paths.
    depth = distances(links, np.sort(firsts)[recurrent])
    inside = recurrent[classes[source]]
    source, target = source[inside], target[inside]
    periods = np.zeros(count, np.int64)
    np.gcd.at(periods, classes[source], (depth[source] + 1 - depth[target]).astype(np.int64))
    return Classes(classes, recurrent, np.lcm.reduce(np.unique(periods[recurrent]).astype(object)))


def distances(links: Any, sources: np.ndarray) -> np.ndarray:
    """The fewest moves from any of `sources` to each state; infinite where there is no way."""
    from scipy.sparse import csgraph

    return csgraph.dijkstra(links, indices=sources, unweighted=True, min_only=True)
