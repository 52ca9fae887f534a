"""From one chain's step to the body of its kernel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from jmcmc.engines.fused import packs, scalar
from jmcmc.engines.fused.emit import Emitter
from jmcmc.engines.fused.read import read
from jmcmc.engines.fused.scalar import DTYPES, Unsupported
from jmcmc.engines.fused.tensor import storage
from jmcmc.engines.fused.translate import Signature, Translator, Type


class Array(NamedTuple):
    """A flat array of one chain, under its name in the generated code."""

    name: str
    dtype: str
    size: int

    @property
    def bytes(self) -> int:
        return self.size * DTYPES[self.dtype].itemsize


class Input(NamedTuple):
    """An argument of the kernel, with its axes (but for those of length 1) in `order`."""

    array: Array
    argument: int
    order: tuple[int, ...]
    per_chain: bool


@dataclass(frozen=True, eq=False)
class Translation:
    functions: str
    body: str
    inputs: list[Input]
    outputs: list[Array]
    scratch: list[Array]
    common: list[Array]  # scratch to which all chains with the same data write the same values
    tables: list[np.ndarray]  # further arguments, which are constants of the step
    results: list[Type]
    work: dict[int, float]  # instructions a step, by the extent of the parallel loop they are in
    exchanges: float  # sums across lanes, a step
    largest_product: int  # multiplications in one operation on a matrix with two long axes
    pack: packs.Pack | None


def _types(arrays: Sequence[Any]) -> list[Type]:
    names = {dtype: name for name, dtype in DTYPES.items()}
    for array in arrays:
        if array.dtype not in names:
            raise Unsupported(f"numbers of type {array.dtype}")
    return [(array.shape, names[array.dtype]) for array in arrays]


def build(
    step: Callable[..., Any],
    shared: Sequence[jax.ShapeDtypeStruct],
    carry: Sequence[jax.ShapeDtypeStruct],
    record: Sequence[jax.ShapeDtypeStruct],
    capacity: int,
    chains: int,
    on_host: bool,
) -> Translation:
    """Translate `step(*shared, *carry, index) -> [*carry, *record]`."""
    signature = Signature(_types(shared), _types(carry), _types(record), capacity)
    block = read(step, [*shared, *carry, jax.ShapeDtypeStruct((), np.int32)])
    translator = Translator(signature, on_host)
    per_chain = range(1 + len(shared), 1 + len(shared) + len(carry))
    with scalar.new_graph():
        roots = translator.kernel(block)
        emitter = Emitter(roots, vectors=on_host)
        packed = packs.attempt(roots, per_chain, chains, emitter) if on_host else None
    emitter, pack = packed or (emitter, None)
    results = [*signature.carry, *(((capacity, *shape), t) for shape, t in signature.record)]
    return Translation(
        functions="\n".join(
            f"template <class Word> SUBROUTINE void {name}{text}"
            for text, name in emitter.functions.items()
        ),
        body="\n".join(emitter.lines),
        inputs=[
            Input(
                Array(name, x.dtype, x.size or 0),
                argument=x.attr[0],
                order=x.attr[1],
                per_chain=x.attr[0] in per_chain,
            )
            for x, name in emitter.inputs.items()
        ],
        outputs=[
            Array(f"out{k}", storage(t), math.prod(shape)) for k, (shape, t) in enumerate(results)
        ],
        scratch=[Array(name, x.dtype, x.size or 0) for name, x in emitter.arrays.items()],
        common=[Array(name, x.dtype, x.size or 0) for x, name in emitter.common.items()],
        tables=list(translator.tables.values()),
        results=results,
        work=emitter.work,
        exchanges=emitter.exchanges,
        pack=pack,
        largest_product=translator.largest_product,
    )
