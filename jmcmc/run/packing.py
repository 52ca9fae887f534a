"""Keep spins packed for a whole run, where the sampler moves them so. Users never see it."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jmcmc.core.callbacks import stage_keep
from jmcmc.core.start import check_starts
from jmcmc.core.state import Fault
from jmcmc.core.target import Target, bind_target
from jmcmc.pytree import PyTree, is_traced
from jmcmc.results.result import Result
from jmcmc.run.setup import Setup, example_of
from jmcmc.spins.forms import Form
from jmcmc.spins.sampler import form_for
from jmcmc.tracing.staging import Staged

Keep = Callable[[PyTree], PyTree]


def packed(
    setup: Setup, keep: Keep | None
) -> tuple[Setup, Staged | None, Callable[[Result], Result]]:
    """The same run and its staged `keep` in terms of any code, and what decodes its result."""
    start, kernel = setup.start, setup.start.kernel
    form = form_for(kernel.sampler, kernel.target, setup.example)
    if form is None:
        return setup, stage_keep(keep, setup.example), lambda result: result
    codes, faults = _encode_all(form, kernel.target.support, start.positions)
    if not is_traced(faults) and np.asarray(faults).any():
        chains, valid = start.chains_at(start.adapter, start.positions, None)
        check_starts(kernel.target, start.positions, chains.states, valid)
    example = example_of(codes)
    coded = kernel.replace(target=bind_target(form, form.support, example))

    def decode(result: Result) -> Result:
        return result.replace(
            kernel=result.kernel.replace(target=kernel.target),
            state=result.state.replace(position=decode_all(form, result.state.position)),
            keep=stage_keep(keep, setup.example),
        )

    start = start._replace(kernel=coded, positions=codes, faults=faults, draw=None)
    record = form.decode if keep is None else functools.partial(form.observe, keep)
    return setup._replace(start=start, example=example), stage_keep(record, example), decode


@jax.jit
def _encode_all(form: Form, support: PyTree, positions: PyTree) -> tuple[PyTree, jax.Array]:
    """A code may not be able to show that a position is off the support, so that is found here."""
    inside = jax.vmap(Target(None, support).contains)(positions)
    return jax.vmap(form.encode)(positions), Fault.BAD_START.when(jnp.logical_not(inside))


@jax.jit
def decode_all(form: Form, codes: PyTree) -> PyTree:
    return jax.vmap(form.decode)(codes)
