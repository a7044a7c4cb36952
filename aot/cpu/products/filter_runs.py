"""Cuts a convolution's sum into runs of terms that lie side by side when channels come last."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from aot.cpu.products.windows import Window, find_windows
from aot.fuse.products.sides import Product
from aot.ir.index import Axis, as_index, points_in

# With so many terms a run repays keeping its sums, and with twice as many it is not worth joining.
_LONG_RUN = 128


@dataclass(frozen=True)
class Run:
    """The terms that one product takes, and which lie side by side in the copy."""

    # The window along the last axis, if the run takes all its taps.
    joined: Window | None
    # The windows that have a run for each tap.
    apart: tuple[Window, ...]
    # What the copy holds at each place: all of some summed axes, and a block of the channels.
    whole: tuple[Axis, ...]
    channel: Axis

    @property
    def windows(self) -> dict[Axis, Window]:
        """By their outputs."""
        return {x.output: x for x in (*self.apart, self.joined) if x}

    @property
    def taps(self) -> tuple[Axis, ...]:
        return tuple(window.tap for window in self.apart)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return *([self.joined.tap] if self.joined else []), *self.whole, self.channel

    @property
    def terms(self) -> int:
        return fixed_points(self.axes)


def fixed_points(axes: Sequence[Axis]) -> int:
    """0 if only a call knows how many."""
    return points_in(axes).constant or 0


def windows_of(product: Product) -> tuple[Window, ...]:
    """In the order of the pixels' axes. The first summed axis is taken to be the channels'."""
    found = find_windows(product.row_operands[0], product.rows, product.summed[1:])
    return tuple(filter(None, found))[::-1]


def run_of(product: Product, windows: tuple[Window, ...], most_terms: int) -> Run:
    channel, *others = product.summed
    *apart, last = windows
    whole = tuple(x for x in others if x not in (window.tap for window in windows))
    run = Run(None, windows, whole, channel)
    is_contiguous = last.dilation == 1 and last.output is product.rows[-1]
    if is_contiguous and run.terms < 2 * _LONG_RUN:
        run = Run(last, tuple(apart), whole, channel)
    while run.apart and run.terms < _LONG_RUN:  # the copy then repeats each element
        run = replace(run, apart=run.apart[:-1], whole=(run.apart[-1].tap, *run.whole))
    count, most = fixed_points([channel]), most_terms // fixed_points(run.axes[:-1])
    block = max((n for n in range(1, most + 1) if count % n == 0), default=1)
    return replace(run, channel=Axis("channel", as_index(block)))
