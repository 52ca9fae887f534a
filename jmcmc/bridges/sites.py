"""Run a NumPyro model, and read its sites."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro import handlers

from jmcmc.bridges import constraints
from jmcmc.bridges.parts import part
from jmcmc.core.dependent import Dependent
from jmcmc.core.pytree import is_traced
from jmcmc.core.staging import Staged, stage
from jmcmc.core.support import Bounded, Support

Site = dict[str, Any]
_WRAPPERS = dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution
# Ends the names of the deterministic sites that carry bounds out of `scan` and `cond`.
_NOTE = "<jmcmc>"


class Latent(NamedTuple):
    """A site to sample. `support` lacks the `computed` bounds, which the model works out."""

    like: jax.ShapeDtypeStruct
    support: Support
    computed: tuple[str, ...]


class Reading(NamedTuple):
    """What a run of the model gives at one position. `bounds` are the computed ones."""

    logdensity: Any
    deterministic: dict[str, Any]
    bounds: dict[str, dict[str, Any]]


def find_latents(model: Callable[[], None]) -> dict[str, Latent]:
    """The latent sites, in the order that the model meets them. Only shapes are computed."""
    found = {}

    def run(zero: jax.Array) -> dict[str, jax.Array]:
        def placeholder(site: Site) -> jax.Array:
            _refuse_unless_random(site)
            constraint = found[site["name"]] = constraints.entrywise(site["fn"].support)
            dtype = jnp.result_type(int if constraint.is_discrete else float)
            return jnp.full(_shape(site), zero, dtype)

        trace = _trace(model, placeholder)
        return {name: trace[name]["value"] for name in found}

    values = jax.eval_shape(run, 0)
    if not found:
        raise ValueError("The model has no latent sites: every numpyro.sample in it is observed.")
    latents = {}
    for name, constraint in found.items():
        like = jax.ShapeDtypeStruct(values[name].shape, values[name].dtype)
        computed = [
            end for end, bound in constraints.bounds(constraint).items() if is_traced(bound)
        ]
        support = constraints.fixed_support(name, constraint, like)
        latents[name] = Latent(like, support, tuple(computed))
    return latents


def read(model: Callable[[], None], latents: dict[str, Latent], position: Site) -> Reading:
    """Run the model with its latent sites at `position`."""

    def value(site: Site) -> jax.Array:
        name = site["name"]
        if latents[name].computed:
            ends = constraints.bounds(constraints.entrywise(site["fn"].support))
            note = {
                end: jnp.broadcast_to(ends[end], _shape(site)) for end in latents[name].computed
            }
            step = site["infer"].get("_scan_current_index")
            numpyro.deterministic(f"{_NOTE}{name}{_NOTE}", (note, step))
        return position[name]

    trace = _trace(model, value)
    total, inside, deterministic, bounds = jnp.zeros(()), jnp.ones((), bool), {}, {}
    for name, site in trace.items():
        if site["type"] == "sample":
            total += _log_prob(site, trace)
        elif site["type"] == "deterministic" and name.endswith(_NOTE):
            note, steps = site["value"]
            # A reversed scan takes its values in the order of its steps, but stacks the other way.
            ends = {end: bound if steps is None else bound[steps] for end, bound in note.items()}
            bounds[name.split(_NOTE)[1]] = ends
        elif site["type"] == "deterministic":
            deterministic[name] = site["value"]
    for name, latent in latents.items():
        x, ends = position[name], _known_bounds(latent.support) | bounds.get(name, {})
        if latent.support.is_discrete:
            # As a term for each entry, which `Enumerate` can update without reading the others.
            total += jnp.where(x == jnp.clip(x, ends["low"], ends["high"]), 0, -np.inf).sum()
        else:
            inside &= latent.support.contains(x)
            inside &= Bounded(**ends).contains(x) if latent.computed else True
    return Reading(jnp.where(inside, total, -np.inf), deterministic, bounds)


def support_of(name: str, latents: dict[str, Latent], whole: Staged) -> Support:
    """A site's support with its computed bounds. `whole` is `read`, staged."""
    _, fixed, computed = latents[name]
    if not computed:
        return fixed
    known, moving = _known_bounds(fixed), {}
    for end in computed:
        bound = part(whole, lambda reading, end=end: reading.bounds[name][end])  # type: ignore[misc]
        if bound.reads:
            moving[end] = bound
        else:
            known[end] = bound.evaluate({})
    rank = list(latents).index(name)
    reads = {other for bound in moving.values() for other in bound.reads}
    # Within a scan, a bound can read earlier steps of its own site. The density then confines it.
    if not moving or fixed.is_discrete or not reads <= set(list(latents)[:rank]):
        return constraints.between(fixed.is_discrete, known)

    def given(position: Site) -> Support:
        return Bounded(**known | {end: bound.evaluate(position) for end, bound in moving.items()})

    return Dependent(stage(given, {name: latent.like for name, latent in latents.items()}), rank)


