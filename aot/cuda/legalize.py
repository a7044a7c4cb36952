"""Rewrites values into what the GPU has, and into cheaper forms where the numerics allow."""

import math
from typing import TypeVar

from aot.cuda import functions
from aot.cuda.nodes import Assembly, instruction
from aot.ir.dtypes import DType, signed
from aot.ir.expr import (
    Apply,
    Bitcast,
    Cast,
    Const,
    Expr,
    IndexValue,
    Leeway,
    Round,
    apply,
    bitcast,
    cast,
    const,
    index_value,
    same_index,
    select,
)
from aot.ir.index import axes_of
from aot.ir.node import Node, rewrite
from aot.ir.ops import Op
from aot.ir.reduce import Reduce, elementary
from aot.loops.tiles import Lane, Rarely, Shuffle
from aot.passes.precision import erf_argument

N = TypeVar("N", bound=Node)


def cheapened(root: N) -> N:
    """The same with each operation in the form that its leeway names."""

    def rule(node: Node) -> Node:
        match node:
            case Apply(_, _, _, Leeway.APPROXIMATE):
                return _approximate(node)
            case Apply(_, _, (dividend, divisor), Leeway.RECIPROCAL):
                return _by_reciprocal(dividend, divisor, exact=False)
            case Apply(_, Op.DIV, (dividend, divisor)) if _is_shared(node):
                return _by_reciprocal(dividend, divisor, exact=True)
        return node

    return rewrite(root, rule)


def _is_shared(division: Apply) -> bool:
    dividend, divisor = division.operands
    return division.dtype.is_float and len(axes_of(divisor)) < len(axes_of(dividend, divisor))


def _by_reciprocal(dividend: Expr, divisor: Expr, exact: bool) -> Expr:
    """Both are scaled first if the divisor is so far from 1 that a step could leave the range."""
    far = 2.0 ** (50 if divisor.dtype is DType.float32 else 500)
    tiny, huge = abs(divisor) < 1 / far, abs(divisor) > far
    scale = select(tiny, far, select(huge, 1 / far, const(1, divisor.dtype)))
    dividend, divisor = dividend * scale, divisor * scale
    quotient = dividend * (1 / divisor)
    if not exact:
        return quotient
    # One correction by the exact remainder rounds correctly, but loses infinities and -0.0.
    remainder = apply(Op.FMA, -divisor, quotient, dividend)
    corrected = apply(Op.FMA, remainder, 1 / divisor, quotient)
    return select(abs(corrected) > 0, corrected, quotient)


def _approximate(value: Apply) -> Expr:
    match value.op, value.operands:
        case Op.EXP, (x,):
            return functions.rough_exp(x, subnormals=True)
        case Op.ADD, _ if argument := erf_argument(value):
            return functions.one_plus_erf(argument)
        case Op.DIV, operands:
            return instruction("div.full.f32", *operands)
        case Op.SQRT, operands:
            return instruction("sqrt.approx.f32", *operands)
    return value


def expansion_beside_products(node: Node) -> Expr | None:
    """`expansion` for a kernel that arithmetic bounds. Others are slower this way."""
    if isinstance(node, Round) and node.precision is DType.bfloat16:
        # The conversion of a pair is the quicker one, and leaves the result in the high half.
        pair, plain = (node.operand, const(0, DType.float32)), Bitcast(DType.uint32, node)
        text = "cvt.rn.bf16x2.f32 $0, $1, $2;"
        return Bitcast(DType.float32, Assembly(DType.uint32, text, "=r,f,f", 1, pair, plain))
    return expansion(node)


