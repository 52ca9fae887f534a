"""StableHLO's elementwise operations, with XLA's answers where C++ leaves them undefined."""

import functools
import math
from collections.abc import Callable

import numpy as np

from jmcmc.engines.fused.scalar import DTYPES, Node, apply, cast, const, make, select

# Functions of the C library. The preludes define each name for every type that it is used on.
LIBRARY = {
    "exponential": "exp",
    "exponential_minus_one": "expm1",
    "log_plus_one": "log1p",
    "sine": "sin",
    "cosine": "cos",
    "round_nearest_even": "rint",
    "round_nearest_afz": "round",
    **{name: name for name in ("log", "tanh", "tan", "sqrt", "cbrt", "floor", "ceil", "atan2")},
    **{name: name for name in ("exp2", "log2", "rsqrt")},
}
_ON_BOOLS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}


def operation(name: str, dtype: str) -> str:
    """The name in the graph of a plain operation."""
    return _ON_BOOLS.get(name, name) if dtype == "bool" else name


def bits(dtype: str) -> int:
    return 8 * DTYPES[dtype].itemsize


def bitcast(x: Node, dtype: str) -> Node:
    if "f" not in (x.dtype[0], dtype[0]) or x.dtype == dtype:
        return cast(x, dtype)
    return make("bitcast", dtype, (x,))


def convert(x: Node, dtype: str) -> Node:
    """Floats saturate on the way to integers, and NaN becomes 0."""
    if x.dtype[0] != "f" or dtype[0] not in "iu":
        return cast(x, dtype)
    limits = np.iinfo(DTYPES[dtype])
    above, below = apply("ge", x, float(limits.max + 1)), apply("lt", x, float(limits.min))
    inside = cast(select(above | below | apply("ne", x, x), const(0, x.dtype), x), dtype)
    return select(above, const(limits.max, dtype), select(below, const(limits.min, dtype), inside))


def compare(direction: str, total_order: bool, a: Node, b: Node) -> Node:
    if total_order:
        a, b = _ordered_bits(a), _ordered_bits(b)
    elif a.dtype == "bool":
        a, b = cast(a, "i32"), cast(b, "i32")
    return apply(direction, a, b)


def _ordered_bits(x: Node) -> Node:
    signed = bitcast(x, f"i{bits(x.dtype)}")
    return select(
        apply("lt", signed, 0), apply("xor", signed, 2 ** (bits(x.dtype) - 1) - 1), signed
    )


def _divide(op: str, a: Node, b: Node) -> Node:
    if a.dtype[0] == "f":
        return apply("fmod" if op == "remainder" else op, a, b)
    by_zero = apply("eq", b, 0)
    all_ones = apply("not", const(0, a.dtype))
    if a.dtype[0] == "u":
        result = apply(op, a, select(by_zero, const(1, a.dtype), b))
    else:  # The most negative number over -1 traps too.
        by_minus_one = apply("eq", b, -1)
        result = apply(op, a, select(by_zero | by_minus_one, const(1, a.dtype), b))
        result = select(by_minus_one, apply("negate", result), result)
    return select(by_zero, all_ones if op == "divide" else a, result)


def _logistic(x: Node) -> Node:
    """In this form it shares its exponential with `logaddexp`, whose derivative it is."""
    small = apply("exp", apply("negate", _abs(x)))
    return select(apply("lt", x, 0), small, 1) * (const(1, x.dtype) / (small + 1))


def _shift(op: str, kind: str, a: Node, b: Node) -> Node:
    """Shift `a`, read as signed or unsigned by `kind`, by an amount that may exceed its width."""
    width = bits(a.dtype)
    amount, x = cast(b, f"u{width}"), cast(a, f"{kind}{width}")
    shifted = cast(apply(op, x, cast(apply("minimum", amount, width - 1), x.dtype)), a.dtype)
    return shifted if kind == "i" else select(apply("lt", amount, width), shifted, 0)


def _power(x: Node, y: Node) -> Node:
    if x.dtype[0] == "f":
        return apply("pow", x, y)
    result, square = const(1, x.dtype), x
    for bit in range(bits(x.dtype) - (x.dtype[0] == "i")):
        result = select(apply("ne", y & (1 << bit), 0), result * square, result)
        square = square * square
    vanishes = apply("lt", y, 0) & apply("ne", _abs(x), 1)
    return select(vanishes, const(0, x.dtype), result)


def _abs(x: Node) -> Node:
    if x.dtype[0] != "f":
        return select(apply("lt", x, 0), apply("negate", x), x)
    if x.op == "negate":
        return _abs(x.args[0])
    if x.op == "subtract":  # |a - b| and |b - a| become one node.
        x = apply("subtract", *sorted(x.args, key=lambda arg: arg.serial))
    return apply("abs", x)


def _sign(x: Node) -> Node:
    one = const(1, x.dtype)
    return select(apply("gt", x, 0), one, select(apply("lt", x, 0), apply("negate", one), x))


def _count_ones(x: Node) -> Node:
    """Add up neighbouring bits, then neighbouring pairs, and so on."""
    width = bits(x.dtype)
    counts = cast(x, f"u{width}")
    for run in (2**k for k in range(width.bit_length() - 1)):
        mask = (2**width - 1) // (2**run + 1)
        counts = (counts & mask) + (apply("shift_right", counts, run) & mask)
    return cast(counts, x.dtype)


def _count_leading_zeros(x: Node) -> Node:
    for k in range(bits(x.dtype).bit_length() - 1):
        x = x | apply("shift_right", x, 2**k)
    return _count_ones(apply("not", x))


def _plain(name: str, *args: Node) -> Node:
    return apply(operation(name, args[0].dtype), *args)


ELEMENTWISE: dict[str, Callable[..., Node]] = {
    **{name: functools.partial(apply, function) for name, function in LIBRARY.items()},
    **{
        name: functools.partial(_plain, name)
        for name in (*_ON_BOOLS, "subtract", "negate", "and", "or", "xor", "not")
    },
    "divide": functools.partial(_divide, "divide"),
    "remainder": functools.partial(_divide, "remainder"),
    "shift_left": functools.partial(_shift, "shift_left", "u"),
    "shift_right_logical": functools.partial(_shift, "shift_right", "u"),
    "shift_right_arithmetic": functools.partial(_shift, "shift_right", "i"),
    "power": _power,
    "popcnt": _count_ones,
    "count_leading_zeros": _count_leading_zeros,
    "fma": functools.partial(apply, "fma"),
    "abs": _abs,
    "sign": _sign,
    "select": select,
    "clamp": lambda low, x, high: _plain("minimum", _plain("maximum", x, low), high),
    "is_finite": lambda x: apply("lt", apply("abs", x), math.inf),
    "logistic": _logistic,
    # What `patterns.py` finds.
    "logistic_of_negative": lambda x: _logistic(apply("negate", x)),
    "power_1": lambda x: x,
    "power_2": lambda x: x * x,
    "power_3": lambda x: x * x * x,
}

# Rough counts of instructions, for deciding what to store and how many threads to use.
COST = {
    **dict.fromkeys((*LIBRARY.values(), "pow", "fmod"), 16),
    **dict.fromkeys(("divide", "remainder", "sqrt", "rsqrt"), 4),
    "hash": 80,
    **dict.fromkeys(("index", "affine", "bounded", "bitcast", "result", "negate"), 0),
}
