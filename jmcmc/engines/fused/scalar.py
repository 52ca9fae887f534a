"""The graph that a program is translated to: pure operations on scalars and flat arrays.

Equal nodes are one object, so common subexpressions are shared. A node has no place in the program,
only `free` variables: the loops that it has to be inside. Besides arithmetic, there are:

    const, index, param     a number; a parallel loop's index; a sequential loop's variable
    affine, bounded         index arithmetic, whose range of values (`span`) is known
    input, output, fill     a kernel's argument; its result; a new array (of one value, or of any)
    load                    (array, address)
    store                   (array, address, value, address, value, ...) for all `bound` indices
    accumulate              (array, addresses, amounts): adds each amount, if its address is not -1
    reduce                  (term,) combined over all `bound` indices
    while                   (*initial values, *next values, *stores to outputs)
    case                    (selector, *results of the first branch, *of the second, ...)
    hash                    (*words,) passed to a function that is kept out of line
    result                  one result of a `while`, a `case` or a `hash`
"""

import contextlib
import functools
import math
import operator
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

DTYPES: dict[str, np.dtype] = {
    "bool": np.dtype(bool),
    **{f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (4, 8)},
}
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
LARGEST_INDEX = 2**31 - 1


class Unsupported(Exception):
    """The fused engine cannot run this program. The message names what is in the way."""


class Node:
    __slots__ = "args", "attr", "bound", "dtype", "free", "op", "reads", "serial", "size", "span"

    op: str
    dtype: str
    args: tuple["Node", ...]
    attr: Any
    bound: tuple["Node", ...]
    free: frozenset["Node"]
    size: int | None  # of an array
    span: tuple[int, int] | None
    serial: int
    reads: list["Node"] | None  # remembered by `schedule.reads`

    def __add__(self, other: "Node | float") -> "Node":
        return apply("add", self, other)

    def __sub__(self, other: "Node | float") -> "Node":
        return apply("subtract", self, other)

    def __mul__(self, other: "Node | float") -> "Node":
        return apply("multiply", self, other)

    def __truediv__(self, other: "Node | float") -> "Node":
        return apply("divide", self, other)

    def __and__(self, other: "Node | int") -> "Node":
        return apply("and", self, other)

    def __or__(self, other: "Node | int") -> "Node":
        return apply("or", self, other)


Index = Node | int


class _Graph(threading.local):
    nodes: dict[Any, Node]


_graph = _Graph()


@contextlib.contextmanager
def new_graph() -> Iterator[None]:
    """Nodes are made inside this context."""
    _graph.nodes = {}
    try:
        with np.errstate(all="ignore"):
            yield
    finally:
        del _graph.nodes


def make(
    op: str,
    dtype: str,
    args: Sequence[Node] = (),
    attr: Any = None,
    *,
    bound: tuple[Node, ...] = (),
    inside: Iterable[Node] = (),
    size: int | None = None,
    span: tuple[int, int] | None = None,
) -> Node:
    """The one node with these parts. `inside` adds to its free variables."""
    args = tuple(args)
    key = op, dtype, args, repr(attr) if op == "const" else attr, bound, size
    node = _graph.nodes.get(key)
    if node is None:
        node = _graph.nodes[key] = Node()
        free = frozenset(inside)
        for arg in args:
            if not arg.free <= free:
                free = free | arg.free if free else arg.free
        node.op, node.dtype, node.args, node.attr, node.bound = op, dtype, args, attr, bound
        node.free = free.difference(bound) if bound else free
        node.size, node.span, node.serial, node.reads = size, span, len(_graph.nodes), None
    return node


def region() -> Node:
    """A new variable, which stands for the inside of one sequential loop or one branch."""
    return make("region", "", attr=len(_graph.nodes))


def loop_index(extent: int, taken: Iterable[Node]) -> Node:
    """The first index of this extent not `taken`. Loops that get the same one can be fused."""
    level = 0
    while True:
        index = make("index", "i32", attr=(extent, -level), span=(0, extent - 1))
        index.free = frozenset([index])
        if index not in taken:
            return index
        level += 1


def const(value: Any, dtype: str) -> Node:
    value = DTYPES[dtype].type(value).item()
    return make("const", dtype, attr=value, span=(value, value) if dtype == "i32" else None)


def as_node(index: Index) -> Node:
    return const(index, "i32") if isinstance(index, int) else index


# Arithmetic, as the machine does it. `arithmetic.py` adds StableHLO's edge cases.

