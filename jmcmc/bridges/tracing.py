"""Run a NumPyro model with values of our choosing, and carry notes out of its control flow."""

from collections.abc import Callable
from typing import Any

import numpyro
import numpyro.distributions as dist
from numpyro import handlers

from jmcmc.pytree import Frozen, PyTree, static, take

Site = dict[str, Any]
Model = Callable[[], None]
_WRAPPERS = dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution


def trace(model: Model, value_of_latent: Callable[[Site], Any]) -> dict[str, Site]:
    def substitute(site: Site) -> Any:
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(
                f"Plate {site['name']!r} subsamples its data, which would give draws from the "
                "wrong posterior. Remove subsample_size."
            )
        is_latent = site["type"] == "sample" and not site["is_observed"]
        return value_of_latent(site) if is_latent else None

    # Validation is what makes the density zero where data lie outside a moving support.
    with numpyro.validation_enabled():
        return handlers.trace(handlers.substitute(model, substitute_fn=substitute)).get_trace()


def shape_of(site: Site) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"]["sample_shape"])


def step_of(site: Site) -> Any:
    """Which step of a `scan` this is, or `None` outside one."""
    return site["infer"].get("_scan_current_index")


def layers_of(distribution: Any) -> list[Any]:
    """A distribution and those inside it that have the same support, outermost first."""
    inner = layers_of(distribution.base_dist) if isinstance(distribution, _WRAPPERS) else []
    return [distribution, *inner]


def is_masked(layers: list[Any]) -> bool:
    return any(isinstance(layer, dist.MaskedDistribution) for layer in layers)


class Note(Frozen):
    """What we record about a site. As a deterministic site's value, `scan` stacks it."""

    value: PyTree
    step: Any
    site: str = static()
    topic: str = static()

    def by_step(self) -> PyTree:
        """In a position's order: a reversed scan takes its values by step, but stacks them back."""
        return self.value if self.step is None else take(self.value, self.step)


def note(site: Site, topic: str, value: PyTree) -> None:
    name = site["name"]
    numpyro.deterministic(f"<jmcmc: {topic} of {name}>", Note(value, step_of(site), name, topic))


def notes(sites: dict[str, Site], topic: str) -> dict[str, Note]:
    """By the name of the site that each is about."""
    values = (site["value"] for site in sites.values())
    return {x.site: x for x in values if isinstance(x, Note) and x.topic == topic}
