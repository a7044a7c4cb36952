"""Packing: a block of an operand, with its prologue evaluated, laid out for a register tile."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from aot.cpu.math.legalize import legalized
from aot.cpu.nodes import Transpose
from aot.cpu.products.runs import Depth, held, held_block, runs
from aot.cpu.schedule.axes import unroll_short_axes
from aot.cpu.schedule.base import loops
from aot.cpu.schedule.variants import minor, nest_of
from aot.cpu.schedule.vectors import Span, Width
from aot.cpu.target import Target
from aot.fuse.loops import merge_axes
from aot.ir.dtypes import DType, unsigned
from aot.ir.expr import (
    TRUE,
    Expr,
    Load,
    at_least,
    bitcast,
    cast,
    const,
    joined,
    load,
    select,
    within,
)
from aot.ir.index import ONE, ZERO, Axis, Index, IndexLike, as_index, ceil_divide, minimum, place_in
from aot.ir.kernel import Kernel, filling
from aot.ir.node import find, substitute
from aot.ir.ops import Op
from aot.ir.tensor import Buffer
from aot.loops.builder import Builder
from aot.loops.placement import Placement
from aot.loops.statements import Write
from aot.loops.tiles import Scratch, lanes_of, memory_of, reinterpreted

# Added to a pitch, so that rows do not all fall into the same sets of a cache.
SKEW_BYTES = 64
# A run this short would leave most lanes idle.
_SHORT_RUN = 4
# Elements this far apart are loaded one by one.
_FAR = 100
_STREAMS = 16


@dataclass(frozen=True)
class Panel:
    """Where a block's words are. A word is one element, or a few neighbours along the depth."""

    buffer: Buffer
    start: Index
    # From one row or column to the next, within a tile.
    own_stride: Index
    depth_stride: Index
    # From one tile of columns to the next.
    tile_stride: Index = ZERO

    def masked(self, own: IndexLike, depth: IndexLike, mask: Expr) -> Expr:
        return load(
            self.buffer, (self.start + self.own_stride * own + self.depth_stride * depth,), mask
        )

    def at(self, own: IndexLike, depth: IndexLike, tile: IndexLike = 0) -> Expr:
        offset = self.own_stride * own + self.depth_stride * depth + self.tile_stride * tile
        return load(self.buffer, (self.start + offset,))


@dataclass(frozen=True)
class Block:
    """Some rows or columns of an operand, over some of the depth."""

    value: Expr
    own: tuple[Axis, ...]
    span: Span
    depth: Depth
    depth_span: Span

    @property
    def terms(self) -> Index:
        return self.depth_span.length * self.depth.unit

    @property
    def runs_along_depth(self) -> bool:
        return runs_along_depth(self.value, self.own, (*self.depth.major, *self.depth.minor))

    def in_place(self) -> Panel | None:
        """If it is in memory as a matrix already."""
        value, (*others, summed) = self.value, self.depth.major
        if not (isinstance(value, Load) and value.mask is TRUE and len(self.own) == 1):
            return None
        (offset,), (own,) = value.index, self.own
        strides = offset.stride(own), offset.stride(summed)
        if others or self.depth.minor or not (strides[0] and strides[1]) or find(Load, offset):
            return None
        start = substitute(offset, {own: self.span.begin, summed: self.depth_span.begin})
        return Panel(memory_of(value.tensor), start, strides[0], strides[1])


def runs_along_depth(value: Expr, own: Sequence[Axis], summed: Sequence[Axis]) -> bool:
    """Whether the operand's vectors are cheaper to load along the depth than along its own axes."""

    if not own or (across := _gap(value, own[-1])) >= _FAR:
        return True
    return min(_gap(value, axis) for axis in summed) < across


def _gap(value: Expr, axis: Axis) -> int:
    """How far apart the elements of a vector along the axis lie, in the operand's nearest load."""
    if (axis.extent.constant or _FAR) <= _SHORT_RUN:
        return _FAR
    offsets = [access.index[0] for access in find(Load, value)]
    strides = (offset.stride(axis) for offset in offsets if axis in offset.free)
    return min((abs(x.constant) for x in strides if x and x.constant), default=_FAR)


