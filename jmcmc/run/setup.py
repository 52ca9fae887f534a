"""Turn what the user gave into a bound kernel and a start for each chain."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jmcmc.core import random, settings
from jmcmc.core.adapter import Adapter, adapter_for
from jmcmc.core.kernel import Kernel, unbound
from jmcmc.core.model import declared_support
from jmcmc.core.sampler import Cost, Sampler, Traits, check_sampler
from jmcmc.core.target import fit_dtypes, resolve_support
from jmcmc.pytree import Array, PyTree, as_arrays, namespace
from jmcmc.results.request import Request, carried_on
from jmcmc.results.result import Result
from jmcmc.run.default import default_sampler, refuse_undeclared
from jmcmc.run.state import Chains, place
from jmcmc.tracing import fingerprint
from jmcmc.tracing.staging import Staged, calls_python, stage

_DEFAULT_CHAINS = 4  # as in Stan
_ENGINES = ("auto", "scan", "fused")
# A step that no run reaches. Starts are drawn as if there, and so are the keys of repeated windows.
UNUSED_COUNT = 2**32 - 1


class Start(NamedTuple):
    """All the arrays that a run begins with."""

    kernel: Kernel
    # With its first guesses. The kernel's sampler stays as it was requested.
    adapter: Adapter
    key: jax.Array
    positions: PyTree
    steps_taken: Array
    memory: PyTree = None
    # Each chain's `Fault` bits from before `positions` were made.
    faults: Array = np.zeros((), np.uint16)
    # The user's `init`, if that is a function.
    draw: Staged | None = None

    def chains_at(
        self, adapter: Adapter, positions: PyTree, memories: PyTree
    ) -> tuple[Chains, jax.Array]:
        """Chains at any positions, and which are valid. One compiled program serves every use."""
        return place(self.kernel, adapter, positions, self.steps_taken, memories)


class Setup(NamedTuple):
    """A `Start`, and what is known about it before tracing. `example` is one chain's position."""

    start: Start
    example: PyTree
    chains: int
    warmup: int
    shared_start: bool
    engine: str
    # Those that the user asked for.
    devices: tuple[jax.Device, ...] | None
    cost: Cost
    request: Request
    # Whether R-hat and ESS are by ranks.
    ranked: bool = True
    # Whether warm-up goes on while the chains are drifting.
    may_extend: bool = False

    def identity(self) -> dict[str, str]:
        """What makes two calls the same run: a digest of each part, named as in a message."""
        kernel, _, key, *init = self.start
        model = fingerprint.fingerprint(kernel.target.logdensity)
        return {
            "model": model.code,
            "data": model.data,
            "support": fingerprint.of_tree(kernel.target.support),
            "sampler": fingerprint.of_tree(
                (kernel.sampler, adapter_for(kernel.sampler)), kernel.signature
            ),
            "key": fingerprint.of_tree(key),
            "init": fingerprint.of_tree(init, self.shared_start),
            "chains": fingerprint.of_text(self.chains),
            "warmup": fingerprint.of_text(self.warmup),
        }


class _Choice(Sampler):
    """Stands in for the default sampler until the target is bound."""

    def traits(self) -> Traits:
        return Traits("default", reads_density=False)


def prepare(
    key: ArrayLike,
    logdensity: Callable[[PyTree], ArrayLike] | None,
    init: PyTree,
    sampler: Sampler | None,
    support: PyTree,
    chains: int | None,
    warmup: int | None,
    engine: str,
    mesh: Mesh | Sequence[jax.Device] | None = None,
) -> Setup:
    """Check the arguments that `jm.sample` and `jm.warmup` share. Nothing large is made yet."""
    key = random.as_key(key)
    if engine not in _ENGINES:
        raise ValueError(f"engine must be one of {_ENGINES}, but got {engine!r}.")
    if chains is not None:
        chains = settings.whole(chains, "chains", most=random.MAX_CHAINS)
    if sampler is not None:
        check_sampler(sampler)
    devices = None if mesh is None else _devices_in(mesh)
    support = declared_support(logdensity, support)
    earlier: PyTree = getattr(init, "result", init)
    carries_on = isinstance(earlier, Result)
    count: Array = np.zeros((), np.uint32)
    memory = earlier.state.memory if carries_on else None
    request, draw = None, None
    if carries_on:
        chains, positions, count = _earlier_chains(earlier, chains)
        sampler, request, support = _carried_on(earlier, sampler, support)
    else:
        chains = chains or _DEFAULT_CHAINS
        draw = _staged_init(init) if _is_function(init) else None
        positions = _repeated(init, chains) if draw is None else draw_starts(draw, key, chains)
    example = example_of(positions)
    if not sum(leaf.size for leaf in jax.tree.leaves(example)):
        raise ValueError(f"init must hold at least one number, but got {init!r}.")

    if sampler is None:
        declared = resolve_support(support, example)
        refuse_undeclared(declared, fit_dtypes(declared, example))
    kernel, example = unbound(logdensity, sampler or _Choice(), support).bind(example)
    if carries_on and earlier.kernel.target.drops_nan:
        kernel = kernel.dropping_nan()
    may_extend = sampler is None and warmup is None and not calls_python(kernel.target.logdensity)
    if sampler is None:
        sampler = default_sampler(kernel.target, example)
        kernel = kernel.with_sampler(sampler, example)
    positions = with_dtypes(positions, example)

    adapter, cost = adapter_for(kernel.sampler), kernel.sampler.cost(kernel.target, example, chains)
    missing = adapter.missing(kernel.sampler)
    if warmup is None:
        warmup = 0 if carries_on and not missing else cost.warmup
    warmup = settings.whole(warmup, "warmup", least=0)
    if missing and not warmup:
        raise ValueError(
            f"warmup=0 leaves these settings untuned: {', '.join(missing)}. Give them, or leave "
            "warmup out."
        )
    on_accelerator = jax.default_backend() != "cpu"
    if engine == "auto" and on_accelerator and cost.fills_device:
        engine = "scan"
    shared_start = not carries_on and draw is None
    adapter = adapter.start(kernel.sampler, kernel.target, example) if warmup else Adapter()
    start = Start(kernel, adapter, key, positions, count, memory, draw=draw)
    request = request or Request.of(sampler)
    setup = Setup(start, example, chains, warmup, shared_start, engine, devices, cost, request)
    return setup._replace(may_extend=may_extend)


