"""A digest of programs and arrays that is equal in any process, and so may be stored."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jmcmc.pytree import PyTree, is_float, to_bits
from jmcmc.tracing import jaxprs
from jmcmc.tracing.staging import Program, derivative
from jmcmc.tracing.structure import digest


class Fingerprint(NamedTuple):
    """Digests of the lowered programs with their derivatives, and of the arrays at any depth."""

    code: str
    data: str


def of_tree(tree: PyTree, *settings: Any) -> str:
    """The fingerprint as one digest."""
    return of_text(fingerprint(tree, *settings))


def of_text(value: Any) -> str:
    """Of a value whose `repr` is complete."""
    return hashlib.sha256(repr(value).encode()).hexdigest()


def fingerprint(tree: PyTree, *settings: Any) -> Fingerprint:
    """Of a pytree that may hold staged functions, and of any further static `settings`."""
    leaves, structure = jax.tree.flatten(tree)
    statics = list(_statics((structure, settings)))
    code = [part.code if isinstance(part, Fingerprint) else part for part in statics]
    held = [part.data for part in statics if isinstance(part, Fingerprint)]
    return Fingerprint(of_text(code), of_text((_of_arrays(leaves), held)))


def _of_arrays(arrays: Iterable[Any]) -> str:
    plain = (np.asarray(to_bits(array)) for array in arrays)
    return of_text([(x.shape, x.dtype.name, digest(x)) for x in plain])


def _statics(node: Any) -> Iterator[str | Fingerprint]:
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
def _of_program(program: Program) -> Fingerprint:
    evaluate, shapes = core.jaxpr_as_fun(program.closed), jaxprs.shapes(program.closed.jaxpr.invars)
    arguments = range(len(shapes) - program.inputs.num_leaves, len(shapes))
    varied = tuple(n for n in arguments if is_float(shapes[n]))

    # A custom derivative's code and data appear only when it is used.
    def with_derivative(*inputs: jax.Array) -> PyTree:
        return evaluate(*inputs), derivative(program.closed, varied, True, *inputs)

    def digests(function: Callable[..., PyTree]) -> Fingerprint:
        traced = jax.jit(function, keep_unused=True).trace(*shapes)
        return Fingerprint(of_text(traced.lower().as_text()), _of_arrays(_held(traced.jaxpr)))

    try:
        return digests(with_derivative)
    except (TypeError, ValueError, NotImplementedError):
        return digests(evaluate)  # How JAX refuses to differentiate.


def _held(closed: core.ClosedJaxpr) -> Iterator[Any]:
    """The arrays within a program. The lowered text names the large ones only by their shapes."""
    yield from closed.consts
    atoms = list(closed.jaxpr.outvars)
    for equation in jaxprs.equations(closed.jaxpr):
        atoms += equation.invars
        for inner in jaxprs.inner_jaxprs(equation):
            yield from inner.consts
            atoms += inner.jaxpr.outvars
    yield from (atom.val for atom in atoms if isinstance(atom, core.Literal) and np.ndim(atom.val))
