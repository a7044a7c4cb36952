"""What the GPU adds to the loop IR. The interpreter runs each node as the plain one it extends."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, TRUE, Expr, Load, all_of, apply, at_least, const, load, select
from aot.ir.index import ZERO, Index, total
from aot.ir.launch import GPU_PROPERTIES
from aot.ir.node import Node
from aot.ir.ops import Op
from aot.ir.tensor import Buffer
from aot.loops.statements import Body, For, Primitive, Routine, Store, Write
from aot.loops.tiles import Intrinsic, Lane, lanes_of, shuffle

# A lane's name gives its dimension in Triton. A tile of these lanes always has three dimensions.
# The edge, which holds a row's unaligned ends, takes the place of the fast lanes.
BLOCK_DIMENSIONS = {"slow": 0, "fast": 1, "edge": 1, "element": 2}
# A tile of these has one dimension for each lane that it spans, in this order.
MATRIX_LANES = ("row", "depth", "column", "width")
# The GPU's multiprocessors. Only the size of a grid may depend on this, and never a result.
PROCESSORS = GPU_PROPERTIES[0].size


def dimensions_of(lanes: Sequence[Lane]) -> tuple[Lane | None, ...]:
    """The lane along each dimension of a tile. A value that spans no lanes is a scalar."""
    if all(lane.name in MATRIX_LANES for lane in lanes):
        return tuple(sorted(lanes, key=lambda lane: MATRIX_LANES.index(lane.name)))
    placed = {BLOCK_DIMENSIONS[lane.name]: lane for lane in lanes}
    return tuple(map(placed.get, range(3)))


def shape_of(lanes: Sequence[Lane]) -> tuple[int, ...]:
    return tuple(lane.count if lane else 1 for lane in dimensions_of(lanes))


@dataclass(frozen=True)
class Lowered:
    """A routine, how to run it, and what a call must prove before it does."""

    routine: Routine
    warps: int
    # The width of its indices.
    bits: int = 64
    # On sizes and strides.
    condition: Expr = TRUE
    # What must divide some of those, and the bytes that some arrays must be aligned to.
    multiples: Mapping[Index, int] = field(default_factory=dict)
    aligned: Mapping[Buffer, int] = field(default_factory=dict)
    # The architecture whose own instructions it uses, if it does not run on all.
    target: str | None = None


class Addressing(Node):
    """How the offsets of one load or store become addresses."""

    # So many neighbours along the lane move in one aligned instruction, under one mask.
    vector: int
    lane: Lane | None
    # A part of the offset that is added in 64 bits, whatever the width of the other indices.
    base: Index


ONE_BY_ONE = Addressing(1, None, ZERO)


class GlobalLoad(Load):
    addressing: Addressing
    # Triton's hint for the L2 cache, or "".
    eviction: str

    @classmethod
    def build(cls, *fields: Any) -> Node:
        return const(0, fields[0]) if fields[3] is FALSE else cls(*fields)


class ZeroFilled(GlobalLoad):
    """Where the mask is false, the value is 0."""


class GlobalWrite(Write):
    addressing: Addressing = ONE_BY_ONE


class Pipelining(Node):
    # How many trips have their loads on the way at once.
    stages: int
    # Whether the loop inside this one joins it, so that loads also run ahead across its ends.
    is_flattened: bool


class PipelinedFor(For):
    pipelining: Pipelining = Pipelining(1, False)


_INSTRUCTIONS = {"ex2": Op.EXP2, "div": Op.DIV, "sqrt": Op.SQRT}


class Instruction(Intrinsic):
    """One PTX instruction on float32 values."""

    name: str
    operands: tuple[Expr, ...]

    @property
    def meaning(self) -> Expr:
        return apply(_INSTRUCTIONS[self.name.partition(".")[0]], *self.operands)


def instruction(name: str, *operands: Expr) -> Expr:
    return Instruction(DType.float32, name, operands)


def write(buffer: Buffer, offset: Index, value: Expr, mask: Expr) -> Write:
    return Write(buffer, offset, value, mask, lanes_of(offset, value, mask))


class Exchanged(Intrinsic):
    """At each position of a tile of one lane, the integer whose position differs in one bit."""

    operand: Expr
    lane: Lane
    distance: int

    @property
    def meaning(self) -> Expr:
        return shuffle(self.operand, self.lane, [x ^ self.distance for x in range(self.lane.count)])


class Transposed(Intrinsic):
    """A tile of one lane, taken as so many rows and then read by columns."""

    operand: Expr
    lane: Lane
    rows: int

    @property
    def meaning(self) -> Expr:
        count = self.lane.count
        sources = [x % self.rows * (count // self.rows) + x // self.rows for x in range(count)]
        return shuffle(self.operand, self.lane, sources)


class Descriptor(Node):
    """A buffer as a strided array, from which the GPU's copy engine moves whole tiles."""

    closed: ClassVar[bool] = True
    buffer: Buffer
    # In elements, as the strides are.
    start: Index
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    tile: tuple[int, ...]
    # What a load gives outside the array: NaN, or else 0.
    pads_with_nan: bool = False

    def element(self, corner: Sequence[Index], lanes: Sequence[Lane]) -> tuple[Index, Expr]:
        """The offsets of a tile whose last dimensions lie along the lanes, and which are inside."""
        at = [*corner[: -len(lanes)], *map(Index.__add__, corner[-len(lanes) :], lanes)]
        offset = self.start + total(map(Index.__mul__, at, self.strides))
        return offset, all_of(*(at_least(n - 1, x) for x, n in zip(at, self.shape, strict=True)))


class TileLoad(Intrinsic):
    descriptor: Descriptor
    corner: tuple[Index, ...]
    lanes: tuple[Lane, ...]

    @property
    def meaning(self) -> Expr:
        offset, inside = self.descriptor.element(self.corner, self.lanes)
        return select(inside, load(self.descriptor.buffer, (offset,), inside), 0)


class TileStore(Primitive):
    descriptor: Descriptor
    corner: tuple[Index, ...]
    lanes: tuple[Lane, ...]
    value: Expr

    @property
    def meaning(self) -> Body:
        offset, inside = self.descriptor.element(self.corner, self.lanes)
        return (Store((write(self.descriptor.buffer, offset, self.value, inside),)),)


class Assembly(Intrinsic):
    """Some PTX that works on so many elements of its operands at once."""

    text: str
    constraints: str
    pack: int
    operands: tuple[Expr, ...]
    plain: Expr

    @property
    def meaning(self) -> Expr:
        return self.plain
