"""Log-densities that know their own structure, for the samplers that can use it."""

from typing import TYPE_CHECKING

import jax

from jmcmc.pytree import Frozen, PyTree

if TYPE_CHECKING:
    from jmcmc.core.sampler import Sampler


class Model(Frozen):
    """A log-density with a support and a sampler of its own.

    It holds all its data as leaves, so it is not staged, and samplers find it unchanged as
    `target.logdensity`. Whatever wraps it hides it, so no sampler can move the wrong density.
    """

    def __call__(self, position: PyTree) -> jax.Array:
        raise NotImplementedError

    @property
    def support(self) -> PyTree:
        raise NotImplementedError

    @property
    def cost(self) -> int:
        """Roughly how many scalar operations one call takes."""
        raise NotImplementedError

    def check(self, position: PyTree) -> None:
        """Raise if a position cannot have this structure, shape and dtype."""

    def sampler(self) -> "Sampler":
        """The default sampler."""
        raise NotImplementedError


def declared_support(logdensity: object, support: PyTree) -> PyTree:
    """The support that the user gave, or else the model's own."""
    return logdensity.support if support is None and isinstance(logdensity, Model) else support
