"""`jm.from_numpyro`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jmcmc.bridges import seams
from jmcmc.bridges.parts import part
from jmcmc.bridges.paths import Path
from jmcmc.bridges.starts import random_start
from jmcmc.core.extras import require
from jmcmc.core.support import Support
from jmcmc.core.target import Target
from jmcmc.pytree import PyTree, as_arrays
from jmcmc.tracing.scans import stable_scan
from jmcmc.tracing.staging import Staged, stage


class OfSites(Staged):
    """A function of a dict of a model's latent sites, which takes lists and numbers too."""

    def __call__(self, position: PyTree) -> Any:  # type: ignore[override]
        position = as_arrays(position, "The position")
        (like,) = self.program.inputs.unflatten(self.program.closed.in_avals[len(self.data) :])
        expected, given = jax.tree.map(lambda x: x.shape, (like, position))
        if given != expected:
            raise ValueError(f"The model's latent sites have shapes {expected}, but got {given}.")
        return super().__call__(
            {name: jnp.asarray(position[name], like[name].dtype) for name in like}
        )


class JointDensity(OfSites):
    """A model's log joint density.

    Attributes:
        sites: position -> the latent and the deterministic sites, by name. Give it as `keep=`.
    """

    sites: OfSites  # type: ignore[misc]

    def __repr__(self) -> str:
        return "<log-density of a NumPyro model>"


@stable_scan()
def from_numpyro(
    model: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> tuple[JointDensity, Staged, dict[str, Support]]:
    """The log-density, start and supports of `model(*args, **kwargs)`, for `jm.sample`.

    A position is a dict of the latent sites, discrete ones too, in the model's own units. The
    model and its data are read now. Call this again for other data: if the shapes are the same,
    nothing is compiled again. It works under `jit`, `vmap` and `grad`.

    Returns:
        logdensity: position -> scalar. `keep=logdensity.sites` records deterministic sites too.
        init: key -> a random position at which the log-density and its gradient are finite.
        support: for each latent site.

    Raises:
        ValueError: the model subsamples, uses random keys, has a site that cannot be sampled, or
            rules out its data.

    >>> import numpyro, numpyro.distributions as dist
    >>> def coin(tosses, heads):
    ...     bias = numpyro.sample("bias", dist.Beta(2, 2))
    ...     numpyro.sample("heads", dist.Binomial(tosses, bias), obs=heads)
    >>> logdensity, init, support = from_numpyro(coin, 10, heads=7)
    >>> round(float(logdensity({"bias": 0.5})), 2)
    -1.74
    """
    require("numpyro", "jm.from_numpyro", "numpyro")
    from jmcmc.bridges import possible, randomness, sites

    if not callable(model):
        raise TypeError(f"Expected a NumPyro model, which is a function, but got {model!r}.")

    call = randomness.Seeded(lambda: model(*args, **kwargs))
    latents = sites.find_latents(call)
    randomness.refuse_if_random(call, latents)
    example = {name: latent.like for name, latent in latents.items()}
    whole = stage(lambda position: sites.read(call, latents, position), example)
    support = {name: sites.support_of(name, latents, whole) for name in latents}
    for name in whole.shape().terms:
        terms = stage(part(whole, lambda reading, n=name: reading.terms[n]).evaluate, example)  # type: ignore[misc]
        support[name] = Path(**vars(support[name]), terms=OfSites(terms.data, terms.program))
    density = stage(part(whole, lambda reading: reading.logdensity).evaluate, example)
    derived = part(whole, lambda reading: reading.deterministic)
    every_site = stage(lambda position: position | derived.evaluate(position), example)
    logdensity = JointDensity(
        density.data, density.program, OfSites(every_site.data, every_site.program)
    )
    target, repair = Target(density, support), possible.repairing(call, latents)
    if angles := seams.angles(support):
        support = support | seams.reopened(target, random_start(target, example, repair), angles)
    return logdensity, random_start(Target(density, support), example, repair), support
