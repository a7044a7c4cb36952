"""Lanes along an outer axis: pointwise work, transposed tiles, and folds down columns."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from aot.cpu.nodes import Transpose
from aot.cpu.schedule import folds
from aot.cpu.schedule.axes import TILE_COLUMNS, choose_width, has_slow_scan, transposed_accesses
from aot.cpu.schedule.base import loops
from aot.cpu.schedule.nest import Nest, hoist
from aot.cpu.schedule.streams import distance
from aot.cpu.schedule.stretches import Ends, gathered_ends
from aot.cpu.schedule.vectors import Span, Trip, Width, vector_loop
from aot.cpu.target import Target
from aot.ir.expr import FALSE, TRUE, Expr, Load, all_of, at_least, load, same_index, within
from aot.ir.index import ONE, ZERO, Axis, Index, ceil_divide, maximum, minimum
from aot.ir.kernel import Kernel, Pass, Store
from aot.ir.node import Node, find, walk
from aot.ir.node import replace as replace_nodes
from aot.ir.reduce import Fold, Reduce, Scan, Values
from aot.ir.tensor import Role
from aot.loops.builder import Builder
from aot.loops.placement import Placement
from aot.loops.statements import Write
from aot.loops.tiles import Scratch, memory_of

_MOST_TILE_ROWS = 256
# Narrow tiles make more tasks, which a slow scan has the work to fill.
SCANNED_COLUMNS = 16


def strip_width(kernel: Kernel, target: Target) -> int:
    return target.strip if len(kernel.passes) == 1 else target.reread_strip


@dataclass(frozen=True)
class _Task:
    out: Builder
    columns: Span
    # Each fold's running values, one for each column.
    strips: Mapping[Fold, Sequence[Scratch]]
    # What stands in for each transposed access.
    tiles: Mapping[Load | Store, Scratch]
    # How far the next task's tile is along each of the two axes.
    next_tile: Mapping[Axis, Index] | None = None


@dataclass(frozen=True)
class DownColumns(Nest):
    """A task takes one block of each outer axis whose points may run at once."""

    def is_legal(self) -> bool:
        may_tile = not self.axes.tile or self.kernel.writes_once(*self.kernel.stores)
        return may_tile and (self.axes.vector in self.kernel.outer or not self.kernel.outer)

    @property
    def grid(self) -> Sequence[Index]:
        return [ceil_divide(axis.extent, block) for axis, block in self._blocks.items()]

    @cached_property
    def _blocks(self) -> dict[Axis, int]:
        vector, tile = self.axes.vector, self.axes.tile
        blocks = {axis: 1 for axis in self.kernel.outer if axis not in (tile, vector)}
        if tile in self.kernel.outer:
            blocks[tile] = self._tile_rows
        if vector:
            blocks[vector] = self._columns
        if len(blocks) > 1 and not (tile or self.kernel.inner):
            # Most rows are one block, so tasks run from row to row.
            row = list(blocks)[-2]
            blocks[row] = blocks.pop(row)
        return {axis: block for axis, block in blocks.items() if self.kernel.is_parallel(axis)}

    @cached_property
    def _vector(self) -> Axis:
        assert self.axes.vector
        return self.axes.vector

    @cached_property
    def _transposed(self) -> list[Load | Store]:
        return transposed_accesses(self.legal, self.axes)

    @property
    def _tile_columns(self) -> int:
        if self.axes.short:
            return 2 * TILE_COLUMNS
        if has_slow_scan(self.legal):
            return max(self.width.span, SCANNED_COLUMNS)
        return TILE_COLUMNS if self.kernel.inner else 2 * TILE_COLUMNS

    @cached_property
    def _columns(self) -> int:
        kernel, target = self.kernel, self.target
        widest = strip_width(kernel, target) if kernel.inner else target.pointwise_block
        columns = self._tile_columns if self._transposed else widest
        state = sum(max(x.dtype.itemsize, 4) for fold in find(Fold, kernel) for x in fold.operands)
        while columns * state > target.first_level_bytes and columns > 128:
            columns //= 2
        return columns

    @cached_property
    def _tile_rows(self) -> int:
        rows = _MOST_TILE_ROWS
        row_bytes = self._tile_columns * sum(x.tensor.dtype.itemsize for x in self._transposed)
        while 2 * rows * row_bytes > self.target.first_level_bytes and rows > 16:
            rows //= 2
        return rows

    @property
    def _rows_at_once(self) -> int:
        if self._transposed:
            return self._tile_rows
        every = (*self.kernel.outer, *self.kernel.inner)
        streams = any(access.index[0].free.issuperset(every) for access in self.kernel.accesses)
        # More running values take longer to go to their strips and back.
        has_several = sum(len(x.operands) for x in find(Fold, self.kernel)) > len(
            self.kernel.passes
        )
        return self.target.streamed_rows * (1 + has_several) if streams else self.target.cached_rows

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        kernel, spanned = self.legal, (self.axes.vector, self.axes.tile)
        numbers = dict(zip(self._blocks, task, strict=True))
        with self.width.block(out):
            if self.axes.vector is None:
                out.store(*self.writes(kernel.stores, Placement()))
                return
            spans = {x: Span.block(n, self._blocks[x], x.extent) for x, n in numbers.items()}
            state = self._allocate(out, spans.get(self._vector, Span(ZERO, self._vector.extent)))
            serial = [x for x in kernel.outer if x not in numbers and x not in spanned]
            shared = Placement({x: at for x, at in numbers.items() if x not in spanned})
            with loops(out, shared, serial) as place:
                for current in kernel.passes:
                    self._pass(state, place, current)
                if self.axes.tile in kernel.outer:
                    self._store_tile(state, place, spans[self.axes.tile])
                elif kernel.outer_stores:
                    self._store_row(state, place)

    def _allocate(self, out: Builder, columns: Span) -> _Task:
        strips = {
            fold: [out.allocate("strip", x.dtype, self._columns) for x in fold.operands]
            for fold in find(Fold, self.legal)
        }
        size = self._tile_rows * self._columns
        tiles = {x: out.allocate("tile", x.tensor.dtype, size) for x in self._transposed}
        return _Task(out, columns, strips, tiles)

    def _store_row(self, task: _Task, place: Placement, tile_start: Index = ZERO) -> None:
        """The outer stores. With a tile, `tile_start` and a column add up to an offset in it."""
        out, stores = task.out, self._middle.outer_stores
        width = self.width.single if self.kernel.inner else self.width
        hoist(out, place, stores)
        columns = self._store_ends(task, place, self._ends) if self._ends else task.columns
        for trip in vector_loop(out, place, self._vector, columns, width, stores, self._may_repeat):
            trip = self._with_totals(task, trip, stores)
            self._store(task, self._with_tiles(task, trip, tile_start), stores, tile_start)
            if not (self.kernel.inner or self.axes.tile):
                self.prefetch_streams(out, trip, stores)
                self.prefetch_later_rows(out, trip, stores)
            elif task.next_tile:
                self.prefetch_streams(out, trip, stores, task.next_tile)

    @cached_property
    def _may_repeat(self) -> bool:
        """Whether to store an element twice does no harm. A result may be an argument's memory."""
        kernel = self.legal
        read = {*map(memory_of, kernel.reads)}
        is_apart = all(
            (x.role is Role.TEMPORARY or x in self.unaliased) and memory_of(x) not in read
            for x in kernel.writes
        )
        is_plain = not (kernel.inner or self.axes.tile or self.is_block)
        return is_apart and is_plain and kernel.writes_once(*kernel.stores)

    @cached_property
    def _ends(self) -> Ends | None:
        kernel = self.legal
        is_plain = not (kernel.inner or self.axes.tile) and kernel.writes_once(*kernel.stores)
        is_wanted = is_plain and self.thorough and self.axes.vector
        return gathered_ends(kernel, self._vector) if is_wanted else None

    @cached_property
    def _middle(self) -> Kernel:
        """The kernel between those ends."""
        bounds = self._ends.bounds if self._ends else ()
        return replace_nodes(self.legal, dict.fromkeys(bounds, TRUE) | {~x: FALSE for x in bounds})

    @cached_property
    def width(self) -> Width:
        width = choose_width(self._middle, self.axes, self.target, self.thorough)
        return replace(width.single, is_masked=True) if self.is_minor else width

    def _store_ends(self, task: _Task, place: Placement, ends: Ends) -> Span:
        """One element at a time. Returns the task's columns that are left."""
        out, columns = task.out, task.columns
        last = maximum(self._vector.extent - ends.after, ends.before)
        for start, count in ((ZERO, ends.before), (last, ends.after)):
            if not count:
                continue
            with (
                out.loop("end", count) as n,
                out.only_if(within(start + n, columns.begin, columns.end)),
            ):
                out.store(*self.writes(self.legal.stores, place.within({self._vector: start + n})))
        return Span(
            maximum(columns.begin, ends.before), minimum(columns.end, last), is_trimmed=True
        )

    def _store_tile(self, task: _Task, place: Placement, rows: Span) -> None:
        out, columns, tile = task.out, task.columns, self.axes.tile
        assert tile
        task = replace(task, next_tile=self._to_next_tile(task, tile, rows))
        with self._transposing(task, place, self.legal.outer_stores, rows):
            height, end = out.cursor("height", rows.length), out.cursor("end", columns.end)
            if pitches := self._row_pitches(tile):
                # Short rows that follow one another in every array are one long row.
                with out.only_if(all_of(*(same_index(place(x), columns.length) for x in pitches))):
                    out.move(end, columns.begin + rows.length * columns.length)
                    out.move(height, 1)
            longer = replace(task, columns=Span(columns.begin, end + 0))
            with out.loop("row", height) as row:
                tile_start = row * columns.length - columns.begin
                self._store_row(longer, place.within({tile: rows.begin + row}), tile_start)

    def _to_next_tile(self, task: _Task, tile: Axis, rows: Span) -> dict[Axis, Index]:
        out = task.out
        down, across = out.cursor("down", 0), out.cursor("across", self._columns)
        with out.only_if(at_least(task.columns.end, self._vector.extent)):
            out.move(down, rows.length)
            out.move(across, -task.columns.begin)
        return {tile: down + 0, self._vector: across + 0}

    def _row_pitches(self, tile: Axis) -> list[Index]:
        """Each untiled offset's step from row to row, if the two axes are used for nothing else."""
        pitches: dict[Index, None] = {}
        for node in walk(*self.legal.stores):
            moves = [
                x for x in node.children if isinstance(x, Index) and {tile, self._vector} & x.free
            ]
            for index in () if node in self._transposed else moves:
                pitch = index.stride(tile)
                if not (isinstance(node, Load | Store) and index in node.index and pitch):
                    return []
                if index.stride(self._vector) is not ONE or pitch is ZERO:
                    return []
                pitches[pitch] = None
        return list(pitches)

    @contextmanager
    def _transposing(
        self, task: _Task, place: Placement, roots: Sequence[Node], rows: Span
    ) -> Iterator[None]:
        """Fills the tiles that the roots load, and afterwards drains those that they store."""
        corner = place.within({self.axes.tile: rows.begin, self._vector: task.columns.begin})

        def move(accesses: Sequence[Node], fills: bool) -> None:
            for access in (x for x in task.tiles if x in accesses):
                (offset,), array = access.index, memory_of(access.tensor)
                stride = corner(offset.stride(self._vector) or ZERO)
                shape = stride, rows.length, task.columns.length, task.columns.length
                onward = distance(offset, corner, task.next_tile) if task.next_tile else rows.length
                tile = task.tiles[access]
                task.out.add(Transpose(tile, ZERO, array, corner(offset), *shape, fills, onward))

        # Totals come from their strips, so what their reductions loaded is not needed again.
        values = [child for root in roots for child in root.children]
        move(walk(*values, into=lambda x: () if isinstance(x, Reduce) else x.children), True)
        yield
        move(roots, False)

    def _with_tiles(self, task: _Task, trip: Trip, tile_start: Index) -> Trip:
        at = (tile_start + trip.start + trip.width.element,)
        tiles = task.tiles.items()
        return trip.knowing({x: load(t, at, trip.active) for x, t in tiles if isinstance(x, Load)})

    def _store(self, task: _Task, trip: Trip, stores: Sequence[Store], tile_start: Index) -> None:
        offset = tile_start + trip.start + trip.width.element
        writes = self.writes(stores, trip.place, trip.width.tile)
        task.out.store(
            *(
                Write(task.tiles[store], offset, *write.fields[2:])
                if store in task.tiles
                else write
                for store, write in zip(stores, writes, strict=True)
            )
        )

    def _strip_values(self, task: _Task, trip: Trip, fold: Fold) -> Values:
        at = trip.start - task.columns.begin + trip.width.slot
        return tuple(load(strip, (at,)) for strip in task.strips[fold])

    def _set_strips(self, task: _Task, trip: Trip, fold: Fold, values: Sequence[Expr]) -> None:
        at = trip.start - task.columns.begin + trip.width.slot
        pairs = zip(task.strips[fold], values, strict=True)
        task.out.store(*(Write(strip, at, x, TRUE, trip.width.tile) for strip, x in pairs))

    def _with_totals(self, task: _Task, trip: Trip, roots: Sequence[Node]) -> Trip:
        for reduce in find(Reduce, *(child for root in roots for child in root.children)):
            totals = self._strip_values(task, trip, reduce)
            trip = trip.knowing(dict(zip(reduce.components, totals, strict=True)))
        return trip

    def _pass(self, task: _Task, outside: Placement, current: Pass) -> None:
        out, columns, step = task.out, task.columns, self._rows_at_once
        roots: Sequence[Node] = current.reductions or current.stores
        *others, last = current.axes
        with out.loop("vector", ceil_divide(columns.length, self.width.lanes)) as vector:
            trip = Trip(outside, self.width.single, columns.begin + vector * self.width.lanes)
            for fold in _folds_of(current):
                self._set_strips(task, trip, fold, fold.combiner.identity)
        with (
            self.pass_over(out, outside, roots),
            loops(out, outside, others) as place,
            out.loop("block", ceil_divide(place(last.extent), step)) as block,
        ):
            rows = Span.block(block, step, place(last.extent))
            with self._transposing(task, place, roots, rows):
                for trip in vector_loop(out, place, self._vector, columns, self.width, roots):
                    self._some_rows(task, self._with_totals(task, trip, roots), current, rows)

    def _some_rows(self, task: _Task, trip: Trip, current: Pass, rows: Span) -> None:
        out, is_reducing = task.out, bool(current.reductions)
        hoist(out, trip.place, current.reductions or current.stores)
        # A reduce starts afresh, which blocks its sum. A scan has to go on from where it was.
        running = {
            x: out.declare(
                "running",
                x.combiner.identity if is_reducing else self._strip_values(task, trip, x),
                trip.width.tile,
            )
            for x in _folds_of(current)
        }
        with out.loop("row", rows.length) as row:
            tile_start = row * task.columns.length - task.columns.begin
            here = trip.knowing({current.axes[-1]: rows.begin + row})
            here = self._with_tiles(task, here, tile_start)
            for fold, total in running.items():
                term = tuple(map(here.place, fold.operands))
                out.assign(total, folds.with_term(fold, total, term, self.target))
                here = here.knowing(dict(zip(fold.components, total, strict=True)))
            self._store(task, here, current.stores, tile_start)
        for fold, total in running.items():
            how = folds.legal_combiner(fold.combiner, self.target)
            before = self._strip_values(task, trip, fold)
            self._set_strips(task, trip, fold, how(before, total) if is_reducing else total)


def _folds_of(current: Pass) -> Sequence[Fold]:
    return current.reductions or find(Scan, *current.stores)
