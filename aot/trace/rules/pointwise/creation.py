"""Tensors made from numbers."""

import math
from collections.abc import Sequence

from aot.ir.dtypes import DType
from aot.ir.expr import (
    FALSE,
    Expr,
    Fault,
    at_least,
    checked,
    index_value,
    same_index,
    select,
    within,
)
from aot.ir.index import Index, IndexLike, as_index, ceil_divide
from aot.trace.dtypes import Scalar, convert
from aot.trace.refusal import refuse
from aot.trace.rules.build import Operand, element, is_of_sizes
from aot.trace.rules.pointwise.arithmetic import multiply_add
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.maps import Position
from aot.trace.tensors.view import View, generate

# Eager counts a range in float64, unless its dtype is int64.
_EXACT_IN_FLOAT64 = 1 << 53


@rule("full")
def full(step: Step, shape: Sequence[IndexLike], value: Operand) -> View:
    step.path.require(*(at_least(extent, 0) for extent in shape))
    return generate(shape, lambda _: element(value, (), step.dtype)).typed(step.dtype)


def _empty(step: Step, shape: Sequence[IndexLike], *_: object) -> View:
    result = full(step, shape, 0)
    result.storage.blank = result.storage.tensor
    return result


rule("empty", "empty_strided")(_empty)
rule("empty_like")(lambda step, x: _empty(step, x.shape))
rule("new_empty", "new_empty_strided")(lambda step, _, *layout: _empty(step, *layout))
rule("zeros", "_efficientzerotensor")(lambda step, shape: full(step, shape, 0))
rule("ones")(lambda step, shape: full(step, shape, 1))
rule("scalar_tensor")(lambda step, value: full(step, (), value))
rule("zeros_like", "zero")(lambda step, x: full(step, x.shape, 0))
rule("ones_like")(lambda step, x: full(step, x.shape, 1))
rule("full_like", "fill")(lambda step, x, value: full(step, x.shape, value))
rule("new_zeros")(lambda step, _, shape: full(step, shape, 0))
rule("new_ones")(lambda step, _, shape: full(step, shape, 1))
rule("new_full")(lambda step, _, shape, value: full(step, shape, value))


@rule("arange")
def _arange(step: Step, *bounds: Scalar) -> View:
    start, end, stride = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    first, last, gap = map(_whole, (start, end, stride))
    ends = [] if step.dtype is DType.int64 else [x for x in (first, last) if x]
    is_exact = all(abs(step.path.example(x)) <= _EXACT_IN_FLOAT64 for x in ends)
    if first and last and gap and is_exact:
        step.path.require(
            *(
                within(x, -_EXACT_IN_FLOAT64, _EXACT_IN_FLOAT64 + 1)
                for x in ends
                if not is_of_sizes(x)
            )
        )
        toward = 1 if step.path.holds(at_least(gap, 0)) else -1
        step.path.require(at_least(gap * toward, 1), at_least((last - first) * toward, 0))
        count = ceil_divide((last - first) * toward, gap * toward)
        values = generate([count], lambda i: convert(first + i[0] * gap, step.dtype))
        return values.typed(step.dtype)
    if not (isinstance(start, int | float) and isinstance(end, int | float)) or not isinstance(
        stride, int | float
    ):
        raise refuse(
            "the length of this arange depends on a float that is not known at build time",
            "Count in integers and scale: torch.arange(n) * step + start.",
        )
    wide = DType.float64 if step.dtype.is_float else DType.int64
    length = max(math.ceil((float(end) - float(start)) / stride), 0)
    return generate([length], lambda i: index_value(i[0], wide) * stride + start)


def _whole(value: Scalar) -> Index | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return as_index(value) if isinstance(value, int | Index) else None


@rule("linspace.default")
def linspace(step: Step, start: Scalar, end: Scalar, count: IndexLike) -> View:
    """By eager's own steps, as one bit decides what `.long()` makes of a point."""
    dtype = step.dtype if step.dtype.is_float else DType.float64
    first, last = (convert(convert(bound, step.dtype), dtype) for bound in (start, end))
    gap = convert(convert(last - first, dtype) / convert(count - 1, dtype), dtype)

    def stepped(origin: Expr, gap: Expr, times: Index) -> Expr:
        if dtype.is_narrow_float:
            return origin + convert(gap * convert(times, dtype), dtype)
        return multiply_add(gap, convert(times, dtype), origin)

    def at(index: Position) -> Expr:
        (n,) = index
        from_start = select(at_least(1, count), first, stepped(first, gap, n))
        from_end = stepped(last, -gap, count - 1 - n)
        return select(at_least(n, count // 2) & at_least(n, 1), from_end, from_start)

    step.path.require(at_least(count, 0))
    return generate([count], at)


@rule("eye")
def _eye(step: Step, rows: IndexLike, columns: Index | int | None = None) -> View:
    shape = (rows, rows if columns is None else columns)
    step.path.require(*(at_least(extent, 0) for extent in shape))
    return generate(shape, lambda i: convert(same_index(*i), step.dtype)).typed(step.dtype)


@rule("one_hot")
def one_hot(step: Step, labels: View, classes: IndexLike) -> View:
    if classes == -1:
        raise refuse("one_hot's shape depends on the data", "Give it num_classes.")
    step.path.require(at_least(classes, 1))

    def at(index: Position) -> Expr:
        label, extent = labels.load(index[:-1]), index_value(classes)
        ok = (label >= 0) & (label < extent)
        label = checked(label, ok, Fault.INDEX_OUT_OF_RANGE, (label, extent, FALSE))
        return convert(label.eq(index_value(index[-1])), step.dtype)

    return generate((*labels.shape, classes), at)
