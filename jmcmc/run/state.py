"""The one state that a run carries, from its start to its last draw."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jmcmc.adaptation.extra_starts import Arrivals
from jmcmc.core.adapter import Adapter
from jmcmc.core.kernel import Kernel
from jmcmc.core.state import Fault, State
from jmcmc.diagnostics.running import Running
from jmcmc.engines import Engine
from jmcmc.pytree import Array, PyTree
from jmcmc.results.sampler_statistics import SamplerStatistics


class Chains(NamedTuple):
    """What each chain carries through warm-up. Every leaf has a leading chain axis.

    Attributes:
        adaptation: its adaptation state.
        overdispersed: a position further out, to go on from if the chains shared a start.
        anchor: a position that it should have forgotten by the first draw.
        restarted: whether it was taken out of a mode with no mass.
        faults: the `Fault` bits of its start and its warm-up.
    """

    states: State
    adaptation: PyTree
    overdispersed: PyTree
    anchor: PyTree
    restarted: jax.Array
    faults: jax.Array


class RunState(NamedTuple):
    """All that a run needs to go on. The fields from `first` are set when drawing begins.

    Attributes:
        adapter: what warm-up has learned.
        candidates: where the extra starts have led, if there are any.
        first: the positions before the first draw.
        running: statistics of the draws, if they are not stored.
        kept: the last value of `keep`, if there is one.
        engine: which engine made the last draws.
    """

    chains: Chains
    adapter: Adapter
    candidates: Arrivals | None = None
    first: PyTree = None
    sampler_statistics: SamplerStatistics = None  # type: ignore[assignment]
    running: Running | None = None
    kept: PyTree = None
    engine: Engine = None  # type: ignore[assignment]

    @property
    def states(self) -> State:
        return self.chains.states


class Stage(NamedTuple):
    """What is done between two returns to Python: windows, or draws, from `first` up to `last`.

    If `batch` is above 0, the windows are run from that batch of extra starts.
    """

    first: Array
    last: Array
    batch: Array


@jax.jit
def place(
    kernel: Kernel, adapter: Adapter, positions: PyTree, count: Array, memories: PyTree
) -> tuple[Chains, jax.Array]:
    """Start a chain at each position, and say which of the starts are valid."""
    kernel = kernel.tuned(adapter)

    def one(position: PyTree, memory: PyTree) -> tuple[Chains, jax.Array]:
        state = kernel.start(position, memory).replace(count=count)
        valid = kernel.target.contains(position) & (state.info.faults == 0)
        if state.logdensity is not None:
            valid &= jnp.isfinite(state.logdensity)
        adaptation = adapter.init(kernel.sampler, kernel.target, state)
        faults = Fault.BAD_START.when(~valid)
        return Chains(state, adaptation, position, position, jnp.zeros((), bool), faults), valid

    return jax.vmap(one)(positions, memories)
