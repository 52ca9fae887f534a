"""Gibbs updates from the user's own full conditionals (Geman and Geman 1984)."""

from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import callbacks, random
from jmcmc.core.adapter import Adapter, Settings, Window
from jmcmc.core.check import DOUBTFUL, Check, check
from jmcmc.core.sampler import Sampler, Traits
from jmcmc.core.state import Fault, Info, State
from jmcmc.core.target import Target, Undeclared
from jmcmc.pytree import PyTree, namespace, select
from jmcmc.samplers.proposals import Proposal

# A `mismatch` this large has a probability near 1e-8 for each coordinate of a right conditional.
MISMATCH_LIMIT = 6.0
_MISMATCH = (
    "The Conditional{block} disagrees with the log-density, by {score:.0f} standard errors. "
    "Check its draw, and declare any constraint on the block with support=."
)
# The probe's centre and size follow about the last five draws.
_FORGETTING = 0.2


class Conditional(Proposal):
    """Draw a block exactly, given the rest.

    If there is a log-density, warm-up checks the draws against it. From an exact draw, a symmetric
    Metropolis probe is as likely to be accepted outwards as inwards, and up as down.

    Args:
        draw: `draw(key, position)` gets the whole position and returns the block's new value:
            a dict, if the block is a tuple of names.
    """

    mismatch: jax.Array | None = None

    def __init__(self, draw: Callable[..., PyTree]) -> None:
        callbacks.require_callable(draw, "draw")
        vars(self).update(propose=draw, mismatch=None)

    def as_move(self, function: Callable[..., PyTree]) -> Callable[..., PyTree]:
        return lambda whole, key, value: (function(key, whole), None)

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        drawn, _ = self.draw(key, target, state)
        inside = target.contains(drawn)
        position = select(inside, drawn, state.position)
        info = Info.of(inside, inside, faults=Fault.OFF_SUPPORT.when(~inside))
        return state.replace(position=position, logdensity=target(position), info=info)

    def adapter(self) -> Adapter:
        return ConditionalTest()

    def traits(self) -> Traits:
        return (
            super()
            .traits()
            ._replace(
                reads_density=False, compares_densities=False, independent=True, whole_block=True
            )
        )

    def report(self, memory: PyTree) -> Iterator[Check]:
        if self.mismatch is not None:
            score = namespace(self.mismatch).asarray(self.mismatch)
            yield check("mismatch", DOUBTFUL, score > MISMATCH_LIMIT, _MISMATCH, score=score)


class Flows(NamedTuple):
    """One chain's evidence that the draws do not come from the target's conditional.

    `total` sums the probes' flows in location and in spread, for each coordinate.
    """

    centre: jax.Array
    size: jax.Array
    total: jax.Array
    squares: jax.Array


class ConditionalTest(Adapter):
    """Learns no setting, but a z-score of how far the draws are from the target's conditional."""

    mismatch: jax.Array | None = None

    def settings(self) -> Settings:
        return {} if self.mismatch is None else {"mismatch": self.mismatch}

    def start(self, sampler: Sampler, target: Target, position: PyTree) -> Adapter:
        # A probe could take an integer with no declared bounds where the density is meaningless.
        known = not any(isinstance(support, Undeclared) for support, _ in target.leaves(position))
        if target.logdensity is None or not known:
            return Adapter()
        return self.replace(mismatch=np.zeros((), np.float32))

    def init(self, sampler: Sampler, target: Target, state: State) -> Flows:
        centre = target.unconstrain(state.position)
        zeros = jnp.zeros((2, len(centre)), np.float32)
        return Flows(centre, jnp.zeros_like(centre), zeros, zeros)

    def step(
        self,
        sampler: Sampler,
        key: jax.Array,
        target: Target,
        state: State,
        adaptation: Flows,
        window: Window,
    ) -> tuple[State, Flows]:
        state = sampler.step(key, target, state)
        return state, self.probe(key, target, state, adaptation)

    def probe(self, key: jax.Array, target: Target, state: State, old: Flows) -> Flows:
        """The centre and size come from earlier draws only, or the probe would not be symmetric."""
        drawn = target.locate(state.position, state.logdensity)
        z = drawn.coordinates
        chosen = jnp.arange(len(z)) == random.below(key, len(z))
        jump = jnp.where(chosen, old.size * random.normal(key, (), z.dtype), 0)
        jump = target.whole_where_discrete(2 * jump, state.position)
        log_ratio = target.point(z + jump, state.position).above(drawn)
        chance = jnp.where(jnp.isnan(log_ratio), 0, jnp.exp(jnp.minimum(log_ratio, 0)))
        offset = z - old.centre
        flow = chance * jnp.sign(jnp.stack([jump, abs(offset + jump) - abs(offset)]))
        flow = flow.astype(np.float32)
        size = old.size + _FORGETTING * (abs(offset) - old.size)
        return Flows(
            old.centre + _FORGETTING * offset, size, old.total + flow, old.squares + flow**2
        )

    def end_window(
        self, sampler: Sampler, adaptation: Flows, history: Flows, window: Window
    ) -> tuple[Self, Flows]:
        return self.replace(mismatch=mismatch(adaptation)), adaptation


def mismatch(flows: Flows) -> jax.Array:
    """From those of all chains: the largest z-score, of any coordinate or of all together."""

    def score(axes: tuple[int, ...]) -> jax.Array:
        total = abs(flows.total.sum(axes))
        # Flows the other way may be rare and unseen, and their variance is at most `total`.
        return (total / jnp.sqrt(flows.squares.sum(axes) + total + 1)).max()

    return jnp.maximum(score((0,)), score((0, 2)))
