"""Give discrete sites values that are possible, given the sites before them.

Values drawn apart from each other hardly ever form a path that a hidden Markov model allows.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.bridges import tracing
from jmcmc.bridges.sites import Latent
from jmcmc.bridges.tracing import Model, Site
from jmcmc.core import random
from jmcmc.core.support import Countable
from jmcmc.tracing.staging import Staged, stage

_MOST_VALUES = 256
# NumPyro rounds some probabilities of 0 up to the least float, whose log is -87.
_IMPOSSIBLE_GAP = 80.0


def repairing(model: Model, latents: dict[str, Latent]) -> Staged | None:
    """(key, position) -> position, or `None` if no discrete site can depend on another."""
    finite = {
        name: latent.support
        for name, latent in latents.items()
        if isinstance(latent.support, Countable) and 1 < (latent.support.count or 0) <= _MOST_VALUES
    }
    discrete = [latent for latent in latents.values() if latent.support.is_discrete]
    if not finite or not (len(discrete) > 1 or discrete[0].is_scanned):
        return None

    def repair(key: jax.Array, position: Site) -> Site:
        def value(site: Site) -> jax.Array:
            name, step = site["name"], tracing.step_of(site)
            proposed = position[name] if step is None else position[name][step]
            if name not in finite or proposed.shape != tracing.shape_of(site):
                return position[name]
            own = random.fold(key, 0 if step is None else step, list(finite).index(name))
            chosen = _possible(own, site, finite[name], proposed)
            tracing.note(site, "value", chosen)
            return chosen

        notes = tracing.notes(tracing.trace(model, value), "value")
        return position | {name: note.by_step() for name, note in notes.items()}

    return stage(repair, random.example(), {name: latent.like for name, latent in latents.items()})


def _possible(key: jax.Array, site: Site, support: Countable, proposed: jax.Array) -> jax.Array:
    """Each entry of `proposed` if it is possible, and else any possible value with equal chance."""
    layers = tracing.layers_of(site["fn"])
    if tracing.is_masked(layers) or layers[-1].event_dim:
        return proposed
    ranks = jnp.arange(support.count or 0).reshape(-1, *[1] * proposed.ndim)
    values = jnp.broadcast_to(support.value(ranks), (len(ranks), *proposed.shape))
    weights = jnp.where(support.has(ranks), layers[-1].log_prob(values), -np.inf)
    is_possible = weights >= weights.max(0) - _IMPOSSIBLE_GAP
    scores = is_possible * (random.uniform(key, values.shape) + (values == proposed))
    return support.value(scores.argmax(0)).astype(proposed.dtype)
