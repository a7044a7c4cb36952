"""The values and statements that the loop IR has on a CPU alone.

One lane of a tile, named VECTOR, lies in a register. Its other lanes count registers.
"""

import functools

from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Const, Expr, apply, at_least, cast, const, index_value, load, select
from aot.ir.index import ZERO, Axis, Index, Indirect, as_index, ceil_divide
from aot.ir.ops import Op
from aot.ir.reduce import Reduce, Scan, elementary
from aot.ir.tensor import Buffer
from aot.loops.statements import Assign, Block, Body, For, If, Primitive, Store, Write
from aot.loops.tiles import Cursor, Intrinsic, Lane, Mma

VECTOR = "lane"
# A constant stride up to this is loaded whole and shuffled.
MOST_STRIDE = 8


def is_shuffled(stride: int | None) -> bool:
    return stride is not None and -1 <= stride <= MOST_STRIDE


class Vectors(Block):
    """Sets the width of every value in its body. Only indices pass in from outside."""

    lanes: int
    # The size of one lane of a mask.
    mask_bytes: int


class FirstLanes(Intrinsic):
    """The mask of a loop's tail. Outside scratch, the count is from 1 to the number of lanes."""

    lane: Lane
    count: Index

    @property
    def meaning(self) -> Expr:
        return at_least(self.count - 1, self.lane)


class Native(Intrinsic):
    """A function of `native.h`."""

    function: str
    operands: tuple[Expr, ...]

    @property
    def meaning(self) -> Expr:
        if self.function != "scale":
            return cast(self.operands[0], self.dtype)
        x, exponent = (cast(operand, DType.float64) for operand in self.operands)
        half = apply(Op.FLOOR, exponent * 0.5)
        return cast(x * apply(Op.EXP2, half) * apply(Op.EXP2, exponent - half), self.dtype)


class Lookup(Intrinsic):
    """One of eight constants of 32 bits, by the lowest three bits of a uint32."""

    place: Expr
    table: tuple[Const, ...]

    @property
    def meaning(self) -> Expr:
        value: Expr = self.table[0]
        for at, entry in enumerate(self.table[1:], 1):
            value = select((self.place & 7).eq(at), entry, value)
        return value


class Search(Reduce):
    """The first position at which the term of a minimum or maximum is its result."""

    extremum: Reduce


class InOrder(Reduce):
    """Its combiner does not commute, so one lane must take all its terms, first to last."""


class Prefetch(Primitive):
    """A hint, which may point anywhere."""

    buffer: Buffer
    offset: Index
    size: int
    # Whether it is needed so soon that it belongs in the first-level cache.
    is_near: bool = False

    @property
    def meaning(self) -> Body:
        return ()


class Poll(Primitive):
    """Ends a task that has met a fault, or whose caller has been interrupted."""

    @property
    def meaning(self) -> Body:
        return ()


class Transpose(Primitive):
    """Copies between `tile[start + i * pitch + j]` and `array[corner + j * stride + i]`.

    The tile has room for at least 16 rows. Whole vectors may be written past its last column.
    """

    tile: Buffer
    start: Index
    array: Buffer
    corner: Index
    stride: Index
    rows: Index
    columns: Index
    pitch: Index
    fills_tile: bool
    # A hint: how far the next tile's corner is from this one's.
    onward: Index = ZERO

    @functools.cached_property
    def meaning(self) -> Body:
        i, block = Axis("tile_row", self.rows), Axis("tile_block", ceil_divide(self.columns, 64))
        lane = Lane("tile_lane", as_index(64))
        j = block * 64 + lane
        inside = at_least(self.columns - 1, j)
        places = (
            (self.tile, self.start + i * self.pitch + j),
            (self.array, self.corner + j * self.stride + i),
        )
        (source, offset), target = reversed(places) if self.fills_tile else places
        write = Write(*target, load(source, (offset,), inside), inside, (lane,))
        return (For((For((Store((write,)),), block),), i),)


class Compress(Primitive):
    """Stores the lanes where the mask holds side by side, and moves the cursor past them."""

    buffer: Buffer
    at: Cursor
    value: Expr
    mask: Expr
    lane: Lane

    @functools.cached_property
    def meaning(self) -> Body:
        fold = (self.lane,), (cast(self.mask, DType.int64),), elementary(Op.ADD, DType.int64)
        so_far, count = (
            Indirect(kind(*fold).components[0], self.lane.extent + 1) for kind in (Scan, Reduce)
        )
        write = Write(self.buffer, self.at + so_far - 1, self.value, self.mask, (self.lane,))
        return Store((write,)), Assign((self.at,), (self.at + count,))


