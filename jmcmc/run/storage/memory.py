"""Keep a run's records in memory: its draws, with their `Info` and log-densities."""

import functools

import jax
import jax.numpy as jnp

from jmcmc.pytree import Array, PyTree
from jmcmc.results.result import Result
from jmcmc.run.state import RunState


class Storage:
    """It counts the `windows`, `warmup_steps` and `draws` that it holds, of the `planned` draws.

    Each draw takes `thin` steps. Once they are `final`, draws may be added, but not made again.
    """

    windows = warmup_steps = draws = 0
    final = False

    def __init__(self, planned: int, thin: int | Array) -> None:
        self.planned, self.thin = planned, thin
        self._stored: PyTree = None

    def resume(self, fresh: RunState) -> RunState:
        """What to go on from. If there are draws, `fresh` has the fields for drawing."""
        return fresh

    def add_windows(self, state: RunState, windows: int, steps: int) -> None:
        """`state` is where warm-up has got to, after so many windows and steps in all."""

    def add_chunk(self, state: RunState, records: PyTree, count: int, sound: bool) -> None:
        """Take the first `count` of `records`. Unless `sound`, no run can go on from `state`."""
        if count == self.planned or records is None:
            self._stored = records
        else:
            room = self._stored or _padded(records, 1, self.planned)
            self._stored = _insert(room, records, self.draws, count)
        self.draws += count

    def extend(self, planned: int) -> None:
        """Make room for more draws than were planned."""
        self.planned, self._stored = (
            planned,
            self._stored and _padded(self._stored, self.draws, planned),
        )

    def begin_again(self, state: RunState, thin: int) -> None:
        """Count the draws as warm-up, which has then led to `state`."""
        self.draws, self.thin, self._stored = 0, thin, None

    def records(self) -> PyTree:
        """All that have been added."""
        return self._stored if self.draws == self.planned else first(self._stored, self.draws)

    def finish(self, result: Result) -> None:
        """`result` is what the user will get."""


def first(records: PyTree, count: int) -> PyTree:
    return jax.tree.map(lambda rows: rows[:, :count], records)


@functools.partial(jax.jit, static_argnames=("count", "draws"))
def _padded(records: PyTree, count: int, draws: int) -> PyTree:
    """The first `count` records, with room for `draws`. Devices share it as they do the records."""
    return jax.tree.map(
        lambda x: jnp.pad(x[:, :count], [(0, 0), (0, draws - count)] + [(0, 0)] * (x.ndim - 2)),
        records,
    )


@functools.partial(jax.jit, static_argnames="count", donate_argnames="stored")
def _insert(stored: PyTree, records: PyTree, done: int, count: int) -> PyTree:
    def insert(rows: jax.Array, new: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(rows, new[:, :count], done, 1)

    return jax.tree.map(insert, stored, records)
