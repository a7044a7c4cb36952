"""Loss functions."""

import functools
import math
from collections.abc import Callable

from aot.ir.dtypes import DType
from aot.ir.expr import (
    FALSE,
    Expr,
    Fault,
    at_least,
    cast,
    checked,
    const,
    index_value,
    same_index,
    select,
)
from aot.ir.index import IndexLike
from aot.ir.ops import Op
from aot.trace.dtypes import Scalar, convert
from aot.trace.rules.build import (
    Operand,
    at_least_1d,
    checked_index,
    elementwise,
    fold_with,
    reduce_dims,
    with_unit_dims,
    without_unit_dims,
)
from aot.trace.rules.movement.views import reshape
from aot.trace.rules.pointwise.activations import log_sigmoid
from aot.trace.rules.pointwise.arithmetic import larger
from aot.trace.rules.pointwise.special import log, log1p
from aot.trace.rules.rows.reductions import log_softmax, mapped, mean_over
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.maps import Position, inserted, spliced
from aot.trace.tensors.view import View, generate

NONE, MEAN, SUM = range(3)


def _reduced(losses: View, reduction: int) -> View:
    if reduction == NONE:
        return losses
    dims = range(losses.rank)
    whole = mean_over(losses, dims) if reduction == MEAN else reduce_dims(Op.ADD, losses, dims)
    return without_unit_dims(whole, dims)


def _by_distance(
    loss: Callable[..., Expr], step: Step, x: View, target: View, reduction: int, *knee: Operand
) -> View:
    losses = elementwise(step, lambda a, b, *knee: loss(a - b, *knee), x, target, *knee)
    return _reduced(losses, reduction)


_BY_DISTANCE: dict[str, Callable[..., Expr]] = {
    "mse_loss": lambda d: d * d,
    "smooth_l1_loss": lambda d, k: select(abs(d) < k, 0.5 * d * d / k, abs(d) - 0.5 * k),
    "huber_loss": lambda d, k: select(abs(d) < k, 0.5 * d * d, k * (abs(d) - 0.5 * k)),
}
for _name, _loss in _BY_DISTANCE.items():
    rule(_name)(functools.partial(_by_distance, _loss))


@rule("binary_cross_entropy")
def _binary(step: Step, x: View, target: View, weight: View | None, reduction: int) -> View:
    def loss(p: Expr, t: Expr, weight: Expr) -> Expr:
        p = checked(p, (p >= 0) & (p <= 1) & (t >= 0) & (t <= 1), Fault.VALUE_OUT_OF_DOMAIN)
        return ((t - 1) * larger(log1p(-p), -100) - t * larger(log(p), -100)) * weight

    return _reduced(elementwise(step, loss, x, target, weight or 1), reduction)


@rule("binary_cross_entropy_with_logits")
def _binary_with_logits(
    step: Step, x: View, target: View, weight: View | None, positive: View | None, reduction: int
) -> View:
    def loss(x: Expr, t: Expr, weight: Expr, scale: Expr) -> Expr:
        gain = log_sigmoid(x) if positive is None else log_sigmoid(x) * ((scale - 1) * t + 1)
        return ((1 - t) * x - gain) * weight

    return _reduced(elementwise(step, loss, x, target, weight or 1, positive or 1), reduction)


class Labels:
    """Class labels, with the weight that each has in a loss over scores of some shape."""

    def __init__(
        self, step: Step, scores: View, target: View, weight: View | None, ignored: IndexLike
    ) -> None:
        self.dim = min(scores.rank - 1, 1)
        self.shape = spliced(scores.shape, self.dim)
        self.classes = scores.shape[self.dim]
        if scores.rank == 1 and target.rank == 1:
            step.path.require_equal(target.shape, [1])
            target = without_unit_dims(target, [0])
        step.path.require_equal(target.shape, self.shape)
        if weight is not None:
            step.path.require_equal(weight.shape, [self.classes])
        self.step, self.target, self.weight, self.ignored = step, target, weight, ignored

    def counts(self, index: Position) -> Expr:
        return cast(self.target.load(index), DType.int64).ne(index_value(self.ignored))

    def pick(self, index: Position, at: Callable[[IndexLike, Expr], Expr]) -> Expr:
        """The label's weight times a value at the label, or 0 where it is ignored."""
        counts = self.counts(index)
        label, ok = checked_index(self.target.load(index), self.classes, needed=counts)
        value = at(label, ok)
        if self.weight is not None:
            value = value * cast(self.weight.load([label], ok), value.dtype)
        return select(counts, value, 0)

    def total_weight(self) -> View:
        one = const(1, self.step.working)
        return _reduced(generate(self.shape, lambda i: self.pick(i, lambda *_: one)), SUM)

    def reduced(self, losses: View, reduction: int) -> View:
        if reduction != MEAN:
            return _reduced(losses, reduction)
        return elementwise(self.step, Expr.__truediv__, _reduced(losses, SUM), self.total_weight())

    def losses(self, scores: View) -> View:
        def at(index: Position) -> Expr:
            return self.pick(index, lambda c, ok: -scores.load(inserted(index, self.dim, c), ok))

        return generate(self.shape, at)


