"""The layers' backward passes, and the forms of losses that autograd records."""

import math
from collections.abc import Sequence
from typing import Any

from aot.ir.dtypes import DType
from aot.ir.expr import Expr, at_least, cast, const, fma, index_value, select
from aot.ir.index import IndexLike, product, unravel
from aot.ir.ops import Op
from aot.ir.reduce import Values, elementary
from aot.trace.rules.build import (
    Operand,
    broadcast,
    count_of,
    element,
    elementwise,
    fold_dims,
    index_if_inside,
    reduce_dims,
)
from aot.trace.rules.layers.losses import MEAN, Labels
from aot.trace.rules.layers.norms import (
    affine,
    by_groups,
    channel_statistics,
    per_channel,
    standardized,
    trailing,
)
from aot.trace.rules.movement.views import reshape
from aot.trace.rules.pointwise.activations import log_sigmoid
from aot.trace.rules.pointwise.arithmetic import larger
from aot.trace.rules.pointwise.creation import full
from aot.trace.rules.pointwise.special import exp
from aot.trace.rules.rows.reductions import mapped
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.maps import Position, spliced
from aot.trace.tensors.view import View, generate

Gradients = Sequence[View | None]


def _through_standardizing(
    step: Step, grad: View, normal: View, scale: View, dims: Sequence[int]
) -> View:
    """From the gradient of `normal`, which is `(x - mean) * scale`, to that of x."""

    def of_x(grad: Expr, total: Expr, normal: Expr, along: Expr, scale: Expr, count: Expr) -> Expr:
        return fma(normal, -along / count, grad - total / count) * scale

    along, total = _sums(step, grad, normal, dims)
    return elementwise(step, of_x, grad, total, normal, along, scale, count_of(grad, dims))


def _sums(step: Step, grad: View, normal: View, dims: Sequence[int]) -> list[View]:
    """Of `grad * normal` and of `grad`."""
    step.path.require_equal(grad.shape, normal.shape)
    adding = elementary(Op.ADD, step.working)

    def term(index: Position) -> Values:
        return (element(grad, index, step.working) * element(normal, index, step.working),)

    return [*fold_dims(adding, grad.shape, dims, term), reduce_dims(Op.ADD, grad, dims)]


def _of_affine(step: Step, grad: View, normal: View, dims: Sequence[int]) -> list[View]:
    """The weight's and the bias's gradients, summed over the dimensions that they lack."""
    shape = [extent for dim, extent in enumerate(grad.shape) if dim not in dims]
    return [reshape(total, shape) for total in _sums(step, grad, normal, dims)]


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    step: Step,
    grad: View,
    x: View,
    shape: Sequence[IndexLike],
    mean: View,
    scale: View,
    weight: View | None,
    *_: object,
) -> Gradients:
    mean, scale = map(step.roundings.undone, (mean, scale))
    dims, normal = trailing(step, x, shape), standardized(step, x, mean, scale)
    of_x = _through_standardizing(step, affine(step, grad, weight, None), normal, scale, dims)
    return [of_x, *_of_affine(step, grad, normal, range(dims[0]))]


@rule("native_group_norm_backward")
def _group_norm_backward(
    step: Step, grad: View, x: View, mean: View, scale: View, weight: View | None, *rest: int
) -> Gradients:
    grouped = by_groups(step, x, rest[3])
    dims = range(2, grouped.rank)
    mean, scale = map(step.roundings.undone, (mean, scale))
    mean, scale = (reshape(s, (*grouped.shape[:2], *[1] * len(dims))) for s in (mean, scale))
    normal = standardized(step, grouped, mean, scale)
    weighted = reshape(affine(step, grad, per_channel(step, x, weight), None), grouped.shape)
    of_x = reshape(_through_standardizing(step, weighted, normal, scale, dims), x.shape)
    of_weight, of_bias = _of_affine(step, grad, reshape(normal, x.shape), [0, *range(2, x.rank)])
    # Eager scales each group's sum, and an empty group's scale is NaN.
    has_empty_groups = at_least(x.shape[0], 1) & at_least(0, product(x.shape[2:]))
    of_weight = mapped(of_weight, lambda total: select(has_empty_groups, math.nan, total))
    return [of_x, of_weight, of_bias]


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    step: Step, grad: View, x: View, weight: View | None, *rest: Any
) -> Gradients:
    *running, _, _, is_training, eps, _ = rest
    running = [None, None] if is_training else running
    mean, scale = channel_statistics(step, x, running[0], running[1], is_training, 0, eps)
    dims, normal = [0, *range(2, x.rank)], standardized(step, x, mean, scale)
    weighted = affine(step, grad, per_channel(step, x, weight), None)
    of_x = affine(step, weighted, scale, None)
    if is_training:
        of_x = _through_standardizing(step, weighted, normal, scale, dims)
    return [of_x, *_of_affine(step, grad, normal, dims)]


