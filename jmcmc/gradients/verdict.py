"""Judge an estimate by the terms that it averages, and not by each coordinate of the position."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.target import Target
from jmcmc.gradients.branches import MOVING, NOTHING, POSITION, Source, mark
from jmcmc.gradients.jackknife import ENOUGH_GROUPS, Jackknife, along_groups
from jmcmc.pytree import PyTree
from jmcmc.tracing.staging import Program, Staged

SENTENCES = {
    "few": (
        "The terms that the estimate averages have too small an effective sample size to trust it "
        "or its error bar. Take more draws or chains, or reparameterise."
    ),
    "unmixed": (
        "The chains disagree about the estimate by more than their own errors allow. Run longer or "
        "reparameterise. If they are in separate modes, sample with jm.Tempered."
    ),
    "unseen": (
        "An entry of f has one value in all the draws, so its error bar and derivatives ignore any "
        "event that no draw has. Take more draws, or sample from a density that favours the event "
        "and put the weight in f. If the entry is certain, leave it out of f."
    ),
}
# The run's checks that ask only how well each coordinate is known.
COORDINATE_TOPICS = frozenset(["unmixed", "few", "short", "heavy tail", "apart", "drifting"])
_ESS_NEEDED = 400
# With fewer effective draws than this in each, chains may all still show where they began.
_ESS_PER_CHAIN = 4
_FALSE_ALARM = 0.002


class Mixing(NamedTuple):
    """Whether the terms are too few, differ between chains, or leave it to the coordinates."""

    few: jax.Array
    unmixed: jax.Array
    undecided: jax.Array


def mixing(jackknife: Jackknife, chains: int, draws: jax.Array) -> Mixing:
    """By batch means, since a derivative's terms are known only as sums over groups of draws."""
    from scipy.special import fdtri

    def flat(tree: PyTree, *groups: int) -> jax.Array:
        return jnp.concatenate([x.reshape(*groups, -1) for x in jax.tree.leaves(tree)], -1)

    groups = len(jackknife.shares)
    shifts, scrambled = flat(jackknife.shifts, groups), flat(jackknife.scrambled, groups)
    unit, floats = abs(shifts).max(0), jnp.finfo(shifts.dtype)
    varies = (unit > floats.eps * abs(flat(jackknife.whole)) / 4) & scrambled.any(0)
    weights = along_groups(jackknife.shares, shifts) ** -0.5
    shifts, scrambled = shifts / unit * weights, scrambled / unit * weights
    ess = jnp.where(varies, draws * (scrambled**2).sum(0) / (shifts**2).sum(0), np.inf).min()

    level, parts = 1 - _FALSE_ALARM / len(unit), groups // chains
    unmixed = jnp.bool_(False)
    if chains > 1 and parts > 1:
        by_chain = shifts.reshape(chains, parts, -1)
        ratio = parts * by_chain.mean(1).var(0, ddof=1) / by_chain.var(1, ddof=1).mean(0)
        unmixed = (varies & (ratio > fdtri(chains - 1, groups - chains, level))).any()
    few = ess * fdtri(groups - 1, groups - 1, level) < _ESS_NEEDED
    undecided = (ess < max(_ESS_NEEDED, _ESS_PER_CHAIN * chains)) | (groups < ENOUGH_GROUPS)
    return Mixing(few, unmixed, undecided)


def unseen_event(target: Target, f: Staged, position: PyTree, mean: Jackknife) -> Any:
    """Whether an entry of `f` that could have another value has the same one in every draw."""
    discrete = tuple(support.is_discrete for support, _ in target.leaves(position))
    kinds = _ways_to_be_constant(f.program, discrete)
    return _is_constant(mean, kinds) if any(map(any, kinds)) else np.False_


@functools.lru_cache(maxsize=64)
def _ways_to_be_constant(
    program: Program, discrete: tuple[bool, ...]
) -> tuple[tuple[bool, bool], ...]:
    """For each result: whether it branches on the position, and whether it reads discrete leaves.

    A constant that does neither is an identity, such as the square of a spin.
    """
    data = [NOTHING] * (len(program.closed.in_avals) - len(discrete))
    branching = mark(program.closed, data + [MOVING] * len(discrete)).results
    reading = mark(program.closed, data + [POSITION if d else NOTHING for d in discrete]).results
    return tuple(
        (bool(first & (Source.SUSPECT | Source.KINK)), bool(second))
        for first, second in zip(branching, reading, strict=True)
    )


@functools.partial(jax.jit, static_argnames="kinds")
def _is_constant(mean: Jackknife, kinds: tuple[tuple[bool, bool], ...]) -> jax.Array:
    parts = map(jax.tree.leaves, (mean.whole, mean.shifts, mean.scrambled))
    flags = [
        (~(shifts.any(0) | scrambled.any(0)) & (branches | (counts & (whole == 0)))).any()
        for (branches, counts), whole, shifts, scrambled in zip(kinds, *parts, strict=True)
    ]
    return jnp.stack(flags).any()
