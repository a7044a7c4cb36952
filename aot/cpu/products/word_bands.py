"""Convolutions on AMX, whose tiles are loaded straight from a padded band of the image.

A word of the band holds neighbouring channels of one pixel. The filters are packed once for each
call, so that a step of the sum takes some channels at one tap.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from aot.cpu.nodes import AMX_SIDE, AMX_WORDS, MultiplyWindows
from aot.cpu.products.banded import Band, Banded
from aot.cpu.products.blocked import Task
from aot.cpu.products.constant_weights import constant_table
from aot.cpu.products.packing import Packer, word_of
from aot.cpu.products.panels import Block, Panel
from aot.cpu.products.runs import held, held_block
from aot.cpu.schedule.axes import Axes
from aot.cpu.schedule.variants import minor, nest_of
from aot.cpu.schedule.vectors import Span
from aot.ir.derived import is_constant
from aot.ir.dtypes import DType
from aot.ir.expr import Expr, at_least, index_value, load, select
from aot.ir.index import ONE, ZERO, Axis, Index, as_index, ceil_divide, minimum, place_in, points_in
from aot.ir.kernel import Kernel, filling
from aot.ir.node import substitute
from aot.ir.tensor import Buffer, temporary
from aot.loops.tiles import reinterpreted
from aot.passes.inline import only_where
from aot.passes.reindex import merge_axes

# The steps along the channels that one band holds.
_DEEPEST = 4
# Packing the filters repays itself over so many pixels.
_ENOUGH_PIXELS = 512


@dataclass(frozen=True)
class WordBands(Banded):
    def is_legal(self) -> bool:
        product = self.product
        is_plain = len(product.rows) == len(product.reductions) == 1 and not product.batch
        return super().is_legal() and self.unit.loads_tiles and is_plain

    @property
    def pays(self) -> Expr:
        """With fewer channels, most of a step would be padding."""
        has_channels = at_least(self.depth.major[0].extent, 3 * self._step // 4)
        pixels = 1 if self._is_constant else _ENOUGH_PIXELS
        return has_channels & at_least(points_in(self.product.columns), pixels)

    def __str__(self) -> str:
        return f"{super().__str__()}, loaded in place"

    @property
    def _step(self) -> int:
        """The channels in one step."""
        return AMX_WORDS * self.unit.group

    @property
    def most_terms(self) -> int:
        return _DEEPEST * self._step * self.depth.unit

    @property
    def _is_constant(self) -> bool:
        return is_constant(*self.product.row_operands, *self.product.rows, *self.product.summed)

    @cached_property
    def _filters(self) -> tuple[Buffer, tuple[Kernel, ...]]:
        """Tile after tile, and the kernels that pack them. The last filter fills the last tile."""
        (weights,), (output,) = self.product.row_operands, self.product.rows
        (channel,), taps = self.depth.major, self.depth.minor
        tile, row = _parts_of(output, AMX_SIDE)
        group, member = _parts_of(channel, self._step)
        number, place = minimum(place_in((tile, row)), output.extent - 1), place_in((group, member))
        plain = substitute(self.unit.packed(weights), {output: number, channel: place})
        inside = at_least(channel.extent - 1, place)
        padded = select(inside, only_where(plain, inside), 0)
        axes = (tile, group, *taps, row, member)
        if self._is_constant:
            return constant_table(axes, padded), ()
        buffer = temporary(plain.dtype, "filters", points_in(axes))

        def packing(value: Expr, first: Index, count: Index) -> Kernel:
            some = Axis(group.name, count)
            at = {group: first + some}
            store = filling(buffer, (), (substitute(place_in(axes), at),), substitute(value, at))
            return merge_axes(Kernel((tile, row, some, *taps, member), (store,)))

        # Without a mask, the loads can be transposed in registers.
        whole = channel.extent // self._step
        return buffer, (packing(plain, ZERO, whole), packing(padded, whole, group.extent - whole))

    @property
    def preparations(self) -> tuple[Kernel, ...]:
        return self._filters[1]

    def sum_up(self, task: Task) -> Iterator[Task]:
        assert isinstance(task, Band)
        out, most = task.out, _DEEPEST * self._step
        with out.loop("depth", ceil_divide(task.terms.length, most)) as number:
            channels = held_block(out, number, most, task.terms.length)
            self._multiply_block(task, self._words(task, channels), channels)
        yield task

    def _words(self, band: Band, channels: Span) -> Panel:
        """A row for each word of channels. Zeros pad the channels, and each row's end."""
        out, unit, one = band.out, self.unit, band.product
        packer = Packer(out, self.target, unit.group, unit.depth_step, self.most_terms)
        image = unit.packed(one.column_operands[0])
        padded = self.padded(
            band, packer, Block(image, one.columns, band.columns, self.depth, channels)
        )
        length = held(out, "length", padded.depth_stride)
        pitch = held(out, "pitch", _skewed(length))
        most = _DEEPEST * AMX_WORDS * _skewed(points_in(self.planes) * self.most_area)
        words = out.allocate("words", DType.uint32, most)
        count = held(out, "words", ceil_divide(channels.length, self._step) * AMX_WORDS)
        word, place = Axis("word", count), Axis("place", pitch)

        def element(channel: Index) -> Expr:
            inside = at_least(channels.length - 1, channel) & at_least(length - 1, place)
            return select(inside, load(padded.buffer, (channel * length + place,), inside), 0)

        value = word_of([element(word * unit.group + at) for at in range(unit.group)])
        kernel = Kernel((word, place), (filling(words, (), (place_in((word, place)),), value),))
        nest_of(kernel, self.target, False, Axes(place)).write_serially(out)
        return Panel(words, ZERO, ONE, pitch, taps=padded.taps)

    def _multiply_block(self, band: Band, words: Panel, channels: Span) -> None:
        out, taps, group = band.out, self.depth.minor, self.unit.group
        step = Axis("step", held(out, "steps", ceil_divide(channels.length, self._step)))
        places = out.allocate("places", DType.int64, _DEEPEST * self.depth.unit)
        start = index_value((words.offset(0, step * AMX_WORDS) + words.taps) * group)
        table = Kernel((step, *taps), (filling(places, (), (place_in((step, *taps)),), start),))
        minor(nest_of(table, self.target, False)).write_serially(out)
        filters, (sums,) = self._filters[0], band.sums.values()
        size = self.depth.unit * AMX_SIDE * self._step
        depth = ceil_divide(self.depth.major[0].extent, self._step)
        with (
            out.loop("columns", ceil_divide(band.columns.length, AMX_SIDE)) as across,
            out.loop("rows", ceil_divide(band.rows.length, AMX_SIDE)) as down,
        ):
            first = (band.rows.begin // AMX_SIDE + down) * depth + channels.begin // self._step
            corner = sums.offset(down * AMX_SIDE, across * AMX_SIDE)
            right = reinterpreted(words.buffer, filters.dtype)
            out.add(
                MultiplyWindows(
                    *(sums.buffer, corner, sums.own_stride, filters, first * size),
                    *(right, across * AMX_SIDE * group, step.extent * self.depth.unit),
                    *(at_least(0, channels.begin), words.depth_stride * group, places),
                )
            )


def _parts_of(axis: Axis, size: int) -> tuple[Axis, Axis]:
    outer = Axis(f"{axis.name} part", ceil_divide(axis.extent, size))
    return outer, Axis(f"{axis.name} within", as_index(size))


def _skewed(length: Index) -> Index:
    """An odd number of cache lines, with room for the last tile to reach past the end."""
    return (ceil_divide(length, 2 * AMX_WORDS) * 2 + 3) * AMX_WORDS