# Only what rounds correctly is folded. A constant's logarithm must equal that of the same variable.
_FOLD: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in COMPARISONS},
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "maximum", "minimum")},
    **{name: getattr(np, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    **{"negate": np.negative, "abs": np.abs, "sqrt": np.sqrt, "floor": np.floor},
    **{"shift_left": np.left_shift, "shift_right": np.right_shift},
}
_NEUTRAL = {"add": 0, "multiply": 1, "or": 0, "xor": 0}
_RIGHT_NEUTRAL = {**_NEUTRAL, "subtract": 0, "divide": 1, "shift_left": 0, "shift_right": 0}


def apply(op: str, first: Node, *rest: Node | float) -> Node:
    """An elementwise operation on operands of one type, simplified where that is easy."""
    dtype = first.dtype
    args = [first, *(arg if isinstance(arg, Node) else const(arg, dtype) for arg in rest)]
    result = "bool" if op in COMPARISONS else dtype
    a, b = first, args[-1]
    if a.op == b.op == "const" and (op in _FOLD or (op == "divide" and dtype[0] == "f")):
        fold = _FOLD.get(op, np.divide)
        return const(fold(*(DTYPES[dtype].type(arg.attr) for arg in args)), result)
    if a.op == "const" and op in (*_NEUTRAL, "and"):
        args = [a, b] = [b, a]
    if b.op == "const" and rest:
        if dtype == "bool" and op in ("and", "or"):
            return a if b.attr == (op == "and") else b
        if (
            op == "divide"
            and dtype[0] == "f"
            and abs(math.frexp(b.attr)[0]) == 0.5 < abs(b.attr) < 2**64
        ):
            return a * (1 / b.attr)
        if b.attr == _RIGHT_NEUTRAL.get(op):
            return a
    if a.span and b.span and rest and (known := _on_indices(op, a, b)):
        return known
    return make(op, result, args)


def _on_indices(op: str, a: Node, b: Node) -> Node | None:
    if op in ("lt", "le", "gt", "ge"):
        outcomes = {_FOLD[op](x, y) for x in span(a) for y in span(b)}
        return const(outcomes.pop(), "bool") if len(outcomes) == 1 else None
    if op in ("add", "subtract"):
        result = affine([(1, a), (1 if op == "add" else -1, b)])
    elif op == "multiply" and b.op == "const":
        result = affine([(b.attr, a)])
    else:
        return None
    return as_node(result) if max(map(abs, span(result))) <= LARGEST_INDEX else None


def select(condition: Node, yes: Node, no: Node | float) -> Node:
    no = no if isinstance(no, Node) else const(no, yes.dtype)
    if condition.op == "const" or yes is no:
        return yes if condition.attr else no
    return make("select", yes.dtype, (condition, yes, no))


def cast(x: Node, dtype: str) -> Node:
    """Convert a number that is known to fit, or an integer that may wrap around."""
    if x.dtype == dtype:
        return x
    if dtype == "bool":
        return apply("ne", x, 0)
    if x.dtype == "bool":
        return select(x, const(1, dtype), 0)
    if x.op == "const":
        return const(DTYPES[x.dtype].type(x.attr).astype(DTYPES[dtype]), dtype)
    if x.op == "cast" and x.args[0].span and x.dtype[0] == "i" and x.dtype[1:] == "64":
        return cast(x.args[0], dtype)  # an index stays one when x64 is on
    return make("cast", dtype, (x,))


def combine(op: str, terms: Sequence[Node]) -> Node:
    """Combine terms in pairs, which shortens the chain of dependent operations."""
    if len(terms) <= 3:
        return functools.reduce(functools.partial(apply, op), terms)
    half = len(terms) // 2
    return apply(op, combine(op, terms[:half]), combine(op, terms[half:]))


def sum_of_products(pairs: Sequence[tuple[Node, Node]]) -> Node:
    """A short dot product of floats. `muladd` rounds once, if the machine has the instruction."""
    if len(pairs) > 4:
        half = len(pairs) // 2
        return sum_of_products(pairs[:half]) + sum_of_products(pairs[half:])
    total = pairs[0][0] * pairs[0][1]
    for a, b in pairs[1:]:
        is_exact = const(1, a.dtype) in (a, b)
        total = total + a * b if is_exact else make("muladd", a.dtype, (a, b, total))
    return total


# Index arithmetic. Keeping it in one normal form shows which addresses are consecutive.


def span(index: Index) -> tuple[int, int]:
    if isinstance(index, int):
        return index, index
    assert index.span is not None
    return index.span


def as_index(x: Index) -> Index:
    return x.attr if isinstance(x, Node) and x.op == "const" else x


def linear(index: Index) -> tuple[list[tuple[int, Node]], int]:
    """The terms, with their factors, and the offset of an index."""
    index = as_index(index)
    if isinstance(index, int):
        return [], index
    if index.op == "affine":
        return list(zip(index.attr[0], index.args, strict=True)), index.attr[1]
    return [(1, index)], 0


def affine(terms: Iterable[tuple[int, Index]], offset: int = 0) -> Index:
    """The sum of `factor * index` over `terms`, plus `offset`."""
    factors: dict[Node, int] = {}
    for factor, index in terms:
        parts, shift = linear(index)
        offset += factor * shift
        for inner, part in parts:
            factors[part] = factors.get(part, 0) + factor * inner
    args = sorted((part for part in factors if factors[part]), key=lambda part: part.serial)
    scales = tuple(factors[part] for part in args)
    if not args:
        return offset
    if scales == (1,) and offset == 0:
        return args[0]
    ends = [[factors[part] * end for end in span(part)] for part in args]
    ends_of_sum = offset + sum(map(min, ends)), offset + sum(map(max, ends))
    return make("affine", "i32", args, (scales, offset), span=ends_of_sum)


def bounded(x: Node, low: int, high: int) -> Index:
    """An integer that is known to lie between `low` and `high`, as an index."""
    x = cast(x, "i32")
    if x.op == "const" or low == high:
        return low if low == high else x.attr
    return make("bounded", "i32", (x,), (low, high), span=(low, high))


def clamp(x: Node, high: int) -> Index:
    """Any integer, as an index between 0 and `high`."""
    if x.span and x.span[0] >= 0 and x.span[1] <= high:
        return as_index(x)
    top = min(high, np.iinfo(DTYPES[x.dtype]).max)
    return bounded(apply("minimum", apply("maximum", x, 0), top), 0, high)


def divide_index(index: Index, divisor: int) -> tuple[Index, Index]:
    """The quotient and remainder of an index that is not negative."""
    terms, offset = linear(index)
    rest = affine([term for term in terms if term[0] % divisor], offset % divisor)
    if span(rest)[0] >= 0 and span(rest)[1] < divisor:
        whole = [(factor // divisor, part) for factor, part in terms if factor % divisor == 0]
        return affine(whole, offset // divisor), rest
    x = as_node(index)
    quotient = bounded(x / divisor, 0, span(x)[1] // divisor)
    return quotient, bounded(apply("remainder", x, divisor), 0, divisor - 1)
