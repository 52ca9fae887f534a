"""The replicas on a ladder of tempered densities, and how they change places. Row 0 is cold."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.check import DOUBTFUL, FACT, Check, check
from jmcmc.core.state import Memory
from jmcmc.pytree import Frozen, PyTree, static, take, with_row

# A mode's weight then has a standard error of at most 0.05.
_FEWEST_ROUND_TRIPS = 100


class Replicas(NamedTuple):
    """A row for each rung.

    Attributes:
        positions: in the user's units.
        target: the user's log-density at each.
        base: the log-density that tempering leads to, as beta goes to 0.
        cooling: whether each has been on the hottest rung since it was last on the cold one.
    """

    positions: PyTree
    target: jax.Array
    base: jax.Array
    cooling: jax.Array

    def with_row(
        self, row: int | slice, position: PyTree, target: jax.Array, base: jax.Array
    ) -> Self:
        new = with_row(self[:3], row, (position, target, base))
        return type(self)(*new, self.cooling)  # type: ignore[call-arg]

    def log_swap_ratios(self, betas: jax.Array) -> jax.Array:
        """For each pair of neighbours. Like terms are subtracted first, to keep precision."""
        ratios = -jnp.diff(betas) * (jnp.diff(self.target) - jnp.diff(self.base))
        ratios = jnp.where(jnp.isnan(ratios), -np.inf, ratios)
        # A start outside the reference is impossible on a warm rung. It is passed up and dropped.
        misplaced = (self.base[:-1] == -np.inf) & (betas[:-1] < 1) & (self.target[1:] > -np.inf)
        return jnp.where(misplaced, 0, ratios)

    def swap(self, key: jax.Array, betas: jax.Array, odd: jax.Array) -> tuple[Self, jax.Array]:
        """Offer swaps to the odd pairs or the even ones, and say if that ended a round trip."""
        ratios, rows = self.log_swap_ratios(betas), np.arange(len(betas), dtype=np.int32)
        offered = (rows[:-1] % 2 == 1) == odd
        accepted = offered & (ratios + random.exponential(key, ratios.shape, ratios.dtype) >= 0)
        moves = accepted.astype(np.int32)
        new = take(self, rows + jnp.pad(moves, (0, 1)) - jnp.pad(moves, (1, 0)))
        cooling = (new.cooling | (rows == rows[-1])) & (rows > 0)
        return new._replace(cooling=cooling), new.cooling[0]


class Record(NamedTuple):
    """One chain's statistics of its scans: how many, the round trips, and running means by name."""

    scans: jax.Array
    round_trips: jax.Array
    means: dict[str, jax.Array]

    @classmethod
    def blank(cls, measures: dict[str, jax.Array]) -> Self:
        zero = jnp.zeros((), np.uint32)
        return cls(zero, zero, jax.tree.map(jnp.zeros_like, measures))

    def add(self, measures: dict[str, jax.Array], returned: jax.Array) -> Self:
        scans = self.scans + 1
        means = jax.tree.map(
            lambda mean, new: mean + (new - mean) / scans.astype(mean.dtype), self.means, measures
        )
        return type(self)(scans, self.round_trips + returned, means)

    def checks(self, has_mixture: bool) -> Iterator[Check]:
        """From the records of all chains."""
        trips, swaps = self.round_trips.astype(np.float32).sum(), self.means["swaps"].mean(0)
        needed = np.int32(max(_FEWEST_ROUND_TRIPS, len(self.round_trips)))
        rates = {"trips": trips, "lowest": swaps.min()}
        yield check(
            "round trips",
            DOUBTFUL,
            trips < needed,
            "Tempered made {trips:,.0f} round trips between its hottest and cold rungs, and "
            "{needed} are needed to trust the weights of the modes. The lowest swap rate is "
            "{lowest:.2f}. If that is under 0.2, add rungs; else take more draws. If the tails "
            "are heavy, give a reference.",
            needed=needed,
            **rates,
        )
        line = f"Tempered: {len(swaps) + 1} rungs, swap rates {{lowest:.2f}} to {{highest:.2f}}, "
        line += "leap rate {leaps:.2f}, " * has_mixture + "{trips:,.0f} round trips"
        leaps = self.means["leaps"].mean()
        yield check("ladder", FACT, np.True_, line, highest=swaps.max(), leaps=leaps, **rates)


class Ladder(Memory):
    """A tempered chain's `state.memory`. `odd` is which pairs are offered the next swap."""

    replicas: Replicas
    odd: jax.Array
    record: Record

    def resume(self, earlier: PyTree) -> "Ladder | None":
        """The hot rungs last, and the record starts afresh."""
        rungs = len(self.replicas.target)
        fits = isinstance(earlier, Ladder) and len(earlier.replicas.target) == rungs
        return earlier.replace(record=self.record) if fits else None


class Rung(Frozen):
    """A rung's log-density, in parts that a sampler which knows the `cold` one can read."""

    cold: PyTree
    beta: jax.Array
    base: Callable[[PyTree], jax.Array] = static()
    has_reference: bool = static()

    def __call__(self, position: PyTree) -> jax.Array:
        return blend(self.beta, self.cold(position), self.base(position))


def blend(beta: jax.Array, target: jax.Array | float, base: jax.Array) -> jax.Array:
    """The log-density of a rung with beta above 0. The cold one's is exactly the target's."""
    return beta * target + (1 - beta) * jnp.where(beta < 1, base, 0)
