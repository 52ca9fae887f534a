"""On the host, a small model has no long loops to fill a vector. Then chains fill it instead."""

from collections import defaultdict
from collections.abc import Container, Sequence
from typing import NamedTuple

from jmcmc.engines.fused.arithmetic import bits
from jmcmc.engines.fused.emit import Emitter, tabulated
from jmcmc.engines.fused.scalar import Node
from jmcmc.engines.fused.tensor import LONGEST_SUM
from jmcmc.engines.fused.writer import VECTOR_BITS

# Packs can leave cores idle, so there must be several, and each core must get twice as much done.
FEWEST_CHAINS, GAIN = 16, 2
_CACHED_ELEMENTS = 2**17


class Pack(NamedTuple):
    width: int  # chains in a vector
    bits: int  # of the widest type in one
    chains: int  # that share their data, so that `vmap` does not mix data sets in a vector


def attempt(
    roots: Sequence[Node], per_chain: Container[int], chains: int, single: Emitter
) -> tuple[Emitter, Pack] | None:
    """Code for several chains at once, if that is worth it.

    The number of cores plays no part, so that it cannot change the results.
    """
    width = min(16, max(4, 2 ** (chains.bit_length() - 3)))
    alone = sum(work * -(-extent // 16) for extent, work in single.work.items())
    affordable = (alone + 8 * single.exchanges) * width / GAIN
    if (
        chains < FEWEST_CHAINS
        or sum(work * extent for extent, work in single.work.items()) > affordable
        or max(single.work) > LONGEST_SUM
        or width * sum(x.size or 0 for x in single.arrays.values()) > _CACHED_ELEMENTS
    ):
        return None
    varying = _varying(roots, per_chain)
    if not varying:
        return None
    packed = Emitter(roots, vectors=True, varying=varying)
    if sum(work * extent for extent, work in packed.work.items()) > affordable:
        return None
    widest = max(32, *(bits(node.dtype) for node in varying if node.dtype))
    return packed, Pack(min(width, VECTOR_BITS // widest), widest, chains)


def _varying(roots: Sequence[Node], per_chain: Container[int]) -> set[Node] | None:
    """The nodes that differ between chains, or None if the chains would have to part ways."""
    nodes, seen = list(roots), set(roots)
    affects = defaultdict(list)
    for node in nodes:
        parts = node.args
        if node.op == "while":
            params = node.attr
            for k, param in enumerate(params):
                for source in (node.args[k], node.args[len(params) + k], params[0]):
                    affects[source].append(param)
            parts += params
        elif node.op == "result" and node.args[0].op != "hash":
            control, k = node.args[0], node.attr
            is_loop = control.op == "while"
            for source in [control.attr[k]] if is_loop else control.args[1 + k :: control.attr]:
                affects[source].append(node)
        elif node.op != "case":
            for source in parts:
                affects[source].append(node)
        for part in parts:
            if part not in seen:
                seen.add(part)
                nodes.append(part)
    common = tabulated(roots[0])
    found = [
        node
        for node in nodes
        if (node.op == "input" and node.attr[0] in per_chain)
        or (node.size and node.op not in ("input", "fill") and node not in common)
    ]
    varying = set(found)
    for node in found:
        new = set(affects[node]) - varying
        varying |= new
        found += new
    for node in nodes:
        if node.op == "case" and node.args[0] in varying:
            return None
        if node.op == "while" and node.attr[0] in varying and any(x.size for x in node.attr):
            return None
    return varying