@rule("nll_loss_forward", "nll_loss2d_forward")
def _nll(
    step: Step, x: View, target: View, weight: View | None, reduction: int, ignored: IndexLike
) -> list[View]:
    labels = Labels(step, x, target, weight, ignored)
    return [labels.reduced(labels.losses(x), reduction), labels.total_weight()]


@rule("nll_loss_backward", "nll_loss2d_backward")
def _nll_backward(
    step: Step,
    grad: View,
    x: View,
    target: View,
    weight: View | None,
    reduction: int,
    ignored: IndexLike,
    total_weight: View,
) -> View:
    labels = Labels(step, x, target, weight, ignored)
    if reduction == MEAN:
        grad = elementwise(step, Expr.__truediv__, grad, total_weight)
    grad = broadcast(step.path, grad, labels.shape)
    amounts = generate(labels.shape, lambda index: labels.pick(index, lambda *_: -grad.load(index)))

    def at(index: Position) -> Expr:
        row = spliced(index, labels.dim)
        label = cast(labels.target.load(row), DType.int64)
        return select(label.eq(index_value(index[labels.dim])), amounts.load(row), 0)

    return generate(x.shape, at)


@rule("log_sigmoid_forward")
def _log_sigmoid(step: Step, x: View) -> list[View]:
    return [mapped(x, log_sigmoid), full(step, x.shape, 0)]


@rule("log_sigmoid_backward")
def _log_sigmoid_backward(step: Step, grad: View, x: View, _: View) -> View:
    def slope(grad: Expr, x: Expr) -> Expr:
        small = exp(-abs(x))  # exp(x) overflows before the slope vanishes
        return grad * (select(x < 0, 1, small) / (1 + small))

    return elementwise(step, slope, grad, x)


@rule("hardsigmoid_backward")
def _hardsigmoid_backward(step: Step, grad: View, x: View) -> View:
    """Eager's slope is a float32, whatever the dtype."""
    slope = const(1 / 6, DType.float32).value
    return elementwise(step, lambda grad, x: select(abs(x) < 3, grad * slope, 0), grad, x)


@rule("_prelu_kernel_backward")
def _prelu_backward(step: Step, grad: View, x: View, slope: View) -> Gradients:
    of_x = elementwise(step, lambda g, x, slope: select(x > 0, g, g * slope), grad, x, slope)
    return [of_x, elementwise(step, lambda g, x: select(x > 0, 0, g * x), grad, x)]


@rule("binary_cross_entropy_backward")
def _binary_backward(
    step: Step, grad: View, x: View, target: View, weight: View | None, reduction: int
) -> View:
    def slope(grad: Expr, p: Expr, target: Expr, weight: Expr, count: Expr) -> Expr:
        return grad * (p - target) / larger((1 - p) * p, 1e-12) * weight / count

    count = product(x.shape) if reduction == MEAN else 1
    return elementwise(step, slope, grad, x, target, weight or 1, count)


@rule("smooth_l1_loss_backward")
def _smooth_l1_backward(
    step: Step, grad: View, x: View, target: View, reduction: int, knee: Operand
) -> View:
    def slope(grad: Expr, x: Expr, target: Expr, knee: Expr, count: Expr) -> Expr:
        gap = x - target
        return select(gap <= -knee, -1, select(gap >= knee, 1, gap / knee)) * grad / count

    count = product(x.shape) if reduction == MEAN else 1
    return elementwise(step, slope, grad, x, target, knee, count)


@rule(*(f"max_pool{rank}d_with_indices_backward" for rank in (2, 3)))
@rule(*(f"adaptive_max_pool{rank}d_backward" for rank in (2, 3)))
def _max_pool_backward(step: Step, grad: View, x: View, *rest: View) -> View:
    """The places come last, and say all that the window's settings do."""
    rank, places = 2 if "2d" in step.name else 3, rest[-1]
    result = generate(x.shape, lambda _: const(0, step.working))

    def at(index: Position) -> tuple[Position, Expr, Expr]:
        # A dilated window that steps over the whole input names a place outside it.
        flat, ok = index_if_inside(places.load(index), product(x.shape[-rank:]))
        return (*index[:-rank], *unravel(flat, x.shape[-rank:])), grad.load(index), ok

    result.scatter(grad.shape, at, Op.ADD)
    return result