@dataclass(frozen=True)
class Packer:
    """Makes the panels of one register tile."""

    out: Builder
    target: Target
    # The elements in a word, and the multiple of words to which zeros pad the depth.
    group: int
    depth_step: int
    most_terms: int

    def words(self, block: Block) -> Index:
        return ceil_divide(block.terms, self.group * self.depth_step) * self.depth_step

    def word_dtype(self, dtype: DType) -> DType:
        return dtype if self.group == 1 else unsigned(dtype.itemsize * self.group)

    def by_rows(self, block: Block, most: int, multiple: int) -> Panel:
        """Contiguous along the depth. Rows of zeros follow, up to a multiple."""
        out, dtype = self.out, block.value.dtype
        pitch = self.most_terms + SKEW_BYTES // dtype.itemsize
        rows = out.allocate("rows", dtype, most * pitch)
        count, padded = block.span.length, self.words(block) * self.group
        with out.only_if(at_least(padded - 1, block.terms)), out.loop("row", count) as row:
            self._zero(rows, row * pitch + block.terms, padded - block.terms)
        with out.loop("row", ceil_divide(count, multiple) * multiple - count) as row:
            self._zero(rows, (count + row) * pitch, padded)
        copy_rows(out, self.target, block, block.depth.minor, rows, pitch)
        words = reinterpreted(rows, self.word_dtype(dtype))
        return Panel(words, ZERO, as_index(pitch // self.group), ONE)

    def by_columns(self, block: Block, most: int, tile: int, along_depth: bool) -> Panel:
        """Tile after tile, each contiguous along its own axes. Whole vectors are written."""
        out, dtype = self.out, self.word_dtype(block.value.dtype)
        size = self.most_terms // self.group * tile + SKEW_BYTES // dtype.itemsize
        tiles = out.allocate("panel", dtype, most // tile * size)
        if along_depth:
            for number, part in self._tiles(block, tile):
                rows = self.by_rows(part, tile, tile)
                self.transpose(tiles, number * size, rows, self.words(block), as_index(tile))
            return Panel(tiles, ZERO, ONE, as_index(tile), as_index(size))
        # Across a matrix, a few of its rows at a time are read from end to end.
        is_matrix = len(block.own) == 1 and not block.depth.minor
        step = max(_STREAMS, self.group * self.depth_step) if is_matrix else self.most_terms
        plain = out.allocate("plain", block.value.dtype, step * tile) if self.group > 1 else None
        with out.loop("terms", ceil_divide(block.terms, step) if is_matrix else 1) as chunk:
            span = held_block(out, chunk, step, block.terms).after(block.depth_span.begin)
            some = replace(block, depth_span=span) if is_matrix else block
            for number, part in self._tiles(some, tile):
                start = number * size + chunk * (step // self.group * tile)
                self._columns(part, plain or tiles, ZERO if plain else start, tile)
                if plain:
                    self._interleave(part, plain, tiles, start, tile)
        return Panel(tiles, ZERO, ONE, as_index(tile), as_index(size))

    def _tiles(self, block: Block, tile: int) -> Iterator[tuple[Index, Block]]:
        with self.out.loop("tile", ceil_divide(block.span.length, tile)) as number:
            part = held_block(self.out, number, tile, block.span.length)
            yield number, replace(block, span=part.after(block.span.begin))

    def transpose(
        self, to: Scratch, start: Index, rows: Panel, height: Index, width: Index
    ) -> None:
        pitch = rows.depth_stride if rows.own_stride is ONE else rows.own_stride
        self.out.add(Transpose(to, start, rows.buffer, rows.start, pitch, height, width, True))

    def _width(self, size: int, tile: int) -> Width:
        lanes = self.target.register_bytes // size
        while tile % lanes:
            lanes //= 2
        return Width(lanes, size)

    def _columns(self, block: Block, to: Buffer, start: Index, pitch: int) -> None:
        """One tile. Each run that a vector meets fills its part, so short runs waste no lanes."""
        out, value = self.out, legalized(block.value, self.target, block.own[-1])
        sizes = [x.dtype.itemsize for x in find(Expr, value) if block.own[-1] in x.free]
        width = self._width(max([*sizes, 4 // self.group]), pitch)
        vectors = pitch if self.group > 1 else block.span.length
        with width.block(out), out.loop("vector", ceil_divide(vectors, width.lanes)) as vector:
            begin = held(out, "begin", block.span.begin + vector * width.lanes)
            span = Span(begin, minimum(begin + width.lanes, block.span.end))
            with runs(out, block.own, span) as run:
                assert run.along
                inside = within(width.lane - run.offset, 0, run.length)
                known = {**run.fixed, run.along: run.start - run.offset + width.lane}
                first = start + vector * width.lanes + width.lane

                def write(guard: Expr, keeps: bool) -> None:
                    place = Placement(known, {run.along: guard} if run.along else {})
                    self._column_vector(
                        block, value, place, Panel(to, first, ONE, ONE * pitch), keeps
                    )

                with out.only_if(at_least(run.length, width.lanes)):
                    write(TRUE, keeps=False)
                with out.only_if(at_least(width.lanes - 1, run.length) & at_least(0, run.offset)):
                    write(inside, keeps=False)
                with out.only_if(at_least(run.offset, 1)):
                    write(inside, keeps=True)
            if self.group > 1 and len(block.own) > 1:
                with out.only_if(at_least(begin, block.span.end)), out.loop("k", block.terms) as k:
                    zero = legalized(const(0, value.dtype), self.target)
                    out.store(Write(to, first + k * pitch, zero, TRUE, (width.lane,)))

    def _column_vector(
        self, block: Block, value: Expr, outside: Placement, to: Panel, keeps: bool
    ) -> None:
        """The major axis runs fastest, since a window's masks are the same all along it."""
        out, depth = self.out, block.depth
        with (
            runs(out, depth.major, block.depth_span) as run,
            loops(out, outside, depth.minor) as taps,
        ):
            taps = taps.within(run.fixed)
            out.let(*taps.invariants([value]))
            with out.loop("k", run.length, unroll=2) as k:
                place = taps.within({run.along: run.start + k})
                old = to.at(0, (run.offset + k) * depth.unit + place(place_in(depth.minor)))
                assert isinstance(old, Load)
                new = select(place.inside, place(value), old) if keeps else place(value)
                out.store(Write(to.buffer, old.index[0], new, TRUE, lanes_of(old)))

    def _interleave(
        self, block: Block, plain: Scratch, to: Scratch, start: Index, tile: int
    ) -> None:
        out, group, words = self.out, self.group, self.words(block)
        self._zero(plain, block.terms * tile, (words * group - block.terms) * tile)
        width = self._width(to.dtype.itemsize, tile)
        width = replace(width, copies=tile // width.lanes)
        with width.block(out), out.loop("word", words) as word:
            parts = (load(plain, ((word * group + at) * tile + width.slot,)) for at in range(group))
            bits = (cast(bitcast(x, unsigned(x.dtype.itemsize)), to.dtype) for x in parts)
            value = joined(Op.OR, [x << at * plain.dtype.bits for at, x in enumerate(bits)])
            out.store(Write(to, start + word * tile + width.slot, value, TRUE, width.tile))

    def _zero(self, buffer: Scratch, start: Index, count: Index) -> None:
        out = self.out
        axis = Axis("zero", held(out, "count", count))
        store = filling(buffer, (), (held(out, "begin", start) + axis,), const(0, buffer.dtype))
        minor(nest_of(Kernel((axis,), (store,)), self.target, False)).write_serially(out)


def copy_rows(
    out: Builder, target: Target, block: Block, order: Sequence[Axis], to: Buffer, pitch: int
) -> None:
    """Evaluates a block into rows of this pitch, with its minor axes in the given order."""
    depth = block.depth
    with (
        out.only_if(at_least(block.terms, 1)),
        runs(out, block.own, block.span) as rows,
        runs(out, depth.major, block.depth_span) as terms,
    ):
        (own, at_row, row), (summed, at_term, term) = rows.over("own"), terms.over("term")
        offset = row * pitch + term * depth.unit + place_in(order)
        store = filling(to, (), (offset,), substitute(block.value, at_row | at_term))
        kernel = merge_axes(Kernel((*own, *summed, *depth.minor), (store,)))
        nest_of(unroll_short_axes(kernel), target, False).write_serially(out)
