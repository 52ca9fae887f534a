"""Put nodes in order: hoist what a loop does not change, and fuse loops over the same index."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from jmcmc.engines.fused.scalar import Node

LOOPS = ("reduce", "store", "accumulate", "while")
_ALWAYS_KNOWN = ("const", "input", "output", "fill")


class Statement(NamedTuple):
    """One node, or several loops that run as one, and what has to exist before."""

    nodes: list[Node]
    needs: list[Node]


def _walk(
    roots: Iterable[Node], enter: Callable[[Node], bool], children: Callable[[Node], Sequence[Node]]
) -> tuple[list[Node], list[Node]]:
    """The nodes entered, each after its children, and the nodes where the walk stopped."""
    entered, edge, seen = [], [], set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            entered.append(node)
        elif node not in seen and node.op not in _ALWAYS_KNOWN:
            seen.add(node)
            if enter(node):
                stack.append((node, True))
                stack.extend((child, False) for child in reversed(children(node)))
            else:
                edge.append(node)
    return entered, edge


def everything(roots: Iterable[Node], around: frozenset[Node] | None = None) -> list[Node]:
    """The nodes under `roots`, inside loops and branches too, less those fixed by `around`."""
    return _walk(roots, lambda node: around is None or not node.free <= around, lambda n: n.args)[0]


def inside(roots: Iterable[Node], bound: Sequence[Node]) -> list[Node]:
    """The nodes under `roots` that depend on a variable in `bound`."""
    return _walk(roots, lambda node: not node.free.isdisjoint(bound), operands)[0]


def outside(roots: Iterable[Node], bound: Sequence[Node]) -> list[Node]:
    """The largest parts of `roots` that depend on no variable in `bound`."""
    return _walk(roots, lambda node: not node.free.isdisjoint(bound), operands)[1]


def changes(node: Node) -> Sequence[Node]:
    """The values that `node` starts from. It overwrites the arrays, or copies of them."""
    if node.op == "while":
        return node.args[: len(node.attr)]
    return node.args[:1] if node.op in ("store", "accumulate") else ()


def body(node: Node) -> Sequence[Node]:
    return node.args[len(changes(node)) :]


def reads(node: Node) -> list[Node]:
    """What the body of a loop takes from outside it."""
    if node.reads is None:
        node.reads = outside(body(node), node.bound)
    return node.reads


def operands(node: Node) -> Sequence[Node]:
    return [*changes(node), *reads(node)] if node.bound else node.args


def order(roots: Sequence[Node], known: Container[Node]) -> list[Statement]:
    """The statements that compute `roots` from the nodes `known`."""
    # What only a branch needs is left to the branch.
    pending, _ = _walk(
        roots, lambda n: n not in known, lambda n: n.args[:1] if n.op == "case" else operands(n)
    )
    here = set(pending)
    needs = {node: list(dict.fromkeys(operands(node))) for node in pending}

    def left_to_branch(node: Node) -> bool:
        source = node.args[0] if node.op == "result" else node
        return node not in known and node not in here and source not in here

    for case in [node for node in pending if node.op == "case"]:
        needs[case] = _walk(operands(case), left_to_branch, operands)[1]
        for result in needs[case]:
            if result not in needs and result not in known:  # Its siblings are computed here.
                needs[result] = [result.args[0]]
                pending.append(result)
    here.update(pending)
    readers = Counter(need for node in pending for need in needs[node] if need.size is not None)
    statements: list[Statement] = []

    def place(nodes: list[Node]) -> None:
        used = [need for node in nodes for need in needs[node]]
        statements.append(Statement(nodes, used))
        here.difference_update(nodes)
        for need in used:
            if need.size is not None:
                readers[need] -= 1

    def would_copy(node: Node) -> bool:
        return any(readers[x] > 1 for x in changes(node) if x.op not in _ALWAYS_KNOWN)

    while here:
        ready = []
        for node in pending:
            if here.isdisjoint(needs[node]):
                if node.op in LOOPS:
                    ready.append(node)
                else:
                    place([node])
        if ready:
            place(_next_loops([node for node in ready if not would_copy(node)] or ready, here))
        pending = [node for node in pending if node in here]
    return statements


def _next_loops(ready: list[Node], waiting: set[Node]) -> list[Node]:
    """Loops to run as one: if possible, those over an index that no other loop is waiting for."""
    groups: dict[tuple[Node, ...], list[Node]] = {}
    for node in ready:
        groups.setdefault(node.bound, []).append(node)
    wanted = Counter(node.bound for node in waiting if node.bound)
    return min(
        groups.values(),
        key=lambda group: (
            sum(index.attr[0] for index in group[0].bound)
            if wanted[group[0].bound] > len(group)
            else 0
        ),
    )
