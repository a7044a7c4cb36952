"""Normalisation layers. The `native_` forms, which autograd records, also give statistics."""

from collections.abc import Sequence
from typing import Any

import torch

from aot.ir.expr import Expr, apply, at_least, fma, select
from aot.ir.index import ZERO, IndexLike, product
from aot.ir.ops import Op
from aot.trace.dtypes import Scalar, convert, to_torch
from aot.trace.rules.build import count_of, elementwise
from aot.trace.rules.movement.views import flatten, reshape
from aot.trace.rules.pointwise.creation import full
from aot.trace.rules.rows.moments import moments, moments_in_float64
from aot.trace.rules.rows.reductions import mapped, mean_over
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.maps import spliced
from aot.trace.tensors.view import View


def inverse_root(variance: View, eps: Scalar) -> View:
    return mapped(variance, lambda value: apply(Op.RSQRT, value + convert(eps, value.dtype)))


def standardized(step: Step, x: View, mean: View, scale: View) -> View:
    return elementwise(step, lambda x, mean, scale: (x - mean) * scale, x, mean, scale)


def affine(step: Step, x: View, weight: View | None, bias: View | None) -> View:
    if weight is not None and bias is not None:
        return elementwise(step, fma, x, weight, bias)
    x = x if weight is None else elementwise(step, Expr.__mul__, x, weight)
    return x if bias is None else elementwise(step, Expr.__add__, x, bias)


def trailing(step: Step, x: View, shape: Sequence[IndexLike], *others: View | None) -> list[int]:
    for given in (shape, *(other.shape for other in others if other)):
        step.path.require_equal(x.shape[x.rank - len(shape) :], given)
    return list(range(x.rank - len(shape), x.rank))


def per_channel(step: Step, x: View, values: View | None) -> View | None:
    if values is None:
        return None
    step.path.require_equal([product(values.shape)], [x.shape[1]])
    return reshape(values, [x.shape[1], *[1] * (x.rank - 2)])


def by_groups(step: Step, x: View, groups: IndexLike) -> View:
    step.path.require(at_least(groups, 1))
    step.path.require_equal([x.shape[1] % groups], [0])
    return reshape(x, spliced(x.shape, 1, groups, x.shape[1] // groups))


@rule("native_layer_norm")
def _layer_norm(
    step: Step,
    x: View,
    shape: Sequence[IndexLike],
    weight: View | None,
    bias: View | None,
    eps: Scalar,
) -> list[View]:
    mean, variance = moments(step, x, trailing(step, x, shape, weight, bias))
    scale = inverse_root(variance, eps)
    return [affine(step, standardized(step, x, mean, scale), weight, bias), mean, scale]


@rule("rms_norm")
def _rms_norm(
    step: Step, x: View, shape: Sequence[IndexLike], weight: View | None, eps: Scalar | None
) -> View:
    squares = mean_over(mapped(x, lambda value: value * value), trailing(step, x, shape, weight))
    scale = inverse_root(
        squares, torch.finfo(to_torch(x.dtype.widened)).eps if eps is None else eps
    )
    return affine(step, elementwise(step, Expr.__mul__, x, scale), weight, None)


@rule("native_group_norm")
def _group_norm(
    step: Step, x: View, weight: View | None, bias: View | None, *rest: int
) -> list[View]:
    *_, groups, eps = rest
    grouped = by_groups(step, x, groups)
    mean, variance = moments(step, grouped, range(2, grouped.rank))
    scale = inverse_root(variance, eps)
    normal = reshape(standardized(step, grouped, mean, scale), x.shape)
    result = affine(step, normal, per_channel(step, x, weight), per_channel(step, x, bias))
    return [result, *(reshape(statistic, grouped.shape[:2]) for statistic in (mean, scale))]


def channel_statistics(
    step: Step,
    x: View,
    running_mean: View | None,
    running_variance: View | None,
    is_training: bool,
    momentum: Scalar,
    eps: Scalar,
) -> tuple[View, View]:
    """The mean to subtract and the scale to apply. Training updates the running statistics."""
    mean, variance = per_channel(step, x, running_mean), per_channel(step, x, running_variance)
    if is_training:
        dims = [0] * (step.name != "instance_norm") + list(range(2, x.rank))
        mean, variance = moments_in_float64(step, x, dims)
        count = convert(count_of(x, dims), variance.dtype)
        unbiased = mapped(variance, lambda value: value * count / (count - 1))
        for running, current in ((running_mean, mean), (running_variance, unbiased)):
            # Eager leaves the running statistics alone when there is nothing to learn from.
            if running is not None and step.path.holds(at_least(product(x.shape), 1)):
                _blend(step, running, reshape(mean_over(current, [0]), running.shape), momentum)
        return mean, mapped(variance, lambda value: _inverse_root_or_zero(value, eps))
    assert mean is not None and variance is not None
    return mean, inverse_root(variance, eps)


def _inverse_root_or_zero(variance: Expr, eps: Scalar) -> Expr:
    """With no epsilon, eager scales a batch of equal values by 0."""
    added = convert(eps, variance.dtype)
    return select(added.eq(0) & variance.eq(0), 0, apply(Op.RSQRT, variance + added))


@rule("native_batch_norm")
def _batch_norm(
    step: Step, x: View, weight: View | None, bias: View | None, *rest: Any
) -> list[View]:
    mean, scale = channel_statistics(step, x, *rest)
    result = standardized(step, x, mean, scale)
    result = affine(step, result, per_channel(step, x, weight), per_channel(step, x, bias))
    is_training = rest[2]
    return [
        result,
        *(flatten(step, s) if is_training else full(step, [0], 0) for s in (mean, scale)),
    ]


@rule("batch_norm", "instance_norm")
def _batch_norm_alone(step: Step, x: View, *rest: Any) -> View:
    return x if ZERO in x.shape else _batch_norm(step, x, *rest[:7])[0]


def _blend(step: Step, running: View, current: View, momentum: Scalar) -> None:
    blend = elementwise(step, lambda a, b, m: (1 - m) * a + m * b, running, current, momentum)
    step.write(running, blend)


rule("layer_norm")(lambda step, *arguments: _layer_norm(step, *arguments[:-1])[0])
rule("group_norm")(
    lambda step, x, groups, weight, bias, eps, _: _group_norm(step, x, weight, bias, groups, eps)[0]
)
