"""Keep the generators of `jax.random` as functions. Inlined, they are most of some programs."""

from collections.abc import Sequence

from jmcmc.engines.fused.read import Op
from jmcmc.engines.fused.scalar import Node, make
from jmcmc.engines.fused.tensor import Indices, Tensor
from jmcmc.engines.fused.writer import INFIX

_SHORTEST = 100
_OPERATORS = {name: INFIX[name] for name in ("add", "multiply", "and", "or", "xor")}
_SHIFTS = {"shift_left": "<<", "shift_right_logical": ">>"}


def definition(call: Op, args: Sequence[Tensor]) -> str | None:
    """The parameters and body in C++, if `call` is long and only mixes 32-bit words elementwise."""
    block = call.regions[0]
    if (
        len(block.ops) < _SHORTEST
        or {x.dtype for x in args} != {"u32"}
        or len(set(call.shapes)) != 1
    ):
        return None
    if any(len(x.shape) not in (0, len(call.shapes[0])) for x in args):
        return None
    names: dict[int, str | int] = {number: f"x{k}" for k, number in enumerate(block.params)}
    lines: list[str] = []
    for op in block.ops:
        operands = [names[number] for number in op.operands]
        axes = op.attrs.get("broadcast_dimensions")
        amount = operands[-1] if operands else None
        if op.dtypes != ["u32"]:
            return None
        if op.name == "constant" and op.attrs["value"].size == 1:
            names[op.results[0]] = int(op.attrs["value"].flat[0])
        elif axes is not None and axes in ((), tuple(range(len(call.shapes[0])))):
            names[op.results[0]] = operands[0]
        elif op.name in _OPERATORS or (op.name in _SHIFTS and amount in range(32)):
            a, b = (x if isinstance(x, str) else f"(Word() + {x}u)" for x in operands)
            names[op.results[0]] = name = f"t{len(lines)}"
            lines.append(f"Word {name} = {a} {(_OPERATORS | _SHIFTS)[op.name]} {b};")
        else:
            return None
    lines += [f"y{k} = Word() + {names[number]};" for k, number in enumerate(block.returns)]
    inputs = [f"Word x{k}" for k in range(len(block.params))]
    outputs = [f"Word& y{k}" for k in range(len(block.returns))]
    return "\n".join([f"({', '.join(inputs + outputs)}) {{", *lines, "}"])


def call(op: Op, args: Sequence[Tensor]) -> list[Tensor]:
    text = definition(op, args)

    def result(k: int) -> Tensor:
        def element(index: Indices) -> Node:
            words = [
                x[tuple(i if n > 1 else 0 for i, n in zip(index, x.shape, strict=False))]
                for x in args
            ]
            return make("result", "u32", [make("hash", "u32", words, (text, len(op.shapes)))], k)

        return Tensor(op.shapes[0], "u32", element)

    return [result(k) for k in range(len(op.shapes))]
