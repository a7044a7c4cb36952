"""A model's linear layers, whose weights are packed once, as a derived constant.

The lanes run along the outputs, and the rows are broadcast from where they lie. So a call packs and
transposes nothing, and one schedule serves a single token as well as a large batch.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from aot.cpu.products.blocked import COLUMN_BLOCK, ROW_BLOCK, Blocked, Shape, Task, even_blocks
from aot.cpu.products.panels import SKEW_BYTES, Block, Panel, Strips
from aot.cpu.products.runs import Depth, held, held_block
from aot.cpu.products.units import Tiles, Unit, VectorUnit, lane_bytes, unit_for, used_by
from aot.cpu.schedule.vectors import Span
from aot.fuse.products.sides import Product
from aot.ir.derived import derive, is_constant
from aot.ir.expr import TRUE, Expr, Load, at_least, load, within
from aot.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    Indirect,
    Size,
    as_index,
    ceil_divide,
    is_nonnegative,
    maximum,
    minimum,
    place_in,
    points_in,
    product,
    unravel,
)
from aot.ir.kernel import Kernel, filling
from aot.ir.node import Node, find, rewrite, substitute
from aot.ir.node import replace as replace_nodes
from aot.ir.tensor import Buffer, compute, temporary
from aot.loops.builder import Builder
from aot.passes.reindex import merge_axes

# The packed weights of one term of the widest tile of outputs.
_TILE_BYTES = 256
_MOST_TILES = 4
# Up to so many rows, reading the weights takes about as long as the arithmetic.
_FEW_ROWS = 48
# They then take so many terms at a time, so that the fetching runs only a little ahead.
_SHORT_BLOCK = 64
_DEPTH_BLOCK = Size("depth block")


def is_plain_weight(operand: Expr) -> bool:
    is_plain = isinstance(operand, Load) and operand.mask is TRUE and not find(Indirect, operand)
    return is_plain and is_constant(operand)


def constant_table(axes: Sequence[Axis], value: Expr) -> Buffer:
    """The value at each point of the axes, as a derived constant. Its loads have flat offsets."""

    def with_indices(node: Node) -> Node:
        if not isinstance(node, Load):
            return node
        return load(node.tensor, unravel(node.index[0], node.tensor.shape), node.mask)

    def at(index: tuple[Index, ...]) -> Expr:
        return rewrite(substitute(value, dict(zip(axes, index, strict=True))), with_indices)

    return derive(compute([axis.extent for axis in axes], at))


def tile_of(product: Product, unit: Unit) -> Shape:
    """As many outputs as waste little in the last tile, down to two vectors."""
    outputs, width = points_in(product.columns).constant or 0, _TILE_BYTES // lane_bytes(product)
    while width > 2 * unit.lanes and 8 * (-outputs % width) > outputs:
        width //= 2
    return Shape(unit.rows, width)


def fills_tiles(product: Product, tile: Shape) -> bool:
    outputs = points_in(product.columns).constant or 0
    return 3 * (-outputs % tile.columns) <= outputs


def packed_weights(
    weights: Expr,
    output: Axis,
    tile: int,
    unit: Unit,
    blocks: Sequence[Axis],
    terms: Sequence[Axis],
) -> Buffer:
    """By tiles of outputs, then blocks, and then strips as wide as a register tile.

    The last output fills the last tile.
    """
    width = min(unit.columns, tile)
    number = Axis("tile", ceil_divide(output.extent, tile))
    strip, lane = Axis("strip", as_index(tile // width)), Axis("lane", as_index(width))
    value = substitute(
        weights, {output: minimum(place_in((number, strip, lane)), output.extent - 1)}
    )
    return constant_table((number, *blocks, strip, *terms, lane), value)


def strips_of(packed: Buffer, start: Index, terms: Index) -> Strips:
    """Of packed weights whose blocks have so many terms."""
    width = packed.shape[-1]
    return Strips(packed, start, ONE, width, strip_stride=terms * width)


def stream_weights(out: Builder, unit: VectorUnit, products: Sequence[Tiles]) -> Iterator[Span]:
    """Multiplies by one tile of packed weights, and yields each few rows as they are done.

    Meanwhile it fetches `upcoming`, which are the weights to come, at an even rate.
    """
    rows, tile = products[0].rows, products[0].columns
    count = ceil_divide(rows, unit.rows)
    # Two rows need a wider tile to keep the multipliers busy.
    sizes = [unit, replace(unit, rows=4), replace(unit, rows=2, columns=4 * unit.lanes)]
    last = None if rows.constant is None else (rows.constant - 1) % unit.rows + 1
    width = minimum(unit.columns, tile)
    step = held(out, "step", ceil_divide(width, count))
    with out.loop("strip", count) as number:
        some = held_block(out, number, unit.rows, rows)
        fetched = held(out, "fetched", minimum(number * step, width))
        for size, fewest in zip(sizes, (5, 3, 1), strict=True):
            if last and size is not unit and not fewest <= last <= size.rows:
                continue
            columns = min(size.columns, tile.constant or 0)
            lines = max(columns * unit.target.register_bytes // unit.lanes // SKEW_BYTES, 1)
            # The processor fetches each line's neighbour, which is soon enough for many rows.
            period = 2 if size is unit and lines == 1 else 1
            lines = max(lines // 2, 1) if size is unit else lines
            with out.only_if(within(some.length, fewest, size.rows + 1)):
                for tiles in products:
                    ahead = [
                        Panel(
                            x.buffer,
                            x.offset(column - column % width, 0)
                            + fetched * tiles.words
                            + step * (column % width) // width,
                            ZERO,
                            step,
                            x.offset(columns, 0) - x.start,
                        )
                        for x in tiles.upcoming
                        for column in map(as_index, range(0, columns, columns // lines))
                    ]
                    panels = {
                        x: replace(at, tile_stride=as_index(size.columns))
                        for x, at in tiles.column_panels.items()
                    }
                    own = replace(tiles, column_panels=panels, upcoming=())
                    own = replace(own, streams=ahead, stream_period=period)
                    size.row_of_tiles(out, own, some.begin, size.rows, fewest)
        yield some


@dataclass(frozen=True)
class ConstantWeights(Blocked):
    @cached_property
    def unit(self) -> VectorUnit:
        unit = unit_for(self.product, self.target)
        assert isinstance(unit, VectorUnit)
        return unit

    @cached_property
    def depth(self) -> Depth:
        return Depth.of(self.product.summed, 0)

    def is_legal(self) -> bool:
        if not super().is_legal():
            return False
        product = self.product
        if product.batch or len(product.columns) > 1 or len(product.summed) > 1:
            return False
        is_fixed = all(x.extent.constant for x in (*product.columns, *product.summed))
        if not is_fixed or unit_for(product, self.target).group > 1:
            return False
        is_packable = all(
            is_plain_weight(x) and x.dtype.itemsize == lane_bytes(product)
            for x in product.column_operands
        )
        return is_packable and all(self._lying(x) for x in product.row_operands)

    def _lying(self, operand: Expr) -> bool:
        rows, terms = (Span(ZERO, points_in(x)) for x in (self.product.rows, self.product.summed))
        block = Block(operand, self.product.rows, rows, self.depth, terms)
        return bool(block.in_place()) and block.runs_along_depth

    @property
    def pays(self) -> bool:
        """Whether the last tile wastes little, and a long sum has outputs for many threads."""
        outputs, tile = points_in(self.product.columns).constant or 0, self.tile.columns
        is_long = (points_in(self.product.summed).constant or 0) >= 2 * self.target.sum_part
        return fills_tiles(self.product, self.tile) and outputs >= 8 * tile * is_long

    def with_rows_stored(self) -> tuple[list[Kernel], ConstantWeights]:
        """Kernels that evaluate its prologue, which every task would repeat, and what is left."""
        axes, kernels, stored = (*self.product.rows, *self.product.summed), [], {}
        for at, operand in enumerate(self.product.row_operands):
            # Windows would take many times the memory of their source.
            sizes = (product(x.tensor.shape) for x in find(Load, operand))
            is_small = any(is_nonnegative(size - points_in(axes)) for size in sizes)
            is_plain = len(self.product.summed) == 1 and self._lying(operand)
            if is_small and not is_plain:
                buffer = temporary(operand.dtype, f"rows {at}", points_in(axes))
                kernels.append(
                    merge_axes(Kernel(axes, (filling(buffer, (), (place_in(axes),), operand),)))
                )
                stored[operand] = load(buffer, (place_in(axes),))
        summing = {x: replace_nodes(x, stored) for x in self.product.reductions}
        return kernels, replace(self, kernel=merge_axes(replace_nodes(self.kernel, summing)))

    @property
    def parts(self) -> Index:
        return ONE

    @property
    def tile(self) -> Shape:
        return tile_of(self.product, self.unit)

    @property
    def largest_block(self) -> Shape:
        target, tile = self.target, self.tile
        rows = target.panel_bytes * 3 // 4 // (target.depth_block * lane_bytes(self.product))
        return Shape(max(rows // tile.rows, 1) * tile.rows, _MOST_TILES * tile.columns)

    @property
    def sizes(self) -> Mapping[Size, Index]:
        """A task takes several tiles only if its rows would not stay in the cache for the next."""
        product, most, tile = self.product, self.largest_block, self.tile
        rows, columns, depth = map(points_in, (product.rows, product.columns, product.summed))
        tiles, even = Size("column tiles"), Size("even rows")
        row_bytes = minimum(rows, most.rows) * depth * lane_bytes(product)
        widest = minimum(ceil_divide(row_bytes, self.target.panel_bytes), _MOST_TILES)
        blocks = ceil_divide(columns, tiles * tile.columns)
        terms = minimum(
            _SHORT_BLOCK + maximum(rows - _FEW_ROWS, 0) * depth, self.target.depth_block
        )
        return {
            tiles: widest,
            COLUMN_BLOCK: ceil_divide(columns, blocks * tile.columns) * tile.columns,
            **even_blocks(even, rows, most.rows, tile.rows, ceil_divide(columns, COLUMN_BLOCK)),
            ROW_BLOCK: maximum(even, min(_FEW_ROWS, most.rows)),
            Size("most terms"): terms,
            _DEPTH_BLOCK: ceil_divide(depth, ceil_divide(depth, Size("most terms"))),
        }

    @property
    def grid(self) -> Sequence[Index]:
        """Tasks that follow one another have the same rows."""
        _, across, down = super().grid
        return [down, across]

    @property
    def nanoseconds(self) -> Index:
        product = self.product
        weights = points_in((*product.columns, *product.summed)) * len(product.reductions)
        return weights * (points_in(product.rows) + 8) // self.unit.terms_in_a_nanosecond

    def __str__(self) -> str:
        return f"{self.unit.rows} rows x {self.unit.columns} outputs, on weights packed once"

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        (down, across), one = task, self.product
        rows = held_block(out, down, ROW_BLOCK, points_in(one.rows))
        columns = held_block(out, across, COLUMN_BLOCK, points_in(one.columns))
        terms = Span(ZERO, points_in(one.summed))
        for done in self.sum_up(Task(out, one, rows, columns, terms, self.allocate_sums(out, one))):
            self.write_epilogue(done, one.kernel.stores)

    def sum_up(self, task: Task) -> Iterator[Task]:
        out, one, tile, depth = task.out, task.product, self.tile.columns, task.terms.length
        weights = {
            x: packed_weights(x, one.columns[0], tile, self.unit, (), one.summed)
            for x in one.column_operands
        }
        is_whole, width = points_in(one.columns) % tile is ZERO, min(self.unit.columns, tile)
        with (
            out.loop("depth", ceil_divide(depth, _DEPTH_BLOCK)) as block,
            out.loop("tile", ceil_divide(task.columns.length, tile)) as number,
        ):
            terms = held_block(out, block, _DEPTH_BLOCK, depth)
            first = held(out, "column", task.columns.begin + number * tile)
            count = held(
                out, "count", tile if is_whole else minimum(tile, task.columns.end - first)
            )
            here, is_last = first * depth + terms.begin * width, at_least(terms.end, depth)
            ahead = out.cursor("ahead", here + depth * tile)
            with out.only_if(at_least(first + tile, task.columns.end)):
                out.move(ahead, task.columns.begin * depth + terms.end * width)
                with out.only_if(is_last):
                    out.move(ahead, (first + tile) * depth)
            # The sums of a single block are soon used, and may all take the same place.
            corner = held(out, "corner", number * tile * minimum(depth - terms.length, 1))
            sums = {x: replace(at, start=corner) for x, at in task.sums.items()}
            blocks = {x: Block(x, one.rows, task.rows, self.depth, terms) for x in one.row_operands}
            left = {x: panel for x, each in blocks.items() if (panel := each.in_place())}
            right = {x: strips_of(at, here, depth) for x, at in weights.items()}
            products = []
            for reduce, panel in sums.items():
                own = used_by(reduce, right)
                counts = task.rows.length, as_index(tile), terms.length, ()
                upcoming = [replace(x, start=ahead + 0) for x in own.values()]
                state = panel, at_least(0, terms.begin), upcoming
                products.append(Tiles(reduce, used_by(reduce, left), own, *counts, *state))
            for some in stream_weights(out, self.unit, products):
                below = {x: replace(at, start=at.offset(some.begin, 0)) for x, at in sums.items()}
                rows, columns = some.after(task.rows.begin), Span(first, first + count)
                with out.only_if(is_last):
                    yield replace(task, rows=rows, columns=columns, sums=below)
