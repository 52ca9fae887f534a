"""Write the graph as C++ statements, for a prelude to complete.

The longest loop of each nest is parallel. On the host it advances a vector of elements at a time.
On a GPU the threads of one chain, its lanes, take turns, and everything outside such loops is
computed by each lane for itself.
"""

import math
from collections import defaultdict
from collections.abc import Sequence, Set

from jmcmc.engines.fused import control, interleave, rounding, scalar, schedule
from jmcmc.engines.fused.arithmetic import bits
from jmcmc.engines.fused.scalar import Node
from jmcmc.engines.fused.tensor import LONGEST_SUM, neutral
from jmcmc.engines.fused.writer import USUAL_TRIPS, VECTOR_BITS, Writer, literal

WARP = 32
_LONGEST_UNSTOPPABLE = 1000  # turns of a loop that does not look out for Ctrl-C
_BLOCK = 64  # turns of a long sum's loop, between two additions to its total
_LONGEST_COPY = 64  # On the host, a loop passes on longer arrays by swapping two pointers.


def tabulated(loop: Node) -> list[Node]:
    """The arrays that are worked out from shared data alone, before the loop over steps."""
    stores = (node for node in schedule.reads(loop) if node.op == "store")
    return [node for node in stores if node.args[0].op == "fill" and not node.args[0].attr]


