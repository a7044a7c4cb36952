"""The schedule of a matrix product: one tile of results to a block, summed step by step."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from aot.cuda.nodes import PROCESSORS, Lowered, TileLoad, write
from aot.cuda.products.block import MatrixBlock, Span, matrix_lane
from aot.cuda.products.formats import Format
from aot.cuda.products.matmul import Axes, Sum
from aot.cuda.products.operands import Operand
from aot.cuda.schedule.lanes import Cover, Tile
from aot.cuda.schedule.reductions import gather, reduced_across
from aot.ir.expr import Expr, Load, at_least, const, fma
from aot.ir.index import ZERO, Axis, Index, Size, ceil_divide, minimum, points_in, ravel
from aot.ir.kernel import Store
from aot.ir.node import find, walk
from aot.ir.ops import Op
from aot.ir.reduce import Reduce, elementary
from aot.ir.tensor import Buffer

# Into how many parts a split sum falls, and how many steps each takes. A route gives their values.
PARTS, STEPS = Size("parts of a sum"), Size("steps of a part")
# So many rows of tiles are walked together, column by column.
_BAND = 8


@dataclass(frozen=True)
class TileSchedule:
    """What the schedules of products and of attention share."""

    rows: int
    columns: int
    warps: int
    # How many steps have their loads on the way at once.
    stages: int
    _: dataclasses.KW_ONLY
    # Operands that cannot be read in place are packed first. Otherwise each block computes them.
    packed: bool = False
    # Several blocks share each sum, and a second kernel joins their parts in a fixed order.
    split: bool = False
    # It is compiled for one architecture, and may use that one's own matrix instructions.
    native: bool = False
    # Tiles are loaded, or also stored, through tensor descriptors.
    descriptors: bool = False
    tile_stores: bool = False
    # The call must prove the alignment that vectors and descriptors need.
    aligned: bool = False
    wide: bool = False

    def __str__(self) -> str:
        settings = [
            (x.name, getattr(self, x.name), x.default) for x in dataclasses.fields(self)[2:]
        ]
        words = (name if x is True else f"{name}={x}" for name, x, usual in settings if x != usual)
        return " ".join([f"{type(self).__name__.lower()} {self.rows}x{self.columns}", *words])

    @classmethod
    def parse(cls, text: str) -> Self:
        """The inverse of `str`."""
        _, shape, *words = text.split()
        pairs = (word.partition("=") for word in words)
        settings = {name: int(number) if number else True for name, _, number in pairs}
        rows, columns = map(int, re.findall(r"\d+", shape))
        return cls(rows, columns, **settings)  # type: ignore[arg-type]


@dataclass(frozen=True)
class FlatMatmul:
    """A `Matmul` over three flat axes, with its operands ready and its accesses addressed."""

    batch: Axes
    row: Axis
    column: Axis
    depth: Axis
    sums: Sequence[Sequence[tuple[Operand, Operand]]]
    format: Format
    stores: Sequence[Store]
    # Each reduction along the row or the column axis, with a buffer for each of its components.
    # Those take one value for each tile along that axis, batch and place along the other.
    folds: Sequence[tuple[Reduce, Sequence[Buffer]]]


@dataclass(frozen=True, kw_only=True)
class Dot(TileSchedule):
    # The summed points in one step.
    depth: int
    # So many steps are loaded together, where one reads too little of each row.
    unroll: int = 1
    # The columns lie along the tile's rows, which suits a product of a few rows.
    transposed: bool = False
    # There is one block for each processor. It takes many tiles, and loads ahead into the next.
    persistent: bool = False
    # It uses no tensor cores. Each thread has sums of its own, of every so many terms.
    scalar: bool = False

    def lower(self, matmul: FlatMatmul, target: str | None, in_place: bool) -> Lowered:
        out = MatrixBlock(self.aligned, self.descriptors, self.wide)
        if self.split or (self.transposed and not self.packed):
            out.store_one_by_one()  # there are too few results to be worth a condition
        down = ceil_divide(matmul.row.extent, self.rows)
        across = ceil_divide(matmul.column.extent, self.columns)
        count = points_in(self._leading(matmul)) * down * across
        if self.persistent:
            (first,) = out.grid(minimum(count, PROCESSORS))
            turns = ceil_divide(count - first, out.blocks)
            with out.pipelined("turn", turns, self.stages, is_flattened=True) as turn:
                number = out.known_below(first + turn * out.blocks, count)
                self._write_tile(out, matmul, number, down, across, in_place)
        else:
            self._write_tile(out, matmul, out.grid(count)[0], down, across, in_place)
        return out.lowered(self.warps, target)

    def _leading(self, matmul: FlatMatmul) -> Axes:
        return (*[part_axis()] * self.split, *matmul.batch)

    def _write_tile(
        self,
        out: MatrixBlock,
        matmul: FlatMatmul,
        number: Index,
        down: Index,
        across: Index,
        in_place: bool,
    ) -> None:
        leading, tiles = self._leading(matmul), down * across
        batch = out.point(number // tiles, leading) if leading else Cover({})
        within = out.known_below(number % tiles, tiles) if leading else number
        row, column = out.in_bands(within, down, across, _BAND)
        names = ("slow", "fast") if self.scalar else ("row", "column")
        rows = Span(matmul.row, matrix_lane(names[0], self.rows), row * self.rows)
        columns = Span(matmul.column, matrix_lane(names[1], self.columns), column * self.columns)
        summed = self._summed_by_threads if self.scalar else self._summed
        totals = summed(out, matmul, batch, rows, columns)
        roots = [*matmul.stores, *(x for fold, _ in matmul.folds for x in fold.operands)]
        known = {x: totals[x.number] for x in find(Sum, *roots)}
        tile = Tile(batch, rows.cover(), columns.cover(), known=known)
        out.store_tile(matmul.stores, tile, batch, (rows, columns), self.tile_stores, in_place)
        for fold, buffers in matmul.folds:
            is_across = fold.axes == (matmul.column,)
            along, kept, part = (columns, rows, column) if is_across else (rows, columns, row)
            out.require(at_least(2**31, along.axis.extent))  # a fold may count in 32 bits
            operands = tuple(map(tile, fold.operands))
            values = reduced_across(fold, operands, along.inside(), along.lane, self.wide)
            place = [part, *(batch.positions[x] for x in matmul.batch), kept.position]
            for buffer, value in zip(buffers, values, strict=True):
                out.store(write(buffer, ravel(place, buffer.shape), value, kept.inside()))

    def _summed(
        self, out: MatrixBlock, matmul: FlatMatmul, batch: Cover, rows: Span, columns: Span
    ) -> Sequence[Expr]:
        lane, zero = matrix_lane("depth", self.depth), const(0, matmul.format.total)
        totals = out.declare("total", [zero] * len(matmul.sums), (columns.lane, rows.lane))
        steps, first = ceil_divide(matmul.depth.extent, self.depth * self.unroll), ZERO
        if self.split:
            first = batch.positions[part_axis()] * STEPS
            steps = out.known_below(minimum(steps - first, STEPS), STEPS + 1)
        with out.pipelined("step", steps, self.stages) as step:
            starts = (((first + step) * self.unroll + x) * self.depth for x in range(self.unroll))
            depths = [Span(matmul.depth, lane, start) for start in starts]
            tiles = [
                [
                    (out.read(left, batch, rows, depth), out.read(right, batch, columns, depth))
                    for depth in depths
                    for left, right in terms
                ]
                for terms in matmul.sums
            ]
            parts = [part for terms in tiles for term in terms for side in term for part in side]
            out.let(*(x for x in walk(*parts) if isinstance(x, Load | TileLoad)))
            pairs = zip(totals, tiles, strict=True)
            out.assign(totals, [out.multiplied(matmul.format, *pair, lane) for pair in pairs])
        return totals

    def _summed_by_threads(
        self, out: MatrixBlock, matmul: FlatMatmul, batch: Cover, rows: Span, columns: Span
    ) -> Sequence[Expr]:
        lane, zero = matrix_lane("element", self.depth), const(0, matmul.format.total)
        totals = out.declare("total", [zero] * len(matmul.sums), (rows.lane, columns.lane, lane))
        with out.loop("step", ceil_divide(matmul.depth.extent, self.depth * self.unroll)) as step:
            starts = ((step * self.unroll + x) * self.depth for x in range(self.unroll))
            depths = [Span(matmul.depth, lane, start) for start in starts]
            terms = [
                (at, out.whole(left, batch, rows, depth), out.whole(right, batch, columns, depth))
                for depth in depths
                for at, each in enumerate(matmul.sums)
                for left, right in each
            ]
            out.let(*find(Load, *(x for _, *sides in terms for x in sides)))
            sums: list[Expr] = [*totals]
            for at, left, right in terms:
                sums[at] = fma(left, right, sums[at])
            out.assign(totals, sums)
        return [gather(elementary(Op.ADD, zero.dtype), [(x,)], [lane])[0] for x in totals]


def part_axis() -> Axis:
    return Axis("part", PARTS + 0)
