"""What the samplers of spin models share."""

from typing import Any, Self

import jax
import numpy as np
from jax.typing import DTypeLike

from jmcmc.core.accept import accept_ratio
from jmcmc.core.sampler import Sampler, Traits
from jmcmc.core.state import Info, State
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree
from jmcmc.samplers.tempering.replicas import Rung, blend
from jmcmc.spins.forms import Form
from jmcmc.spins.model import SpinModel, Spins


class SpinSampler(Sampler):
    """Moves that read a spin model's graph and couplings, and not its log-density."""

    def move(
        self, key: jax.Array, model: Any, spins: PyTree, reversibly: bool
    ) -> tuple[PyTree, Any]:
        """New spins that leave `model` invariant, and the share of updates accepted.

        With `reversibly`, the move as a whole must also satisfy detailed balance.
        """
        raise NotImplementedError

    def step(self, key: jax.Array, target: Target, state: State) -> State:
        density = model = target.logdensity
        if isinstance(density, Rung):
            model = density.cold.replace(beta=density.beta * density.cold.beta)
        corrected = isinstance(density, Rung) and density.has_reference
        spins, acceptance = self.move(key, model, state.position, corrected)
        info = Info.of(acceptance > 0, acceptance)
        moved = state.replace(position=spins, logdensity=target(spins), info=info)
        if not corrected:
            return moved
        # The move is reversible for the model's share of the rung, which leaves the reference's.
        log_ratio = blend(density.beta, 0, density.base(spins) - density.base(state.position))
        return accept_ratio(key, state, moved, log_ratio)

    def bind(self, target: Target, position: PyTree) -> Self:
        if not isinstance(target.logdensity, SpinModel):
            raise TypeError(
                f"{type(self).__name__} needs a jm.spins model itself as the log-density, not a "
                "function around one or a block of a larger position. Pass the model, or use "
                "jm.Enumerate()."
            )
        if not isinstance(target.support, Spins):
            given = np.sort(getattr(target.support, "values", []))
            if target.logdensity.clamped is not None or list(given) != list(
                target.logdensity.values
            ):
                raise ValueError(
                    f"A spin model has its own support, but got {target.support}. Leave it out."
                )
        return self

    def form(self, model: SpinModel, dtype: DTypeLike) -> Form | None:
        """The model over a code for the spins, if this makes the same moves faster on one."""
        return None

    def traits(self) -> Traits:
        return Traits(type(self).__name__, compares_densities=False)


def form_for(sampler: Sampler, target: Target, position: PyTree) -> Form | None:
    """The form for a whole run to keep its spins in, if it has one."""
    if not isinstance(sampler, SpinSampler):
        return None
    return sampler.form(target.logdensity, position.dtype)
