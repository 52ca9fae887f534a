"""Tensors as functions from an index to a node, and the choice of what to keep in memory.

Nothing is computed until an element is asked for. Short axes are asked for one constant index at a
time, so small tensors become plain scalars. Long axes are asked for at a loop's index, so all the
elementwise work over an axis lands in the loop that consumes it.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jmcmc.engines.fused import scalar, schedule
from jmcmc.engines.fused.arithmetic import COST
from jmcmc.engines.fused.scalar import Index, Node, Unsupported, apply, as_node, const, make

Shape = tuple[int, ...]
Indices = tuple[Index, ...]
Cover = tuple[tuple[Node, ...], list[Indices]]  # loops, outermost first, and each turn's points

SMALL = 16  # A tensor of up to this many elements lives in registers.
WIDE = 32  # An axis up to this long is unrolled beside a longer one.
COSTLY = 32
LONGEST_SUM = 4096  # Longer sums carry their rounding errors along.
CHEAP = 6  # An element that takes up to this many instructions is recomputed, not stored.


class Tensor:
    def __init__(
        self, shape: Iterable[int], dtype: str, element: Callable[[Indices], Node]
    ) -> None:
        self.shape, self.dtype, self.element = tuple(shape), dtype, element
        self.size = math.prod(self.shape)
        self.small = self.size <= SMALL
        self.array: Node | None = None  # if it is in memory, in the layout of `address`
        self.known: dict[Indices, Node] = {}
        self.height = 0  # how many lazy operations lie under it
        self.effort = 0  # instructions an element, in the last run of elementwise operations
        self.sources = frozenset([object()])  # a token for each tensor that this run started from
        self.time = (0, 0)  # how many loops lie around it, and how many passes before it

    def __getitem__(self, index: Indices) -> Node:
        node = self.known.get(index)
        if node is None:
            node = self.known[index] = self.element(index)
        return node

    def elements(self) -> list[Node]:
        return [self[index] for index in every(self.shape)]

    def like(self, other: "Tensor") -> "Tensor":
        """Another form of the same values, which are ready at the same time."""
        other.time = self.time
        return other

    @property
    def costly(self) -> bool:
        """Whether it is worth a loop even if it is small, as a few random numbers are."""
        return self.size >= 4 and self.effort >= COSTLY

    @functools.cached_property
    def stored(self) -> Node:
        """An array with its values."""
        where = functools.partial(address, self.shape)
        return self.array or write(blank(self.dtype, self.size), self, where)

    @functools.cached_property
    def in_memory(self) -> "Tensor":
        return self if self.array else self.like(from_array(self.shape, self.dtype, self.stored))

    def stored_by(self, cover: Cover) -> "Tensor":
        where = functools.partial(address, self.shape)
        array = write(blank(self.dtype, self.size), self, where, cover)
        return from_array(self.shape, self.dtype, array)

    @functools.cached_property
    def computed(self) -> "Tensor":
        """The same values, in registers or in memory."""
        if self.small and not self.costly:
            return self.like(from_elements(self.shape, self.dtype, self.elements()))
        return self.in_memory

    @functools.cached_property
    def reusable(self) -> "Tensor":
        """The same values, cheap to ask for again and again."""
        if self.small and self.costly:
            return self.in_memory
        return self.stored_past(1 if self.small else CHEAP)

    def stored_past(self, instructions: int) -> "Tensor":
        """The same values, computed once if an element takes more than so many instructions."""
        if self.array or self.size == 0:
            return self
        bound, points = grid(self.shape, always_loop=True)
        body = schedule.inside([self[point] for point in points], bound)
        cost = sum(math.inf if node.bound else COST.get(node.op, 1) for node in body)
        return self if cost <= instructions * len(points) else self.computed


def every(shape: Iterable[int]) -> Iterable[tuple[int, ...]]:
    return itertools.product(*map(range, shape))


def is_constant(index: Iterable[Index]) -> bool:
    return all(isinstance(i, int) for i in index)


def replace(index: Sequence[Index], axis: int, value: Index) -> Indices:
    return (*index[:axis], value, *index[axis + 1 :])


def by_length(shape: Shape) -> list[int]:
    """The axes in the order of their loops and of memory: the longest is innermost."""
    return sorted(range(len(shape)), key=shape.__getitem__)


def address(shape: Shape, index: Sequence[Index], order: Sequence[int] | None = None) -> Index:
    terms, stride = [], 1
    for axis in reversed(by_length(shape) if order is None else order):
        terms.append((stride, index[axis]))
        stride *= shape[axis]
    return scalar.affine(terms)


def row_major(shape: Shape, index: Sequence[Index]) -> Index:
    return address(shape, index, range(len(shape)))


def free_indices(index: Iterable[Index]) -> set[Node]:
    return {v for i in index if isinstance(i, Node) for v in i.free if v.op == "index"}


def grid(
    shape: Shape, outer: Iterable[Index] = (), always_loop: bool = False, unroll: int = SMALL
) -> Cover:
    """Cover `shape`, with loops over its long axes and points along its short ones."""
    if math.prod(shape) > scalar.LARGEST_INDEX:
        raise Unsupported(f"an array of shape {shape}")
    taken = free_indices(outer)
    looped = [axis for axis in by_length(shape) if shape[axis] != 1]
    if math.prod(shape) <= (WIDE if taken else SMALL) and not always_loop:
        looped = []
    budget = unroll if max(shape, default=0) > WIDE else 4
    while len(looped) > 1 and shape[looped[0]] <= budget:
        budget //= shape[looped.pop(0)]
    choices: list[Sequence[Index]] = [range(extent) for extent in shape]
    bound: list[Node] = []
    for axis in reversed(looped):
        bound.insert(0, scalar.loop_index(shape[axis], {*taken, *bound}))
        choices[axis] = bound[:1]
    return tuple(bound), list(itertools.product(*choices))


# Memory. Booleans are kept as bytes.


def storage(dtype: str) -> str:
    return "u8" if dtype == "bool" else dtype


def blank(dtype: str, size: int) -> Node:
    return make("fill", storage(dtype), size=size)


def load(array: Node, where: Index, dtype: str) -> Node:
    if array.op == "fill":
        return scalar.cast(array.attr, dtype)
    return scalar.cast(make("load", array.dtype, (array, as_node(where))), dtype)


def write(
    array: Node, values: Tensor, where: Callable[[Indices], Index], cover: Cover | None = None
) -> Node:
    """`array`, with each element of `values` put at the address that `where` gives its index."""
    if values.size == 0:
        return array
    bound, points = cover or grid(values.shape, always_loop=values.costly)
    pairs = [(as_node(where(point)), scalar.cast(values[point], array.dtype)) for point in points]
    args = array, *itertools.chain.from_iterable(pairs)
    return make("store", array.dtype, args, bound=bound, size=array.size)


def constant_of(tensor: Tensor) -> Node | None:
    """The constant that all the elements are, if there is one."""
    if tensor.array or not tensor.size:
        return None
    first, *rest = (tensor[point] for point in grid(tensor.shape)[1])
    return first if first.op == "const" and all(other is first for other in rest) else None


def to_array(tensor: Tensor) -> Node:
    """The array of `tensor`, for a loop or an update to change."""
    if value := constant_of(tensor):
        dtype = storage(tensor.dtype)
        return make("fill", dtype, attr=scalar.cast(value, dtype), size=tensor.size)
    return tensor.stored


def from_array(shape: Shape, dtype: str, array: Node) -> Tensor:
    tensor = Tensor(shape, dtype, lambda index: load(array, address(shape, index), dtype))
    tensor.array = array
    return tensor


def by_cases(
    axes: Iterable[int], shape: Shape, element: Callable[[Indices], Node]
) -> Callable[[Indices], Node]:
    """Extend `element`, which needs constants along `axes`, to any index by comparisons."""

    def extended(index: Indices) -> Node:
        for axis in axes:
            if isinstance(i := index[axis], Node):
                node, *rest = (extended(replace(index, axis, k)) for k in range(shape[axis]))
                for k, other in enumerate(rest, 1):
                    node = scalar.select(apply("eq", i, k), other, node)
                return node
        return element(index)

    return extended


def from_elements(shape: Shape, dtype: str, elements: Sequence[Node]) -> Tensor:
    """A tensor in registers."""
    table: dict[Indices, Node] = dict(zip(every(shape), elements, strict=True))
    return Tensor(shape, dtype, by_cases(range(len(shape)), shape, table.__getitem__))


def from_node(node: Node) -> Tensor:
    return Tensor((), node.dtype, lambda _: node)


def full(shape: Shape, dtype: str, value: float) -> Tensor:
    return Tensor(shape, dtype, lambda _: const(value, dtype))


def from_argument(number: int, shape: Shape, dtype: str, any_layout: bool) -> Tensor:
    """A kernel's argument. With `any_layout` it is passed transposed as each loop likes it."""

    def element(index: Indices) -> Node:
        order = [axis for axis in range(len(shape)) if shape[axis] != 1]
        if any_layout:
            order.sort(
                key=lambda axis: max((v.attr for v in free_indices([index[axis]])), default=())
            )
        array = make("input", storage(dtype), attr=(number, tuple(order)), size=math.prod(shape))
        return load(array, address(shape, index, order), dtype)

    return Tensor(shape, dtype, element)


