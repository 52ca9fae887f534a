"""Decide whether to trust a run. Verdicts are arrays, so that they cross `jit` and `vmap`."""

import math
from collections.abc import Iterator
from statistics import NormalDist
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc import diagnostics
from jmcmc.core.kernel import Kernel
from jmcmc.core.pytree import Frozen, PyTree, is_float, is_traced, namespace, static
from jmcmc.core.sampler import moves
from jmcmc.core.state import Fault, State
from jmcmc.run.tally import Tally
from jmcmc.samplers.conditional import MISMATCH_LIMIT

INVALID, DOUBTFUL, NOTABLE = "invalid", "doubtful", "notable"
# Past this many chain means, fetching them costs more than judging them where they are.
_MOST_ON_HOST = 2**17
_LONG_CHAIN = 200
_RHAT_EXCESS = 0.01
_FALSE_ALARM = 0.01
_ESS_PER_CHAIN, _ESS_ENOUGH = 100, 400
# Shares of steps. Below them a fault is mentioned, and above them it is a problem.
_TOLERATED = {Fault.NAN_PROPOSAL: 0.002, Fault.DIVERGENT: 0.002, Fault.AT_EDGE: 0.005}


class Check(Frozen):
    """One verdict. `messages.py` has the sentence for its `topic`, which `details` fill in."""

    failed: Any
    details: dict[str, Any]
    topic: str = static()
    severity: str = static()
    block: str = static("")
    # For a topic that `messages.py` does not know. With no `details`, it is given verbatim.
    sentence: str = static("", repr=False)


class Evidence(NamedTuple):
    """What a run leaves to be judged.

    Attributes:
        visited: a few positions of every chain, from different times.
        faults: each chain's `Fault` bits from outside the tally.
        continuous: which recorded quantities are continuous leaves, and so should never repeat.
    """

    kernel: Kernel
    example: PyTree
    states: State
    tally: Tally
    statistics: diagnostics.Statistics
    visited: list[PyTree]
    faults: Any
    restarted: Any
    continuous: np.ndarray
    steps: Any


def assess(evidence: Evidence) -> tuple[Check, ...]:
    def continuous(positions: PyTree) -> list[Any]:
        pairs = evidence.kernel.target.leaves(positions)
        return [leaf for support, leaf in pairs if not support.is_discrete and is_float(leaf)]

    # No check reads the other leaves, and a lattice's are too large to fetch for nothing.
    visited, states = map(continuous, evidence.visited), evidence.states.replace(position=None)
    evidence = evidence._replace(visited=list(visited), states=states)
    evidence = evidence._replace(steps=np.float32(evidence.steps))
    if is_traced(evidence):
        return _checks(jnp, evidence)
    if jax.default_backend() != "cpu" and evidence.statistics.chain_mean.size > _MOST_ON_HOST:
        return jax.device_get(_checks_on_device(evidence))
    arrays = jax.device_get(evidence._replace(kernel=None, example=None))  # type: ignore[arg-type]
    return _checks(np, arrays._replace(kernel=evidence.kernel, example=evidence.example))


@jax.jit
def _checks_on_device(evidence: Evidence) -> tuple[Check, ...]:
    return _checks(jnp, evidence)


def _checks(xp: Any, evidence: Evidence) -> tuple[Check, ...]:
    with np.errstate(all="ignore"):
        return (*_faults(xp, evidence), *_precision(xp, evidence), *_mixing(xp, evidence))


def _check(topic: str, severity: str, failed: Any, block: str = "", **details: Any) -> Check:
    return Check(failed, details, topic, severity, block)


