"""Metropolis-Hastings with the user's own proposals (Hastings 1970), in the user's own units."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import callbacks, random
from jmcmc.core.accept import accept
from jmcmc.core.sampler import Sampler, Traits
from jmcmc.core.state import Fault, State
from jmcmc.core.target import Target, scalar
from jmcmc.pytree import PyTree
from jmcmc.tracing.staging import Staged

Function = Callable[..., Any]


class Proposal(Sampler):
    """A sampler that gets new values from one of the user's functions, `propose`."""

    propose: Function

    def as_move(self, function: Function) -> Function:
        """The user's function as `(whole position, key, value) -> (new value, extra)`."""
        call = callbacks.with_position(function, 2)
        return lambda whole, key, value: (call(whole, key, value), None)

    def traits(self) -> Traits:
        is_bound = isinstance(self.propose, Staged)
        proposal = self.propose if is_bound else self.as_move(self.propose)
        return Traits(type(self).__name__, proposal=proposal)

    def bind(self, target: Target, position: PyTree) -> Self:
        def checked(function: Function) -> Function:
            def call(whole: PyTree, key: jax.Array, value: PyTree) -> tuple[PyTree, Any]:
                new, extra = self.as_move(function)(whole, key, value)
                what = f"{self.traits().label}'s function"
                return callbacks.conform(new, value, what, target.name), extra

            return call

        examples = target.whole(position), random.example(), position
        propose = callbacks.stage_once(self.propose, checked, *examples)
        return super().bind(target, position).replace(propose=propose)

    def draw(self, key: jax.Array, target: Target, state: State) -> tuple[PyTree, Any]:
        return self.propose(target.whole(state.position), random.fold(key, 0), state.position)

    def evaluated(self, key: jax.Array, target: Target, state: State) -> State:
        """A proposed state, with its log-density."""
        position, logdensity = target.evaluate(self.draw(key, target, state)[0], state.position)
        return state.replace(position=position, logdensity=logdensity)


class SymmetricProposal(Proposal):
    """What `Metropolis(propose=...)` makes."""

    def __post_init__(self) -> None:
        callbacks.require_callable(self.propose, "propose")

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        return accept(key, state, self.evaluated(key, target, state))

    def traits(self) -> Traits:
        return super().traits()._replace(label="Metropolis")


class MetropolisHastings(Proposal):
    """Any proposal whose density you can compute.

    Args:
        propose: `propose(key, x)` draws a new value.
        log_q: `log_q(to=..., given=...)` is the log-density of proposing `to` from `given`. It is
            called by keyword, so the direction cannot be swapped by accident.
    """

    log_q: Function

    def __post_init__(self) -> None:
        callbacks.require_callable(self.propose, "propose")
        callbacks.require_callable(self.log_q, "log_q")

    def as_density(self, log_q: Function) -> Function:
        """The user's `log_q` as `(whole position, to, given) -> number`."""
        callbacks.require_keywords(log_q, "log_q", "to", "given")
        call = callbacks.with_position(log_q, 0)
        return lambda whole, to, given: scalar(call(whole, to=to, given=given), "log_q", to)

    def bind(self, target: Target, position: PyTree) -> Self:
        examples = target.whole(position), position, position
        log_q = callbacks.stage_once(self.log_q, self.as_density, *examples)
        return super().bind(target, position).replace(log_q=log_q)

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        proposal = self.evaluated(key, target, state)
        old, new = state.position, proposal.position
        forward = self.log_q(target.whole(old), new, old)
        backward = self.log_q(target.whole(new), old, new)
        # A move that was just made cannot be impossible. The way back may be.
        broken = ~(jnp.isfinite(forward) & (backward < np.inf)) & jnp.isfinite(proposal.logdensity)
        state = accept(key, state, proposal, jnp.where(broken, -np.inf, backward - forward))
        return state.flagged(Fault.BAD_PROPOSAL_DENSITY.when(broken))


class Independence(MetropolisHastings):
    """Proposals that ignore where the chain is. Their tails should be heavier than the target's.

    Args:
        draw: `draw(key)` draws a new value.
        log_q: `log_q(x)` is its log-density.
    """

    def __init__(self, draw: Function, log_q: Function) -> None:
        vars(self).update(propose=draw, log_q=log_q)
        self.__post_init__()

    def traits(self) -> Traits:
        return super().traits()._replace(independent=True)

    def as_move(self, function: Function) -> Function:
        call = callbacks.with_position(function, 1)
        return lambda whole, key, value: (call(whole, key), None)

    def as_density(self, log_q: Function) -> Function:
        call = callbacks.with_position(log_q, 1)
        return lambda whole, to, given: scalar(call(whole, to), "log_q", to)
