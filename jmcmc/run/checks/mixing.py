"""Whether the chains have converged, and have given enough draws.

These checks judge the sampler and not the target: exact, independent draws pass, whatever their
tails. Limits allow for the number of quantities and of chains. `benchmarks/calibration` measures
how often they err.
"""

import math
from collections.abc import Iterator
from statistics import NormalDist
from types import ModuleType

import jax
import numpy as np
from jax.typing import ArrayLike

from jmcmc import diagnostics
from jmcmc.core.check import DOUBTFUL, NOTABLE, Check, check
from jmcmc.pytree import Array
from jmcmc.run.checks.evidence import Evidence

# The limits of Vehtari and others (2021), for one quantity in four chains.
_RHAT_EXCESS, _USUAL_CHAINS = 0.01, 4
_ESS_PER_CHAIN = 100
# Very short chains of exact draws get past the limit by chance, but not past this.
_RHAT_MILD = 1.1
# With fewer than the first, even a normal's sd has a standard error over 5%.
_ESS_LEAST, _ESS_ENOUGH = 200, 400
# The variance of an event with probability 5%, which is as far out as tail ESS looks.
_RARE = 0.05 * 0.95
_FALSE_ALARM, _FALSE_DRIFT = 0.01, 0.001
_TOLERATED_BIAS = 0.05  # in sds
_NOTABLE_SD_ERROR, _TOLERATED_SD_ERROR = 0.05, 0.1
_LONG_CHAIN = 200
# A heavy tail is this wide, and grows faster than an exponential one by more than chance. These
# were set on runs of Student's t(3), which should fail, and of Laplace's law, which should not.
_WIDE_TAIL, _FALSE_TAIL, _TAIL_GROWTH_NOISE, _HEAVY_KURTOSIS = 4.7, 0.2, 3.8, 10.0
_HEAVY_SD_ERROR = 0.024  # Runs of t(3) with a wrong sd show this error or more, in 98 of 100.
# It passes with this share of the draws' number as its ESS, or with enough for t(3)'s sd.
_NEARLY_INDEPENDENT, _ESS_FOR_HEAVY_TAILS = 0.7, 10_000


def checks(xp: ModuleType, evidence: Evidence) -> Iterator[Check]:
    stats, moves = evidence.statistics, evidence.sampler_statistics
    chains, finite = len(stats.chain_mean), xp.isfinite(stats.mean)
    yield check("not finite", DOUBTFUL, ~finite.all(), quantity=finite.argmin())

    idle = (xp.stack(moves.acceptance).max(1) < 1e-9) & (xp.stack(moves.turns).max(1) > 0)
    yield check("idle", DOUBTFUL, idle.any() & (stats.sd == 0).any(), move=idle.argmax())

    # An integer that hardly ever changes needs only the absolute precision of a `_RARE` event.
    weight = xp.where(evidence.integers, xp.minimum(stats.sd**2 / _RARE, 1), 1)
    between = (stats.chain_mean - stats.mean) / stats.sd
    limit = _rhat_limit(*between.shape)
    high = (stats.sd != 0) & ~((stats.rhat - 1) * weight <= limit - 1)
    unmixed = high
    if chains >= diagnostics.MANY_CHAINS:
        # Chains too short to agree one by one are fine, if together they are in equilibrium.
        mild = evidence.integers | (stats.rhat <= _RHAT_MILD)
        excused = _has_forgotten(stats, between, weight) & (mild | _is_shared(xp, stats, between))
        unmixed = high & ~excused
        yield _drifting(xp, evidence, high & excused)
    yield from _disagreeing(xp, stats, between, unmixed, limit)
    yield from _sizes(xp, evidence, weight, unmixed)
    yield _heavy_tail(xp, evidence)
    if chains > 1:
        yield _apart(xp, evidence, between, unmixed)
        yield from _degenerate(evidence)


def _rhat_limit(chains: int, quantities: int) -> float:
    """Wider where chance does more: among many quantities, and with under four chains to split."""
    usual = _noise(2 * max(chains, _USUAL_CHAINS) - 1, 1)
    return 1 + _RHAT_EXCESS * _noise(2 * chains - 1, quantities) / usual


def _disagreeing(
    xp: ModuleType,
    stats: diagnostics.Statistics,
    between: jax.Array,
    unmixed: jax.Array,
    limit: float,
) -> Iterator[Check]:
    """Where no chain moves, R-hat divides by rounding error, so it is not quoted."""
    stuck = unmixed & (stats.rhat > limit) & (stats.chain_sd == 0).all(0)
    yield check("stuck", DOUBTFUL, stuck.any(), quantity=stuck.argmax(), count=stuck.sum())
    moving = unmixed & ~stuck
    worst = _highest(xp, stats.rhat, moving)
    yield check(
        "unmixed",
        DOUBTFUL,
        moving.any(),
        quantity=worst,
        count=moving.sum(),
        rhat=stats.rhat[worst],
        limit=np.float32(limit),
        chain=abs(between[:, worst]).argmax(),
    )


