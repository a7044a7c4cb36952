"""Products of a few rows, which stream the other operand once and evaluate it in registers."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from aot.cpu.math.legalize import legalized
from aot.cpu.nodes import Prefetch
from aot.cpu.products.blocked import Blocked, Shape, Task
from aot.cpu.products.packing import copy_block
from aot.cpu.products.panels import SKEW_BYTES, Block, Panel
from aot.cpu.products.runs import Depth, held, held_block, runs
from aot.cpu.products.units import lane_bytes, term_of
from aot.cpu.schedule import folds
from aot.cpu.schedule.base import loops
from aot.cpu.schedule.vectors import Span, Width, vector_loop
from aot.fuse.products.codes import with_fewer_float_steps
from aot.ir.expr import TRUE, Expr, Load, at_least, select, within
from aot.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    Indirect,
    as_index,
    ceil_divide,
    minimum,
    place_in,
    points_in,
)
from aot.ir.node import find, substitute, walk
from aot.ir.reduce import Combiner, Reduce
from aot.loops.builder import Builder
from aot.loops.placement import Placement
from aot.loops.statements import Write
from aot.loops.tiles import Lane, Scratch, memory_of, shuffle

MOST_ROWS = 8
_MOST_COLUMNS = 512
# The terms in one block of the depth. Their number also bounds a chain of additions.
_MOST_TERMS = 4096
# Written out, as the halves of a byte are.
_SHORT_AXIS = 8
_COLUMNS_AT_ONCE = 4
# Their terms are fetched while so many earlier columns are summed.
_COLUMNS_AHEAD = 8
# A tile has 1, 2 or this many rows.
_TILE_ROWS = 4


@dataclass(frozen=True)
class _Block:
    """One block of the depth, for one reduction and one tile of rows."""

    task: Task
    reduce: Reduce
    span: Span
    row_panels: Mapping[Expr, Panel]
    # Each column operand, in the target's operations.
    streamed: Mapping[Expr, Expr]
    first_row: Index
    row_count: int

    @property
    def rows(self) -> list[Index]:
        """The last tile repeats its last row."""
        last = self.task.rows.length - 1
        return [minimum(self.first_row + at, last) for at in range(self.row_count)]

    def add_to_sums(
        self, row: int, column: Index, total: Expr, how: Combiner, lanes: Sequence[Lane]
    ) -> Write:
        sums = self.task.sums[self.reduce]
        old = sums.at(self.first_row + row, column)
        assert isinstance(old, Load)
        return Write(sums.buffer, old.index[0], how([old], [total])[0], TRUE, tuple(lanes))


@dataclass(frozen=True)
class FewRows(Blocked):
    # Whether one or two rows have tiles of their own, or repeat in the usual one.
    has_short_tiles: bool = True

    @cached_property
    def width(self) -> Width:
        size = lane_bytes(self.product)
        return Width(self.target.register_bytes // size, size)

    @cached_property
    def depth(self) -> Depth:
        return Depth.of(self.product.summed, _MOST_TERMS // 8)

    @property
    def tile(self) -> Shape:
        return Shape(MOST_ROWS, 16)

    @property
    def largest_block(self) -> Shape:
        return Shape(MOST_ROWS, _MOST_COLUMNS)

    @property
    def nanoseconds(self) -> Index:
        product = self.product
        streamed = points_in((*product.batch, *product.columns)) * self.kernel.most_inner_points
        # Reading an element costs as much as 4 terms, and 32 terms take a nanosecond.
        return streamed * (points_in(product.rows) + 4) * len(product.reductions) // 32

    @property
    def minor_order(self) -> Sequence[Axis]:
        """Of the minor axes in the rows' panel."""
        return self.depth.minor

    @property
    @abstractmethod
    def vector(self) -> Axis: ...

    @abstractmethod
    def write_tile(self, block: _Block) -> None: ...

    def sum_up(self, task: Task) -> Iterator[Task]:
        out, product = task.out, task.product
        depth = self.depth
        extent, length = task.terms.length, _MOST_TERMS // depth.unit
        self._start_sums(task)
        with out.loop("depth", ceil_divide(extent, length)) as number:
            span = held_block(out, number, length, extent).after(task.terms.begin)
            panels = {}
            for operand in product.row_operands:
                pitch = _MOST_TERMS + SKEW_BYTES // operand.dtype.itemsize
                rows = out.allocate("rows", operand.dtype, MOST_ROWS * pitch)
                block = Block(operand, product.rows, task.rows, depth, span)
                panels[operand] = Panel(rows, ZERO, as_index(pitch), ONE)
                copy_block(out, self.target, block, self.minor_order, panels[operand])
            with self.width.block(out):
                for count in self._row_counts(out, task.rows.length, points_in(product.rows)):
                    for reduce in product.reductions:
                        used = set(walk(reduce))
                        is_lean = self.target.has_fma and product.factors(reduce)
                        streamed = {
                            x: legalized(
                                with_fewer_float_steps(x) if is_lean else x,
                                self.target,
                                self.vector,
                            )
                            for x in product.column_operands
                            if x in used
                        }
                        own = {x: panel for x, panel in panels.items() if x in used}
                        self.write_tile(_Block(task, reduce, span, own, streamed, ZERO, count))
        yield task

    def _start_sums(self, task: Task) -> None:
        out, width = task.out, self.width
        # A spare vector takes what is stored past the last column.
        vectors = ceil_divide(task.columns.length, width.lanes) + 1
        with (
            width.block(out),
            out.loop("row", ceil_divide(task.rows.length, _TILE_ROWS) * _TILE_ROWS) as row,
            out.loop("vector", vectors) as at,
        ):
            for reduce, sums in task.sums.items():
                offset = row * sums.own_stride + at * width.lanes + width.lane
                out.store(Write(sums.buffer, offset, reduce.combiner.identity[0], TRUE, width.tile))

    def _row_counts(self, out: Builder, rows: Index, all_rows: Index) -> Iterator[int]:
        """The rows in a tile, for each case that a call can reach."""
        known = all_rows.constant
        if known is None and not self.has_short_tiles:
            yield _TILE_ROWS
            return
        for fewest, count, most in ((1, 1, 1), (2, 2, 2), (3, _TILE_ROWS, MOST_ROWS)):
            if known is None or known > MOST_ROWS or fewest <= known <= most:
                with out.only_if(within(rows, fewest, most + 1)):
                    yield count

    def prefetch(
        self, block: _Block, values: Mapping[Axis, Index], place: Placement, count: int
    ) -> None:
        """Some elements of each stream. The processor loses track of short rows side by side."""
        along = {block.task.product.columns[-1], self.vector}
        for access in find(Load, *block.streamed.values()):
            (offset,), memory = access.index, memory_of(access.tensor)
            is_stream = along <= offset.free and not find(Indirect, offset)
            if is_stream and not isinstance(memory, Scratch):
                at = place(substitute(offset, values))
                block.task.out.add(Prefetch(memory, at, count * memory.dtype.itemsize))

    def row_tiles(self, block: _Block) -> Iterator[_Block]:
        count = block.row_count
        tiles = ceil_divide(block.task.rows.length, count) if count == _TILE_ROWS else 1
        with block.task.out.loop("rows", tiles) as tile:
            yield replace(block, first_row=tile * count)