def updated(tensor: Tensor, update: Tensor, start: Sequence[Index]) -> Tensor:
    """`tensor`, with the block at `start` replaced."""

    def select(index: Indices) -> Node:
        offsets = [as_node(i) - as_node(s) for i, s in zip(index, start, strict=True)]
        covered, source = const(True, "bool"), []
        for offset, extent in zip(offsets, update.shape, strict=True):
            source.append(scalar.clamp(offset, extent - 1))
            covered &= apply("eq", offset, as_node(source[-1]))
        if covered.op == "const" and not covered.attr:
            return tensor[index]
        return scalar.select(covered, update[tuple(source)], tensor[index])

    def where(index: Indices) -> Index:
        moved = [scalar.affine([(1, i), (1, s)]) for i, s in zip(index, start, strict=True)]
        return address(tensor.shape, moved)

    if update.size in (0, tensor.size):
        return update if update.size else tensor
    if tensor.small:
        return Tensor(tensor.shape, tensor.dtype, select).computed
    old = to_array(tensor)
    new = write(old, update, where)
    if old in schedule.reads(new):  # Finish reading first, so that it can change in place.
        new = write(old, update.in_memory, where)
    return from_array(tensor.shape, tensor.dtype, new)


# Reductions.


def neutral(op: str, dtype: str) -> Node:
    if op in ("maximum", "minimum"):
        limits = np.iinfo(scalar.DTYPES[dtype]) if dtype[0] != "f" else None
        low, high = (limits.min, limits.max) if limits else (-math.inf, math.inf)
        return const(low if op == "maximum" else high, dtype)
    return apply("not", const(0, dtype)) if op == "and" else const(op == "multiply", dtype)