def _has_forgotten(stats: diagnostics.Statistics, between: Array, weight: Array) -> Array:
    """By nested R-hat, whether the chains have forgotten their anchors."""
    (chains, quantities), groups = between.shape, diagnostics.SUPERCHAINS
    chance = (between**2).mean(0) * groups / chains * _noise(groups - 1, quantities)
    return (stats.nested_rhat**2 - 1 - chance) * weight <= _RHAT_EXCESS


def _is_shared(xp: ModuleType, stats: diagnostics.Statistics, between: Array) -> Array:
    """Whether many chains carry the variance. If a few do, nested R-hat compares only those."""
    squares = between**2 + (stats.chain_sd / stats.sd) ** 2
    return xp.sqrt(squares.var(0) / len(squares)) / 2 <= _TOLERATED_SD_ERROR


def _drifting(xp: ModuleType, evidence: Evidence, excused: Array) -> Check:
    """Nested R-hat cannot see a bias that all chains share, but their moving together shows it."""
    worst = _highest(xp, evidence.statistics.rhat, excused)
    rhat = evidence.statistics.rhat[worst]
    # The bias is about the drift times the share of the variance that lies between half chains.
    memory = xp.where(xp.isnan(rhat), 1, 1 - rhat**-2)
    drift = _largest_drift(xp, *evidence.visited[-2:])
    biased = excused.any() & (drift * memory > _TOLERATED_BIAS)
    return check("drifting", DOUBTFUL, biased, quantity=worst, drift=drift)


def _largest_drift(
    xp: ModuleType, before: list[Array | None], after: list[Array | None]
) -> ArrayLike:
    """The most, in sds, that any entry's mean or spread over chains changed, if beyond chance."""
    pairs = [xp.stack(pair) for pair in zip(before, after, strict=True) if pair[0] is not None]
    if not pairs:
        return np.float32(0)
    ends = xp.concatenate([x.reshape(*x.shape[:2], -1) * np.float32(1) for x in pairs], 2)
    ends = ends - ends[1].mean(0)
    ends = ends / abs(ends).max((0, 1))
    changes = xp.concatenate([ends[1] - ends[0], abs(ends[1]) - abs(ends[0])], 1)
    # In equilibrium a change is as likely as its opposite, so heavy tails cannot inflate this.
    score = abs(changes.sum(0)) / xp.sqrt((changes**2).sum(0))
    size = abs(changes.mean(0)) / xp.tile(ends[1].std(0), 2)
    return xp.where(score > _deviate(_FALSE_DRIFT / 2, len(score)), size, 0).max()


def _sizes(xp: ModuleType, evidence: Evidence, weight: Array, unmixed: Array) -> Iterator[Check]:
    stats = evidence.statistics
    ess = xp.minimum(stats.ess_bulk, stats.ess_tail)
    needed = np.int32(min(max(_ESS_PER_CHAIN * len(stats.chain_mean), _ESS_LEAST), _ESS_ENOUGH))
    few = (stats.sd != 0) & ~(ess >= needed * weight)
    worst = _highest(xp, 1 / ess, few)
    tail = stats.ess_tail[worst] < stats.ess_bulk[worst]
    yield check(
        "few", DOUBTFUL, few.any(), quantity=worst, ess=ess[worst], needed=needed, tail=tail
    )

    # Even independent draws would fail, so the failures say nothing about the sampler.
    chains = len(stats.chain_mean)
    total, undefined = chains * evidence.draws, evidence.draws < diagnostics.FEWEST_DRAWS
    least = xp.maximum(xp.ceil(needed / chains), diagnostics.FEWEST_DRAWS)
    short = (few | unmixed).any() & ((total < needed) | undefined)
    yield check("short", DOUBTFUL, short, draws=evidence.draws, least=least)

    # Only a note: exact draws have this error too, and the runs that miss a tail understate it.
    error = _sd_error(xp, stats)
    uncertain = (error > _NOTABLE_SD_ERROR) & ~evidence.integers & ~few.any()
    worst = _highest(xp, error, uncertain)
    yield check(
        "uncertain sd",
        NOTABLE,
        uncertain.any(),
        quantity=worst,
        error=error[worst],
        count=uncertain.sum(),
    )


