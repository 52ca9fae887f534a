"""Convergence diagnostics: arrays of draws in, arrays out."""

from jmcmc.diagnostics import running
from jmcmc.diagnostics.exact import ess_bulk, ess_mean, ess_tail, mcse, nested_rhat, rhat
from jmcmc.diagnostics.summary import (
    MANY_CHAINS,
    RANKED_VALUES,
    SUPERCHAINS,
    Statistics,
    statistics,
)

__all__ = [
    "MANY_CHAINS",
    "RANKED_VALUES",
    "SUPERCHAINS",
    "Statistics",
    "ess_bulk",
    "ess_mean",
    "ess_tail",
    "mcse",
    "nested_rhat",
    "rhat",
    "running",
    "statistics",
]
