"""Lanes along the rows: each task is one outer point and all its passes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from aot.cpu.nodes import Compress, Prefetch, Search
from aot.cpu.schedule import folds
from aot.cpu.schedule.axes import choose_width
from aot.cpu.schedule.base import loops
from aot.cpu.schedule.compaction import as_if_in_place, first_place
from aot.cpu.schedule.kept_rows import values_worth_keeping
from aot.cpu.schedule.nest import Nest, hoist
from aot.cpu.schedule.vectors import Span, Trip, Width, vector_loop
from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, TRUE, Cast, Expr, Load, cast, const, index_value, load, select
from aot.ir.index import ONE, ZERO, Axis, Index, Indirect, ceil_divide, minimum, place_in
from aot.ir.kernel import Pass, Store
from aot.ir.node import Node, find, substitute
from aot.ir.ops import Op
from aot.ir.reduce import Reduce, Scan, elementary
from aot.loops.builder import Builder
from aot.loops.placement import Placement
from aot.loops.statements import Break, Write
from aot.loops.tiles import Local, Scratch, memory_of, pick

# After this many elements the accumulators are emptied into the row's total, to keep sums accurate.
_BLOCK = 1024


@dataclass(frozen=True)
class _RowPass:
    work: Pass
    # The values that it stores for later passes, and those that it loads from earlier ones.
    keeps: Mapping[Expr, Scratch]
    reuses: Mapping[Expr, Scratch]
    # What it prefetches, at its own position along the row.
    fetches: Sequence[tuple[Node, Index]]
    # For each minimum or maximum that is searched for: the block in which each lane's last moved.
    records: Mapping[Reduce, Local]


@dataclass(frozen=True)
class AlongRows(Nest):
    def is_legal(self) -> bool:
        kernel = self.kernel
        return self.axes.vector in kernel.inner and all(map(kernel.is_parallel, kernel.outer))

    @property
    def grid(self) -> Sequence[Index]:
        return [axis.extent for axis in self.kernel.outer]

    @cached_property
    def _vector(self) -> Axis:
        assert self.axes.vector
        return self.axes.vector

    @cached_property
    def _compacting(self) -> dict[Store, Index]:
        """With the first place of each."""
        places = {x: first_place(x, self._vector) for x in self.legal.stores}
        return {x: at for x, at in places.items() if at is not None}

    @cached_property
    def width(self) -> Width:
        if not self._compacting:
            return super().width
        plain = as_if_in_place(self.legal, self._vector)
        return choose_width(plain, self.axes, self.target, self.thorough).single

    @property
    def _others(self) -> list[Axis]:
        return [axis for axis in self.kernel.inner if axis is not self._vector]

    @property
    def _in_order(self) -> bool:
        return self._vector is self.kernel.inner[-1]

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        kernel, place = self.legal, Placement(dict(zip(self.kernel.outer, task, strict=True)))
        first_pass = values_worth_keeping(kernel.passes, self._vector) if self._in_order else {}
        size = kernel.most_inner_points + self.width.lanes
        rows = {value: out.allocate("row", value.dtype, size) for value in first_pass}
        with self.width.block(out):
            records = {
                x.extremum: out.declare("record", [const(0, DType.int32)], [self.width.lane])[0]
                for x in filter(None, map(self._lone_search, kernel.passes))
            }
            for number, work in enumerate(kernel.passes):
                keeps = {x: row for x, row in rows.items() if first_pass[x] == number}
                reuses = {x: row for x, row in rows.items() if first_pass[x] < number}
                current = _RowPass(
                    work, keeps, reuses, self._fetched_in(number, bool(keeps)), records
                )
                if work.reductions:
                    place = self._reducing_pass(out, place, current)
                else:
                    self._storing_pass(out, place, current)
            out.store(*self.writes(kernel.outer_stores, place))

    def _reducing_pass(self, out: Builder, outside: Placement, current: _RowPass) -> Placement:
        """Returns a place that knows the results."""
        reductions, width, extent = current.work.reductions, self.width, self._vector.extent
        hows = {x: folds.legal_combiner(x.combiner, self.target) for x in reductions}
        totals = {x: out.declare("total", x.combiner.identity, [width.lane]) for x in reductions}
        records = {x: record for x, record in current.records.items() if x in totals}
        is_search = all(isinstance(x, Search) for x in reductions) and not current.keeps
        with self.pass_over(out, outside, reductions), loops(out, outside, self._others) as place:
            hoist(out, place, reductions)
            first, count = ZERO, ceil_divide(place(extent), _BLOCK)
            if search := is_search and self._lone_search(current.work):
                found = cast(pick(current.records[search.extremum], width.lane, 0), DType.int64)
                first, count = (
                    out.cursor("found", Indirect(found, count) + 0) + 0,
                    minimum(count, 1),
                )
            with out.loop("block", count) as step:
                block = first + step
                before = {x: out.declare("before", totals[x], [width.lane])[0] for x in records}
                self._add_block(out, place, current, totals, block)
                for reduce, record in records.items():
                    has_moved = totals[reduce][0].ne(before[reduce]) & ~_is_nan(before[reduce])
                    out.assign(
                        [record], [select(has_moved, index_value(block, DType.int32), record)]
                    )
                if is_search and self._in_order and not search and step is not ZERO:
                    _leave_if_all(out, [totals[x][0].ne(x.combiner.identity[0]) for x in hows])
        known: dict[Expr, Local] = {}
        for reduce, how in hows.items():
            results = out.declare(
                "result", folds.across_vector(how, totals[reduce], width.lane), []
            )
            known.update(zip(reduce.components, results, strict=True))
            if reduce in records:
                self._settle(out, records[reduce], totals[reduce][0], results[0])
        return outside.within(known)

    def _add_block(
        self,
        out: Builder,
        place: Placement,
        current: _RowPass,
        totals: Mapping[Reduce, tuple[Local, ...]],
        block: Index,
    ) -> None:
        width, span = self.width, Span.block(block, _BLOCK, place(self._vector.extent))
        partials = {x: out.declare("sum", x.combiner.identity, width.tile) for x in totals}
        for trip in vector_loop(out, place, self._vector, span, width, current.work.reductions):
            trip = self._with_kept_rows(trip, current)
            for reduce, total in totals.items():
                terms = tuple(map(trip.place, reduce.operands))
                if trip.active is TRUE:
                    partial = partials[reduce]
                    out.assign(partial, folds.with_trip(reduce, partial, terms, trip, self.target))
                else:
                    pairs = zip(
                        folds.with_term(reduce, total, terms, self.target), total, strict=True
                    )
                    out.assign(total, [select(trip.active, *pair) for pair in pairs])
            self._finish_trip(out, trip, current)
        for reduce, total in totals.items():
            how = folds.legal_combiner(reduce.combiner, self.target)
            out.assign(
                total, how(total, folds.across_registers(how, partials[reduce], width.tile[:-1]))
            )

    def _lone_search(self, work: Pass) -> Search | None:
        """A pass's only reduction, if it is a search that need look in just one of many blocks."""
        match work.reductions:
            case (Search() as search,) if not self._others:
                has_blocks = ceil_divide(self._vector.extent, _BLOCK) is not ONE
                return search if has_blocks else None
        return None

    def _settle(self, out: Builder, record: Local, total: Expr, result: Expr) -> None:
        """Leaves in every lane the first block that has the result."""
        has_it = total.eq(result) | _is_nan(total)
        least = folds.legal_combiner(elementary(Op.MIN, DType.int32), self.target)
        blocks = select(has_it, record, DType.int32.highest)
        out.assign([record], folds.across_vector(least, (blocks,), self.width.lane))

    def _storing_pass(self, out: Builder, outside: Placement, current: _RowPass) -> None:
        stores = current.work.stores
        plain = [x for x in stores if x not in self._compacting]
        scans = find(Scan, *plain, *(x.value for x in stores), *(x.mask for x in stores))
        carries = {x: out.declare("carry", x.combiner.identity, []) for x in scans}
        with self.pass_over(out, outside, stores), loops(out, outside, self._others) as place:
            hoist(out, place, stores)
            row = Span(ZERO, place(self._vector.extent))
            ends = {x: out.cursor("end", place(at)) for x, at in self._compacting.items()}
            for trip in vector_loop(out, place, self._vector, row, self.width, stores):
                trip = self._with_kept_rows(trip, current)
                for scan, carry in carries.items():
                    how = folds.legal_combiner(scan.combiner, self.target)
                    values = folds.scan_trip(out, scan, carry, trip, how)
                    trip = trip.knowing(dict(zip(scan.components, values, strict=True)))
                for store, end in ends.items():
                    value, mask = trip.place(store.value), trip.place(store.mask) & trip.active
                    out.add(Compress(store.buffer, end, value, mask, trip.width.lane))
                out.store(*self.writes(plain, trip.place, trip.width.tile))
                self._finish_trip(out, trip, current)

    def _kept_offset(self, trip: Trip) -> Index:
        """A kept row is only read back by trips like the one that wrote it, so any order does."""
        start = substitute(place_in(self.kernel.inner), {self._vector: trip.start})
        return trip.place(start) + trip.width.slot

    def _with_kept_rows(self, trip: Trip, current: _RowPass) -> Trip:
        at = (self._kept_offset(trip),) if current.reuses else ()
        return trip.knowing({value: load(row, at) for value, row in current.reuses.items()})

    def _finish_trip(self, out: Builder, trip: Trip, current: _RowPass) -> None:
        for value, row in current.keeps.items():
            offset = self._kept_offset(trip)
            out.store(Write(row, offset, trip.place(value), TRUE, trip.width.tile))
        self.prefetch_streams(out, trip, current.work.reductions or current.work.stores)
        for array, offset in current.fetches if trip.active is TRUE else ():
            start = trip.place(substitute(offset, {self._vector: trip.start}))
            memory = memory_of(array)
            out.add(Prefetch(memory, start, trip.width.span * memory.dtype.itemsize))

    def _fetched_in(self, number: int, is_costly: bool) -> list[tuple[Node, Index]]:
        """The second pass works from the cache, and so has time to fetch the next row.

        If it is costly and the stores come later, it also fetches their lines. A lone pass that
        widens to float64 fetches the next row itself, as it asks too slowly for its elements.
        """
        passes = self.legal.passes
        widens = any(x.dtype is DType.float64 for x in find(Cast, self.legal))
        if number != (0 if widens and len(passes) == 1 else 1) or self._lone_search(passes[number]):
            return []
        stores = passes[-1].stores if is_costly and number < len(passes) - 1 else ()
        written = [(x.buffer, x.index[0]) for x in stores if self._is_along_row(x.index[0])]
        return [*self._next_row, *written]

    def _is_along_row(self, offset: Index) -> bool:
        return offset.stride(self._vector) is ONE and not find(Indirect, offset)

    @property
    def _next_row(self) -> list[tuple[Node, Index]]:
        """What the first pass will stream from memory in the next task."""
        if not self.kernel.outer or self.kernel.outer[-1] in self._vector.extent.free:
            return []
        row, first = self.kernel.outer[-1], self.legal.passes[0]
        return [
            (x.tensor, x.index[0] + pitch)
            for x in find(Load, *(first.reductions or first.stores))
            if (pitch := x.index[0].stride(row))
            and pitch is not ZERO
            and x.index[0].stride(self._vector) is ONE
        ]


def _is_nan(x: Expr) -> Expr:
    return x.ne(x) if x.dtype.is_float else FALSE


def _leave_if_all(out: Builder, conditions: Sequence[Expr]) -> None:
    """If each holds in some lane."""
    if not conditions:
        out.add(Break())
        return
    with out.only_if(conditions[0]):
        _leave_if_all(out, conditions[1:])
