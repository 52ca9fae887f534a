"""Gibbs updates from the user's own full conditionals (Geman and Geman 1984)."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import callbacks, random
from jmcmc.core.pytree import PyTree, select, static
from jmcmc.core.sampler import Sampler, Window
from jmcmc.core.state import Fault, Info, State
from jmcmc.core.target import Target, Undeclared
from jmcmc.samplers.proposals import Proposal

# A `mismatch` this large has a probability near 1e-8 for each coordinate of a right conditional.
MISMATCH_LIMIT = 6.0


class Audit(NamedTuple):
    """One chain's evidence that the draws do not come from the target's conditional."""

    centre: jax.Array
    stride: jax.Array
    # Sums of flows in location and in spread, for each coordinate, and of their squares.
    flow: jax.Array
    squares: jax.Array


class Conditional(Proposal):
    """Draw a block exactly, given the rest.

    If there is a log-density, warm-up checks the draws against it. From an exact draw, a symmetric
    Metropolis probe is as likely to be accepted outwards as inwards, and up as down.

    Args:
        draw: `draw(key, position)` gets the whole position and returns the block's new value:
            a dict, if the block is a tuple of names.
    """

    mismatch: Any = None
    auditing: bool = static(False, repr=False)

    def __init__(self, draw: Callable[..., Any]) -> None:
        callbacks.require_callable(draw, "draw")
        vars(self).update(propose=draw, mismatch=None, auditing=False)

    @property
    def reads_target(self) -> bool:
        return False

    def adapter(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda whole, key, value: (function(key, whole), None)

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        drawn, _ = self.draw(key, target, state)
        inside = target.contains(drawn)
        position = select(inside, drawn, state.position)
        info = Info.of(inside, inside, faults=Fault.OFF_SUPPORT.when(~inside))
        return state.replace(position=position, logdensity=target(position), info=info)

    def adopt(self, tuned: Sampler) -> Self:
        # The last audit's verdict stands until a warm-up makes another.
        return self.replace(mismatch=getattr(tuned, "mismatch", None))

    def begin_tuning(self, target: Target, position: PyTree) -> Self:
        # A probe could take an integer with no declared bounds where the density is meaningless.
        known = not any(isinstance(support, Undeclared) for support, _ in target.leaves(position))
        if target.logdensity is None or not known:
            return self
        return self.replace(mismatch=np.zeros((), np.float32), auditing=True)

    def notes(self, target: Target, state: State) -> Audit | None:
        if not self.auditing:
            return None
        centre = target.unconstrain(state.position)
        zeros = jnp.zeros((2, len(centre)), np.float32)
        return Audit(centre, jnp.zeros_like(centre), zeros, zeros)

    def explore(
        self, key: jax.Array, target: Target, state: State, notes: Any, window: Window
    ) -> tuple[State, Any]:
        state = self.step(key, target, state)
        if not self.auditing:
            return state, notes
        # The probe's centre and stride come from earlier draws only, or it would not be symmetric.
        drawn = target.locate(state.position, state.logdensity)
        z = drawn.coordinates
        chosen = jnp.arange(len(z)) == random.below(key, len(z))
        jump = jnp.where(chosen, notes.stride * random.normal(key, (), z.dtype), 0)
        jump = target.whole_where_discrete(2 * jump, state.position)
        probe = target.point(z + jump, state.position)
        log_ratio = probe.above(drawn)
        chance = jnp.where(jnp.isnan(log_ratio), 0, jnp.exp(jnp.minimum(log_ratio, 0)))
        offset = z - notes.centre
        flow = chance * jnp.sign(jnp.stack([jump, abs(offset + jump) - abs(offset)]))
        flow = flow.astype(np.float32)
        stride = notes.stride + 0.2 * (abs(offset) - notes.stride)
        centre = notes.centre + 0.2 * offset
        return state, Audit(centre, stride, notes.flow + flow, notes.squares + flow**2)

    def pool(self, notes: Any, history: Any, window: Window) -> tuple[Self, Any]:
        if not self.auditing:
            return self, notes

        def score(axes: tuple[int, ...]) -> jax.Array:
            total = abs(notes.flow.sum(axes))
            # Flows the other way may be rare and unseen, and their variance is at most `total`.
            return (total / jnp.sqrt(notes.squares.sum(axes) + total + 1)).max()

        return self.replace(mismatch=jnp.maximum(score((0,)), score((0, 2)))), notes

    def end_tuning(self) -> Self:
        return self.replace(auditing=False)
