"""Translate one chain's step to a graph of scalars, inside the loop over steps."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jmcmc.engines.fused import (
    algorithms,
    arithmetic,
    control,
    hashes,
    indexing,
    matrices,
    patterns,
    scalar,
)
from jmcmc.engines.fused.read import Op, Region
from jmcmc.engines.fused.scalar import Index, Node, Unsupported, apply, const, make
from jmcmc.engines.fused.tensor import (
    SMALL,
    WIDE,
    Indices,
    Shape,
    Tensor,
    from_argument,
    from_node,
    full,
    is_constant,
    row_major,
    storage,
    write,
)

Type = tuple[Shape, str]

TALLEST = 120  # Lazy operations in a row, so that asking for an element fits Python's stack.
_ASSOCIATIVE = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")
_IDENTITIES = ("sharding_constraint", "Sharding", "optimization_barrier")
_ONE_RESULT: dict[str, Callable[..., Tensor]] = {
    "iota": indexing.iota,
    "broadcast_in_dim": indexing.broadcast_in_dim,
    "reshape": indexing.reshape,
    "transpose": indexing.transpose,
    "reverse": indexing.reverse,
    "slice": indexing.slice_,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "concatenate": indexing.concatenate,
    "pad": indexing.pad,
    "gather": indexing.gather,
    "dot_general": algorithms.dot_general,
    "cholesky": algorithms.cholesky,
    "triangular_solve": algorithms.triangular_solve,
}
_ON_HOST: dict[str, Callable[..., Tensor]] = {
    "reshape": matrices.reshape,
    "dot_general": matrices.dot_general,
    "gather": matrices.gather,
}
_EFFORT = {name: arithmetic.COST[function] for name, function in arithmetic.LIBRARY.items()}
_EFFORT["logistic_of_negative"] = _EFFORT["exponential"] + 2
_EFFORT["call"] = arithmetic.COST["hash"]


class Signature(NamedTuple):
    """The step takes `shared`, `carry` and an index, and gives `carry` and `record`.

    The kernel takes a count, `shared`, `carry` and any tables of constants. It gives `carry`, and
    `record` with a leading axis of length `capacity`.
    """

    shared: Sequence[Type]
    carry: Sequence[Type]
    record: Sequence[Type]
    capacity: int


class Translator:
    def __init__(self, signature: Signature, on_host: bool) -> None:
        self.signature = signature
        self.rules = {**_ONE_RESULT, **(_ON_HOST if on_host else {})}
        self.tables: dict[tuple[bytes, Type], np.ndarray] = {}
        self.largest_product = 0
        self.depth = 1
        self.branch: list[Node] = []

    def kernel(self, step: Region) -> list[Node]:
        """The nodes to compute: a loop that writes the records, and stores of the last carry."""
        shared, carry, record, capacity = self.signature
        count, *arguments = (
            from_argument(number, *type_, any_layout=number <= len(shared))
            for number, type_ in enumerate([((), "i32"), *shared, *carry])
        )

        def output(number: int, x: Tensor, row: Index, rows: int) -> Node:
            if rows * x.size > scalar.LARGEST_INDEX:
                raise Unsupported(f"{rows} records of shape {x.shape}")
            array = make("output", storage(x.dtype), attr=number, size=rows * x.size)
            return write(array, x, lambda index: row_major((rows, *x.shape), (row, *index)))

        def advance(values: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Node]]:
            index, *state = self.arrived(values)
            results = self.run(step, [*arguments[: len(shared)], *state, index])
            row = scalar.clamp(index[()], max(capacity - 1, 0))
            stores = [
                output(number, results[number], row, capacity)
                for number in range(len(carry), len(carry) + len(record))
            ]
            return [from_node(index[()] + 1), *results[: len(carry)]], stores * (capacity > 0)

        (_, *last), loop = control.loop(
            [from_node(const(0, "i32")), *arguments[len(shared) :]],
            lambda values: apply("lt", values[0][()], count[()]),
            advance,
        )
        return [loop, *(output(number, x, 0, 1) for number, x in enumerate(last))]

    def arrived(self, params: Sequence[Tensor]) -> Sequence[Tensor]:
        for param in params:
            param.time = self.depth, 0
        return params

    def run(
        self, block: Region, args: Sequence[Tensor], outer: dict[int, Tensor] | None = None
    ) -> list[Tensor]:
        values = {} if outer is None else outer
        values.update(zip(block.params, args, strict=True))
        makers: dict[int, Op] = {}
        for op in block.ops:
            op = patterns.simplified(op, makers, values)
            makers.update(dict.fromkeys(op.results, op))
            operands = [values[number] for number in op.operands]
            if op.name == "call" and not hashes.definition(op, operands):
                results = self.run(op.regions[0], operands)
            else:
                results = self.timed(op, operands, values)
            values.update(zip(op.results, results, strict=True))
        return [values[number] for number in block.returns]

    def timed(self, op: Op, args: list[Tensor], values: dict[int, Tensor]) -> list[Tensor]:
        """Do `op`, first storing any operand that would otherwise be computed in two places."""
        depth, passes = time = max((x.time for x in args), default=(0, 0))
        depth = self.depth if op.name == "case" else depth
        passes += _is_pass(op, args)
        run = _elementwise_operands(op, args)
        sources = frozenset().union(*(x.sources for x in run))

        def prepared(x: Tensor) -> Tensor:
            if x.small:  # A costly run ends where it meets other values.
                return x.computed if x.costly and (x not in run or x.sources != sources) else x
            return x.reusable if x.time < time and op.name != "while" else x

        args = [prepared(x) for x in args]
        run = _elementwise_operands(op, args)
        results = []
        for result in self.operate(op, args, values):
            if result not in args:
                result.time = depth, passes
                if run:
                    result.effort = _EFFORT.get(op.name, 1) + max(x.effort for x in run)
                    result.sources = frozenset().union(*(x.sources for x in run))
                elif all(x.size == 1 for x in args) and op.name != "iota":
                    result.sources = frozenset()
                alike = [x for x in args if x.small == result.small]
                if not op.regions or op.name in ("reduce", "call"):
                    result.height = 1 + max((x.height for x in alike), default=0)
                shrunk = result.small and len(alike) < len(args)
                if result.size == 1 or shrunk or result.height > TALLEST:
                    result = result.computed
            results.append(result)
        return results

    def operate(self, op: Op, args: list[Tensor], values: dict[int, Tensor]) -> Sequence[Tensor]:
        def function(*scalars: Node) -> list[Node]:
            block = op.regions[0]
            return [x[()] for x in self.run(block, [from_node(x) for x in scalars], values)]

        if op.shapes and all(0 in shape for shape in op.shapes):
            return [full(*type_, 0) for type_ in zip(op.shapes, op.dtypes, strict=True)]
        self.largest_product = max(self.largest_product, _wide_product(op, args))
        if op.name in self.rules:
            return [self.rules[op.name](op, *args)]
        if op.name in _IDENTITIES:
            return args
        match op.name, args:
            case "constant", _:
                return [self.constant(op.attrs["value"], op.shapes[0], op.dtypes[0])]
            case "call", _:
                return hashes.call(op, args)
            case "AllocateBuffer", _:
                return [full(op.shapes[0], op.dtypes[0], 0)]
            case "while", _:
                return self.while_(op, args, values)
            case "case", [selector]:
                branches = [functools.partial(self.in_branch, b, values) for b in op.regions]
                return control.branch(selector[()], branches)
            case "reduce", _:
                return algorithms.reduce(op, args, function, _single_operation(op))
            case "reduce_window", [x, start]:
                return [algorithms.running_total(op, x, start, function, _single_operation(op))]
            case "sort", _:
                return algorithms.sort(op, args, function)
            case "scatter", [x, starts, updates]:
                adds = _single_operation(op) == "add"
                return [
                    indexing.scatter(op, x, starts, updates, lambda *xs: function(*xs)[0], adds)
                ]
        return [_elementwise(op, args)]

    def constant(self, array: np.ndarray, shape: Shape, dtype: str) -> Tensor:
        if array.size == 1:
            return full(shape, dtype, array.flat[0])
        key = array.tobytes(), (shape, dtype)
        self.tables.setdefault(key, array)
        number = 1 + len(self.signature.shared) + len(self.signature.carry)
        table = from_argument(number + list(self.tables).index(key), shape, dtype, any_layout=True)

        def element(index: Any) -> Node:
            return const(array[index], dtype) if is_constant(index) else table[index]

        return Tensor(shape, dtype, element)

    def while_(self, op: Op, args: list[Tensor], values: dict[int, Tensor]) -> list[Tensor]:
        test, body = op.regions
        changing = [k for k, param in enumerate(body.params) if body.returns[k] != param]

        def complete(state: Sequence[Tensor]) -> list[Tensor]:
            replaced = dict(zip(changing, state, strict=True))
            return [replaced.get(k, arg) for k, arg in enumerate(args)]

        def advance(state: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Node]]:
            self.depth += 1
            results = self.run(body, complete(self.arrived(state)), values)
            self.depth -= 1
            return [results[k] for k in changing], ()

        # A loop stays in its branch: elsewhere it might never end.
        last, _ = control.loop(
            [args[k] for k in changing],
            lambda state: self.run(test, complete(state), values)[0][()],
            advance,
            inside=self.branch[-1:],
        )
        return complete(last)

    def in_branch(self, block: Region, values: dict[int, Tensor], region: Node) -> list[Tensor]:
        self.branch.append(region)
        results = self.run(block, [], values)
        self.branch.pop()
        return results


def _wide_product(op: Op, args: Sequence[Tensor]) -> int:
    """The multiplications in `op`, if it is a matrix operation too wide to take in one pass."""
    if op.name not in ("dot_general", "cholesky", "triangular_solve"):
        return 0
    summed = op.attrs.get("lhs_contracting_dimensions", ()) if op.name == "dot_general" else [-1]
    sides = math.prod(op.shapes[0]), math.prod(args[0].shape[axis] for axis in summed)
    return math.prod(sides) if min(sides) > WIDE else 0


def _is_pass(op: Op, args: Sequence[Tensor]) -> bool:
    """Whether the results of `op` are ready only after a loop of their own."""
    if op.name in ("reduce", "dot_general"):
        axes = op.attrs.get("dimensions") or op.attrs.get("lhs_contracting_dimensions", ())
        return math.prod(args[0].shape[axis] for axis in axes) > SMALL
    has_loop = op.name in (
        "while",
        "scatter",
        "sort",
        "reduce_window",
        "cholesky",
        "triangular_solve",
    )
    return op.name == "case" or (has_loop and not all(x.small for x in args))


def _elementwise_operands(op: Op, args: Sequence[Tensor]) -> Sequence[Tensor]:
    """The operands of which each element of the result needs just its own."""
    if op.name in arithmetic.ELEMENTWISE or op.name in (
        "compare",
        "convert",
        "bitcast_convert",
        "call",
    ):
        return [x for x in args if x.size > 1]
    if op.name in ("reshape", "broadcast_in_dim", "gather"):
        return args[-1:] if args[-1].size == math.prod(op.shapes[0]) else ()
    return ()


def _single_operation(op: Op) -> str | None:
    """The associative operation that the region of `op` applies to its two parameters, if any."""
    match op.regions[0]:
        case Region(params, [only], returns) if only.name in _ASSOCIATIVE:
            if sorted(only.operands) == sorted(params) and returns == only.results:
                return arithmetic.operation(only.name, only.dtypes[0])
    return None


def _elementwise(op: Op, args: Sequence[Tensor]) -> Tensor:
    function: Callable[..., Node]
    if op.name in arithmetic.ELEMENTWISE:
        function = arithmetic.ELEMENTWISE[op.name]
    elif op.name == "compare":
        direction, kind = op.attrs["comparison_direction"].lower(), op.attrs.get("compare_type")
        function = functools.partial(arithmetic.compare, direction, kind == "TOTALORDER")
    elif op.name == "convert":
        function = functools.partial(arithmetic.convert, dtype=op.dtypes[0])
    elif op.name == "bitcast_convert" and args[0].shape == op.shapes[0]:
        function = functools.partial(arithmetic.bitcast, dtype=op.dtypes[0])
    else:
        raise Unsupported(op.name)

    def element(index: Indices) -> Node:
        return function(*[x[index if x.shape else ()] for x in args])

    return Tensor(op.shapes[0], op.dtypes[0], element)
