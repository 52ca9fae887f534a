"""The Potts model (Potts 1952)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.core import random, settings
from jmcmc.pytree import static
from jmcmc.spins.chromatic import Chromatic
from jmcmc.spins.graphs import Graph
from jmcmc.spins.model import SpinModel, Total, flip_chance

_MOST_STATES = 4096


class Potts(SpinModel):
    """Spins from 0 to `states - 1`, with energy -sum(coupling * [s_i == s_j]) - sum(field[s_i]).

    It is a log-density, -beta * energy, and a pytree. Its magnetisation goes from 0, when all
    states are equally common, to 1, when one fills the graph.

    Args:
        graph: from `lattice` or `graph`, or anything that `graph` takes.
        states: how many values a spin has.
        beta: the inverse temperature.
        coupling: one number, or one for each of `graph.edges`.
        field: one number for each state, or for each site and state.
        clamped: sites that never change: a dict from site to spin, or an array that is -1
            elsewhere.
    """

    states: int = static()
    free: ClassVar[int] = -1

    def __init__(
        self,
        graph: Graph,
        states: int,
        beta: ArrayLike,
        coupling: ArrayLike = 1.0,
        field: ArrayLike | None = None,
        *,
        clamped: Any = None,
    ) -> None:
        states = settings.whole(states, "states", least=2, most=_MOST_STATES)
        vars(self).update(states=states)
        if isinstance(field, int | float) and field != 0:
            raise ValueError(
                f"A Potts field of {field} for every state would change nothing. Give one number "
                f"for each of the {states} states, or for each site and state."
            )
        self._set_up(graph, beta, coupling, 0.0 if field is None else field, clamped, states)

    @property
    def values(self) -> np.ndarray:
        return np.arange(self.states, dtype=np.int32)

    def sampler(self) -> Chromatic:
        return Chromatic.suited_to(self)

    def alignment(self, first: jax.Array, second: jax.Array) -> jax.Array:
        return (first == second).astype(np.int32)

    def _one_hot(self, spins: jax.Array) -> jax.Array:
        return spins == jax.lax.broadcasted_iota(np.int32, (self.states, *spins.shape), 0)

    def flat_field(self) -> jax.Array:
        return self.field.reshape(-1, self.states).T if self.field.ndim else self.field

    def field_gain(self, field: jax.Array, spins: jax.Array) -> jax.Array:
        if not field.ndim:
            return jnp.broadcast_to(field, spins.shape)
        return jnp.where(self._one_hot(spins), field, 0).sum(0)

    def order(self, spins: jax.Array) -> jax.Array:
        commonest = self._one_hot(spins.ravel()).sum(1).max().astype(self.beta.dtype)
        return (self.states * commonest / spins.size - 1) / (self.states - 1)

    def reflect(self, key: jax.Array, spins: jax.Array) -> jax.Array:
        # With an even number of states, an odd mirror leaves none of them fixed.
        mirror = random.below(key, self.states) | (1 - self.states % 2)
        return ((mirror - spins.astype(np.int32)) % self.states).astype(spins.dtype)

    def redraw(
        self, key: jax.Array, rule: str, spins: jax.Array, total: Total, field: jax.Array
    ) -> jax.Array:
        if rule == "gibbs":
            logits = self.beta * (total(self._one_hot) + field)
            return jnp.argmax(logits - jnp.log(random.exponential(key, logits.shape) + 1e-30), 0)
        other = spins.astype(np.int32) + 1 + random.below(key, self.states - 1, spins.shape)
        other = jnp.where(other < self.states, other, other - self.states)
        loss = total(lambda near: self.alignment(near, spins) - self.alignment(near, other))
        rise = self.beta * (loss + self.field_gain(field, spins) - self.field_gain(field, other))
        moves = random.uniform(key, spins.shape, rise.dtype) < flip_chance(rule, rise)
        return jnp.where(moves, other, spins)
