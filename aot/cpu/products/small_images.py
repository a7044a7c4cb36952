"""Convolutions of a model's small images, whose short rows would leave lanes idle.

The lanes run along the output channels instead. The weights are packed once, as a derived constant,
and each pixel is broadcast from the padded image.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from aot.cpu.products.banded import Band, Banded
from aot.cpu.products.blocked import ROW_BLOCK, Shape, even_blocks
from aot.cpu.products.constant_weights import is_plain_weight, packed_weights
from aot.cpu.products.packing import Packer
from aot.cpu.products.panels import SKEW_BYTES, Block, Panel, UnevenRows
from aot.cpu.products.runs import held, held_block
from aot.cpu.products.units import Tiles, Unit, unit_for
from aot.cpu.schedule.vectors import Span
from aot.ir.expr import at_least
from aot.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    Size,
    as_index,
    ceil_divide,
    place_in,
    points_in,
    ravel,
)
from aot.ir.tensor import Buffer
from aot.loops.builder import Builder

# In a larger image, bands of pixels fill the lanes well.
_WIDEST, _MOST_PIXELS = 32, 1024
# Of one task, so that its sums stay in the second-level cache.
_MOST_SUMS, _MOST_CHANNELS = 1 << 16, 256


@dataclass(frozen=True)
class SmallImages(Banded):
    """The product's rows, which are the channels, are the register tile's columns."""

    @cached_property
    def unit(self) -> Unit:
        return unit_for(self.product, replace(self.target, prefetched_rows=1))

    def is_legal(self) -> bool:
        if not super().is_legal() or self.product.batch or self.unit.group > 1:
            return False
        (weights, *others), (channels, *more) = self.product.row_operands, self.product.rows
        is_plain = is_plain_weight(weights)
        is_fixed = all(x.extent.constant for x in (*self._pixels, *self.product.summed))
        if others or more or len(self.product.reductions) > 1 or not (is_plain and is_fixed):
            return False
        return (channels.extent.constant or 1) % self.unit.columns == 0

    @property
    def pays(self) -> bool:
        width, pixels = self._pixels[-1].extent, points_in(self._pixels)
        return (width.constant or 0) <= _WIDEST and (pixels.constant or 0) <= _MOST_PIXELS

    @property
    def _pixels(self) -> tuple[Axis, ...]:
        return tuple(window.output for window in self.windows)

    @property
    def most_area(self) -> Index:
        return self.padded_area([Span(ZERO, axis.extent) for axis in self._pixels])

    @cached_property
    def largest_block(self) -> Shape:
        pixels, tile = points_in(self._pixels).constant or 1, self.unit.columns
        return Shape(max(min(_MOST_SUMS // pixels, _MOST_CHANNELS) // tile, 1) * tile, pixels)

    @property
    def sizes(self) -> Mapping[Size, Index]:
        channels, most = points_in(self.product.rows), self.largest_block.rows
        return even_blocks(ROW_BLOCK, channels, most, self.unit.columns, points_in(self.images))

    @property
    def grid(self) -> Sequence[Index]:
        """Tasks that follow one another have the same weights."""
        blocks = ceil_divide(points_in(self.product.rows), ROW_BLOCK)
        return [blocks, *(axis.extent for axis in self.images)]

    def __str__(self) -> str:
        return f"{self.unit.rows} pixels x {self.unit.columns} channels, on weights packed once"

    @cached_property
    def _packed_weights(self) -> Buffer:
        (weights,), (channel,) = self.product.row_operands, self.product.rows
        return packed_weights(weights, channel, self.product.summed, self.unit.columns)

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        number, *image = task
        one = self.product.at(
            {x: held(out, "image", at) for x, at in zip(self.images, image, strict=True)}
        )
        (reduce,), most, pixels = one.reductions, self.largest_block, points_in(self._pixels)
        channels = held_block(out, number, ROW_BLOCK, points_in(one.rows))
        dtype = reduce.operands[0].dtype
        pitch = most.rows + SKEW_BYTES // dtype.itemsize
        memory = out.allocate("sums", dtype, (most.columns + self.unit.rows) * pitch)
        sums = {reduce: Panel(memory, ZERO, as_index(pitch), ONE)}
        spans = [Span(ZERO, axis.extent) for axis in self._pixels]
        terms = Span(ZERO, points_in(self.depth.major))
        band = Band(out, one, channels, Span(ZERO, pixels), terms, sums, spans)
        length = self.depth_block(terms.length)
        with out.loop("depth", ceil_divide(terms.length, length)) as block:
            self._multiply_block(band, held_block(out, block, length, terms.length))
        axis = Axis("channel", channels.length)
        values = {one.rows[0]: channels.begin + axis}
        self.write_results(
            band, one.kernel.stores, (axis, *self._pixels), values, place_in(self._pixels), axis + 0
        )

    def _multiply_block(self, band: Band, terms: Span) -> None:
        out, unit, one = band.out, self.unit, band.product
        (weights,), (image,) = one.row_operands, one.column_operands
        ((reduce, sums),) = band.sums.items()
        packer = Packer(out, self.target, unit.group, unit.depth_step, self.most_terms)
        padded = self.padded(
            band, packer, Block(image, one.columns, band.columns, self.depth, terms)
        )
        start = ravel(self._pixels, self.padded_lengths(band.spans))
        pixels = UnevenRows(
            padded.buffer, start, ZERO, padded.depth_stride, ZERO, padded.taps, self._pixels
        )
        step, tile_size = self.depth.unit * unit.columns, points_in(one.summed) * unit.columns
        first = band.rows.begin * points_in(one.summed) + terms.begin * step
        with out.loop("channels", band.rows.length // unit.columns) as tile:
            here = held(out, "weights", first + tile * tile_size)
            ahead = out.cursor("ahead", here + tile_size)
            with out.only_if(at_least((tile + 1) * unit.columns, band.rows.length)):
                out.move(ahead, first + terms.length * step)
            panel = Panel(self._packed_weights, here, ONE, as_index(unit.columns)).by_taps(
                self.depth
            )
            # Each pixel of the first few tiles fetches one line of the next weights at each step.
            line = SKEW_BYTES // weights.dtype.itemsize
            upcoming = [
                Panel(panel.buffer, ahead + at * line, as_index(line), as_index(step))
                for at in range(unit.rows)
            ]
            counts = band.columns.length, as_index(unit.columns), terms.length, self.depth.minor
            part, is_first = replace(sums, start=tile * unit.columns), at_least(0, terms.begin)
            unit.multiply(
                out,
                Tiles(reduce, {image: pixels}, {weights: panel}, *counts, part, is_first, upcoming),
            )
