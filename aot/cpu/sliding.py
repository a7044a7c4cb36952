"""Sliding windows a block at a time, so that their two scans never leave the cache.

In a plan, `passes/windows` leaves scans of blocks and a pointwise kernel that joins them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from aot.cpu.products.runs import held
from aot.cpu.schedule.axes import Axes
from aot.cpu.schedule.base import Schedule
from aot.cpu.schedule.variants import Variant, nest_of
from aot.cpu.target import Target
from aot.ir.control.steps import Control
from aot.ir.expr import FALSE, TRUE, Checked, Expr, Tensor, all_of, at_least, load
from aot.ir.index import Axis, Index, as_index, axes_of, ceil_divide, maximum, minimum, points_in
from aot.ir.kernel import Kernel, Plan, Step, Store, filling, with_buffers
from aot.ir.node import Node, find, substitute, walk
from aot.ir.reduce import Reduce, Scan
from aot.ir.tensor import Buffer, Role, temporary
from aot.loops.builder import Builder
from aot.passes.address import with_offsets
from aot.passes.reindex import reindex

# Past this, a block would not stay in the cache, and is worth sharing among threads.
_LONGEST_BLOCK = 1 << 15


@dataclass(frozen=True)
class Sliding:
    """Some steps of a plan as two kernels, whose last outer axis counts the blocks."""

    # The steps that it replaces: the scans, and then the kernels that join them.
    positions: tuple[int, ...]
    condition: Expr
    scans: Kernel
    # Its last outer axis runs along one block.
    joining: Kernel

    def variant(self, stand_ins: Mapping[Buffer, Buffer], plan: Plan, target: Target) -> Variant:
        scans, joining = (
            with_offsets(with_buffers(x, stand_ins), plan.dense_ranks)
            for x in (self.scans, self.joining)
        )
        return Variant("by blocks", self.condition, (_ByBlocks(target, scans, joining),))


def sliding_windows(plan: Plan) -> Iterator[Sliding]:
    chained = {at for chain in plan.chains for at in chain.positions}

    def domain(at: int) -> tuple[Axis, ...]:
        step = plan.steps[at]
        is_joining = isinstance(step, Kernel) and at not in chained and _read_by_blocks(step)
        return step.outer if isinstance(step, Kernel) and is_joining else ()

    for outer, group in groupby(range(len(plan.steps)), domain):
        if outer and (found := _sliding(plan, tuple(group))):
            yield found


def _read_by_blocks(kernel: Kernel) -> set[Tensor]:
    """What a pointwise kernel reads as rows laid end to end."""
    if kernel.inner or not kernel.outer:
        return set()
    loads = (x for x in kernel.loads if len(x.index) > 1)
    return {x.tensor for x in loads if all(kernel.outer[-1] in at.free for at in x.index[-2:])}


def _sliding(plan: Plan, readers: Sequence[int]) -> Sliding | None:
    parts = [x for at in readers if isinstance(x := plan.steps[at], Kernel)]
    kernel = Kernel(parts[0].outer, tuple(x for part in parts for x in part.stores))
    written = [x for part in parts for x in part.writes]
    is_apart = len({*written}) == len(written) and _spoiled(plan, parts).isdisjoint(kernel.reads)
    if len(parts) > 1 and not is_apart:
        return None
    *rows, along = kernel.outer
    sources = {
        at: step
        for at, step in enumerate(plan.steps[: readers[0]])
        if isinstance(step, Kernel) and not _read_by_blocks(kernel).isdisjoint(step.writes)
        if _only_scans(step) and is_private(plan, at, readers)
    }
    lengths = {x.inner[0].extent for x in sources.values()}
    if len(lengths) != 1 or not kernel.writes_once(*kernel.stores):
        return None
    (length,) = lengths
    block = Axis("block", ceil_divide(along.extent, maximum(length, 1)))
    inner, outer = Axis("in_block", length), (*rows, block)
    kernel = reindex(kernel, {along: block * length + inner}, (*outer, inner), ())
    writers = {store.buffer: (x, store) for x in sources.values() for store in x.stores}
    stores: list[Store] = []
    known: dict[Node, Any] = {}
    for access in (x for x in kernel.loads if x.tensor in writers):
        *row, place = access.index
        if axes_of(access.mask) or inner in axes_of(*row) or inner not in place.free:
            return None
        scans, store = writers[access.tensor]  # type: ignore[index]
        values: dict[Node, Node] = {scans.inner[0]: as_index(inner)}
        values |= {x.atom: at for x, at in zip(store.index, row, strict=False) if x.atom}
        kept = temporary(store.buffer.dtype, f"scanned{len(stores)}", length)
        stores.append(filling(kept, (inner,), (as_index(inner),), substitute(store.value, values)))
        known |= {access: load(kept, (place,)), access.mask: TRUE, ~access.mask: FALSE}
    masks = (x.mask for x in kernel.loads if x.tensor in writers)
    condition = all_of(*masks, at_least(length, 1), at_least(_LONGEST_BLOCK, length))
    if condition is FALSE:
        return None
    part = Axis("in_block", minimum(length, along.extent - block * length))
    for node in walk(kernel):
        known.setdefault(node, node.with_fields(known))
    joining = reindex(known[kernel], {inner: as_index(part)}, (*outer, part), ())
    return Sliding((*sources, *readers), condition, Kernel(outer, tuple(stores)), joining)


def _spoiled(plan: Plan, steps: Sequence[Step]) -> set[Buffer]:
    written = {x for step in steps for x in step.writes}
    return written | {argument for x, argument in plan.may_alias if x in written}


def is_private(plan: Plan, writer: int, readers: Sequence[int]) -> bool:
    """Whether only these read what the step writes, and it can be delayed until the last."""
    step, between = plan.steps[writer], plan.steps[writer : readers[-1] + 1]
    touched = {x for at, y in enumerate(plan.steps) if at != writer for x in y.writes}
    touched |= {x for at, y in enumerate(plan.steps) if at not in readers for x in y.reads}
    return (
        all(x.role is Role.TEMPORARY and x not in touched for x in step.writes)
        and _spoiled(plan, between).isdisjoint(step.reads)
        and not any(isinstance(x, Control) for x in between)
    )


def _only_scans(kernel: Kernel) -> bool:
    def fills_rows(store: Store) -> bool:
        axes = [x.atom for x in store.index if x.constant is None]
        return store.mask is TRUE and not store.combine and axes == [*kernel.outer, *store.axes]

    if len(kernel.inner) != 1 or axes_of(kernel.inner[0].extent) or not find(Scan, kernel):
        return False
    is_whole = all(x.axes and x.index[-1].atom is x.axes[0] for x in kernel.stores)
    is_pure = not find(Reduce, kernel) and not find(Checked, kernel)
    return is_whole and is_pure and all(map(fills_rows, kernel.stores))


@dataclass(frozen=True)
class _ByBlocks(Schedule):
    # With offsets for indices.
    scans: Kernel
    joining: Kernel

    @property
    def grid(self) -> Sequence[Index]:
        return [axis.extent for axis in self.scans.outer]

    @property
    def nanoseconds(self) -> Index:
        return points_in([*self.scans.outer, *self.scans.inner]) * len(self.scans.stores)

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        fixed = {x: held(out, "row", at) for x, at in zip(self.scans.outer, task, strict=True)}
        room = {x: out.allocate("scanned", x.dtype, x.shape[0]) for x in self.scans.writes}
        scans = with_buffers(reindex(self.scans, fixed, (), self.scans.inner), room)
        nest_of(scans, self.target, True, Axes(scans.inner[0])).write_serially(out)
        along = self.joining.outer[-1]
        part = Axis(along.name, held(out, "part", substitute(along.extent, fixed)))
        joining = reindex(self.joining, fixed | {along: as_index(part)}, (part,), ())
        nest_of(with_buffers(joining, room), self.target, True, Axes(part)).write_serially(out)

    def __str__(self) -> str:
        return f"{len(self.scans.stores)} scans of one block at a time, joined in the cache"
