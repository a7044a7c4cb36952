"""Schedules in which each thread computes its results by itself."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from aot.cuda.nodes import Lowered
from aot.cuda.schedule import access
from aot.cuda.schedule.base import Block, Schedule
from aot.cuda.schedule.lanes import Tile, run_of
from aot.ir.expr import at_least
from aot.ir.index import ZERO, Axis, ceil_divide
from aot.ir.kernel import Kernel
from aot.ir.reduce import accumulated


@dataclass(frozen=True, kw_only=True)
class Flat(Schedule):
    """All axes as one run."""

    name = "flat"

    # The elements after the last whole vector go one by one.
    peeled: bool = False
    # Interleaved elements move together, as `words.py` rewrites them.
    words: bool = False
    # A thread works on several planes at once, as `stacks.py` rewrites the kernel.
    stacked: bool = False

    def is_legal(self, kernel: Kernel) -> bool:
        return not kernel.inner and not (self.peeled and access.merges_collisions(kernel))

    def lower(self, kernel: Kernel, in_place: bool) -> Lowered:
        out = Block(kernel, self, in_place)
        fast, run = out.fast, out.outer_run()
        (block,) = out.grid(ceil_divide(run.length, fast.count * fast.size))
        first = block * fast.count
        if self.peeled:
            out.store_tiles(kernel.stores, [Tile(run.body(fast, first, first, ZERO))])
            with out.only_if(at_least(0, block)):
                out.store_tiles(kernel.stores, [Tile(run.edge(fast.size, ZERO))])
        else:
            out.store_tiles(kernel.stores, [Tile(out.aligned(run, fast, first))])
        return out.lowered()


@dataclass(frozen=True, kw_only=True)
class Tiles(Schedule):
    """Two axes, along each of which some operand is contiguous."""

    name = "tiles"

    def is_legal(self, kernel: Kernel) -> bool:
        return not kernel.inner and len(kernel.outer) > 1

    def lower(self, kernel: Kernel, in_place: bool) -> Lowered:
        out = Block(kernel, self, in_place)
        *_, down, across = out.outer_run().axes
        ((tile, _),) = _side_by_side(out, [access.crossing_axis(kernel) or down], [across], 1)
        out.store_tiles(kernel.stores, [tile])
        return out.lowered()


@dataclass(frozen=True, kw_only=True)
class Pairwise(Schedule):
    """A reduction for each pair of a row and a column, such as a distance, term by term."""

    name = "product"

    def is_legal(self, kernel: Kernel) -> bool:
        return access.pairwise_axes(kernel) is not None

    def relieved(self) -> Iterator[Schedule]:
        yield replace(self, unroll=self.unroll // 2)

    def lower(self, kernel: Kernel, in_place: bool) -> Lowered:
        out, axes = Block(kernel, self, in_place), access.pairwise_axes(kernel)
        assert axes
        (reductions,) = (each.reductions for each in kernel.passes)
        tiles, twins = zip(*_side_by_side(out, *axes, self.unroll), strict=True)
        totals = [
            {x: out.declare("total", x.combiner.identity, tile.lanes) for x in reductions}
            for tile in tiles
        ]
        inner = run_of(kernel.inner)
        with out.loop("step", inner.length) as step:
            terms = [twin.covering(inner.clamped(step)) for twin in twins]
            out.load_first([x for reduce in reductions for x in reduce.operands], terms)
            for term, running in zip(terms, totals, strict=True):
                for reduce, total in running.items():
                    operands = tuple(map(term, reduce.operands))
                    out.assign(total, accumulated(reduce.combiner, total, operands))
        done = [
            tile.knowing(
                {x: y for r in running for x, y in zip(r.components, running[r], strict=True)}
            )
            for tile, running in zip(tiles, totals, strict=True)
        ]
        out.store_tiles(kernel.stores, done, after_loads=True)
        return out.lowered()


def _side_by_side(
    out: Block, down: Sequence[Axis], across: Sequence[Axis], copies: int
) -> Iterator[tuple[Tile, Tile]]:
    """A block's tiles, with some outer axes along the slow lanes and some along the fast.

    Each comes with a twin that needs no mask, since its idle lanes repeat the last point.
    """
    slow, fast, rows, columns = out.slow, out.fast, run_of(down), run_of(across)
    others, (row, column) = out.grid_over(
        [axis for axis in out.kernel.outer if axis not in (*down, *across)],
        ceil_divide(rows.length, slow.count),
        ceil_divide(columns.length, copies * fast.count * fast.size),
    )
    for copy in range(copies):
        sides = (
            (rows, slow, row * slow.count),
            (columns, fast, (column * copies + copy) * fast.count),
        )
        yield (
            Tile(others, *(out.aligned(*side) for side in sides)),
            Tile(others, *(run.clamped(first + x.number) for run, x, first in sides)),
        )
