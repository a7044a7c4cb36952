"""What rules are made of: broadcasting, elementwise maps, folds and checked indices."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from aot.ir.dtypes import DType
from aot.ir.expr import (
    TRUE,
    Expr,
    Fault,
    at_least,
    cast,
    checked,
    const,
    index_value,
    round_to,
    same_index,
    select,
)
from aot.ir.index import ONE, ZERO, Index, IndexLike, Indirect, Size, as_index, minimum, product
from aot.ir.ops import Op
from aot.ir.reduce import Combiner, Reduce, Scan, Values, elementary, scanned_alone
from aot.ir.tensor import Computed, make_axes, positions
from aot.trace.dtypes import Scalar, convert
from aot.trace.rules.table import Step, rule
from aot.trace.sizes.path import Path
from aot.trace.tensors.maps import Expanded, Position, Shape, Squeezed, Unsqueezed, dropped, widened
from aot.trace.tensors.view import View, generate

F = TypeVar("F", bound=Callable[..., Expr])
Operand = View | Scalar
Dims = int | Sequence[int] | None

# No array has a dimension near this, and a few such numbers add up within int64.
FAR = 1 << 60


def is_of_sizes(n: Index) -> bool:
    """Whether no `int` argument of any sign and magnitude is part of it."""
    return all(isinstance(symbol, Size) for symbol in n.free)


def saturated(n: IndexLike) -> Index:
    """An offset or a bound, moved to within `FAR` of 0, where it means the same."""
    n = as_index(n)
    if n.constant is not None:
        return as_index(max(-FAR, min(n.constant, FAR)))
    if is_of_sizes(n):
        return n
    return minimum(n, FAR) - minimum(n, -FAR) - FAR  # `maximum` would negate the lowest int64


def require_filled(step: Step, x: View, spatial_rank: int = 0) -> None:
    """Eager lets only an image's first dimension be empty; and given the rank, only a batch."""
    filled = x.shape if spatial_rank and x.rank == spatial_rank + 1 else x.shape[1:]
    step.path.require(*(at_least(extent, 1) for extent in filled))


def wrap_dim(dim: int, rank: int) -> int:
    return dim % max(rank, 1)


def wrap_dims(dims: Dims, rank: int) -> list[int]:
    """In order. No dimensions mean all."""
    listed = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % rank for dim in listed) if rank else []


