"""Refuse a constant index that is out of range, which JAX would clamp or drop in silence.

sites.py      where the user's code indexes, and whether it says what to do out of range
flow.py       the indices that data alone decides, and whether a misread reaches the result
evaluate.py   those as NumPy, so that nothing is compiled
"""

import functools
from collections.abc import Callable
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.interpreters.partial_eval import dce_jaxpr

from jmcmc.pytree import is_traced
from jmcmc.tracing import jaxprs
from jmcmc.tracing.indices import evaluate, flow, sites
from jmcmc.tracing.indices.sites import Path, Site

_MOST_NAMED = 3


class IndexCheck:
    """The check of one program. It is given each new trace of it, for its data and its lines."""

    def __init__(self, closed: core.ClosedJaxpr) -> None:
        self._sites = sites.find(closed.jaxpr)
        self._queries: dict[Any, _Query] = {}

    def raise_if_misread(self, closed: core.ClosedJaxpr) -> None:
        """Raise if the result depends on a bad index that the concrete data decides."""
        if not self._sites:
            return
        known = tuple(not is_traced(array) for array in closed.consts)
        indices = self._query(closed, known, None).on_host(closed.consts) or {}
        if all(self._sites[path].fits(columns) for path, columns in indices.items()):
            return
        # Equal programs may come from different lines, with and without a `mode=`.
        found = sites.find(closed.jaxpr)
        suspects = _suspects(found, indices)
        if suspects and (number := self._query(closed, known, suspects).on_host(closed.consts)):
            path = suspects[number - 1]
            raise IndexError(_message(found[path], indices[path]))

    def traced_misread(self, closed: core.ClosedJaxpr) -> jax.Array | None:
        """Whether that is so, as a tracer, if traced data decides some index. Else `None`."""
        traced = [array for array in closed.consts if is_traced(array)]
        if not self._sites or not traced or any(jax.typeof(x).mat.varying for x in traced):
            return None
        everything = (True,) * len(closed.consts)
        indices = self._query(closed, everything, None)
        if not is_traced(list(compress(closed.consts, indices.used))):
            return None
        suspects = _suspects(sites.find(closed.jaxpr), indices.paths)
        misread = self._query(closed, everything, suspects)
        return misread.jitted(*compress(closed.consts, misread.used))[0] > 0 if suspects else None

    def _query(
        self, closed: core.ClosedJaxpr, known: tuple[bool, ...], suspects: tuple[Path, ...] | None
    ) -> "_Query":
        if (known, suspects) not in self._queries:
            analyse = functools.partial(flow.analyse, closed.jaxpr, self._sites, known, suspects)
            self._queries[known, suspects] = _Query(analyse, jaxprs.shapes(closed.jaxpr.constvars))
        return self._queries[known, suspects]


class _Query:
    """A function of the data, traced once and cut down to what its answer needs."""

    def __init__(self, function: Callable[..., Any], data: list[jax.ShapeDtypeStruct]) -> None:
        closed, answer = jax.make_jaxpr(function, return_shape=True)(*data)
        self.paths = list(answer) if isinstance(answer, dict) else []
        self._structure = jax.tree.structure(answer)
        opened = jax.make_jaxpr(functools.partial(jax.core.eval_jaxpr, closed.jaxpr))(
            jaxprs.shapes(closed.jaxpr.constvars), *data
        )
        jaxpr, used = dce_jaxpr(opened.jaxpr, [True] * len(opened.out_avals))
        constants, self.used = list(compress(closed.consts, used)), used[len(closed.consts) :]
        self._constants = list(map(np.asarray, constants))
        self._on_host = evaluate.with_numpy(jaxprs.as_closed(jaxpr))
        self.jitted = jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr, (), *constants))

    def on_host(self, data: list[Any]) -> Any:
        """The answer, or `None` if it is too large to work out."""
        if self._on_host is None:
            return None
        arrays = map(np.asarray, compress(data, self.used))
        with np.errstate(all="ignore"):
            return self._structure.unflatten(self._on_host(*self._constants, *arrays))


def _suspects(found: dict[Path, Site], paths: Any) -> tuple[Path, ...]:
    return tuple(path for path in paths if path in found and not found[path].has_mode)


def _message(site: Site, columns: dict[int, np.ndarray]) -> str:
    axis = next(axis for axis, column in columns.items() if not site.fits({axis: column}))
    length, window, column = site.shape[axis], site.window[axis], columns[axis].astype(np.int64)
    wrong = np.unique(column[(column < 0) | (column > length - window)])
    # JAX has added the length to the negative ones, to count from the end.
    wrong = np.where(wrong < 0, wrong - length * site.wraps, wrong)
    named = ", ".join(map(str, wrong[:_MOST_NAMED])) + ", ..." * (len(wrong) > _MOST_NAMED)
    subject = f"Index {named} is" if len(wrong) == 1 else f"Indices {named} are"
    what = f"a slice of {window} from " if window > 1 else ""
    hint = "Check the index, and the size of the array."
    if column.min() >= 1 and column.max() == length and window == 1:
        hint = "If the data counts from 1, as in R and Stan, subtract 1: Python counts from 0."
    return (
        f"{subject} out of range for {what}an axis of length {length}, at {site.line}. JAX would "
        f"{site.consequence} in silence. {hint} If such an index is padding, mask what it reads "
        'with jnp.where, or give a mode=, as in x.at[index].get(mode="fill", fill_value=0) or '
        'x.at[index].add(y, mode="drop").'
    )
