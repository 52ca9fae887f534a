"""Where rounding may differ from that of JAX's operations, taken one at a time.

An operation rounds as it is written, and the same way wherever it is emitted. So a value that is
computed twice has the same bits twice, and `t / t.max()` is 1 at the maximum. There are two
exceptions, for speed. Neither applies to a value that is compared or rounded:

- Arithmetic that only feeds a long sum, whose last bits depend on the order of its terms anyway,
  may fuse a product with an addition, and divide by way of a reciprocal.
- The scalar recurrence of a counted loop, which is computed once, may fuse them too.
"""

import math
from collections.abc import Iterable, Sequence

from jmcmc.engines.fused import control, scalar, schedule
from jmcmc.engines.fused.scalar import Node

# A small error in an operand of these stays small beside the operands.
_BENIGN = ("add", "subtract", "multiply", "muladd", "negate", "abs", "select", "divide")
_MOVES = ("load", "store", "accumulate", "while", "case", "result")
_STEPS = ("floor", "ceil", "rint", "round", "fmod", "bitcast", "cast", "maximum", "minimum")


def is_sum(node: Node) -> bool:
    """Whether `node` adds up floats in a loop."""
    return node.op == "reduce" and node.attr == "add" and node.dtype[0] == "f"


class Rounding:
    """What may round freely in the graph under `roots`."""

    def __init__(self, roots: Sequence[Node]) -> None:
        nodes = schedule.everything(roots)
        loops = [node for node in nodes if node.op == "while"]
        self._loop_of = {param: loop for loop in loops for param in loop.attr}
        nodes = [node for node in nodes if node.op not in _MOVES]
        self._near_decisions = self._near(x for node in nodes for x in _decided(node))
        self._near_edges = self._near(x for node in nodes for x in _sensitive_operands(node))
        counted = (loop for loop in loops if control.trip_count(loop) is not None)
        self.in_recurrences = {node for loop in counted for node in self._recurrence(loop)}

    def in_sums(self, loops: Sequence[Node]) -> set[Node]:
        """The nodes inside these fused loops that only feed their sums."""
        sums = {loop for loop in loops if is_sum(loop) and loop not in self._near_edges}
        if not sums:
            return set()
        bound = loops[0].bound
        body = schedule.inside([x for loop in loops for x in schedule.body(loop)], bound)
        exact = [x for loop in loops if loop not in sums for x in schedule.body(loop)]
        for node in body:
            exact += schedule.operands(node) if node.bound else _sensitive_operands(node)
        return set(body).difference(schedule.inside(exact, bound))

    def _recurrence(self, loop: Node) -> list[Node]:
        """The scalar additions in `loop` that no comparison in it needs, with their products."""
        body = schedule.inside(schedule.body(loop), loop.bound)
        within = set(body)
        exact = [
            x
            for node in schedule.everything(schedule.body(loop), loop.free)
            for x in _decided(node)
        ]
        seen = set(exact)
        for node in exact:
            new = {x for x in self._sources(node) if x.free - loop.free} - seen
            seen |= new
            exact += new
        carried: set[Node] = set()
        for node in body:  # Each comes after its operands.
            is_state = node.op == "param" and node.dtype[0] == "f" and node.size is None
            if is_state or not carried.isdisjoint(node.args):
                carried.add(node)
        found = []
        for node in carried - seen:
            # A difference may also end at the edge of a function's domain, as in sqrt(1 - a * b).
            near = self._near_edges if node.op == "subtract" else self._near_decisions
            if node.op in ("add", "subtract") and near.get(node) != 0:
                products = (x for x in node.args if x.op == "multiply" and x in within)
                found += [node, *products]
        return found

    def _near(self, operands: Iterable[Node]) -> dict[Node, int]:
        """The floats whose last bit reaches `operands`, as in `(t / t.max()).sum() >= len(t)`.

        Each has the number of additions of variables on the way, which is 0 or 1. A longer search
        would find every value, from the sampler's test of the log-density against a random number.
        """
        found = [(x, 0) for x in operands]
        seen = set(found)
        for node, additions in found:
            additions += node.op in ("add", "subtract") and all(x.op != "const" for x in node.args)
            if additions < 2 and node.dtype.startswith("f"):
                new = {(x, additions) for x in self._sources(node)} - seen
                seen |= new
                found += new
        return dict(sorted(found, key=lambda pair: -pair[1]))

    def _sources(self, node: Node) -> Sequence[Node]:
        """What `node` is computed from, through loops and branches too."""
        if node.op == "param":
            loop = self._loop_of[node]
            return loop.args[node.attr[1] : 2 * len(loop.attr) : len(loop.attr)]
        if node.op == "result" and node.args[0].op == "while":
            return [node.args[0].attr[node.attr]]
        if node.op == "result" and node.args[0].op == "case":
            return node.args[0].args[1 + node.attr :: node.args[0].attr]
        return node.args


def _sensitive_operands(node: Node) -> Sequence[Node]:
    if node.op in _BENIGN or is_sum(node):
        return node.args[1:] if node.op == "divide" else ()
    return _decided(node) if node.op in scalar.COMPARISONS else node.args


def _decided(node: Node) -> Sequence[Node]:
    """The floats that `node` compares or rounds, other than in a test for NaN or infinity."""
    if node.op in scalar.COMPARISONS:
        a, b = node.args
        if a is b or (b.op == "const" and math.isinf(b.attr)):
            return ()
    elif node.op not in _STEPS and (node.op != "reduce" or is_sum(node)):
        return ()
    return [x for x in node.args if x.dtype[0] == "f"]
