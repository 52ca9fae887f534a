"""Convergence diagnostics: arrays of draws in, arrays out."""

# What is imported under its own name is for the rest of jmcmc, and `__all__` is for users.
from jmcmc.diagnostics import running as running
from jmcmc.diagnostics.exact import ess_bulk, ess_mean, ess_tail, mcse, nested_rhat, rhat
from jmcmc.diagnostics.series import FEWEST_DRAWS as FEWEST_DRAWS
from jmcmc.diagnostics.summary import MANY_CHAINS as MANY_CHAINS
from jmcmc.diagnostics.summary import SUPERCHAINS as SUPERCHAINS
from jmcmc.diagnostics.summary import Statistics as Statistics
from jmcmc.diagnostics.summary import statistics as statistics

__all__ = ["ess_bulk", "ess_mean", "ess_tail", "mcse", "nested_rhat", "rhat"]
