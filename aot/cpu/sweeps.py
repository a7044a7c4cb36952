"""Recurrences that follow one another along the same rows, as a forward and a backward sweep do.

A task takes its rows through all of them, so what passes between them stays in the cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from aot.cpu.schedule.axes import Axes
from aot.cpu.schedule.recurrence import (
    FEW_POINTS,
    InRegisters,
    axis_of_lanes,
    recurrence_schedules,
)
from aot.cpu.schedule.variants import Variant, recurrence_layouts
from aot.cpu.schedule.vectors import Span, Width, vector_loop
from aot.cpu.target import Target
from aot.ir.control.recurrence import recurrence_of
from aot.ir.expr import TRUE, Load, at_least
from aot.ir.index import ZERO, Index
from aot.ir.kernel import Kernel, Plan, Step, Store, with_buffers
from aot.ir.node import find
from aot.ir.tensor import Buffer, Role
from aot.loops.builder import Builder
from aot.loops.placement import Placement


@dataclass(frozen=True)
class Sweeps:
    # The first one's place in the plan. The others follow it.
    start: int
    kernels: tuple[Kernel, ...]
    # The temporaries that hold a value of each step, and that no other step of the plan uses.
    kept: frozenset[Buffer]

    @property
    def positions(self) -> range:
        return range(self.start, self.start + len(self.kernels))

    def variants(
        self, stand_ins: Mapping[Buffer, Buffer], plan: Plan, target: Target
    ) -> Iterator[Variant]:
        """They are addressed as one kernel, so that their axes are split and merged alike."""
        stores = tuple(store for kernel in self.kernels for store in kernel.stores)
        joint = with_buffers(Kernel(self.kernels[0].outer, stores), stand_ins)
        kept = frozenset(stand_ins[x] for x in self.kept)
        for layout, fits, whole, thorough in recurrence_layouts(joint, plan, target):
            rest, vector = iter(whole.stores), axis_of_lanes(whole)
            kernels = [Kernel(whole.outer, (*islice(rest, len(x.stores)),)) for x in self.kernels]
            scalars = tuple(InRegisters(target, x, Axes(None)) for x in kernels)
            yield Variant(
                f"{layout}, point by point", fits & at_least(FEW_POINTS, vector.extent), scalars
            )
            parts = tuple(
                InRegisters(target, x, Axes(vector), thorough, kept=kept) for x in kernels
            )
            if any(part.streams for part in parts):
                apart = ([*recurrence_schedules(x, target, thorough)][-1][-1] for x in kernels)
                yield Variant(f"{layout}, a point to a lane", fits, tuple(apart))
            else:
                joined = _InSweeps(
                    target, kernels[0], Axes(vector), thorough, kept=kept, parts=parts
                )
                yield Variant(f"{layout}, in sweeps", fits, (joined,))


def sweeps_of(plan: Plan) -> Iterator[Sweeps]:
    runs: list[dict[int, Kernel]] = []
    for at, step in enumerate(plan.steps):
        if not (isinstance(step, Kernel) and step.outer and step.inner and recurrence_of(step)):
            continue
        if not step.writes_once(*step.stores) or any(at in x.positions for x in plan.chains):
            continue
        if (
            runs
            and at - 1 in runs[-1]
            and all(_may_follow(step, x, plan) for x in runs[-1].values())
        ):
            runs[-1][at] = step
        else:
            runs.append({at: step})
    for run in (x for x in runs if len(x) > 1):
        others = [x for at, x in enumerate(plan.steps) if at not in run]
        if kept := frozenset(_private([*run.values()], others)):
            yield Sweeps(min(run), tuple(run.values()), kept)


def _may_follow(later: Kernel, earlier: Kernel, plan: Plan) -> bool:
    """Whether a point of one touches, of what the other writes, only that point's own elements."""

    def reads_its_own(reader: Kernel, writer: Kernel) -> bool:
        places = {(store.buffer, store.index) for store in writer.stores}
        places |= {(argument, at) for x, at in places for y, argument in plan.may_alias if x is y}
        written = {buffer for buffer, _ in places}
        loads = (x for x in reader.loads if x.tensor in written)
        return all((x.tensor, x.index) in places and not find(Load, *x.index) for x in loads)

    is_alike = (later.outer, later.inner) == (earlier.outer, earlier.inner)
    is_apart = {*later.writes}.isdisjoint(earlier.writes)
    return is_alike and is_apart and reads_its_own(later, earlier) and reads_its_own(earlier, later)


def _private(kernels: Sequence[Kernel], others: Sequence[Step]) -> Iterator[Buffer]:
    used = {x for step in others for x in (*step.reads, *step.writes)}
    for at, kernel in enumerate(kernels):
        used.update(kernel.reads)
        for buffer in (x for x in kernel.writes if x.role is Role.TEMPORARY and x not in used):
            accesses = (x for k in kernels[at:] for x in k.accesses if x.tensor is buffer)
            if all(x.mask is TRUE and _is_at_each_step(x, kernel) for x in accesses):
                yield buffer


def _is_at_each_step(access: Load | Store, kernel: Kernel) -> bool:
    return [x.atom for x in access.index].count(kernel.inner[0]) == 1


@dataclass(frozen=True)
class _InSweeps(InRegisters):
    """Its own kernel is that of the first part."""

    parts: tuple[InRegisters, ...] = ()

    @cached_property
    def width(self) -> Width:
        return min((part.width for part in self.parts), key=lambda x: (x.lanes, x.copies))

    @property
    def nanoseconds(self) -> Index:
        return sum((part.nanoseconds for part in self.parts), ZERO)

    def __str__(self) -> str:
        return f"{super().__str__()}, in {len(self.parts)} sweeps"

    def _write_columns(self, out: Builder, place: Placement, columns: Span) -> None:
        assert self.axes.vector
        size = self.kernel.inner[0].extent * self.width.span
        stores = (x for part in self.parts for x in part.kernel.stores if x.buffer in self.kept)
        rows = {(x.buffer, x.index): out.allocate("kept", x.buffer.dtype, size) for x in stores}
        tiles = [part.allocate_tiles(out, self.width) for part in self.parts]
        for part, own in zip(self.parts, tiles, strict=True):
            own.update(
                (x, rows[x.tensor, x.index]) for x in part.each_step if x.tensor in self.kept
            )
        for trip in vector_loop(out, place, self.axes.vector, columns, self.width):
            for part, own in zip(self.parts, tiles, strict=True):
                part.run(out, trip, own)
