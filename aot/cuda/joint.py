"""Row statistics and the column sums that use them, in one reading of the arrays.

That is the shape of a norm's gradient. A block walks many rows and keeps a running total for each
column in registers. A second kernel adds up the blocks' totals in a fixed order.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from aot.cuda.fused import unspilled
from aot.cuda.legalize import cheapened
from aot.cuda.routes import Dispatch, Route, Wanted, launch_of
from aot.cuda.schedule import access
from aot.cuda.schedule.base import MAX_WARPS, Schedule
from aot.cuda.schedule.defaults import Choice
from aot.cuda.schedule.folds import STEPS_PER_PART, Columns, JointRows
from aot.cuda.toolchain.compile import Compiler
from aot.fuse.merge import forwarded
from aot.ir.expr import TRUE, Expr, all_of, at_least, load
from aot.ir.index import Axis, Index, ceil_divide, place_in, points_in, product
from aot.ir.kernel import Kernel, Plan, Store
from aot.ir.node import find
from aot.ir.node import replace as replace_nodes
from aot.ir.ops import Op
from aot.ir.reduce import Fold, Reduce, Scan, elementary
from aot.ir.tensor import Buffer, temporary
from aot.passes.address import addressed, is_dense
from aot.passes.reindex import rename

_SHORTEST_ROW = 33
# The longest row that each schedule takes.
_WIDTHS = (128, 512, 1024, 2048, 4096, 8192)
# What one warp loads of each array in one turn.
_WARP_BYTES = 1024
# About the points that a large GPU has the registers to work on at once.
_OPEN_POINTS = 1 << 20


@dataclass(eq=False)
class JointDispatch(Dispatch):
    position: int
    # Addressed, for contiguous arrays. Its merging stores are the columns' terms.
    rows: Kernel
    # The second step, less its stores along the rows.
    columns: Kernel
    # Each of that step's sums, with the name of its terms.
    sums: dict[Reduce, Buffer]
    plan: Plan

    def __post_init__(self) -> None:
        steps = self.plan.steps[self.position : self.position + 2]
        self.reads = [buffer for step in steps for buffer in step.reads]
        self.writes = [buffer for step in steps for buffer in step.writes]
        self.skips = len(steps)

    def default_routes(self, compiler: Compiler, wanted: Wanted = bool) -> Iterator[Route]:
        return unspilled(self._default_schedules(), self.route, compiler, wanted)

    def _default_schedules(self) -> Iterator[Choice]:
        rows, length = self.rows, points_in(self.rows.inner)
        vector, shortest = access.vector_along(rows, rows.inner[-1]), _SHORTEST_ROW
        sizes = (x.dtype.itemsize for x in access.streamed_loads(rows))
        per_warp = max(_WARP_BYTES // max(sizes, default=4), 32 * vector)
        for width in _WIDTHS:
            slow, warps = max(per_warp // width, 1), min(max(width // per_warp, 1), MAX_WARPS)
            shape = JointRows(slow, width // vector, vector, warps, resident=True, dense=True)
            yield shape, at_least(length, shortest)
            shortest = width + 1

    def route(self, schedule: Schedule, when: Expr) -> Route:
        assert isinstance(schedule, JointRows)
        rows, count = self.rows, points_in(self.rows.outer)
        steps = ceil_divide(count, _OPEN_POINTS // schedule.step)
        blocks = ceil_divide(count, schedule.slow * STEPS_PER_PART)
        partials = {x: _partials(terms, blocks) for x, terms in self.sums.items()}
        homes = {self.sums[x]: home for x, home in partials.items()}
        stores = (Store(homes.get(x.buffer, x.buffer), *x.fields[1:]) for x in rows.stores)
        summing = schedule.lower(cheapened(Kernel(rows.outer, tuple(stores))), in_place=False)
        totals = Columns(128, 8, warps=8).lower(cheapened(self._totals(partials, blocks)), True)
        launches = launch_of(summing, "joint"), launch_of(totals, Columns.name)
        when &= at_least(count, 1)
        needs = [is_dense(x, self.plan) for x in (self.rows, self.columns)]
        condition = all_of(when, *needs, *(launch.condition for launch in launches))
        scratch = tuple(partials.values())
        # Running in place would take barriers, which stop rows from being fetched ahead.
        pairs = itertools.product(self.rows.writes, self.plan.interface.arrays)
        distinct = tuple(pair for pair in pairs if pair in self.plan.may_alias)
        return Route(
            str(schedule), launches, when, condition, scratch, {STEPS_PER_PART: steps}, distinct
        )

    def _totals(self, partials: dict[Reduce, Buffer], blocks: Index) -> Kernel:
        block, column = Axis("r0", blocks), place_in(self.columns.outer)
        new = {
            total: Reduce((block,), (load(home, (block, column)),), total.combiner)
            for total, home in partials.items()
        }
        return addressed(replace_nodes(self.columns, new), self.plan, dense=True)


def _partials(terms: Buffer, blocks: Index) -> Buffer:
    return temporary(terms.dtype, terms.name, blocks, product(terms.shape))


def joint_at(plan: Plan, position: int) -> JointDispatch | None:
    """The step at that position joined with the next, if they have this shape."""
    match plan.steps[position : position + 2]:
        case (Kernel() as first, Kernel() as second) if _is_candidate(first, second):
            pass
        case _:
            return None
    sums, stores = {}, [x for x in second.stores if x.axes]
    shape = tuple(axis.extent for axis in second.outer)
    for at, total in enumerate(second.passes[0].reductions):
        (term,) = total.operands
        sums[total] = temporary(term.dtype, f"sums.{at}", *shape)
        index = tuple(axis + 0 for axis in second.outer)
        stores.append(Store(sums[total], (), index, term, TRUE, Op.ADD))
    pointwise = Kernel((), tuple(Store(x.buffer, (), *x.fields[2:]) for x in stores))
    across = rename(pointwise, second.inner, second.outer)
    first = rename(first, first.outer, first.inner)
    if (across.outer, across.inner) != (first.outer, first.inner):
        return None
    if (rows := forwarded(first, across)) is None:
        return None
    columns = Kernel(second.outer, second.outer_stores)
    later = {buffer for step in plan.steps[position + 2 :] for buffer in step.reads}
    needed = {*plan.interface.arrays, *sums.values(), *_read_after_sums(columns), *later}
    rows = Kernel(rows.outer, tuple(store for store in rows.stores if store.buffer in needed))
    rows = addressed(rows, plan, dense=True)
    if not rows.inner or access.runs_down_columns(rows):
        return None
    if not {*rows.reads, *_read_after_sums(columns)}.isdisjoint(rows.writes):
        return None
    return JointDispatch(position, rows, columns, sums, plan)


def _is_candidate(first: Kernel, second: Kernel) -> bool:
    sums = find(Fold, second)
    return (
        bool(first.inner and first.outer and sums)
        and not find(Scan, first)
        and set(first.writes).isdisjoint(second.writes)
        and all(kernel.writes_once(*kernel.stores) for kernel in (first, second))
        and not find(Fold, *(store for store in second.stores if store.axes))
        and all(map(_is_plain_sum, sums))
    )


def _is_plain_sum(fold: Fold) -> bool:
    dtype = fold.operands[0].dtype
    if not isinstance(fold, Reduce) or find(Fold, *fold.operands) or dtype.itemsize < 4:
        return False
    return fold.combiner is elementary(Op.ADD, dtype)


def _read_after_sums(columns: Kernel) -> set[Buffer]:
    sums = {x.components[0]: x.combiner.identity[0] for x in find(Reduce, columns)}
    return set(replace_nodes(columns, sums).reads)
