"""Write the graph as C++ statements, for a prelude to complete.

The longest loop of each nest is parallel. On the host it advances a vector of elements at a time.
On a GPU the threads of one chain, its lanes, take turns, and everything outside such loops is
computed by each lane for itself.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from jmcmc.engines.fused import control, scalar, schedule
from jmcmc.engines.fused.arithmetic import COST, bits
from jmcmc.engines.fused.scalar import Node
from jmcmc.engines.fused.tensor import neutral

_INFIX = {
    **{"add": "+", "subtract": "-", "multiply": "*", "divide": "/", "remainder": "%"},
    **{"and": "&", "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_SHARP = ("store", "floor", "ceil", "rint", "round", "fmod")
_WARP = 32
_USUAL_TRIPS = 8  # a guess, for weighing a loop whose length is known only at run time
_LONGEST_SUM = 4096  # Longer sums are added up in blocks, to keep rounding errors small.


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


class Emitter:
    def __init__(self, vectors: bool, invariant: Sequence[Node]) -> None:
        """`invariant` has the nodes that are the same for all steps, and so for all chains."""
        self.vectors = vectors
        self.lines: list[str] = []
        self.inputs: dict[Node, str] = {}
        self.arrays: dict[str, Node] = {}  # scratch memory, by name
        self.common = {  # memory that chains with the same data may share
            node: f"c{k}"
            for k, node in enumerate(invariant)
            if node.op == "store" and node.args[0].op == "fill" and not node.args[0].attr
        }
        self.work: dict[int, float] = defaultdict(float)  # see `Program`
        self.exchanges = 0.0
        self.names: dict[Node, str] = {}
        self.results: dict[Node, list[str]] = {}
        self.spare: defaultdict[tuple[str, int | None], list[str]] = defaultdict(list)
        self.in_vectors: set[str] = set()
        self.by_reciprocal: set[Node] = set()
        self.parallel: Node | None = None  # the index of the parallel loop that is open
        self.extent, self.weight, self.count = 1, 1 / _USUAL_TRIPS, 0

    # Text.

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
        return self.names.get(node) in self.in_vectors

    def value(self, node: Node, vector: bool) -> str:
        name = self.name(node)
        if not vector or name in self.in_vectors:
            return name
        return f"splat<{self.type(node.dtype, True)}>({'-' * (node.dtype == 'bool')}{name})"

    def visible(self, nodes: Sequence[Node]) -> dict[Node, str]:
        """The names that the bodies of these loops may use."""
        return {read: self.names[read] for node in nodes for read in schedule.reads(node)}

    # Expressions.

    def expression(self, node: Node) -> str:
        vector = any(map(self.is_vector, node.args))
        self.work[self.extent] += self.weight * COST.get(node.op, 1)
        if node.op == "load":
            array, where = node.args
            text = f"{self.name(array)}[{self.name(where)}]"
            if vector:
                text = f"load<W>({self.name(array)}, {self.address(where)})"
        elif node in self.by_reciprocal:
            text = f"{self.name(node.args[0])} * (1 / {self.name(node.args[1])})"
        elif node.op == "affine":
            terms = zip(node.attr[0], node.args, strict=True)
            text = " + ".join([*(f"{k} * {self.name(x)}" for k, x in terms), str(node.attr[1])])
        else:
            args = [self.value(arg, vector) for arg in node.args]
            text = self.operation(node.op, node.dtype, args, vector)
        return self.declare(node.dtype, text, vector)

    def operation(self, op: str, dtype: str, args: Sequence[str], vector: bool) -> str:
        type_ = self.type(dtype, vector)
        if dtype[0] == "i" and not vector and op in ("add", "subtract", "multiply", "negate"):
            args = [f"u{max(32, bits(dtype))}({arg})" for arg in args]  # These wrap around.
        if op in _INFIX:
            text = f"{args[0]} {_INFIX[op]} {args[1]}"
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
        terms, offset = scalar.linear(where)
        varying = [(factor, x) for factor, x in terms if self.is_vector(x)]
        if varying != [(1, self.parallel)]:
            return self.value(where, True)
        others = [f"{factor} * {self.name(x)}" for factor, x in terms if x is not self.parallel]
        return " + ".join(["first", *others, str(offset)])

    # Memory.

    def allocate(self, like: Node) -> str:
        if spare := self.spare[like.dtype, like.size]:
            return spare.pop()
        name = f"a{len(self.arrays)}"
        self.arrays[name] = like
        return name

    def assign(self, name: str, source: Node, source_name: str | None = None) -> None:
        if source.size is None:
            self.line(f"{name} = {self.name(source)};")
        elif source.op != "fill" or source.attr:
            self.work[source.size] += 2 * self.weight
            if source.op == "fill":
                self.line(f"FILL({name}, {literal(source.attr)}, {source.size});")
            else:
                self.line(f"COPY({name}, {source_name or self.name(source)}, {source.size});")

    def take(self, source: Node, dying: set[Node]) -> str:
        """A variable or array to change, which starts as `source`: itself, if that is dying."""
        if source.size is None:
            return self.declare(source.dtype, self.name(source))
        if source.op == "output" or source in dying:
            dying.discard(source)
            return self.name(source)
        name = self.allocate(source)
        self.assign(name, source)
        return name

    # Statements.

    def block(self, roots: Sequence[Node], params: Sequence[Node] = ()) -> list[str]:
        """Compute `roots`. Returns the arrays to release once the caller has read them."""
        statements = schedule.order(roots, self.names)
        last_use = {x: k for k, (_, needs) in enumerate(statements) for x in needs if x.size}
        last_use.update(dict.fromkeys(roots, -1))
        owned = {param for param in params if param.size}
        reserved = {self.names[param] for param in owned}
        for k, (nodes, needs) in enumerate(statements):
            node = nodes[0]
            dead = [x for x in dict.fromkeys(needs) if x in owned and last_use[x] == k]
            dying = set(dead)
            if dying and node.op in schedule.LOOPS:
                dying.difference_update(*map(schedule.reads, nodes))
            offered = set(dying)
            match node.op:
                case "store" | "reduce":
                    self.loops(nodes, dying)
                case "accumulate":
                    self.accumulate(node, dying)
                case "while":
                    self.while_(node, dying)
                case "case":
                    self.case(node)
                case "result":
                    self.names[node] = self.results[node.args[0]][node.attr]
                case _:
                    self.names[node] = self.expression(node)
            owned.difference_update(dead)
            owned.update(x for x in nodes if x.size and self.names[x] in self.arrays)
            taken = offered - dying
            self.release(
                [self.names[x] for x in dead if x not in taken and self.names[x] not in reserved]
            )
        return sorted({self.names[x] for x in owned} - reserved)

    def release(self, names: Sequence[str]) -> None:
        for name in names:
            self.spare[self.arrays[name].dtype, self.arrays[name].size].append(name)

    def accumulate(self, node: Node, dying: set[Node]) -> None:
        array, places, amounts = node.args
        name = self.names[node] = self.take(array, dying)
        self.line(f"ACCUMULATE({name}, {self.name(places)}, {self.name(amounts)}, {places.size});")
        self.work[_WARP] += 40 * self.weight * (places.size or 0) / _WARP

    def while_(self, node: Node, dying: set[Node]) -> None:
        params, following = node.attr, schedule.body(node)
        names = self.results[node] = [self.take(x, dying) for x in schedule.changes(node)]
        visible = self.visible([node]) | dict(zip(params, names, strict=True))
        trips = control.trip_count(node)
        with self.scope(f"while ({names[0]})", visible, _USUAL_TRIPS if trips is None else trips):
            temporary = self.block(following, params)
            moves = []
            for name, x in zip(names, following, strict=False):
                source = self.names.get(x)
                if source != name and source in names:  # It is about to be overwritten.
                    source = self.take(x, set())
                    temporary += [source] * bool(x.size)
                moves.append((name, x, source))
            for name, x, source in moves:
                if source and x.size is None:
                    self.line(f"{name} = {source};")
                elif source != name:
                    self.assign(name, x, source)
            self.release(temporary)

    def case(self, node: Node) -> None:
        selector, count, branches = self.name(node.args[0]), node.attr, len(node.bound)
        outcomes = [node.args[1 + k * count : 1 + (k + 1) * count] for k in range(branches)]
        names = [self.allocate(x) if x.size else self.declare(x.dtype, "0") for x in outcomes[0]]
        self.results[node] = names
        for k, outcome in enumerate(outcomes):
            header = "else " * (k > 0) + f"if ({selector} == {k})" * (k < branches - 1)
            with self.scope(header, dict(self.names)):
                temporary = self.block(outcome)
                for name, x in zip(names, outcome, strict=True):
                    self.assign(name, x)
                self.release(temporary)

    def loops(self, nodes: Sequence[Node], dying: set[Node]) -> None:
        """Stores and reductions over the same indices, as one nest of loops."""
        bound = nodes[0].bound
        stores = [node for node in nodes if node.op == "store"]
        sums = [node for node in nodes if node.op == "reduce"]
        for node in stores:
            self.names[node] = self.common.get(node) or self.take(node.args[0], dying)
        for node in sums:
            vector = any(map(self.is_vector, schedule.reads(node)))
            start = self.value(neutral(node.attr, node.dtype), vector)
            self.names[node] = self.declare(node.dtype, start, vector)
        targets = {node: self.names[node] for node in nodes}
        synchronize = any(node.args[0].op != "output" for node in stores)
        contents = _contents(nodes)
        longest = max((x.bound[-1].attr[0] for x in contents if x.bound), default=0)
        if synchronize:
            self.line("SYNC();")
        if self.parallel or not bound or bound[-1].attr[0] < longest:
            with self.scope("", self.visible(nodes)):
                self.nest(bound, targets, parallel=False)
            return
        extent = bound[-1].attr[0]
        with self.scope("", self.visible(nodes)):
            if self.vectors:
                widest = max(32, *(bits(x.dtype) for x in (*nodes, *contents, *self.names)))
                self.line(f"constexpr int W = vector_width({extent}, {widest});")
                self.line(f"using Mask = Vector<i{widest}, W>;")
            partial = {
                x: self.declare(
                    x.dtype, self.value(neutral(x.attr, x.dtype), self.vectors), self.vectors
                )
                for x in sums
            }
            self.nest(bound, targets | partial, parallel=True)
            for node, name in partial.items():
                self.exchanges += self.weight
                merge = self.operation(node.attr, node.dtype, ["a", "b"], self.vectors)
                self.line(f"ACROSS({node.dtype}, {targets[node]}, {name}, {merge});")
        if synchronize:
            self.line("SYNC();")

    def nest(self, indices: Sequence[Node], targets: dict[Node, str], parallel: bool) -> None:
        roots = [root for node in targets for root in schedule.body(node)]
        self.block(schedule.outside(roots, indices) if indices else roots)
        if not indices:
            for node, name in targets.items():
                self.finish(node, name)
            return
        index, extent = indices[0], indices[0].attr[0]
        names = dict(self.names)
        self.count += 1
        names[index] = i = f"i_{self.count}"
        if len(indices) > 1 or not parallel:
            with self.scope(f"REPEAT({i}, {extent})", names, extent):
                self.nest(indices[1:], targets, parallel)
            return
        if self.vectors:
            self.in_vectors.add(i)
        blocked = {
            name: self.declare(
                node.dtype, self.value(neutral("add", node.dtype), self.vectors), self.vectors
            )
            for node, name in targets.items()
            if node.attr == "add" and node.dtype == "f32" and extent > _LONGEST_SUM
        }
        self.parallel, self.extent = index, extent
        self.by_reciprocal = _by_reciprocal(list(targets), index)
        with self.scope(f"PARALLEL({i}, {extent})", names):
            self.line(f"INDEX({i}, {extent});")
            self.nest((), {node: blocked.get(name, name) for node, name in targets.items()}, False)
            for whole, part in blocked.items():
                self.line(
                    f"if (turn % 64 == 63) {{ {whole} += {part}; {part} = decltype({part})(); }}"
                )
        self.line("END_PARALLEL;")
        for whole, part in blocked.items():
            self.line(f"{whole} += {part};")
        self.parallel, self.extent, self.by_reciprocal = None, 1, set()

    def finish(self, node: Node, name: str) -> None:
        """What one iteration does to the array or the running total `name`."""
        self.work[self.extent] += self.weight * max(1, len(node.args) // 2)
        if node.op == "reduce":
            vector = name in self.in_vectors
            term = self.value(node.args[0], vector)
            if vector and node.bound[-1] is self.parallel and self.is_vector(self.parallel):
                term = (
                    f"m::select(fresh, {term}, {self.value(neutral(node.attr, node.dtype), True)})"
                )
            self.line(f"{name} = {self.operation(node.attr, node.dtype, [name, term], vector)};")
            return
        for where, x in zip(node.args[1::2], node.args[2::2], strict=True):
            if self.is_vector(where):
                self.line(f"store<W>({name}, {self.address(where)}, {self.value(x, True)});")
            else:
                self.line(f"{name}[{self.name(where)}] = {self.name(x)};")


def _by_reciprocal(loops: Sequence[Node], index: Node) -> set[Node]:
    """Divisions by one number throughout a loop, whose last bit can only blur a sum."""
    body = schedule.inside([x for loop in loops for x in schedule.body(loop)], [index])
    sharp = [x for x in (*loops, *body) if x.op in _SHARP or x.dtype[0] != "f"]
    sharp = [x for x in sharp if not _tests_nan_or_sign(x)]
    exact = set(schedule.inside([arg for x in sharp for arg in x.args], [index]))
    divisions = (x for x in body if x.op == "divide" and index not in x.args[1].free)
    return {x for x in divisions if x.dtype[0] == "f" and x not in exact}


def _tests_nan_or_sign(x: Node) -> bool:
    return x.op in scalar.COMPARISONS and (
        x.args[1] is x.args[0] or x.args[1].attr == 0 == len(x.args[1].args)
    )


def _contents(loops: Sequence[Node]) -> list[Node]:
    """The nodes inside these loops, at any depth."""
    nodes = [x for loop in loops for x in schedule.inside(schedule.body(loop), loop.bound)]
    inner = [x for x in nodes if x.bound]
    return nodes + _contents(inner) if inner else nodes
