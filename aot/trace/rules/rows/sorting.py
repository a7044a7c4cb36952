"""Sorting and selection, all as some ranks of each row."""

import math
from collections.abc import Callable

from aot.ir.dtypes import DType
from aot.ir.expr import Expr, Tensor, at_least, cast, const, index_value, joined, select, within
from aot.ir.index import ONE, ZERO, Index, IndexLike, as_index
from aot.ir.ops import Op
from aot.ir.sort import LONGEST_ROW, Ranking
from aot.ir.tensor import Call, Returned, compute
from aot.trace.primitives import NAMESPACE
from aot.trace.refusal import EagerError, current_line
from aot.trace.rules.build import at_least_1d, fold_with, without_unit_dims, wrap_dim
from aot.trace.rules.movement.views import flatten, permute
from aot.trace.rules.rows.reductions import located
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.maps import Position
from aot.trace.tensors.view import View, generate

Pair = tuple[View, View]

# A fixed window of up to so many elements is searched for NaN with no loop.
_LONGEST_WRITTEN_OUT = 64
_ASCENDING = Ranking(False, False)


def ranked(
    step: Step,
    rows: View,
    first: Callable[[Position], Expr],
    count: IndexLike,
    order: Ranking = _ASCENDING,
) -> Pair:
    """So many values of each row along the last dimension, from a rank on, and their positions."""
    if step.path.example(rows.shape[-1]) > LONGEST_ROW:
        raise EagerError(f"a row to sort has over {LONGEST_ROW:,} elements", "", current_line())
    step.path.require(at_least(LONGEST_ROW, rows.shape[-1]))
    shape = (*rows.shape[:-1], as_index(count))
    forms = Tensor(rows.dtype.widened, shape), Tensor(DType.int64, shape)
    if ZERO in shape or rows.shape[-1] is ONE:
        values, places = generate(shape, rows.load), generate(shape, lambda _: index_value(0))
    else:
        call = Call(order, (compute(rows.shape, rows.load), compute(shape[:-1], first)))
        values, places = (
            View.of(Returned(x.dtype, shape, call, forms, at)) for at, x in enumerate(forms)
        )
    return values.typed(rows.dtype), places


@rule(f"{NAMESPACE}::ranked")
def _ranked(step: Step, rows: View, first: View, count: IndexLike) -> Pair:
    return ranked(step, rows, first.load, count)


def _along(step: Step, x: View, dim: int, keepdim: bool, of_rows: Callable[[View], Pair]) -> Pair:
    rank, dim = max(x.rank, 1), wrap_dim(dim, x.rank)
    order = [*range(dim), *range(dim + 1, rank), dim]
    values, places = (
        without_unit_dims(
            permute(step, result, [*map(order.index, range(rank))]),
            [] if keepdim and x.rank else [dim],
        )
        for result in of_rows(permute(step, at_least_1d(x), order))
    )
    return values, places


def _leading(step: Step, x: View, dim: int, count: Index | int | None, order: Ranking) -> Pair:
    def of_rows(rows: View) -> Pair:
        wanted = rows.shape[-1] if count is None else count
        step.path.require(within(wanted, 0, rows.shape[-1] + 1))
        return ranked(step, rows, lambda _: index_value(0), wanted, order)

    return _along(step, x, dim, True, of_rows)


@rule("sort.default")
def _sort(step: Step, x: View, dim: int, descending: bool) -> Pair:
    return _stable_sort(step, x, False, dim, descending)


@rule("sort.stable")
def _stable_sort(step: Step, x: View, stable: bool | None, dim: int, descending: bool) -> Pair:
    return _leading(step, x, dim, None, Ranking(descending, bool(stable) and x.dtype.is_float))


@rule("topk")
def _topk(step: Step, x: View, count: Index | int, dim: int, largest: bool, _: bool) -> Pair:
    return _leading(step, x, dim, count if x.rank else 1, Ranking(largest, False))


@rule("kthvalue")
def _kthvalue(step: Step, x: View, k: IndexLike, dim: int, keepdim: bool) -> Pair:
    def of_rows(rows: View) -> Pair:
        step.path.require(within(k, 1, rows.shape[-1] + 1))
        return ranked(step, rows, lambda _: index_value(k - 1), 1)

    return _along(step, x, dim, keepdim, of_rows)


def _count_of_nans(rows: View) -> View:
    def flag(row: Position, at: IndexLike) -> Expr:
        value = rows.load((*row, at))
        return cast(value.ne(value), DType.int32)

    shape, length = rows.shape[:-1], rows.shape[-1].constant
    if not rows.dtype.is_float:
        return generate(shape, lambda _: const(0, DType.int32))
    if length and length <= _LONGEST_WRITTEN_OUT:
        return generate(shape, lambda i: joined(Op.ADD, [flag(i, at) for at in range(length)]))
    return fold_with(Op.ADD, DType.int32, shape, rows.shape[-1:], lambda i, r: flag(i, *r))


def _median_of(step: Step, rows: View, with_places: bool = True) -> Pair:
    """The lower of two middle values. Where `median` meets a NaN, it gives the first."""
    length = rows.shape[-1]
    if with_places:
        step.path.require(at_least(length, 1))
    middle = index_value((length - 1) // 2)
    if not rows.dtype.is_float:
        return ranked(step, rows, lambda _: middle, 1)
    nans = _count_of_nans(rows)
    if step.name == "nanmedian":

        def first(row: Position) -> Expr:
            numbers = index_value(length) - cast(nans.load(row), DType.int64)
            return select(numbers > 0, (numbers - 1) >> 1, middle)

        return ranked(step, rows, first, 1)

    def unless_nan(usual: View, other: Callable[[Position], Expr | float]) -> View:
        return generate(
            usual.shape, lambda i: select(nans.load(i[:-1]) > 0, other(i), usual.load(i))
        )

    values, places = ranked(step, rows, lambda _: middle, 1)
    if with_places:
        places = unless_nan(places, located(Op.MAX, step, rows, -1, True)[1].load)
    return unless_nan(values, lambda _: math.nan).typed(rows.dtype), places


@rule("median.dim", "nanmedian.dim")
def _median(step: Step, x: View, dim: int, keepdim: bool) -> Pair:
    return _along(step, x, dim, keepdim, lambda rows: _median_of(step, rows))


@rule("median.default", "nanmedian.default")
def _whole_median(step: Step, x: View) -> View:
    row = flatten(step, at_least_1d(x))
    if x.dtype.is_float and step.path.is_counted(row.shape[0]):  # which is padded with NaN
        return without_unit_dims(_median_of(step, row, with_places=False)[0], [0])
    if x.dtype.is_float and not step.path.holds(at_least(row.shape[0], 1)):
        return generate((), lambda _: const(math.nan, step.working)).typed(x.dtype)
    return _median(step, row, 0, False)[0]
