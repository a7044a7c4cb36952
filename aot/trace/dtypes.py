"""Between torch's dtypes and the IR's."""

import math

import torch

from aot.ir.dtypes import DType
from aot.ir.expr import Expr, apply, cast, const, index_value
from aot.ir.index import Index
from aot.ir.ops import Op
from aot.trace.refusal import refuse

# A Python number, or one that is only known at run time.
Scalar = float | int | Index | Expr

# Out of range, newer versions of torch give the largest float8_e4m3fn, and older ones NaN.
_E4M3_LIMIT = float(torch.tensor(math.inf).to(torch.float8_e4m3fn))


def to_torch(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def from_torch(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if dtype.is_complex:
        raise refuse(
            "complex numbers are not supported",
            "Keep the real and imaginary parts as two tensors, or as a last dimension of 2.",
        )
    if name not in DType.__members__ or name == "uint64":
        raise refuse(f"the dtype {name} is not supported", "Use one that `args` can name.")
    return DType[name]


def convert(value: Scalar, dtype: DType) -> Expr:
    """The value as eager casts it, held in the dtype that arithmetic on it runs in."""
    if isinstance(value, Index):
        return (
            convert(index_value(value), dtype) if dtype is not DType.int64 else index_value(value)
        )
    if dtype is DType.float8_e4m3fn and math.isfinite(_E4M3_LIMIT):
        wide = convert(value, DType.float32)
        value = apply(Op.MIN, apply(Op.MAX, wide, -_E4M3_LIMIT), _E4M3_LIMIT)
    if not isinstance(value, Expr):
        return cast(const(value, dtype), dtype.widened)
    if value.dtype.is_float and dtype.is_integer and dtype.itemsize < 4:
        value = cast(value, DType.int32)  # eager wraps what C leaves undefined
    elif value.dtype.is_float and dtype is DType.uint32:
        value = cast(value, DType.int64)
    return cast(cast(value, dtype), dtype.widened)