class Emitter(Writer):
    def __init__(
        self, roots: Sequence[Node], vectors: bool, varying: Set[Node] = frozenset()
    ) -> None:
        """Emit `roots`, the first of which is the loop over steps.

        With `varying`, a vector holds several chains (see packs.py), and every loop is sequential.
        """
        super().__init__(varying)
        self.vectors = vectors
        self.arrays: dict[str, Node] = {}  # scratch memory, by name
        self.spare: defaultdict[tuple[str, int | None], list[str]] = defaultdict(list)
        self.common = {x: f"c{k}" for k, x in enumerate(tabulated(roots[0])) if x not in varying}
        self.results: dict[Node, list[str]] = {}
        self.exchanges = 0.0
        self.added_lines = 0  # by interleaving
        self.widest = 32  # bits, of the numbers in the parallel loop that is open
        self.rounding = rounding.Rounding(roots)
        self.relaxed = self.rounding.in_recurrences
        self.block(roots)

    def visible(self, nodes: Sequence[Node]) -> dict[Node, str]:
        """The names that the bodies of these loops may use."""
        return {read: self.names[read] for node in nodes for read in schedule.reads(node)}

    def accumulator(self, node: Node, vector: bool) -> str:
        return self.declare(node.dtype, self.value(neutral(node.attr, node.dtype), vector), vector)

    # Memory.

    def allocate(self, like: Node) -> str:
        if spare := self.spare[like.dtype, like.size]:
            return spare.pop()
        name = f"a{len(self.arrays)}"
        self.arrays[name] = like
        return name

    def assign(self, name: str, source: Node) -> None:
        if source.size is None:
            self.line(f"{name} = {self.value(source, name in self.in_vectors)};")
        elif source.op != "fill" or source.attr:
            self.work[source.size] += 2 * self.weight
            if source.op == "fill":
                self.line(f"FILL({name}, {literal(source.attr)}, {source.size});")
            else:
                self.line(f"COPY({name}, {self.name(source)}, {source.size});")

    def take(self, source: Node, dying: set[Node], vector: bool = False) -> str:
        """A variable or array to change, which starts as `source`: itself, if that is dying."""
        if source.size is None:
            return self.declare(source.dtype, self.value(source, vector), vector)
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
                case "hash":
                    self.results[node] = self.call(node)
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
        self.work[WARP] += 40 * self.weight * (places.size or 0) / WARP

    def while_(self, node: Node, dying: set[Node]) -> None:
        params, following = node.attr, schedule.body(node)
        names = self.results[node] = [
            self.take(x, dying, param in self.varying)
            for x, param in zip(schedule.changes(node), params, strict=True)
        ]
        test = names[0]
        if params[0] in self.varying:  # Chains that have finished wait for the rest.
            test = f"any({test})"
            following = [scalar.select(params[0], *x) for x in zip(following, params, strict=True)]
        visible = self.visible([node]) | dict(zip(params, names, strict=True))
        trips = control.trip_count(node)
        if trips is None or trips > _LONGEST_UNSTOPPABLE:
            test += " && GOING"
        with self.scope(f"while ({test})", visible, USUAL_TRIPS if trips is None else trips):
            temporary = self.block(following, params)
            moves = list(zip(names, following, strict=False))
            for name, x in moves:
                if self.names.get(x) in names and self.names[x] != name:  # about to be overwritten
                    self.names[x] = self.take(x, set(), self.is_vector(x))
                    temporary += [self.names[x]] * bool(x.size)
            sources = [self.names.get(x) for _, x in moves]
            for (name, x), source in zip(moves, sources, strict=True):
                spent = source in temporary and sources.count(source) == 1
                if self.vectors and spent and name in self.arrays and (x.size or 0) > _LONGEST_COPY:
                    self.line(f"swap({name}, {source});")
                elif source != name:
                    self.assign(name, x)
            self.release(temporary)

    def case(self, node: Node) -> None:
        selector, count, branches = self.name(node.args[0]), node.attr, len(node.bound)
        outcomes = [node.args[1 + k * count : 1 + (k + 1) * count] for k in range(branches)]
        names = [
            self.allocate(x)
            if x.size
            else self.declare(x.dtype, "{}", any(o[k] in self.varying for o in outcomes))
            for k, x in enumerate(outcomes[0])
        ]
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
            self.names[node] = self.accumulator(
                node, any(map(self.is_vector, (node, *schedule.reads(node))))
            )
        targets = {node: self.names[node] for node in nodes}
        synchronize = any(node.args[0].op != "output" for node in stores)
        contents = _contents(nodes)
        longest = max((x.bound[-1].attr[0] for x in contents if x.bound), default=0)
        if synchronize:
            self.line("SYNC();")
        if self.parallel or self.varying or not bound or bound[-1].attr[0] < longest:
            with self.scope("", self.visible(nodes)):
                self.whole_nest(bound, targets, parallel=False)
            return
        extent = bound[-1].attr[0]
        with self.scope("", self.visible(nodes)):
            if self.vectors:
                self.widest = max(32, *(bits(x.dtype) for x in (*nodes, *contents, *self.names)))
                self.line(f"constexpr int W = vector_width({extent}, {self.widest});")
                self.line(f"using Mask = Vector<i{self.widest}, W>;")
            partial = {x: self.accumulator(x, self.vectors) for x in sums}
            self.whole_nest(bound, targets | partial, parallel=True)
            for node, name in partial.items():
                self.exchanges += self.weight
                merge = self.operation(node.attr, node.dtype, ["a", "b"], self.vectors)
                self.line(f"ACROSS({node.dtype}, {targets[node]}, {name}, {merge});")
        if synchronize:
            self.line("SYNC();")

    def whole_nest(self, bound: Sequence[Node], targets: dict[Node, str], parallel: bool) -> None:
        """A long sum adds up a block of terms at a time, and carries each block's error along."""
        outer = self.relaxed, self.innermost
        if bound:
            self.relaxed, self.innermost = self.rounding.in_sums(list(targets)), bound[-1]
            self.relaxed |= self.rounding.in_recurrences
        longest = LONGEST_SUM if parallel and self.vectors else LONGEST_SUM // 8
        is_long = math.prod(index.attr[0] for index in bound) > longest
        parts = {
            node: self.accumulator(node, name in self.in_vectors)
            for node, name in targets.items()
            if is_long and rounding.is_sum(node)
        }
        ending = []
        if parts:
            turns = self.declare("u32", "0")
            carries = (f"carry({targets[node]}, {part});" for node, part in parts.items())
            ending = [f"if (++{turns} % {_BLOCK} == 0) {{", *carries, "}"]
        self.nest(bound, targets | parts, parallel, ending)
        for node, part in parts.items():
            self.line(f"{targets[node]} += {part};")
        self.relaxed, self.innermost = outer

    def nest(
        self, indices: Sequence[Node], targets: dict[Node, str], parallel: bool, ending: list[str]
    ) -> None:
        """`ending` has the last lines of the innermost loop."""
        roots = [root for node in targets for root in schedule.body(node)]
        self.block(schedule.outside(roots, indices) if indices else roots)
        if not indices:
            for node, name in targets.items():
                self.finish(node, name)
            self.lines += ending
            return
        index, extent = indices[0], indices[0].attr[0]
        names = dict(self.names)
        self.count += 1
        names[index] = i = f"i_{self.count}"
        if len(indices) > 1 or not parallel:
            with self.scope(f"REPEAT({i}, {extent})", names, extent):
                self.nest(indices[1:], targets, parallel, ending)
            return
        self.parallel_loop(index, names, targets, ending)

    def parallel_loop(
        self, index: Node, names: dict[Node, str], targets: dict[Node, str], ending: list[str]
    ) -> None:
        i, extent = names[index], index.attr[0]
        self.parallel, self.extent = index, extent
        start, outer, work = len(self.lines), set(self.in_vectors), self.work[extent]
        if self.vectors:
            self.in_vectors.add(i)
        with self.scope(f"PARALLEL({i}, {extent})", names):
            self.nest((), targets, False, ending)
        if self.vectors:  # The host's loop replaces the header, now that its body is known.
            body, own = self.lines[start + 1 :], self.in_vectors - outer
            vectors = -(-extent * self.widest // VECTOR_BITS)
            instructions = (self.work[extent] - work) / (self.weight or 1)
            count = interleave.vectors_a_turn(
                vectors, self.weight, instructions, len(body), self.added_lines
            )
            self.lines[start:] = interleave.loop(i, extent, body, own, count)
            self.added_lines += (count - 1) * len(body)
        self.line("END_PARALLEL;")
        self.parallel, self.extent = None, 1

    def finish(self, node: Node, name: str) -> None:
        """What one iteration does to the array or the running total `name`."""
        self.work[self.extent] += self.weight * max(1, len(node.args) // 2)
        if node.op == "reduce":
            vector = name in self.in_vectors
            term = self.value(node.args[0], vector)
            total = self.operation(node.attr, node.dtype, [name, term], vector)
            if factors := self.factors(node.args[0], vector):
                total = f"m::muladd({', '.join(factors)}, {name})"
            if vector and node.bound[-1] is self.parallel and self.is_vector(self.parallel):
                total = f"m::select(fresh, {total}, {name})"
            self.line(f"{name} = {total};")
            return
        for where, x in zip(node.args[1::2], node.args[2::2], strict=True):
            if self.is_vector(where) or node in self.varying:
                self.line(f"store<W>({name}, {self.address(where)}, {self.value(x, True)});")
            else:
                self.line(f"{name}[{self.name(where)}] = {self.name(x)};")


def _contents(loops: Sequence[Node]) -> list[Node]:
    """The nodes inside these loops, at any depth."""
    nodes = [x for loop in loops for x in schedule.inside(schedule.body(loop), loop.bound)]
    inner = [x for x in nodes if x.bound]
    return nodes + _contents(inner) if inner else nodes
