"""The routes of a kernel that fusion made."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from aot.cuda.legalize import cheapened
from aot.cuda.routes import KernelDispatch, Route, Wanted, launch_of
from aot.cuda.schedule import access
from aot.cuda.schedule.access import Addressings
from aot.cuda.schedule.base import Schedule
from aot.cuda.schedule.defaults import Choice, default_schedules
from aot.cuda.schedule.folds import MAGIC_ZERO, STEPS_PER_PART, Columns, Folding, Rows
from aot.cuda.schedule.online import in_fewer_passes
from aot.cuda.schedule.pointwise import Flat, Pairwise
from aot.cuda.schedule.stacks import in_stacks, with_halves_together
from aot.cuda.schedule.target import TARGET
from aot.cuda.schedule.text import parse_schedule
from aot.cuda.schedule.words import in_words
from aot.cuda.toolchain.compile import Compiler
from aot.cuda.tune.candidates import candidates
from aot.ir.expr import FALSE, TRUE, Apply, Checked, Expr, Leeway, all_of, with_leeway
from aot.ir.index import ZERO, Index, Symbol, axes_of, ceil_divide, maximum, points_in
from aot.ir.kernel import Kernel, Plan, Store
from aot.ir.node import Node, rewrite
from aot.ir.tensor import Buffer
from aot.passes.address import addressed, is_dense
from aot.passes.packing import pack_reused_operands
from aot.passes.split import split_rows
from aot.store.graphs import graph_digest

# A math function's rare path spills a little.
_TOLERATED_SPILL_BYTES = 64


class FusedDispatch(KernelDispatch):
    def __init__(self, position: int, kernel: Kernel, plan: Plan) -> None:
        super().__init__(position, [kernel], frozenset(), plan)
        # Tuning entries name the kernel as fusion made it.
        self._as_fused = _addressings(kernel, plan)
        folded = with_halves_together(kernel)
        self.kernels = self._as_fused if folded is kernel else _addressings(folded, plan)
        self._is_dense = is_dense(kernel, plan)
        self._rewritten = functools.cache(_rewritten)

    @property
    def key(self) -> str:
        return kernel_key(self._as_fused.strided)

    @property
    def shape(self) -> tuple[Index, Index]:
        """With no passes, a row lies along the fastest axis."""
        kernel = self._as_fused.dense
        fastest = access.fastest_outer(kernel)
        if kernel.inner or fastest is None or len(kernel.outer) == 1:
            return self._as_fused.rows, self._as_fused.length
        return points_in(x for x in kernel.outer if x is not fastest), fastest.extent

    def default_routes(self, compiler: Compiler, wanted: Wanted = bool) -> Iterator[Route]:
        choices = list(default_schedules(self.kernels))
        return unspilled(choices[-1:] if self.is_rare else choices, self.route, compiler, wanted)

    def candidates(self, rows: int, length: int) -> list[str]:
        length //= 1 if self.kernels is self._as_fused else 2
        return [str(schedule) for schedule in candidates(self.kernels.dense, rows, length)]

    def routes(self, schedule: str, when: Expr, target: str) -> list[Route]:
        return [built_for(target, self.route(parse_schedule(schedule), when))]

    def route(self, schedule: Schedule, when: Expr = TRUE) -> Route:
        kernel = self.kernels.dense if schedule.dense else self.kernels.strided
        kernel = self._rewritten(kernel, schedule.has("resident"))
        assert schedule.is_legal(kernel), schedule
        pieces, scratch = [kernel], list[Buffer]()
        symbols: dict[Symbol, Index] = {MAGIC_ZERO: ZERO}
        layout_fits = self._is_dense if schedule.dense else TRUE
        if isinstance(schedule, Folding) and schedule.split:
            pieces, scratch = split_rows(kernel, STEPS_PER_PART * schedule.step, "part")
            symbols[STEPS_PER_PART] = self._steps_per_part(schedule)
        elif isinstance(schedule, Pairwise) and (packed := pack_reused_operands(kernel, "packed")):
            pieces, scratch = list(packed.kernels), packed.temporaries
        elif schedule.has("words") and (worded := in_words(kernel)):
            pieces, layout_fits = [worded[0]], layout_fits & worded[1]
        elif schedule.has("stacked") and (stacked := in_stacks(kernel)):
            pieces, layout_fits = [stacked[0]], layout_fits & stacked[1]
        each = [(piece, _for_piece(piece, schedule)) for piece in pieces]
        launches = tuple(launch_of(x.lower(piece, self._in_place), x.name) for piece, x in each)
        condition = all_of(when, layout_fits, *(launch.condition for launch in launches))
        return Route(str(schedule), launches, when, condition, tuple(scratch), symbols)

    def _steps_per_part(self, schedule: Folding) -> Index:
        """Depends on sizes alone, so that every GPU gives the same bits."""
        blocks = ceil_divide(self.kernels.rows, schedule.rows)
        work = ceil_divide(self.kernels.length, schedule.step) * blocks
        sums = self.kernels.dense.passes[0].reductions
        is_heavy = (
            sum(x.dtype.itemsize for each in sums for x in each.operands) >= TARGET.heavy_sums
        )
        warps = TARGET.warps // (4 if is_heavy and isinstance(schedule, Columns) else 1)
        return maximum(ceil_divide(work, warps // schedule.warps), 1)


def _addressings(kernel: Kernel, plan: Plan) -> Addressings:
    return Addressings(addressed(kernel, plan, True), addressed(kernel, plan, False))


def built_for(target: str, route: Route) -> Route:
    return replace(route, launches=tuple(replace(x, target=target) for x in route.launches))


def kernel_key(*kernels: Kernel) -> str:
    plain = [rewrite(kernel, _without_annotations) for kernel in kernels]
    return graph_digest(plain if len(plain) > 1 else plain[0])[:16]


def _without_annotations(node: Node) -> Node:
    """What analyses note on a kernel is no part of its content, which tuning entries name."""
    if isinstance(node, Checked):
        return Checked(*node.fields[:4])
    if isinstance(node, Store):
        return Store(node.buffer, node.axes, node.index, node.value, node.mask, node.combine)
    return with_leeway(node, Leeway.NONE) if isinstance(node, Apply) else node


def unspilled(
    choices: Iterable[Choice],
    make_route: Callable[[Schedule, Expr], Route],
    compiler: Compiler,
    wanted: Wanted,
) -> Iterator[Route]:
    """Each choice's route, or a relieved one if it spills. A resident one may be dropped."""
    for schedule, when in dict.fromkeys(x for x in choices if x[1] is not FALSE):
        tried = []
        for each in (schedule, *schedule.relieved()):
            route = make_route(each, when)
            if route.condition is FALSE or not wanted(route):
                break
            if (spill := _spill_bytes(route, compiler)) <= _TOLERATED_SPILL_BYTES:
                yield route
                break
            tried.append((spill, route))
        else:
            if not schedule.has("resident"):
                yield min(tried, key=lambda pair: pair[0])[1]


def _spill_bytes(route: Route, compiler: Compiler) -> int:
    kernels = [compiler.compile(launch.source) for launch in route.launches]
    usages = (usage for kernel in kernels for usage in kernel.resources.values())
    return max((usage.spill_bytes for usage in usages), default=0)


def _rewritten(kernel: Kernel, resident: bool) -> Kernel:
    return cheapened(kernel if resident else in_fewer_passes(kernel))


def _for_piece(kernel: Kernel, schedule: Schedule) -> Schedule:
    """Pieces that only pack an operand or join partial results are small, and wait on latency."""
    is_helper = not kernel.inner if isinstance(schedule, Pairwise) else schedule.has("split")
    if not is_helper or axes_of(*(axis.extent for axis in kernel.inner)):
        return schedule
    # Wide, so that the routes for narrow and wide indices share them.
    if not kernel.inner:
        return Flat(wide=True)
    return (
        Rows(1, 256, wide=True) if isinstance(schedule, Rows) else Columns(128, 8, 1, 8, wide=True)
    )
