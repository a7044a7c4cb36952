"""A loop in a kernel: each thread runs the recurrence of one outer point."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from aot.cuda.nodes import Lowered
from aot.cuda.schedule.base import Block, Schedule, placed_write
from aot.cuda.schedule.lanes import Tile
from aot.ir.control.recurrence import recurrence_of
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Expr, Load, at_least, const, index_value
from aot.ir.index import Index, Indirect, as_index, ceil_divide, maximum, points_in
from aot.ir.kernel import Kernel, Store
from aot.ir.node import find, walk
from aot.loops.placement import Placement
from aot.loops.recurrence import Steps
from aot.loops.statements import Write

# With fewer points, one warp to a block spreads them over more multiprocessors.
_MANY_POINTS = 1 << 15
# The steps whose loads are all issued before the first is waited for, in a body of few nodes.
_STEPS_AHEAD, _FEW_NODES = 8, 200


@dataclass(frozen=True, kw_only=True)
class Stepwise(Schedule):
    """The state stays in registers. A loop with a condition ends when a block's last point does."""

    name = "steps"

    def is_legal(self, kernel: Kernel) -> bool:
        return bool(recurrence_of(kernel))

    def relieved(self) -> Iterator[Schedule]:
        if self.unroll > 1:
            yield replace(self, unroll=1)

    def lower(self, kernel: Kernel, in_place: bool) -> Lowered:
        out, steps = Block(kernel, self, in_place), Steps.of(kernel)
        run = out.outer_run()
        (block,) = out.grid(ceil_divide(run.length, out.fast.count))
        tile = Tile(out.aligned(run, out.fast, block * out.fast.count))
        tile = steps.begin(out, tile, tile.lanes)
        if steps.recurrence.proceeds is TRUE:
            self._take_all(out, steps, tile)
        else:
            _take_until_all_stop(out, steps, tile)
        if steps.at_end:
            out.store_tiles(steps.at_end, [tile], after_loads=True)
        return out.lowered()

    def _take_all(self, out: Block, steps: Steps, tile: Tile) -> None:
        step, count = steps.recurrence.step, steps.recurrence.step.extent

        def writes(stores: Sequence[Store], place: Placement) -> list[Write]:
            assert isinstance(place, Tile)
            placed = [placed_write(store, place) for store in stores]
            out.let(*(write.value for write in placed))
            if placed:
                out.barrier()
            return placed

        def take(first: Index, number: int) -> None:
            tiles = [tile.within({step: steps.position(first + n, count)}) for n in range(number)]
            out.let(*(each(load) for each in tiles for load in _streamed_loads(steps)))
            for each in tiles:
                steps.take(out, each, tile.lanes, writes)

        groups = maximum(count, 0) // self.unroll
        with out.loop("steps", groups) as group:
            take(group * self.unroll, self.unroll)
        if self.unroll > 1:
            with out.loop("step", count - groups * self.unroll) as taken:
                take(groups * self.unroll + taken, 1)


def _take_until_all_stop(out: Block, steps: Steps, tile: Tile) -> None:
    """The last step changes nothing. That is cheaper than a second copy of the condition."""
    step = steps.recurrence.step
    (taken,) = out.declare("taken", [const(0, DType.int64)], ())
    (running,) = out.declare("running", [tile.inside], tile.lanes)
    with out.repeat_while(running & (taken < index_value(step.extent))):
        here = tile.within({step: as_index(Indirect(taken, step.extent))})
        (proceeds,) = out.hold([here(steps.recurrence.proceeds) & tile.inside])
        steps.take(out, here, tile.lanes, lambda *_: ())
        out.assign([running, taken], [proceeds, taken + 1])


def _streamed_loads(steps: Steps) -> list[Load]:
    """Those that change with the step, and wait for no other."""
    loads = (x for x in find(Load, *steps.repeated) if steps.recurrence.step in x.free)
    return [x for x in loads if x.free.isdisjoint(steps.recurrence.state) and find(Load, x) == [x]]


def recurrence_schedules(kernel: Kernel) -> Iterator[tuple[Schedule, Expr]]:
    steps = Steps.of(kernel)
    is_small = len(walk(*steps.repeated)) <= _FEW_NODES
    streams = steps.recurrence.proceeds is TRUE and _streamed_loads(steps) and is_small
    one_warp = Stepwise(fast=32, warps=1, unroll=_STEPS_AHEAD if streams else 1, wide=True)
    many = at_least(points_in(kernel.outer), _MANY_POINTS)
    # Several warps would have to agree through shared memory that all have stopped.
    is_together = steps.recurrence.proceeds is TRUE
    yield replace(one_warp, fast=128, warps=4) if is_together else replace(one_warp, fast=64), many
    yield one_warp, TRUE
