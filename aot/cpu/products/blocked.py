"""What the schedules of products share: a task sums one block, and then runs the epilogue on it."""

from __future__ import annotations

import dataclasses
import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from aot.cpu.products.panels import SKEW_BYTES, Panel
from aot.cpu.products.runs import Depth, held, held_block, runs
from aot.cpu.schedule.base import THREADS, Schedule
from aot.cpu.schedule.nest import Nest
from aot.cpu.schedule.variants import minor, nest_of
from aot.cpu.schedule.vectors import Span
from aot.fuse.products.sides import Product, product_of
from aot.ir.expr import at_least, load
from aot.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    IndexLike,
    Size,
    as_index,
    ceil_divide,
    maximum,
    minimum,
    place_in,
    points_in,
)
from aot.ir.kernel import Kernel, Store, filling
from aot.ir.node import replace, substitute
from aot.ir.reduce import Reduce
from aot.ir.tensor import Buffer, temporary
from aot.loops.builder import Builder
from aot.passes.reindex import merge_axes

ROW_BLOCK, COLUMN_BLOCK, _PARTS = Size("row block"), Size("column block"), Size("part count")
PART_LENGTH = Size("part length")
# So many results, along each side, are enough work for a task.
_ENOUGH = 128


@dataclass(frozen=True)
class Shape:
    rows: int
    columns: int


@dataclass(frozen=True)
class Task:
    """One block of one matrix of the batch, over a span of the depth's major axes."""

    out: Builder
    # With the batch's axes replaced by their positions.
    product: Product
    rows: Span
    columns: Span
    terms: Span
    sums: Mapping[Reduce, Panel]


def rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def even_blocks(
    block: Size, extent: Index, largest: int, multiple: int, other_tasks: Index
) -> dict[Size, Index]:
    """The sizes that lead to equal blocks, so many that each thread gets as many as the others."""
    names = ("others", "fewest", "count", "tiles")
    others, fewest, count, tiles = (Size(f"{block.name} {name}") for name in names)
    return {
        others: other_tasks,
        fewest: ceil_divide(extent, largest) * others,
        count: ceil_divide(ceil_divide(fewest, THREADS) * THREADS, others),
        tiles: ceil_divide(extent, count * multiple),
        block: tiles * multiple,
    }


