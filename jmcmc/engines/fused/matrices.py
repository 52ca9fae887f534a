"""On the host, reshaping a matrix, multiplying two and looking up a table go through memory.

Left lazy, the work under such an operation is repeated in loops of different shapes, and an index
that runs over several axes makes every load a gather. A GPU minds neither much.
"""

import functools
import itertools
import math
import operator

from jmcmc.engines.fused import algorithms, indexing
from jmcmc.engines.fused.read import Op
from jmcmc.engines.fused.tensor import (
    SMALL,
    WIDE,
    Shape,
    Tensor,
    blank,
    load,
    row_major,
    write,
)


def reshape(op: Op, x: Tensor) -> Tensor:
    """As `indexing.reshape`."""
    shape = op.shapes[0]
    if x.size <= WIDE or _cuts(shape) == _cuts(x.shape):
        return indexing.reshape(op, x)
    if _cuts(shape) > _cuts(x.shape):
        return indexing.reshape(op, x.reusable)
    array = write(blank(x.dtype, x.size), x, functools.partial(row_major, x.shape))
    return Tensor(shape, x.dtype, lambda index: load(array, row_major(shape, index), x.dtype))


def dot_general(op: Op, left: Tensor, right: Tensor) -> Tensor:
    """As `algorithms.dot_general`."""
    shape = op.shapes[0]
    reduced = tuple(left.shape[axis] for axis in op.attrs.get("lhs_contracting_dimensions", ()))
    long_axes = sum(extent > SMALL for extent in shape)
    if long_axes < 2 or math.prod(reduced) <= SMALL:
        return algorithms.dot_general(op, left, right)
    return algorithms.dot_general(op, left.stored_past(1), right.stored_past(1)).in_memory


def gather(op: Op, x: Tensor, starts: Tensor) -> Tensor:
    """As `indexing.gather`. A table that is read many times over is finished first."""
    reread = not x.small and math.prod(op.shapes[0]) >= 2 * x.size
    return indexing.gather(op, x.stored_past(1) if reread else x, starts)


def _cuts(shape: Shape) -> set[int]:
    """Where the axes divide the flat index."""
    return {1, *itertools.accumulate(shape, operator.mul)}
