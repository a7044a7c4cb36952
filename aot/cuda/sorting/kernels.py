"""The three kernels. They name only stand-ins, so each is compiled once for all ops and sizes.

Triton gives a thread the positions of a tile that differ in their highest bits. A step that pairs
those stays in registers, one for the lowest five bits shuffles, and any other crosses warps.
"""

from dataclasses import dataclass

from aot.cuda.nodes import Addressing, Exchanged, GlobalLoad, GlobalWrite, Lowered, Transposed
from aot.cuda.schedule.base import BlockBuilder
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Expr, apply, at_least, cast, index_value, load, select
from aot.ir.index import Index, Indirect, Size, as_index, ceil_divide, maximum, minimum
from aot.ir.ops import Op
from aot.ir.tensor import Buffer, temporary
from aot.loops.statements import Write
from aot.loops.tiles import Lane, lanes_of

ROWS, LENGTH = Size("row count"), Size("row length")
# For sorting tiles: the room that a row has in one, as a power of 2, and the ranks to store.
WIDTH_BITS, ROWS_IN_A_TILE, KEPT = Size("width bits"), Size("rows in a tile"), Size("ranks kept")
# For merging: how many merged tiles a sorted run is long.
RUN = Size("run length")

TILE_BITS = 12
TILE = 1 << TILE_BITS
# One warp's, so that merging needs no shared memory.
MERGED_TILE = 1024
_SEARCHES_IN_A_BLOCK = 128
SPLITS = temporary(DType.int64, "splits", ROWS * ceil_divide(LENGTH, MERGED_TILE))


