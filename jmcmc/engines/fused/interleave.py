"""On the host, give each turn of a long loop several vectors, and work on them side by side.

One vector's work is a long chain of dependent instructions, and a processor looks too little ahead
to overlap it with the next. In a matrix product the vectors also share their loads.
"""

import re
from collections.abc import Sequence, Set

_MOST_VECTORS = 4
_FEWEST_INSTRUCTIONS = 12
_MOST_WASTE = 1.15
# Lines cost compile time. These limits are for one loop, and for all that a program may gain: from
# any loops, and from those of two vectors, which are many and gain less.
_MOST_LINES = 400
_MOST_ADDED, _MOST_ADDED_BY_SHORT = 2500, 700
# How many vectors a loop must take in a step to be worth more code.
_HOT = 16


def vectors_a_turn(vectors: int, runs: float, instructions: float, lines: int, added: int) -> int:
    """For a loop over so many vectors, which `runs` so often in a step and has such a body.

    Earlier loops have `added` lines. The last turn may have idle vectors.
    """
    if runs * vectors < _HOT or instructions < _FEWEST_INSTRUCTIONS:
        return 1
    spare = (_MOST_ADDED if vectors > 2 else _MOST_ADDED_BY_SHORT) - added
    return max(
        count
        for count in range(1, _MOST_VECTORS + 1)
        if (count - 1) * lines <= max(min(_MOST_LINES - lines, spare), 0)
        and vectors + -vectors % count <= _MOST_WASTE * vectors
    )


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
