"""A sampler bound to a target: the pure function `(key, state) -> state`."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jmcmc.core import random
from jmcmc.core.adapter import Adapter, adapter_for, missing, with_settings
from jmcmc.core.blackbox import boxes_in
from jmcmc.core.model import declared_support
from jmcmc.core.sampler import Sampler, blank_info, check_sampler, is_built_in
from jmcmc.core.start import check_start
from jmcmc.core.state import State, resumed
from jmcmc.core.target import Target, bind_target, fit_dtypes, resolve_support
from jmcmc.core.wrapper import promote
from jmcmc.pytree import Frozen, PyTree, as_arrays, is_float, static
from jmcmc.tracing import caches
from jmcmc.tracing.no_gradients import refuse_discrete, without_gradients
from jmcmc.tracing.scans import stable_scan
from jmcmc.tracing.shards import within_shard
from jmcmc.tracing.staging import Staged, stage
from jmcmc.tracing.structure import digest


class Kernel(Frozen):
    """Call it with a key and one chain's state for the next state. Make one with `jm.kernel`."""

    target: Target
    sampler: Sampler
    pathwise: bool = static(False)
    # Tells compiled programs apart when the user's own sampler classes read different globals.
    signature: Hashable = static(None, repr=False)

    @stable_scan()
    def init(self, position: PyTree) -> State:
        """The state of a chain that starts at `position`."""
        caches.trim()
        kernel, position = self.bind(as_arrays(position, "The position"))
        if missing(kernel.sampler):
            raise ValueError(
                "This sampler was tuned for a model with another hierarchy. Tune it for this one, "
                "with jm.warmup."
            )
        state = kernel._run(_start, position)
        check_start(kernel.target, position, state)
        return state

    @stable_scan()
    def __call__(self, key: jax.Array, state: State) -> State:
        """The state after one step."""
        if not isinstance(state, State):
            raise TypeError(f"Expected a state, but got {state!r}. Use kernel.init(position).")
        kernel, position = self.bind(state.position)
        key = random.as_key(key)
        return kernel._run(_advance, key if self.pathwise else kernel.guard(key, position), state)

    @stable_scan()
    def refresh(self, state: State) -> State:
        """The same state with all that is cached recomputed, for when the target has changed."""
        fresh = self.bind(state.position)[0]._run(_start, state.position, state.memory)
        return fresh.replace(count=state.count, info=state.info)

    def _run(self, function: Callable[..., PyTree], *arguments: Any) -> State:
        if self.pathwise:
            return function(self, *arguments)
        return without_gradients(functools.partial(within_shard, function), self, *arguments)

    def guard(self, key: jax.Array, position: PyTree, keep: Staged | None = None) -> jax.Array:
        """`key`, which refuses any derivative in this bound kernel if its draws are discrete.

        :meta private:
        """
        pairs = self.target.leaves(position)
        discrete = any(support.is_discrete or not is_float(leaf) for support, leaf in pairs)
        if keep is not None and not all(map(is_float, jax.tree.leaves(keep.shape()))):
            return refuse_discrete(key, (self, keep))
        return refuse_discrete(key, self) if discrete else key

    def bind(self, position: PyTree) -> tuple["Kernel", PyTree]:
        """Check and stage everything for positions like this one, and settle their dtypes.

        :meta private:
        """
        declared = self.target.support
        support = resolve_support(declared, position)
        position = promote(self.sampler, Target(None, support), fit_dtypes(support, position))
        target = bind_target(self.target.logdensity, resolve_support(declared, position), position)
        target = target.replace(drops_nan=self.target.drops_nan)
        return self.replace(target=target).with_sampler(self.sampler, position), position

    def with_sampler(self, sampler: Sampler, position: PyTree) -> "Kernel":
        """This bound target, moved by `sampler`.

        :meta private:
        """
        kernel = self.replace(sampler=sampler.bind(self.target, position), signature=None)
        if is_built_in(sampler):
            return kernel
        adapter = adapter_for(kernel.sampler).start(kernel.sampler, self.target, position)
        trial = kernel.tuned(adapter)
        traced = stage(
            lambda k, key, x: k.advance(key, k.start(x)), trial, random.example(), position
        )
        return kernel.replace(signature=(traced.program, *map(digest, traced.data)))

    def dropping_nan(self) -> "Kernel":
        """This kernel, with the terms that are not finite left out of its gradient.

        :meta private:
        """
        return self.replace(target=self.target.replace(drops_nan=True))

    def tuned(self, adapter: Adapter) -> "Kernel":
        """This kernel, with what `adapter` has learned filled in.

        :meta private:
        """
        return self.replace(sampler=with_settings(self.sampler, adapter.settings()))

    def start(self, position: PyTree, memory: PyTree = None) -> State:
        """`init` for a bound kernel, with no checks.

        :meta private:
        """
        count = jnp.zeros((), np.uint32)
        if boxes_in(self.target):  # Not even a bad start may take one off its support.
            inside = jax.tree.map(lambda x, s: s.member(x), position, self.target.support)
            position, logdensity = self.target.evaluate(position, inside)
        else:
            logdensity = self.target(position)
        state = State(position, logdensity, count, blank_info(self.sampler))
        fresh = self.sampler.init(self.target, state)
        if memory is None or (memory := resumed(fresh.memory, memory)) is None:
            return fresh
        return self.sampler.init(self.target, state.replace(memory=memory))

    def advance(self, key: jax.Array, state: State) -> State:
        """One step of a bound kernel, with no checks.

        :meta private:
        """
        return self.sampler.step(key, self.target, state).replace(count=state.count + 1)


_start = jax.jit(Kernel.start, inline=True)
_advance = jax.jit(Kernel.advance, inline=True)


def unbound(
    logdensity: Callable[[PyTree], ArrayLike] | None,
    sampler: Sampler,
    support: PyTree,
    pathwise: bool = False,
) -> Kernel:
    """A kernel that has not met a position. Plain functions are wrapped to make it a pytree."""
    check_sampler(sampler)
    support = declared_support(logdensity, support)

    def wrap(leaf: Any) -> Any:
        if isinstance(leaf, str):
            raise TypeError(f"Declare the field that holds {leaf!r} with jm.static().")
        return jax.tree_util.Partial(leaf) if callable(leaf) else leaf

    if jax.tree_util.all_leaves([logdensity]):
        logdensity = wrap(logdensity)
    return Kernel(Target(logdensity, support), jax.tree.map(wrap, sampler), pathwise)


def kernel(
    logdensity: Callable[[PyTree], ArrayLike] | None,
    sampler: Sampler,
    support: PyTree = None,
    *,
    pathwise: bool = False,
) -> Kernel:
    """Bind `sampler` to a target, for use in your own `scan` and `vmap`.

    Args:
        logdensity: position -> scalar, up to a constant. `None` if no sampler needs it.
        sampler: with all its settings given. `jm.warmup` fills those left out.
        support: a prefix of the position's tree, such as `{"tau": jm.positive}`.
        pathwise: allow plain autodiff through steps. That is biased for averages over draws.

    >>> step = kernel(lambda x: -x**2 / 2, jm.Metropolis(scale=2.4))
    >>> state = step(jax.random.key(0), step.init(0.0))
    >>> int(state.count)
    1
    """
    result = unbound(logdensity, sampler, support, pathwise)
    if left_out := missing(sampler):
        raise ValueError(
            f"A kernel never adapts, and these settings are left out: {', '.join(left_out)}. "
            "Give them, or get a tuned kernel from jm.warmup(key, logdensity, init, sampler)."
        )
    return result
