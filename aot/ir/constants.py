"""Arithmetic on constants, with the bits that a kernel would give."""

import math
import operator
from collections.abc import Callable, Sequence

from aot.ir.dtypes import DType
from aot.ir.ops import Op

# Significant bits, the exponent of the smallest subnormal, and the largest finite value.
_FORMATS = {
    DType.float8_e4m3fn: (4, -9, 448.0),
    DType.float8_e5m2: (3, -16, 57344.0),
    DType.float16: (11, -24, 65504.0),
    DType.bfloat16: (8, -133, 255 * 2.0**120),
    DType.float32: (24, -149, (2**24 - 1) * 2.0**104),
}

# Done in float64 and rounded once more, each of these still gives float32's result.
_FOLDS: dict[Op, Callable[..., float]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.NEG: operator.neg,
    Op.ABS: abs,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.NOT: lambda value: not value if isinstance(value, bool) else ~value,
    Op.EQ: operator.eq,
    Op.NE: operator.ne,
    Op.LT: operator.lt,
    Op.LE: operator.le,
}


def convert(value: float, dtype: DType) -> float:
    """The dtype's value that a cast gives."""
    if dtype is DType.bool:
        return bool(value)
    if dtype.is_integer:
        whole = int(value) if math.isfinite(value) else int(dtype.lowest)
        return (whole - dtype.lowest) % (1 << dtype.bits) + dtype.lowest
    if dtype is DType.float64:
        return float(value)
    value = convert(value, DType.float32) if dtype.is_narrow_float else float(value)
    digits, smallest, largest = _FORMATS[dtype]
    if abs(value) < 2 * largest:
        step = 2.0 ** max(math.frexp(value)[1] - digits, smallest)
        value = math.copysign(round(value / step) * step, value)
    if abs(value) > largest:
        return math.nan if dtype is DType.float8_e4m3fn else math.copysign(math.inf, value)
    return value


def fold(op: Op, values: Sequence[float]) -> float | None:
    """The result before it is converted to its dtype, or None to leave it to the kernel."""
    if op is Op.DIV and isinstance(values[1], float) and values[1]:
        return values[0] / values[1]
    return _FOLDS[op](*values) if op in _FOLDS else None
