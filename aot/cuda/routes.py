"""A route is one way to carry out a plan's step: its launches, and the calls that may take it."""

import functools
from dataclasses import dataclass, replace

from aot.cuda.emit import Launch, emit
from aot.cuda.legalize import cheapened
from aot.cuda.online import in_fewer_passes
from aot.cuda.schedule import Schedule, Style
from aot.fuse.address import addressed, is_dense
from aot.fuse.split import split_rows
from aot.ir.expr import TRUE, Apply, Expr, NonNegative, all_of
from aot.ir.index import ONE, Index, Size, axes_of, ceil_divide, maximum, product
from aot.ir.kernel import Kernel, Plan
from aot.ir.ops import Op
from aot.ir.printer import index_text
from aot.ir.tensor import Buffer

# How many steps of its loop each part of a split row takes.
STEPS_PER_PART = Size("steps per part")
# About the warps that a large GPU holds at once.
_SPLIT_WARPS = 8192


@dataclass(frozen=True)
class Route:
    schedule: Schedule
    launches: tuple[Launch, ...]
    # The sizes that it is meant for.
    when: Expr
    # Those, and what it needs to be right. Its launches may ask for alignment too.
    condition: Expr
    # For a split: the partial results, and the value of STEPS_PER_PART.
    scratch: tuple[Buffer, ...] = ()
    steps_per_part: Index = ONE
    # The one architecture that it was tuned for, if any.
    architecture: str | None = None

    def describe(self) -> str:
        """The calls that may take it, in words."""
        needs = [] if self.when is TRUE else [_condition_text(self.when)]
        needs += [f"on {self.architecture}"] * bool(self.architecture)
        needs += ["contiguous"] * self.schedule.dense
        needs += ["aligned"] * (self.schedule.vector > 1)
        needs += ["32-bit indices"] * (not self.schedule.wide)
        return ", ".join(needs) or "any call"


class Step:
    """A kernel of a plan."""

    def __init__(self, kernel: Kernel, plan: Plan) -> None:
        self.kernel = kernel
        self.plan = plan
        self._in_place = any(
            written is read or (written, read) in plan.may_alias
            for written in kernel.writes
            for read in kernel.reads
        )

    @functools.cached_property
    def dense(self) -> Kernel:
        return addressed(self.kernel, self.plan, dense=True)

    @functools.cached_property
    def strided(self) -> Kernel:
        return addressed(self.kernel, self.plan, dense=False)

    @property
    def rows(self) -> Index:
        return product(axis.extent for axis in self.dense.outer)

    @property
    def length(self) -> Index:
        return product(axis.extent for axis in self.dense.inner)

    def route(self, schedule: Schedule, when: Expr = TRUE) -> Route:
        kernel = self.dense if schedule.dense else self.strided
        kernel = cheapened(kernel if schedule.resident else in_fewer_passes(kernel))
        layout_fits = is_dense(self.kernel, self.plan) if schedule.dense else TRUE
        kernels, scratch, steps = [kernel], list[Buffer](), ONE
        if schedule.split:
            kernels, scratch = split_rows(kernel, STEPS_PER_PART * schedule.step, "part")
            steps = self._steps_per_part(schedule)
        launches = tuple(emit(x, _for_piece(x, schedule), self._in_place) for x in kernels)
        condition = all_of(when, layout_fits, *(launch.condition for launch in launches))
        return Route(schedule, launches, when, condition, tuple(scratch), steps)

    def _steps_per_part(self, schedule: Schedule) -> Index:
        """Depends on sizes alone, so that every GPU gives the same bits."""
        down = schedule.style is Style.COLUMNS
        blocks = ceil_divide(self.rows, schedule.fast * schedule.vector if down else schedule.slow)
        work = ceil_divide(self.length, schedule.step) * blocks
        return maximum(ceil_divide(work, _SPLIT_WARPS // schedule.warps), 1)


def _condition_text(condition: Expr) -> str:
    if isinstance(condition, Apply):
        joint = " and " if condition.op is Op.AND else " or "
        return joint.join(map(_condition_text, condition.operands))
    assert isinstance(condition, NonNegative)
    larger = Index(tuple(term for term in condition.index.terms if term[1] > 0))
    return f"{index_text(larger - condition.index)} <= {index_text(larger)}"


def _for_piece(kernel: Kernel, schedule: Schedule) -> Schedule:
    """The pieces of a split that only join partial results are small, and wait on latency."""
    if not schedule.split or axes_of(*(axis.extent for axis in kernel.inner)):
        return schedule
    plain = Schedule(Style.FLAT, wide=schedule.wide)
    if not kernel.inner:
        return plain
    if schedule.style is Style.ROWS:
        return replace(plain, style=Style.ROWS, unroll=4)
    return replace(plain, style=Style.COLUMNS, slow=128, fast=8, warps=8, unroll=2)
