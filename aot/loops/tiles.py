"""The values of the loop IR.

They are the IR's own expressions. One whose free axes include lanes is a tile: it has an element
at every point of those lanes, as vectors do on a CPU and blocks in Triton. Loads take one flat
offset. A `Reduce` or `Scan` over lanes combines within a tile.
"""

from __future__ import annotations

from collections.abc import Sequence

from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, Expr, select
from aot.ir.index import ZERO, Axis, Index, IndexLike, Variable, as_index, axes_of
from aot.ir.node import Node
from aot.ir.tensor import Buffer, Role


class Lane(Axis):
    """One dimension of a tile. Its extent is a constant."""

    @property
    def count(self) -> int:
        assert self.extent.constant is not None
        return self.extent.constant


def lane(name: str, count: int) -> Index:
    """The position along a dimension of a tile. One of a single element is no dimension."""
    return as_index(Lane(name, as_index(count))) if count > 1 else ZERO


def lanes_of(*nodes: Node) -> tuple[Lane, ...]:
    return tuple(axis for axis in axes_of(*nodes) if isinstance(axis, Lane))


class Local(Expr):
    """A variable that holds a tile."""

    name: str
    lanes: tuple[Lane, ...]

    def find_free(self) -> frozenset[Node]:
        return frozenset([self, *self.lanes])


class Cursor(Variable):
    """A variable that holds an index. Nothing is known of its range."""


class Scratch(Buffer):
    """Flat memory of one task's own. It starts unwritten."""


def scratch(dtype: DType, name: str, size: IndexLike) -> Scratch:
    return Scratch(dtype, (as_index(size),), name, Role.TEMPORARY, None)


class Reinterpreted(Buffer):
    """Another buffer's memory, taken as elements of a different size."""

    of: Buffer


def reinterpreted(buffer: Buffer, dtype: DType) -> Buffer:
    whole = memory_of(buffer)
    if whole.dtype is dtype:
        return whole
    return Reinterpreted(dtype, (), whole.name, whole.role, None, whole)


def memory_of(buffer: Node) -> Buffer:
    assert isinstance(buffer, Buffer)
    return buffer.of if isinstance(buffer, Reinterpreted) else buffer


class Shuffle(Expr):
    """At each position of the lane, the operand at the position that `sources` gives.

    A source of -1 takes `other` instead. With a single source, the result does not span the lane.
    """

    operand: Expr
    lane: Lane
    sources: tuple[int, ...]
    other: Expr

    @property
    def bound(self) -> tuple[Node, ...]:
        return (self.lane,) if len(self.sources) == 1 else ()


def shuffle(operand: Expr, along: Lane, sources: Sequence[int], other: Expr | None = None) -> Expr:
    return Shuffle(operand.dtype, operand, along, tuple(sources), other or operand)


def pick(operand: Expr, along: Lane, position: int) -> Expr:
    """One slice of a tile."""
    return shuffle(operand, along, [position]) if along in operand.free else operand


class Stack(Expr):
    """A tile made of slices, none of which spans the lane."""

    lane: Lane
    operands: tuple[Expr, ...]


class Mma(Expr):
    """The accumulator plus the sum of `left * right` along `depth`, in the accumulator's dtype."""

    left: Expr
    right: Expr
    accumulator: Expr
    depth: Lane

    @property
    def bound(self) -> tuple[Node, ...]:
        return (self.depth,)


class Intrinsic(Expr):
    """A value that one back end has a way of its own to compute."""

    @property
    def meaning(self) -> Expr:
        """The same value in plain operations, for the interpreter."""
        raise NotImplementedError


class Rarely(Intrinsic):
    """A select whose first choice is computed only in tiles where some lane takes it."""

    condition: Expr
    rare: Expr
    usual: Expr

    @property
    def meaning(self) -> Expr:
        return select(self.condition, self.rare, self.usual)


def rarely(condition: Expr, rare: Expr, usual: Expr) -> Expr:
    return usual if condition is FALSE else Rarely(usual.dtype, condition, rare, usual)
