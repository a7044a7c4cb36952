"""The three kernels. They name only stand-ins, so each is compiled once for all ops and sizes.

Triton gives a thread the positions of a tile that differ in their highest bits. A step that pairs
those stays in registers, and one for the lowest five bits shuffles. Before a run of other steps,
the tile is transposed through shared memory, which brings their bits to the top.
"""

from dataclasses import dataclass

from aot.cuda.nodes import Addressing, Exchanged, GlobalLoad, GlobalWrite, Lowered, Transposed
from aot.cuda.schedule.base import BlockBuilder
from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, TRUE, Expr, apply, at_least, cast, index_value, load, select
from aot.ir.index import Index, Indirect, Size, as_index, ceil_divide, maximum, minimum
from aot.ir.ops import Op
from aot.ir.tensor import Buffer, temporary
from aot.loops.statements import Write
from aot.loops.tiles import Lane, Local, lanes_of

ROWS, LENGTH = Size("row count"), Size("row length")
# For sorting tiles: the room that a row has in one, as a power of 2, and the ranks to store.
WIDTH_BITS, ROWS_IN_A_TILE, KEPT = Size("width bits"), Size("rows in a tile"), Size("ranks kept")
# For merging: how many merged tiles a sorted run is long.
RUN = Size("run length")

# A thread holds 32 keys, all of one row.
HELD_BITS = 5
TILE_BITS = 12
TILE = 1 << TILE_BITS
_THREADS = TILE >> HELD_BITS
_WARP_BITS = 5
_SEARCHES_IN_A_BLOCK = 128
# For more steps between threads, two transposes are cheaper.
_MOST_SHUFFLES = 3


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
    def merged_tile(self) -> int:
        """One warp's, so that merging waits for no other."""
        return 4096 // self.dtype.itemsize

    @property
    def splits(self) -> Buffer:
        return temporary(DType.int64, "splits", ROWS * ceil_divide(LENGTH, self.merged_tile))

    def sort_tiles(self) -> Lowered:
        """Sorts each short row, or each tile of a long one. Source and target may be the same."""
        out = BlockBuilder()
        tile = _Tile(*out.grid(ceil_divide(ROWS, ROWS_IN_A_TILE), ceil_divide(LENGTH, TILE)))
        lane, position = tile.lane, tile.position
        own = self._load(tile.base, *tile.first_place()) ^ tile.flips(0, self.dtype)
        (keys,) = out.declare("keys", [_sorted_in_threads(own, lane)], [lane])
        # Each stage merges the runs of twice as many threads.
        with out.loop("stage", WIDTH_BITS - HELD_BITS) as stage:
            flips = tile.flips(stage, self.dtype) ^ tile.flips(stage + 1, self.dtype)
            out.assign([keys], [keys ^ flips])
            self._merge_between_threads(out, keys, stage)
            out.assign([keys], [_highest_bits_sorted(keys, lane, HELD_BITS)])
        ordered = Transposed(self.dtype, keys, lane, 1 << HELD_BITS)
        self._store(out, tile.base, *tile.place(position, position & tile.in_row, KEPT), ordered)
        return Lowered(out.routine([out.block]), _THREADS // 32, 32)

    def _merge_between_threads(self, out: BlockBuilder, keys: Local, stage: Index) -> None:
        """The steps for the bits of a thread's number, from bit `stage` down."""
        (lane,), thread_bits = keys.lanes, range(TILE_BITS - HELD_BITS)
        lifted = thread_bits[-HELD_BITS:]
        with out.only_if(at_least(stage, _MOST_SHUFFLES)):
            out.assign([keys], [Transposed(self.dtype, keys, lane, 1 << HELD_BITS)])
            for bit in reversed(lifted):
                with out.only_if(at_least(stage, bit) if bit > _MOST_SHUFFLES else TRUE):
                    out.assign([keys], [_exchange(keys, lane, 1 << HELD_BITS + bit)])
            out.assign([keys], [Transposed(self.dtype, keys, lane, _THREADS)])
        for bit in reversed(range(_MOST_SHUFFLES)):
            is_left = at_least(_MOST_SHUFFLES - 1, stage) if bit in lifted else TRUE
            with out.only_if(at_least(stage, bit) & is_left):
                out.assign([keys], [_exchange(keys, lane, 1 << bit)])

    def find_splits(self) -> Lowered:
        """For each tile of a merge of two runs: how many keys before it come from the first."""
        out, lane = BlockBuilder(), Lane("row", as_index(_SEARCHES_IN_A_BLOCK))
        tiles = ceil_divide(LENGTH, self.merged_tile)
        (block,) = out.grid(ceil_divide(ROWS * tiles, lane.count))
        number = block * lane.count + lane
        pair, is_tile = (
            _Pair(number // tiles, number % tiles, self.merged_tile),
            at_least(ROWS * tiles - 1, number),
        )
        ends = maximum(pair.before - pair.second_length, 0), minimum(pair.before, pair.first_length)
        least, most = (select(is_tile, index_value(x), 0) for x in ends)
        # With steps that are powers of 2, all searches begin at the same few keys, in the cache.
        (low,) = out.declare("low", [index_value(0)], [lane])
        (step,) = out.declare("step", [index_value(RUN * self.merged_tile)], [])
        with out.repeat_while(step > 0):
            further = low + step
            is_open, taken = (further > least) & (further <= most), Indirect(further, LENGTH + 1)
            first, second = (
                load(self.source, (pair.start + at,), is_open)
                for at in (taken - 1, pair.first_length + pair.before - taken)
            )
            takes_more = select(is_open, first <= second, further <= least)
            out.assign([low, step], [select(takes_more, further, low), step >> 1])
        out.store(Write(self.splits, number, low, is_tile, (lane,)))
        return Lowered(out.routine([out.block]), lane.count // 32, 64)

    def merge_runs(self) -> Lowered:
        """A tile takes its keys of the first run and then, in reverse, those of the second."""
        out, lane = BlockBuilder(), Lane("row", as_index(self.merged_tile))
        row, tile = out.grid(ROWS, ceil_divide(LENGTH, self.merged_tile))
        pair = _Pair(row, tile, self.merged_tile)
        left = pair.first_length + pair.second_length - pair.before
        has_next, count = at_least(left, self.merged_tile + 1), minimum(left, self.merged_tile)
        start = Indirect(load(self.splits, (as_index(out.block),)), LENGTH + 1)
        following = load(self.splits, (out.block + 1,), has_next)
        end = Indirect(select(has_next, following, index_value(pair.first_length)), LENGTH + 1)
        of_first, position = index_value(end - start, DType.int32), index_value(lane, DType.int32)
        is_first = position < of_first
        is_second = position >= self.merged_tile - index_value(count, DType.int32) + of_first
        last = pair.first_length + pair.before - start + self.merged_tile - 1
        in_first, in_second = (index_value(x, DType.int32) for x in (start, last))
        place = cast(select(is_first, in_first + position, in_second - position), DType.int64)
        offset, base = pair.start + Indirect(place, LENGTH + 1), pair.start + pair.before
        in_thread = self.merged_tile.bit_length() - 1 - _WARP_BITS

        def merge(is_loaded: Expr, is_stored: Expr) -> None:
            keys = self._load(pair.start, offset, is_loaded)
            for bits in (in_thread, _WARP_BITS):
                keys = _highest_bits_sorted(keys, lane, bits)
                keys = Transposed(self.dtype, keys, lane, 1 << bits)
            self._store(out, base, base + lane, is_stored, keys)

        # Most tiles are whole, and masks would take as long as the merge does.
        is_whole = at_least(left, self.merged_tile)
        with out.only_if(is_whole):
            merge(TRUE, TRUE)
        with out.otherwise():
            merge(is_first | is_second, at_least(count - 1, lane))
        return Lowered(out.routine([out.block]), 1, 32)

    def _load(self, base: Index, offset: Index, mask: Expr) -> Expr:
        """What is masked comes last."""
        keys = GlobalLoad(self.dtype, self.source, (offset,), mask, Addressing(1, None, base), "")
        return select(mask, keys, self.dtype.highest)

    def _store(self, out: BlockBuilder, base: Index, offset: Index, mask: Expr, keys: Expr) -> None:
        how = Addressing(1, None, base)
        out.store(GlobalWrite(self.target, offset, keys, mask, lanes_of(keys), None, how))


class _Tile:
    """The keys that one block sorts: a group of short rows, or a chunk of a long one."""

    def __init__(self, group: Index, chunk: Index) -> None:
        self._group, self._chunk = group, chunk
        self._bits = index_value(WIDTH_BITS, DType.int32)
        self.base = group * ROWS_IN_A_TILE * LENGTH + chunk * TILE
        self.lane = Lane("row", as_index(TILE))
        self.position = index_value(self.lane, DType.int32)
        # The bits of a slot that count along its row.
        self.in_row = (index_value(1, DType.int32) << self._bits) - 1

    def place(self, slot: Expr, column: Expr, limit: Size) -> tuple[Index, Expr]:
        """The offset of a column of the slot's row, and whether there is such a key."""
        row, length = slot >> self._bits, index_value(LENGTH, DType.int32)
        rows_left = minimum(ROWS - self._group * ROWS_IN_A_TILE, TILE)
        is_inside = row < index_value(rows_left, DType.int32)
        is_inside &= column < index_value(limit - self._chunk * TILE, DType.int32)
        offset = Indirect(cast(row * length + column, DType.int64), LENGTH * TILE)
        return self.base + offset, is_inside

    def first_place(self) -> tuple[Index, Expr]:
        """Where each position's key is loaded from."""
        position, held = self.position, HELD_BITS
        # A network pairs the low bits of a rank most often, so those count a thread's registers.
        rank = ((position & _THREADS - 1) << held) | (position >> TILE_BITS - held)
        # Any order of a row will do at first, and in this one neighbouring threads load neighbours.
        column = ((rank & (1 << held) - 1) << self._bits - held) | ((rank & self.in_row) >> held)
        return self.place(rank, column, LENGTH)

    def flips(self, stage: Index | int, dtype: DType) -> Expr:
        """Every other run must descend, which it does if its keys' bits are flipped."""
        thread = self.position & _THREADS - 1 & self.in_row >> HELD_BITS
        return cast(-(thread >> index_value(stage, DType.int32) & 1), dtype)


class _Pair:
    """The two runs that a tile of a row is merged from. The second may be short, or empty."""

    def __init__(self, row: Index, tile: Index, tile_length: int) -> None:
        tiles_before, run = tile % (2 * RUN), RUN * tile_length
        in_row = (tile - tiles_before) * tile_length
        self.start = row * LENGTH + in_row
        self.first_length = minimum(LENGTH - in_row, run)
        self.second_length = minimum(LENGTH - in_row - self.first_length, run)
        # The keys of both that come before the tile.
        self.before = tiles_before * tile_length


def _sorted_in_threads(keys: Expr, lane: Lane) -> Expr:
    """Each thread's own keys, by a bitonic sort."""
    for merged in range(1, HELD_BITS + 1):
        descends = (index_value(lane, DType.int32) & _THREADS << merged).ne(0)
        for bit in reversed(range(merged)):
            keys = _exchange(keys, lane, _THREADS << bit, descends)
    return keys


def _highest_bits_sorted(keys: Expr, lane: Lane, bits: int) -> Expr:
    """The first steps of a bitonic merge of the whole tile."""
    for step in range(1, bits + 1):
        keys = _exchange(keys, lane, lane.count >> step)
    return keys


def _exchange(keys: Expr, lane: Lane, distance: int, descends: Expr = FALSE) -> Expr:
    """Of two positions that differ in one bit, the higher gets the greater key."""
    partners = Exchanged(keys.dtype, keys, lane, distance)
    is_high = (index_value(lane, DType.int32) & distance).ne(0) ^ descends
    if keys.dtype.itemsize <= 4:
        return select(is_high, apply(Op.MAX, keys, partners), apply(Op.MIN, keys, partners))
    # Wider keys have no minimum in one instruction. Within a thread, both share one comparison.
    if distance < 1 << _WARP_BITS:
        return select((keys > partners) ^ is_high, partners, keys)
    least = apply(Op.MIN, keys, partners)
    return select(is_high, keys ^ partners ^ least, least)
