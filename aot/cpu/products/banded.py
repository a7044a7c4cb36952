"""Convolutions. A band of the image is padded once, and every tap reads it at an offset.

The lanes run along the band's rows laid end to end, so the few columns of its padding are computed
too, and dropped. A stride's phases are stored apart, so that every tap's vectors are contiguous.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from aot.cpu.products.blocked import ROW_BLOCK, Shape, Task, even_blocks, rounded_up
from aot.cpu.products.packed import Packed
from aot.cpu.products.packing import Packer
from aot.cpu.products.panels import Block, Panel
from aot.cpu.products.runs import Depth, held, held_block, runs
from aot.cpu.products.units import Unit, unit_for
from aot.cpu.products.windows import Window, find_windows
from aot.cpu.schedule.axes import Axes
from aot.cpu.schedule.variants import nest_of
from aot.cpu.schedule.vectors import Span
from aot.ir.expr import all_of, at_least, load
from aot.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    Size,
    as_index,
    ceil_divide,
    maximum,
    place_in,
    points_in,
    product,
    ravel,
)
from aot.ir.kernel import Kernel, filling
from aot.ir.node import substitute
from aot.ir.printer import index_text
from aot.loops.builder import Builder
from aot.passes.inline import only_where

# The places in a band.
_BAND = 576
# A band of an image has room for at least so many rows of outputs.
_FEWEST_LINES = 4
# The output channels in one task.
_MOST_CHANNELS = 128
_HEIGHT, _WIDTH, _BANDS = Size("band height"), Size("band width"), Size("band count")


@dataclass(frozen=True)
class Band(Task):
    # The outputs along each window's axis.
    spans: Sequence[Span]


@dataclass(frozen=True)
class Banded(Packed):
    @cached_property
    def unit(self) -> Unit:
        return unit_for(self.product, self.target, counts_channels=True)

    @cached_property
    def depth(self) -> Depth:
        return Depth.of(self.product.summed, self.target.depth_block)

    @cached_property
    def windows(self) -> tuple[Window, ...]:
        """Along the last axis of the columns, and if possible the one before."""
        one = self.product
        found = find_windows(one.column_operands[0], one.columns[-2:], self.depth.minor)
        return tuple(filter(None, takewhile(bool, found)))[::-1]

    def is_legal(self) -> bool:
        if not super().is_legal() or len(self.product.column_operands) > 1:
            return False
        return len(self.depth.major) == 1 and bool(self.windows)

    @property
    def walks_taps(self) -> bool:
        return self.unit.group == 1

    @property
    def parts(self) -> Index:
        return ONE

    @cached_property
    def largest_block(self) -> Shape:
        tile = self.tile
        rows = min(points_in(self.product.rows).constant or _MOST_CHANNELS, _MOST_CHANNELS)
        return Shape(rounded_up(rows, tile.rows), rounded_up(_BAND, tile.columns))

    @property
    def images(self) -> Sequence[Axis]:
        """The axes of which a task takes one point."""
        return (*self.product.batch, *self.product.columns[: -len(self.windows)])

    @property
    def sizes(self) -> Mapping[Size, Index]:
        *down, across = self.windows
        width, widest = across.output.extent, _BAND // (_FEWEST_LINES if down else 1) - across.halo
        sizes = {Size("bands across"): ceil_divide(width, widest)}
        sizes[_WIDTH] = ceil_divide(width, Size("bands across"))
        sizes[_BANDS] = points_in(self.images) * ceil_divide(width, _WIDTH)
        rows, most, bands = points_in(self.product.rows), self.largest_block.rows, as_index(_BANDS)
        # Rows are divided further only where an image has too few bands for the threads.
        for window in down:
            height, highest = window.output.extent, Size("highest band")
            sizes[highest] = as_index(_BAND) // (_WIDTH + across.halo)
            sizes[_HEIGHT] = ceil_divide(height, maximum(ceil_divide(height, highest), 1))
            bands *= ceil_divide(height, _HEIGHT)
        sizes |= self.depth_sizes(points_in(self.depth.major))
        return sizes | even_blocks(ROW_BLOCK, rows, most, self.tile.rows, bands)

    @property
    def _band_sizes(self) -> Sequence[Size]:
        return (_HEIGHT, _WIDTH)[-len(self.windows) :]

    @property
    def grid(self) -> Sequence[Index]:
        pairs = zip(self.windows, self._band_sizes, strict=True)
        bands = (ceil_divide(window.output.extent, size) for window, size in pairs)
        rows = ceil_divide(points_in(self.product.rows), ROW_BLOCK)
        return [*(axis.extent for axis in self.images), *bands, rows]

    def __str__(self) -> str:
        window = " x ".join(index_text(x.tap.extent) for x in self.windows)
        return f"padded bands for {window} taps, in tiles of {self.tile.rows} x {self.tile.columns}"

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        images, windows = self.images, self.windows
        one = self.product.at(
            {x: held(out, "image", at) for x, at in zip(images, task, strict=False)}
        )
        numbers = zip(task[len(images) :], self._band_sizes, windows, strict=False)
        spans = [held_block(out, n, size, window.output.extent) for n, size, window in numbers]
        rows = held_block(out, task[-1], ROW_BLOCK, points_in(one.rows))
        lengths = self.padded_lengths(spans)
        count = held(out, "count", ravel([x.length - 1 for x in spans], lengths) + 1)
        terms, sums = Span(ZERO, points_in(self.depth.major)), self.allocate_sums(out, one)
        band = Band(out, one, rows, Span(ZERO, count), terms, sums, spans)
        for done in self.sum_up(band):
            with runs(out, one.rows, done.rows) as run:
                down, values, row = run.over("row")
                across = [Axis(f"output{at}", span.length) for at, span in enumerate(spans)]
                values |= {
                    x.output: span.begin + at
                    for x, span, at in zip(windows, spans, across, strict=True)
                }
                self.write_results(
                    done, one.kernel.stores, (*down, *across), values, row, ravel(across, lengths)
                )

    def padded_lengths(self, spans: Sequence[Span]) -> list[Index]:
        return [span.length + x.halo for x, span in zip(self.windows, spans, strict=True)]

    def padded_area(self, spans: Sequence[Span]) -> Index:
        return product(self.padded_lengths(spans))

    @property
    def most_area(self) -> Index:
        """`_BAND` counts the halo along a line, but not the lines of halo."""
        return as_index(_BAND + sum(x.halo for x in self.windows[:-1]) * (_BAND // _FEWEST_LINES))

    def column_panel(self, task: Task, packer: Packer, block: Block) -> Panel:
        assert isinstance(task, Band)
        panel = self.padded(task, packer, block)
        if self.walks_taps:
            return panel
        (channel,), place = self.depth.major, Axis("place", task.columns.length)
        value = load(panel.buffer, (panel.offset(place, channel) + panel.taps,))
        channels = Span(ZERO, block.depth_span.length)
        return super().column_panel(
            task, packer, Block(value, (place,), task.columns, self.depth, channels)
        )

    @property
    def planes(self) -> tuple[Axis, ...]:
        """Of each channel: the taps that are no window's, and each window's phases."""
        others = (x for x in self.depth.minor if x not in (each.tap for each in self.windows))
        phases = (Axis(f"phase{at}", as_index(x.stride)) for at, x in enumerate(self.windows))
        return *others, *phases

    def padded(self, band: Band, packer: Packer, block: Block) -> Panel:
        """Some channels of the band. Each has a plane for every phase, and every other tap."""
        out, windows, lengths = band.out, self.windows, self.padded_lengths(band.spans)
        planes = self.planes
        others, phases = planes[: -len(windows)], planes[-len(windows) :]
        places = [Axis(f"place{at}", length) for at, length in enumerate(lengths)]
        channel = Axis("channel", block.depth_span.length)
        area = held(out, "area", self.padded_area(band.spans))
        values = {self.depth.major[0]: block.depth_span.begin + channel}
        inside = []
        for window, span, phase, place in zip(windows, band.spans, phases, places, strict=True):
            at = place * window.stride + phase
            values |= window.at(span.begin, at)
            if (window.reach + 1) % window.stride:  # the last phases are one place shorter
                inside.append(at_least((span.length - 1) * window.stride + window.reach, at))
        value = only_where(substitute(block.value, values), all_of(*inside))
        most = self.most_terms // self.depth.unit * points_in(planes) * self.most_area
        memory = out.allocate("band", value.dtype, most + self.unit.lanes)
        offset = place_in((channel, *planes)) * area + place_in(places)
        kernel = Kernel((channel, *planes, *places), (filling(memory, (), (offset,), value),))
        nest_of(kernel, self.target, False, Axes(places[-1])).write_serially(out)
        # The last tile's vectors reach past the last plane.
        end = Panel(memory, points_in((channel, *planes)) * area, ZERO, ONE)
        packer.zero(end, 0, 1, 0, self.unit.lanes)
        shifts = [x.dilation * x.tap for x in windows]
        plane = ravel(
            [*others, *(at % x.stride for at, x in zip(shifts, windows, strict=True))],
            [x.extent for x in planes],
        )
        within = ravel([at // x.stride for at, x in zip(shifts, windows, strict=True)], lengths)
        return Panel(
            memory,
            ZERO,
            ONE,
            points_in(planes) * area,
            as_index(self.tile.columns),
            plane * area + within,
        )
