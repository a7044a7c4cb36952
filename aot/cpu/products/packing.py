"""Packing: a block of an operand, with its prologue evaluated, laid out for a register tile."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from aot.cpu.nodes import Prefetch, Transpose
from aot.cpu.products.panels import SKEW_BYTES, Block, Panel
from aot.cpu.products.runs import held, held_block, runs
from aot.cpu.schedule.axes import unroll_short_axes
from aot.cpu.schedule.variants import minor, nest_of
from aot.cpu.schedule.vectors import Width
from aot.cpu.target import Target
from aot.fuse.products.sides import narrowed
from aot.ir.dtypes import DType, unsigned
from aot.ir.expr import TRUE, Expr, Load, at_least, bitcast, cast, const, joined
from aot.ir.index import ONE, ZERO, Axis, Index, IndexLike, as_index, ceil_divide, place_in
from aot.ir.kernel import Kernel, filling
from aot.ir.node import substitute
from aot.ir.ops import Op
from aot.loops.builder import Builder
from aot.loops.statements import Write
from aot.loops.tiles import Scratch, reinterpreted
from aot.passes.reindex import merge_axes

# The rows of memory that are read side by side, which the prefetcher can still follow.
_STREAMS = 16


@dataclass(frozen=True)
class Packer:
    out: Builder
    target: Target
    # The elements in a word, and the multiple of words to which zeros pad the depth.
    group: int
    depth_step: int
    most_terms: int

    def words(self, block: Block) -> Index:
        return ceil_divide(block.terms, self.group * self.depth_step) * self.depth_step

    def by_rows(self, block: Block, most: int, multiple: int) -> Panel:
        """Contiguous along the depth. Rows of zeros follow, up to a multiple."""
        dtype, count = block.value.dtype, block.span.length
        pitch = self.most_terms + SKEW_BYTES // dtype.itemsize
        rows = Panel(self.out.allocate("rows", dtype, most * pitch), ZERO, as_index(pitch), ONE)
        padded = self.words(block) * self.group
        self.zero(rows, 0, count, block.terms, padded)
        self.zero(rows, count, _rounded_up(count, multiple), 0, padded)
        copy_block(self.out, self.target, block, block.depth.minor, rows)
        words = reinterpreted(rows.buffer, self._word_dtype(dtype))
        return Panel(words, ZERO, as_index(pitch // self.group), ONE)

    def by_columns(self, block: Block, most: int, tile: int, multiple: int) -> Panel:
        """Tile after tile, each contiguous along its own axes. Zeros pad those to a multiple."""
        dtype = self._word_dtype(block.value.dtype)
        size = self.most_terms // self.group * tile + SKEW_BYTES // dtype.itemsize
        memory = self.out.allocate("panel", dtype, most // tile * size)
        tiles = Panel(memory, ZERO, ONE, as_index(tile), as_index(size))
        if block.runs_along_depth:
            self._transpose_into(tiles, block, tile, multiple)
        else:
            self._copy_into(tiles, block, tile, multiple)
        return tiles

    def transposed(self, columns: Panel, count: int, words: Index) -> Panel:
        """One tile of columns, as rows."""
        pitch = self.most_terms // self.group + SKEW_BYTES // 4
        rows = self.out.allocate("rows", columns.buffer.dtype, count * pitch)
        shape = as_index(count), words, as_index(pitch)
        self.out.add(
            Transpose(rows, ZERO, columns.buffer, ZERO, columns.depth_stride, *shape, True)
        )
        return Panel(rows, ZERO, as_index(pitch), ONE)

    def zero(
        self, panel: Panel, top: IndexLike, bottom: IndexLike, left: IndexLike, right: IndexLike
    ) -> None:
        zero_block(self.out, self.target, panel, top, bottom, left, right)

    def _word_dtype(self, dtype: DType) -> DType:
        return dtype if self.group == 1 else unsigned(dtype.itemsize * self.group)

    def _transpose_into(self, tiles: Panel, block: Block, tile: int, step: int) -> None:
        """A few columns at a time. A prologue first makes rows of them, in the first cache."""
        out = self.out
        if step * tiles.buffer.dtype.itemsize < self.target.register_bytes:
            step = tile  # a transposition writes whole vectors, which would reach the other groups
        with out.loop("group", ceil_divide(block.span.length, step)) as number:
            span = held_block(out, number, step, block.span.length).after(block.span.begin)
            some, words = replace(block, span=span), self.words(block)
            start = tiles.offset(number % (tile // step) * step, 0, number // (tile // step))
            rows, count = some.as_matrix() if self.group == 1 else None, span.length
            if not (rows and rows.depth_stride is ONE):
                rows, count = self.by_rows(some, step, step), as_index(step)
            shape = rows.own_stride, words, count, tiles.depth_stride
            out.add(Transpose(tiles.buffer, start, rows.buffer, rows.start, *shape, True))
            self.zero(replace(tiles, start=start), count, step, 0, words)

    def _copy_into(self, tiles: Panel, block: Block, tile: int, multiple: int) -> None:
        """A few terms at a time go into every tile, so that memory is read in long streams."""
        out, group, unit = self.out, self.group, block.depth.unit
        step, count = max(_STREAMS // unit // group, 1) * group, block.span.length
        plain = out.allocate("plain", block.value.dtype, step * unit * tile) if group > 1 else None
        with (
            out.loop("terms", ceil_divide(block.depth_span.length, step)) as number,
            out.loop("tile", ceil_divide(count, tile)) as at,
        ):
            terms = held_block(out, number, step, block.depth_span.length)
            span = held_block(out, at, tile, count).after(block.span.begin)
            some = replace(block, span=span, depth_span=terms.after(block.depth_span.begin))
            start = held(out, "corner", tiles.offset(0, number * (step * unit // group), at))
            words = replace(tiles, start=start)
            to = replace(words, buffer=plain, start=ZERO) if plain else words
            self.zero(
                to,
                span.length,
                tile if plain else _rounded_up(span.length, multiple),
                0,
                some.terms,
            )
            self._prefetch(replace(some, depth_span=some.depth_span.after(as_index(step))), tile)
            copy_block(out, self.target, some, block.depth.minor, to)
            if plain:
                self._interleave(words, to, tile, some.terms)
        with out.loop("tile", ceil_divide(count, tile)) as at:
            one = replace(tiles, start=at * tiles.tile_stride)
            self.zero(one, 0, tile, ceil_divide(block.terms, group), self.words(block))

    def _prefetch(self, block: Block, tile: int) -> None:
        value = narrowed(block.value)
        if not (block.own and isinstance(value, Load)):
            return
        source = replace(block, value=value).in_place()
        is_contiguous = value.index[0].stride(block.own[-1]) is ONE
        if source and is_contiguous and not isinstance(source.buffer, Scratch):
            first = source.row(self.out, ZERO)
            with self.out.loop("term", block.terms) as term:
                size = tile * source.buffer.dtype.itemsize
                self.out.add(Prefetch(source.buffer, first.offset(0, term), size))

    def _interleave(self, words: Panel, plain: Panel, tile: int, terms: Index) -> None:
        out, group = self.out, self.group
        self.zero(plain, 0, tile, terms, _rounded_up(terms, group))
        lanes = math.gcd(self.target.register_bytes // 4, tile)
        width = Width(lanes, 4, tile // lanes)
        with width.block(out), out.loop("word", ceil_divide(terms, group)) as word:
            value = word_of([plain.at(width.slot, word * group + n) for n in range(group)])
            out.store(Write(words.buffer, words.offset(width.slot, word), value, TRUE, width.tile))


def word_of(elements: Sequence[Expr]) -> Expr:
    """32 bits, with the first element in the lowest."""
    bits = [cast(bitcast(x, unsigned(x.dtype.itemsize)), DType.uint32) for x in elements]
    return joined(Op.OR, [x << 32 // len(bits) * n for n, x in enumerate(bits)])


def zero_block(
    out: Builder,
    target: Target,
    panel: Panel,
    top: IndexLike,
    bottom: IndexLike,
    left: IndexLike,
    right: IndexLike,
) -> None:
    """Some of a panel's rows, from one place along the depth to another."""
    height, width = as_index(bottom) - top, as_index(right) - left
    with out.only_if(at_least(height, 1) & at_least(width, 1)):
        row, at = (Axis(name, held(out, name, n)) for name, n in (("own", height), ("k", width)))
        start = held(out, "corner", panel.offset(top, left))
        offset = start + row * panel.own_stride + at * panel.depth_stride
        store = filling(panel.buffer, (), (offset,), const(0, panel.buffer.dtype))
        kernel = Kernel((row, at) if panel.depth_stride is ONE else (at, row), (store,))
        minor(nest_of(kernel, target, False)).write_serially(out)


def copy_block(
    out: Builder, target: Target, block: Block, order: Sequence[Axis], to: Panel
) -> None:
    """Evaluates a block, with its minor axes in the given order."""
    depth = block.depth
    with (
        out.only_if(at_least(block.terms, 1)),
        runs(out, block.own, block.span) as rows,
        runs(out, depth.major, block.depth_span) as terms,
    ):
        (own, at_row, row), (summed, at_term, term) = rows.over("own"), terms.over("term")
        offset = to.offset(row, term * depth.unit + place_in(order))
        store = filling(to.buffer, (), (offset,), substitute(block.value, at_row | at_term))
        deep = (*summed, *depth.minor)
        kernel = merge_axes(
            Kernel((*own, *deep) if to.depth_stride is ONE else (*deep, *own), (store,))
        )
        nest_of(unroll_short_axes(kernel), target, False).write_serially(out)


def _rounded_up(count: Index, multiple: int) -> Index:
    return ceil_divide(count, multiple) * multiple
