"""The fused engine: a small compiler that turns a whole chain into one kernel.

read.py         one chain's step, as StableHLO
translate.py    its operations, as tensors (tensor.py) of scalar nodes (scalar.py)
schedule.py     their order: what is hoisted, and which loops are fused
rounding.py     where a product may be fused with an addition
emit.py         C++ (matrices.py, interleave.py and packs.py shape it for the host)
host.py, cuda.py    launch it, once toolchain.py or nvrtc.py has compiled it
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jmcmc.engines import scan
from jmcmc.engines.fused import program
from jmcmc.engines.fused.builds import Failure, as_failure, is_deferred
from jmcmc.engines.fused.launch import Machine, chains_p, machine_of
from jmcmc.engines.fused.scalar import Unsupported
from jmcmc.engines.job import Job
from jmcmc.pytree import PyTree, from_bits, is_key, to_bits
from jmcmc.tracing.scans import stable_scan

__all__ = ["Failure", "Unprofitable", "Unsupported", "default_machine", "is_deferred", "run"]
_MOST_LINES = 50_000  # about a quarter of a minute for the compiler


class Unprofitable(Exception):
    """XLA would run this program faster. The message says why."""


def default_machine() -> Machine:
    """The machine of JAX's default device."""
    device = jax.default_device.value or jax.default_backend()
    with as_failure():
        return machine_of(device)


@stable_scan()
def run(job: Job, machine: Machine, only_if_faster: bool = False) -> tuple[Any, Any, str]:
    """Do `job` in one kernel, and say how."""
    carry = jax.tree.leaves(job.carry)
    chains = len(carry[0])
    one_chain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), job.carry)
    # The inner jit keeps concrete arrays, so the constants of the outer trace are the tracers.
    traced, (last, record) = jax.make_jaxpr(jax.jit(job.step), return_shape=True)(
        job.shared, one_chain, jnp.int32(0)
    )
    if _describe(last) != _describe(one_chain):
        raise TypeError(f"A step must keep its carry's types, but turned {one_chain} into {last}.")
    shared = [*traced.consts, *map(jnp.asarray, jax.tree.leaves(job.shared))]
    jaxpr, before = traced.jaxpr, [x.aval for x in (*traced.jaxpr.constvars, *traced.jaxpr.invars)]
    hoisted = len(traced.consts)

    def step(*arrays: jax.Array) -> list[jax.Array]:
        args = list(map(from_bits, arrays, before))
        return list(map(to_bits, jax.core.eval_jaxpr(jaxpr, args[:hoisted], *args[hoisted:])))

    types = [_bit_types(x) for x in (shared, one_chain, record)]
    build = functools.partial(
        program.build, step, types[0], types[1], types[2], job.capacity, chains
    )
    with as_failure():
        built = build(machine.on_host)
        objection = _objection(built, machine, chains) if only_if_faster else None
        how = "" if objection else machine.prepare(built, chains)
    if objection:
        raise Unprofitable(objection)
    rows = [to_bits(x)[None] for x in (jnp.int32(job.steps), *shared)]
    results = chains_p.bind(
        *rows,
        *map(to_bits, carry),
        program=built,
        build=build,
        plain=functools.partial(_by_scan, step, len(shared), job.capacity),
        machine=machine,
        chains=chains,
    )
    leaves, tree = jax.tree.flatten((last, record))
    last, records = jax.tree.unflatten(tree, map(from_bits, results, leaves))
    return last, records, how


def _objection(built: program.Translation, machine: Machine, chains: int) -> str | None:
    if built.body.count("\n") > _MOST_LINES:
        return "the program is too long to compile as one kernel"
    return machine.objection(built, chains)


def _by_scan(
    step: Callable[..., list[jax.Array]], shared: int, capacity: int, *rows: jax.Array, chains: int
) -> list[jax.Array]:
    """What `chains_p` computes, in plain JAX. `rows` has a count, `shared` arrays, the carry."""

    def advance(data: Any, carry: PyTree, index: jax.Array) -> tuple[Any, Any]:
        results = step(*data, *carry, index)
        return results[: len(carry)], results[len(carry) :]

    def one_chain(count: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        carry = [x[None] for x in arrays[shared:]]
        last, records = scan.run(Job(advance, arrays[:shared], carry, count, capacity))
        return [x[0] for x in (*last, *records)]

    own = [x[0] if len(x) == 1 else jnp.repeat(x, chains // len(x), 0) for x in rows]
    axes = tuple(None if len(x) == 1 else 0 for x in rows)
    return jax.vmap(one_chain, axes, axis_size=chains)(*own)


def _describe(tree: PyTree) -> Any:
    return [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def _bit_types(tree: PyTree) -> list[jax.ShapeDtypeStruct]:
    bits = (jax.eval_shape(to_bits, x) if is_key(x) else x for x in jax.tree.leaves(tree))
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in bits]
