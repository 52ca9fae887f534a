"""The diagnostics of draws that are at hand (Vehtari and others 2021). running.py has the rest."""

import math
from functools import cached_property

from jmcmc.diagnostics import moments, series
from jmcmc.diagnostics.backend import Array, Backend


class Stored:
    """Draws shaped (quantity, chain, draw). What two diagnostics share is computed once.

    Attributes:
        halves: each chain cut in two, if it is long enough.
    """

    def __init__(self, backend: Backend, rows: Array) -> None:
        self.backend, self.xp, self.rows = backend, backend.xp, rows
        self.is_long_enough = rows.shape[-1] >= series.FEWEST_DRAWS
        self.halves = series.split(self.xp, rows) if self.is_long_enough else rows

    @cached_property
    def ranks(self) -> tuple[Array, Array]:
        """The normal scores of the halves, and their values in order."""
        return series.rank_normalize(self.backend, self.halves)

    @cached_property
    def ordered(self) -> Array:
        """All the values in order, the middle one of an odd chain included."""
        is_sorted = "ranks" in vars(self) and self.halves.size == self.rows.size
        return self.ranks[1] if is_sorted else self.xp.sort(series.flatten(self.rows))

    @cached_property
    def rescaled(self) -> Array:
        return series.rescale(self.xp, self.halves)

    def tail_indicators(self) -> list[Array]:
        return list(series.tail_indicators(self.halves, self.ordered))

    def rhat(self) -> Array:
        return series.rank_rhat(self.backend, self.halves, *self.ranks)

    def unranked_rhat(self) -> Array:
        pair = moments.mean_and_variance(self.backend, self.rescaled)
        return moments.scale_reduction(self.xp, *pair, self.halves.shape[-1])

    def ess_mean(self) -> Array:
        return series.effective_size(self.backend, self.rescaled)

    def ess_bulk(self) -> Array:
        return series.effective_size(self.backend, self.ranks[0])

    def ess_tail(self) -> Array:
        sizes = series.effective_size(self.backend, self.xp.stack(self.tail_indicators()))
        return series.tail_size(self.xp, sizes, math.prod(self.halves.shape[1:]))

    def mcse(self) -> Array:
        scaled, unit = moments.standardize(self.xp, series.flatten(self.rows))
        return unit * self.xp.sqrt(scaled.var(-1, ddof=1) / self.ess_mean())