def _known_bounds(support: Support) -> dict[str, Any]:
    return {end: getattr(support, end, None) for end in ("low", "high")}


def _trace(model: Callable[[], None], value_of_latent: Callable[[Site], Any]) -> dict[str, Site]:
    def substitute(site: Site) -> Any:
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(
                f"Plate {site['name']!r} subsamples its data, which would give draws from the "
                "wrong posterior. Remove subsample_size."
            )
        is_latent = site["type"] == "sample" and not site["is_observed"]
        return value_of_latent(site) if is_latent else None

    # The key is for initialising networks. A site that asked for one would be fixed by chance.
    seeded = handlers.seed(model, 0, hide_types=["sample", "plate", "control_flow"])
    # Validation is what makes the density zero where data lie outside a moving support.
    with numpyro.validation_enabled():
        return handlers.trace(handlers.substitute(seeded, substitute_fn=substitute)).get_trace()


def _shape(site: Site) -> tuple[int, ...]:
    return site["fn"].shape(site["kwargs"]["sample_shape"])


def _layers(distribution: Any) -> list[Any]:
    """A distribution and those inside it that have the same support, outermost first."""
    inner = _layers(distribution.base_dist) if isinstance(distribution, _WRAPPERS) else []
    return [distribution, *inner]


def _refuse_unless_random(site: Site) -> None:
    if isinstance(_layers(site["fn"])[-1], dist.Delta):
        raise ValueError(
            f"Site {site['name']!r} is a Delta, which has no density. Use numpyro.deterministic."
        )


def _log_prob(site: Site, trace: dict[str, Site]) -> jax.Array:
    layers = _layers(site["fn"])
    # `obs_mask` leaves unused entries with no prior, to drift for ever. A prior changes no other.
    stem, _, suffix = site["name"].rpartition("_")
    if suffix == "unobserved" and f"{stem}_observed" in trace and site["scale"] is None:
        layers = layers[-1:]
    if not site["is_observed"] or _is_known_possible(site, layers):
        layers[0] = _unvalidated(layers)
    with numpyro.validation_enabled():
        terms = layers[0].log_prob(jnp.asarray(site["value"]))
    return jnp.sum(terms if site["scale"] is None else site["scale"] * terms)


def _is_known_possible(site: Site, layers: list[Any]) -> bool:
    """Whether an observation is seen to be in its support now, so that no step need check it."""
    core = layers[-1]
    is_masked = any(isinstance(layer, dist.MaskedDistribution) for layer in layers)
    if is_masked or isinstance(core, dist.Unit) or not vars(core).get("_validate_args", True):
        return False
    support = constraints.entrywise(core.support)
    if is_traced((site["value"], support)) or dist.constraints.is_dependent(support):
        return False
    possible = support(np.asarray(site["value"]))
    if not is_traced(possible) and not np.all(possible):
        index = tuple(map(int, np.argwhere(~np.asarray(possible))[0]))
        raise ValueError(
            f"Site {site['name']!r} is observed outside its support, {support}"
            + (f", first at index {list(index)}" if index else "")
            + ". Mend the data, or leave entries out with numpyro.handlers.mask."
        )
    return not is_traced(possible)


def _unvalidated(layers: list[Any]) -> Any:
    """The outermost layer, without its test of the value. Tests of parts, as in a mixture, stay."""
    outer = copy.copy(layers[0])
    outer._validate_args = False
    if layers[1:]:
        outer.base_dist = _unvalidated(layers[1:])
    return outer
