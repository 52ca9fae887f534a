"""Markov chain Monte Carlo in JAX."""

from jmcmc.core.errors import SamplingError, SamplingWarning

__all__ = ["SamplingError", "SamplingWarning"]