@dataclass(frozen=True)
class Blocked(Schedule):
    """A long sum into few results is split into parts, which `joining` then combines in order."""

    # With offsets for indices.
    kernel: Kernel
    # Whether the kernel's rows and columns trade places here.
    transposed: bool

    def is_legal(self) -> bool:
        return bool(product_of(self.kernel)) and self.kernel.writes_once(*self.kernel.stores)

    @cached_property
    def product(self) -> Product:
        product = product_of(self.kernel)
        assert product
        return product.transposed if self.transposed else product

    @property
    @abstractmethod
    def depth(self) -> Depth: ...

    @property
    @abstractmethod
    def tile(self) -> Shape:
        """Blocks are multiples of this."""

    @property
    @abstractmethod
    def largest_block(self) -> Shape: ...

    @abstractmethod
    def sum_up(self, task: Task) -> Iterator[Task]:
        """Writes the sums' loops, and yields some of the task's rows whenever theirs are whole."""

    @cached_property
    def parts(self) -> Index:
        """From the sizes alone, since it settles the order of the sums."""
        product, target = self.product, self.target
        sides = (ceil_divide(points_in(x), _ENOUGH) for x in (product.rows, product.columns))
        blocks = maximum(math.prod(sides, start=points_in(product.batch)), 1)
        wanted = as_index(target.few_tasks) // blocks
        parts = minimum(points_in(product.summed) // target.sum_part, wanted)
        return maximum(parts, 1) if target.is_tuned else ONE

    @cached_property
    def _partial_sums(self) -> dict[Reduce, Buffer]:
        """They have no elements in a call that does not split its sums."""
        size = points_in(self.kernel.outer) * self.parts * minimum(self.parts - 1, 1)
        reductions = enumerate(self.product.reductions)
        return {
            x: temporary(x.operands[0].dtype, f"partial sums {at}", size) for at, x in reductions
        }

    def _partial_offset(self, part: IndexLike) -> Index:
        product = self.product
        axes = (*product.batch, *product.rows, *product.columns)
        return points_in(axes) * part + place_in(axes)

    @property
    def joining(self) -> Nest:
        part, totals = Axis("part", self.parts), {}
        for reduce, buffer in self._partial_sums.items():
            whole = Reduce((part,), (load(buffer, (self._partial_offset(part),)),), reduce.combiner)
            totals[reduce.components[0]] = whole.components[0]
        return minor(nest_of(replace(self.kernel, totals), self.target.without_amx, False))

    @property
    def sizes(self) -> Mapping[Size, Index]:
        product, tile, most = self.product, self.tile, self.largest_block
        # The side that is read in place is divided further first.
        first, second = [
            (COLUMN_BLOCK, points_in(product.columns), most.columns, tile.columns),
            (ROW_BLOCK, points_in(product.rows), most.rows, tile.rows),
        ][:: -1 if self.transposed else 1]
        matrices = points_in(product.batch) * _PARTS
        return {
            _PARTS: self.parts,
            PART_LENGTH: ceil_divide(points_in(self.depth.major), _PARTS),
            **even_blocks(*first, matrices * ceil_divide(second[1], second[2])),
            **even_blocks(*second, matrices * ceil_divide(first[1], first[0])),
        }

    @property
    def grid(self) -> Sequence[Index]:
        product = self.product
        rows, columns = points_in(product.rows), points_in(product.columns)
        blocks = ceil_divide(columns, COLUMN_BLOCK), ceil_divide(rows, ROW_BLOCK)
        parts = ONE if self.parts is ONE else as_index(_PARTS)
        return [*(axis.extent for axis in product.batch), parts, *blocks]

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        *batch, part, across, down = task
        pairs = zip(self.product.batch, batch, strict=True)
        positions = {axis: held(out, "batch", at) for axis, at in pairs}
        product, depth = self.product.at(positions), points_in(self.depth.major)
        rows = held_block(out, down, ROW_BLOCK, points_in(product.rows))
        columns = held_block(out, across, COLUMN_BLOCK, points_in(product.columns))
        is_split, terms = at_least(self.grid[-3], 2), Span(ZERO, depth)
        if self.parts is not ONE:
            first = held(out, "term", minimum(part * PART_LENGTH, depth))
            terms = Span(first, first + held(out, "count", minimum(PART_LENGTH, depth - first)))
        whole = Task(out, product, rows, columns, terms, self.allocate_sums(out, product))
        for done in self.sum_up(whole):
            with out.only_if(~is_split):
                self.write_epilogue(done, product.kernel.stores)
            if self.parts is not ONE:
                offset = substitute(self._partial_offset(held(out, "part", part)), positions)
                buffers = zip(self._partial_sums.values(), product.reductions, strict=True)
                stores = [filling(buffer, (), (offset,), *x.components) for buffer, x in buffers]
                with out.only_if(is_split):
                    self.write_epilogue(done, stores, is_minor=True)

    def allocate_sums(self, out: Builder, product: Product) -> dict[Reduce, Panel]:
        most, sums = self.largest_block, {}
        for reduce in product.reductions:
            dtype = reduce.operands[0].dtype
            pitch = most.columns + SKEW_BYTES // dtype.itemsize
            memory = out.allocate("sums", dtype, most.rows * pitch)
            sums[reduce] = Panel(memory, ZERO, as_index(pitch), ONE)
        return sums

    def write_epilogue(self, task: Task, stores: Sequence[Store], is_minor: bool = False) -> None:
        out, product = task.out, task.product
        with (
            runs(out, product.columns, task.columns) as columns,
            runs(out, product.rows, task.rows) as rows,
        ):
            down, at_row, row = rows.over("row")
            across, at_column, column = columns.over("column")
            axes = (*across, *down) if self.transposed and not is_minor else (*down, *across)
            self.write_results(task, stores, axes, at_row | at_column, row, column, is_minor)

    def write_results(
        self,
        task: Task,
        stores: Sequence[Store],
        axes: tuple[Axis, ...],
        values: Mapping[Axis, Index],
        row: Index,
        column: Index,
        is_minor: bool = False,
    ) -> None:
        """Runs the stores over new axes, given the kernel's own and a place among the sums."""
        totals = {x.components[0]: sums.at(row, column) for x, sums in task.sums.items()}
        placed = tuple(substitute(replace(store, totals), values) for store in stores)
        nest = nest_of(merge_axes(Kernel(axes, placed)), self.target, False)
        nest = dataclasses.replace(nest, is_block=True)
        (minor(nest) if is_minor else nest).write_serially(task.out)
