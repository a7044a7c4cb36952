"""Cheaper arithmetic: exact, or where `smooth_values` shows that a last bit cannot matter much."""

import math
from collections import Counter

from aot.fuse.precision import smooth_values
from aot.ir.expr import Apply, Const, Expr, apply, const, select
from aot.ir.index import Axis
from aot.ir.kernel import Kernel
from aot.ir.node import Node, rewrite, walk
from aot.ir.ops import Op

_TINY, _HUGE = 2.0**-100, 2.0**100


def with_exact_reciprocals(kernel: Kernel) -> Kernel:
    """Multiplies in place of each division by a power of two."""

    def rule(node: Node) -> Node:
        match node:
            case Apply(dtype, Op.DIV, (dividend, Const(_, by))) if dtype.is_float:
                if abs(math.frexp(by)[0]) == 0.5 and _TINY < abs(by) < _HUGE:
                    return dividend * (1 / by)
        return node

    return rewrite(kernel, rule)


def contractions(kernel: Kernel) -> dict[Node, Expr]:
    """Each sum that may become a fused multiply-add, with what it becomes."""
    smooth = smooth_values(kernel)
    uses = Counter(child for node in walk(kernel) for child in node.children)

    def is_product(node: Expr) -> bool:
        return isinstance(node, Apply) and node.op is Op.MUL and uses[node] == 1

    fused: dict[Node, Expr] = {}
    for node in walk(kernel):
        if (
            isinstance(node, Apply)
            and node.op in (Op.ADD, Op.SUB)
            and node.dtype.is_float
            and node in smooth
        ):
            left, right = node.operands
            subtracts = node.op is Op.SUB
            if subtracts and is_product(left) == is_product(right):
                continue  # equal products must still cancel exactly
            if isinstance(right, Apply) and is_product(right) and left is not right:
                a, b = right.operands
                fused[node] = apply(Op.FMA, -a if subtracts else a, b, left)
            elif isinstance(left, Apply) and is_product(left) and left is not right:
                fused[node] = apply(Op.FMA, *left.operands, -right if subtracts else right)
    return fused


def reciprocals(kernel: Kernel, loop: Axis) -> dict[Node, Expr]:
    """Each division that may multiply by a reciprocal found outside the loop, likewise."""
    smooth = smooth_values(kernel)
    products: dict[Node, Expr] = {}
    for node in walk(kernel):
        if isinstance(node, Apply) and node.op is Op.DIV and node.dtype.is_float and node in smooth:
            dividend, divisor = node.operands
            if loop in dividend.free and loop not in divisor.free:
                products[node] = _times_reciprocal(dividend, divisor)
    return products


def _times_reciprocal(dividend: Expr, divisor: Expr) -> Expr:
    if isinstance(divisor, Const) and _TINY < abs(divisor.value) < _HUGE:
        return dividend * (1 / divisor)
    # The reciprocal of an extreme divisor would overflow or lose bits, so both sides are scaled.
    size = abs(divisor)
    scale = select(size < _TINY, 2.0**64, select(size > _HUGE, 2.0**-64, const(1, divisor.dtype)))
    return dividend * scale * (1 / (divisor * scale))
