"""A model may ask for random keys to initialise its parameters, and for nothing else."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr
from numpyro import handlers
from numpyro.primitives import Messenger

from jmcmc.bridges import sites
from jmcmc.bridges.tracing import Model, Site


class Seeded(Messenger):
    """A model whose `numpyro.prng_key()` gives the same keys in every run.

    Unlike NumPyro's `seed`, it carries no key from one request to the next, so none can leak out
    of a `scan`.
    """

    def __init__(self, model: Model, key: jax.Array | None = None) -> None:
        super().__init__(model)
        self._key, self.requests = key, 0
        self.parameters: dict[str, Any] = {}

    def __enter__(self) -> None:
        self.requests, self.parameters = 0, {}
        super().__enter__()

    def process_message(self, message: Site) -> None:
        if message["type"] == "prng_key" and message["kwargs"]["rng_key"] is None:
            self.requests += 1
            key = jax.random.key(0) if self._key is None else self._key
            for _ in range(self.requests):
                key, message["kwargs"]["rng_key"] = jax.random.split(key)

    def postprocess_message(self, message: Site) -> None:
        if message["type"] in ("param", "mutable") and message["value"] is not None:
            self.parameters[message["name"]] = message["value"]


def refuse_if_random(model: Seeded, latents: dict[str, sites.Latent]) -> None:
    """Raise if a key reaches the density or a deterministic site. `model` has been run once."""
    if not model.requests:
        return

    def blank(leaf: Any) -> Any:
        return jnp.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.core.Tracer) else leaf

    def read(key: jax.Array, position: Site) -> sites.Reading:
        held = handlers.substitute(model.fn, data=jax.tree.map(blank, model.parameters))
        return sites.read(Seeded(held, key), latents, position)

    example = {name: latent.like for name, latent in latents.items()}
    jaxpr = jax.make_jaxpr(read)(jax.random.key(0), example).jaxpr
    _, used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    if used[-len(example) - 1]:
        raise ValueError(
            "The model uses random numbers that are no latent site's, from numpyro.prng_key() or "
            "a site hidden by handlers.block. They would be frozen at one draw, which gives the "
            "wrong posterior. Draw them with numpyro.sample, or make them outside the model and "
            "pass them in."
        )