def _sd_error(xp: ModuleType, stats: diagnostics.Statistics) -> Array:
    """The relative standard error of each sd, as far as the draws show it."""
    return xp.sqrt((stats.kurtosis - 1) / (4 * xp.minimum(stats.ess_bulk, stats.ess_tail)))


def _heavy_tail(xp: ModuleType, evidence: Evidence) -> Check:
    """A sampler that is slow in a heavy tail cuts it short, understating the sd and its error."""
    stats = evidence.statistics
    ess, total = xp.minimum(stats.ess_bulk, stats.ess_tail), len(stats.chain_mean) * evidence.draws
    chance = _deviate(_FALSE_TAIL, len(ess)) * _TAIL_GROWTH_NOISE / xp.sqrt(ess)
    heavy = (stats.tail_width > _WIDE_TAIL) & (stats.tail_growth > 1 + chance)
    # With no stored draws there are no quantiles, and only the kurtosis is left to go by.
    # Its noise has a long tail of its own, so the limit rises as a power of the quantities' number.
    most = _HEAVY_KURTOSIS * (1 + chance) * len(ess) ** 0.2
    by_moments = xp.isnan(stats.quantiles[0]) & (stats.kurtosis > most)
    heavy = ((heavy & xp.isfinite(stats.tail_width)) | by_moments) & ~evidence.integers
    needed = xp.minimum(_NEARLY_INDEPENDENT * total, _ESS_FOR_HEAVY_TAILS)
    failed = heavy & (ess < needed) & (_sd_error(xp, stats) > _HEAVY_SD_ERROR)
    worst = _highest(xp, 1 / ess, failed)
    thin = xp.ceil(4 * total / ess[worst] * evidence.steps / evidence.draws)
    details = {"ess": ess[worst], "needed": needed, "count": failed.sum(), "thin": thin}
    return check("heavy tail", DOUBTFUL, failed.any(), quantity=worst, **details)


def _apart(xp: ModuleType, evidence: Evidence, between: jax.Array, unmixed: jax.Array) -> Check:
    """One chain away from the rest. `between` is each one's mean less the overall mean, in sds."""
    stats, chains = evidence.statistics, len(between)
    within = stats.chain_sd / stats.sd
    furthest = abs(between).argmax(0)
    is_furthest = xp.arange(chains)[:, None] == furthest

    def of_others(values: jax.Array) -> jax.Array:
        return xp.where(is_furthest, 0, values).sum(0) / (chains - 1)

    def of_furthest(values: jax.Array) -> jax.Array:
        return xp.where(is_furthest, values, 0).sum(0)

    centre = of_others(between)
    gap, scatter = abs(of_furthest(between) - centre), of_others((between - centre) ** 2)
    # A chain that is only visiting a heavy tail has a large sd of its own.
    apart = (gap**2 > 64 * scatter + of_others(within**2)) & (gap > 2 * of_furthest(within))
    # Of many short chains, some are in the tails, or at a rare value, thuncertainout.
    telling = (evidence.steps >= _LONG_CHAIN) | (evidence.continuous & (gap > 12))
    apart &= unmixed | (telling & (chains >= 8))
    worst = apart.argmax()
    return check("apart", DOUBTFUL, apart.any(), quantity=worst, chain=furthest[worst])


def _degenerate(evidence: Evidence) -> Iterator[Check]:
    stats, long = evidence.statistics, evidence.steps >= _LONG_CHAIN
    frozen = ((stats.chain_sd == 0) & (stats.sd > 0) & evidence.continuous & long).ravel()
    chain, quantity = divmod(frozen.argmax(), len(stats.sd))
    yield check("frozen", DOUBTFUL, frozen.any(), quantity=quantity, chain=chain)
    copies = (stats.chain_mean == stats.chain_mean[0]) & (stats.chain_sd == stats.chain_sd[0])
    yield check("copies", DOUBTFUL, copies.all() & (stats.sd > 0).any() & long)


def _highest(xp: ModuleType, values: Array, among: Array) -> Array:
    """Where the highest of the chosen positive values is. A NaN is named last."""
    return xp.where(among, xp.where(xp.isnan(values), 0, values), -1).argmax()


def _deviate(probability: float, count: int) -> float:
    """What the largest of `count` standard normals passes with this probability."""
    return -NormalDist().inv_cdf(probability / count)


def _noise(freedom: int, quantities: int) -> float:
    """How large the worst of so many chi-squares, over their mean, gets by chance.

    By Wilson and Hilferty's approximation.
    """
    spread = 2 / (9 * freedom)
    return (1 - spread + _deviate(_FALSE_ALARM, quantities) * math.sqrt(spread)) ** 3
