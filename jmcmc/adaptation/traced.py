"""Evaluate the parts of a target's trace that make its hierarchy, at unconstrained coordinates."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jmcmc.adaptation.hierarchy import Hierarchy, hierarchy_of
from jmcmc.core.support import Real
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree
from jmcmc.tracing import location_scale
from jmcmc.tracing.location_scale import Leaf, Term
from jmcmc.tracing.staging import Staged

_FIXED = Leaf(range(0), False, False)


def leaf_coordinates(target: Target, like: PyTree) -> list[range]:
    """Where each leaf lies among the unconstrained coordinates."""
    sizes = (math.prod(support.free_shape(leaf.shape)) for support, leaf in target.leaves(like))
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)])))


class Traced(NamedTuple):
    """A target, one of its positions, and the user's whole log-density with its hierarchy."""

    target: Target
    like: PyTree
    staged: Staged
    hierarchy: Hierarchy

    @classmethod
    def of(cls, target: Target, like: PyTree) -> "Traced | None":
        """`None` if there is no one trace to read."""
        staged = target.root or target.logdensity
        if target.has_copies or not isinstance(staged, Staged):
            return None
        ranges, pairs = leaf_coordinates(target, like), target.leaves(like)
        own = [
            Leaf(coordinates, support.is_entrywise, type(support) is Real)
            for coordinates, (support, _) in zip(ranges, pairs, strict=True)
        ]
        whole = target.whole(jax.tree.structure(like).unflatten(own))
        leaves = tuple(x if isinstance(x, Leaf) else _FIXED for x in jax.tree.leaves(whole))
        return cls(target, like, staged, hierarchy_of(staged.program, leaves))

    def residual(self, term: Term, coordinates: jax.Array) -> jax.Array:
        name = term.residual.name
        return self._values([name], coordinates)[name].ravel().astype(coordinates.dtype)

    def log_factors(self, wanted: Iterable[Term | None], coordinates: jax.Array) -> list[jax.Array]:
        """For each term, the log of its residual's factor: a scalar, or one for each entry."""
        wanted = list(wanted)
        values = self._values([n for t in wanted if t for n, _ in t.factors], coordinates)

        def log_factor(term: Term | None) -> jax.Array:
            total = jnp.zeros((), coordinates.dtype)
            for name, power in term.factors if term else ():
                total += power * jnp.log(abs(values[name])).astype(total.dtype)
            if term is None or total.size == 1:
                return total.reshape(())
            return jnp.broadcast_to(total, term.residual.shape).ravel()

        return list(map(log_factor, wanted))

    def logdensity(self, coordinates: jax.Array, residuals: Mapping[Term, jax.Array]) -> jax.Array:
        """With the Jacobian, and with these terms reading the given residuals, not their own."""
        arguments, log_jacobian = self._arguments(coordinates)
        shaped = {term: x.reshape(term.residual.shape) for term, x in residuals.items()}
        (value,), _ = location_scale.evaluate(
            self.staged.program.closed.jaxpr, arguments, None, shaped
        )
        return value + log_jacobian

    def _values(
        self, names: list[location_scale.Name], coordinates: jax.Array
    ) -> dict[location_scale.Name, PyTree]:
        arguments, needed = self._arguments(coordinates)[0], self.hierarchy.terms.ancestors(names)
        return location_scale.evaluate(self.staged.program.closed.jaxpr, arguments, needed)[1]

    def _arguments(self, coordinates: jax.Array) -> tuple[list[PyTree], jax.Array]:
        position, log_jacobian = self.target.constrain(coordinates, self.like)
        return [*self.staged.data, *jax.tree.leaves(self.target.whole(position))], log_jacobian
