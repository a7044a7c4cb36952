"""Quantized weights: values that are computed from small integer codes."""

from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Cast, Const, Expr, Load, Round, apply, cast, select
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
_LARGEST_SCALE = 2.0**100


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
        if not (isinstance(node, Round) and node.precision.itemsize == 2):
            return node
        is_exact = _is_code(node.operand) or narrow_float_of(node.operand) is node.precision
        return node.operand if is_exact else node

    return rewrite(kernel, rule)


def with_fewer_float_steps(operand: Expr) -> Expr:
    """A factor of a product, with its codes scaled in fewer steps. Only its zeros' signs change."""

    def rule(node: Node) -> Node:
        match node:
            case Apply(DType.float32, Op.SUB, (Cast(_, code), Const(_, offset))) if _is_code(node):
                return cast(_widened(code) - int(offset), node.dtype)
            case Round(_, Apply(DType.float32, Op.MUL, pair), DType.bfloat16):
                for code, scale in (pair, pair[::-1]):
                    if _is_code(code) and narrow_float_of(scale) is DType.bfloat16:
                        return _rounded_product(code, scale)
        return node

    return rewrite(operand, rule)


def _widened(code: Expr) -> Expr:
    """As int32. The halves of a byte then share one widening."""
    match code:
        case Apply(DType.uint8, Op.SELECT, (condition, *choices)):
            return select(condition, *map(_widened, choices))
        case Apply(DType.uint8, Op.AND, (bits, Const(_, mask))):
            return _widened(bits) & int(mask)
        case Apply(DType.uint8, Op.SHR, (bits, Const(_, places))) if places < 8:
            return _widened(bits) >> int(places)
    return cast(code, DType.int32)


def _rounded_product(code: Expr, scale: Expr) -> Expr:
    """Adding 2 ** 16 times the product drops the bits that bfloat16 lacks, with ties to even.

    Both multiples of the scale are exact. A scale that they could overflow leaves it unrounded.
    """
    large = select(abs(scale) < _LARGEST_SCALE, scale * 2.0**16, 0)
    return apply(Op.FMA, code, -large, code * (scale + large))


def _is_code(value: Expr) -> bool:
    bounds = _whole_number_bounds(value, _DEPTH)
    return bool(bounds and max(map(abs, bounds)) <= _MOST_EXACT)


def _whole_number_bounds(value: Expr, depth: int) -> tuple[float, float] | None:
    match value:
        case Const(_, number) if abs(number) <= _MOST_EXACT and float(number).is_integer():
            return number, number
        case Cast(DType.float32 | DType.int32, code) if code.dtype in (DType.uint8, DType.int8):
            return code.dtype.lowest, code.dtype.highest
        case Cast(DType.float32, code) if code.dtype is DType.int32:
            return _whole_number_bounds(code, depth)
        case Apply(DType.int32, Op.AND | Op.SHR, (bits, Const(_, number))) if depth and number >= 0:
            bounds = _whole_number_bounds(bits, depth - 1)
            return (0, bounds[1]) if bounds and bounds[0] >= 0 else None
        case Apply(DType.float32 | DType.int32, Op.ADD | Op.SUB | Op.SELECT as op, (*_, a, b)) if (
            depth
        ):
            left, right = (_whole_number_bounds(x, depth - 1) for x in (a, b))
            if left and right and op is Op.SELECT:
                return min(left[0], right[0]), max(left[1], right[1])
            if left and right:
                low, high = right if op is Op.ADD else (-right[1], -right[0])
                return left[0] + low, left[1] + high
    return None
