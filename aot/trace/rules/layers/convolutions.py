"""Convolutions, transposed ones, and the gradients of both, each as plain sums of products.

A convolution ties together an image, a weight, and a value for each window on the image. Each of
the three is a sum of products of the other two, and those three sums serve every op here. Padding
is a zero in the image's operand, never a mask round a product, so product schedules take them all.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from aot.ir.dtypes import DType
from aot.ir.expr import Expr, Unspecified, all_of, at_least, const, select, within
from aot.ir.index import ONE, ZERO, Index, IndexLike, as_index, ceil_divide, total
from aot.ir.ops import Op
from aot.ir.tensor import Scattered, make_axes, positions
from aot.trace.refusal import EagerError, current_line
from aot.trace.rules.build import fold_with, reduce_dims, with_unit_dims, without_unit_dims
from aot.trace.rules.layers.windows import Setting, Slide, per_dimension, slides_over, tap_places
from aot.trace.rules.movement.views import reshape
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.maps import Position, Shape
from aot.trace.tensors.view import View, generate


@dataclass(frozen=True)
class _Phases:
    """Taps along one dimension, dealt into phases that have equally many.

    The taps of a phase are those that meet at one place of the image, from neighbouring windows.
    So a phase is an ordinary small convolution over the windows, with no tap wasted.
    """

    slide: Slide
    # Phase p has the taps first + p, first + p + period, and so on.
    first: Index
    count: Index
    taps: Index
    period: Index
    # How many windows apart those taps meet.
    gap: Index
    # Whether no two phases reach one place.
    are_apart: bool = True

    def _offset(self, phase: IndexLike) -> Index:
        return (self.first + phase) * self.slide.dilation - self.slide.before

    @property
    def _earliest(self) -> Index:
        """The first window from which some phase's first tap is not before the image."""
        return ceil_divide(-self._offset(self.count - 1), self.slide.stride)

    @property
    def length(self) -> Index:
        return (self.slide.extent - 1 - self._offset(0)) // self.slide.stride + 1 - self._earliest

    def place(self, phase: Index, at: Index) -> Index:
        return (self._earliest + at) * self.slide.stride + self._offset(phase)

    def window(self, at: Index, term: Index) -> Index:
        return self._earliest + at - (self.taps - 1 - term) * self.gap

    def tap(self, phase: Index, term: Index) -> Index:
        return self.first + phase + (self.taps - 1 - term) * self.period


def _phases_of(slide: Slide) -> list[_Phases]:
    """At most two sets, as the phases' numbers of taps differ by at most one."""
    stride, dilation = slide.stride.constant, slide.dilation.constant
    if 1 in (stride, dilation):
        common = 1
    elif stride and dilation:
        common = math.gcd(stride, dilation)
    else:  # which taps meet is known only at the call
        return [_Phases(slide, ZERO, slide.size, ONE, slide.size, ZERO, are_apart=False)]
    period, gap = slide.stride // common, slide.dilation // common
    taps, longer = slide.size // period, slide.size % period
    sets = (
        _Phases(slide, ZERO, longer, taps + 1, period, gap),
        _Phases(slide, longer, period - longer, taps, period, gap),
    )
    return [phases for phases in sets if ZERO not in (phases.count, phases.taps)]


def _reaches_every_place(slide: Slide) -> bool:
    sets = _phases_of(slide)
    return all(x.are_apart for x in sets) and total(x.count for x in sets) is slide.stride