def _faults(xp: Any, evidence: Evidence) -> Iterator[Check]:
    tally, parts = evidence.tally, list(moves(evidence.kernel.sampler))
    # Rows are the samplers, and then whatever cannot be put down to one.
    faults = xp.stack([*tally.faults, evidence.faults])
    for fault in Fault:
        if fault not in (*_TOLERATED, Fault.TREE_DEPTH):
            seen = fault.among(faults).ravel()
            move, chain = divmod(seen.argmax(), faults.shape[1])
            yield _check(str(fault.name), INVALID, seen.any(), move=move, chain=chain)
    for fault in (*_TOLERATED, Fault.TREE_DEPTH):
        counts = tally.count(fault).astype(np.float32)
        share = counts.mean() / evidence.steps
        details: dict[str, Any] = {"count": counts.sum(), "share": share, "chain": counts.argmax()}
        if fault == Fault.NAN_PROPOSAL:
            details["located"] = np.False_  # For `probes.py` to decide.
        serious = share > _TOLERATED.get(fault, 1)
        yield _check(str(fault.name), DOUBTFUL, serious, **details)
        yield _check(str(fault.name), NOTABLE, (share > 0) & ~serious, **details)
    for name, part, _ in parts:
        if (mismatch := getattr(part, "mismatch", None)) is not None:
            mismatch = namespace(mismatch).asarray(mismatch)
            yield _check("mismatch", DOUBTFUL, mismatch > MISMATCH_LIMIT, name, score=mismatch)
    for topic, failed, text, values in evidence.kernel.sampler.verdicts(evidence.states.memory):
        yield Check(failed, values, topic, DOUBTFUL, sentence=text)
    restarted = evidence.restarted
    yield _check(
        "restarted", NOTABLE, restarted.any(), count=restarted.sum(), chain=restarted.argmax()
    )


def _precision(xp: Any, evidence: Evidence) -> Iterator[Check]:
    kernel, logdensity = evidence.kernel, evidence.states.logdensity
    if any(part.compares_densities for _, part, _ in moves(kernel.sampler)):
        size = abs(logdensity).min()
        coarse = xp.isfinite(size) & (size * np.finfo(logdensity.dtype).eps >= 0.5)
        yield _check("coarse density", INVALID, coarse, size=size)

    roams = jax.tree.leaves(kernel.sampler.roams(kernel.target, evidence.example))
    visited = map(xp.concatenate, zip(*evidence.visited, strict=True))
    columns: list[Any] = []
    pairs = kernel.target.leaves(evidence.example)
    for (support, leaf), free in zip(pairs, roams, strict=True):
        if support.is_discrete or not is_float(leaf):
            columns.append(np.zeros((3, leaf.size), bool))
            continue
        rows = next(visited)
        rows, floats = rows.reshape(len(rows), leaf.size), jnp.finfo(leaf.dtype)
        size, span = abs(rows).max(0), rows.max(0) - rows.min(0)
        movable = support.movable(leaf.shape).ravel()
        rounding = free & movable & (span <= 4 * floats.eps * size) & (size > 0)
        columns.append(xp.stack([size > floats.max * 1e-4, rounding, movable & (span == 0)]))
    huge, rounding, still = xp.concatenate(columns, 1)
    # Accepted moves that change nothing are lost in rounding. Rejected ones are merely too big.
    accepting = xp.stack(evidence.tally.acceptance).mean(1).min() > 0.02
    enough = evidence.steps * len(evidence.faults) >= 100
    yield _check("improper", INVALID, np.False_, entry=np.int32(0))  # For `probes.py` to decide.
    yield _check("overflow", INVALID, huge.any(), entry=huge.argmax())
    yield _check(
        "coarse position", INVALID, rounding.any() & accepting & enough, entry=rounding.argmax()
    )
    yield _check("still", DOUBTFUL, still.any(), entry=still.argmax())


