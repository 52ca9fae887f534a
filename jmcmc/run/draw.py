"""Draw from a tuned kernel, a piece at a time."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jmcmc import engines
from jmcmc.core import blackbox, random
from jmcmc.core.kernel import Kernel
from jmcmc.core.pytree import PyTree, is_traced, take
from jmcmc.core.staging import Staged
from jmcmc.core.state import State
from jmcmc.core.target import float_dtype
from jmcmc.diagnostics import running as sums
from jmcmc.run.devices import Devices
from jmcmc.run.keeper import Drawn, Keeper, Warm
from jmcmc.run.measure import absorb
from jmcmc.run.plan import UNROLL, Plan
from jmcmc.run.progress import Interruption, Report
from jmcmc.run.setup import Setup
from jmcmc.run.tally import Tally

_SMALL_COST = 5000


class Monitor(NamedTuple):
    """What hears of each piece, and what may stop the run after it."""

    report: Report
    interruption: Interruption
    watch: blackbox.Watch


def draw(
    setup: Setup,
    warm: Warm,
    keep: Staged | None,
    plan: Plan,
    devices: Devices,
    keeper: Keeper,
    monitor: Monitor,
) -> tuple[Drawn, PyTree]:
    """Give `keeper` the draws that it lacks, or fewer after Ctrl-C or a black box's failure.

    Also returns the last value of `keep` in each chain, or `None` if there is none.
    """
    kernel, states, running = warm.kernel, warm.states, None
    if not plan.store:
        quantities = sum(leaf.size for leaf in jax.tree.leaves(plan.shape))
        running = sums.start(setup.chains, quantities, float_dtype(plan.shape), plan.draws)
    drawn = keeper.resume_drawing(Drawn(states, Tally.blank(kernel, states), running, None))
    traced = is_traced(states)
    capacity = plan.draws if traced and plan.store else plan.capacity
    thin = None if plan.thin == 1 else np.uint32(plan.thin)
    shared = devices.share((kernel, keep, setup.start.key, thin))

    def advance(drawn: Drawn, count: Any) -> tuple[Drawn, Any, PyTree]:
        carry = devices.split((drawn.states, drawn.tally))
        carry, records, kept, used = devices.fetch(
            _piece(*shared, *carry, count, capacity, plan.store, setup.engine, devices.mesh)
        )
        drawn = Drawn(carry[0], carry[1], drawn.running, used)
        if not plan.store and not monitor.watch.has_failed(carry):
            drawn = drawn._replace(running=absorb(drawn.running, records, count))
        return drawn, records if plan.store else None, kept

    if traced:
        blank = jax.tree.map(lambda x: jnp.zeros((setup.chains, *x.shape), x.dtype), plan.shape)
        return _all_at_once(advance, drawn, keep and blank, plan.draws, capacity, keeper)
    kept = None
    while keeper.count < plan.draws:
        count = min(capacity, plan.draws - keeper.count)
        if not plan.store:
            horizon = _horizon(keeper.count + count, plan.draws)
            drawn = drawn._replace(running=sums.resize(drawn.running, horizon))
        drawn, records, kept = advance(drawn, np.int32(count))
        # Waiting keeps one piece in memory. Unlike NumPy's, this wait ends at Ctrl-C.
        jax.block_until_ready(drawn)
        failed = monitor.watch.has_failed(drawn)
        keeper.add_piece(drawn, records, count, not failed)
        monitor.report(count * plan.thin, drawn.tally)
        if keeper.count < plan.draws and (
            failed or devices.gather(monitor.interruption.pressed).any()
        ):
            break
    return drawn, kept


def _horizon(needed: int, draws: int) -> int:
    """`draws`, halved while it holds `needed`: batches are then fine wherever the run stops."""
    return -(-draws >> ((draws // needed).bit_length() - 1))


def _all_at_once(
    advance: Any, drawn: Drawn, kept: PyTree, draws: int, capacity: int, keeper: Keeper
) -> tuple[Drawn, PyTree]:
    """Under a trace, pieces only bound the memory that running statistics take."""
    records, used = None, []

    def piece(number: jax.Array, carry: tuple[Drawn, PyTree]) -> tuple[Drawn, PyTree]:
        drawn, _, kept = advance(carry[0], jnp.minimum(draws - number * capacity, capacity))
        used.append(drawn.engine)
        return drawn._replace(engine=None), kept

    if capacity == draws:
        drawn, records, kept = advance(drawn, np.int32(draws))
    else:
        pieces = np.int32(-(-draws // capacity))
        drawn, kept = jax.lax.fori_loop(np.int32(0), pieces, piece, (drawn, kept))
        drawn = drawn._replace(engine=used[0])
    keeper.add_piece(drawn, records, draws)
    return drawn, kept


@functools.partial(jax.jit, static_argnames=("capacity", "store", "engine", "mesh"))
def _piece(
    kernel: Kernel,
    keep: Staged | None,
    key: jax.Array,
    thin: Any,
    states: State,
    tally: Tally,
    count: jax.Array,
    capacity: int,
    store: bool,
    engine: str,
    mesh: Mesh | None,
) -> tuple[tuple[State, Tally], Any, PyTree, engines.Engine]:
    chains = jnp.arange(len(states.count), dtype=np.uint32)
    shared = kernel, keep, key, states.count[0], thin
    unroll = UNROLL if engine == "scan" and _waits_on_launches(kernel, states) else 1
    step = functools.partial(_one_draw, with_info=store, unroll=unroll)
    carry = chains, states, tally
    job = engines.Job(step, shared, carry, count, capacity, unroll if thin is None else 1)
    carry, records, used = engines.run(job, engine, mesh)
    kept = keep and jax.tree.map(lambda rows: rows[:, count - 1], records[0] if store else records)
    return carry[1:], records, kept, used


def _waits_on_launches(kernel: Kernel, states: State) -> bool:
    """Whether a step is so little work that an accelerator's time goes in starting it."""
    effort = kernel.sampler.effort(kernel.target, take(states.position, 0))
    return jax.default_backend() != "cpu" and effort == 1 and 0 < kernel.target.cost < _SMALL_COST


def _one_draw(
    shared: Any, carry: Any, index: jax.Array, with_info: bool, unroll: int
) -> tuple[Any, Any]:
    kernel, keep, key, first_count, thin = shared
    chain = carry[0]

    def step(number: jax.Array, loop: tuple[State, Tally]) -> tuple[State, Tally]:
        # The count comes from what chains share, so that all that depends on it is shared too.
        before = loop[0].replace(count=first_count + number)
        after = kernel.advance(random.fold(key, before.count, chain), before)
        return after, loop[1].add(kernel, before, after)

    index = index.astype(np.uint32)
    if thin is None:
        state, tally = step(index, carry[1:])
    else:
        state, tally = engines.scan.loop(index * thin, (index + 1) * thin, step, carry[1:], unroll)
    kept = state.position if keep is None else keep(state.position)
    record = (kept, state.info.replace(parts={}), state.logdensity) if with_info else kept
    return (chain, state, tally), record
