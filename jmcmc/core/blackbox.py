"""A log-density that JAX cannot trace: any Python function, called back a batch at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from jmcmc.core import workers as pools
from jmcmc.core.errors import SamplingError
from jmcmc.pytree import PyTree, as_arrays, describe, is_float, take
from jmcmc.tracing import jaxprs
from jmcmc.tracing.staging import Program, Staged

# What a call is taken to cost, in scalar operations: about 10 ms.
_COST = 10**8
# A run remembers this many of its largest batch, so that it need not pay twice for a position.
_BATCHES_REMEMBERED = 32


@dataclass(frozen=True)
class _Layout:
    """How a position lies in one row of bytes. Each array sent to Python costs, so send one."""

    structure: Any
    fields: np.dtype

    def batch_shape(self, leaves: Any) -> tuple[int, ...]:
        return leaves[0].shape[: leaves[0].ndim - self.fields[0].ndim]

    def pack(self, leaves: Any) -> jax.Array:
        numeric = [x.astype(np.uint8) if x.dtype == bool else x for x in leaves]
        parts = [jax.lax.bitcast_convert_type(x, np.uint8) for x in numeric if x.size]
        return jnp.concatenate([x.reshape(*self.batch_shape(leaves), -1) for x in parts], -1)

    def unpack(self, rows: list[bytes]) -> PyTree:
        """The positions, with a leading axis, as float64, int64 or bool."""
        table = np.frombuffer(b"".join(rows), self.fields)
        columns = [table[name] for name in self.fields.names or ()]
        return self.structure.unflatten(
            x.astype(np.float64 if is_float(x) else bool if x.dtype == bool else np.int64)
            for x in columns
        )


@dataclass
class Watch:
    """One eager run's view of its black boxes. After a `failure` they answer +inf at once."""

    boxes: set["BlackBox"] = field(default_factory=set)
    failure: SamplingError | None = None
    known: dict[tuple["BlackBox", bytes], float] = field(default_factory=dict)
    room: int = 0

    def has_failed(self, pending: PyTree = None) -> bool:
        """Whether a call failed, once the `pending` arrays are computed."""
        if self.boxes:
            jax.block_until_ready(pending)
        return self.failure is not None

    def raise_failure(self, result: Any = None) -> None:
        if self.failure is not None:
            self.failure.result = self.failure.result or result
            raise self.failure

    def checking(self, report: Callable[[int, Any], None]) -> Callable[[int, Any], None]:
        """A run's progress `report`, which now also raises if a call has failed."""

        def checked(steps: int, arrays: Any) -> None:
            if self.has_failed(arrays):
                self.raise_failure()
            report(steps, arrays)

        return checked


