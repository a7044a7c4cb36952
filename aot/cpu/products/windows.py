"""A convolution's sliding windows, found in the indices of its image."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from aot.cpu.schedule.vectors import Span
from aot.ir.expr import FALSE, Const, Expr, NonNegative
from aot.ir.index import ZERO, Axis, Index, Indirect, axes_of, ceil_divide, maximum, minimum
from aot.ir.node import find, replace, substitute

# How far past its outputs a window may reach.
_MOST_HALO = 64
_MOST_STRIDE = 4
# Each stride and dilation that a window may have.
_SPACINGS = [(n, 1) for n in range(1, _MOST_STRIDE + 1)] + [(1, n) for n in range(2, _MOST_HALO)]


@dataclass(frozen=True)
class Window:
    """The operand depends on two axes only through `stride * output + dilation * tap`."""

    output: Axis
    tap: Axis
    # One of these is 1.
    stride: int
    dilation: int

    @property
    def reach(self) -> int:
        return self.dilation * ((self.tap.extent.constant or 1) - 1)

    @property
    def halo(self) -> int:
        """The places of each phase, beyond one for each output."""
        return self.reach // self.stride

    def at(self, first: Index, place: Index) -> dict[Axis, Index]:
        """An output and a tap that read the element so far past the first of an output's window."""
        if self.dilation == 1:
            return {self.output: first, self.tap: place}
        return {self.output: first + place, self.tap: ZERO}


def find_windows(
    value: Expr, outputs: Sequence[Axis], taps: Sequence[Axis]
) -> Iterator[Window | None]:
    """For each output, from the last. Each takes the last tap that suits it and is still free."""
    free = [*reversed(taps)]
    for output in reversed(outputs):
        if window := _window(value, output, free):
            free.remove(window.tap)
        yield window


def _window(value: Expr, output: Axis, taps: Sequence[Axis]) -> Window | None:
    """With the first tap on which every index depends as on the output, in one proportion."""
    indices = find(Index, value)
    for tap in (x for x in taps if x in value.free):
        slopes = [(x.linear_in(output), x.linear_in(tap)) for x in indices]
        pairs = [
            (a[0], b[0])
            for a, b in slopes
            if a and b and not (a[0].free | b[0].free) & {output, tap}
        ]
        if len(pairs) < len(slopes):
            continue
        for stride, dilation in _SPACINGS:
            if all(a * dilation is b * stride for a, b in pairs):
                window = Window(output, tap, stride, dilation)
                return window if 0 < window.halo <= _MOST_HALO else None
    return None


@dataclass(frozen=True)
class Padding:
    """The image is one constant wherever a margin is negative."""

    value: Const
    # Each is linear in one window's output, and depends on nothing but that, its tap and sizes.
    margins: tuple[Index, ...]

    def inside(self, output: Axis, span: Span, taps: Mapping[Axis, Index]) -> Span:
        """The outputs for which these taps are not padding. It may end before it begins."""
        begin, end = span.begin, span.end
        for margin in (x for x in self.margins if output in x.free):
            slope = (margin.stride(output) or ZERO).constant or 0
            rest = substitute(margin, {**taps, output: ZERO})
            if slope > 0:
                begin = maximum(begin, ceil_divide(-rest, slope))
            else:
                end = minimum(end, rest // -slope + 1)
        return Span(begin, end)


def padding_of(image: Expr, windows: Sequence[Window]) -> Padding | None:
    """Along the given windows."""
    margins: dict[Const, list[Index]] = {}
    for test in find(NonNegative, image):
        margin, value = test.index, replace(image, {test: FALSE})
        if isinstance(value, Const) and any(_slides_with(margin, x) for x in windows):
            margins.setdefault(value, []).append(margin)
    return next((Padding(value, tuple(found)) for value, found in margins.items()), None)


def _slides_with(margin: Index, window: Window) -> bool:
    is_own = {*axes_of(margin)} == {window.output, window.tap} and not find(Indirect, margin)
    return is_own and bool((margin.stride(window.output) or ZERO).constant)
