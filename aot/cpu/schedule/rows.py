"""Lanes along the rows: each task is one outer point and all its passes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from aot.cpu.nodes import Prefetch
from aot.cpu.schedule import folds
from aot.cpu.schedule.base import loops
from aot.cpu.schedule.kept_rows import values_worth_keeping
from aot.cpu.schedule.nest import Nest, hoist
from aot.cpu.schedule.vectors import Span, Trip, vector_loop
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Apply, Cast, Const, Expr, IndexValue, Load, load, select
from aot.ir.index import ONE, ZERO, Axis, Index, ceil_divide, place_in
from aot.ir.kernel import Pass
from aot.ir.node import find, substitute
from aot.ir.ops import Op
from aot.ir.reduce import Reduce, Scan, elementary
from aot.loops.builder import Builder
from aot.loops.placement import Placement
from aot.loops.statements import Break, Write
from aot.loops.tiles import Local, Scratch, memory_of

# After this many elements the accumulators are emptied into the row's total, to keep sums accurate.
_BLOCK = 1024


@dataclass(frozen=True)
class _RowPass:
    work: Pass
    # The values that it stores for later passes, and those that it loads from earlier ones.
    keeps: Mapping[Expr, Scratch]
    reuses: Mapping[Expr, Scratch]
    prefetches: bool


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

    @property
    def _others(self) -> list[Axis]:
        return [axis for axis in self.kernel.inner if axis is not self._vector]

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        kernel, place = self.legal, Placement(dict(zip(self.kernel.outer, task, strict=True)))
        in_order = self._vector is kernel.inner[-1]
        first_pass = values_worth_keeping(kernel.passes, self._vector) if in_order else {}
        size = kernel.most_inner_points + self.width.lanes
        rows = {value: out.allocate("row", value.dtype, size) for value in first_pass}
        with self.width.block(out):
            for number, work in enumerate(kernel.passes):
                keeps = {x: row for x, row in rows.items() if first_pass[x] == number}
                reuses = {x: row for x, row in rows.items() if first_pass[x] < number}
                current = _RowPass(work, keeps, reuses, number == self._prefetching_pass)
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
        with self.pass_over(out, outside, reductions), loops(out, outside, self._others) as place:
            hoist(out, place, reductions)
            with out.loop("block", ceil_divide(place(extent), _BLOCK)) as block:
                partials = {x: out.declare("sum", x.combiner.identity, width.tile) for x in hows}
                span = Span.block(block, _BLOCK, place(extent))
                for trip in vector_loop(out, place, self._vector, span, width, reductions):
                    trip = self._with_kept_rows(trip, current)
                    self._accumulate(out, trip, partials if trip.active is TRUE else totals)
                    self._finish_trip(out, trip, current)
                for reduce, how in hows.items():
                    partial = folds.across_registers(how, partials[reduce], width.tile[:-1])
                    out.assign(totals[reduce], how(totals[reduce], partial))
                if (
                    block is not ZERO
                    and not current.keeps
                    and all(map(self._is_search, reductions))
                ):
                    _leave_if_all(out, [totals[x][0].ne(x.combiner.identity[0]) for x in hows])
        known: dict[Expr, Local] = {}
        for reduce, how in hows.items():
            results = out.declare(
                "result", folds.across_vector(how, totals[reduce], width.lane), []
            )
            known.update(zip(reduce.components, results, strict=True))
        return outside.within(known)

    def _accumulate(
        self, out: Builder, trip: Trip, totals: Mapping[Reduce, Sequence[Local]]
    ) -> None:
        for reduce, total in totals.items():
            new = folds.with_term(
                reduce, total, tuple(map(trip.place, reduce.operands)), self.target
            )
            out.assign(total, [select(trip.active, *pair) for pair in zip(new, total, strict=True)])

    def _is_search(self, reduce: Reduce) -> bool:
        """Whether it finds the first position where something holds, and so may stop there."""
        position = place_in(reduce.axes)
        in_order = self._vector is reduce.axes[-1]
        match reduce.operands:
            case (Apply(DType.int32, Op.SELECT, (_, IndexValue(_, index), Const() as otherwise)),):
                least = elementary(Op.MIN, DType.int32)
                return (
                    in_order
                    and index is position
                    and reduce.combiner is least
                    and (otherwise,) == least.identity
                )
        return False

    def _storing_pass(self, out: Builder, outside: Placement, current: _RowPass) -> None:
        stores = current.work.stores
        carries = {x: out.declare("carry", x.combiner.identity, []) for x in find(Scan, *stores)}
        with self.pass_over(out, outside, stores), loops(out, outside, self._others) as place:
            hoist(out, place, stores)
            row = Span(ZERO, place(self._vector.extent))
            for trip in vector_loop(out, place, self._vector, row, self.width, stores):
                trip = self._with_kept_rows(trip, current)
                for scan, carry in carries.items():
                    how = folds.legal_combiner(scan.combiner, self.target)
                    values = folds.scan_trip(out, scan, carry, trip, how)
                    trip = trip.knowing(dict(zip(scan.components, values, strict=True)))
                out.store(*self.writes(stores, trip.place, trip.width.tile))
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
        if current.prefetches and trip.active is TRUE:
            for ahead in self._next_row_loads:
                offset = trip.place(substitute(ahead.index[0], {self._vector: trip.start}))
                size = trip.width.span * ahead.dtype.itemsize
                out.add(Prefetch(memory_of(ahead.tensor), offset, size))

    @property
    def _prefetching_pass(self) -> int:
        """The second works from the cache, and so has time to fetch the next row.

        A lone pass that widens to float64 does so itself, as it asks too slowly for its elements.
        """
        widens = any(x.dtype is DType.float64 for x in find(Cast, self.legal))
        return 0 if widens and len(self.kernel.passes) == 1 else 1

    @cached_property
    def _next_row_loads(self) -> list[Load]:
        """What the first pass will stream from memory in the next task."""
        if not self.kernel.outer or self.kernel.outer[-1] in self._vector.extent.free:
            return []
        row, first = self.kernel.outer[-1], self.legal.passes[0]
        return [
            Load(x.dtype, x.tensor, (x.index[0] + pitch,), TRUE)
            for x in find(Load, *(first.reductions or first.stores))
            if (pitch := x.index[0].stride(row))
            and pitch is not ZERO
            and x.index[0].stride(self._vector) is ONE
        ]


def _leave_if_all(out: Builder, conditions: Sequence[Expr]) -> None:
    """If each holds in some lane."""
    if not conditions:
        out.add(Break())
        return
    with out.only_if(conditions[0]):
        _leave_if_all(out, conditions[1:])
