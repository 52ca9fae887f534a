"""Where a leaf may lie."""

from jmcmc.core.support.base import Shape, Support
from jmcmc.core.support.continuous import (
    Bounded,
    Real,
    correlation_cholesky,
    interval,
    ordered,
    positive,
    real,
    simplex,
)
from jmcmc.core.support.countable import (
    Countable,
    Discrete,
    Integer,
    Permutation,
    discrete,
    integer,
    permutation,
)

__all__ = [
    "Bounded",
    "Countable",
    "Discrete",
    "Integer",
    "Permutation",
    "Real",
    "Shape",
    "Support",
    "correlation_cholesky",
    "discrete",
    "integer",
    "interval",
    "ordered",
    "permutation",
    "positive",
    "real",
    "simplex",
]
