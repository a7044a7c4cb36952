"""Conversions of narrow floats, as arithmetic on their bits."""

from collections.abc import Sequence

from aot.cpu.nodes import Native
from aot.cpu.target import Target
from aot.ir.dtypes import DType, unsigned
from aot.ir.expr import Apply, Bitcast, Cast, Const, Expr, Load, Round, bitcast, cast, const, select
from aot.ir.index import Axis
from aot.ir.kernel import Store
from aot.ir.node import Node, walk
from aot.ir.ops import Op

_BITS = DType.uint32
_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000
# These keep a NaN's payload.
_MOVES = frozenset([Op.SELECT, Op.NEG, Op.ABS, Op.COPYSIGN])

# Bits of exponent and of fraction.
_FIELDS = {DType.float16: (5, 10), DType.float8_e5m2: (5, 2), DType.float8_e4m3fn: (4, 3)}


def widen(narrow: Expr, target: Target) -> Expr:
    dtype = narrow.dtype
    if dtype is DType.float16 and target.has_f16c:
        return Native(DType.float32, "from_float16", (narrow,))
    bits = cast(bitcast(narrow, unsigned(dtype.itemsize)), _BITS)
    if dtype is DType.bfloat16:
        return bitcast(bits << 16, DType.float32)
    exponent_bits, fraction_bits = _FIELDS[dtype]
    sign = 1 << dtype.bits - 1
    magnitude = bits & sign - 1
    moved = magnitude << 23 - fraction_bits
    # Multiplying rebiases the exponent, and normalizes a subnormal.
    finite = bitcast(moved, DType.float32) * 2.0 ** (128 - (1 << exponent_bits - 1))
    wide = select(magnitude >= _first_special(dtype), moved | _INFINITY, bitcast(finite, _BITS))
    return bitcast(wide | (bits & sign) << 32 - dtype.bits, DType.float32)


def narrow(wide: Expr, dtype: DType, target: Target, plain_nans: bool) -> Expr:
    """To nearest even. `plain_nans` promises that a NaN has no payload in its low half."""
    if dtype is DType.float16 and target.has_f16c:
        return Native(dtype, "to_float16", (wide,))
    bits = _bfloat16_bits(wide, plain_nans) >> 16 if dtype is DType.bfloat16 else _bits(wide, dtype)
    return bitcast(cast(bits, unsigned(dtype.itemsize)), dtype)


def round_like(wide: Expr, dtype: DType, target: Target, plain_nans: bool) -> Expr:
    if dtype is DType.bfloat16:
        return bitcast(_bfloat16_bits(wide, plain_nans) & 0xFFFF0000, DType.float32)
    return widen(narrow(wide, dtype, target, plain_nans), target)


def plain_nans(root: Node, vector: Axis | None) -> tuple[set[Node], set[Node]]:
    """The values whose NaNs have no payload in the low half, and those to clean for that.

    Arithmetic passes an operand's NaN on or makes a plain one, so this holds of all that comes
    from bfloat16, and spares its roundings a test. Values outside the vector loop clean for free.
    """
    plain: set[Node] = set()
    cleaned: set[Node] = set()
    nodes = walk(root)
    if vector is None or not any(isinstance(x, Expr) and x.dtype is DType.bfloat16 for x in nodes):
        return plain, cleaned
    seen = _given_bits_seen(nodes)
    for node in nodes:
        match node:
            case Cast(_, operand) if not operand.dtype.is_float or operand.dtype is DType.bfloat16:
                plain.add(node)
            case Const() | Round(_, _, DType.bfloat16):
                plain.add(node)
            case Apply(_, op, operands) if plain.issuperset(operands[op is Op.SELECT :]) and (
                op not in (Op.MIN, Op.MAX)
                or any(isinstance(x, Const) and x.value == x.value for x in operands)
            ):
                plain.add(node)
            case Expr(DType.float32) if vector not in node.free and node not in seen:
                plain.add(node)
                cleaned.add(node)
    return plain, cleaned


def _given_bits_seen(nodes: Sequence[Node]) -> set[Node]:
    """The loaded or viewed values whose very bits are read or stored: they may be packed data."""
    seen: set[Node] = set()
    for node in reversed(nodes):
        op = node.op if isinstance(node, Apply) else None
        if (
            isinstance(node, Bitcast | Store)
            or op is Op.COPYSIGN
            or (op in _MOVES and node in seen)
        ):
            seen.update(x for x in node.children if _is_moved(x))
    return seen


def _is_moved(node: Node) -> bool:
    return isinstance(node, Load | Bitcast) or (isinstance(node, Apply) and node.op in _MOVES)


def _first_special(dtype: DType) -> int:
    """The bits of infinity, or of NaN in the format that has no infinity."""
    exponent_bits, fraction_bits = _FIELDS[dtype]
    return 0x7F if dtype is DType.float8_e4m3fn else (1 << exponent_bits) - 1 << fraction_bits


def _rounded_off(bits: Expr, dropped: int) -> Expr:
    return bits + ((1 << dropped - 1) - 1) + (bits >> dropped & 1)


def _bfloat16_bits(wide: Expr, plain_nans: bool) -> Expr:
    rounded = _rounded_off(bitcast(wide, _BITS), 16)
    return rounded if plain_nans else select(wide.ne(wide), 0x7FC00000, rounded)


def _bits(wide: Expr, dtype: DType) -> Expr:
    exponent_bits, fraction_bits = _FIELDS[dtype]
    bias, dropped = (1 << exponent_bits - 1) - 1, 23 - fraction_bits
    bits = bitcast(wide, _BITS)
    size = bitcast(bits & _MAGNITUDE, DType.float32)
    normal = _rounded_off(bitcast(size, _BITS), dropped) - (127 - bias << 23) >> dropped
    # Adding a number whose last place is the smallest subnormal leaves the rounded count of those.
    anchor = const(2.0 ** (24 - bias - fraction_bits), DType.float32)
    subnormal = bitcast(size + anchor, _BITS) - bitcast(anchor, _BITS)
    special = _first_special(dtype)
    magnitude = select(
        size < 2.0 ** (1 - bias), subnormal, select(normal > special, special, normal)
    )
    magnitude = select(wide.ne(wide), (1 << dtype.bits - 1) - 1, magnitude)
    return magnitude | bits >> 31 << dtype.bits - 1
