"""What makes two calls the same run, as digests that are equal in any process."""

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jmcmc.core import jaxprs
from jmcmc.core.fingerprint import digest
from jmcmc.core.keys import to_bits
from jmcmc.core.pytree import PyTree, is_float
from jmcmc.core.staging import Program, Staged
from jmcmc.run.setup import Setup


class _Digests(NamedTuple):
    """Of a program with its derivative: the lowered text, and the arrays held at any depth."""

    code: str
    data: str


def of_setup(setup: Setup) -> dict[str, str]:
    """A digest of each part, under the name that a message should use."""
    start, target = setup.start, setup.start.kernel.target
    model = _of_parts(target.logdensity)
    return {
        "model": model.code,
        "data": model.data,
        "support": of_tree(target.support),
        "sampler": of_tree(start.kernel.sampler, start.kernel.signature),
        "key": of_tree(start.key),
        "init": of_tree(start._replace(kernel=None, key=None), setup.shared_start),  # type: ignore[arg-type]
        "chains": of_text(setup.chains),
        "warmup": of_text(setup.warmup),
    }


def of_tree(tree: PyTree, *settings: Any) -> str:
    return of_text(_of_parts(tree, *settings))


def of_text(value: Any) -> str:
    """Of a value whose `repr` is complete."""
    return hashlib.sha256(repr(value).encode()).hexdigest()


def calls_python(function: Any) -> bool:
    """Whether a staged function has a callback, whose code no digest can see."""
    equations = (
        jaxprs.equations(function.program.closed.jaxpr) if isinstance(function, Staged) else ()
    )
    return any("callback" in equation.primitive.name for equation in equations)


def _of_parts(tree: PyTree, *settings: Any) -> _Digests:
    leaves, structure = jax.tree.flatten(tree)
    statics = list(_statics((structure, settings)))
    code = [part.code if isinstance(part, _Digests) else part for part in statics]
    held = [part.data for part in statics if isinstance(part, _Digests)]
    return _Digests(of_text(code), of_text((_of_arrays(leaves), held)))


def _of_arrays(arrays: Iterable[Any]) -> str:
    plain = (np.asarray(to_bits(array)) for array in arrays)
    return of_text([(x.shape, x.dtype.name, digest(x)) for x in plain])


def _statics(node: Any) -> Iterator[str | _Digests]:
    """The static parts of a pytree, with nothing that changes from one process to the next."""
    if isinstance(node, Program):
        yield from _statics((node.inputs, node.outputs))
        yield _of_program(node)
    elif isinstance(node, jax.tree_util.PyTreeDef):
        yield from _statics((node.node_data(), node.children()))
    elif isinstance(node, tuple | list):
        yield f"{len(node)} parts"
        for part in node:
            yield from _statics(part)
    elif isinstance(node, set | frozenset):
        yield from sorted(of_tree(None, member) for member in node)
    elif isinstance(node, np.ndarray | jax.Array):
        yield _of_arrays([node])
    elif isinstance(node, type):
        yield node.__name__
    else:
        yield re.sub(r" at 0x\w+", "", repr(node))


@functools.lru_cache(maxsize=64)
def _of_program(program: Program) -> _Digests:
    evaluate = core.jaxpr_as_fun(program.closed)
    shapes = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
        for aval in program.closed.in_avals
    ]
    split = len(shapes) - program.inputs.num_leaves

    def values(data: list[Any], arguments: list[Any]) -> list[Any]:
        return evaluate(*data, *arguments)

    # A custom derivative's code and data appear only when it is used.
    def with_derivative(data: list[Any], arguments: list[Any]) -> Any:
        floats, pull_back = jax.vjp(lambda x: list(filter(is_float, values(data, x))), arguments)
        return values(data, arguments), list(filter(is_float, pull_back(floats)[0]))

    def digests(function: Any) -> _Digests:
        traced = jax.jit(function, keep_unused=True).trace(shapes[:split], shapes[split:])
        return _Digests(of_text(traced.lower().as_text()), _of_arrays(_held(traced.jaxpr)))

    try:
        return digests(with_derivative)
    except (TypeError, ValueError, NotImplementedError):
        return digests(values)  # How JAX refuses to differentiate.


def _held(closed: core.ClosedJaxpr) -> Iterator[Any]:
    """The arrays within a program. The lowered text names the large ones only by their shapes."""
    yield from closed.consts
    atoms = list(closed.jaxpr.outvars)
    for equation in closed.jaxpr.eqns:
        atoms += equation.invars
        for inner in jaxprs.inner_jaxprs(equation):
            yield from _held(inner)
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal) and np.ndim(atom.val))