def expansion(node: Node) -> Expr | None:
    """The value in other terms, where Triton's own operation is missing, differs or is slow."""
    match node:
        case Round(_, operand, precision):
            return Cast(DType.float32, Cast(precision, operand))
        case Cast(DType.float8_e4m3fn | DType.float8_e5m2 as narrow, operand):
            return bitcast(_to_float8(operand, narrow), narrow)
        case Cast(_, operand) if operand.dtype in _FLOAT8:
            return _from_float8(bitcast(operand, DType.uint8), operand.dtype)
        case Cast(dtype, operand) if operand.dtype.is_float and dtype.is_integer:
            # The GPU saturates; by way of a wider integer the value wraps, as in eager.
            if dtype.itemsize < 4 or dtype is DType.uint32:
                wider = DType.int32 if dtype.itemsize < 4 else DType.int64
                return Cast(dtype, Cast(wider, operand))
        case Apply(dtype, Op.NEG, (operand,)) if dtype.is_float:
            return operand * -1  # Triton's own is 0 - x, which loses the sign of zero
        case Apply(DType.float32, Op.ERF, (operand,)):
            return functions.erf(operand)
        case Const(dtype, value) if dtype in _FLOAT8:
            return bitcast(_to_float8(const(value, DType.float32), dtype), dtype)
        case Const(dtype, _) if dtype.is_narrow_float:
            return Cast(dtype, const(node.value, DType.float32))
        case Shuffle(_, operand, lane, (position,)):
            return _slice(operand, lane, position)
        case Rarely():
            return node.meaning
    return None


def _slice(tile: Expr, lane: Lane, position: int) -> Expr:
    """Triton cannot index a tile, so this joins the bits of one slice with zeros from the rest."""
    bits = bitcast(tile, signed(tile.dtype.itemsize)) if tile.dtype.is_float else tile
    alone = select(same_index(lane, position), bits, 0)
    (joined,) = Reduce((lane,), (alone,), elementary(Op.OR, bits.dtype)).components
    return bitcast(joined, tile.dtype)


def in_32_bits(place: Expr, depth: int = 6) -> Expr | None:
    """A float's whole part, clamped. The GPU's conversion saturates, as the clamp would."""
    match place:
        case Apply(_, Op.MIN | Op.MAX as op, operands) if depth:
            left, right = (in_32_bits(operand, depth - 1) for operand in operands)
            return apply(op, left, right) if left and right else None
        case Cast(_, operand) if operand.dtype in (DType.float32, DType.float64):
            return Cast(DType.int32, operand)
        case IndexValue(_, index):
            return index_value(index, DType.int32)
        case Const(_, value) if abs(value) < 2**31:
            return const(value, DType.int32)
    return None


# The bits of the mantissa, the exponent's bias, and the code of the least value that overflows.
_FLOAT8 = {DType.float8_e4m3fn: (3, 7, 0x7F), DType.float8_e5m2: (2, 15, 0x7C)}
_FLOAT8_NAN = 0x7F


def _to_float8(value: Expr, dtype: DType) -> Expr:
    mantissa, bias, overflow = _FLOAT8[dtype]
    dropped = 23 - mantissa
    magnitude = bitcast(abs(value), DType.int32)
    rebiased = magnitude - ((127 - bias) << 23)
    normal = (rebiased + ((1 << dropped - 1) - 1) + ((magnitude >> dropped) & 1)) >> dropped
    subnormal = cast(apply(Op.RINT, abs(value) * 2.0 ** (bias - 1 + mantissa)), DType.int32)
    code = select(abs(value) < 2.0 ** (1 - bias), subnormal, apply(Op.MIN, normal, overflow))
    sign = (bitcast(value, DType.int32) >> 24) & 0x80
    return cast(select(value.ne(value), _FLOAT8_NAN, code) | sign, DType.uint8)


def _from_float8(byte: Expr, dtype: DType) -> Expr:
    mantissa, bias, _ = _FLOAT8[dtype]
    code = cast(byte, DType.int32)
    # Laid into a float16, whose exponent is at least as wide, subnormals come out right too.
    half = ((code & 0x80) << 8) | ((code & 0x7F) << 10 - mantissa)
    value = cast(bitcast(cast(half, DType.int16), DType.float16), DType.float32)
    value *= 2.0 ** (15 - bias)
    if dtype is DType.float8_e5m2:
        return value
    return select((code & 0x7F).eq(_FLOAT8_NAN), math.nan, value)