def total(
    op: str, dtype: str, shape: Shape, term: Callable[[Indices], Node], outer: Iterable[Index]
) -> Node:
    """Combine `term` over `shape`. `outer` has the indices that `term` uses besides."""
    if 0 in shape:
        return neutral(op, dtype)
    taken = free_indices(outer)
    bound, points = grid(shape, taken, unroll=WIDE)
    if len(shape) == len(bound) == 1 and any(index.attr[0] >= shape[0] for index in taken):
        # This loop will be sequential. Four terms at a time hide the latency of an addition.
        k = scalar.loop_index(shape[0] // 4, taken)
        terms = [term((scalar.affine([(4, k)], part),)) for part in range(4)]
        bulk = make("reduce", dtype, [scalar.combine(op, terms)], op, bound=(k,))
        return scalar.combine(op, [bulk, *(term((i,)) for i in range(shape[0] & ~3, shape[0]))])
    body = scalar.combine(op, [term(point) for point in points])
    return make("reduce", dtype, [body], op, bound=bound) if bound else body


def is_one_pass(shape: Shape, reduced: Shape) -> bool:
    """Whether a reduction has few enough results to give each an accumulator in one loop."""
    return math.prod(shape) <= (WIDE if math.prod(reduced) > WIDE else SMALL) < math.prod(reduced)


def is_unrolled(shape: Shape, reduced: Shape) -> bool:
    """Whether each result of a reduction is one expression, with no loop."""
    return 0 < math.prod(reduced) <= WIDE and not is_one_pass(shape, reduced)


def reduction(
    op: str, dtype: str, shape: Shape, reduced: Shape, term: Callable[[Indices, Indices], Node]
) -> Tensor:
    """The tensor whose element at `index` combines `term(index, k)` over `k` in `reduced`."""

    def element(index: Indices) -> Node:
        if is_unrolled(shape, reduced):
            return scalar.combine(op, [term(index, k) for k in every(reduced)])
        return total(op, dtype, reduced, lambda k: term(index, k), index)

    tensor = Tensor(shape, dtype, element)
    if is_one_pass(shape, reduced):
        return tensor.computed if tensor.small else tensor.stored_by(((), list(every(shape))))
    # A loop's order of addition depends on the loops around it, so such a sum is computed once.
    rounds = dtype[0] == "f" and op in ("add", "multiply") and math.prod(reduced) > WIDE
    return tensor.in_memory if rounds else tensor
