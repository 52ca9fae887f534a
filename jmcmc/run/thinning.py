"""How many steps the default call takes for each draw, judged from draws that mixed slowly."""

import numpy as np

from jmcmc.core.check import DOUBTFUL, FACT, INVALID, Check, check
from jmcmc.core.sampler import move_infos, moves
from jmcmc.pytree import Array, namespace
from jmcmc.results.result import Result

# The budget of one round of draws: steps for each, and operations in all, which take about two
# minutes on a CPU. Each round at least doubles the last, so all of them take under twice as many.
_MOST_THIN, BUDGET = 64, 2 * 10**12
# With fewer draws in all, even independent ones often fail the checks.
FEWEST_DRAWS = 800
# The checks that more steps for each draw can satisfy.
_SLOW_MIXING = ("unmixed", "drifting", "few", "heavy tail")
# Effective draws a chain. R-hat passes about half the time at the first, and dependably at the
# second. Chains in separate modes have under 2, which `_MOST_THIN` cannot raise to the first.
_LEAST_ESS, _TARGET_ESS = 200, 400
# A slow chain overstates its ESS, and more so in a heavy tail.
_HEAVY_TAIL_MARGIN = 2
# Rounds are then few, so that none is likely to pass by luck: 1, 4, 16 and 64 at most.
_LEAST_GROWTH = 4
_THINNED = "thinned"
_CHOSEN = "Each draw took {thin} steps, since the chains mixed too slowly with fewer."
_OVER_BUDGET = (
    "The default call's budget of steps ran out at thin={thin}. To go further, give thin= "
    "yourself: these draws call for about {wanted:,.0f}."
)


def was_chosen(result: Result) -> bool:
    """Whether the default call chose its `thin`. This is static, and so is known under `jit`."""
    return any(check.topic == _THINNED for check in result.checks)


def review(result: Result, most: int, evaluations: int) -> tuple[Array, tuple[Check, ...]]:
    """The `thin` to make all the draws again with, or 0 if they stand; and the checks that say so.

    The budget pays for a `thin` of `most`, if a step takes so many `evaluations`. With a `most` of
    0, drawing again is out of the question.
    """
    xp, stats = namespace((result.checks, result.thin)), result.statistics
    chains, draws, thin = len(stats.chain_mean), result.draw_count, xp.asarray(result.thin)
    slow = [c for c in result.checks if c.topic in _SLOW_MIXING]
    rest = result.replace(checks=tuple(c for c in result.checks if c.topic not in _SLOW_MIXING))
    failed = xp.stack([c.failed for c in slow])
    is_slow = failed.any() & ~rest.failed(INVALID, DOUBTFUL) & (most > 0)

    sizes = xp.minimum(xp.asarray(stats.ess_bulk), xp.asarray(stats.ess_tail))
    ess = xp.fmax(sizes[xp.stack([xp.asarray(c.details["quantity"]) for c in slow])], 1)
    # At twice the autocorrelation time, draws are as good as independent.
    usual = np.float32(chains * min(_TARGET_ESS, 2 * draws))
    targets = [
        _HEAVY_TAIL_MARGIN * xp.asarray(c.details["needed"]) if c.topic == "heavy tail" else usual
        for c in slow
    ]
    growth = xp.where(failed, xp.stack(targets) / ess, 1).max()
    # A power of two, so that rounding in the statistics seldom changes it.
    wanted = thin * 2 ** xp.ceil(xp.log2(xp.maximum(growth, _LEAST_GROWTH)))
    least = thin * xp.where(failed, chains * min(_LEAST_ESS, draws) / ess, 0).max()
    is_counted = most > 1 and "n_steps" in result.kernel.sampler.traits().statistics
    share = evaluations / xp.maximum(_leapfrog_steps(result), 1 if is_counted else evaluations)
    limit = xp.minimum(xp.floor(most * share), _MOST_THIN)
    again = is_slow & (least <= limit) & (2 * thin <= limit)
    # Chains that no budget would bring together need other advice.
    ran_out = is_slow & ~again & ((least <= _MOST_THIN) | (thin > 1))
    return xp.where(again, xp.minimum(wanted, limit), 0).astype(np.uint32), (
        check("over budget", DOUBTFUL, ran_out, _OVER_BUDGET, thin=thin, wanted=wanted),
        check(_THINNED, FACT, thin > 1, _CHOSEN, thin=thin),
    )


def _leapfrog_steps(result: Result) -> Array | int:
    """In the chains' last step. A tuned trajectory can be far longer or shorter than planned."""
    sampler, info = result.kernel.sampler, result.state.info
    pairs = zip(moves(sampler), move_infos(sampler, info), strict=True)
    counts = [own.steps for (_, part), own in pairs if "n_steps" in part.traits().statistics]
    return sum(namespace(count).asarray(count).max() for count in counts)
