"""Draw from a tuned kernel, a chunk at a time."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jmcmc import engines
from jmcmc.core import blackbox, random
from jmcmc.core.kernel import Kernel
from jmcmc.core.state import State
from jmcmc.core.target import float_dtype
from jmcmc.diagnostics import running as sums
from jmcmc.diagnostics.pytrees import absorb
from jmcmc.pytree import Array, PyTree, is_traced, namespace, repeat_rows
from jmcmc.results.sampler_statistics import SamplerStatistics
from jmcmc.run.devices import Devices
from jmcmc.run.plan import UNROLL, Plan
from jmcmc.run.setup import Setup
from jmcmc.run.state import RunState, Stage
from jmcmc.tracing.staging import Staged

# Under this many operations, a step takes less time on a GPU than its launch does.
_SMALL_COST = 5000


def begin_drawing(state: RunState, setup: Setup, plan: Plan) -> RunState:
    """The state after warm-up, with nothing drawn or counted yet."""
    running, draw = None, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), plan.shape)
    if not plan.store:
        quantities = sum(leaf.size for leaf in jax.tree.leaves(draw))
        running = sums.start(setup.chains, quantities, float_dtype(draw), plan.draws)
    return state._replace(
        first=state.states.position,
        sampler_statistics=SamplerStatistics.blank(setup.start.kernel, state.states),
        running=running,
        kept=plan.keep and repeat_rows(draw, setup.chains),
    )


class Drawing:
    """The chunks of one run's draws."""

    def __init__(
        self,
        state: RunState,
        setup: Setup,
        plan: Plan,
        devices: Devices,
        watch: blackbox.Watch,
        traced: bool,
    ) -> None:
        self.setup, self.plan, self.devices, self.watch = setup, plan, devices, watch
        self.capacity, self.length = plan.capacity, plan.chunk_draws()
        if traced:  # Chunks then only bound the memory that running statistics take.
            self.capacity = self.length = plan.draws if plan.store else plan.capacity
        on_cpu = jax.default_backend() == "cpu"
        thin: Array | None = namespace(plan.thin).asarray(plan.thin, np.uint32)
        # On a CPU a loop of one step costs nothing, and lets one program serve every round.
        if not is_traced(thin) and thin == 1 and (plan.most_thin is None or not on_cpu):
            thin = None
        kernel = setup.start.kernel.tuned(state.adapter)
        self.shared = devices.share((kernel, plan.keep, setup.start.key, thin))
        is_small = setup.cost.evaluations == 1 and 0 < kernel.target.cost < _SMALL_COST
        waits_on_launches = is_small and not on_cpu
        self.unroll = UNROLL if setup.engine == "scan" and waits_on_launches else 1

    def stages(self, done: int, planned: int) -> list[tuple[int, int, int]]:
        """Those that lead from `done` draws to `planned`."""
        firsts = range(done, planned, self.length)
        return [(first, min(first + self.length, planned), 0) for first in firsts]

    def advance(self, planned: int, state: RunState, stage: Stage) -> tuple[RunState, PyTree]:
        """The state after a chunk, and its records if they are to be stored."""
        devices, plan, running = self.devices, self.plan, state.running
        count = namespace(stage).asarray(stage.last - stage.first, np.int32)
        carry = devices.split((state.states, state.sampler_statistics))
        how = self.capacity, plan.store, self.unroll, self.setup.engine, devices.mesh
        carry, records, kept, engine = devices.fetch(_chunk(*self.shared, *carry, count, *how))
        if running is not None and not is_traced(stage):
            running = sums.resize(running, _horizon(int(stage.last), planned))
        if running is not None and not self.watch.has_failed(carry):
            running = absorb(running, records, count)
        state = state._replace(
            chains=state.chains._replace(states=carry[0]),
            sampler_statistics=carry[1],
            running=running,
            kept=kept,
            engine=engine,
        )
        return state, records if plan.store else None


def _horizon(needed: int, draws: int) -> int:
    """`draws`, halved while it holds `needed`: batches are then fine wherever the run stops."""
    return -(-draws >> ((draws // needed).bit_length() - 1))


@functools.partial(jax.jit, static_argnames=("capacity", "store", "unroll", "engine", "mesh"))
def _chunk(
    kernel: Kernel,
    keep: Staged | None,
    key: jax.Array,
    thin: jax.Array | None,
    states: State,
    statistics: SamplerStatistics,
    count: jax.Array,
    capacity: int,
    store: bool,
    unroll: int,
    engine: str,
    mesh: Mesh | None,
) -> tuple[tuple[State, SamplerStatistics], PyTree, PyTree, engines.Engine]:
    chains = jnp.arange(len(states.count), dtype=np.uint32)
    shared = kernel, keep, key, states.count[0], thin
    step = functools.partial(_one_draw, with_info=store, unroll=unroll)
    carry = chains, states, statistics
    job = engines.Job(step, shared, carry, count, capacity, unroll if thin is None else 1)
    carry, records, used = engines.run(job, engine, mesh)
    kept = keep and jax.tree.map(lambda rows: rows[:, count - 1], records[0] if store else records)
    return carry[1:], records, kept, used


def _one_draw(
    shared: PyTree, carry: PyTree, index: jax.Array, with_info: bool, unroll: int
) -> tuple[PyTree, PyTree]:
    kernel, keep, key, first_count, thin = shared
    chain = carry[0]

    def step(
        number: jax.Array, loop: tuple[State, SamplerStatistics]
    ) -> tuple[State, SamplerStatistics]:
        # The count comes from what chains share, so that all that depends on it is shared too.
        before = loop[0].replace(count=first_count + number)
        after = kernel.advance(random.fold(key, before.count, chain), before)
        return after, loop[1].add(kernel, before, after)

    index = index.astype(np.uint32)
    if thin is None:
        state, statistics = step(index, carry[1:])
    else:
        state, statistics = engines.scan.loop(
            index * thin, (index + 1) * thin, step, carry[1:], unroll
        )
    kept = state.position if keep is None else keep(state.position)
    record = (kept, state.info.replace(parts={}), state.logdensity) if with_info else kept
    return (chain, state, statistics), record