@dataclass(frozen=True)
class _Convolution:
    dtype: DType
    batch: Index
    groups: Index
    # The channels in one group: of the image, and of the windows' values.
    inputs: Index
    outputs: Index
    slides: Sequence[Slide]
    counts: Shape

    @property
    def _sizes(self) -> Shape:
        return tuple(slide.size for slide in self.slides)

    @property
    def _extents(self) -> Shape:
        return tuple(slide.extent for slide in self.slides)

    def _padded(
        self, image: View, batch: Index, channel: Index, windows: Position, taps: Position
    ) -> Expr:
        places, inside = tap_places(self.slides, windows, taps)
        return select(inside, image.load((batch, channel, *places), inside), 0)

    def gather(self, image: View, weight: View, bias: View | None) -> View:
        """Each window's value."""

        def term(index: Position, inner: Position) -> Expr:
            (batch, group, output, *windows), (channel, *taps) = index, inner
            source = group * self.inputs + channel
            value = self._padded(image, batch, source, (*windows,), (*taps,))
            return value * weight.load((group * self.outputs + output, *inner))

        shape = (self.batch, self.groups, self.outputs, *self.counts)
        sums = fold_with(Op.ADD, self.dtype, shape, [self.inputs, *self._sizes], term)
        return _biased(_groups_joined(sums, 1), bias)

    def correlate(self, image: View, values: View) -> View:
        """The weight's gradient."""

        def term(index: Position, inner: Position) -> Expr:
            (group, output, channel, *taps), (batch, *windows) = index, inner
            source = group * self.inputs + channel
            value = self._padded(image, batch, source, (*windows,), (*taps,))
            return values.load((batch, group * self.outputs + output, *windows)) * value

        shape = (self.groups, self.outputs, self.inputs, *self._sizes)
        sums = fold_with(Op.ADD, self.dtype, shape, [self.batch, *self.counts], term)
        return _groups_joined(sums, 0)

    def spread(self, values: View, weight: View, bias: View | None) -> View:
        """The image that the windows add up to. Each set of phases writes its own places."""
        sets = list(itertools.product(*map(_phases_of, self.slides)))
        shape = (self.batch, self.groups * self.inputs, *self._extents)
        if all(slide.stride is ONE for slide in self.slides) and sets:
            sums = _groups_joined(self._phase_sums(values, weight, sets[0]), 1)
            return _biased(reshape(sums, shape), bias)
        if all(map(_reaches_every_place, self.slides)):
            image = generate(shape, lambda _: Unspecified(self.dtype, 0.0))
        else:
            image = _biased(generate(shape, lambda _: const(0, self.dtype)), bias)
        for phases in sets:
            image = self._placed(image, self._phase_sums(values, weight, phases), phases, bias)
        return image

    def _phase_sums(self, values: View, weight: View, phases: Sequence[_Phases]) -> View:
        """By batch, group, channel, each dimension's phase, and each dimension's position."""
        rank = len(phases)

        def term(index: Position, inner: Position) -> Expr:
            (batch, group, channel, *rest), (output, *terms) = index, inner
            windows = [*map(_Phases.window, phases, rest[rank:], terms)]
            taps = map(_Phases.tap, phases, rest[:rank], terms)
            inside = all_of(*map(within, windows, [0] * rank, self.counts))
            source = group * self.outputs + output
            value = select(inside, values.load((batch, source, *windows), inside), 0)
            return value * weight.load((source, channel, *taps))

        shape = [self.batch, self.groups, self.inputs]
        shape += [x.count for x in phases] + [x.length for x in phases]
        return fold_with(Op.ADD, self.dtype, shape, [self.outputs, *(x.taps for x in phases)], term)

    def _placed(
        self, image: View, sums: View, phases: Sequence[_Phases], bias: View | None
    ) -> View:
        if ZERO in sums.shape:
            return image
        rank, axes = len(phases), make_axes("i", sums.shape)
        batch, group, channel, *rest = positions(axes)
        places = [*map(_Phases.place, phases, rest[:rank], rest[rank:])]
        index = (batch, group * self.inputs + channel, *places)
        inside = all_of(*map(within, places, [0] * rank, self._extents))
        value, base = sums.load(positions(axes)), image.as_tensor()
        if all(x.are_apart for x in phases):
            value = value if bias is None else value + bias.load(index[1:2])
            write = value, inside, None, axes
            return View.of(Scattered(self.dtype, image.shape, base, axes, index, *write))
        adding = value, inside, Op.ADD, axes[:3]
        return View.of(Scattered(self.dtype, image.shape, base, axes, index, *adding))


def _groups_joined(x: View, dim: int) -> View:
    return reshape(x, (*x.shape[:dim], x.shape[dim] * x.shape[dim + 1], *x.shape[dim + 2 :]))


def _biased(sums: View, bias: View | None) -> View:
    if bias is None:
        return sums
    return generate(sums.shape, lambda index: sums.load(index) + bias.load(index[1:2]))


def _require_nonempty(step: Step, *extents: IndexLike) -> None:
    """Eager takes some empty ones. Only such a call is refused, and not the whole op."""
    if any(step.path.example(as_index(extent)) < 1 for extent in extents):
        raise EagerError(f"{step.name} is given an empty dimension", "", current_line())
    step.path.require(*(at_least(extent, 1) for extent in extents))


