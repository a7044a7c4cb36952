"""The range of a run-time integer that an op takes as a scalar. Past it, eager raises."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch._ops import OpOverload

from aot.ir.dtypes import DType, Kind
from aot.ir.expr import Expr, at_least
from aot.ir.index import Index
from aot.trace.schema import plain_name

# Torch converts these to the result's dtype with a check. An operator's operand wraps.
_CHECKED = ("alpha", "beta", "min", "max", "min_val", "max_val", "value", "fill_value", "s")
_CHECKED_BY_OP = {"where": ("self", "other"), "threshold": ("threshold",), "pow": ("exponent",)}


def scalar_limits(
    op: OpOverload, examples: Mapping[str, Any], lowered: Mapping[str, Any], dtype: DType
) -> Iterator[Expr]:
    """Takes the op's arguments by name, as eager and as a rule would, and its integer dtype."""

    def raises(name: str, value: int) -> bool:
        try:
            op(**{**examples, name: value})
        except RuntimeError:
            return True
        return False

    if isinstance(exponent := lowered.get("exponent"), Index) and raises("exponent", -1):
        yield at_least(exponent, 0)
    if dtype.itemsize == 8:
        return
    highest = int(dtype.highest)
    lowest = -highest if dtype.kind is Kind.UNSIGNED else int(dtype.lowest)
    for name in (*_CHECKED, *_CHECKED_BY_OP.get(plain_name(op), ())):
        if isinstance(scalar := lowered.get(name), Index):
            if raises(name, lowest - 1):
                yield at_least(scalar, lowest)
            if raises(name, highest + 1):
                yield at_least(highest, scalar)
