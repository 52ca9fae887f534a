"""Read a JAX function as plain lists of StableHLO operations.

StableHLO is versioned, and in it JAX has already expanded derivatives, random generators and
special functions into a small set of operations.
"""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import stablehlo

from jmcmc.engines.fused.scalar import DTYPES, Unsupported

# A platform that JAX does not know gets the plain rules, with no vendor's library.
PLAIN_PLATFORM = "jmcmc"
_MOST_EMBEDDED = "jax_embedded_constants_max_bytes"
_setting = threading.RLock()


class Op(NamedTuple):
    """One operation. Values are numbered, and a call has its callee as its one region."""

    name: str
    operands: list[int]
    results: list[int]
    shapes: list[tuple[int, ...]]
    dtypes: list[str]
    attrs: dict[str, Any]
    regions: list["Region"]


class Region(NamedTuple):
    params: list[int]
    ops: list[Op]
    returns: list[int]


def read(function: Callable[..., Any], args: Sequence[jax.ShapeDtypeStruct]) -> Region:
    """The program of a function from arrays to a list of arrays."""
    traced = jax.jit(function, keep_unused=True).trace(*args)
    if traced.jaxpr.effects:
        raise Unsupported("a callback or another side effect")
    try:
        with _constants_embedded():
            module = traced.lower(lowering_platforms=(PLAIN_PLATFORM,)).compiler_ir("stablehlo")
    except (NotImplementedError, ValueError) as error:
        primitive = re.search(r"primitive '(\w+)'", str(error))
        raise Unsupported(primitive[1] if primitive else "a callback") from error
    with module.context:
        _register_passes()
        expand = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
        passmanager.PassManager.parse(expand).run(module.operation)
        return _Reader(module).function("main")


@contextlib.contextmanager
def _constants_embedded() -> Iterator[None]:
    """JAX 0.12 would turn constants of over 1 KiB into arguments that nobody passes."""
    with _setting:
        usual = jax.config.values[_MOST_EMBEDDED]
        jax.config.update(_MOST_EMBEDDED, -1)
        try:
            yield
        finally:
            jax.config.update(_MOST_EMBEDDED, usual)


_register_passes = functools.cache(stablehlo.register_stablehlo_passes)


class _Reader:
    def __init__(self, module: ir.Module) -> None:
        self.symbols = ir.SymbolTable(module.operation)
        self.numbers: dict[ir.Value, int] = {}
        self.function = functools.cache(lambda name: self.block(self.symbols[name].regions[0]))
        self.type = functools.cache(_type)
        self.attribute = functools.cache(_attribute)

    def number(self, values: Any) -> list[int]:
        return [self.numbers.setdefault(value, len(self.numbers)) for value in values]

    def block(self, region: ir.Region) -> Region:
        block = region.blocks[0]
        params = self.number(block.arguments)
        *ops, last = (self.op(view.operation) for view in block.operations)
        return Region(params, ops, last.operands)

    def op(self, op: ir.Operation) -> Op:
        name = op.name.partition(".")[2]
        attrs: dict[str, Any] = {}
        for named in map(op.attributes.__getitem__, range(len(op.attributes))):
            value = self.attribute(named.attr)
            attrs.update(value if isinstance(value, dict) else {named.name: value})
        regions = [self.block(region) for region in op.regions]
        if name in ("call", "composite"):
            callee = ir.FlatSymbolRefAttr(
                op.attributes["callee" if name == "call" else "decomposition"]
            )
            name, regions = "call", [self.function(callee.value)]
        elif name == "custom_call":
            name = ir.StringAttr(op.attributes["call_target_name"]).value
        types = [self.type(result.type) for result in op.results]
        shapes, dtypes = [shape for shape, _ in types], [dtype for _, dtype in types]
        operands, results = self.number(op.operands), self.number(op.results)
        return Op(name, operands, results, shapes, dtypes, attrs, regions)


def _type(type_: ir.Type) -> tuple[tuple[int, ...], str]:
    if not isinstance(type_, ir.RankedTensorType):
        raise Unsupported(f"values of type {type_}")
    element = str(type_.element_type)
    dtype = "bool" if element == "i1" else element.replace("ui", "u")
    if dtype not in DTYPES:
        raise Unsupported(f"numbers of type {element}")
    return tuple(type_.shape), dtype


def _attribute(attribute: ir.Attribute) -> Any:
    """An array, number, tuple or word; or a dict, for a record of dimension numbers."""
    if isinstance(attribute, ir.DenseElementsAttr):
        array = np.asarray(attribute)
        return np.array(array.flat[0] if attribute.is_splat else array)
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr):
        return attribute.value
    if isinstance(attribute, ir.DenseI64ArrayAttr):
        return tuple(attribute)
    text = str(attribute)
    if text.startswith("#stablehlo."):
        fields = re.findall(r"(\w+) = (\[[^\]]*\]|\d+)", text)
        return {name: tuple(map(int, re.findall(r"\d+", value))) for name, value in fields}
    return text.removesuffix(">").rpartition(" ")[2]