def _ordinary(
    step: Step,
    x: View,
    weight: View,
    stride: Setting,
    padding: Setting | str,
    dilation: Setting,
    groups: IndexLike,
) -> _Convolution:
    outputs, inputs, *size = weight.shape
    margins = 0 if isinstance(padding, str) else padding
    slides = slides_over(x.shape[2:], size, stride, margins, dilation)
    if padding == "same":
        reaches = [(slide.size - 1) * slide.dilation for slide in slides]
        slides = [
            replace(s, before=n // 2, after=n - n // 2)
            for s, n in zip(slides, reaches, strict=True)
        ]
    step.path.require(at_least(groups, 1))
    step.path.require_equal([x.shape[1], outputs % groups], [inputs * groups, 0])
    if inputs is ZERO:  # eager's result then has no channels either
        outputs = ZERO
    else:
        _require_nonempty(step, inputs, outputs, *size)
        step.path.require(*(at_least(n, 1) | at_least(0, x.shape[0]) for n in x.shape[2:]))
    counts = tuple(slide.count(step) for slide in slides)
    channels = as_index(groups), inputs, outputs // groups
    return _Convolution(step.working, x.shape[0], *channels, slides, counts)


def _transposed(
    step: Step,
    x: View,
    weight: View,
    stride: Setting,
    padding: Setting,
    dilation: Setting,
    extra: Setting,
    groups: IndexLike,
) -> _Convolution:
    """The convolution whose image is the result, and whose windows' values are `x`."""
    outputs, inputs, *size = weight.shape
    slides = slides_over(x.shape[2:], size, stride, padding, dilation)
    extents = [
        s.start(s.extent - 1) + (s.size - 1) * s.dilation + 1 - s.after + more
        for s, more in zip(slides, per_dimension(extra, len(size)), strict=True)
    ]
    _require_nonempty(step, groups, outputs, inputs, *x.shape[2:], *size, *extents)
    step.path.require_equal([x.shape[1], outputs % groups], [outputs, 0])
    for s, more in zip(slides, per_dimension(extra, len(size)), strict=True):
        step.path.require(*(within(n, 1, 1 << 31) for n in (s.stride, s.dilation)))
        step.path.require(*(within(n, 0, 1 << 31) for n in (s.before, more)))
        step.path.require(at_least(s.stride - 1, more) | at_least(s.dilation - 1, more))
    slides = [replace(s, extent=n) for s, n in zip(slides, extents, strict=True)]
    channels = as_index(groups), inputs, outputs // groups
    return _Convolution(step.working, x.shape[0], *channels, slides, x.shape[2:])


@rule("convolution")
def _convolve(
    step: Step,
    x: View,
    weight: View,
    bias: View | None,
    stride: Setting,
    padding: Setting | str,
    dilation: Setting,
    is_transposed: bool,
    extra: Setting,
    groups: IndexLike,
) -> View:
    batch = [0] * (x.rank < weight.rank)
    x = with_unit_dims(x, batch)
    if is_transposed:
        assert not isinstance(padding, str)
        how = _transposed(step, x, weight, stride, padding, dilation, extra, groups)
        channels = how.inputs
    else:
        how = _ordinary(step, x, weight, stride, padding, dilation, groups)
        channels = how.outputs
    if channels is ZERO:
        bias = None
    elif bias is not None:
        step.path.require_equal(bias.shape, [how.groups * channels])
    sums = how.spread(x, weight, bias) if is_transposed else how.gather(x, weight, bias)
    return without_unit_dims(sums, batch)


@rule("conv1d", "conv2d", "conv3d")
def _convolve_plainly(
    step: Step,
    x: View,
    weight: View,
    bias: View | None,
    stride: Setting,
    padding: Setting | str,
    dilation: Setting,
    groups: IndexLike,
) -> View:
    return _convolve(step, x, weight, bias, stride, padding, dilation, False, 0, groups)


@rule("conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
def _convolve_transposed(
    step: Step,
    x: View,
    weight: View,
    bias: View | None,
    stride: Setting,
    padding: Setting,
    extra: Setting,
    groups: IndexLike,
    dilation: Setting,
) -> View:
    return _convolve(step, x, weight, bias, stride, padding, dilation, True, extra, groups)


@rule("convolution_backward")
def _gradients(
    step: Step,
    grad: View,
    x: View,
    weight: View,
    _bias_shape: object,
    stride: Setting,
    padding: Setting,
    dilation: Setting,
    is_transposed: bool,
    extra: Setting,
    groups: IndexLike,
    _wanted: object,
) -> list[View]:
    if is_transposed:
        how = _transposed(step, x, weight, stride, padding, dilation, extra, groups)
        image, values, of_input = grad, x, how.gather(grad, weight, None)
    else:
        how = _ordinary(step, x, weight, stride, padding, dilation, groups)
        image, values, of_input = x, grad, how.spread(grad, weight, None)
    extents = (slide.extent for slide in how.slides)
    step.path.require_equal(image.shape, [how.batch, how.groups * how.inputs, *extents])
    step.path.require_equal(values.shape, [how.batch, how.groups * how.outputs, *how.counts])
    of_bias = reshape(reduce_dims(Op.ADD, grad, [0, *range(2, grad.rank)]), grad.shape[1:2])
    if how.inputs is ZERO:
        return [of_input, generate(weight.shape, lambda _: const(0, how.dtype)), of_bias]
    return [of_input, how.correlate(image, values), of_bias]
