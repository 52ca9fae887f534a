"""Values that the chains never took, or hardly ever: are they improbable, or out of reach?

The draws cannot tell, so the density is evaluated there. Outside a trace, nothing is compiled for
that unless some entry is in doubt.

neighbours.py   the discrete entries as one vector, and the odds of their nearby values
proof.py        which values the density rules out whatever the other entries are
joint.py        the odds of a value once other entries have followed it
totals.py       whether moves of pairs reach every state that fixed sums allow
ends.py         mass at the end of an interval that no chain reached
unused.py       continuous entries that nothing reads
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.bridges import paths
from jmcmc.core.blackbox import boxes_in
from jmcmc.core.check import DOUBTFUL, Check, check
from jmcmc.core.kernel import Kernel
from jmcmc.core.model import Model
from jmcmc.core.sampler import moves, samplers_in
from jmcmc.core.support import Bounded
from jmcmc.core.target import Target
from jmcmc.pytree import Array, PyTree, is_traced, namespace, take
from jmcmc.results.sampler_statistics import SamplerStatistics
from jmcmc.run.checks.immobile import ends, joint, neighbours, proof, totals, unused
from jmcmc.samplers.locality.sums import Sums
from jmcmc.samplers.pairs import ascending
from jmcmc.tracing.staging import Staged

# Below this variance, the limits on R-hat and ESS would pass an entry that made a single visit.
_RARE_VARIANCE = 0.015
# A value is under-visited if its odds exceed this, plus a multiple of how often it was seen.
_TOLERATED_ODDS, _CHANCE = 0.02, 3.0
_MOST_CHAINS = 16


class Findings(NamedTuple):
    """`unused`: neither `keep` nor the density reads any continuous entry that stood still."""

    checks: tuple[Check, ...]
    unused: Any


def examine(
    kernel: Kernel,
    keep: Staged | None,
    visited: list[PyTree],
    sd: Any,
    sampler_statistics: SamplerStatistics,
) -> Findings:
    """From the chains' last positions and those before their first draw, and the records' sds."""
    target = kernel.target
    supports = [support for support, _ in target.leaves(visited[0])]
    discrete = [support.is_discrete for support in supports]
    is_plain = keep is None and not any(s.is_discrete or isinstance(s, Bounded) for s in supports)
    if is_plain or isinstance(target.logdensity, Model):
        return Findings((), np.False_)
    xp = namespace((target, keep, visited, sd, sampler_statistics.acceptance))
    states = jax.tree.map(
        lambda *rows: xp.concatenate([xp.asarray(x)[:_MOST_CHAINS] for x in rows]), *visited
    )
    same = [(x == x[0]).all(0).ravel() for x in jax.tree.leaves(states)]
    can_ask = target.logdensity is not None and not boxes_in(target)

    is_unused: Any = np.False_
    if keep is not None and not all(discrete) and not boxes_in(target):
        still = [flags & (not d) for flags, d in zip(same, discrete, strict=True)]
        probe = functools.partial(unused.is_unused, target, keep, states, still)
        is_unused = _when(xp.concatenate(still).any(), probe, np.False_)

    checks = _far_end(xp, target, states) if can_ask else ()
    if any(discrete):
        sd = xp.asarray(sd)
        variance = sd**2 if keep is None else None
        rare = xp.concatenate(same)
        if variance is not None:
            probed = [
                (x[: neighbours.STATES] == x[0]).all(0).ravel() for x in jax.tree.leaves(states)
            ]
            rare = xp.concatenate(probed) & (variance < _RARE_VARIANCE)
        if can_ask:
            held = None
            if any(part.traits().moves_pairs for part in samplers_in(kernel.sampler)):
                target = ascending(target)
                held, tied = _fixed_sums(target, states)
                checks += tied
            drawn_whole = _drawn_whole(xp, kernel, states, sampler_statistics)
            checks += _by_density(xp, target, states, rare, variance, drawn_whole, held)
        else:
            constant = rare & (sd == 0 if keep is None else (sd == 0).any())
            checks += (_whole_leaf(xp, target, states, constant),)
    return Findings(checks, is_unused)


def _far_end(xp: ModuleType, target: Target, states: PyTree) -> tuple[Check, ...]:
    near = ends.near_one_end(xp, target, states)
    if not (flags := [leaf.any() for leaf in jax.tree.leaves(near) if leaf.size]):
        return ()
    probe = functools.partial(ends.unvisited, target, states, near)
    failed, entry = _when(xp.stack(flags).any(), probe, (np.False_, np.int32(0)))
    return (check("far end", DOUBTFUL, failed, entry=entry),)


def _fixed_sums(target: Target, states: PyTree) -> tuple[totals.Held | None, tuple[Check, ...]]:
    if Sums.of(target, take(states, 0)) is None:
        return None, ()
    held = _fetched(totals.held(target, states))
    return held, (_first("tied", held.doubtful, neighbours.entries(target, states)),)


def _whole_leaf(xp: ModuleType, target: Target, states: PyTree, constant: Array) -> Check:
    """With no density to ask, the evidence is that other entries of the same leaf did change."""
    flags, first = [], 0
    for support, rows in target.leaves(states):
        size = rows[0].size
        free = support.is_discrete and getattr(support, "count", None) != 1
        flags.append(xp.full(size, constant[first : first + size].all() & free))
        first += size
    return _first("constant", xp.concatenate(flags), np.arange(first, dtype=np.int32))


def _drawn_whole(
    xp: ModuleType, kernel: Kernel, states: PyTree, sampler_statistics: SamplerStatistics
) -> Array:
    """Which entries are in a path that is drawn exactly, as its proposals' acceptance shows."""
    exact: Any = False
    for (_, part), rates in zip(moves(kernel.sampler), sampler_statistics.acceptance, strict=True):
        if (traits := part.traits()).whole_block and traits.reads_density:
            exact = xp.asarray(rates).mean() > 0.99
    pairs = kernel.target.leaves(states)
    return exact & np.concatenate([np.full(x[0].size, isinstance(s, paths.Path)) for s, x in pairs])


