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

__all__ = [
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
