"""The fused engine: a small compiler that turns a whole chain into one kernel.

read.py         one chain's step, as StableHLO
translate.py    its operations, as tensors (tensor.py) of scalar nodes (scalar.py)
schedule.py     their order: what is hoisted, and which loops are fused
emit.py         C++ (matrices.py, interleave.py and packs.py shape it for the host)
host.py, cuda.py    compile and launch
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jmcmc.core.keys import from_bits, is_key, to_bits
from jmcmc.engines.fused import program
from jmcmc.engines.fused.launch import Machine, chains_p, machine_of
from jmcmc.engines.fused.scalar import Unsupported
from jmcmc.engines.job import Job

__all__ = ["Unprofitable", "Unsupported", "default_machine", "run"]
_MOST_LINES = 50_000  # about a quarter of a minute for the compiler


class Unprofitable(Exception):
    """XLA would run this program faster. The message says why."""


def default_machine() -> Machine:
    """The machine of JAX's default device."""
    device = jax.default_device.value or jax.default_backend()
    return machine_of(device)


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
    built = build(machine.on_host)
    if only_if_faster and built.body.count("\n") > _MOST_LINES:
        raise Unprofitable("the program is too long to compile as one kernel")
    if only_if_faster and (objection := machine.objection(built, chains)):
        raise Unprofitable(objection)
    how = machine.prepare(built, chains)
    rows = [to_bits(x)[None] for x in (jnp.int32(job.steps), *shared)]
    results = chains_p.bind(
        *rows, *map(to_bits, carry), program=built, build=build, machine=machine, chains=chains
    )
    leaves, tree = jax.tree.flatten((last, record))
    last, records = jax.tree.unflatten(tree, map(from_bits, results, leaves))
    return last, records, how


def _describe(tree: Any) -> Any:
    return [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def _bit_types(tree: Any) -> list[jax.ShapeDtypeStruct]:
    bits = (jax.eval_shape(to_bits, x) if is_key(x) else x for x in jax.tree.leaves(tree))
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in bits]
