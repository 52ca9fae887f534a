"""The Metropolis-Hastings rule (Hastings 1970). Every sampler that rejects, rejects here."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.core import random
from jmcmc.core.state import Fault, Info, State
from jmcmc.pytree import select


def accept(
    key: jax.Array, current: State, proposal: State, log_correction: ArrayLike = 0.0
) -> State:
    """`proposal` or `current`, so that the target is left invariant.

    Args:
        key: used for one exponential draw from `jmcmc.core.random`.
        current: where the chain is.
        proposal: where it may go, with the log-density there.
        log_correction: log q(current | proposal) - log q(proposal | current), with any Jacobian.
    """
    impossible = proposal.logdensity == -np.inf
    log_ratio = proposal.logdensity - current.logdensity + log_correction
    return accept_ratio(key, current, proposal, jnp.where(impossible, -np.inf, log_ratio))


def accept_ratio(key: jax.Array, current: State, proposal: State, log_ratio: jax.Array) -> State:
    """Move with probability min(1, exp(log_ratio)). NaN and +inf are rejected, and reported."""
    faults = faults_of(log_ratio)
    log_ratio = jnp.where(faults == 0, log_ratio, -np.inf)
    accepted = log_ratio + random.exponential(key, dtype=log_ratio.dtype) >= 0
    info = Info.of(accepted, jnp.exp(jnp.minimum(log_ratio, 0)), faults=faults)
    return select(accepted, proposal, current).replace(info=info)


def faults_of(logdensity: jax.Array) -> jax.Array:
    """The faults that a proposal with this log-density, or log ratio, stands for."""
    return Fault.NAN_PROPOSAL.when(jnp.isnan(logdensity)) | Fault.INFINITE.when(
        logdensity == np.inf
    )
