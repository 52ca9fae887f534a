"""Evaluate with NumPy the operations that indices and masks are made of."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jmcmc.tracing import jaxprs
from jmcmc.tracing.indices.sites import window_of

# Taking all of a scan's steps at once may need far more memory than the scan itself.
_MOST_ELEMENTS = 2**26
Rule = Callable[..., Any]


def has_rule(equation: core.JaxprEqn) -> bool:
    dtypes = (getattr(atom.aval, "dtype", None) for atom in (*equation.invars, *equation.outvars))
    return jaxprs.name(equation) in _RULES and all(isinstance(x, np.dtype) for x in dtypes)


def with_numpy(closed: core.ClosedJaxpr) -> Callable[..., list[Any]] | None:
    """The jaxpr as a function of NumPy arrays, or `None` if that cannot be had cheaply."""
    limit = max(
        [_MOST_ELEMENTS, *(8 * math.prod(x.shape) for x in jaxprs.shapes(closed.jaxpr.invars))]
    )
    return _function(closed, limit)


def _function(closed: core.ClosedJaxpr, limit: int) -> Callable[..., list[Any]] | None:
    jaxpr, steps = closed.jaxpr, []
    for equation in jaxpr.eqns:
        if has_rule(equation) and all(var.aval.size <= limit for var in equation.outvars):
            step: Any = functools.partial(_apply, _RULES[jaxprs.name(equation)], equation)
        elif (called := jaxprs.callee(equation)) is None or not (step := _function(called, limit)):
            return None
        steps.append(step)
    constants = list(map(np.asarray, closed.consts))
    return lambda *arguments: jaxprs.interpret(
        jaxpr,
        [*constants, *arguments],
        jaxprs.as_numpy,
        lambda number, _, operands: steps[number](*operands),
    )


def _apply(rule: Rule, equation: Any, *operands: Any) -> list[Any]:
    results = rule(equation, *operands)
    results = results if equation.primitive.multiple_results else [results]
    pairs = zip(results, equation.outvars, strict=True)
    return [np.asarray(x).astype(var.aval.dtype, copy=False) for x, var in pairs]


def _plain(function: Callable[..., Any], *options: str) -> Rule:
    """A rule that hands `function` the operands, and then these parameters."""
    return lambda equation, *operands: function(*operands, *map(equation.params.get, options))


def _divide(equation: core.JaxprEqn, x: Any, y: Any) -> Any:
    return x / y if x.dtype.kind not in "iu" else (x - np.fmod(x, y)) // y


def _round(equation: core.JaxprEqn, x: Any) -> Any:
    to_even = equation.params["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN
    return np.rint(x) if to_even else np.trunc(x + np.copysign(0.5, x))


def _convert(equation: core.JaxprEqn, x: Any) -> Any:
    dtype = equation.params["new_dtype"]
    if x.dtype.kind == "f" and dtype.kind in "iu":  # XLA saturates, and makes NaN 0.
        return np.clip(np.nan_to_num(x.astype(float)), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return x


def _select(equation: core.JaxprEqn, which: Any, *cases: Any) -> Any:
    return np.where(which, cases[1], cases[0]) if len(cases) == 2 else np.choose(which, cases)


def _broadcast(x: Any, shape: tuple[int, ...], old: tuple[int, ...]) -> Any:
    sizes = dict(zip(old, x.shape, strict=True))
    ordered = x.transpose(sorted(range(x.ndim), key=old.__getitem__))
    return np.broadcast_to(ordered.reshape([sizes.get(n, 1) for n in range(len(shape))]), shape)


def _iota(shape: tuple[int, ...], axis: int) -> Any:
    return _broadcast(np.arange(shape[axis]), shape, (axis,))


def _slice(x: Any, starts: Any, limits: Any, strides: Any) -> Any:
    return x[tuple(map(slice, starts, limits, strides or [1] * x.ndim))]


def _pad(x: Any, filler: Any, config: Any) -> Any:
    for axis, (low, high, between) in enumerate(config):
        places = low + np.arange(x.shape[axis]) * (between + 1)
        length = low + high + x.shape[axis] + max(x.shape[axis] - 1, 0) * between
        inside = (places >= 0) & (places < length)
        padded = np.full((length, *np.delete(x.shape, axis)), filler, x.dtype)
        padded[places[inside]] = np.moveaxis(x, axis, 0)[inside]
        x = np.moveaxis(padded, 0, axis)
    return x


def _window(equation: core.JaxprEqn, x: Any, starts: Any) -> tuple[slice, ...]:
    triples = zip(starts, window_of(equation), x.shape, strict=True)
    clamped = [(min(max(int(start), 0), length - size), size) for start, size, length in triples]
    return tuple(slice(start, start + size) for start, size in clamped)


def _update_slice(equation: core.JaxprEqn, x: Any, update: Any, *starts: Any) -> Any:
    result = np.array(x)
    result[_window(equation, x, starts)] = update
    return result


def _places(
    equation: core.JaxprEqn, x: Any, indices: Any, shape: tuple[int, ...]
) -> tuple[Any, Any]:
    """For each element of a gather's result, or of a scatter's update: its place in `x`, clamped,
    and whether its index was in range."""
    spans, collapsed, indexed, batched, batches = equation.params["dimension_numbers"]
    others, spanned = tuple(n for n in range(len(shape)) if n not in spans), iter(spans)
    places, inside = [], np.ones(shape, bool)
    for axis, size in enumerate(window_of(equation)):
        place: Any = np.zeros(shape, np.int64)
        if axis in indexed:
            start = _broadcast(indices[..., indexed.index(axis)].astype(np.int64), shape, others)
            place = np.clip(start, 0, x.shape[axis] - size)
            inside &= place == start
        if axis in batched:
            place = _iota(shape, others[batches[batched.index(axis)]])
        elif axis not in collapsed:
            place = place + _iota(shape, next(spanned))
        places.append(place)
    if equation.params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        inside = np.ones(shape, bool)
    return tuple(places), inside


def _gather(equation: Any, x: Any, indices: Any) -> Any:
    places, inside = _places(equation, x, indices, equation.outvars[0].aval.shape)
    return np.where(inside, x[places], np.array(equation.params["fill_value"] or 0).astype(x.dtype))


def _scatter(
    combine: np.ufunc | None, equation: core.JaxprEqn, x: Any, indices: Any, update: Any
) -> Any:
    places, inside = _places(equation, x, indices, update.shape)
    result, places = np.array(x), tuple(place[inside] for place in places)
    if combine is None:
        result[places] = update[inside]
    else:
        combine.at(result, places, update[inside])
    return result


def _cumulative(combine: np.ufunc, equation: core.JaxprEqn, x: Any) -> Any:
    axis = equation.params["axis"]
    flipped = (axis,) * equation.params["reverse"]
    return np.flip(combine.accumulate(np.flip(x, flipped), axis), flipped)


def _reduce(combine: np.ufunc, equation: Any, x: Any) -> Any:
    shape = equation.outvars[0].aval.shape
    return combine.reduce(x, equation.params["axes"]) if x.size else np.zeros(shape)


def _sort(equation: core.JaxprEqn, *arrays: Any) -> list[Any]:
    axis = equation.params["dimension"]
    order = np.lexsort(arrays[: equation.params["num_keys"]][::-1], axis)
    return [np.take_along_axis(x, order, axis) for x in arrays]


def _search_sorted(equation: Any, tables: Any, queries: Any) -> list[Any]:
    options = jaxprs.high_level(equation)
    tables = np.moveaxis(tables, options.dimension, -1)
    found = np.zeros(equation.outvars[0].aval.shape, np.int64)
    for place in np.ndindex(tables.shape[:-1]):
        own = queries[place[: options.batch_dims]]
        found[place] = np.searchsorted(tables[place], own, options.side)
    return [found]


def _dot(equation: core.JaxprEqn, x: Any, y: Any) -> Any:
    summed, batched = equation.params["dimension_numbers"]
    left, right = list(range(x.ndim)), list(range(x.ndim, x.ndim + y.ndim))
    for own, other in zip((*summed[0], *batched[0]), (*summed[1], *batched[1]), strict=True):
        right[other] = own
    free = [label for label in (*left, *right) if (label in left) != (label in right)]
    return np.einsum(x, left, y, right, [*batched[0], *free])


_COMBINERS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "abs", "sign", "floor", "ceil", "square")},
    **{name: getattr(np, name) for name in ("sqrt", "exp", "log")},
    **{"sub": np.subtract, "mul": np.multiply, "rem": np.fmod, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "not": np.invert, "is_finite": np.isfinite},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal, "shift_left": np.left_shift},
    **{"shift_right_arithmetic": np.right_shift, "clamp": lambda low, x, top: np.clip(x, low, top)},
    "lt_to": lambda x, y: (x < y) | (np.isnan(y) & ~np.isnan(x)),
    "le_to": lambda x, y: (x <= y) | np.isnan(y),
    "shift_right_logical": lambda x, y: x.astype(f"u{x.itemsize}") >> y.astype(f"u{x.itemsize}"),
    **dict.fromkeys(("copy", "stop_gradient", "stage"), np.asarray),
    **_BITWISE,
}
_RULES: dict[str, Rule] = {
    **{name: _plain(function) for name, function in _UFUNCS.items()},
    **{f"reduce_{k}": functools.partial(_reduce, f) for k, f in (_COMBINERS | _BITWISE).items()},
    **{f"cum{kind}": functools.partial(_cumulative, f) for kind, f in _COMBINERS.items()},
    "scatter": functools.partial(_scatter, None),
    "scatter-add": functools.partial(_scatter, np.add),
    "scatter-min": functools.partial(_scatter, np.minimum),
    "scatter-max": functools.partial(_scatter, np.maximum),
    "argmax": _plain(lambda x, axes: x.argmax(axes[0]), "axes"),
    "argmin": _plain(lambda x, axes: x.argmin(axes[0]), "axes"),
    "integer_pow": _plain(np.power, "y"),
    "broadcast_in_dim": _plain(_broadcast, "shape", "broadcast_dimensions"),
    "iota": _plain(_iota, "shape", "dimension"),
    "reshape": _plain(
        lambda x, order, shape: (x if order is None else x.transpose(order)).reshape(shape),
        "dimensions",
        "new_sizes",
    ),
    "squeeze": _plain(np.squeeze, "dimensions"),
    "transpose": _plain(np.transpose, "permutation"),
    "rev": _plain(np.flip, "dimensions"),
    "tile": _plain(np.tile, "reps"),
    "slice": _plain(_slice, "start_indices", "limit_indices", "strides"),
    "pad": _plain(_pad, "padding_config"),
    "split": _plain(
        lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis), "sizes", "axis"
    ),
    "unstack": _plain(lambda x, axis: list(np.moveaxis(x, axis, 0)), "axis"),
    "concatenate": lambda equation, *parts: np.concatenate(parts, equation.params["dimension"]),
    "stack": lambda equation, *parts: np.stack(parts, equation.params["axis"]),
    "device_put": lambda equation, *arrays: arrays,
    "dynamic_slice": lambda equation, x, *starts: x[_window(equation, x, starts)],
    "dynamic_update_slice": _update_slice,
    "convert_element_type": _convert,
    "div": _divide,
    "round": _round,
    "select_n": _select,
    "gather": _gather,
    "sort": _sort,
    "dot_general": _dot,
    "SearchSorted": _search_sorted,
}
