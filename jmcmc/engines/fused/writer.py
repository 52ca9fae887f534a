"""Write single nodes as C++ expressions, on scalars or on vectors of `W` elements."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set

from jmcmc.engines.fused import scalar
from jmcmc.engines.fused.arithmetic import COST, bits
from jmcmc.engines.fused.scalar import Node

INFIX = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "remainder": "%"},
    **{"and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_DEARER_ON_VECTORS = {
    **dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh"), 24),
    **dict.fromkeys(("exp2", "log2", "sin", "cos", "tan", "cbrt", "pow", "atan2", "fmod"), 100),
}
VECTOR_BITS = 512  # what plans assume, so that they are the same on every host
USUAL_TRIPS = 8  # a guess, for weighing a loop whose length is known only at run time


def literal(node: Node) -> str:
    value = node.attr
    if node.dtype[0] != "f":
        return (
            str(value)
            if node.dtype == "i32" and value >= 0
            else f"{node.dtype}({value % 2**64}ull)"
        )
    if math.isfinite(value):
        return f"{node.dtype}({value.hex()})"
    return (
        f"{node.dtype}({'NOT_A_NUMBER' if math.isnan(value) else '-' * (value < 0) + 'INFINITE'})"
    )


class Writer:
    """The text so far, the names of the nodes in scope, and a count of the work."""

    def __init__(self, varying: Set[Node]) -> None:
        self.varying = varying  # nodes that are vectors even outside a parallel loop
        self.lines: list[str] = []
        self.count = 0
        self.functions: dict[str, str] = {}  # names, by definition
        self.inputs: dict[Node, str] = {}
        self.names: dict[Node, str] = {}
        self.in_vectors: set[str] = set()
        self.relaxed: Set[Node] = frozenset()  # see rounding.py
        self.innermost: Node | None = None  # the index of the loop that those nodes are in
        self.parallel: Node | None = None  # the index of the parallel loop that is open
        self.work: dict[int, float] = defaultdict(float)  # see `Translation`
        self.extent, self.weight = 1, 1 / USUAL_TRIPS

    def line(self, text: str) -> None:
        self.lines.append(text)

    @contextlib.contextmanager
    def scope(self, header: str, names: dict[Node, str], trips: float = 1) -> Iterator[None]:
        outer = self.names, self.weight
        self.names, self.weight = names, self.weight * trips
        self.line(header + " {")
        yield
        self.line("}")
        self.names, self.weight = outer

    def declare(self, dtype: str, value: str, vector: bool = False) -> str:
        self.count += 1
        name = f"v{self.count}"
        self.line(f"{self.type(dtype, vector)} {name} = {value};")
        if vector:
            self.in_vectors.add(name)
        return name

    def type(self, dtype: str, vector: bool) -> str:
        return ("Mask" if dtype == "bool" else f"Vector<{dtype}, W>") if vector else dtype

    def name(self, node: Node) -> str:
        match node.op:
            case "const":
                return literal(node)
            case "input":
                return self.inputs.setdefault(node, f"in{len(self.inputs)}")
            case "output":
                return f"out{node.attr}"
        return self.names[node]

    def is_vector(self, node: Node) -> bool:
        return node in self.varying or self.names.get(node) in self.in_vectors

    def value(self, node: Node, vector: bool) -> str:
        name = self.name(node)
        if not vector or name in self.in_vectors:
            return name
        return f"splat<{self.type(node.dtype, True)}>({'-' * (node.dtype == 'bool')}{name})"

    def expression(self, node: Node) -> str:
        vector = any(map(self.is_vector, node.args))
        self.work[self.extent] += self.weight * COST.get(node.op, 1)
        if vector and node.op in _DEARER_ON_VECTORS:
            self.work[self.extent] += self.weight * _DEARER_ON_VECTORS[node.op]
        if node.op == "load":
            array, where = node.args
            text = f"{self.name(array)}[{self.name(where)}]"
            if vector:
                text = f"load<W>({self.name(array)}, {self.address(where)})"
        elif node in self.relaxed and (cheaper := self.cheaper(node, vector)):
            text = cheaper
        elif node.op == "affine":
            terms = zip(node.attr[0], node.args, strict=True)
            text = " + ".join([*(f"{k} * {self.name(x)}" for k, x in terms), str(node.attr[1])])
        else:
            args = [self.value(arg, vector) for arg in node.args]
            text = self.operation(node.op, node.dtype, args, vector)
        return self.declare(node.dtype, text, vector)

    def cheaper(self, node: Node, vector: bool) -> str | None:
        """A faster form of `node`, which rounds differently."""
        if node.dtype[0] != "f":
            return None
        if node.op == "divide":
            factors = self.factors(node, vector)
            return " * ".join(factors) if factors else None
        if node.op in ("add", "subtract"):
            left, right = node.args
            sign = "-" * (node.op == "subtract")
            if factors := self.factors(right, vector):
                return f"m::muladd({sign}{', '.join(factors)}, {self.value(left, vector)})"
            if factors := self.factors(left, vector):
                return f"m::muladd({', '.join(factors)}, {sign}{self.value(right, vector)})"
        return None

    def factors(self, node: Node, vector: bool) -> list[str]:
        """Two numbers whose product may stand for `node`, if there are any."""
        if node in self.relaxed and node.op == "multiply":
            return [self.value(x, vector) for x in node.args]
        if node in self.relaxed and node.op == "divide" and self.innermost not in node.args[1].free:
            divisor = node.args[1]
            reciprocal = f"(1 / {self.name(divisor)})"
            if vector and not self.is_vector(divisor):
                reciprocal = f"splat<{self.type(node.dtype, True)}>{reciprocal}"
            return [self.value(node.args[0], vector), reciprocal]
        return []

    def call(self, node: Node) -> list[str]:
        text, count = node.attr
        vector = any(map(self.is_vector, node.args))
        self.work[self.extent] += self.weight * COST[node.op]
        function = self.functions.setdefault(text, f"hash{len(self.functions)}")
        results = [self.declare(node.dtype, "{}", vector) for _ in range(count)]
        args = [*(self.value(arg, vector) for arg in node.args), *results]
        self.line(f"{function}<{self.type(node.dtype, vector)}>({', '.join(args)});")
        return results

    def operation(self, op: str, dtype: str, args: Sequence[str], vector: bool) -> str:
        type_ = self.type(dtype, vector)
        if dtype[0] == "i" and not vector and op in ("add", "subtract", "multiply", "negate"):
            args = [f"u{max(32, bits(dtype))}({arg})" for arg in args]  # These wrap around.
        if op in INFIX:
            text = f"{args[0]} {INFIX[op]} {args[1]}"
            return f"convert<Mask>({text})" if vector and op in scalar.COMPARISONS else text
        match op, vector:
            case "bounded", _:
                return args[0]
            case "negate", _:
                return f"-{args[0]}"
            case "not", _:
                return ("!" if dtype == "bool" and not vector else "~") + args[0]
            case "select", False:
                return "{} ? {} : {}".format(*args)
            case "cast", _:
                return f"convert<{type_}>({args[0]})" if vector else f"{dtype}({args[0]})"
            case "bitcast", _:
                return f"bitcast<{type_}>({args[0]})"
        return f"m::{op}({', '.join(args)})"

    def address(self, where: Node) -> str:
        """Where a vector is: its first address if the rest follow it, else all its addresses."""
        if not self.is_vector(where):
            return self.name(where)
        terms, offset = scalar.linear(where)
        varying = [(factor, x) for factor, x in terms if self.is_vector(x)]
        if varying != [(1, self.parallel)]:
            self.work[self.extent] += self.weight * 8
            return self.name(where)
        others = [f"{factor} * {self.name(x)}" for factor, x in terms if x is not self.parallel]
        return " + ".join(["first", *others, str(offset)])
