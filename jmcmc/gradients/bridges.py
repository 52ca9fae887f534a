"""log Z from a tempered run, as a sum of ratios between neighbouring rungs (Bennett 1976).

For any c, Z_cold / Z_hot = e^c E_hot[sigmoid(w - c)] / E_cold[sigmoid(c - w)], where w is the log
ratio of the two densities. The terms are bounded, so the error bar can be trusted.
"""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.gradients.jackknife import Jackknife, group_edges
from jmcmc.pytree import static
from jmcmc.samplers.tempering.replicas import Record, Replicas
from jmcmc.samplers.tempering.tempered import Tempered


class Bridged(Tempered):
    """Tempering that also averages Bennett's terms, apart for each part of a run of `steps`."""

    steps: jax.Array = None  # type: ignore[assignment]
    parts_of_run: int = static(repr=False)
    # The mixture proposal does nothing for the hot rungs, which the estimate needs just as much.
    trips_a_step: ClassVar[float] = 1.0

    def __init__(self, tempered: Tempered, chains: int, draws: int, thin: int) -> None:
        """With the parts that the jackknife will cut each chain into."""
        parts = max((len(group_edges(chains, draws)) - 1) // chains, 1)
        vars(self).update(vars(tempered), steps=np.float32(draws * thin), parts_of_run=parts)

    def measure(self, replicas: Replicas, record: Record | None) -> dict[str, jax.Array]:
        excess = replicas.target - replicas.base
        # Any c is right, and one near w is efficient. The reference's own w can be wild.
        centre = (excess[:-1] + excess.at[-1].set(excess[-2])[1:]) / 2
        centre, part = jnp.where(jnp.isfinite(centre), centre, 0), jnp.zeros(())
        if record is not None:
            centre = jnp.where(record.scans == 0, centre, record.means["centre"])
            part = jnp.floor(record.scans * (self.parts_of_run / (self.steps * self.scans)))
        gaps = -jnp.diff(self.betas)
        terms = jax.nn.sigmoid(gaps * jnp.stack([excess[1:] - centre, centre - excess[:-1]]))
        current = np.arange(self.parts_of_run) == jnp.minimum(part, self.parts_of_run - 1)
        return {
            **super().measure(replicas, record),
            "centre": centre,
            "terms": jnp.where(current[:, None, None], terms, 0),
            "uncovered": (~(replicas.base[0] > -np.inf)).astype(gaps.dtype),
        }


@functools.partial(jax.jit, static_argnames="draws")
def log_ratio(betas: jax.Array, record: Record, draws: int) -> tuple[jax.Array, jax.Array]:
    """log Z, and how much lower it is without each of the jackknife's groups of draws."""
    centres, terms = record.means["centre"], record.means["terms"]
    chains, parts = terms.shape[:2]
    gaps, common = -jnp.diff(betas), jnp.median(centres, 0)
    # Each chain has its own c. These weights make its two sums stand for the common one.
    tilt = jnp.exp(jnp.clip(gaps * (centres - common) / 2, -40, 40))
    terms = (terms * jnp.stack([tilt, 1 / tilt], 1)[:, None]).reshape(chains * parts, 2, -1)
    edges = group_edges(chains, draws)
    groups = np.searchsorted(edges, np.arange(chains * parts) * draws // parts, "right") - 1
    sums = jax.ops.segment_sum(terms, groups, len(edges) - 1)
    rest = Jackknife(sums.sum(0), sums, None).map(lambda x: jnp.log(x[0] / x[1]).sum())
    # The gaps sum to 1, so a large constant in the density is rounded only once.
    return common[0] + ((gaps * (common - common[0])).sum() + rest.whole), rest.shifts
