"""Rough costs, in vector instructions for each element."""

from collections.abc import Iterable

from aot.ir.expr import Apply, Cast, Checked, Load, Round
from aot.ir.index import Indirect
from aot.ir.node import Node, find
from aot.ir.ops import MATH_FUNCTIONS, Op


def cost(node: Node) -> int:
    """Of the node alone, without its operands."""
    match node:
        case Apply(dtype, op):
            if op in MATH_FUNCTIONS or op is Op.REM or (op is Op.DIV and dtype.is_integer):
                return 20
            return 6 if op in (Op.DIV, Op.SQRT) else 1
        case Load(_, _, index):
            return 10 if find(Indirect, *index) else 2
        case Round():
            return 4
        case Cast() | Checked():
            return 1
    return 0


def total_cost(nodes: Iterable[Node]) -> int:
    return sum(map(cost, nodes))
