"""Cluster updates (Swendsen and Wang 1987), in Wolff's (1989) form for any reflection."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import random
from jmcmc.core.sampler import Cost, Traits
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree
from jmcmc.spins.components import components
from jmcmc.spins.graphs import look_up
from jmcmc.spins.model import SpinModel, flip_chance
from jmcmc.spins.sampler import SpinSampler

# The fused engine hooks clusters one edge at a time, where XLA hooks them all at once.
_MOST_FUSED_EDGES = 2**10


class SwendsenWang(SpinSampler):
    """Join satisfied neighbours at random, and flip whole clusters. Best near a critical point.

    It is right for any couplings, fields and clamped sites, but frustration makes the clusters
    too large to help. Potts clusters swap states in pairs, which are drawn afresh at each step.
    """

    def move(
        self, key: jax.Array, model: SpinModel, spins: jax.Array, reversibly: bool
    ) -> tuple[jax.Array, Any]:
        graph, spins = model.graph, spins.ravel()
        sites, flipped = jnp.arange(graph.sites, dtype=np.int32), model.reflect(key, spins)
        groups = zip(
            *map(graph.ends, (sites, spins, flipped)), graph.grouped(model.coupling), strict=True
        )
        bonds = []
        for stream, (ends, (own, other), (mirrored, _), coupling) in enumerate(groups, 1):
            loss = model.alignment(own, other) - model.alignment(mirrored, other)
            rise = model.beta * coupling * loss
            holds = random.exponential(key, rise.shape, rise.dtype, stream) < rise
            bonds.append((ends[0], jnp.where(holds, ends[1], ends[0])))
        roots = components(graph.sites, *map(jnp.concatenate, zip(*bonds, strict=True)))

        field, clamped = model.per_site()
        rise = model.beta * (model.field_gain(field, spins) - model.field_gain(field, flipped))
        rise = jax.ops.segment_sum(model.unless_clamped(clamped, rise, np.inf), roots, graph.sites)
        flips = random.uniform(key, rise.shape, rise.dtype) < flip_chance("gibbs", rise)
        return jnp.where(look_up(flips, roots), flipped, spins).reshape(graph.shape), 1.0

    def cost(self, target: Target, position: PyTree, chains: int) -> Cost:
        return Cost(20, 200, target.logdensity.graph.edge_count > _MOST_FUSED_EDGES)

    def traits(self) -> Traits:
        return super().traits()._replace(label="Swendsen-Wang")
