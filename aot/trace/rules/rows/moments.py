"""Means and variances, with the range and the accuracy of eager's."""

from collections.abc import Sequence

from aot.ir.dtypes import DType, signed
from aot.ir.expr import Expr, at_least, bitcast, cast, index_value, select
from aot.ir.index import ZERO
from aot.ir.ops import Op
from aot.ir.reduce import elementary
from aot.trace.dtypes import Scalar, convert
from aot.trace.rules.build import (
    Dims,
    broadcast,
    count_of,
    elementwise,
    fold_dims,
    reduce_dims,
    without_unit_dims,
    wrap_dims,
)
from aot.trace.rules.pointwise.arithmetic import is_finite, larger
from aot.trace.rules.pointwise.special import sqrt
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.maps import Position
from aot.trace.tensors.view import View, generate


def moments(step: Step, x: View, dims: Sequence[int], correction: Scalar = 0) -> tuple[View, View]:
    """The mean and the variance, in two passes in the working dtype.

    The first pass only estimates the mean. The sum of the deviations then corrects both results.
    """
    dtype = x.dtype.widened
    count = index_value(count_of(x, dims), dtype)
    estimate = _estimated_mean(x, dims, count)
    spread = broadcast(step.path, estimate, x.shape)
    deviations = generate(x.shape, lambda i: x.load(i) - spread.load(i))
    residual, squares = _sums_of_powers(deviations, dims)

    def mean(estimate: Expr, residual: Expr) -> Expr:
        return estimate + _if_finite(residual * (1 / count))

    def variance(squares: Expr, residual: Expr) -> Expr:
        centred = larger(squares - _if_finite(residual * (residual * (1 / count))), 0)
        freedom = _degrees_of_freedom(count, correction)
        # In float32 only norms use it, and on a GPU a division here would cost them registers.
        return centred / freedom if dtype is DType.float64 else centred * (1 / freedom)

    return (
        elementwise(step, mean, estimate, residual, dtypes=[dtype] * 2),
        elementwise(step, variance, squares, residual, dtypes=[dtype] * 2),
    )


def _estimated_mean(x: View, dims: Sequence[int], count: Expr) -> View:
    """Float64 values have no wider dtype to fall back on, so equal ones must give their own value.

    Otherwise the square of the estimate's error could overflow.
    """
    if x.dtype is not DType.float64:
        total = reduce_dims(Op.ADD, x, dims)
        return generate(total.shape, lambda i: total.load(i) * (1 / count))
    distances = generate(x.shape, lambda i: x.load(i) - _origin(x, dims, i))
    total, origins = reduce_dims(Op.ADD, distances, dims), _origins(x, dims)
    return generate(total.shape, lambda i: origins.load(i) + total.load(i) * (1 / count))


def _origin(x: View, dims: Sequence[int], index: Position) -> Expr:
    """The first element of the index's row, from which to measure the others."""
    start = [ZERO if dim in dims else at for dim, at in enumerate(index)]
    return _if_finite(x.load(start, at_least(count_of(x, dims), 1)))


def _origins(x: View, dims: Sequence[int]) -> View:
    """A cheap fold carries them out, as a kernel that works in place overwrites them."""
    whole = signed(x.dtype.widened.itemsize)
    (bits,) = fold_dims(
        elementary(Op.OR, whole), x.shape, dims, lambda i: (bitcast(_origin(x, dims, i), whole),)
    )
    return generate(bits.shape, lambda i: bitcast(bits.load(i), x.dtype.widened))


def moments_in_float64(
    step: Step, x: View, dims: Sequence[int], correction: Scalar = 0
) -> tuple[View, View]:
    """For a narrower float, in one pass over the distances from the first element.

    That element is within sqrt(count) deviations of the mean, so the difference of sums below
    loses at most log2(count) of the 29 bits that float64 has to spare.
    """
    if x.dtype is DType.float64:
        return moments(step, x, dims, correction)
    count = index_value(count_of(x, dims), DType.float64)

    def distance(index: Position) -> Expr:
        return cast(x.load(index), DType.float64) - cast(_origin(x, dims, index), DType.float64)

    def mean(origin: Expr, total: Expr) -> Expr:
        return origin + total * (1 / count)

    def variance(squares: Expr, total: Expr) -> Expr:
        centred = larger(squares - total * total * (1 / count), 0)
        return centred * (1 / _degrees_of_freedom(count, correction))

    total, squares = _sums_of_powers(generate(x.shape, distance), dims)
    return (
        elementwise(step, mean, _origins(x, dims), total, dtypes=[DType.float64] * 2),
        elementwise(step, variance, squares, total, dtypes=[DType.float64] * 2),
    )


def _sums_of_powers(x: View, dims: Sequence[int]) -> tuple[View, View]:
    adding = elementary(Op.ADD, x.dtype)
    (squares,) = fold_dims(adding, x.shape, dims, lambda i: (x.load(i) * x.load(i),))
    return reduce_dims(Op.ADD, x, dims), squares


def _if_finite(value: Expr) -> Expr:
    return select(is_finite(value), value, 0)


def _degrees_of_freedom(count: Expr, correction: Scalar) -> Expr:
    """No elements have none, even with a negative correction."""
    if correction == 0:
        return count
    return select(count.eq(0), 0, larger(count - convert(correction, count.dtype), 0))


@rule("var.correction", "std.correction", "var_mean.correction", "std_mean.correction")
def _spread(
    step: Step, x: View, dims: Dims, correction: Scalar | None, keepdim: bool
) -> View | tuple[View, View]:
    along = wrap_dims(dims, x.rank)
    mean, spread = moments_in_float64(step, x, along, 1 if correction is None else correction)
    if step.name.startswith("std"):
        spread = elementwise(step, sqrt, spread, dtypes=[DType.float64])
    if not keepdim:
        mean, spread = without_unit_dims(mean, along), without_unit_dims(spread, along)
    return (spread, mean) if step.name.endswith("mean") else spread
