"""The product of a mixture of experts, where each run of rows has a matrix of its own."""

from aot.ir.dtypes import DType
from aot.ir.expr import Expr, cast, index_value, select
from aot.ir.ops import Op
from aot.trace.rules.build import element, fold_with, index_if_inside
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.maps import Position
from aot.trace.tensors.view import View


@rule("_grouped_mm", "transformers::grouped_mm_fallback")
def _grouped_mm(step: Step, x: View, matrices: View, ends: View | None, *rest: object) -> View:
    """Rows past the last end, which eager leaves unspecified, are zeros."""
    if ends is None or (x.rank, matrices.rank) != (2, 3) or any(rest):
        return NotImplemented  # type: ignore[no-any-return]
    (rows, depth), (count, _, columns) = x.shape, matrices.shape
    step.path.require_equal([depth, count], [matrices.shape[1], *ends.shape])

    def has_ended(row: Position, group: Position) -> Expr:
        return cast(element(ends, group, DType.int64) <= index_value(row[0]), DType.int64)

    groups = fold_with(Op.ADD, DType.int64, [rows], [count], has_ended)

    def term(index: Position, inner: Position) -> Expr:
        group, exists = index_if_inside(groups.load(index[:1]), count)
        weight = matrices.load((group, *inner, index[1]), exists)
        return select(exists, x.load((index[0], *inner)) * weight, 0)

    return fold_with(Op.ADD, step.working, [rows, columns], [depth], term)
