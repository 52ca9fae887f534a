"""Warm up, draw and conclude. The default call draws again, with more steps, if mixing was slow.

An earlier round then counts as warm-up, so the draws that are returned did not choose their `thin`.
"""

import functools
from collections.abc import Callable
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core import blackbox
from jmcmc.core.check import DOUBTFUL, INVALID, stated
from jmcmc.core.kernel import Kernel
from jmcmc.core.state import State
from jmcmc.core.target import float_dtype
from jmcmc.diagnostics import pytrees
from jmcmc.pytree import Array
from jmcmc.results.result import DrawShape, Result
from jmcmc.run import conclude, loop, thinning
from jmcmc.run.devices import Devices
from jmcmc.run.loop import Monitor
from jmcmc.run.plan import Plan, require_countable
from jmcmc.run.progress import Bar, Interruption
from jmcmc.run.setup import Setup, Start, example_of
from jmcmc.run.state import RunState
from jmcmc.run.storage.memory import Storage
from jmcmc.run.storage.ondisk import OnDisk
from jmcmc.tracing.staging import Staged


class Rounds:
    """Those of one run. `decode` turns a result into the user's."""

    def __init__(
        self,
        setup: Setup,
        plan: Plan,
        devices: Devices,
        monitor: Monitor,
        decode: Callable[[Result], Result],
    ) -> None:
        self.setup, self.plan, self.devices = setup, plan, devices
        self.monitor, self.decode = monitor, decode
        self.compiling: Future | None = None

    def compile_ahead(self) -> None:
        """Begin to compile the statistics of draws in memory."""
        setup, shape = self.setup, self.plan.shape
        size = setup.chains, self.plan.draws, sum(leaf.size for leaf in jax.tree.leaves(shape))
        how = float_dtype(shape), jax.enable_x64.value, setup.ranked
        self.compiling = pytrees.compile_ahead(size, *how)

    def eager(self, storage: Storage) -> Result:
        """Do what `storage` lacks of the run."""
        setup, plan, monitor = self.setup, self.plan, self.monitor
        require_countable(setup, plan.draws, int(storage.thin))
        self._show(setup.warmup, storage.warmup_steps, storage)
        state, earlier = loop.warm_up(setup, plan, self.devices, storage, monitor), None
        with monitor.interruption:
            while True:
                state, result, thin = self.one(state, storage)
                result, is_whole = self.decode(result), storage.draws == storage.planned
                storage.final |= is_whole and not thin
                if storage.final or not is_whole or monitor.is_interrupted(self.devices):
                    break
                # Draws that stay in a checkpoint's files are about to be replaced.
                on_disk = any(isinstance(x, OnDisk) for x in jax.tree.leaves(result.draws))
                earlier = None if on_disk else result
                state = RunState(state.chains, state.adapter, state.candidates)
                storage.begin_again(state, int(thin))
                self._show(0, 0, storage)
            storage.finish(result)
        if is_whole or earlier is None or result.failed(INVALID):
            return result
        text = (
            f"The run was interrupted while it drew again with thin={storage.thin}. These are the "
            "draws from before that."
        )
        note = stated(conclude.INTERRUPTED, DOUBTFUL, text)
        return earlier.replace(checks=(note, *earlier.checks))

    def traced(self, storage: Storage) -> Result:
        """The same rounds, as the turns of one loop."""
        setup, plan = self.setup, self.plan
        state = loop.warm_up(setup, plan, self.devices, storage, self.monitor)
        if (plan.most_thin or 0) < 2:
            return self.decode(self.one(state, storage)[1])
        static = (
            setup._replace(start=None, example=None),  # type: ignore[arg-type]
            plan._replace(keep=None, shape=DrawShape.of(plan.shape)),
            self.devices,
        )
        result = _in_one_loop(state, setup.start, plan.keep, *static)
        return self.decode(result.replace(kernel=self._tuned(state), keep=plan.keep))

    def one(self, state: RunState, storage: Storage) -> tuple[RunState, Result, Array]:
        """The state after the draws, their result, and the `thin` for another round or 0."""
        setup, plan, watch = self.setup, self.plan._replace(thin=storage.thin), self.monitor.watch
        state = loop.draw(state, setup, plan, self.devices, storage, self.monitor)
        kernel, records = self._tuned(state), storage.records()
        plan = plan._replace(draws=storage.planned)
        if watch.has_failed(state):
            watch.raise_failure(conclude.before_failure(state, kernel, records, setup, plan))
        if self.compiling:
            self.compiling.result()
        result = conclude.result(state, kernel, records, storage.draws, setup, plan)
        if plan.most_thin is None:
            return state, result, np.zeros((), np.uint32)
        thin, checks = thinning.review(result, plan.most_thin, setup.cost.evaluations)
        return state, result.replace(checks=result.checks + checks), thin

    def _tuned(self, state: RunState) -> Kernel:
        return self.setup.start.kernel.tuned(self.devices.unpin(state.adapter))

    def _show(self, warmup: int, done: int, storage: Storage) -> None:
        """Begin a round's bar, of which `done` steps of `warmup` are behind it."""
        plan, thin = self.plan._replace(thin=storage.thin), int(storage.thin)
        is_quick = not plan.stepwise and plan.chunk_draws() == plan.draws and not plan.ess
        self.monitor.bar.begin(warmup + plan.draws * thin, done + storage.draws * thin, is_quick)


# Under `vmap` alone, a loop outside `jit` would be compiled at every call.
@functools.partial(jax.jit, static_argnames=("setup", "plan", "devices"))
def _in_one_loop(
    state: RunState, start: Start, keep: Staged | None, setup: Setup, plan: Plan, devices: Devices
) -> Result:
    """The last round's result, without its kernel and `keep`, whose data `vmap` would copy."""
    setup = setup._replace(start=start, example=example_of(start.positions))
    plan = plan._replace(keep=keep, shape=plan.shape.tree())
    unwatched = Monitor(Bar(False), Interruption(), blackbox.Watch())
    rounds = Rounds(setup, plan, devices, unwatched, lambda result: result)

    @jax.jit  # So that it is traced once, for its shapes and for the loop.
    def turn(states: State, thin: Array) -> tuple[Result, Array]:
        begun = state._replace(chains=state.chains._replace(states=states))
        _, result, thin = rounds.one(begun, Storage(plan.draws, thin))
        return result.replace(kernel=None, keep=None), thin

    first = jnp.uint32(plan.thin)
    shapes, _ = turn.eval_shape(state.states, first)
    blank = jax.tree.map(jnp.zeros_like, shapes.replace(state=None))
    # Under `vmap`, a run that has ended waits for the others with a `thin` of 0: no steps.
    return jax.lax.while_loop(
        lambda last: last[1] > 0,
        lambda last: turn(last[0].state, last[1]),
        (blank.replace(state=state.states), first),
    )[0]
