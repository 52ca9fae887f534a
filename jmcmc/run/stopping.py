"""When a run that was asked for an effective sample size has enough draws."""

import math

import numpy as np

from jmcmc.core.check import DOUBTFUL, Check, check
from jmcmc.diagnostics import Statistics

# A run gives up at this many draws for each effective one. `thin` serves a slower sampler better.
DRAWS_PER_EFFECTIVE = 100
# An ESS is known to about a tenth, so a round aims that much higher. A small one says little about
# how many draws are needed, so a round at most quadruples them.
_MARGIN, _LARGEST_GROWTH = 1.15, 4
_GAVE_UP = (
    "The run gave up on ess={wanted:,.0f} after {draws:,.0f} draws a chain, with {ess:,.0f} for "
    "{quantity}. It stops at {limit} draws for each effective one, or when memory would run out. "
    "Take more steps for each draw with thin=, or reparameterise."
)


def draws_needed(statistics: Statistics, wanted: int, draws: int, most: int) -> int:
    """How many each chain should have made when they are next looked at. If `draws`, they stop."""
    ess = _sizes(statistics).min()
    if ess >= wanted:
        return draws
    most = min(most, DRAWS_PER_EFFECTIVE * wanted // len(statistics.chain_mean))
    growth = min(_MARGIN * wanted / max(ess, 1), _LARGEST_GROWTH)
    return max(min(math.ceil(growth * draws), most), draws)


def reached(statistics: Statistics, wanted: int, draws: int) -> Check:
    sizes = _sizes(statistics)
    details = {"wanted": wanted, "draws": draws, "limit": DRAWS_PER_EFFECTIVE}
    worst = {"ess": sizes.min(), "quantity": sizes.argmin()}
    return check("gave up", DOUBTFUL, sizes.min() < wanted, _GAVE_UP, **details, **worst)


def _sizes(statistics: Statistics) -> np.ndarray:
    """The smaller of each quantity's bulk and tail ESS. A constant needs no draws."""
    sizes = np.nan_to_num(np.minimum(statistics.ess_bulk, statistics.ess_tail))
    return np.where(np.asarray(statistics.sd) == 0, np.inf, sizes)
