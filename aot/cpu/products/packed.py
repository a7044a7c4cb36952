"""The general product: blocks for the caches, packed panels, and a register tile."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from aot.cpu.products.blocked import PART_LENGTH, Blocked, Shape, Task, rounded_up
from aot.cpu.products.packing import Packer
from aot.cpu.products.panels import Block, Panel, runs_along_depth
from aot.cpu.products.runs import Depth, held, held_block
from aot.cpu.products.units import Tiles, Unit, lane_bytes, unit_for, used_by
from aot.cpu.schedule.vectors import Span, Width
from aot.fuse.products.sides import narrowed
from aot.ir.expr import FALSE, TRUE, Expr, at_least, same_index
from aot.ir.index import (
    ONE,
    ZERO,
    Index,
    Indirect,
    Size,
    as_index,
    ceil_divide,
    maximum,
    minimum,
    points_in,
)
from aot.ir.node import find, substitute
from aot.ir.printer import index_text
from aot.ir.reduce import Component, Reduce
from aot.loops.builder import Builder
from aot.loops.statements import Write
from aot.loops.tiles import Scratch

# Storing one result takes about as long as so many terms.
TERMS_IN_A_STORE = 16
_TILES_IN_A_STRIP = 8
# With no more columns, AMX loads each tile of rows too seldom to repay an aligned copy.
_FEW_COLUMNS = 128
# Blocks of the depth are multiples of this where they can be, so that packing has whole vectors.
_WIDEST_VECTOR = 16
# Each term of an attention's values has lines of its own, and no more stay in the first cache.
_TERMS_ACROSS = 48
_DEPTH_BLOCK = Size("depth block")


@dataclass(frozen=True)
class Packed(Blocked):
    """The columns' panel stays in the second-level cache while tiles of rows pass over it."""

    # Within a chain's task: a bound on the columns.
    most_columns: int | None = None
    # There its scratch has a multiple of so many.
    padded_columns: int = 1
    # Whether it has so few terms that storing the results is much of its work.
    is_shallow: bool = False

    @cached_property
    def unit(self) -> Unit:
        unit = unit_for(self.product, self.target)
        return replace(unit, fewest_vectors=max(self.padded_columns // unit.lanes, 1))

    @cached_property
    def depth(self) -> Depth:
        return Depth.of(self.product.summed, self.target.depth_block // 2)

    @property
    def tile(self) -> Shape:
        return Shape(self.unit.rows, self.unit.columns)

    @property
    def walks_taps(self) -> bool:
        """Whether the innermost loops are the depth's minor axes, not one over all its terms."""
        return False

    @property
    def most_terms(self) -> int:
        product, terms = self.product, self.target.depth_block * self.unit.group
        is_along = all(
            runs_along_depth(x, product.rows, product.summed) for x in product.row_operands
        )
        if self.most_columns and self.unit.group == 1 and not is_along:
            return max(min(terms, _TERMS_ACROSS), self.depth.unit)
        return terms

    @cached_property
    def largest_block(self) -> Shape:
        target, tile = self.target, self.tile
        column_bytes = target.depth_block * lane_bytes(self.product)
        columns = target.panel_bytes // (column_bytes * len(self.product.column_operands))
        rows = rounded_up(target.row_block, tile.rows)
        most = Shape(rows, max(columns // tile.columns, 1) * tile.columns)
        down, across = (points_in(x).constant for x in (self.product.rows, self.product.columns))
        return Shape(
            min(most.rows, rounded_up(down or most.rows, tile.rows)),
            min(
                most.columns, rounded_up(across or self.most_columns or most.columns, tile.columns)
            ),
        )

    @property
    def sizes(self) -> Mapping[Size, Index]:
        return {**super().sizes, **self.depth_sizes(as_index(PART_LENGTH))}

    def depth_sizes(self, extent: Index) -> dict[Size, Index]:
        return {_DEPTH_BLOCK: self.depth_block(extent)}

    @property
    def nanoseconds(self) -> Index:
        results = points_in(self.kernel.outer) * len(self.product.reductions)
        terms = results * (self.kernel.most_inner_points + TERMS_IN_A_STORE)
        return terms // self.unit.terms_in_a_nanosecond

    def __str__(self) -> str:
        lanes = index_text(points_in(self.product.columns))
        return f"packed, in tiles of {self.tile.rows} x {self.tile.columns} along {lanes}"

    def write_serially(self, out: Builder) -> None:
        product, most = self.product, self.largest_block
        assert not product.batch
        rows, columns, depth = map(points_in, (product.rows, product.columns, self.depth.major))
        with out.loop("columns", ceil_divide(columns, most.columns)) as across:
            block = held_block(out, across, most.columns, columns)
            in_place = self._sums_in_place(block.begin)
            with out.loop("rows", 1 if in_place else ceil_divide(rows, most.rows)) as down:
                some = Span(ZERO, rows) if in_place else held_block(out, down, most.rows, rows)
                sums = in_place or self.allocate_sums(out, product)
                for done in self.sum_up(Task(out, product, some, block, Span(ZERO, depth), sums)):
                    if not in_place:
                        self.write_epilogue(done, self.kernel.stores)

    def _sums_in_place(self, first_column: Index) -> dict[Reduce, Panel] | None:
        """If the epilogue only copies them into scratch, which has room for whole tiles."""
        product, sums = self.product, {}
        if len(product.rows) != 1 or len(product.columns) != 1:
            return None
        for store in self.kernel.stores:
            (offset,), value = store.index, store.value
            pitch = offset.stride(product.rows[0])
            if not (isinstance(value, Component) and isinstance(store.buffer, Scratch) and pitch):
                return None
            if offset is not pitch * product.rows[0] + product.columns[0] or store.mask is not TRUE:
                return None
            sums[value.fold] = Panel(store.buffer, first_column, pitch, ONE)
        is_one_each = len(sums) == len(self.kernel.stores)
        return {x: sums[x] for x in product.reductions} if is_one_each else None

    def sum_up(self, task: Task) -> Iterator[Task]:
        out, product, unit, depth = task.out, task.product, self.unit, self.depth
        packer = Packer(out, self.target, unit.group, unit.depth_step, self.most_terms)
        extent, first = task.terms.length, out.cursor("first", 0)
        is_known = self.parts is ONE and extent.constant is not None
        length = as_index(_DEPTH_BLOCK)
        if is_known or self.most_columns:
            length = held(out, "length", self.depth_block(extent))
        mirrored = self._mirrored(task, is_one_block=at_least(length, extent))
        # An empty sum has one block too, which stores the identity.
        with out.repeat_while(at_least(0, first) | at_least(extent - 1, first)):
            count = (
                extent if length is extent else held(out, "count", minimum(length, extent - first))
            )
            span = Span(first + 0, first + count).after(task.terms.begin)
            rows, columns = (
                {x: Block(unit.packed(x), axes, own, depth, span) for x in operands}
                for operands, axes, own in (
                    (product.row_operands, product.rows, task.rows),
                    (product.column_operands, product.columns, task.columns),
                )
            )
            panels = {x: self.column_panel(task, packer, block) for x, block in columns.items()}
            for strip in self._strips(task, is_one_block=at_least(length, extent)):
                blocks = {x: replace(block, span=strip.rows) for x, block in rows.items()}
                top = strip.rows.begin - task.rows.begin
                diagonal = mirrored and held(
                    out, "diagonal", (1 - mirrored) * task.rows.length - top
                )
                self._multiply(strip, packer, blocks, panels, at_least(0, first), diagonal)
                if not self.transposed:
                    with out.only_if(at_least(first + length, extent)):
                        if mirrored:
                            self._mirror(task, Span(top, top + mirrored * strip.rows.length))
                        yield strip
            out.move(first, first + length)
        if self.transposed:  # a strip would give each row of the results too short a run
            yield task

    def _mirrored(self, task: Task, is_one_block: Expr) -> Index | None:
        """Of an array with itself: 1 in a block on the diagonal, whose upper half will do."""
        out, one = task.out, task.product
        if (
            self.transposed
            or self.most_columns
            or self.unit.loads_tiles
            or not self.target.is_tuned
        ):
            return None
        if self.is_shallow or not one.is_symmetric:
            return None
        mirrored, rows, columns = out.cursor("mirrored", 0), task.rows, task.columns
        # The strips of a single block of the depth do not keep their sums.
        with out.only_if(
            same_index(rows.begin, columns.begin)
            & same_index(rows.end, columns.end)
            & ~is_one_block
        ):
            out.move(mirrored, 1)
        return as_index(mirrored)

    def _mirror(self, task: Task, rows: Span) -> None:
        out, (sums,) = task.out, task.sums.values()
        with (
            out.loop("row", rows.length) as number,
            out.loop("column", rows.begin + number) as column,
        ):
            row, width = rows.begin + number, Width(self.unit.lanes, lane_bytes(task.product))
            with width.block(out):
                out.store(
                    Write(sums.buffer, sums.offset(row, column), sums.at(column, row), TRUE, ())
                )

    def _results(self, task: Task) -> list[Panel]:
        """The arrays whose stores would take longer than the sums, if each waited for its line."""
        one, panels = task.product, []
        if not self.is_shallow or len(one.rows) != 1 or len(one.columns) != 1:
            return []
        (row,), (column,) = one.rows, one.columns
        for store in one.kernel.stores:
            (offset,) = store.index
            if (
                offset.stride(column) is ONE
                and (pitch := offset.stride(row))
                and not find(Indirect, offset)
            ):
                start = substitute(offset, {row: task.rows.begin, column: task.columns.begin})
                panels.append(Panel(store.buffer, start, pitch, ONE))
        return panels

    @property
    def _strip(self) -> int:
        if self.unit.loads_tiles:
            return self.unit.rows
        # The elements of an attention's head are one strip, whose last tile may then be short.
        rows, strip = self.largest_block.rows, self.unit.rows * _TILES_IN_A_STRIP
        return rows if self.most_columns and rows <= 3 * strip else strip

    def _strips(self, task: Task, is_one_block: Expr) -> Iterator[Task]:
        """A few tiles of rows at a time, so that their panel and their sums stay in the cache."""
        out = task.out
        with out.loop("strip", ceil_divide(task.rows.length, self._strip)) as number:
            part = held_block(out, number, self._strip, task.rows.length)
            top = out.cursor("top", part.begin)
            with out.only_if(FALSE if self.transposed else is_one_block):
                out.move(top, 0)
            sums = {x: replace(at, start=at.offset(top, 0)) for x, at in task.sums.items()}
            yield replace(task, rows=part.after(task.rows.begin), sums=sums)

    def depth_block(self, extent: Index) -> Index:
        """Equal blocks of the major axes, if possible of whole steps of the unit."""
        terms_each = self.depth.unit
        most = self.most_terms // terms_each
        step = max(self.unit.group * self.unit.depth_step, _WIDEST_VECTOR)
        step //= math.gcd(step, terms_each)
        step = step if step <= most and not self.walks_taps else 1
        count = maximum(ceil_divide(extent, most // step * step), 1)
        return maximum(ceil_divide(extent, count * step), 1) * step

    def column_panel(self, task: Task, packer: Packer, block: Block) -> Panel:
        unit = self.unit
        panel = block.as_matrix() if unit.group == 1 else None
        # Only scratch has whole vectors at the end of its rows.
        if panel and isinstance(panel.buffer, Scratch) and panel.own_stride is ONE:
            return replace(panel, tile_stride=as_index(unit.columns))
        multiple = unit.lanes * unit.fewest_vectors
        return packer.by_columns(block, self.largest_block.columns, unit.columns, multiple)

    def _multiply(
        self,
        strip: Task,
        packer: Packer,
        blocks: dict[Expr, Block],
        columns: dict[Expr, Panel],
        is_first: Expr,
        diagonal: Index | None,
    ) -> None:
        out, block = strip.out, next(iter(blocks.values()))
        words = block.depth_span.length if self.walks_taps else packer.words(block)
        taps = self.depth.minor if self.walks_taps else ()
        counts = strip.rows.length, strip.columns.length, held(out, "words", words), taps
        for rows in self._row_panels(strip, packer, blocks, self._strip):
            for reduce, sums in strip.sums.items():
                left, right = (used_by(reduce, side) for side in (rows, columns))
                upcoming = [x for each in left for x in self._upcoming(blocks[each], self._strip)]
                tiles = Tiles(reduce, left, right, *counts, sums, is_first, upcoming)
                self.unit.multiply(
                    out, replace(tiles, results=self._results(strip), diagonal=diagonal)
                )

    def _row_panels(
        self, task: Task, packer: Packer, blocks: dict[Expr, Block], most: int
    ) -> Iterator[dict[Expr, Panel]]:
        """Yields them in place and packed, each under the condition on which a call takes it."""
        unit, block = self.unit, next(iter(blocks.values()))
        lying = {x: panel for x, each in blocks.items() if (panel := each.as_matrix())}
        stay = FALSE
        if unit.loads_tiles and all(x in lying and lying[x].depth_stride is ONE for x in blocks):
            # Only whole tiles, with no padding along the depth, can be loaded where they lie.
            stay = at_least(block.span.length, most) & at_least(_FEW_COLUMNS, task.columns.length)
            stay &= at_least(block.terms, packer.words(block) * unit.group)
        with task.out.only_if(stay):
            if stay is not FALSE:
                yield lying
        with task.out.only_if(~stay):
            yield {x: self._row_panel(packer, each, most) for x, each in blocks.items()}

    def _upcoming(self, block: Block, strip: int) -> list[Panel]:
        """The rows in memory that will be read next, if they are contiguous along the depth."""
        narrow = replace(block, value=narrowed(block.value))
        source = narrow.in_place(self.walks_taps) if len(block.own) == 1 else None
        if not source or isinstance(source.buffer, Scratch):
            return []
        if source.depth_stride.constant != (block.depth.unit if self.walks_taps else 1):
            return []
        is_packed = self.unit.group > 1 or narrow.value is not block.value
        distance = strip if is_packed else self.unit.rows
        return [replace(source, start=source.start + distance * source.own_stride)]

    def _row_panel(self, packer: Packer, block: Block, most: int) -> Panel:
        unit = self.unit
        panel = block.in_place(self.walks_taps) if unit.group == 1 else None
        # Rows with each term in another cache line are packed, unless few columns read them.
        if panel and (block.runs_along_depth or self.walks_taps or self.most_columns):
            return panel
        if block.runs_along_depth:
            panel = packer.by_rows(block, most, unit.rows if unit.loads_tiles else 1)
        else:
            panel = packer.by_columns(block, most, most, 1)
            if unit.loads_tiles:
                return packer.transposed(panel, most, packer.words(block))
        return panel.by_taps(block.depth) if self.walks_taps else panel
