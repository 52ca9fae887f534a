"""Markov chain Monte Carlo in JAX."""

from jmcmc import adaptation, diagnostics, spins, testing
from jmcmc.bridges import from_numpyro
from jmcmc.core.accept import accept
from jmcmc.core.adapter import Adapter
from jmcmc.core.blackbox import blackbox
from jmcmc.core.check import Check
from jmcmc.core.errors import CheckpointError, SamplingError, SamplingWarning
from jmcmc.core.kernel import Kernel, kernel
from jmcmc.core.sampler import Cost, Sampler, Traits
from jmcmc.core.state import Info, State
from jmcmc.core.support import (
    correlation_cholesky,
    discrete,
    integer,
    interval,
    ordered,
    permutation,
    positive,
    real,
    simplex,
)
from jmcmc.core.target import Target
from jmcmc.gradients.derivative import derivative
from jmcmc.gradients.estimate import Estimate
from jmcmc.gradients.expectation import expectation, relative_log_normalizer
from jmcmc.gradients.normalizer import log_normalizer
from jmcmc.markov import FittedChain, MarkovChain
from jmcmc.pytree import static
from jmcmc.results.result import Result
from jmcmc.run.sample import sample, warmup
from jmcmc.run.storage.load import load
from jmcmc.samplers.conditional import Conditional
from jmcmc.samplers.cycle import Cycle, Mixture
from jmcmc.samplers.elliptical_slice import EllipticalSlice
from jmcmc.samplers.enumerate import Enumerate
from jmcmc.samplers.fitted import FittedMetropolis
from jmcmc.samplers.gibbs import Gibbs
from jmcmc.samplers.hmc import HMC, MALA
from jmcmc.samplers.metropolis import Metropolis
from jmcmc.samplers.nuts import NUTS
from jmcmc.samplers.permute import Permute
from jmcmc.samplers.proposals import Independence, MetropolisHastings
from jmcmc.samplers.ratio import RatioMetropolis
from jmcmc.samplers.slice import Slice
from jmcmc.samplers.tempering.tempered import Tempered
from jmcmc.samplers.unconstrained import Unconstrained
from jmcmc.spins import Chromatic, SwendsenWang

__all__ = [
    "HMC",
    "MALA",
    "NUTS",
    "Adapter",
    "Check",
    "CheckpointError",
    "Chromatic",
    "Conditional",
    "Cost",
    "Cycle",
    "EllipticalSlice",
    "Enumerate",
    "Estimate",
    "FittedChain",
    "FittedMetropolis",
    "Gibbs",
    "Independence",
    "Info",
    "Kernel",
    "MarkovChain",
    "Metropolis",
    "MetropolisHastings",
    "Mixture",
    "Permute",
    "RatioMetropolis",
    "Result",
    "Sampler",
    "SamplingError",
    "SamplingWarning",
    "Slice",
    "State",
    "SwendsenWang",
    "Target",
    "Tempered",
    "Traits",
    "Unconstrained",
    "accept",
    "adaptation",
    "blackbox",
    "correlation_cholesky",
    "derivative",
    "diagnostics",
    "discrete",
    "expectation",
    "from_numpyro",
    "integer",
    "interval",
    "kernel",
    "load",
    "log_normalizer",
    "ordered",
    "permutation",
    "positive",
    "real",
    "relative_log_normalizer",
    "sample",
    "simplex",
    "spins",
    "static",
    "testing",
    "warmup",
]
