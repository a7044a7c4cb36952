"""Schedules in which a block's threads share each reduction or scan."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from aot.cuda.nodes import Lowered, write
from aot.cuda.schedule import access, width
from aot.cuda.schedule.base import MAX_WARPS, Block, Schedule
from aot.cuda.schedule.lanes import Run, Tile, Vectors, run_of
from aot.cuda.schedule.reductions import ThreadPart, gather, in_last_lane, scanned
from aot.ir.dtypes import DType, signed
from aot.ir.expr import TRUE, Expr, Tensor, at_least, const, index_value, select
from aot.ir.index import ZERO, Index, Indirect, Size, as_index, axes_of, ceil_divide
from aot.ir.kernel import Kernel, Pass, Store
from aot.ir.node import find
from aot.ir.ops import Op
from aot.ir.reduce import Reduce, Scan, Values, elementary
from aot.loops.tiles import Lane, Local, lanes_of

# How many steps of its loop each part of a split row takes. A route gives it its value.
STEPS_PER_PART = Size("steps per part")
# Always 0, which the assembler cannot know.
MAGIC_ZERO = Size("magic zero")


@dataclass(frozen=True, kw_only=True)
class Folding(Schedule):
    # One step covers the inner domain, whose values stay in registers from pass to pass.
    resident: bool = False
    # Vectors start at the first aligned element, and the elements at both ends go one by one.
    peeled: bool = False
    # Several blocks share each inner domain, as `passes/split.py` rewrites it.
    split: bool = False
    # Unrolled indices and predicates include a zero that the assembler cannot fold.
    magic_zero: bool = False

    @property
    def step(self) -> int:
        """The inner points that one step covers."""
        return self.fast * self.vector * self.unroll

    @property
    def rows(self) -> int:
        """The outer points that one block covers."""
        return self.slow

    def is_legal(self, kernel: Kernel) -> bool:
        return bool(kernel.inner) and not (self.peeled and find(Scan, kernel))

    def relieved(self) -> Iterator[Schedule]:
        if self.resident:
            if self.warps < MAX_WARPS and self.slow == 1:
                yield replace(self, warps=2 * self.warps)
        elif self.unroll > 1:
            yield replace(self, unroll=1)
        else:
            yield from super().relieved()

    def lower(self, kernel: Kernel, in_place: bool) -> Lowered:
        out = _Passes(kernel, self, in_place)
        parts = axes_of(*(axis.extent for axis in kernel.inner))
        run, vectors = out.outer_run(without=parts), out.along_outer
        grid, (block,) = out.grid_over(parts, ceil_divide(run.length, self.rows))
        out.run_passes(Tile(grid, out.aligned(run, vectors, block * vectors.count)))
        return out.lowered()


@dataclass(frozen=True, kw_only=True)
class Rows(Folding):
    """The inner axes lie along the fast lanes."""

    name = "rows"


@dataclass(frozen=True, kw_only=True)
class Columns(Folding):
    """The outer axes lie along the fast lanes."""

    name = "columns"

    @property
    def step(self) -> int:
        return self.slow * self.unroll

    @property
    def rows(self) -> int:
        return self.fast * self.vector

    def is_legal(self, kernel: Kernel) -> bool:
        return bool(kernel.inner) and not self.peeled


@dataclass(frozen=True, kw_only=True)
class JointRows(Rows):
    """A block takes many rows, and sums what they would merge into memory.

    It stores the sums in a row of its own, of the buffer that the kernel merges them into.
    """

    joint: bool = True

    def lower(self, kernel: Kernel, in_place: bool) -> Lowered:
        out = _Passes(kernel, self, in_place)
        run, inner, slow = out.outer_run(), run_of(kernel.inner), out.slow
        (block,) = out.grid(ceil_divide(run.length, slow.count * STEPS_PER_PART))
        lanes = lanes_of(slow.number, out.fast.number, out.fast.element)
        for store in (store for store in kernel.stores if store.combine):
            (out.sums[store],) = out.declare("sums", [const(0, store.value.dtype)], lanes)
        stages = access.stages(kernel, self.step * slow.count)
        with out.pipelined("turn", STEPS_PER_PART, stages) as turn:
            out.run_passes(Tile(out.aligned(run, slow, (turn * out.blocks + block) * slow.count)))
        (row,) = out.tiles_at(ZERO, Tile(), inner)
        for store, total in out.sums.items():
            (value,) = gather(elementary(Op.ADD, total.dtype), [(total,)], lanes_of(slow.number))
            offset = block * inner.length + row(store.index[0])
            out.store(write(store.buffer, offset, value, row.inside))
        out.condition &= width.fits_32_bits(kernel, False, [out.blocks * inner.length])
        return out.lowered()


def resident_rows(length: int, vector: int, per_thread: int) -> Rows:
    """For rows of up to `length` elements. Short ones share a block, each within one warp."""
    vectors = max(length // vector, 1)
    if vectors % 96 == 0:
        slow, warps = max(384 // vectors, 1), max(vectors // 96, 4)
        return Rows(slow, vectors // 3, vector, warps, unroll=3, resident=True)
    if length >= 32 * per_thread:
        return Rows(1, vectors, vector, length // (32 * per_thread), resident=True)
    unroll = max(min(per_thread // 2 // vector, vectors // 2, 4), 1)
    threads = vectors // unroll
    return Rows(max(128 // threads, 1), threads, vector, 4, unroll, resident=True)


class _Passes(Block):
    def __init__(self, kernel: Kernel, schedule: Folding, in_place: bool) -> None:
        self._by_rows = isinstance(schedule, Rows)
        scans_rows = self._by_rows and find(Scan, kernel)
        fast = Vectors.end_to_end(schedule.fast, schedule.vector) if scans_rows else None
        super().__init__(kernel, schedule, in_place, fast)
        self._how = schedule
        self.along_outer, self._along_inner = (self.slow, self.fast)[:: 1 if self._by_rows else -1]
        # The running totals that stand in for a joint kernel's merging stores.
        self.sums: dict[Store, Local] = {}
        self._evictions: dict[Tensor, str] = {}
        self._zeros: Sequence[Index] = (ZERO, ZERO)
        # A row's start costs one sum for each row, so it is never the reason to be wide.
        self.vectorizer.has_wide_rows = self._by_rows
        self.vectorizer.within_row |= {*lanes_of(self.fast.number, self.fast.element)}

    def run_passes(self, outer: Tile) -> None:
        kernel, resident = self.kernel, self._how.resident
        inner = outer.run(kernel.inner)
        edges = [self._peel(outer, inner)] if self._how.peeled else []
        if resident:
            self.condition &= at_least(inner.length, 1) & at_least(self._how.step, inner.length)
            # A load behind a reduction would wait for memory a second time.
            self._evict_as_in(kernel.passes[0])
            self.load_first(access.streamed_loads(kernel), self.tiles_at(ZERO, outer, inner))
        for each in kernel.passes:
            self._evict_as_in(each)
            if each.reductions:
                results = self._reduce(each.reductions, outer, inner, edges)
                outer, edges = outer.knowing(results), [x.knowing(results) for x in edges]
                continue
            if len(kernel.passes) > 1 and not resident:
                self.barrier()
            self._store_row(each.stores, outer, inner, edges)
        if kernel.outer_stores:
            self.store_tiles(kernel.outer_stores, [outer], after_loads=True)

    def _evict_as_in(self, current: Pass) -> None:
        """Picks what the L2 cache should do with the elements that a pass streams."""
        passes = self.kernel.passes
        if self._how.resident:
            # With loads marked to stay, the cache writes stores back first, in order: 2-4% faster.
            hint = "evict_last" if passes[-1].stores and not self.sums else ""
        elif len(passes) > 1:
            hint = "evict_first" if current is passes[-1] else "evict_last"
        else:
            hint = ""
        self._evictions = dict.fromkeys(access.streamed_arrays(self.kernel), hint)

    def _peel(self, outer: Tile, inner: Run) -> Tile:
        """Settles where the row's vectors begin. Returns its edge."""
        vector, vectorizer = self._how.vector, self.vectorizer
        # One pass of a split row may have no contiguous access of its own.
        start = outer(access.row_start(self.kernel) or ZERO)
        if axes_of(start):
            vectorizer.row_start = start
            gap = index_value(-start, DType.int32) & (vector - 1)
            vectorizer.head = as_index(Indirect(gap, as_index(vector)))
        edge = inner.edge(vector, vectorizer.head)
        vectorizer.within_row |= {*lanes_of(edge.inside)} - {*outer.lanes}
        return outer.covering(edge)

    @contextmanager
    def _steps(self, outer: Tile, inner: Run) -> Iterator[tuple[Index, list[Tile]]]:
        """The loop along the inner domain. Yields the step's number, and its tiles in order."""
        if self._how.resident:
            yield ZERO, self.tiles_at(ZERO, outer, inner)
            return
        zeros: Sequence[Local] = ()
        if self._how.magic_zero:
            zero = index_value(MAGIC_ZERO, signed(8 if self._how.wide else 4))
            zeros = self.declare("zero", [zero, zero], ())
            self._zeros = [as_index(Indirect(x, as_index(2))) for x in zeros]
            self.vectorizer.within_row |= set(zeros)
        with self.loop("step", ceil_divide(inner.length, self._how.step)) as step:
            self.vectorizer.within_row |= {step.atom or step}
            yield step, self.tiles_at(step, outer, inner)
            if zeros:
                self.assign(zeros, [x + x for x in zeros])  # so that no use leaves the loop

    def tiles_at(self, step: Index, outer: Tile, inner: Run) -> list[Tile]:
        vectors, unroll, tiles = self._along_inner, self._how.unroll, []
        for copy in range(unroll):
            # The address and the predicate each get a zero of their own.
            first, guard = ((step * unroll + copy + x) * vectors.count for x in self._zeros)
            if self._how.peeled:
                cover = inner.body(vectors, first, guard, self.vectorizer.head)
            else:
                cover = self.aligned(inner, vectors, first, guard)
            cover = replace(cover, fills_tile=self._by_rows, evictions=self._evictions)
            tiles.append(outer.covering(cover))
        return tiles

    def _reduce(
        self, reductions: Sequence[Reduce], outer: Tile, inner: Run, edges: Sequence[Tile]
    ) -> dict[Expr, Expr]:
        """Returns what holds each of their components."""
        across = lanes_of(self._along_inner.number, self._along_inner.element)[-1:]
        within = [x for x in lanes_of(self._along_inner.element) if x not in across]

        def partials(tiles: Sequence[Tile], within: Sequence[Lane]) -> list[Values]:
            self.load_first([x for reduce in reductions for x in reduce.operands], tiles)
            part = ThreadPart(tuple(within), [tile.innermost for tile in tiles], self._how.wide)
            return [
                part.reduced(reduce, [tuple(map(tile, reduce.operands)) for tile in tiles])
                for reduce in reductions
            ]

        ends = [partials([edge], ()) for edge in edges]
        lanes = lanes_of(*outer.lanes, *across)
        looped = () if self._how.resident else reductions
        totals = [self.declare("total", reduce.combiner.identity, lanes) for reduce in looped]
        with self._steps(outer, inner) as (_, tiles):
            parts = partials(tiles, within)
            for reduce, total, part in zip(looped, totals, parts, strict=False):
                self.assign(total, reduce.combiner(total, part))
        held: dict[Expr, Expr] = {}
        for at, reduce in enumerate(reductions):
            results = [gather(reduce.combiner, [totals[at] if looped else parts[at]], across)]
            for edge, values in zip(edges, ends, strict=True):
                edge_lanes = [lane for lane in edge.lanes if lane not in outer.lanes]
                results.append(gather(reduce.combiner, [values[at]], edge_lanes))
            result = self.hold(functools.reduce(reduce.combiner, results))
            held |= zip(reduce.components, result, strict=True)
        return held

    def _store_row(
        self, stores: Sequence[Store], outer: Tile, inner: Run, edges: Sequence[Tile]
    ) -> None:
        scans, looped = find(Scan, *stores), not self._how.resident
        carries = {
            x: self.declare("carry", x.combiner.identity, outer.lanes) for x in scans if looped
        }
        with self._steps(outer, inner) as (step, tiles):
            self.load_first([x for scan in scans for x in scan.operands], tiles)
            for scan in scans:
                tiles = self._scan(scan, tiles, carries.get(scan, ()), at_least(step, 1))
            for store, total in self.sums.items():
                (tile,) = tiles
                term = select(tile(store.mask) & tile.inside, tile(store.value), 0)
                self.assign([total], [total + term])
            stores = [store for store in stores if store not in self.sums]
            self.store_tiles(stores, tiles, after_loads=not looped and len(self.kernel.passes) > 1)
        if edges:
            self.store_tiles(stores, edges)

    def _scan(
        self, scan: Scan, tiles: Sequence[Tile], carry: Sequence[Local], has_carry: Expr
    ) -> list[Tile]:
        """The tiles, knowing the scan's values. The carry holds those of the step before."""
        lanes = lanes_of(self._along_inner.number, self._along_inner.element)
        before: Values = tuple(carry)
        done = []
        for tile in tiles:
            values = scanned(scan.combiner, tuple(map(tile, scan.operands)), lanes)
            if before:
                joined = zip(scan.combiner(before, values), values, strict=True)
                values = tuple(select(has_carry, both, own) for both, own in joined)
            values = self.hold(values)
            done.append(tile.knowing(dict(zip(scan.components, values, strict=True))))
            before, has_carry = in_last_lane(values, lanes), TRUE
        if carry:
            self.assign(carry, before)
        return done
