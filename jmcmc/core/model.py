"""Log-densities that know their own structure, for the samplers that can use it."""

from collections.abc import Callable
from typing import Any

import jax

from jmcmc.core.pytree import Frozen, PyTree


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

    def sampler(self) -> Any:
        """The default sampler."""
        raise NotImplementedError


class Coded(Model):
    """A model over a code for another's positions, such as packed bits. Runs move the code."""

    def encode(self, position: PyTree) -> PyTree:
        raise NotImplementedError

    def decode(self, code: PyTree) -> PyTree:
        raise NotImplementedError

    def observe(self, keep: Callable[[PyTree], PyTree], code: PyTree) -> PyTree:
        """`keep` of the position that `code` stands for."""
        return keep(self.decode(code))


def declared_support(logdensity: Any, support: PyTree) -> PyTree:
    """The support that the user gave, or else the model's own."""
    return logdensity.support if support is None and isinstance(logdensity, Model) else support