@rule("nll_loss_nd", "nll_loss", "nll_loss2d")
def _nll(
    step: Step, x: View, target: View, weight: View | None, reduction: int, ignored: IndexLike
) -> View:
    labels = Labels(step, x, target, weight, ignored)
    return labels.reduced(labels.losses(x), reduction)


@rule("cross_entropy_loss")
def _cross_entropy(
    step: Step,
    x: View,
    target: View,
    weight: View | None,
    reduction: int,
    ignored: IndexLike,
    smoothing: Scalar,
) -> View:
    dim = min(x.rank - 1, 1)
    scores = log_softmax(step, x, dim)
    share, classes = convert(smoothing, step.working), convert(x.shape[dim], step.working)
    is_smoothed = convert(smoothing, DType.float64) > 0
    by_class = reshape(weight, [x.shape[dim], *[1] * (x.rank - 1 - dim)]) if weight else 1

    def over_classes(chances: Operand) -> View:
        terms = elementwise(step, lambda a, b, c: -(a * b * c), scores, chances, by_class)
        return without_unit_dims(reduce_dims(Op.ADD, terms, [dim]), [dim])

    if target.dtype.is_float:
        step.path.require_equal(target.shape, x.shape)
        if weight is not None:
            step.path.require_equal(weight.shape, [x.shape[dim]])
        step.path.require(at_least(-1, ignored))
        target = elementwise(
            step, lambda p: select(is_smoothed, p * (1 - share) + share / classes, p), target
        )
        loss = _reduced(over_classes(target), reduction)
        if reduction == MEAN:  # eager counts no rows where there are no classes
            return mapped(loss, lambda mean: select(classes.eq(0), math.nan, mean))
        return loss
    labels = Labels(step, x, target, weight, ignored)
    sharp, spread = labels.reduced(labels.losses(scores), reduction), over_classes(1)
    counted = generate(labels.shape, lambda i: select(labels.counts(i), spread.load(i), 0))

    def smoothed(sharp: Expr, spread: Expr) -> Expr:
        return select(is_smoothed, (1 - share) * sharp + spread * (share / classes), sharp)

    if is_smoothed is FALSE:
        return sharp
    return elementwise(step, smoothed, sharp, labels.reduced(counted, reduction))


@rule("multi_margin_loss")
def _multi_margin(
    step: Step,
    x: View,
    target: View,
    power: Scalar,
    margin: Scalar,
    weight: View | None,
    reduction: int,
) -> View:
    scores, labels = with_unit_dims(x, range(2 - x.rank)), at_least_1d(target)
    rows, classes = scores.shape
    step.path.require(at_least(classes, 1), same_index(labels.shape[0], rows))
    if weight is not None:
        step.path.require_equal(at_least_1d(weight).shape, [classes])

    def term(row: Position, other: Position) -> Expr:
        label, ok = checked_index(labels.load(row), classes)
        lead = convert(margin, step.working) - scores.load((*row, label), ok)
        gap = lead + scores.load(row + other)
        loss = select(convert(power, step.working).eq(1), gap, gap * gap)
        loss = loss if weight is None else loss * at_least_1d(weight).load([label], ok)
        return select((gap > 0) & index_value(label).ne(index_value(other[0])), loss, 0)

    sums = fold_with(Op.ADD, step.working, [rows], [classes], term)
    losses = elementwise(step, Expr.__truediv__, sums, classes)
    return _reduced(reshape(losses, target.shape), reduction)
