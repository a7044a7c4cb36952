"""The values that an op takes for a run-time scalar. At the others eager raises, and so do we.

Eager's checks compare a scalar with 0, with 1 and with the limits of a dtype. These cut the numbers
into spans, and eager is asked about each. No op is listed, so none can be missed.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, TRUE, Checked, Expr, Fault, at_least, checked
from aot.ir.index import Index
from aot.trace import schema
from aot.trace.dtypes import to_torch
from aot.trace.sizes.conditions import any_of
from aot.trace.sizes.path import Path

# Its least and its greatest number.
Span = tuple[Any, Any]

_INT64 = int(DType.int64.lowest), int(DType.int64.highest)
# Their scalars are checked against one another, which their rules do.
_RELATIONAL = {"arange"}


def within_limits(
    path: Path, op: OpOverload, operands: Sequence[Any], examples: Sequence[Any], dtype: DType
) -> list[Any]:
    """A rule's operands, whose run-time scalars fail the call where eager would."""
    operands, formals = list(operands), schema.rule_formals(op)
    varying = [
        at
        for at, (formal, x) in enumerate(zip(formals, operands, strict=True))
        if isinstance(x, Index | Expr) and schema.is_scalar(formal)
    ]
    if not varying or schema.plain_name(op) in _RELATIONAL:
        return operands
    named = {formal.name: x for formal, x in zip(formals, examples, strict=True)}
    named |= {"dtype": to_torch(dtype)} if schema.takes_dtype(op) else {}
    # Smaller tensors are quicker, and have data even where the examples have none.
    small = tree_map_only(torch.Tensor, _shrunk, named)
    small |= {"size": [min(extent, 2) for extent in named["size"]]} if "size" in named else {}
    named = small if _takes(op, small) else named
    dtypes = {to_torch(dtype), *(x.dtype for x in tree_leaves(named) if torch.is_tensor(x))}
    for at in varying:
        scalar, name = operands[at], formals[at].name

        def takes(value: float, name: str = name) -> bool:
            return _takes(op, named | {name: value})

        if isinstance(scalar, Index):
            path.require(_int_is_taken(scalar, _accepted(_int_spans(dtypes), takes)))
        elif scalar.dtype.is_float:
            ok = _float_is_taken(scalar, _accepted(_float_spans(dtypes), takes), takes(math.nan))
            operands[at] = checked(scalar, ok, Fault.VALUE_OUT_OF_DOMAIN)
    return operands


def float_checks(
    path: Path, op: OpOverload, operands: Sequence[Any], examples: Sequence[Any], dtype: DType
) -> list[Expr]:
    """For an op that torch takes apart, whose own code sees only a float's example."""
    limited = zip(operands, within_limits(path, op, operands, examples, dtype), strict=True)
    return [new.ok for old, new in limited if new is not old and isinstance(new, Checked)]


def _shrunk(x: torch.Tensor) -> torch.Tensor:
    return torch.zeros([min(extent, 2) for extent in x.shape], dtype=x.dtype)


def _takes(op: OpOverload, arguments: dict[str, Any]) -> bool:
    try:
        op(**arguments)
    except Exception as error:
        return str(error) == "ZeroDivisionError"  # which the rule raises by that name
    return True


def _landmarks(dtypes: Iterable[torch.dtype]) -> set[Any]:
    marks: set[Any] = {0, 1}
    for dtype in {torch.float32, *dtypes} - {torch.bool}:  # narrow floats compute in float32
        limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
        marks |= {limits.min, limits.max, -limits.min, -limits.max}  # `sub` negates its alpha
    return marks


def _int_spans(dtypes: Iterable[torch.dtype]) -> list[Span]:
    marks = {int(mark) for mark in _landmarks(dtypes) if _INT64[0] < mark < _INT64[1]}
    return _spans(sorted({*marks, *_INT64}), lambda n, toward: n + (1 if toward > n else -1))


def _float_spans(dtypes: Iterable[torch.dtype]) -> list[Span]:
    return _spans(sorted({*map(float, _landmarks(dtypes)), -math.inf, math.inf}), math.nextafter)


def _spans(marks: Sequence[Any], next_after: Callable[[Any, Any], Any]) -> list[Span]:
    """Each mark alone, and the numbers between each two."""
    gaps = [(next_after(a, b), next_after(b, a)) for a, b in itertools.pairwise(marks)]
    return sorted([*((mark, mark) for mark in marks), *(gap for gap in gaps if gap[0] <= gap[1])])


def _accepted(spans: Sequence[Span], takes: Callable[[Any], bool]) -> list[Span]:
    """The spans at either end of which eager does not raise, with neighbours joined."""
    runs = itertools.groupby(spans, lambda span: any(map(takes, {*span})))
    return [(run[0][0], run[-1][1]) for run in (list(run) for is_taken, run in runs if is_taken)]


def _int_is_taken(n: Index, spans: Sequence[Span]) -> Expr:
    def inside(low: int, high: int) -> Expr:
        above = at_least(n, low) if low > _INT64[0] else TRUE
        return above & (at_least(high, n) if high < _INT64[1] else TRUE)

    return any_of(*itertools.starmap(inside, spans))


def _float_is_taken(x: Expr, spans: Sequence[Span], takes_nan: bool) -> Expr:
    if spans == [(-math.inf, math.inf)]:
        return TRUE if takes_nan else x.eq(x)
    return any_of(
        x.ne(x) if takes_nan else FALSE, *((x >= low) & (x <= high) for low, high in spans)
    )
