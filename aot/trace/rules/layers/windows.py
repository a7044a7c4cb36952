"""Sliding windows: pooling and unfolding."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Expr, all_of, at_least, const, index_value, select, within
from aot.ir.index import (
    ONE,
    ZERO,
    Index,
    IndexLike,
    as_index,
    ceil_divide,
    maximum,
    minimum,
    product,
    ravel,
)
from aot.ir.ops import Op
from aot.ir.reduce import Values, combiner
from aot.trace.rules.build import (
    fold,
    fold_with,
    is_of_sizes,
    require_filled,
)
from aot.trace.rules.movement.views import reshape
from aot.trace.rules.pointwise.arithmetic import is_nan
from aot.trace.rules.rows.reductions import mean_over
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.maps import Position, Shape
from aot.trace.tensors.view import View, generate

Setting = Sequence[IndexLike] | int
# From a window and one of its taps to a place in the input, and whether the input has it.
Window = Callable[[Position, Position], tuple[Position, Expr]]

_NOWHERE = const(DType.int64.highest, DType.int64)


@dataclass(frozen=True)
class Slide:
    """A window's way along one dimension."""

    extent: Index
    size: Index
    stride: Index
    before: Index
    after: Index
    dilation: Index

    def count(self, step: Step, ceil_mode: bool = False) -> Index:
        settings = self.stride, self.before, self.dilation
        step.path.require(*(within(n, 0, 1 << 31) for n in settings if not is_of_sizes(n)))
        room = self.extent + self.before + self.after - (self.size - 1) * self.dilation - 1
        count = room // self.stride + 1
        if ceil_mode:  # but the last window must start inside the input
            starts = ceil_divide(self.extent + self.before, self.stride)
            count = minimum(ceil_divide(room, self.stride) + 1, starts)
        step.path.require(at_least(count, 1), at_least(self.size, 1), at_least(self.stride, 1))
        return count

    def start(self, window: Index) -> Index:
        return window * self.stride - self.before


def per_dimension(setting: Setting, rank: int) -> list[Index]:
    values = [setting] if isinstance(setting, int) else list(setting)
    return [*map(as_index, values * rank if len(values) == 1 else values)]


def slides_over(
    extents: Shape, size: Setting, stride: Setting, padding: Setting, dilation: Setting = 1
) -> list[Slide]:
    settings = (
        per_dimension(x, len(extents)) for x in (size, stride or size, padding, padding, dilation)
    )
    return [Slide(*fields) for fields in zip(extents, *settings, strict=True)]


def tap_places(
    slides: Sequence[Slide], windows: Position, taps: Position, may_overhang: bool = False
) -> tuple[Position, Expr]:
    """Where a tap of a window falls, and whether that is inside the input."""
    places: list[Index] = []
    inside: Expr = TRUE
    for slide, window, tap in zip(slides, windows, taps, strict=True):
        places.append(slide.start(window) + tap * slide.dilation)
        if slide.before is not ZERO:
            inside &= at_least(places[-1], 0)
        if slide.after is not ZERO or may_overhang:
            inside &= at_least(slide.extent - 1, places[-1])
    return tuple(places), inside


def _spatial_rank(step: Step) -> int:
    return next(int(letter) for letter in step.name if letter.isdigit())


def _pooled_shape(step: Step, x: View, slides: Sequence[Slide], ceil_mode: bool) -> Shape:
    require_filled(step, x, len(slides))
    for slide in slides:
        step.path.require(at_least(slide.dilation, 1))
        step.path.require(within(2 * slide.before, 0, (slide.size - 1) * slide.dilation + 2))
    return (*x.shape[: -len(slides)], *(slide.count(step, ceil_mode) for slide in slides))


@rule("avg_pool1d", "avg_pool2d", "avg_pool3d")
def _average_pool(
    step: Step,
    x: View,
    size: Setting,
    stride: Setting,
    padding: Setting,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None = None,
) -> View:
    rank = _spatial_rank(step)
    slides = slides_over(x.shape[-rank:], size, stride, padding)
    shape = _pooled_shape(step, x, slides, ceil_mode)
    if rank == 3:  # here eager does not count the padding
        step.path.require(*(at_least(slide.extent, slide.size) for slide in slides))

    def term(index: Position, taps: Position) -> Expr:
        places, inside = tap_places(slides, index[-rank:], taps, ceil_mode)
        return select(inside, x.load((*index[:-rank], *places), inside), 0)

    def covered(slide: Slide, window: Index) -> Index:
        if not ceil_mode and (counts_padding or slide.before is ZERO):
            return slide.size
        start = slide.start(window)
        if counts_padding:
            return minimum(start + slide.size, slide.extent + slide.after) - start
        return minimum(start + slide.size, slide.extent) - maximum(start, 0)

    def mean(index: Position) -> Expr:
        count = divisor or product(map(covered, slides, index[-rank:]))
        return sums.load(index) / index_value(count, step.working)

    sums = fold_with(Op.ADD, step.working, shape, [slide.size for slide in slides], term)
    return generate(shape, mean)


def _first_largest(dtype: DType) -> Callable[[Values, Values], Values]:
    """Over (value, place): as eager pools, ties go to the first place, but NaNs to the last."""

    def combine(left: Values, right: Values) -> Values:
        (a, a_at), (b, b_at) = left, right
        both_nan = is_nan(a) & is_nan(b)
        keep = select(both_nan, a_at > b_at, is_nan(a) | (a > b) | (a.eq(b) & (a_at < b_at)))
        return select(keep, a, b), select(keep, a_at, b_at)

    return combine


