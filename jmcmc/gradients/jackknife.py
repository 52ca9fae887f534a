"""The jackknife over groups of draws of unequal size (Busing, Meijer and van der Leeden 1999)."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.pytree import PyTree

ENOUGH_GROUPS = 32
_MOST_GROUPS = 64
# A run that passes its checks has 100 effective draws a chain, so such parts are near independent.
_MOST_PARTS = 8


class Jackknife(NamedTuple):
    """A statistic, and how it depends on each group of draws. Derivatives pass through all of it.

    Attributes:
        whole: the statistic of all the draws.
        shifts: `whole`, less the statistic without each group. Groups are the leading axis.
        shares: each group's share of the draws.
        scrambled: `shifts`, had each draw's term a random sign. It shows how large they would be
            if the draws were independent.
    """

    whole: PyTree
    shifts: PyTree
    shares: Any
    scrambled: PyTree = None

    def value(self) -> PyTree:
        """The statistic, less its bias."""
        return jax.tree.map(lambda x, shifts: x + self._correction(shifts), self.whole, self.shifts)

    def stderr(self) -> PyTree:
        def of(shifts: jax.Array) -> jax.Array:
            odds = 1 / along_groups(self.shares, shifts) - 1
            deviations = abs(odds * shifts - self._correction(shifts)) / jnp.sqrt(odds)
            unit = jnp.maximum(deviations.max(0), jnp.finfo(deviations.dtype).tiny)
            return unit * jnp.sqrt(((deviations / unit) ** 2).mean(0))

        return jax.tree.map(of, self.shifts)

    def map(self, function: Callable[[PyTree], PyTree]) -> "Jackknife":
        """The same for a smooth function of the statistic."""
        whole = function(self.whole)

        def mapped(shifts: PyTree) -> PyTree:
            without = jax.vmap(function)(jax.tree.map(jnp.subtract, self.whole, shifts))
            return jax.tree.map(jnp.subtract, whole, without)

        scrambled = None if self.scrambled is None else mapped(self.scrambled)
        return Jackknife(whole, mapped(self.shifts), self.shares, scrambled)

    def _correction(self, shifts: jax.Array) -> jax.Array:
        return ((1 - along_groups(self.shares, shifts)) * shifts).sum(0)


def along_groups(numbers: Any, like: jax.Array) -> jax.Array:
    """One number for each group, ready to broadcast against `like`."""
    return jnp.asarray(numbers, like.dtype).reshape(-1, *[1] * (like.ndim - 1))


def group_edges(chains: int, draws: int) -> np.ndarray:
    """Where each group begins and ends, with the chains laid end to end.

    Groups are whole chains. A few chains would give a noisy error bar, so those are cut in parts.
    """
    if chains >= ENOUGH_GROUPS:
        groups = min(chains, _MOST_GROUPS)
        return np.arange(groups + 1) * chains // groups * draws
    parts = min(-(-ENOUGH_GROUPS // chains), _MOST_PARTS, draws)
    return np.arange(chains * parts + 1) * draws // parts
