"""The JAX primitive that runs a program. Under `vmap` it stays one launch, with more chains."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jmcmc.engines.fused.builds import Failure, as_failure, is_deferred
from jmcmc.engines.fused.cuda import Cuda
from jmcmc.engines.fused.host import Host
from jmcmc.engines.fused.program import Translation
from jmcmc.engines.fused.read import PLAIN_PLATFORM
from jmcmc.engines.fused.scalar import DTYPES, Unsupported


class Machine(Protocol):
    platform: ClassVar[str]  # XLA's
    on_host: ClassVar[bool]  # whether it takes code for the host, or for CUDA

    def objection(self, program: Translation, chains: int) -> str | None:
        """Why XLA would do better, if it would."""

    def prepare(self, program: Translation, chains: int) -> str:
        """Start compiling in the background. Returns how the chains will run."""

    def launch(
        self, program: Translation, inputs: Sequence[jax.Array], chains: int
    ) -> Sequence[jax.Array]:
        """Run on `inputs` of shape (rows, size). Gives the outputs not empty, as (chains, size)."""


def machine_of(device: Any) -> Machine:
    """The machine of a device, or of the first device of a platform."""
    device = jax.local_devices(backend=device)[0] if isinstance(device, str) else device
    if device.platform == "cpu":
        return Host()
    if "cuda" in device.client.platform_version.lower():
        return Cuda(device.compute_capability, device.core_count)
    raise Unsupported(f"a {device.device_kind}")


# Every argument has a leading axis of rows. Each row serves an equal run of consecutive chains.
chains_p = Primitive("fused_chains")
chains_p.multiple_results = True


def _launch(
    *args: jax.Array, program: Translation, machine: Machine, chains: int
) -> list[jax.Array]:
    inputs = []
    for (_, dtype, size), number, order, _ in program.inputs:
        if number < len(args):
            x = jnp.moveaxis(args[number], [1 + axis for axis in order], range(1, 1 + len(order)))
            inputs.append(x.reshape(len(x), size).astype(DTYPES[dtype]))
        else:  # As bytes, since a table may have 64-bit numbers even with x64 off.
            table = np.moveaxis(program.tables[number - len(args)], order, range(len(order)))
            inputs.append(jnp.asarray(table.ravel().view(np.uint8)[None]))
    outputs = iter(machine.launch(program, inputs, chains))
    return [
        (next(outputs) if array.size else jnp.zeros(0))
        .reshape(chains, *shape)
        .astype(DTYPES[dtype])
        for array, (shape, dtype) in zip(program.outputs, program.results, strict=True)
    ]


def _lower(
    context: Any,
    *args: Any,
    program: Translation,
    build: Callable[[bool], Translation],
    plain: Callable[..., list[jax.Array]],
    machine: Machine,
    chains: int,
) -> Any:
    """Under a caller's own `jit`, this is the last moment at which scan can stand in."""
    platform = context.module_context.platforms[0]
    if platform != PLAIN_PLATFORM:  # Else this is part of another kernel.
        try:
            with as_failure():
                if platform != machine.platform:  # Arguments committed to a device took it there.
                    machine = machine_of(platform)
                    program = build(machine.on_host)
                machine.prepare(program, chains)
                launch = mlir.lower_fun(_launch)
                return launch(context, *args, program=program, machine=machine, chains=chains)
        except (Failure, Unsupported) as error:
            if is_deferred():
                raise Failure(str(error)) from error
            warnings.warn(f"The fused engine failed, so scan runs: {error}", RuntimeWarning, 1)
    return mlir.lower_fun(plain)(context, *args, chains=chains)


def _shapes(*args: Any, program: Translation, chains: int, **_: Any) -> list[Any]:
    return [args[0].update(shape=(chains, *shape), dtype=DTYPES[t]) for shape, t in program.results]


def _batch(
    mapped: Any,
    args: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    chains: int,
    **params: Any,
) -> tuple[list[jax.Array], Sequence[int | None]]:
    if all(axis is None for axis in axes):
        results = chains_p.bind(*args, chains=chains, **params)
        return results, [None] * len(results)
    size = mapped.size

    def fold(x: jax.Array, axis: int | None) -> jax.Array:
        if axis is None and len(x) == 1:
            return x
        x = jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        return x.reshape(size * x.shape[1], *x.shape[2:])

    results = chains_p.bind(*map(fold, args, axes), chains=size * chains, **params)
    return [x.reshape(size, chains, *x.shape[1:]) for x in results], [0] * len(results)


chains_p.def_impl(lambda *args, build, plain, **params: _launch(*args, **params))
chains_p.def_abstract_eval(_shapes)
mlir.register_lowering(chains_p, _lower)
batching.fancy_primitive_batchers[chains_p] = _batch
