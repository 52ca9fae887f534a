"""Markov chain Monte Carlo in JAX."""

from jmcmc.core.errors import SamplingError, SamplingWarning
from jmcmc.core.support import (
    correlation_cholesky,
    discrete,
    integer,
    interval,
    ordered,
    positive,
    real,
    simplex,
)
from jmcmc.markov import MarkovChain

__all__ = [
    "MarkovChain",
    "correlation_cholesky",
    "discrete",
    "integer",
    "interval",
    "ordered",
    "positive",
    "real",
    "simplex",
    "SamplingError",
    "SamplingWarning",
]