def broadcast_shapes(path: Path, *shapes: Shape) -> Shape:
    def join(a: Index, b: Index) -> Index:
        if ONE in (a, b):
            return b if a is ONE else a
        if path.is_equal(a, b):
            return min(a, b, key=lambda extent: len(extent.children))
        return b if path.is_equal(a, ONE) else a

    rank = max(map(len, shapes), default=0)
    padded = [(ONE,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(functools.reduce(join, extents) for extents in zip(*padded, strict=True))


def broadcast(path: Path, x: View, shape: Shape) -> View:
    if x.shape == shape:
        return x
    added = len(shape) - x.rank
    repeats = [
        a is ONE or not path.is_equal(a, b) for a, b in zip(x.shape, shape[added:], strict=True)
    ]
    path.require(*(same_index(a, 1) for a, repeat in zip(x.shape, repeats, strict=True) if repeat))
    return x.mapped(shape, Expanded(shape, tuple(repeats), path))


def element(x: Operand, index: Position, dtype: DType, mask: Expr = TRUE) -> Expr:
    """An operand's value, cast as eager casts it."""
    if not isinstance(x, View):
        return convert(x, dtype)
    return x.load(index, mask) if x.dtype is dtype else convert(x.load(index, mask), dtype)


def elementwise(
    step: Step, function: Callable[..., Expr], *operands: Operand, dtypes: Sequence[DType] = ()
) -> View:
    """Broadcast the operands, cast them to the working dtype or their own of `dtypes`, and map."""
    shape = broadcast_shapes(step.path, *(x.shape for x in operands if isinstance(x, View)))
    spread = [broadcast(step.path, x, shape) if isinstance(x, View) else x for x in operands]
    typed = list(zip(spread, dtypes or [step.working] * len(spread), strict=True))
    return generate(shape, lambda i: function(*(element(x, i, dtype) for x, dtype in typed)))


def operand_dtypes(step: Step, *operands: Operand) -> list[DType]:
    """Tensors are cast to the result's dtype, but scalars keep float32's precision."""
    return [step.dtype if isinstance(x, View) and x.rank else step.working for x in operands]


def narrowed(step: Step, x: Operand) -> Operand:
    """A scalar that eager rounds to 16 bits first."""
    if not step.dtype.is_narrow_float or (isinstance(x, View) and x.rank):
        return x
    if not isinstance(x, View):
        value = convert(x, step.working)
        if round_to(value, step.dtype) is value:
            return x
        x = generate((), lambda _: value)
    return step.roundings.cast(x, step.dtype, required=True)


def pointwise(*names: str, exact: bool = False, narrows: int = 0) -> Callable[[F], F]:
    """Register a function of values as the rule for elementwise ops.

    An `exact` op casts scalars to the result's dtype too, and its result needs no rounding.
    Otherwise eager does so only to the first `narrows` operands.
    """

    def register(function: F) -> F:
        @rule(*names)
        def lower(step: Step, *arguments: Any) -> View:
            operands = [x for x in arguments if not isinstance(x, str | None)]
            operands[:narrows] = [narrowed(step, x) for x in operands[:narrows]]

            def on_values(*values: Expr) -> Expr:
                rest = iter(values)
                return function(
                    *(x if isinstance(x, str | None) else next(rest) for x in arguments)
                )

            dtypes = [step.dtype] * len(operands) if exact else operand_dtypes(step, *operands)
            result = elementwise(step, on_values, *operands, dtypes=dtypes)
            return result.typed(step.dtype) if exact else result

        return function

    return register


def fold(
    combiner: Combiner,
    shape: Sequence[IndexLike],
    extents: Sequence[IndexLike],
    at: Callable[[Position, Position], Values],
) -> list[View]:
    """At each position of the shape, combine the values at every position of the extents."""
    outer, inner = make_axes("i", shape), make_axes("r", extents)
    values: Sequence[Expr] = combiner.identity
    if all(axis.extent is not ZERO for axis in inner):
        values = at(positions(outer), positions(inner))
        if looped := tuple(axis for axis in inner if axis.extent is not ONE):
            values = Reduce(looped, values, combiner).components
        elif inner:  # a sum of one negative zero is positive
            values = combiner(combiner.identity, values)
    extent = tuple(axis.extent for axis in outer)
    return [View.of(Computed(value.dtype, extent, outer, value)) for value in values]


def for_dtype(op: Op, dtype: DType) -> Op:
    """Booleans add and multiply by `or` and `and`."""
    if dtype is not DType.bool:
        return op
    return Op.OR if op in (Op.ADD, Op.MAX, Op.OR) else Op.AND


def fold_with(
    op: Op,
    dtype: DType,
    shape: Sequence[IndexLike],
    extents: Sequence[IndexLike],
    at: Callable[[Position, Position], Expr],
) -> View:
    return fold(elementary(for_dtype(op, dtype), dtype), shape, extents, lambda i, r: (at(i, r),))[
        0
    ]


def fold_dims(
    combiner: Combiner, shape: Shape, dims: Sequence[int], at: Callable[[Position], Values]
) -> list[View]:
    """Combine along some dimensions, which are kept with extent 1."""
    kept = [dim for dim in range(len(shape)) if dim not in dims]

    def whole(outer: Position, inner: Position) -> Values:
        place = dict(zip((*kept, *dims), outer + inner, strict=True))
        return at(tuple(place[dim] for dim in range(len(shape))))

    results = fold(combiner, [shape[dim] for dim in kept], [shape[dim] for dim in dims], whole)
    return [with_unit_dims(result, dims) for result in results]


def reduce_dims(op: Op, x: View, dims: Sequence[int], dtype: DType | None = None) -> View:
    dtype = dtype or x.dtype
    combiner = elementary(for_dtype(op, dtype), dtype.widened)
    return fold_dims(combiner, x.shape, dims, lambda index: (element(x, index, dtype),))[0]


def scan(
    combiner: Combiner,
    shape: Shape,
    dim: int,
    at: Callable[[Position], Values],
    kind: type[Scan] = Scan,
) -> list[View]:
    axes = make_axes("i", shape)
    values = at(positions(axes))
    if shape and shape[dim] not in (ZERO, ONE):
        values = kind((axes[dim],), values, combiner).components
    elif shape:
        values = scanned_alone(combiner, values)
    return [View.of(Computed(value.dtype, shape, axes, value)) for value in values]


def count_of(x: View, dims: Sequence[int]) -> Index:
    return product(x.shape[dim] for dim in dims)


def with_unit_dims(x: View, dims: Sequence[int]) -> View:
    """New dimensions of extent 1, at these places of the result."""
    return x.mapped(widened(x.shape, dims, ONE), Unsqueezed(tuple(dims))) if dims else x


def without_unit_dims(x: View, dims: Sequence[int]) -> View:
    return x.mapped(dropped(x.shape, dims), Squeezed(tuple(dims))) if dims else x


def at_least_1d(x: View) -> View:
    return x if x.rank else with_unit_dims(x, [0])


def index_if_inside(value: Expr, limit: Index) -> tuple[Index, Expr]:
    """An index from data, and the mask that leaves out a bad one."""
    ok = (value >= 0) & (value < index_value(limit))
    return as_index(Indirect(select(ok, value, 0), limit)), ok


def checked_index(
    value: Expr, limit: Index, *, wraps: bool = False, needed: Expr = TRUE
) -> tuple[Index, Expr]:
    """An index from data, and the mask for its access. Where `needed`, a bad one fails the call."""
    value, extent = cast(value, DType.int64), index_value(limit)
    if wraps:
        value = select(value < 0, value + extent, value)
    ok = (value >= 0) & (value < extent)
    shown = (value, extent, const(wraps, DType.bool))
    safe = checked(select(ok, value, 0), ok | ~needed, Fault.INDEX_OUT_OF_RANGE, shown)
    return as_index(Indirect(safe, limit)), ok & needed
