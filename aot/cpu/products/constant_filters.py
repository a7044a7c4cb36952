"""A model's convolutions, whose filters are packed once, as a derived constant.

The lanes run along the output channels. A box of the image is copied with its channels last, so
that each tap, or each line of taps, is a plain product with a run of that copy. A pixel for which
such a run lies in the padding takes no part in that product. It starts from what the padding adds,
which is a derived constant too: zero, unless a weight is not finite.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from aot.cpu.products.blocked import Blocked, Shape, Task
from aot.cpu.products.constant_weights import (
    constant_table,
    fills_tiles,
    is_plain_weight,
    packed_weights,
    stream_weights,
    strips_of,
    tile_of,
)
from aot.cpu.products.filter_runs import Run, fixed_points, run_of, windows_of
from aot.cpu.products.panels import (
    MOST_IN_A_BOX,
    BoxRows,
    Panel,
    reciprocal,
    runs_along_depth,
)
from aot.cpu.products.runs import Depth, held, held_block
from aot.cpu.products.units import Tiles, VectorUnit, lane_bytes, unit_for
from aot.cpu.products.windows import Padding, Window, padding_of
from aot.cpu.schedule.base import THREADS
from aot.cpu.schedule.variants import nest_of
from aot.cpu.schedule.vectors import Span
from aot.ir.expr import FALSE, Expr, all_of, at_least, load, select
from aot.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    Size,
    as_index,
    ceil_divide,
    maximum,
    minimum,
    place_in,
    points_in,
    product,
    ravel,
    row_major_strides,
    unravel,
)
from aot.ir.kernel import Kernel, filling
from aot.ir.node import replace as replace_nodes
from aot.ir.node import substitute
from aot.ir.reduce import Reduce
from aot.ir.tensor import Buffer
from aot.loops.builder import Builder
from aot.passes.reindex import merge_axes

_SHORTEST_RUN = 16
# The fewest pixels that a box has room for, and the fewest lines, whose neighbours it copies too.
_FEWEST_PIXELS, _FEWEST_LINES = 48, 4
# So many tasks for each thread let a fast one take over from a slow one.
_TASKS_FOR_A_THREAD = 4


@dataclass(frozen=True)
class ConstantFilters(Blocked):
    """The product's rows are the pixels, and its columns are the output channels."""

    def is_legal(self) -> bool:
        if not super().is_legal():
            return False
        one = self.product
        sides = (one.columns, one.row_operands, one.column_operands, one.reductions)
        if one.batch or any(len(x) != 1 for x in sides) or not is_plain_weight(self._weights):
            return False
        if not (fixed_points(one.columns) and fixed_points(one.summed) and self._windows):
            return False
        is_plain = unit_for(one, self.target).group == 1
        return is_plain and self._weights.dtype.itemsize == lane_bytes(one)

    @property
    def pays(self) -> bool:
        fits = _SHORTEST_RUN <= self._run.terms <= 2 * self.target.depth_block
        return fits and fills_tiles(self.product, self.tile)

    @cached_property
    def unit(self) -> VectorUnit:
        unit = unit_for(self.product, self.target)
        assert isinstance(unit, VectorUnit)
        return unit

    @property
    def _weights(self) -> Expr:
        return self.product.column_operands[0]

    @cached_property
    def _windows(self) -> tuple[Window, ...]:
        return windows_of(self.product)

    @cached_property
    def _run(self) -> Run:
        return run_of(self.product, self._windows, self.target.depth_block)

    @cached_property
    def _padding(self) -> Padding | None:
        return padding_of(self.product.row_operands[0], self._run.apart)

    @property
    def depth(self) -> Depth:
        return Depth(self.product.summed[:1], self.product.summed[1:])

    @cached_property
    def tile(self) -> Shape:
        return tile_of(self.product, self.unit)

    @cached_property
    def largest_block(self) -> Shape:
        run = self._run
        places = math.prod(window.stride for window in run.windows.values())
        pixel_bytes = places * fixed_points((*run.whole, run.channel)) * lane_bytes(self.product)
        pixels = self.target.panel_bytes * 3 // 2 // pixel_bytes
        return Shape(min(max(pixels, _FEWEST_PIXELS), MOST_IN_A_BOX), self.tile.columns)

    @property
    def _lengths(self) -> list[Size]:
        """Of a box, along each axis of the pixels."""
        return [Size(f"box length {at}") for at in range(len(self.product.rows))]

    @property
    def sizes(self) -> Mapping[Size, Index]:
        extents = [axis.extent for axis in self.product.rows]
        tiles = ceil_divide(points_in(self.product.columns), self.tile.columns)
        share = product(extents) * tiles // (THREADS * _TASKS_FOR_A_THREAD)
        pixels = Size("box pixels")
        sizes = {pixels: minimum(maximum(share, 2 * _FEWEST_PIXELS), self.largest_block.rows)}
        room = as_index(pixels)
        longest = minimum(
            room, self.largest_block.rows // min(_FEWEST_LINES, len(self._windows) ** 2)
        )
        for length, extent in reversed([*zip(self._lengths, extents, strict=True)]):
            sizes[count := Size(f"{length.name} count")] = ceil_divide(extent, longest)
            sizes[length] = ceil_divide(extent, count)
            longest = room = room // length
        return sizes

    @property
    def grid(self) -> Sequence[Index]:
        pairs = zip(self.product.rows, self._lengths, strict=True)
        boxes = (ceil_divide(axis.extent, length) for axis, length in pairs)
        return [*boxes, ceil_divide(points_in(self.product.columns), self.tile.columns)]

    @property
    def nanoseconds(self) -> Index:
        terms = points_in((*self.kernel.outer, *self.kernel.inner))
        return terms // self.unit.terms_in_a_nanosecond

    def __str__(self) -> str:
        tile = f"{self.unit.rows} pixels x {min(self.unit.columns, self.tile.columns)} channels"
        return f"{tile}, in runs of {self._run.terms} terms, on filters packed once"

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        one, (*numbers, across) = self.product, task
        box = {
            axis: held_block(out, number, length, axis.extent)
            for axis, number, length in zip(one.rows, numbers, self._lengths, strict=True)
        }
        columns = held_block(out, across, self.tile.columns, points_in(one.columns))
        terms, sums = Span(ZERO, points_in(self.depth.major)), self.allocate_sums(out, one)
        pixels = Span(ZERO, product(span.length for span in box.values()))
        for done in self.sum_up(Box(out, one, pixels, columns, terms, sums, box)):
            axes, values = _over(box | {one.columns[0]: done.columns})
            row = place_in(axes[:-1])
            self.write_results(done, one.kernel.stores, axes, values, row, axes[-1] + 0)

    def sum_up(self, task: Task) -> Iterator[Task]:
        assert isinstance(task, Box)
        out, run, tile = task.out, self._run, self.tile.columns
        blocks, taps = task.terms.length // run.channel.extent, points_in(run.taps)
        size, first = run.terms * tile, task.columns.begin * points_in(task.product.summed)
        self._start_sums(task)
        with out.loop("block", blocks) as block:
            copy = self._copy(task, held(out, "block", block))
            with out.loop("tap", taps) as tap:
                here = held(out, "weights", first + (block * taps + tap) * size)
                self._multiply(task, copy, tap, strips_of(self._packed, here, as_index(run.terms)))
        yield task

    @cached_property
    def _packed(self) -> Buffer:
        run, channel = self._run, self.product.summed[0]
        block = Axis("block", channel.extent // run.channel.extent)
        weights = substitute(self._weights, {channel: place_in((block, run.channel))})
        output, tile = self.product.columns[0], self.tile.columns
        return packed_weights(weights, output, tile, self.unit, (block, *run.taps), run.axes)

    def _start_sums(self, task: Box) -> None:
        ((reduce, sums),), run, (output,) = task.sums.items(), self._run, task.product.columns
        axes, values = _over(task.spans | {output: Span(ZERO, as_index(self.tile.columns))})
        start: Expr = reduce.combiner.identity[0]
        if padding := self._padding:
            width = ceil_divide(output.extent, self.tile.columns) * self.tile.columns
            padded = Axis("output", width)
            term = replace_nodes(reduce.operands[0], {task.product.row_operands[0]: padding.value})
            term = substitute(term, {output: minimum(padded, output.extent - 1)})
            summed = tuple(x for x in task.product.summed if x not in run.taps)
            (added,) = Reduce(summed, (term,), reduce.combiner).components
            table = constant_table((*run.taps, padded), added)
            is_inside = all_of(*(at_least(x, 0) for x in padding.margins))
            each = load(table, (place_in(run.taps) * width + task.columns.begin + output,))
            each = substitute(select(is_inside, start, each), values)
            for tap in range(fixed_points(run.taps)):
                at = unravel(tap, [x.extent for x in run.taps])
                (start,) = reduce.combiner(
                    [start], [substitute(each, dict(zip(run.taps, at, strict=True)))]
                )
        store = filling(sums.buffer, (), (sums.offset(place_in(axes[:-1]), axes[-1]),), start)
        nest_of(merge_axes(Kernel(axes, (store,))), self.target, False).write_serially(task.out)

    def _places(self, lengths: Sequence[Index]) -> list[Index]:
        """Of the copy of a box, along each axis."""
        windows = map(self._run.windows.get, self.product.rows)
        return [
            (length - 1) * x.stride + x.reach + 1 if x else length
            for x, length in zip(windows, lengths, strict=True)
        ]

    def _copy(self, task: Box, block: Index) -> Buffer:
        out, run, (image,) = task.out, self._run, task.product.row_operands
        lengths = self._places([span.length for span in task.spans.values()])
        places = [Axis(f"place{at}", held(out, "places", n)) for at, n in enumerate(lengths)]
        values: dict[Axis, Index] = {}
        for (axis, span), place in zip(task.spans.items(), places, strict=True):
            window = run.windows.get(axis)
            values |= window.at(span.begin, place + 0) if window else {axis: span.begin + place}
        deep: Sequence[Axis] = (*run.whole, run.channel)
        channel, at = task.product.summed[0], [x + 0 for x in deep]
        if not runs_along_depth(image, task.product.rows, [channel]):
            # One axis, so that it is transposed in whole tiles.
            joined = Axis("deep", points_in(deep))
            deep, at = [joined], [*unravel(joined, [x.extent for x in deep])]
        values |= zip(run.whole, at, strict=False)
        values[channel] = block * run.channel.extent + at[-1]
        most = product(self._places([x + 0 for x in self._lengths])) * points_in(deep)
        memory = out.allocate("image", image.dtype, most)
        axes = (*places, *deep)
        store = filling(memory, (), (place_in(axes),), substitute(image, values))
        nest_of(merge_axes(Kernel(axes, (store,))), self.target, False).write_serially(out)
        return memory

    def _multiply(self, task: Box, copy: Buffer, tap: Index, weights: Panel) -> None:
        """One run, for the pixels at which it is inside the image."""
        out, run, ((reduce, sums),) = task.out, self._run, task.sums.items()
        taps = dict(zip(run.taps, unravel(tap, [x.extent for x in run.taps]), strict=True))
        lengths = [span.length for span in task.spans.values()]
        place = points_in((*run.whole, run.channel))
        pitches = row_major_strides([*self._places(lengths), place])
        firsts, counts, steps, corner = [], [], [], ZERO
        for (axis, span), pitch in zip(task.spans.items(), pitches, strict=False):
            inside = self._padding.inside(axis, span, taps) if self._padding else span
            firsts.append(held(out, "first", inside.begin - span.begin))
            counts.append(held(out, "count", maximum(inside.length, 0)))
            window = run.windows.get(axis)
            steps.append(held(out, "step", pitch * (window.stride if window else 1)))
            corner += firsts[-1] * steps[-1]
            if window and window.tap in taps:
                corner += taps[window.tap] * window.dilation * pitch
        pixels = held(out, "pixels", product(counts))
        with out.only_if(at_least(pixels, 1)):
            rows = [held(out, "rows", x) for x in row_major_strides(counts)]
            inverses = [held(out, "inverse", reciprocal(x)) for x in rows]

            def box(buffer: Buffer, start: Index, steps: Sequence[Index]) -> BoxRows:
                sides = tuple(zip(rows, inverses, steps, strict=True))
                return BoxRows(buffer, held(out, "corner", start), ZERO, ONE, sides=sides)

            left = {task.product.row_operands[0]: box(copy, corner, steps)}
            start = sums.offset(ravel(firsts, lengths), 0)
            sums = box(
                sums.buffer, start, [x * sums.own_stride for x in row_major_strides(lengths)]
            )
            shape = pixels, as_index(self.tile.columns), as_index(run.terms), ()
            upcoming = [replace(weights, start=weights.start + run.terms * self.tile.columns)]
            tiles = Tiles(reduce, left, {self._weights: weights}, *shape, sums, FALSE, upcoming)
            for _ in stream_weights(out, self.unit, [tiles]):
                pass


@dataclass(frozen=True)
class Box(Task):
    # The outputs along each axis of the pixels.
    spans: dict[Axis, Span]


def _over(spans: Mapping[Axis, Span]) -> tuple[tuple[Axis, ...], dict[Axis, Index]]:
    """New axes that cover the spans, and the old ones in terms of them."""
    axes = tuple(Axis(f"within{at}", span.length) for at, span in enumerate(spans.values()))
    return axes, {old: span.begin + x for (old, span), x in zip(spans.items(), axes, strict=True)}