def _devices_in(mesh: Mesh | Sequence[jax.Device]) -> tuple[jax.Device, ...]:
    devices = tuple(mesh.devices.flat if isinstance(mesh, Mesh) else np.ravel(mesh))
    are_devices = all(isinstance(device, jax.Device) for device in devices)
    if not devices or not are_devices or len(set(devices)) < len(devices):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, or a list of distinct devices such as "
            f"jax.devices()[:2], but got {mesh!r}."
        )
    return devices


def _carried_on(
    earlier: Result, sampler: Sampler | None, support: PyTree
) -> tuple[Sampler | None, Request | None, PyTree]:
    """What the user has left out comes from the earlier run, if that still has it."""
    tuned, request = earlier.kernel.sampler, earlier.request
    if request is None:
        if support is None and earlier.kernel.target.support is None:
            raise ValueError("A run from jm.load has no model. Give its support= again.")
        return sampler, None, support
    if sampler is not None:
        tuned, request = carried_on(sampler, request, tuned)
    return tuned, request, earlier.kernel.target.support if support is None else support


def with_dtypes(positions: PyTree, example: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x, e: x if x.dtype == e.dtype else x.astype(e.dtype), positions, example
    )


def example_of(positions: PyTree) -> PyTree:
    """One chain's position as zeros, which take no memory."""
    return jax.tree.map(lambda x: np.broadcast_to(np.zeros((), x.dtype), x.shape[1:]), positions)


def _earlier_chains(earlier: Result, chains: int | None) -> tuple[int, PyTree, Array]:
    counts = earlier.state.count
    if earlier.state.position is None:
        raise ValueError(
            "init is an unfinished run that jmcmc 0.2.0 saved with keep=, and so holds no "
            "positions. Finish it with that version, or start anew."
        )
    if counts.ndim != 1:
        raise ValueError("init holds a batch of runs. Carry it on under the same jax.vmap.")
    if chains not in (None, len(counts)):
        raise ValueError(
            f"init is a run of {len(counts)} chains, but chains={chains}. Leave it out."
        )
    return len(counts), earlier.state.position, namespace(counts).asarray(counts)[0]


def _is_function(init: PyTree) -> bool:
    """A callable pytree, such as a neural network, is a position, unless it is just a function."""
    wrapped = isinstance(init, jax.tree_util.Partial | Staged) or hasattr(init, "__func__")
    return callable(init) and (wrapped or jax.tree_util.all_leaves([init]))


def _staged_init(init: PyTree) -> Staged:
    if isinstance(init, Staged):
        return init
    return stage(lambda key: as_arrays(init(key), "What init returns"), random.example())


def _repeated(init: PyTree, chains: int) -> PyTree:
    position = as_arrays(init, "init")
    xp = namespace(position)
    return jax.tree.map(lambda x: xp.broadcast_to(xp.asarray(x), (chains, *x.shape)), position)


@functools.partial(jax.jit, static_argnames="chains")
def _draw_starts(draw: Staged, key: jax.Array, chains: int, first: Array) -> PyTree:
    numbers = first + jnp.arange(chains, dtype=np.int32)
    return jax.vmap(lambda number: draw(random.fold(key, UNUSED_COUNT, number)))(numbers)


def draw_starts(draw: Staged, key: jax.Array, chains: int, batch: Array | int = 0) -> PyTree:
    """A start for each chain. Batches after the first give further ones."""
    return _draw_starts(draw, key, chains, namespace(batch).asarray(batch * chains, np.int32))