@dataclass(frozen=True)
class Kernels:
    dtype: DType

    @property
    def source(self) -> Buffer:
        return temporary(self.dtype, "source", ROWS * LENGTH)

    @property
    def target(self) -> Buffer:
        return temporary(self.dtype, "target", ROWS * LENGTH)

    @property
    def least_width_bits(self) -> int:
        """A thread holds 128 bytes of keys, all of one row."""
        return (128 // self.dtype.itemsize).bit_length() - 1

    def sort_tiles(self) -> Lowered:
        """Sorts each short row, or each tile of a long one. Source and target may be the same."""
        out, lane, held = BlockBuilder(), Lane("row", as_index(TILE)), self.least_width_bits
        group, chunk = out.grid(ceil_divide(ROWS, ROWS_IN_A_TILE), ceil_divide(LENGTH, TILE))
        base, threads = group * ROWS_IN_A_TILE * LENGTH + chunk * TILE, TILE >> held
        bits, position = index_value(WIDTH_BITS, DType.int32), index_value(lane, DType.int32)
        # A network pairs the low bits of a rank most often, so those count a thread's registers.
        rank = ((position & threads - 1) << held) | (position >> TILE_BITS - held)

        def place(slot: Expr, column: Expr, limit: Size) -> tuple[Index, Expr]:
            row, length = slot >> bits, index_value(LENGTH, DType.int32)
            rows_left = minimum(ROWS - group * ROWS_IN_A_TILE, TILE)
            is_inside = row < index_value(rows_left, DType.int32)
            is_inside &= column < index_value(limit - chunk * TILE, DType.int32)
            return base + Indirect(
                cast(row * length + column, DType.int64), LENGTH * TILE
            ), is_inside

        # Any order of a row will do at first, and in this one neighbouring threads load neighbours.
        in_row = (index_value(1, DType.int32) << bits) - 1
        column = ((rank & (1 << held) - 1) << bits - held) | ((rank & in_row) >> held)
        (keys,) = out.declare("keys", [self._load(base, *place(rank, column, LENGTH))], [lane])
        for merged in range(1, TILE_BITS + 1):
            with out.only_if(at_least(WIDTH_BITS, merged) if merged > held else TRUE):
                # Every other run must descend, which it does if its keys' bits are flipped.
                flips = cast(-((rank >> merged) & (in_row >> merged) & 1), self.dtype)
                value = keys ^ flips
                for bit in reversed(range(merged)):
                    distance = threads << bit if bit < held else 1 << bit - held
                    value = _exchange(value, lane, distance)
                out.assign([keys], [value ^ flips])
        ordered = Transposed(self.dtype, keys, lane, 1 << held)
        self._store(out, base, *place(position, position & in_row, KEPT), ordered)
        return Lowered(out.routine([out.block]), threads // 32, 32)

    def find_splits(self) -> Lowered:
        """For each tile of a merge of two runs: how many keys before it come from the first."""
        out, lane = BlockBuilder(), Lane("row", as_index(_SEARCHES_IN_A_BLOCK))
        tiles = ceil_divide(LENGTH, MERGED_TILE)
        (block,) = out.grid(ceil_divide(ROWS * tiles, lane.count))
        number = block * lane.count + lane
        pair, is_tile = _Pair(number // tiles, number % tiles), at_least(ROWS * tiles - 1, number)
        ends = maximum(pair.before - pair.second_length, 0), minimum(pair.before, pair.first_length)
        low, high = out.declare("end", [select(is_tile, index_value(x), 0) for x in ends], [lane])
        with out.repeat_while(low < high):
            is_open, middle = low < high, (low + high) >> 1
            taken = Indirect(middle, LENGTH + 1)
            first, second = (
                load(self.source, (pair.start + at,), is_open)
                for at in (taken, pair.first_length + pair.before - 1 - taken)
            )
            takes_more = is_open & (first <= second)
            narrower = (
                select(takes_more, middle + 1, low),
                select(is_open & ~takes_more, middle, high),
            )
            out.assign([low, high], narrower)
        out.store(Write(SPLITS, number, low, is_tile, (lane,)))
        return Lowered(out.routine([out.block]), lane.count // 32, 64)

    def merge_runs(self) -> Lowered:
        """A tile takes its keys of the first run and then, in reverse, those of the second."""
        out, lane = BlockBuilder(), Lane("row", as_index(MERGED_TILE))
        row, tile = out.grid(ROWS, ceil_divide(LENGTH, MERGED_TILE))
        pair = _Pair(row, tile)
        left = pair.first_length + pair.second_length - pair.before
        has_next, count = at_least(left, MERGED_TILE + 1), minimum(left, MERGED_TILE)
        start = Indirect(load(SPLITS, (as_index(out.block),)), LENGTH + 1)
        following = load(SPLITS, (out.block + 1,), has_next)
        end = Indirect(select(has_next, following, index_value(pair.first_length)), LENGTH + 1)
        of_first, position = index_value(end - start, DType.int32), index_value(lane, DType.int32)
        is_first = position < of_first
        is_second = position >= MERGED_TILE - index_value(count, DType.int32) + of_first
        last = pair.first_length + pair.before - start + MERGED_TILE - 1
        in_first, in_second = (index_value(x, DType.int32) for x in (start, last))
        place = cast(select(is_first, in_first + position, in_second - position), DType.int64)
        keys = self._load(
            pair.start, pair.start + Indirect(place, LENGTH + 1), is_first | is_second
        )
        for bit in reversed(range(MERGED_TILE.bit_length() - 1)):
            keys = _exchange(keys, lane, 1 << bit)
        base = pair.start + pair.before
        self._store(out, base, base + lane, at_least(count - 1, lane), keys)
        return Lowered(out.routine([out.block]), 1, 32)

    def _load(self, base: Index, offset: Index, mask: Expr) -> Expr:
        """What is masked comes last."""
        keys = GlobalLoad(self.dtype, self.source, (offset,), mask, Addressing(1, None, base), "")
        return select(mask, keys, self.dtype.highest)

    def _store(self, out: BlockBuilder, base: Index, offset: Index, mask: Expr, keys: Expr) -> None:
        how = Addressing(1, None, base)
        out.store(GlobalWrite(self.target, offset, keys, mask, lanes_of(keys), None, how))


class _Pair:
    """The two runs that a tile of a row is merged from. The second may be short, or empty."""

    def __init__(self, row: Index, tile: Index) -> None:
        tiles_before, run = tile % (2 * RUN), RUN * MERGED_TILE
        in_row = (tile - tiles_before) * MERGED_TILE
        self.start = row * LENGTH + in_row
        self.first_length = minimum(LENGTH - in_row, run)
        self.second_length = minimum(LENGTH - in_row - self.first_length, run)
        # The keys of both that come before the tile.
        self.before = tiles_before * MERGED_TILE


def _exchange(keys: Expr, lane: Lane, distance: int) -> Expr:
    """Of two positions that differ in one bit, the higher gets the greater key."""
    partners = Exchanged(keys.dtype, keys, lane, distance)
    is_high = (index_value(lane, DType.int32) & distance).ne(0)
    if keys.dtype.itemsize > 4:  # which have no minimum in one instruction
        return select((keys > partners) ^ is_high, partners, keys)
    return select(is_high, apply(Op.MAX, keys, partners), apply(Op.MIN, keys, partners))
