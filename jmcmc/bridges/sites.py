"""Read a NumPyro model's sites: their supports, and their joint density."""

import copy
import inspect
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from jmcmc.bridges import constraints, paths, tracing
from jmcmc.bridges.parts import part
from jmcmc.bridges.tracing import Model, Note, Site
from jmcmc.core.dependent import Dependent
from jmcmc.core.support import Bounded, Integer, Support
from jmcmc.pytree import is_traced
from jmcmc.tracing.staging import Staged, stage


class Latent(NamedTuple):
    """A site to sample. `support` lacks the `computed` bounds, which the model works out."""

    like: jax.ShapeDtypeStruct
    support: Support
    computed: tuple[str, ...]
    is_scanned: bool

    @property
    def is_path(self) -> bool:
        """Whether it takes one of the same few whole numbers at each of a scan's steps."""
        support = self.support
        if not self.is_scanned or not isinstance(support, Integer) or self.like.shape[0] < 2:
            return False
        is_uniform = not any(np.ndim(end) for end in (support.low, support.high))
        return is_uniform and 1 < (support.count or 0) <= paths.MOST_VALUES


class Reading(NamedTuple):
    """What a run of the model gives at one position.

    Attributes:
        bounds: the computed ones.
        terms: for each path, the terms of the log-density that go with each of its entries.
    """

    logdensity: Any
    deterministic: dict[str, Any]
    bounds: dict[str, dict[str, Any]]
    terms: dict[str, jax.Array]


def find_latents(model: Model) -> dict[str, Latent]:
    """The latent sites, in the order that the model meets them. Only shapes are computed."""
    found, scanned = {}, {}

    def run(zero: jax.Array) -> dict[str, jax.Array]:
        def placeholder(site: Site) -> jax.Array:
            _refuse_unless_random(site)
            constraint = found[site["name"]] = constraints.entrywise(site["fn"].support)
            scanned[site["name"]] = tracing.step_of(site) is not None
            dtype = jnp.result_type(int if constraint.is_discrete else float)
            return jnp.full(tracing.shape_of(site), zero, dtype)

        trace = tracing.trace(model, placeholder)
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
        latents[name] = Latent(like, support, tuple(computed), scanned[name])
    return latents


def read(model: Model, latents: dict[str, Latent], position: Site) -> Reading:
    """Run the model with its latent sites at `position`."""

    def value(site: Site) -> jax.Array:
        name = site["name"]
        if latents[name].computed:
            ends = constraints.bounds(constraints.entrywise(site["fn"].support))
            shape = tracing.shape_of(site)
            moving = {end: jnp.broadcast_to(ends[end], shape) for end in latents[name].computed}
            tracing.note(site, "bounds", moving)
        if (unused := _unused_entries(site)) is not None:
            tracing.note(site, "unused entries", unused)
        if latents[name].is_path:
            tracing.note(site, "steps", None)
        return position[name]

    trace = tracing.trace(model, value)
    terms = [_log_prob(site) for site in trace.values() if site["type"] == "sample"]
    total, inside = sum(map(jnp.sum, terms), jnp.zeros(())), jnp.ones((), bool)
    deterministic = {
        name: site["value"]
        for name, site in trace.items()
        if site["type"] == "deterministic" and not isinstance(site["value"], Note)
    }
    for name, note in tracing.notes(trace, "unused entries").items():
        total += _log_prior(trace[name], note.value)
    bounds = {name: note.by_step() for name, note in tracing.notes(trace, "bounds").items()}
    for name, latent in latents.items():
        x, ends = position[name], _known_bounds(latent.support) | bounds.get(name, {})
        if latent.support.is_discrete:
            # As a term for each entry, which `Enumerate` can update without reading the others.
            total += jnp.where(x == jnp.clip(x, ends["low"], ends["high"]), 0, -np.inf).sum()
        else:
            inside &= latent.support.contains(x)
            inside &= Bounded(**ends).contains(x) if latent.computed else True
    by_entry = {
        name: note.replace(value=_by_entry(terms, position[name].shape)).by_step()
        for name, note in tracing.notes(trace, "steps").items()
    }
    return Reading(jnp.where(inside, total, -np.inf), deterministic, bounds, by_entry)


def _by_entry(terms: list[jax.Array], shape: tuple[int, ...]) -> jax.Array:
    """The sum of the terms whose first axes have this shape, over their other axes."""
    aligned = (x.reshape(*shape, -1).sum(-1) for x in terms if x.shape[: len(shape)] == shape)
    return sum(aligned, jnp.zeros(shape))


def support_of(name: str, latents: dict[str, Latent], whole: Staged) -> Support:
    """A site's support with its computed bounds. `whole` is `read`, staged."""
    fixed, computed = latents[name].support, latents[name].computed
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


def _refuse_unless_random(site: Site) -> None:
    if isinstance(tracing.layers_of(site["fn"])[-1], dist.Delta):
        raise ValueError(
            f"Site {site['name']!r} is a Delta, which has no density. Use numpyro.deterministic."
        )


def _unused_entries(site: Site) -> jax.Array | None:
    """Of a site that `obs_mask` made, the entries for which the model takes another site's.

    Its name and its mask prove nothing, as a user may write the same and use every entry. Only the
    function that called `numpyro.sample` tells them apart.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not numpyro.sample.__code__:
        frame = frame.f_back
    caller = frame and frame.f_back
    if caller is None or caller.f_code is not numpyro.primitives._masked_observe.__code__:
        return None
    is_observed = jnp.asarray(caller.f_locals["obs_mask"], bool)
    is_second = "observed" in caller.f_locals
    return jnp.broadcast_to(is_observed == is_second, site["fn"].batch_shape)


def _log_prior(site: Site, unused: jax.Array) -> jax.Array:
    """Unused entries have no density, and would drift for ever. A prior changes no other entry."""
    terms = _unvalidated(tracing.layers_of(site["fn"]), unmasked=True).log_prob(site["value"])
    return jnp.where(unused, terms, 0).sum()


def _log_prob(site: Site) -> jax.Array:
    """A term for each of its entries."""
    layers = tracing.layers_of(site["fn"])
    if not site["is_observed"] or _is_known_possible(site, layers):
        layers[0] = _unvalidated(layers)
    with numpyro.validation_enabled():
        terms = layers[0].log_prob(jnp.asarray(site["value"]))
    return jnp.asarray(terms if site["scale"] is None else site["scale"] * terms)


def _is_known_possible(site: Site, layers: list[Any]) -> bool:
    """Whether an observation is seen to be in its support now, so that no step need check it."""
    core = layers[-1]
    is_validated = vars(core).get("_validate_args", True)
    if tracing.is_masked(layers) or isinstance(core, dist.Unit) or not is_validated:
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


def _unvalidated(layers: list[Any], unmasked: bool = False) -> Any:
    """The outermost layer, without its test of the value. Tests of parts, as in a mixture, stay."""
    outer = copy.copy(layers[0])
    outer._validate_args = False
    if unmasked and isinstance(outer, dist.MaskedDistribution):
        outer._mask = True
    if layers[1:]:
        outer.base_dist = _unvalidated(layers[1:], unmasked)
    return outer
