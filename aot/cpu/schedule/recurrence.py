"""A loop in a kernel: each lane runs the recurrence of one outer point."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from aot.cpu.math.floats import at_most, no_less_than
from aot.cpu.math.legalize import legalized
from aot.cpu.nodes import FirstLanes, Poll, Prefetch, Transpose, is_shuffled
from aot.cpu.schedule.axes import Axes
from aot.cpu.schedule.nest import Nest
from aot.cpu.schedule.vectors import Span, Trip, Width, vector_loop
from aot.cpu.target import Target
from aot.ir.control.recurrence import Recurrence
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Apply, Expr, Load, at_least, load, within
from aot.ir.index import ONE, ZERO, Axis, Index, as_index, ceil_divide, minimum, points_in
from aot.ir.kernel import Kernel, Store
from aot.ir.node import Node, find, rewrite, walk
from aot.ir.ops import Op
from aot.ir.printer import index_text
from aot.ir.tensor import Buffer
from aot.loops.builder import Builder
from aot.loops.placement import Placement
from aot.loops.recurrence import Steps
from aot.loops.statements import Break, Write
from aot.loops.tiles import Lane, Scratch, memory_of, rarely
from aot.passes.cost import total_cost

# Steps between two looks for an interrupt, and those that share a transposed tile.
_STEPS_AT_A_TIME, _STEPS_IN_A_TILE = 1024, 64
_MOST_TILES = 8
# The lanes' share of a row that streams past: long enough for the prefetcher to follow.
_STRIP = 512
# Guesses at how many steps are taken, which decide only on threads.
_STEPS_TO_CONVERGE, _MANY_STEPS = 32, 1 << 16
_SCALAR_BYTES = 16
# So few are not worth the transposes that put them in lanes.
FEW_POINTS = 2
_MOST_UNROLLED_VALUES = 800


@dataclass(frozen=True)
class InRegisters(Nest):
    """A vector's state stays in registers from its first step to its last.

    With no vector axis it is a scalar loop.
    """

    # Temporaries that a task keeps in its own memory, from one recurrence to the next.
    kept: frozenset[Buffer] = frozenset()

    @cached_property
    def legal(self) -> Kernel:
        kernel = self.kernel if self.axes.vector else _with_quick_extrema(self.kernel)
        return legalized(kernel, self.target, self.axes.vector)

    @cached_property
    def steps(self) -> Steps:
        return Steps.of(self.legal)

    @cached_property
    def width(self) -> Width:
        """A step waits for the one before, so it takes several vectors to keep a processor busy."""
        vector, recurrence = self.axes.vector, self.steps.recurrence
        values = [x for x in find(Expr, *self.steps.repeated) if x.dtype is not DType.bool]
        moving = [x for x in values if not x.free.isdisjoint([recurrence.step, *recurrence.state])]
        is_wide = 2 * sum(x.dtype.itemsize == 8 for x in moving) > len(moving)
        lane_bytes = 8 if is_wide else 4
        if vector is None:
            return Width(_SCALAR_BYTES // lane_bytes, lane_bytes)
        lanes = self.target.register_bytes // lane_bytes
        state = sum(max(x.dtype.itemsize // lane_bytes, 1) for x in recurrence.state)
        copies = 4 if self.thorough else 1
        while copies > 1 and (
            copies * state > self.target.registers
            or copies * sum(vector in x.free for x in moving) > _MOST_UNROLLED_VALUES
            or copies * lanes > (vector.extent.constant or copies * lanes)
        ):
            copies //= 2
        return Width(lanes, lane_bytes, copies)

    @property
    def _columns(self) -> int:
        return self.width.span

    @property
    def grid(self) -> Sequence[Index]:
        vector = self.axes.vector
        others = [axis.extent for axis in self.kernel.outer if axis is not vector]
        return [*others, ceil_divide(vector.extent, self._columns)] if vector else others

    @property
    def nanoseconds(self) -> Index:
        recurrence = self.steps.recurrence
        most = _MANY_STEPS if recurrence.proceeds is TRUE else _STEPS_TO_CONVERGE
        points = points_in(self.kernel.outer) * minimum(recurrence.step.extent, most)
        lanes = self.width.lanes if self.axes.vector else 1
        return points * (total_cost(walk(self.kernel)) + 4) // (4 * lanes)

    def __str__(self) -> str:
        steps = index_text(self.steps.recurrence.step.extent)
        way = super().__str__().partition(",")[0] + ", transposing tiles" * bool(self.transposed)
        return f"{way}, with the state in registers for up to {steps} steps"

    @cached_property
    def transposed(self) -> list[Load | Store]:
        """The accesses that are contiguous from step to step, and not from lane to lane."""
        vector, recurrence = self.axes.vector, self.steps.recurrence

        def is_along_steps(access: Load | Store) -> bool:
            (offset,) = access.index
            across = vector and offset.stride(vector)
            is_apart = across and not is_shuffled(across.constant)
            is_plain = access.mask is TRUE and offset.free.isdisjoint(recurrence.state)
            return bool(is_apart and is_plain and offset.stride(recurrence.step) is ONE)

        shared = (x for x in self.each_step if x.tensor not in self.kept)
        return [x for x in shared if is_along_steps(x)][:_MOST_TILES]

    @property
    def each_step(self) -> list[Load | Store]:
        return [*self.steps.at_each, *find(Load, *self.steps.repeated)]

    @property
    def moving(self) -> list[Load | Store]:
        """The accesses to memory that differ from lane to lane, and from step to step."""
        axes = {self.axes.vector, self.steps.recurrence.step}
        shared = (x for x in self.kernel.accesses if x.tensor not in self.kept)
        return [x for x in shared if x.index[0].free >= axes]

    @property
    def streams(self) -> bool:
        """Whether each step goes through contiguous rows, and the number of steps is fixed."""
        vector = self.axes.vector
        has_rows = vector and any(x.index[0].stride(vector) is ONE for x in self.moving)
        return bool(has_rows) and not self.transposed and self.steps.recurrence.proceeds is TRUE

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        vector = self.axes.vector
        others = [axis for axis in self.kernel.outer if axis is not vector]
        place = Placement(dict(zip(others, task, strict=False)))
        with self.width.block(out):
            if vector is None:
                self.run(out, Trip(place, self.width, ZERO), {})
            else:
                self._write_columns(out, place, Span.block(task[-1], self._columns, vector.extent))

    def _write_columns(self, out: Builder, place: Placement, columns: Span) -> None:
        assert self.axes.vector
        tiles = self.allocate_tiles(out, self.width)
        for trip in vector_loop(out, place, self.axes.vector, columns, self.width):
            self.run(out, trip, tiles)

    def allocate_tiles(self, out: Builder, width: Width) -> dict[Load | Store, Scratch]:
        size = _STEPS_IN_A_TILE * width.span
        return {x: out.allocate("tile", x.tensor.dtype, size) for x in self.transposed}

    def _lanes(self, trip: Trip) -> tuple[Lane, ...]:
        return trip.width.tile if self.axes.vector else ()

    def run(self, out: Builder, trip: Trip, tiles: Mapping[Load | Store, Scratch]) -> None:
        """The scratch of a kept access holds all the steps, and any other one a block of them."""
        lanes = self._lanes(trip)
        trip = Trip(self.steps.begin(out, trip.place, lanes), trip.width, trip.start, trip.active)
        if self.steps.recurrence.proceeds is not TRUE:
            self._until_all_stop(out, trip)
        else:
            with self._blocks(
                out, _STEPS_IN_A_TILE if self.transposed else _STEPS_AT_A_TIME
            ) as block:
                self._transpose(out, trip, block, tiles, Load)
                self._take_steps(out, trip, block, tiles)
                self._transpose(out, trip, block, tiles, Store)
        out.store(*self.writes(self.steps.at_end, trip.place, lanes))

    @contextmanager
    def _blocks(self, out: Builder, length: int) -> Iterator[Span]:
        """Of positions along the step's axis, in the order in which they are taken."""
        count = self.steps.recurrence.step.extent
        number = (count - 1) // length + 1
        with out.loop("block", number) as taken:
            out.add(Poll())
            yield Span.block(self.steps.position(taken, number), length, count)

    def _take_steps(
        self, out: Builder, trip: Trip, block: Span, tiles: Mapping[Load | Store, Scratch]
    ) -> None:
        lanes, upcoming = self._lanes(trip), self._upcoming_tiles(out, trip, block)
        with out.loop("step", block.length) as taken:
            row = self.steps.position(taken, block.length)
            rows = {x: block.begin + row if x.tensor in self.kept else row for x in tiles}
            offsets = {x: at * trip.width.span + trip.width.element for x, at in rows.items()}
            known = {
                x: load(t, (offsets[x],), trip.active) for x, t in tiles.items() if type(x) is Load
            }
            self._prefetch(out, trip, upcoming, taken)

            def writes(stores: Sequence[Store], place: Placement) -> list[Write]:
                pairs = zip(stores, self.writes(stores, place, lanes), strict=True)
                return [
                    Write(tiles[x], offsets[x], *y.fields[2:]) if x in tiles else y
                    for x, y in pairs
                ]

            here = trip.place.within({**known, self.steps.recurrence.step: block.begin + row})
            self.steps.take(out, here, lanes, writes)

    def _transpose(
        self,
        out: Builder,
        trip: Trip,
        block: Span,
        tiles: Mapping[Load | Store, Scratch],
        kind: type,
    ) -> None:
        """Fills the tiles of loads, or drains those of stores."""
        pitch = as_index(trip.width.span)
        for access in (x for x in self.transposed if isinstance(x, kind)):
            corner, stride = self._rows_of(access, trip)
            active = trip.active.count if isinstance(trip.active, FirstLanes) else pitch
            shape = corner + block.begin, stride, block.length, active, pitch
            out.add(Transpose(tiles[access], ZERO, memory_of(access.tensor), *shape, kind is Load))

    def _rows_of(self, access: Load | Store, trip: Trip) -> tuple[Index, Index]:
        """Where the first lane's steps begin, and how far apart the lanes are."""
        assert self.axes.vector
        (offset,), step = access.index, self.steps.recurrence.step
        stride = offset.stride(self.axes.vector) or ZERO
        rest = offset - stride * self.axes.vector - step
        return trip.place(rest) + trip.place(stride) * trip.start, trip.place(stride)

    def _upcoming_tiles(self, out: Builder, trip: Trip, block: Span) -> dict[Load | Store, Index]:
        """The corners of the next block, which after the last one is the next trip's first."""
        if not (self.transposed and self.thorough):
            return {}
        recurrence, length = self.steps.recurrence, _STEPS_IN_A_TILE
        count, is_reversed = recurrence.step.extent, recurrence.is_reversed
        begin = out.cursor("ahead", block.begin + (-length if is_reversed else length))
        lane = out.cursor("ahead", 0)
        with out.only_if(~within(begin, 0, count)):
            out.move(begin, (count - 1) // length * length if is_reversed else 0)
            out.move(lane, trip.width.span)
        rows = {x: self._rows_of(x, trip) for x in self.transposed}
        return {x: corner + stride * lane + begin for x, (corner, stride) in rows.items()}

    def _prefetch(
        self, out: Builder, trip: Trip, corners: Mapping[Load | Store, Index], taken: Index
    ) -> None:
        """One step's share. The processor does not follow so many short runs by itself."""
        span = trip.width.span
        for access, corner in corners.items():
            place = corner + self._rows_of(access, trip)[1] * (taken % span) + taken // span * span
            out.add(Prefetch(memory_of(access.tensor), place, span * access.tensor.dtype.itemsize))

    def _until_all_stop(self, out: Builder, trip: Trip) -> None:
        recurrence, lanes = self.steps.recurrence, self._lanes(trip)
        count, taken = recurrence.step.extent, out.cursor("taken", 0)
        end = out.cursor("end", count)
        with out.repeat_while(at_least(end - 1, taken)):
            out.add(Poll())
            pause = out.cursor("pause", taken + minimum(end - taken, _STEPS_AT_A_TIME))
            with out.repeat_while(at_least(pause - 1, taken)):
                here = trip.place.within({recurrence.step: taken + 0})
                with out.only_if(here(recurrence.proceeds) & trip.active):
                    self.steps.take(out, here, lanes, lambda *_: ())
                    out.move(taken, taken + 1)
                with out.otherwise():
                    out.move(end, taken)
                    out.add(Break())


@dataclass(frozen=True)
class InStrips(InRegisters):
    """For steps that each read or write a contiguous row. Rows stream past a strip of states."""

    @property
    def _columns(self) -> int:
        return _STRIP

    def __str__(self) -> str:
        return super().__str__().replace("in registers", "in the cache")

    def _write_columns(self, out: Builder, place: Placement, columns: Span) -> None:
        steps, vector = self.steps, self.axes.vector
        assert vector
        strips = [out.allocate("strip", x.dtype, _STRIP) for x in steps.recurrence.state]

        def slot(trip: Trip) -> Index:
            return trip.start - columns.begin + trip.width.slot

        def saved(trip: Trip) -> list[Expr]:
            return [load(strip, (slot(trip),)) for strip in strips]

        def save(trip: Trip, values: Sequence[Expr]) -> None:
            pairs = zip(strips, map(trip.place, values), strict=True)
            out.store(*(Write(strip, slot(trip), x, TRUE, trip.width.tile) for strip, x in pairs))

        for trip in vector_loop(out, place, vector, columns, self.width.single):
            save(trip, steps.recurrence.initial)
        with self._blocks(out, self.target.streamed_rows) as block:
            for trip in vector_loop(out, place, vector, columns, self.width):
                begun = steps.begin(out, trip.place, trip.width.tile, saved(trip))
                trip = Trip(begun, trip.width, trip.start, trip.active)
                self._take_steps(out, trip, block, {})
                save(trip, steps.recurrence.state)
        for trip in vector_loop(out, place, vector, columns, self.width.single):
            ended = trip.knowing(dict(zip(steps.recurrence.state, saved(trip), strict=True)))
            out.store(*self.writes(steps.at_end, ended.place, trip.width.tile))


def _with_quick_extrema(kernel: Kernel) -> Kernel:
    """In a scalar loop, a test for NaN that the next step need not wait for is free."""
    state = {x for recurrence in find(Recurrence, kernel) for x in recurrence.state}

    def rule(node: Node) -> Node:
        if not (isinstance(node, Apply) and node.op in (Op.MIN, Op.MAX) and node.free & state):
            return node
        late, other = sorted(node.operands, key=lambda x: x.free.isdisjoint(state))
        quick = (at_most if node.op is Op.MIN else no_less_than)(late, other)
        return rarely(other.ne(other), other, quick) if node.dtype.is_float else node

    return rewrite(kernel, rule)


def axis_of_lanes(kernel: Kernel) -> Axis:
    return max(reversed(kernel.outer), key=lambda axis: min(axis.extent.constant or 4, 4))


def recurrence_schedules(
    kernel: Kernel, target: Target, thorough: bool
) -> Iterator[tuple[str, Expr, Nest]]:
    """For an addressed kernel: each schedule with its name, and when it is the one to take."""
    scalar = InRegisters(target, kernel, Axes(None))
    if not kernel.outer:
        yield "one point", TRUE, scalar
        return
    vector = axis_of_lanes(kernel)
    usual = InRegisters(target, kernel, Axes(vector), thorough)
    if usual.moving:
        yield "point by point", at_least(FEW_POINTS, vector.extent), scalar
    if usual.streams:
        usual = InStrips(target, kernel, Axes(vector), thorough)
    yield "a point to a lane", TRUE, usual
