"""Sequential loops and branches over tensors: small ones cross as scalars, others as arrays."""

import itertools
from collections.abc import Callable, Iterable, Sequence

from jmcmc.engines.fused import scalar
from jmcmc.engines.fused.scalar import Index, Node, apply, const, make
from jmcmc.engines.fused.tensor import (
    SMALL,
    Tensor,
    from_array,
    from_elements,
    from_node,
    to_array,
)

Tensors = Sequence[Tensor]


def _flatten(tensors: Tensors) -> list[Node]:
    return [node for t in tensors for node in (t.elements() if t.small else [to_array(t)])]


def _unflatten(like: Tensors, nodes: Iterable[Node]) -> list[Tensor]:
    rest = iter(nodes)
    return [
        from_elements(t.shape, t.dtype, list(itertools.islice(rest, t.size)))
        if t.small
        else from_array(t.shape, t.dtype, next(rest))
        for t in like
    ]


def _results(node: Node, like: Sequence[Node]) -> list[Node]:
    return [make("result", x.dtype, [node], k, size=x.size) for k, x in enumerate(like)]


def loop(
    start: Tensors,
    condition: Callable[[Tensors], Node],
    body: Callable[[Tensors], tuple[Tensors, Sequence[Node]]],
    inside: Sequence[Node] = (),
) -> tuple[list[Tensor], Node]:
    """Repeat `body`, which gives the next values and any stores to outputs, while `condition`.

    Returns the last values, and the loop. Its first variable says whether to go on.
    """
    region = scalar.region()
    first = _flatten(start)
    first.insert(0, condition(_unflatten(start, first)))
    params = [
        make("param", x.dtype, attr=(region, k), inside=[region], size=x.size)
        for k, x in enumerate(first)
    ]
    values, stores = body(_unflatten(start, params[1:]))
    following = _flatten(values)
    following.insert(0, condition(_unflatten(start, following)))
    args = *first, *following, *stores
    node = make("while", "", args, tuple(params), bound=(region,), inside=inside)
    return _unflatten(start, _results(node, first)[1:]), node


def repeat(count: int, start: Tensors, body: Callable[[Index, Tensors], Tensors]) -> Tensors:
    """Apply `body` for each index below `count`, in order."""
    if count == 0 or (count <= SMALL and all(tensor.small for tensor in start)):
        for index in range(count):
            start = [tensor.computed for tensor in body(index, start)]
        return start

    def advance(values: Tensors) -> tuple[Tensors, Sequence[Node]]:
        counter = values[0][()]
        rest = body(scalar.bounded(counter, 0, count - 1), values[1:])
        return [from_node(counter + 1), *rest], ()

    counter = from_node(const(0, "i32"))
    return loop([counter, *start], lambda values: apply("lt", values[0][()], count), advance)[0][1:]


def branch(selector: Node, branches: Sequence[Callable[[Node], Tensors]]) -> Tensors:
    """Run one branch, the last if `selector` is out of range. Each is given its region."""
    regions = tuple(scalar.region() for _ in branches)
    outcomes = [run(region) for run, region in zip(branches, regions, strict=True)]
    flat = [_flatten(outcome) for outcome in outcomes]
    node = make("case", "", (selector, *itertools.chain(*flat)), len(flat[0]), bound=regions)
    return _unflatten(outcomes[0], _results(node, flat[0]))


def trip_count(node: Node) -> int | None:
    """How often a loop runs, if it counts up by one between two constants."""
    params = node.attr
    test = node.args[len(params)]
    if test.op == "lt" and test.args[0].op == "add" and test.args[1].op == "const":
        counter, step = test.args[0].args
        if counter in params and step.attr == 1:
            start = node.args[params.index(counter)]
            return max(0, int(test.args[1].attr - start.attr)) if start.op == "const" else None
    return None