class SortRanks(Primitive):
    """Permutes `length` keys from `start`, until the ranks from `first` to `end` are in place."""

    keys: Buffer
    start: Index
    length: Index
    first: Index
    end: Index

    @functools.cached_property
    def meaning(self) -> Body:
        """A bubble sort."""
        turn = Axis("sort_turn", self.length)
        at = Axis("sort_place", self.length - 1 - turn)
        places = self.start + at, self.start + at + 1
        pair = [load(self.keys, (place,)) for place in places]
        ordered = apply(Op.MIN, *pair), apply(Op.MAX, *pair)
        writes = (Write(self.keys, *x, TRUE, ()) for x in zip(places, ordered, strict=True))
        return (For((For((Store(tuple(writes)),), at),), turn),)


class SplitKeys(Primitive):
    """Permutes the keys from `start` to `end` of the row at `row`, and sets `splits[at]` to a place
    among them. No key before that place is above any from it on.
    """

    keys: Buffer
    row: Index
    start: Index
    end: Index
    splits: Buffer
    at: Index

    @functools.cached_property
    def meaning(self) -> Body:
        length, middle = self.end - self.start, index_value((self.start + self.end) // 2)
        whole = SortRanks(self.keys, self.row + self.start, length, ZERO, length)
        return whole, Store((Write(self.splits, self.at, middle, TRUE, ()),))


class AddProduct(Intrinsic):
    """A multiply-add into a sum that stays in its register."""

    operands: tuple[Expr, ...]

    @property
    def meaning(self) -> Expr:
        return apply(Op.FMA, *self.operands)


class PairProducts(Intrinsic):
    """Each word is two int16. The sum of the products of the low ones and of the high ones."""

    left: Expr
    right: Expr

    @property
    def meaning(self) -> Expr:
        (a, b), (c, d) = (
            [
                cast(cast(word >> shift, DType.int16), DType.int32)
                for word in (self.left, self.right)
            ]
            for shift in (0, 16)
        )
        return a * b + c * d


# The rows and the columns of four AMX tiles of sums, and the words in a row of one operand's tile.
AMX_SIDE, AMX_WORDS = 32, 16


class TileProduct(Primitive):
    """Adds a product to a square of sums, or stores it if `is_first`. Offsets count elements.

    In `right`, each column's elements of one word lie together.
    """

    sums: Buffer
    sums_start: Index
    sums_pitch: Index
    left: Buffer
    left_start: Index
    right: Buffer
    right_start: Index
    steps: Index
    is_first: Expr

    def offsets(self, step: Axis, row: Lane, depth: Lane, word: Index) -> tuple[Index, Index]:
        """Of an element of `left`, and of a row of words of `right`."""
        raise NotImplementedError

    @functools.cached_property
    def meaning(self) -> Body:
        group, dtype = 4 // self.left.dtype.itemsize, self.sums.dtype
        row, column = (Lane(name, as_index(AMX_SIDE)) for name in ("tile_row", "tile_column"))
        depth, step = Lane("tile_depth", as_index(AMX_WORDS * group)), Axis("tile_step", self.steps)
        in_left, in_right = self.offsets(step, row, depth, depth // group)
        left = load(self.left, (self.left_start + in_left,))
        right = load(self.right, (self.right_start + in_right + column * group + depth % group,))
        offset = self.sums_start + row * self.sums_pitch + column

        def store(value: Expr) -> Body:
            return (Store((Write(self.sums, offset, value, TRUE, (row, column)),)),)

        total = Mma(dtype, left, right, load(self.sums, (offset,)), depth)
        return If(store(const(0, dtype)), self.is_first), For(store(total), step)


class MultiplyTiles(TileProduct):
    """`left` is row-major, and `right` is one tile after another."""

    left_pitch: Index
    # A hint: so many rows, as long as those of `left`, are read next.
    upcoming: Buffer
    upcoming_start: Index
    upcoming_pitch: Index
    upcoming_rows: Index

    def offsets(self, step: Axis, row: Lane, depth: Lane, word: Index) -> tuple[Index, Index]:
        first, group = step * depth.count, depth.count // AMX_WORDS
        return row * self.left_pitch + first + depth, (first + word * group) * AMX_SIDE


class MultiplyWindows(TileProduct):
    """`left` is one tile after another. A table has where each step's part of `right` starts."""

    right_pitch: Index
    places: Buffer

    def offsets(self, step: Axis, row: Lane, depth: Lane, word: Index) -> tuple[Index, Index]:
        place = Indirect(load(self.places, (as_index(step),)), as_index(1 << 40))
        return (step * AMX_SIDE + row) * depth.count + depth, place + word * self.right_pitch
