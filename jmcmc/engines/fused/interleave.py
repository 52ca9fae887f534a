"""On the host, give each turn of a long loop several vectors, and work on them side by side.

One vector's work is a long chain of dependent instructions, and a processor looks too little ahead
to overlap it with the next. In a matrix product the vectors also share their loads.
"""

import re
from collections.abc import Sequence, Set

from jmcmc.engines.fused.writer import VECTOR_BITS

_MOST_VECTORS = 4
_MOST_LINES = 400  # They cost compile time.
_FEWEST_INSTRUCTIONS = 12
_MOST_WASTE = 1.15


def vectors_a_turn(extent: int, bits: int, instructions: float, lines: int) -> int:
    """For a loop over `extent` numbers of so many bits. Its last turn may have idle vectors."""
    vectors = -(-extent * bits // VECTOR_BITS)
    worthwhile = [
        count
        for count in range(2, _MOST_VECTORS + 1)
        if count * lines <= _MOST_LINES and vectors + -vectors % count <= _MOST_WASTE * vectors
    ]
    return max(worthwhile, default=1) if instructions >= _FEWEST_INSTRUCTIONS else 1


def loop(index: str, extent: int, body: Sequence[str], own: Set[str], count: int) -> list[str]:
    """The loop, in which each line that uses a vector's `own` variables stands `count` times."""
    own = own | {"first", "fresh"}

    def of_vector(line: str, place: int) -> str:
        return re.sub(r"\w+", lambda word: word[0] + f"_{place}" * (word[0] in own), line)

    header = f"INDEX({index}, first, fresh, {extent}, {count}, "
    lines = [f"PARALLEL({extent}, {count}) {{", f"{header}0);"]
    lines += [of_vector(f"{header}{place});", place) for place in range(1, count)]
    for line in body:
        lines += dict.fromkeys([line, *(of_vector(line, place) for place in range(1, count))])
    return lines