def _mixing(xp: Any, evidence: Evidence) -> Iterator[Check]:
    stats = evidence.statistics
    chains, quantities = stats.chain_mean.shape
    varies = stats.sd != 0
    yield _check(
        "not finite",
        DOUBTFUL,
        ~xp.isfinite(stats.mean).all(),
        quantity=xp.isfinite(stats.mean).argmin(),
    )

    idle = (xp.stack(evidence.tally.acceptance).max(1) < 1e-9) & (
        xp.stack(evidence.tally.turns).max(1) > 0
    )
    yield _check("idle", DOUBTFUL, idle.any() & ~varies.all(), move=idle.argmax())

    limit = 1 + _RHAT_EXCESS * _noise(2 * chains - 1, quantities) / _noise(2 * chains - 1, 1)
    unmixed = varies & ~(stats.rhat <= limit)
    between = stats.chain_mean - stats.mean
    scatter = ((between / stats.sd) ** 2).mean(0)
    if chains >= diagnostics.MANY_CHAINS:
        # Chains too short to agree one by one are fine, if they have forgotten where they were.
        groups = diagnostics.SUPERCHAINS
        chance = scatter * groups / chains * _noise(groups - 1, quantities)
        unmixed &= ~(stats.nested_rhat**2 - 1 <= _RHAT_EXCESS + chance)
    worst = xp.where(unmixed, xp.where(xp.isnan(stats.rhat), 0, stats.rhat), -1).argmax()
    yield _check(
        "unmixed",
        DOUBTFUL,
        unmixed.any(),
        quantity=worst,
        count=unmixed.sum(),
        rhat=stats.rhat[worst],
        limit=np.float32(limit),
        chain=abs(between[:, worst]).argmax(),
    )

    ess, needed = (
        xp.minimum(stats.ess_bulk, stats.ess_tail),
        min(_ESS_PER_CHAIN * chains, _ESS_ENOUGH),
    )
    few = varies & ~(ess >= needed)
    worst = xp.where(few, xp.where(xp.isnan(ess), 0, ess), np.inf).argmin()
    yield _check(
        "few", DOUBTFUL, few.any(), quantity=worst, ess=ess[worst], needed=np.int32(needed)
    )
    if chains > 1:
        yield from _odd_chains(xp, evidence, between / stats.sd, unmixed)


def _odd_chains(xp: Any, evidence: Evidence, between: Any, unmixed: Any) -> Iterator[Check]:
    """`between` is each chain's mean less the overall mean, in sds."""
    stats, chains = evidence.statistics, len(between)
    within = stats.chain_sd / stats.sd
    furthest = abs(between).argmax(0)
    is_furthest = xp.arange(chains)[:, None] == furthest

    def of_others(values: Any) -> Any:
        return xp.where(is_furthest, 0, values).sum(0) / (chains - 1)

    def of_furthest(values: Any) -> Any:
        return xp.where(is_furthest, values, 0).sum(0)

    centre = of_others(between)
    gap, scatter = abs(of_furthest(between) - centre), of_others((between - centre) ** 2)
    # A chain that is only visiting a heavy tail has a large sd of its own.
    apart = (gap**2 > 64 * scatter + of_others(within**2)) & (gap > 2 * of_furthest(within))
    # Of many short chains, some are in the tails throughout.
    telling = (evidence.steps >= _LONG_CHAIN) | (gap > 12)
    apart &= unmixed | (evidence.continuous & telling & (chains >= 8))
    yield _check(
        "apart", DOUBTFUL, apart.any(), quantity=apart.argmax(), chain=furthest[apart.argmax()]
    )

    frozen = ((within == 0) & evidence.continuous & (evidence.steps >= _LONG_CHAIN)).ravel()
    chain, quantity = divmod(frozen.argmax(), len(furthest))
    yield _check("frozen", DOUBTFUL, frozen.any(), quantity=quantity, chain=chain)
    copies = (stats.chain_mean == stats.chain_mean[0]) & (stats.chain_sd == stats.chain_sd[0])
    yield _check(
        "copies", DOUBTFUL, copies.all() & (stats.sd > 0).any() & (evidence.steps >= _LONG_CHAIN)
    )


def _noise(freedom: int, quantities: int) -> float:
    """How large the worst of so many chi-squares, over their mean, gets by chance.

    By Wilson and Hilferty's approximation.
    """
    spread = 2 / (9 * freedom)
    return (1 - spread - NormalDist().inv_cdf(_FALSE_ALARM / quantities) * math.sqrt(spread)) ** 3
