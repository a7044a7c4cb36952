"""The values and statements that the loop IR has on a CPU alone.

One lane of a tile, named VECTOR, lies in a register. Its other lanes count registers.
"""

import functools

from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Expr, apply, at_least, cast, load
from aot.ir.index import Axis, Index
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
