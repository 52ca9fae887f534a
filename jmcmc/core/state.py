"""What a kernel carries from one step to the next."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.pytree import Array, Frozen, PyTree


class Fault(enum.IntFlag):
    """What went wrong in a step, as bits. A pure kernel cannot raise, so it sets these."""

    NAN_PROPOSAL = enum.auto()
    DIVERGENT = enum.auto()
    TREE_DEPTH = enum.auto()
    AT_EDGE = enum.auto()
    BAD_START = enum.auto()
    INFINITE = enum.auto()
    OFF_SUPPORT = enum.auto()
    BAD_WEIGHTS = enum.auto()
    BAD_PROPOSAL_DENSITY = enum.auto()
    IMPOSSIBLE = enum.auto()
    BAD_REFERENCE = 2048  # Checkpoints store these bits, so 1024 stays unused.

    def when(self, condition: jax.Array) -> jax.Array:
        """This bit where `condition` holds, and zero elsewhere."""
        return jnp.where(condition, np.uint16(self), np.uint16(0))

    def among(self, faults: Array) -> Array:
        """Whether this bit is set in `faults`."""
        return (faults & np.uint16(self)) != 0


class Info(Frozen):
    """How the last step went.

    Attributes:
        accepted: whether the move was accepted. For a combinator, whether any was.
        acceptance: the probability of that. For a combinator, the mean over its moves.
        steps: the work done, in proposals or leapfrog steps. Zero if the sampler had no turn.
        faults: the `Fault` bits that were set.
        parts: for a combinator, the `Info` of each of its samplers, by name.
    """

    accepted: jax.Array
    acceptance: jax.Array
    steps: jax.Array
    faults: jax.Array
    parts: dict[str, "Info"]

    @classmethod
    def of(
        cls, accepted: ArrayLike, acceptance: ArrayLike, steps: ArrayLike = 1, faults: ArrayLike = 0
    ) -> "Info":
        """The record of one move."""
        return cls(
            jnp.asarray(accepted, bool),
            jnp.asarray(acceptance, np.float32),
            jnp.asarray(steps, np.int32),
            jnp.asarray(faults, np.uint16),
            {},
        )

    @classmethod
    def combine(cls, parts: dict[str, "Info"]) -> "Info":
        """The record of several moves made in one step.

        :meta private:
        """
        total, turns = cls.of(False, 0, 0), jnp.zeros((), np.float32)
        for part in parts.values():
            total, turns = total.plus(part), turns + (part.steps > 0)
        return total.replace(acceptance=total.acceptance / jnp.maximum(turns, 1), parts=parts)

    def plus(self, other: "Info") -> "Info":
        """Running totals. The caller divides `acceptance` by the number of moves.

        :meta private:
        """
        return Info.of(
            self.accepted | other.accepted,
            self.acceptance + other.acceptance,
            self.steps + other.steps,
            self.faults | other.faults,
        )

    def then(self, other: "Info") -> "Info":
        """The record of two turns of one sampler, with acceptance weighted by the work in each.

        :meta private:
        """
        total = self.plus(other)
        share = (other.steps / jnp.maximum(total.steps, 1)).astype(np.float32)
        return total.replace(
            acceptance=self.acceptance + share * (other.acceptance - self.acceptance),
            parts={name: part.then(other.parts[name]) for name, part in self.parts.items()},
        )

    @property
    def divergent(self) -> Array:
        """Whether a Hamiltonian trajectory blew up."""
        return Fault.DIVERGENT.among(self.faults)

    @property
    def hit_max_depth(self) -> Array:
        """Whether NUTS stopped at its depth limit before it turned."""
        return Fault.TREE_DEPTH.among(self.faults)


class Coordinates(NamedTuple):
    """The `state.cache` of a sampler that moves in unconstrained coordinates."""

    vector: jax.Array
    log_jacobian: jax.Array
    gradient: jax.Array | None = None


class Memory(Frozen):
    """A `state.memory` that lasts into a later run. Any other kind starts afresh there."""

    def resume(self, earlier: PyTree) -> PyTree:
        """What to keep, in place of this fresh one, of the memory that any sampler has left."""
        raise NotImplementedError


def resumed(fresh: PyTree, earlier: PyTree) -> PyTree:
    """The memory to start from, for a sampler whose own would otherwise be `fresh`."""
    return fresh.resume(earlier) if isinstance(fresh, Memory) else None


class State(Frozen):
    """One chain, between steps.

    Attributes:
        position: where the chain is, in the user's units.
        logdensity: the user's log-density there, or `None` if there is none.
        count: how many steps the chain has taken.
        info: how the last step went.
        cache: whatever else the sampler has computed at this position, such as the gradient.
        memory: what the sampler keeps that the position does not determine, such as hot rungs.
    """

    position: PyTree
    logdensity: jax.Array
    count: jax.Array
    info: Info
    cache: PyTree = None
    memory: PyTree = None

    @property
    def coordinates(self) -> Coordinates:
        """The cache of a `jm.Unconstrained` sampler.

        :meta private:
        """
        if not isinstance(self.cache, Coordinates):
            raise TypeError(
                "This needs a sampler that subclasses jm.Unconstrained, and leaves its state.cache "
                f"as that fills it, but the cache is {self.cache!r}."
            )
        return self.cache

    def flagged(self, faults: jax.Array) -> "State":
        """The same state, with more `Fault` bits in its `info`."""
        return self.replace(info=self.info.replace(faults=self.info.faults | faults))