@dataclass(frozen=True)
class Dots(FewRows):
    """The lanes run along the depth, for a few columns at once."""

    def __str__(self) -> str:
        return f"dot products of {_COLUMNS_AT_ONCE} columns at a time"

    @property
    def vector(self) -> Axis:
        return (*self.depth.major, *self._split_minor[0])[-1]

    @property
    def _split_minor(self) -> tuple[Sequence[Axis], Sequence[Axis]]:
        """The minor axes that are looped over, and the last ones, which are written out."""
        minor = self.depth.minor
        is_short = minor and (minor[-1].extent.constant or 0) <= _SHORT_AXIS
        return (minor[:-1], minor[-1:]) if is_short else (minor, ())

    @property
    def minor_order(self) -> Sequence[Axis]:
        looped, written_out = self._split_minor
        return (*looped[:-1], *written_out, *looped[-1:])

    def is_legal(self) -> bool:
        if not super().is_legal() or len(self.product.columns) > 1:
            return False
        looped, written_out = self._split_minor
        return bool(looped or not written_out)

    def write_tile(self, block: _Block) -> None:
        task = block.task
        with task.out.loop("columns", ceil_divide(task.columns.length, _COLUMNS_AT_ONCE)) as group:
            for tile in self.row_tiles(block):
                # Each column's total ends up in a lane of one vector.
                most = min(self.width.lanes, _COLUMNS_AT_ONCE)
                count = min(self.target.registers // 2 // tile.row_count, most)
                with task.out.loop("part", _COLUMNS_AT_ONCE // count) as part:
                    self._columns(tile, group * _COLUMNS_AT_ONCE + part * count, count)

    def _columns(self, block: _Block, first: Index, count: int) -> None:
        task, out, lane = block.task, block.task.out, self.width.lane
        how = folds.legal_combiner(block.reduce.combiner, self.target)
        (axis,) = task.product.columns
        # The last group repeats its last column.
        columns = [
            held(out, "column", minimum(task.columns.begin + first + at, task.columns.end - 1))
            for at in range(count)
        ]
        rows = [held(out, "row", row) for row in block.rows]
        totals = [[out.declare("sum", how.identity, [lane]) for _ in rows] for _ in columns]
        for place, active, term, streamed in self._terms(block, columns):
            for column, of_column in zip(columns, totals, strict=True):
                vectors = {
                    x: place(substitute(value, {axis: column})) for x, value in streamed.items()
                }
                for row, total in zip(rows, of_column, strict=True):
                    own = {x: panel.at(row, term, active) for x, panel in block.row_panels.items()}
                    terms = term_of(block.reduce, own | vectors, self.target)
                    new = folds.with_term(block.reduce, total, terms, self.target)
                    out.assign(total, [select(active, new[0], total[0])])
        for number in range(block.row_count):
            together = _side_by_side(how, [of_column[number][0] for of_column in totals], lane)
            value = select(at_least(count - 1, lane), together, how.identity[0])
            out.store(block.add_to_sums(number, first + lane, value, how, [lane]))

    def _terms(
        self, block: _Block, columns: Sequence[Index]
    ) -> Iterator[tuple[Placement, Expr, Index, Mapping[Expr, Expr]]]:
        """For each vector of terms: its place, its lanes, its offset in a row, and the operands."""
        out, depth, (axis,) = block.task.out, self.depth, block.task.product.columns
        looped, written_out = self._split_minor
        with runs(out, depth.major, block.span) as run:
            (*major,), at_term, term = run.over("term")
            offset = term * depth.unit + place_in(self.minor_order)
            *others, vector = (*major, *looped)
            with loops(out, Placement(), others) as outside:
                for trip in vector_loop(
                    out, outside, vector, Span(ZERO, vector.extent), self.width
                ):
                    for column in columns if trip.active is TRUE else ():
                        later = outside.within({vector: trip.start, axis: column + _COLUMNS_AHEAD})
                        self.prefetch(block, at_term | dict.fromkeys(written_out, ZERO), later, 1)
                    for at in range(points_in(written_out).constant or 1):
                        values = at_term | dict.fromkeys(written_out, as_index(at))
                        streamed = {
                            x: substitute(value, values) for x, value in block.streamed.items()
                        }
                        yield (
                            trip.place,
                            trip.active,
                            trip.place(substitute(offset, values)),
                            streamed,
                        )


def _side_by_side(how: Combiner, vectors: Sequence[Expr], lane: Lane) -> Expr:
    """The total of each vector, in the lane of its own number. They share their shuffles."""
    distance, every = 1, range(lane.count)
    while distance < lane.count:
        upper = [at ^ distance if at & distance else -1 for at in every]
        lower = [-1 if at & distance else at ^ distance for at in every]
        if len(vectors) == 1:
            pairs = [(vectors[0], shuffle(vectors[0], lane, [at ^ distance for at in every]))]
        else:
            neighbours = zip(vectors[::2], vectors[1::2], strict=True)
            pairs = [
                (shuffle(b, lane, upper, a), shuffle(a, lane, lower, b)) for a, b in neighbours
            ]
        vectors, distance = [how([a], [b])[0] for a, b in pairs], 2 * distance
    return vectors[0]


@dataclass(frozen=True)
class Streams(FewRows):
    """The lanes run along the columns, while a few rows of the other operand stream past."""

    def __str__(self) -> str:
        return f"{self.target.streamed_rows} terms at a time, streamed along the columns"

    @property
    def vector(self) -> Axis:
        return self.product.columns[-1]

    def is_legal(self) -> bool:
        product = self.product if super().is_legal() else None
        return bool(product and len(product.columns) == len(product.summed) == 1)

    def write_tile(self, block: _Block) -> None:
        task, out, step = block.task, block.task.out, 2 * self.target.streamed_rows
        (axis,), (summed,) = task.product.columns, task.product.summed
        how = folds.legal_combiner(block.reduce.combiner, self.target)
        columns = replace(task.columns, is_trimmed=True)
        width = replace(self.width, copies=2 if block.row_count == _TILE_ROWS else 4)
        with out.loop("terms", ceil_divide(block.span.length, step)) as number:
            terms = held_block(out, number, step, block.span.length)
            for tile in self.row_tiles(block):
                rows = [held(out, "row", row) for row in tile.rows]
                for trip in vector_loop(out, Placement(), axis, columns, width):
                    totals = [out.declare("sum", how.identity, trip.width.tile) for _ in rows]
                    out.let(*trip.place.invariants([*block.streamed.values()]))
                    with out.loop("k", terms.length) as k:
                        term = block.span.begin + terms.begin + k
                        place = trip.place.within({summed: term})
                        if trip.active is TRUE:
                            later = Placement({axis: trip.start, summed: term + step})
                            self.prefetch(block, {}, later, width.span)
                        vectors = {x: place(value) for x, value in block.streamed.items()}
                        for row, total in zip(rows, totals, strict=True):
                            own = {
                                x: at.at(row, terms.begin + k) for x, at in block.row_panels.items()
                            }
                            new = term_of(block.reduce, own | vectors, self.target)
                            out.assign(
                                total, folds.with_term(block.reduce, total, new, self.target)
                            )
                    column = trip.start - task.columns.begin + trip.width.slot
                    for at, (value,) in enumerate(totals):
                        out.store(tile.add_to_sums(at, column, value, how, trip.width.tile))
