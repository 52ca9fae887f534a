"""What makes two calls the same run, as digests that are equal in any process."""

import functools
import hashlib
import re
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jmcmc.core.keys import to_bits
from jmcmc.core.pytree import PyTree
from jmcmc.core.staging import Program, Staged, digest
from jmcmc.run.setup import Setup


def of_setup(setup: Setup) -> dict[str, str]:
    """A digest of each part, under the name that a message should use."""
    start, target = setup.start, setup.start.kernel.target
    return {
        "model": _digest(_form(target.logdensity)),
        "data": _digest(_values(target.logdensity)),
        "support": of_tree(target.support),
        "sampler": of_tree(start.kernel.sampler, start.kernel.signature),
        "key": of_tree(start.key),
        "init": of_tree((start.positions, start.steps_taken, start.memory), setup.shared_start),
        "chains": _digest(setup.chains),
        "warmup": _digest(setup.warmup),
    }


def of_tree(tree: PyTree, *settings: Any) -> str:
    return _digest(_form(tree), _values(tree), _text(settings))


def calls_python(function: Any) -> bool:
    """Whether a staged function has a callback, whose code no digest can see."""
    return isinstance(function, Staged) and "callback" in _lowered(function.program)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _form(tree: PyTree) -> Any:
    return _text(jax.tree.structure(tree))


def _values(tree: PyTree) -> list[Any]:
    arrays = (np.asarray(to_bits(leaf)) for leaf in jax.tree.leaves(tree))
    return [(x.shape, x.dtype.name, digest(x)) for x in arrays]


def _text(node: Any) -> Any:
    """The static parts of a pytree, with nothing that changes from one process to the next."""
    if isinstance(node, Program):
        return _text((node.inputs, node.outputs)), _digest(_lowered(node))
    if isinstance(node, jax.tree_util.PyTreeDef):
        return _text(node.node_data()), _text(node.children())
    if isinstance(node, tuple | list):
        return [_text(part) for part in node]
    if isinstance(node, type):
        return node.__name__
    return re.sub(r" at 0x\w+", "", repr(node))


@functools.lru_cache(maxsize=16)
def _lowered(program: Program) -> str:
    shapes = [
        jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
        for aval in program.closed.in_avals
    ]
    function = jax.jit(core.jaxpr_as_fun(program.closed), keep_unused=True)
    return function.lower(*shapes).as_text()
