"""Cheaper forms of a few operations. They are chosen for a whole tensor, so it rounds one way."""

from collections.abc import Mapping

from jmcmc.engines.fused.read import Op
from jmcmc.engines.fused.tensor import Tensor, constant_of


def simplified(op: Op, makers: Mapping[int, Op], values: Mapping[int, Tensor]) -> Op:
    """`op`, or a cheaper form of it. `makers` has the earlier operations, by their results."""

    def constant(number: int) -> float | None:
        node = constant_of(values[number])
        return node.attr if node else None

    def operands(number: int, name: str) -> list[int]:
        return makers[number].operands if number in makers and makers[number].name == name else []

    if op.name == "power" and op.dtypes[0][0] == "f":
        base, exponent = op.operands
        if (power := constant(exponent)) in (1, 2, 3):
            return op._replace(name=f"power_{power:.0f}", operands=[base])
    if op.name == "divide" and (terms := operands(op.operands[1], "add")):
        for one, other in (terms, terms[::-1]):
            argument = operands(other, "exponential")
            if argument and constant(one) == 1 == constant(op.operands[0]):
                return op._replace(name="logistic_of_negative", operands=argument)
    return op
