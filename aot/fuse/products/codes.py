"""Quantized weights: values that are computed from small integer codes."""

from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Cast, Const, Expr, Load, Round
from aot.ir.kernel import Kernel
from aot.ir.node import Node, find, rewrite
from aot.ir.ops import Op
from aot.ir.reduce import Component
from aot.ir.tensor import Computed
from aot.passes.narrow import narrow_float_of

# bfloat16 and float16 both hold every whole number up to this.
_MOST_EXACT = 256
# How many ops back from a value its codes are looked for.
_DEPTH = 16


def is_dequantized(value: Expr, depth: int = _DEPTH) -> bool:
    """Whether a tensor's body comes from bytes in memory, which are cheaper to read than it is."""
    for access in find(Load, value):
        if isinstance(source := access.tensor, Computed) and not isinstance(source.body, Component):
            if depth and is_dequantized(source.body, depth - 1):
                return True
        elif source.dtype.itemsize == 1 and source.dtype is not DType.bool:
            return True
    return False


def without_exact_roundings(kernel: Kernel) -> Kernel:
    """Drops the roundings to 16 bits that change nothing: of codes, and of what is narrow."""

    def rule(node: Node) -> Node:
        if isinstance(node, Round) and node.precision.itemsize == 2:
            bounds = _whole_number_bounds(node.operand, _DEPTH)
            is_code = bounds and max(map(abs, bounds)) <= _MOST_EXACT
            if is_code or narrow_float_of(node.operand) is node.precision:
                return node.operand
        return node

    return rewrite(kernel, rule)


def _whole_number_bounds(value: Expr, depth: int) -> tuple[float, float] | None:
    match value:
        case Const(_, number) if float(number).is_integer():
            return number, number
        case Cast(DType.float32, code) if code.dtype in (DType.uint8, DType.int8):
            return code.dtype.lowest, code.dtype.highest
        case Apply(DType.float32, Op.ADD | Op.SUB | Op.SELECT as op, (*_, a, b)) if depth:
            left, right = (_whole_number_bounds(x, depth - 1) for x in (a, b))
            if left and right and op is Op.SELECT:
                return min(left[0], right[0]), max(left[1], right[1])
            if left and right:
                low, high = right if op is Op.ADD else (-right[1], -right[0])
                return left[0] + low, left[1] + high
    return None
