"""C++ for dtypes and constants."""

import math

from aot.ir.dtypes import DType, Kind, unsigned
from aot.ir.expr import Const


def element_type(dtype: DType) -> str:
    """The type of an element in memory. Narrow floats and booleans are their bits."""
    if dtype.is_float and not dtype.is_narrow_float:
        return "float" if dtype is DType.float32 else "double"
    return f"{dtype if dtype.is_integer else unsigned(dtype.itemsize)}_t"


def vector_type(dtype: DType) -> str:
    """The alias that `AOT_VECTORS` declares for a vector of values."""
    if dtype is DType.bool:
        return "Mask"
    return f"{'U' if dtype.is_narrow_float else dtype.name[0].upper()}{dtype.bits}"


def literal(constant: Const) -> str:
    return f"splat<{vector_type(constant.dtype)}>({number(constant)})"


def number(constant: Const) -> str:
    dtype, value = constant.dtype, constant.value
    if dtype.is_float and not math.isfinite(value):
        text = '__builtin_nan("")' if math.isnan(value) else "-" * (value < 0) + "__builtin_inf()"
    elif dtype is DType.bool:
        text = "-1" if value else "0"
    elif dtype.kind is Kind.UNSIGNED:
        text = f"{int(value):#x}"
    else:
        text = "INT64_MIN" if dtype.is_integer and value == DType.int64.lowest else repr(value)
    return text
