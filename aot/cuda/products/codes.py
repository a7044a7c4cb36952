"""Dequantizing in registers, on four bytes or two 16-bit floats at a time.

A conversion from an integer has an eighth of the speed of other instructions. So each byte is laid
under the exponent at which a float counts whole numbers, and that float's origin is subtracted.
"""

import struct

from aot.cuda.nodes import Assembly
from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Cast, Const, Expr, Round, apply, cast, const, round_to
from aot.ir.node import replace, walk
from aot.ir.ops import Op

# From each of these on, as many floats again are 1 apart.
_ORIGINS = {DType.float32: 2**23, DType.float16: 1024, DType.bfloat16: 128}
_PAIRS = {DType.float16: "f16x2", DType.bfloat16: "bf16x2"}
_BYTES = (DType.uint8, DType.int8)


def with_quick_codes(value: Expr) -> Expr:
    """The same bits."""
    nodes = walk(value)
    if not any(isinstance(x, Cast) and x.operand.dtype in _BYTES for x in nodes):
        return value
    if isinstance(value, Cast) and value.dtype in _PAIRS:
        narrow = _in_pairs(round_to(value.operand, value.dtype), value.dtype)
        if narrow:
            return narrow
    codes = {x: _unpacked(x, DType.float32) for x in nodes if isinstance(x, Expr)}
    return replace(value, {x: quick for x, quick in codes.items() if quick})


def _in_pairs(value: Expr, dtype: DType) -> Expr | None:
    """A float32 that a 16-bit dtype holds exactly, computed in that dtype."""
    match value:
        case Cast(_, source) if source.dtype is dtype:
            return source
        case Const(_, number) if round_to(value, dtype) is value:
            return const(number, dtype)
        case Round(_, Apply(_, Op.ADD | Op.SUB | Op.MUL as op, operands), precision):
            left, right = (_in_pairs(x, dtype) for x in operands)
            if left and right and precision is dtype:
                return _unpacked(value.operand, dtype) or _paired(op, left, right)
    inner = value.operand if isinstance(value, Round) and value.precision is dtype else value
    if narrow := _unpacked(inner, dtype):
        return narrow
    # bfloat16 holds any byte, but has no room to count one from an origin.
    return cast(wide, dtype) if (wide := _unpacked(inner, DType.float32)) else None


def _paired(op: Op, left: Expr, right: Expr) -> Expr:
    """As a multiply-add, the one such instruction that every GPU has for both dtypes."""
    dtype = left.dtype
    constant = _doubled({Op.ADD: 1.0, Op.SUB: -1.0, Op.MUL: -0.0}[op], dtype)
    operands = "$1, $2, c" if op is Op.MUL else "$2, c, $1"
    text = f"{{ .reg .b32 c; mov.b32 c, {constant}; fma.rn.{_PAIRS[dtype]} $0, {operands}; }}"
    plain = cast(apply(op, *(cast(x, DType.float32) for x in (left, right))), dtype)
    return Assembly(dtype, text, "=r,r,r", 2, (left, right), plain)


def _code_of(value: Expr) -> tuple[Expr, int, int, float] | None:
    """The byte, shift, mask and zero, if the value is `((byte >> shift) & mask) - zero`."""
    zero = 0.0
    match value:
        case Apply(DType.float32, Op.SUB, (inner, Const(_, number))) if number in range(129):
            value, zero = inner, number
    if not (
        isinstance(value, Cast) and value.dtype is DType.float32 and value.operand.dtype in _BYTES
    ):
        return None
    byte, shift, mask = value.operand, 0, 0xFF
    match byte:
        case Apply(DType.uint8, Op.AND, (inner, Const(_, bits))):
            byte, mask = inner, int(bits)
    match byte:
        case Apply(DType.uint8, Op.SHR, (inner, Const(_, count))):
            byte, shift = inner, int(count)
    return byte, shift, mask & 0xFF >> shift, zero


def _unpacked(value: Expr, dtype: DType) -> Expr | None:
    if not (code := _code_of(value)) or code[2] >= _ORIGINS[dtype]:
        return None
    byte, shift, mask, zero = code
    flip = 0x80 * (byte.dtype is DType.int8)
    origin, results = _ORIGINS[dtype], dtype.itemsize
    lines = [f"shr.u32 w, ${results}, {shift}", f"and.b32 w, w, {mask * 0x01010101}"]
    lines.append(f"xor.b32 w, w, {flip * 0x01010101}")
    if dtype is DType.float32:
        for at in range(results):
            lines += [f"prmt.b32 c, w, 0x4B000000, {0x7540 + at}", f"mov.b32 ${at}, c"]
            offset = struct.pack(">f", origin + flip + zero).hex()
            lines.append(f"sub.rn.f32 ${at}, ${at}, 0f{offset}")
    else:
        lines += [f"mov.b32 one, {_doubled(1.0, dtype)}"]
        lines += [f"mov.b32 less, {_doubled(-(origin + flip + zero), dtype)}"]
        for at, selection in enumerate((0x5150, 0x5352)):
            lines.append(f"prmt.b32 c, w, {_doubled(origin, dtype)}, {selection}")
            lines.append(f"fma.rn.{_PAIRS[dtype]} ${at}, c, one, less")
    text = f"{{ .reg .b32 w, c, one, less; {'; '.join(lines)}; }}"
    outputs = ["=f" if dtype is DType.float32 else "=r"] * results
    return Assembly(dtype, text, ",".join([*outputs, "r"]), 4, (byte,), cast(value, dtype))


def _doubled(value: float, dtype: DType) -> str:
    """The bits of two 16-bit floats of that value."""
    packed = struct.pack(">e", value) if dtype is DType.float16 else struct.pack(">f", value)[:2]
    return f"0x{packed.hex() * 2}"