@rule(*(f"max_pool{rank}d{ending}" for rank in (1, 2, 3) for ending in ("", "_with_indices")))
def _max_pool(
    step: Step,
    x: View,
    size: Setting,
    stride: Setting,
    padding: Setting,
    dilation: Setting,
    ceil_mode: bool,
) -> View | tuple[View, View]:
    rank = _spatial_rank(step)
    slides = slides_over(x.shape[-rank:], size, stride, padding, dilation)
    shape, sizes = _pooled_shape(step, x, slides, ceil_mode), [slide.size for slide in slides]
    window = functools.partial(tap_places, slides, may_overhang=ceil_mode)
    largest, places = _largest(step, x, shape, sizes, window)
    if not step.name.endswith("indices"):
        return largest
    if all(slide.dilation is ONE or slide.before is ZERO for slide in slides):
        return largest, places

    def place(index: Position) -> Expr:
        """A dilated window may step over the whole input. Eager then names the place after it."""
        starts = [slide.start(at) for slide, at in zip(slides, index[-rank:], strict=True)]
        firsts = [maximum(n, n % slide.dilation) for slide, n in zip(slides, starts, strict=True)]
        found = places.load(index)
        return select(found.eq(_NOWHERE), index_value(ravel(firsts, x.shape[-rank:])), found)

    return largest, generate(shape, place)


def _largest(
    step: Step, x: View, shape: Sequence[IndexLike], sizes: Sequence[IndexLike], window: Window
) -> tuple[View, View]:
    """Each window's largest value, and its place among the pooled dimensions."""
    rank, dtype = len(sizes), step.working

    def term(index: Position, taps: Position) -> Values:
        places, inside = window(index[-rank:], taps)
        value = select(inside, x.load((*index[:-rank], *places), inside), dtype.lowest)
        return value, select(inside, index_value(ravel(places, x.shape[-rank:])), _NOWHERE)

    largest = fold_with(Op.MAX, dtype, shape, sizes, lambda *at: term(*at)[0]).typed(x.dtype)
    how = combiner([const(dtype.lowest, dtype), _NOWHERE], _first_largest(dtype))
    return largest, fold(how, shape, sizes, term)[1]


@dataclass(frozen=True)
class _Adaptive:
    """So many windows along each of the last dimensions, which together cover it."""

    extents: Shape
    counts: Sequence[IndexLike]

    @property
    def widest(self) -> list[Index]:
        pairs = zip(self.extents, self.counts, strict=True)
        return [ceil_divide(n, count) + (n % count is not ZERO) for n, count in pairs]

    def spans(self, windows: Position) -> list[tuple[Index, Index]]:
        each = zip(windows, self.extents, self.counts, strict=True)
        return [(at * n // count, ceil_divide((at + 1) * n, count)) for at, n, count in each]

    def taps(self, windows: Position, taps: Position) -> tuple[Position, Expr]:
        pairs = list(zip(self.spans(windows), taps, strict=True))
        inside = all_of(*(at_least(end - 1, start + tap) for (start, end), tap in pairs))
        return tuple(start + tap for (start, _), tap in pairs), inside


@rule(*(f"{start}adaptive_avg_pool{rank}d" for rank in (1, 2, 3) for start in ("", "_")))
def _adaptive_average_pool(step: Step, x: View, counts: Sequence[IndexLike]) -> View:
    rank = _spatial_rank(step)
    windows, shape = _Adaptive(x.shape[-rank:], counts), (*x.shape[:-rank], *counts)
    step.path.require(*(at_least(count, 0) for count in counts))
    if all(count == 1 for count in counts):
        return mean_over(x, range(x.rank - rank, x.rank))
    step.path.require(*(at_least(extent, 1) for extent in windows.extents))

    def term(index: Position, taps: Position) -> Expr:
        places, inside = windows.taps(index[-rank:], taps)
        return select(inside, x.load((*index[:-rank], *places), inside), 0)

    def mean(index: Position) -> Expr:
        count = product(end - start for start, end in windows.spans(index[-rank:]))
        return sums.load(index) / index_value(count, step.working)

    sums = fold_with(Op.ADD, step.working, shape, windows.widest, term)
    return generate(shape, mean)


@rule(*(f"adaptive_max_pool{rank}d" for rank in (1, 2, 3)))
def _adaptive_max_pool(step: Step, x: View, counts: Sequence[IndexLike]) -> tuple[View, View]:
    rank = _spatial_rank(step)
    windows = _Adaptive(x.shape[-rank:], counts)
    step.path.require(*(at_least(count, 0) for count in counts))
    require_filled(step, x)
    return _largest(step, x, (*x.shape[:-rank], *counts), windows.widest, windows.taps)


@rule("im2col")
def _unfold(
    step: Step, x: View, size: Setting, dilation: Setting, padding: Setting, stride: Setting
) -> View:
    require_filled(step, x, 2)
    slides = slides_over(x.shape[-2:], size, stride, padding, dilation)
    sizes, counts = [slide.size for slide in slides], [slide.count(step) for slide in slides]

    def at(index: Position) -> Expr:
        places, inside = tap_places(slides, index[-2:], index[-4:-2])
        return select(inside, x.load((*index[:-4], *places), inside), 0)

    patches = generate((*x.shape[:-2], *sizes, *counts), at).typed(x.dtype)
    return reshape(patches, (*x.shape[:-3], x.shape[-3] * product(sizes), product(counts)))
