"""A plane to a lane, for kernels that gather within small planes, as pooling and resizing do.

Every plane has the same places. So once some planes are transposed, a gather is a plain load.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from aot.cpu.math.legalize import legalized
from aot.cpu.nodes import Transpose
from aot.cpu.schedule import folds
from aot.cpu.schedule.base import loops
from aot.cpu.schedule.nest import Nest, hoist
from aot.cpu.schedule.vectors import Width
from aot.ir.expr import TRUE, Expr, Load, at_least, load
from aot.ir.index import ZERO, Index, as_index, minimum, points_in, product, total
from aot.ir.kernel import Kernel, Store
from aot.ir.node import Node, find, rewrite, walk
from aot.ir.reduce import Scan
from aot.loops.builder import Builder
from aot.loops.placement import Placement
from aot.loops.tiles import Scratch, memory_of

_PLANES = 32
_MOST_TILES = 4


@dataclass(frozen=True)
class AcrossPlanes(Nest):
    """The vector axis counts planes, of which there must be at least `_PLANES`.

    The last task also takes the planes that are left over, and redoes some to fill its lanes. So
    the kernel must write nothing that it reads.
    """

    def is_legal(self) -> bool:
        kernel, plane = self.kernel, self.axes.vector
        if not kernel.outer or plane is not kernel.outer[0] or find(Scan, kernel):
            return False
        moving = [x for x in kernel.accesses if plane in x.index[0].free]

        def besides_planes(node: Node) -> Sequence[Node]:
            if not (isinstance(node, Load | Store) and node in moving):
                return node.children
            rest = node.index[0] - self._pitch(node.tensor) * plane
            return (rest, node.mask, *([node.value] if isinstance(node, Store) else []))

        return (
            all(self._pitches.values())
            and len(self._pitches) <= _MOST_TILES
            and plane not in walk(*kernel.stores, into=besides_planes)
            and set(kernel.reads).isdisjoint(kernel.writes)
            and len(kernel.writes) == len(kernel.stores)
            and all(x in moving and self._fills_planes(x) for x in kernel.stores)
        )

    @cached_property
    def _pitches(self) -> dict[Node, Index | None]:
        """The size of a plane in each buffer that has them, if it consists of nothing else."""
        plane = self.kernel.outer[0]
        pitches: dict[Node, Index | None] = {}
        for access in (x for x in self.kernel.accesses if plane in x.index[0].free):
            pitch = access.index[0].stride(plane)
            if not (pitch and pitch * plane.extent is product(access.tensor.shape)):
                return {access.tensor: None}
            pitches[access.tensor] = pitch
        return pitches

    def _pitch(self, buffer: Node) -> Index:
        pitch = self._pitches[buffer]
        assert pitch
        return pitch

    def _fills_planes(self, store: Store) -> bool:
        points = points_in((*self.kernel.outer[1:], *store.axes))
        is_plain = store.mask is TRUE and self.kernel.writes_once(store)
        return is_plain and points is self._pitch(store.buffer)

    @property
    def pays(self) -> Expr:
        """Whether there are enough planes, they stay in the cache, and much of each is used."""
        kernel = self.kernel
        reads = points_in(kernel.outer[1:]) * kernel.most_inner_points * len(kernel.accesses)
        is_used = at_least(2 * reads, total(map(self._pitch, self._pitches)))
        sizes = total(self._pitch(x) * memory_of(x).dtype.itemsize for x in self._pitches)
        fits = at_least(self.target.second_level_bytes, sizes * _PLANES)
        return at_least(kernel.outer[0].extent, 2 * _PLANES) & fits & is_used

    @cached_property
    def width(self) -> Width:
        values = (x for x in find(Expr, self.kernel) if self.axes.vector in x.free)
        lane_bytes = max(4, *(x.dtype.itemsize for x in values))
        lanes = self.target.register_bytes // lane_bytes
        return Width(lanes, lane_bytes, min(_PLANES // lanes, 4))

    @property
    def grid(self) -> Sequence[Index]:
        return [self.kernel.outer[0].extent // self.width.span]

    def __str__(self) -> str:
        return f"{self.width.copies} x {self.width.lanes} lanes, each with a plane"

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        planes, span = self.kernel.outer[0].extent, self.width.span
        tiles = {
            # A transposition may spill over the first 16 rows.
            x: out.allocate("tile", memory_of(x).dtype, (self._pitch(x) + 16) * span)
            for x in self._pitches
        }
        is_last = 1 - minimum(self.grid[0] - 1 - task[0], 1)
        with self.width.block(out), out.loop("again", 1 + minimum(planes % span, is_last)) as again:
            first = minimum((task[0] + again) * span, planes - span)

            def move(buffers: Sequence[Node], fills: bool) -> None:
                for x in (x for x in tiles if x in buffers):
                    pitch = self._pitch(x)
                    shape = pitch, pitch, as_index(span)
                    out.add(
                        Transpose(
                            tiles[x], ZERO, memory_of(x), first * pitch, *shape, shape[-1], fills
                        )
                    )

            move(self.kernel.reads, True)
            self._write_plane(out, self._on_tiles(tiles))
            move(self.kernel.writes, False)

    def _on_tiles(self, tiles: dict[Node, Scratch]) -> Kernel:
        plane, span = self.kernel.outer[0], self.width.span

        def moved(node: Node) -> Node:
            if not (isinstance(node, Load | Store) and plane in node.index[0].free):
                return node
            tile = tiles[node.tensor]
            at = ((node.index[0] - self._pitch(node.tensor) * plane) * span + plane,)
            if isinstance(node, Load):
                return load(tile, at, node.mask)
            return Store(tile, node.axes, at, *node.fields[3:])

        return legalized(rewrite(self.kernel, moved), self.target, plane)

    def _write_plane(self, out: Builder, kernel: Kernel) -> None:
        lanes, (plane, *others) = self.width.tile, kernel.outer
        with loops(out, Placement({plane: self.width.element}), others) as place:
            for work in kernel.passes:
                roots = work.reductions or work.stores
                totals = {
                    x: out.declare("sum", x.combiner.identity, lanes) for x in work.reductions
                }
                with self.pass_over(out, place, roots), loops(out, place, work.axes[:-1]) as row:
                    hoist(out, row, roots)
                    with loops(out, row, work.axes[-1:]) as here:
                        for fold, state in totals.items():
                            term = tuple(map(here, fold.operands))
                            out.assign(state, folds.with_term(fold, state, term, self.target))
                        out.store(*self.writes(work.stores, here, lanes))
                for fold, state in totals.items():
                    place = place.within(dict(zip(fold.components, state, strict=True)))
            out.store(*self.writes(kernel.outer_stores, place, lanes))
