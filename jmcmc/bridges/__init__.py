"""Models written for other libraries, as a log-density, a start and supports."""

from jmcmc.bridges.numpyro import from_numpyro

__all__ = ["from_numpyro"]
