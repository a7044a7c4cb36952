"""The innermost loop of a product: one tile of sums, held in registers along a block's depth."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from aot.cpu.math.legalize import legalized
from aot.cpu.nodes import AMX_SIDE, AMX_WORDS, AddProduct, MultiplyTiles, PairProducts, Prefetch
from aot.cpu.products.panels import SKEW_BYTES, Panel
from aot.cpu.products.runs import held
from aot.cpu.schedule.folds import legal_combiner, with_term
from aot.cpu.schedule.vectors import Width
from aot.cpu.target import Target
from aot.fuse.products.sides import Product, narrowed
from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, TRUE, Apply, Expr, Parameter, at_least, cast, load, same_index
from aot.ir.index import ONE, ZERO, Axis, Index, IndexLike, as_index, ceil_divide, maximum, minimum
from aot.ir.node import replace as replace_nodes
from aot.ir.node import substitute, walk
from aot.ir.ops import Op
from aot.ir.reduce import Reduce, Values
from aot.loops.builder import Builder
from aot.loops.statements import Write
from aot.loops.tiles import Local, Scratch, memory_of, reinterpreted

# The lines that one step of AMX has time to prefetch.
_MOST_FETCHED = 8
# Of a window's taps along its last dimension.
_MOST_UNROLLED = 8
# With fewer tiles of rows than this, a short last one gets code of its own.
_MANY_TILES = 16


@dataclass(frozen=True)
class Tiles:
    """A block of one reduction, ready to multiply."""

    reduce: Reduce
    # Each operand's panel. The rows' are broadcast, and the columns' fill the lanes.
    row_panels: Mapping[Expr, Panel]
    column_panels: Mapping[Expr, Panel]
    rows: Index
    columns: Index
    # The loops along the depth: one of so many steps, and within it one for each axis.
    words: Index
    taps: tuple[Axis, ...]
    # Its own stride is from row to row. It has room for whole tiles.
    sums: Panel
    # Whether `sums` holds nothing yet.
    is_first: Expr
    # Rows in memory that will be read next.
    upcoming: Sequence[Panel]
    # More to fetch: one line of each, once in so many steps of every tile of columns.
    streams: Sequence[Panel] = ()
    stream_period: int = 1
    # Where the epilogue will store the results, for each tile to fetch its own.
    results: Sequence[Panel] = ()
    # Sums whose column plus this is less than their row may be left out.
    diagonal: Index | None = None


@dataclass(frozen=True)
class Unit(ABC):
    target: Target
    rows: int
    columns: int
    # It reads so many columns at once.
    lanes: int
    # The elements in a word, and the multiple of words to which zeros pad the depth.
    group: int = 1
    depth_step: int = 1
    # Whether it loads whole tiles of rows, which must then be contiguous along the depth.
    loads_tiles: bool = False
    # A last tile has a multiple of so many vectors. Each size that it may have takes its own code.
    fewest_vectors: int = 1

    def packed(self, operand: Expr) -> Expr:
        """What the operand's panel holds."""
        return operand

    @abstractmethod
    def multiply(self, out: Builder, tiles: Tiles) -> None: ...

    @property
    @abstractmethod
    def terms_in_a_nanosecond(self) -> int: ...


