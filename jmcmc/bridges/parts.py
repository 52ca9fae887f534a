"""Cut the program for some of a function's results out of the program for them all."""

from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import jax
from jax.interpreters.partial_eval import dce_jaxpr

from jmcmc.pytree import PyTree
from jmcmc.tracing.staging import Staged


class Part(NamedTuple):
    """A function of a dict of arrays, and the names of those that it `reads`."""

    evaluate: Callable[[dict[str, Any]], PyTree]
    reads: list[str]


def part(whole: Staged, choose: Callable[[PyTree], PyTree]) -> Part:
    """What `choose` picks from the results of `whole`, whose one argument is a dict of arrays."""
    program = whole.program
    results = range(program.outputs.num_leaves)
    wanted = choose(program.outputs.unflatten(results))
    numbers = sorted(jax.tree.leaves(wanted))
    jaxpr, used = dce_jaxpr(program.closed.jaxpr, [number in numbers for number in results])
    (names,) = program.inputs.unflatten(range(program.inputs.num_leaves))
    data = list(compress(whole.data, used))
    reads = list(compress(sorted(names), used[len(whole.data) :]))

    def evaluate(position: dict[str, Any]) -> PyTree:
        values = jax.core.eval_jaxpr(jaxpr, (), *data, *(position[name] for name in reads))
        return jax.tree.map(dict(zip(numbers, values, strict=True)).get, wanted)

    return Part(evaluate, reads)