def _by_density(
    xp: Any,
    target: Target,
    states: PyTree,
    rare: Any,
    variance: Any,
    drawn_whole: Any,
    held: totals.Held | None,
) -> tuple[Check, ...]:
    entries = neighbours.entries(target, states)
    if not entries.size:
        return ()
    topics = ("blocked", "unchanged", "unweighed")
    passed = tuple(check(topic, DOUBTFUL, np.False_, entry=np.int32(0)) for topic in topics)
    rare, variance = rare[entries], None if variance is None else variance[entries]

    def probe() -> tuple[Check, ...]:
        survey = _fetched(neighbours.survey(target, states, rare))
        chosen = xp.asarray(entries)[survey.entries]
        weighed = survey.rare & xp.isfinite(survey.odds[0])
        paired, moves_jointly = None, survey.moves_jointly
        if held is not None:
            paired = _fetched(totals.paired(target, states, held, survey.entries))
            moves_jointly = paired.is_free
            weighed = xp.where(paired.tied, survey.rare & xp.isfinite(paired.odds[0]), weighed)
        isolated = survey.isolated & ~moves_jointly & ~xp.asarray(drawn_whole)[chosen]
        ruled_out = functools.partial(proof.ruled_out, target, states)
        blocked = (
            isolated
            & ~_when(isolated.any(), ruled_out, np.zeros(len(entries), bool))[survey.entries]
        )

        # With `keep` the visits are not recorded, and a sampler is trusted to follow the odds.
        seen = (
            xp.exp(xp.minimum(survey.odds.max(0), 0))
            if variance is None
            else variance[survey.entries]
        )
        limit = xp.log(_TOLERATED_ODDS + _CHANCE * seen)
        unchanged = survey.rare & (_typical(xp, survey.odds) > limit)

        weigh = functools.partial(
            joint.odds, target, states, rare, survey, weighed, paired, variance is not None
        )
        odds = _when(weighed.any(), weigh, np.full(survey.odds.shape, -np.inf, np.float32))
        unweighed = weighed & ~unchanged & (_typical(xp, odds) > limit)
        failures = blocked, unchanged, unweighed
        return tuple(_first(t, flags, chosen) for t, flags in zip(topics, failures, strict=True))

    return _when(rare.any(), probe, passed)


def _typical(xp: ModuleType, odds: Array) -> Array:
    """A low value over the states, since at any one the odds may be high by chance."""
    return xp.sort(odds, 0)[len(odds) // 4]


def _first(topic: str, failed: Array, entries: Array) -> Check:
    entry = namespace(failed).asarray(entries)[failed.argmax()]
    return check(topic, DOUBTFUL, failed.any(), entry=entry)


def _when(condition: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`compute()` or `otherwise`. Outside a trace, what is not needed is not compiled."""
    if is_traced(condition):
        return jax.lax.cond(condition, compute, lambda: jax.tree.map(jnp.asarray, otherwise))
    return _fetched(compute()) if condition else otherwise


def _fetched(tree: PyTree) -> PyTree:
    return tree if is_traced(tree) else jax.device_get(tree)