def unit_for(product: Product, target: Target, counts_channels: bool = False) -> Unit:
    """The sums take three quarters of the registers. Channels come in multiples of 4 or 8."""
    operands = [narrowed(x) for x in (*product.row_operands, *product.column_operands)]
    # The units for narrow operands have sums of 32 bits.
    suits = all(
        product.factors(x) and x.operands[0].dtype.itemsize == 4 for x in product.reductions
    )
    dtypes = {x.dtype for x in operands} if suits else set()
    if target.has_amx and dtypes in ({DType.bfloat16}, {DType.int8}):
        group = 4 // operands[0].dtype.itemsize
        return MatrixUnit(target, AMX_SIDE, AMX_SIDE, AMX_SIDE, group, AMX_WORDS, loads_tiles=True)
    lanes, copies = target.register_bytes // lane_bytes(product), target.registers // 8
    if dtypes == {DType.int8}:
        return PairUnit(target, 6, copies * lanes, lanes, group=2)
    rows, copies = (target.registers // 4, 3) if counts_channels else (6, copies)
    return VectorUnit(target, rows, copies * lanes, lanes)


def lane_bytes(product: Product) -> int:
    terms = [reduce.operands[0] for reduce in product.reductions]
    values = (*terms, *product.row_operands, *product.column_operands)
    return max(4, *(x.dtype.itemsize for x in values))


def used_by(reduce: Reduce, panels: Mapping[Expr, Panel]) -> dict[Expr, Panel]:
    used = set(walk(reduce, into=lambda node: () if node in panels else node.children))
    return {operand: panel for operand, panel in panels.items() if operand in used}


def term_of(reduce: Reduce, operands: Mapping[Expr, Expr], target: Target) -> Values:
    """The term in the target's operations, with a value in the place of each operand."""
    stand_ins = {x: Parameter(x.dtype, f"operand{at}") for at, x in enumerate(operands)}
    term = legalized(replace_nodes(reduce.operands[0], stand_ins), target)
    return (substitute(term, {stand_ins[x]: value for x, value in operands.items()}),)


@dataclass(frozen=True)
class VectorUnit(Unit):
    """Takes any term, and any combiner."""

    @property
    def _width(self) -> Width:
        lanes = self.lanes
        return Width(lanes, self.target.register_bytes // lanes, self.columns // lanes)

    @property
    def terms_in_a_nanosecond(self) -> int:
        return 4 * self.lanes * self.group

    def multiply(self, out: Builder, tiles: Tiles) -> None:
        whole, rest = divmod(tiles.rows.constant or 0, self.rows)
        has_short_tile = rest and whole < _MANY_TILES
        is_whole = has_short_tile or (whole and not rest)
        with out.loop(
            "rows", whole if has_short_tile else ceil_divide(tiles.rows, self.rows)
        ) as at:
            self.row_of_tiles(out, tiles, at * self.rows, self.rows, self.rows if is_whole else 1)
        if has_short_tile:
            self.row_of_tiles(out, tiles, as_index(whole * self.rows), rest, rest)

    def row_of_tiles(
        self, out: Builder, tiles: Tiles, first: Index, count: int, fewest: int = 1
    ) -> None:
        """At least `fewest` rows are left. Past the last, it repeats that."""
        width, last = self._width, tiles.rows - 1
        # With a pitch that is not a constant, Clang would work out each row's address at each step.
        fewest = fewest if all(x.own_stride.constant for x in tiles.row_panels.values()) else 1
        numbers = [first + at if at < fewest else minimum(first + at, last) for at in range(count)]
        rows = [{x: at.row(out, n) for x, at in tiles.row_panels.items()} for n in numbers]
        sums, skipped = tiles.sums.row_starts(out, numbers), ZERO
        if tiles.diagonal:
            skipped = held(out, "skipped", maximum(first - tiles.diagonal, 0) // self.columns)
        with (
            width.block(out),
            out.loop("columns", ceil_divide(tiles.columns, self.columns) - skipped) as number,
        ):
            tile = number + skipped
            for panel in tiles.results:
                size = self.columns * panel.buffer.dtype.itemsize
                corner = held(out, "corner", panel.offset(first, tile * self.columns))
                out.add(
                    *(
                        Prefetch(panel.buffer, corner + at * panel.own_stride, size)
                        for at in range(count)
                    )
                )
            left = self._vectors_for(tiles.columns - tile * self.columns)
            vectors = held(out, "vectors", minimum(left, width.copies))
            ahead = self._rows_to_prefetch(out, tiles, first, tile)
            for copies in range(width.copies, 0, -self.fewest_vectors):
                with out.only_if(self._takes(tiles.columns, vectors, copies)):
                    part = replace(width, copies=copies)
                    totals = self._tile(out, tiles, part, rows, tile, ahead)
                    self._keep(out, tiles, part, totals, sums, tile)

    def _vectors_for(self, columns: Index) -> Index:
        return ceil_divide(columns, self.lanes * self.fewest_vectors) * self.fewest_vectors

    def _takes(self, columns: Index, vectors: Index, copies: int) -> Expr:
        """Whether a tile has so many vectors. Only the last can have fewer than all."""
        rest = self._vectors_for(columns % self.columns).constant
        is_possible = copies == self._width.copies or rest in (None, copies)
        return same_index(vectors, copies) if is_possible else FALSE

    def _tile(
        self,
        out: Builder,
        tiles: Tiles,
        width: Width,
        rows: Sequence[Mapping[Expr, Panel]],
        tile: Index,
        ahead: Sequence[Panel],
    ) -> list[tuple[Local, ...]]:
        totals = [out.declare("sum", tiles.reduce.combiner.identity, width.tile) for _ in rows]
        # Only the widest tile runs often enough to be worth unrolling.
        last_trips = [x.extent.constant or 1 for x in tiles.taps] or [2 * tiles.stream_period]
        unroll = min(last_trips[-1], _MOST_UNROLLED) if width == self._width else 1
        with ExitStack() as stack:
            streams = [(out.cursor("ahead", x.offset(0, 0, tile)), x) for x in tiles.streams]
            k = stack.enter_context(out.loop("k", tiles.words, 1 if tiles.taps else unroll))
            with out.only_if(same_index(k % tiles.stream_period, 0)):
                for at, stream in streams:
                    out.add(Prefetch(stream.buffer, at + 0, 1))
                    out.move(at, at + stream.depth_stride * tiles.stream_period)
            out.add(*(Prefetch(x.buffer, x.offset(0, k * self.group), 1) for x in ahead))
            at_taps = {x: stack.enter_context(out.loop("tap", x.extent)) for x in tiles.taps[:-1]}
            columns = tiles.column_panels
            for last in tiles.taps[-1:]:
                columns = {x: _at_line(out, at, k, at_taps, last) for x, at in columns.items()}
                at_taps[last] = stack.enter_context(out.loop("tap", last.extent, unroll))

            def word(panel: Panel, own: IndexLike, tile: IndexLike = 0) -> Expr:
                offset = panel.offset(own, k, tile) + substitute(panel.taps, at_taps)
                return load(panel.buffer, (offset,))

            vectors = {x: word(at, width.slot, tile) for x, at in columns.items()}
            for row, total in zip(rows, totals, strict=True):
                scalars = {x: word(at, 0) for x, at in row.items()}
                out.assign(total, self._accumulated(tiles.reduce, total, scalars | vectors))
        return totals

    def _keep(
        self,
        out: Builder,
        tiles: Tiles,
        width: Width,
        totals: Sequence[tuple[Local, ...]],
        starts: Sequence[Index],
        tile: Index,
    ) -> None:
        how, sums = legal_combiner(tiles.reduce.combiner, self.target), tiles.sums
        corner = held(out, "corner", starts[0] + tile * self.columns)
        offsets = [corner + start - starts[0] + width.slot for start in starts]
        with out.only_if(~tiles.is_first):
            for total, offset in zip(totals, offsets, strict=True):
                out.assign(total, how([load(sums.buffer, (offset,))], total))
        for total, offset in zip(totals, offsets, strict=True):
            out.store(Write(sums.buffer, offset, total[0], TRUE, width.tile))

    def _rows_to_prefetch(
        self, out: Builder, tiles: Tiles, first: Index, tile: Index
    ) -> list[Panel]:
        """Each tile of columns fetches some."""
        count = self.target.prefetched_rows
        row = first + tile % ceil_divide(self.rows, count) * count
        ahead = [
            replace(panel, start=held(out, "ahead", panel.start + (row + at) * panel.own_stride))
            for panel in tiles.upcoming
            for at in range(count)
        ]
        # Rows that lie side by side share a line of each term. The last fetch the next block's.
        for panel in tiles.row_panels.values():
            if panel.own_stride is ONE and not isinstance(memory_of(panel.buffer), Scratch):
                later = first + SKEW_BYTES // panel.buffer.dtype.itemsize
                start = out.cursor("ahead", panel.offset(later, 0))
                with out.only_if(at_least(later, tiles.rows)):
                    out.move(start, panel.offset(0, tiles.words))
                ahead.append(replace(panel, start=start + 0))
        return ahead

    def _accumulated(
        self, reduce: Reduce, total: Sequence[Expr], operands: Mapping[Expr, Expr]
    ) -> Values:
        (new,) = with_term(reduce, total, term_of(reduce, operands, self.target), self.target)
        if isinstance(new, Apply) and new.op is Op.FMA and self.target.has_fma:
            return (AddProduct(new.dtype, new.operands),)
        return (new,)


def _at_line(out: Builder, panel: Panel, k: Index, taps: Mapping[Axis, Index], last: Axis) -> Panel:
    """Along a window's last axis alone, so that the rest of the address is worked out once."""
    start = substitute(panel.taps, {**taps, last: ZERO})
    along = substitute(panel.taps, taps) - start
    return replace(
        panel, start=held(out, "line", panel.offset(0, k) + start), depth_stride=ZERO, taps=along
    )


@dataclass(frozen=True)
class PairUnit(VectorUnit):
    """Bytes, widened to pairs of int16. The instruction that takes bytes would saturate."""

    def packed(self, operand: Expr) -> Expr:
        return cast(narrowed(operand), DType.int16)

    def _accumulated(
        self, reduce: Reduce, total: Sequence[Expr], operands: Mapping[Expr, Expr]
    ) -> Values:
        return (total[0] + PairProducts(DType.int32, *operands.values()),)


@dataclass(frozen=True)
class MatrixUnit(Unit):
    """AMX, for bfloat16 and int8. It takes one tile of rows at a time."""

    def packed(self, operand: Expr) -> Expr:
        return narrowed(operand)

    @property
    def terms_in_a_nanosecond(self) -> int:
        return 128 * self.group

    def multiply(self, out: Builder, tiles: Tiles) -> None:
        ((operand, left),), (right,) = tiles.row_panels.items(), tiles.column_panels.values()
        dtype, sums = self.packed(operand).dtype, tiles.sums
        # A panel that lies in place counts elements, and any other counts words.
        scale = left.buffer.dtype.itemsize // dtype.itemsize
        upcoming, fetched = next(iter(tiles.upcoming), None), ZERO
        count = ceil_divide(tiles.columns, self.columns)
        if upcoming:
            fetched = held(out, "fetched", minimum(ceil_divide(self.rows, count), _MOST_FETCHED))
        with out.loop("columns", count) as tile:
            ahead = upcoming or Panel(left.buffer, ZERO, ZERO, ONE)
            out.add(
                MultiplyTiles(
                    *(sums.buffer, sums.start + tile * self.columns, sums.own_stride),
                    *(reinterpreted(left.buffer, dtype), left.start * scale),
                    reinterpreted(right.buffer, dtype),
                    (right.start + tile * right.tile_stride) * self.group,
                    tiles.words // AMX_WORDS,
                    tiles.is_first,
                    left.own_stride * scale,
                    reinterpreted(ahead.buffer, dtype),
                    *(ahead.start + tile * fetched * ahead.own_stride, ahead.own_stride, fetched),
                )
            )
