"""Run chains on a code for their positions, where the sampler has one. Users never see it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.callbacks import stage_once
from jmcmc.core.model import Coded
from jmcmc.core.pytree import PyTree, as_arrays, is_traced
from jmcmc.core.start import check_starts
from jmcmc.core.state import Fault
from jmcmc.core.target import Target, bind_target
from jmcmc.run.result import Result
from jmcmc.run.setup import Setup, example_of
from jmcmc.run.warmup import place


def encode(setup: Setup, keep: Any) -> tuple[Setup, Any, Callable[[Result], Result]]:
    """The same run and `keep` in terms of the code, and a function that decodes its result."""
    start, kernel = setup.start, setup.start.kernel
    model = kernel.sampler.coded(kernel.target, setup.example)
    if model is None:
        return setup, keep, lambda result: result
    codes, faults = _encode_all(model, kernel.target.support, start.positions)
    if not is_traced(faults) and np.asarray(faults).any():
        warm, valid = place(kernel, start.positions, start.steps_taken)
        check_starts(kernel.target, start.positions, warm.states, valid)
    example = example_of(codes)
    coded = kernel.replace(target=bind_target(model, model.support, example))

    def decode(result: Result) -> Result:
        positions = decode_all(model, result.state.position)
        return result.replace(
            kernel=result.kernel.replace(target=kernel.target),
            state=result.state.replace(position=positions),
            keep=keep
            and stage_once(
                keep, lambda f: lambda x: as_arrays(f(x), "What keep returns"), setup.example
            ),
        )

    return (
        setup._replace(
            start=start._replace(kernel=coded, positions=codes, faults=faults, draw=None),
            example=example,
        ),
        model.decode if keep is None else functools.partial(model.observe, keep),
        decode,
    )


@jax.jit
def _encode_all(model: Coded, support: PyTree, positions: PyTree) -> tuple[PyTree, jax.Array]:
    """A code may not be able to show that a position is off the support, so that is found here."""
    inside = jax.vmap(Target(None, support).contains)(positions)
    return jax.vmap(model.encode)(positions), Fault.BAD_START.when(jnp.logical_not(inside))


@jax.jit
def decode_all(model: Coded, codes: PyTree) -> PyTree:
    return jax.vmap(model.decode)(codes)
