"""The values and statements that the loop IR has on a CPU alone.

One lane of a tile, named VECTOR, lies in a register. Its other lanes count registers.
"""

import functools

from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Expr, apply, at_least, cast, index_value, load
from aot.ir.index import ZERO, Axis, Index
from aot.ir.ops import Op
from aot.ir.tensor import Buffer
from aot.loops.statements import Block, Body, For, Primitive, Store, Write
from aot.loops.tiles import Intrinsic, Lane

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
    """The mask of a loop's tail. The count is from 1 to the number of lanes."""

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


class Prefetch(Primitive):
    """A hint, which may point anywhere."""

    buffer: Buffer
    offset: Index
    size: int

    @property
    def meaning(self) -> Body:
        return ()


class Transpose(Primitive):
    """Copies between `tile[i * columns + j]` and `array[corner + j * stride + i]`.

    The tile has room for at least 16 rows.
    """

    tile: Buffer
    array: Buffer
    corner: Index
    stride: Index
    rows: Index
    columns: Index
    fills_tile: bool

    @functools.cached_property
    def meaning(self) -> Body:
        i, j = Axis("tile_row", self.rows), Axis("tile_column", self.columns)
        places = (self.tile, i * self.columns + j), (self.array, self.corner + j * self.stride + i)
        (source, offset), target = reversed(places) if self.fills_tile else places
        return (For((For((Store((Write(*target, load(source, (offset,)), TRUE, ()),)),), j),), i),)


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
