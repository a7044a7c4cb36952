"""What the schedules of one kernel share, whichever axis their lanes run along."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from aot.cpu.math.legalize import legalized
from aot.cpu.nodes import Prefetch
from aot.cpu.schedule.axes import Axes, choose_width
from aot.cpu.schedule.base import Schedule
from aot.cpu.schedule.folds import merging
from aot.cpu.schedule.streams import distance, leading_streams
from aot.cpu.schedule.stretches import straighten_loads
from aot.cpu.schedule.vectors import Trip, Width
from aot.ir.expr import TRUE, Load, all_of, at_least
from aot.ir.index import ONE, Axis, Index, points_in
from aot.ir.kernel import Kernel, Store
from aot.ir.node import Node, find, substitute, walk
from aot.ir.printer import index_text
from aot.ir.tensor import Buffer
from aot.loops.builder import Builder
from aot.loops.placement import Placement
from aot.loops.statements import Write
from aot.loops.tiles import Lane, Scratch, lanes_of, memory_of
from aot.passes.cost import total_cost

_ROWS_AHEAD = 4


@dataclass(frozen=True)
class Nest(Schedule):
    # With offsets for indices.
    kernel: Kernel
    axes: Axes
    # Whether it is worth the compile time of the fastest code.
    thorough: bool = True
    # Whether its work is so slight that the shortest code will do.
    is_minor: bool = False
    # Whether its rows are short pieces of an array's, as those of a product's block are.
    is_block: bool = False
    # Whether it goes through whole arrays, and so prefetches even if it is not thorough.
    is_whole: bool = False
    # The arrays that it writes, and that no call can pass as one that it reads.
    unaliased: frozenset[Buffer] = frozenset()

    @cached_property
    def legal(self) -> Kernel:
        """The kernel in the target's own operations."""
        vector = self.axes.vector
        straight = (
            straighten_loads(self.kernel, vector) if self.thorough and vector else self.kernel
        )
        return legalized(straight, self.target, vector)

    @cached_property
    def width(self) -> Width:
        width = choose_width(self.legal, self.axes, self.target, self.thorough)
        return width.single if self.is_minor else width

    @property
    def nanoseconds(self) -> Index:
        points = points_in(self.kernel.outer) * self.kernel.most_inner_points
        return points * (total_cost(walk(self.kernel)) + 4) // (2 * self.target.register_bytes)

    def __str__(self) -> str:
        vector, tile, inner = self.axes.vector, self.axes.tile, self.kernel.inner
        if vector is None:
            return "one element"
        text = f"{self.width.copies} x {self.width.lanes} lanes along {index_text(vector.extent)}"
        if tile:
            text += f", transposing tiles along {index_text(tile.extent)}"
        if inner:
            count = len(self.kernel.passes)
            direction = "along rows" if vector in inner else "down columns"
            text += f", {count} pass{'es' * (count > 1)} {direction}"
        return text

    @contextmanager
    def pass_over(self, out: Builder, place: Placement, roots: Sequence[Node]) -> Iterator[None]:
        """Guards a pass, since what is hoisted out of an empty loop may not be safe to load."""
        with out.only_if(all_of(*(at_least(place(x.extent), 1) for x in self.kernel.inner))):
            hoist(out, place, roots)
            yield

    def prefetch_streams(
        self,
        out: Builder,
        trip: Trip,
        roots: Sequence[Node],
        moved: Mapping[Axis, Index] | None = None,
    ) -> None:
        """Some way further along, or else where they will be once some axes have moved so far."""
        vector = self.axes.vector
        is_wanted = not self.is_block if moved else self.thorough or self.is_whole
        if self.is_minor or not (is_wanted and vector and trip.active is TRUE):
            return
        for access in leading_streams(roots, self.kernel, vector, self.target.prefetched_bytes):
            (offset,), size = access.index, access.tensor.dtype.itemsize
            ahead = trip.place(substitute(offset, {vector: trip.start}))
            if moved:
                ahead += distance(offset, trip.place, moved)
            else:
                ahead += self.target.prefetched_bytes // size
            # Of the parts of a `cat` or a `roll`, only the one at hand.
            mask = TRUE if find(Load, access.mask) else trip.place(access.mask)
            with out.only_if(TRUE if lanes_of(mask) else mask):
                out.add(
                    Prefetch(memory_of(access.tensor), ahead, trip.width.span * size, not moved)
                )

    def prefetch_later_rows(self, out: Builder, trip: Trip, stores: Sequence[Store]) -> None:
        """Of a block, whose stores would otherwise wait for each line."""
        vector = self.axes.vector
        rows = [axis for axis in self.kernel.outer if axis is not vector]
        if not (self.is_block and vector and rows and trip.active is TRUE):
            return
        for store in (x for x in stores if not isinstance(memory_of(x.buffer), Scratch)):
            (offset,), size = store.index, trip.width.span * store.buffer.dtype.itemsize
            if offset.stride(vector) is ONE and (pitch := offset.stride(rows[-1])):
                ahead = substitute(offset, {vector: trip.start}) + pitch * _ROWS_AHEAD
                out.add(Prefetch(memory_of(store.buffer), trip.place(ahead), size))

    def writes(
        self, stores: Sequence[Store], place: Placement, lanes: tuple[Lane, ...] = ()
    ) -> list[Write]:
        return [
            Write(
                store.buffer,
                place(store.index[0]),
                place(store.value),
                place(store.mask) & place.inside,
                lanes,
                store.combine and merging(store.combine, store.buffer.dtype, self.target),
            )
            for store in stores
        ]


def hoist(out: Builder, place: Placement, roots: Sequence[Node]) -> None:
    """Computes here what the roots, which are stores and folds, need that has a place already."""
    out.let(*place.invariants([child for root in roots for child in root.children]))