class BlackBox:
    """What `jm.blackbox` makes. `calls` counts the positions that it has evaluated."""

    def __init__(self, function: Callable[..., Any], workers: int, vectorized: bool) -> None:
        self.function, self.vectorized, self.calls = function, vectorized, 0
        self._workers = pools.Workers(function, workers) if workers > 1 else None
        self._watch: Watch | None = None
        self._worker_count = workers

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts its own processes."""
        return BlackBox, (self.function, self._worker_count, self.vectorized)

    def __call__(self, position: PyTree) -> jax.Array:
        leaves, structure = jax.tree.flatten(as_arrays(position, "A black box's position"))
        fields = np.dtype([(str(n), leaf.dtype, leaf.shape) for n, leaf in enumerate(leaves)])
        self._update()
        layout, dtype = _Layout(structure, fields), jnp.result_type(float)
        return _callback.bind(*leaves, box=self, layout=layout, dtype=dtype, cost=_COST)

    def __repr__(self) -> str:
        return f"blackbox({self.function!r})"

    def _update(self) -> None:
        if self._workers is not None:
            self._workers.update()

    def answer(self, layout: _Layout, dtype: np.dtype, table: Any) -> np.ndarray:
        """The log-density at each packed position. Equal ones are evaluated once."""
        table = np.asarray(table)
        rows = [(self, row.tobytes()) for row in table.reshape(-1, table.shape[-1])]
        watch = self._watch or Watch()
        values = {row: watch.known.pop(row, None) for row in dict.fromkeys(rows)}
        new = [row for row, value in values.items() if value is None]
        if new and watch.failure is None:
            try:
                values.update(zip(new, self._evaluate(layout, [x for _, x in new]), strict=True))
            except SamplingError as failure:
                if watch is not self._watch:
                    raise
                watch.failure = failure
        if watch.failure is not None:
            return np.full(table.shape[:-1], np.inf, dtype)
        watch.known.update(values)  # type: ignore[arg-type]
        watch.room = max(watch.room, _BATCHES_REMEMBERED * len(rows))
        while len(watch.known) > watch.room:
            del watch.known[next(iter(watch.known))]
        with np.errstate(over="ignore"):
            return np.array([values[row] for row in rows], dtype).reshape(table.shape[:-1])

    def _evaluate(self, layout: _Layout, rows: list[bytes]) -> list[float]:
        batch = layout.unpack(rows)
        self.calls += len(rows)
        try:
            if self.vectorized:
                return pools.numbers(self.function(batch), (len(rows),)).tolist()
            if self._workers is None:
                return pools.call_each(self.function, batch, range(len(rows)))
            return self._workers.call_each(batch, len(rows))
        except pools.CallError as error:
            number, text = error.args
            where = describe(take(layout.unpack(rows), number))
            message = f"The black box failed at {where}.\n\n{text}"
            raise SamplingError(message) from (None if self._workers else error.__cause__)
        except Exception as error:
            where, text = describe(layout.unpack(rows)), pools.traceback_of(error)
            message = f"The black box failed on the batch {where}.\n\n{text}"
            raise SamplingError(message) from error


def blackbox(
    function: Callable[[PyTree], Any], workers: int | None = None, *, vectorized: bool = False
) -> BlackBox:
    """Make a log-density of any Python function, such as one that runs a SciPy simulator.

    It has no gradient, so the default sampler is `jm.FittedMetropolis`. It is never called off the
    support. If it raises, so does `jm.sample`, with the position and the draws so far.

    Args:
        function: position -> number. The position has the structure of `init`, and holds NumPy
            float64, or int64 and bool on discrete leaves.
        workers: how many processes share the chains' calls. Left out, calls are made in this one.
        vectorized: `function` takes many positions along a new leading axis, and returns as many
            numbers. How many varies from call to call.

    >>> import math
    >>> gamma = blackbox(lambda x: 2 * math.log(x) - x)
    >>> round(float(jm.sample(jax.random.key(0), gamma, 1.0, support=jm.positive).mean))
    3
    """
    if not callable(function):
        raise TypeError(f"blackbox needs a function of the position, but got {function!r}.")
    workers = 1 if workers is None else workers
    if isinstance(workers, bool) or not isinstance(workers, Integral):
        raise TypeError(f"workers must be a number of processes, but got {workers!r}.")
    if workers < 1:
        raise ValueError(f"workers must be 1 or more, such as os.cpu_count(), but got {workers}.")
    if vectorized and workers > 1:
        raise ValueError("A vectorized function takes all the chains at once. Leave workers out.")
    return BlackBox(function, int(workers), bool(vectorized))


def boxes_in(tree: PyTree) -> set[BlackBox]:
    """The black boxes that the staged functions in `tree` call."""
    parts = jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, Staged))
    return {box for part in parts if isinstance(part, Staged) for box in _called_by(part.program)}


@contextlib.contextmanager
def watching(boxes: set[BlackBox]) -> Iterator[Watch]:
    """Within this, a failure is noted, since raising through XLA would lose the draws."""
    watch = Watch(boxes)
    for box in boxes:
        box._update()
        box._watch = watch
    try:
        yield watch
    except SamplingError as error:
        # Any other error is only the failure's consequence.
        if watch.failure in (None, error):
            raise
    finally:
        for box in boxes:
            box._watch = None
    watch.raise_failure()


@functools.lru_cache(maxsize=256)
def _called_by(program: Program) -> frozenset[BlackBox]:
    equations = jaxprs.equations(program.closed.jaxpr)
    return frozenset(e.params["box"] for e in equations if e.primitive is _callback)


def _call_now(*leaves: Any, box: BlackBox, layout: _Layout, dtype: Any, cost: int) -> jax.Array:
    return jnp.asarray(box.answer(layout, dtype, layout.pack(leaves)))


def _call_back(*leaves: Any, box: BlackBox, layout: _Layout, dtype: Any, cost: int) -> jax.Array:
    answers = jax.ShapeDtypeStruct(layout.batch_shape(leaves), dtype)
    answer = functools.partial(box.answer, layout, dtype)
    return jax.pure_callback(answer, answers, layout.pack(leaves))


def _abstract(*leaves: Any, box: BlackBox, layout: _Layout, dtype: DTypeLike, cost: int) -> Any:
    return leaves[0].update(shape=layout.batch_shape(leaves), dtype=dtype, weak_type=False)


def _batch(axis: Any, leaves: Any, axes: Any, **options: Any) -> tuple[jax.Array, int | None]:
    if all(place is None for place in axes):
        return _callback.bind(*leaves, **options), None
    batched = [batching.bdim_at_front(*pair, axis.size) for pair in zip(leaves, axes, strict=True)]
    return _callback.bind(*batched, **options), 0


def _refuse_gradient(*arguments: Any, **options: Any) -> Any:
    raise TypeError(
        "A black box has no gradient. Leave the sampler out, or choose one that needs none, such "
        "as jm.FittedMetropolis() or jm.Slice()."
    )


# A primitive of our own lets a run find the boxes inside any function that the user has written.
_callback = core.Primitive("jmcmc_blackbox_callback")
_callback.def_impl(_call_now)
_callback.def_abstract_eval(_abstract)
mlir.register_lowering(_callback, mlir.lower_fun(_call_back, False), cacheable=False)
batching.fancy_primitive_batchers[_callback] = _batch
ad.primitive_jvps[_callback] = _refuse_gradient
