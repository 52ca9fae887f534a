"""What every engine is asked to do, and how it says that it did."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jmcmc.pytree import PyTree


class Job(NamedTuple):
    """Call `step(shared, carry, index) -> (carry, record)` for index = 0 .. steps - 1.

    `step` is written for one chain. `shared` and `index` are the same for all chains, and every
    leaf of `carry` has a leading chain axis. An engine returns the last carry, and the records
    with leading axes `(chain, capacity)`. `steps` is a run-time value, at most `capacity` unless
    nothing is recorded. Records past it are unspecified.
    """

    step: Callable[[Any, Any, jax.Array], tuple[Any, Any]]
    shared: PyTree
    carry: PyTree
    steps: jax.Array | int
    capacity: int
    # How many steps the scan engine puts in one turn of its loop.
    unroll: int = 1


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class Engine:
    """Which engine ran, why, and on how many devices. It compares equal to its name."""

    name: str
    reason: str
    # Not compared, so that results have one structure inside and outside `jit`.
    devices: int = 1

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Engine):
            return (self.name, self.reason) == (other.name, other.reason)
        return self.name == other

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        shared = f" on {self.devices} devices" if self.devices > 1 else ""
        return f"{self.name} ({self.reason}){shared}"
