"""Where a register tile finds a block of an operand: in place, or in a panel that was packed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from aot.cpu.products.runs import Depth, held
from aot.cpu.schedule.vectors import Span
from aot.ir.expr import TRUE, Expr, Load, load
from aot.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    IndexLike,
    Indirect,
    ceil_divide,
    place_in,
    total,
    unravel,
)
from aot.ir.node import find, substitute
from aot.ir.tensor import Buffer
from aot.loops.builder import Builder
from aot.loops.tiles import memory_of

# Added to a pitch, so that rows do not all fall into the same sets of a cache.
SKEW_BYTES = 64
# A run this short would leave most lanes idle.
_SHORT_RUN = 4
# Elements this far apart are loaded one by one.
_FAR = 100
MOST_IN_A_BOX = 576
_RECIPROCAL_SCALE = 1 << 20


@dataclass(frozen=True)
class Panel:
    """A block's words. A word is one element, or a few neighbours along the depth."""

    buffer: Buffer
    start: Index
    # From one row or column to the next, within a tile.
    own_stride: Index
    depth_stride: Index
    # From one tile of columns to the next.
    tile_stride: Index = ZERO
    # Where the loops walk the depth's minor axes apart: what those add.
    taps: Index = ZERO

    def offset(self, own: IndexLike, depth: IndexLike, tile: IndexLike = 0) -> Index:
        return (
            self.start + self.own_stride * own + self.depth_stride * depth + self.tile_stride * tile
        )

    def at(self, own: IndexLike, depth: IndexLike, mask: Expr = TRUE) -> Expr:
        return load(self.buffer, (self.offset(own, depth),), mask)

    def row(self, out: Builder, number: Index) -> Panel:
        """One row alone, as the panel's first."""
        return replace(self, start=held(out, "row", self.offset(number, 0)))

    def row_starts(self, out: Builder, numbers: Sequence[Index]) -> list[Index]:
        """Of a tile's rows. Those past the last keep their spacing, so there must be room."""
        return [self.offset(numbers[0] + at, 0) for at in range(len(numbers))]

    def by_taps(self, depth: Depth) -> Panel:
        """The same, with steps along the major axis alone."""
        step = self.depth_stride
        return replace(self, depth_stride=step * depth.unit, taps=step * place_in(depth.minor))


@dataclass(frozen=True)
class Strips(Panel):
    """Columns in strips, each `depth_stride` wide and contiguous. A tile may span several."""

    strip_stride: Index = ZERO

    def offset(self, own: IndexLike, depth: IndexLike, tile: IndexLike = 0) -> Index:
        column, width = self.tile_stride * tile + own, self.depth_stride
        return self.start + width * depth + column % width + column // width * self.strip_stride


@dataclass(frozen=True)
class UnevenRows(Panel):
    """Rows that are the points of several axes, which `start` depends on."""

    axes: tuple[Axis, ...] = ()
    first: Index = ZERO

    def row(self, out: Builder, number: Index) -> Panel:
        position = unravel(held(out, "row", self.first + number), [x.extent for x in self.axes])
        start = substitute(self.start, dict(zip(self.axes, position, strict=True)))
        return Panel(self.buffer, held(out, "row", start), ZERO, self.depth_stride, ZERO, self.taps)


@dataclass(frozen=True)
class BoxRows(Panel):
    """Rows that are the points of a small box, whose lengths only the call knows."""

    # For each of its sides: the rows in one step, `reciprocal` of that, and what a step adds.
    sides: tuple[tuple[Index, Index, Index], ...] = ()

    def row(self, out: Builder, number: Index) -> Panel:
        start, rest = self.start, held(out, "row", number)
        for rows, inverse, step in self.sides:
            at = rest if rows is ONE else held(out, "at", rest * inverse // _RECIPROCAL_SCALE)
            start, rest = start + at * step, rest - at * rows
        return Panel(self.buffer, held(out, "row", start), ZERO, self.depth_stride)

    def row_starts(self, out: Builder, numbers: Sequence[Index]) -> list[Index]:
        """Those past the last repeat it."""
        return [self.row(out, number).start for number in numbers]


def reciprocal(divisor: Index) -> Index:
    """In fixed point. It gives exact quotients where both numbers are at most `MOST_IN_A_BOX`."""
    return ceil_divide(_RECIPROCAL_SCALE, divisor)


@dataclass(frozen=True)
class Block:
    """Some rows or columns of an operand, over some of the depth."""

    value: Expr
    own: tuple[Axis, ...]
    span: Span
    depth: Depth
    depth_span: Span

    @property
    def terms(self) -> Index:
        return self.depth_span.length * self.depth.unit

    @property
    def runs_along_depth(self) -> bool:
        return runs_along_depth(self.value, self.own, (*self.depth.major, *self.depth.minor))

    def in_place(self, by_taps: bool = False) -> Panel | None:
        """If it is in memory already, at even steps along the depth."""
        value, (*others, summed), minor = self.value, self.depth.major, self.depth.minor
        if not (isinstance(value, Load) and value.mask is TRUE) or others:
            return None
        (offset,), buffer = value.index, memory_of(value.tensor)
        strides = {x: step for x in (summed, *minor, *self.own) if (step := offset.stride(x))}
        is_even = all(x.free.isdisjoint(strides) for x in strides.values())
        if len(strides) <= len(minor) + len(self.own) or not is_even or find(Indirect, offset):
            return None
        taps = total(strides[axis] * axis for axis in minor)
        start = substitute(offset - taps, {summed: self.depth_span.begin})
        step = strides[summed]
        if minor and not by_taps:
            step = strides[minor[-1]]
            if taps is not step * place_in(minor) or strides[summed] is not step * self.depth.unit:
                return None
            taps = ZERO
        if len(self.own) != 1:
            return UnevenRows(buffer, start, ZERO, step, ZERO, taps, self.own, self.span.begin)
        start = substitute(start, {self.own[0]: self.span.begin})
        return Panel(buffer, start, strides[self.own[0]], step, ZERO, taps)

    def as_matrix(self) -> Panel | None:
        """The same, if its rows are evenly spaced too."""
        return self.in_place() if len(self.own) == 1 else None


def runs_along_depth(value: Expr, own: Sequence[Axis], summed: Sequence[Axis]) -> bool:
    """Whether the operand's vectors are cheaper to load along the depth than along its own axes."""
    if not own or (across := _gap(value, own[-1])) >= _FAR:
        return True
    return min(_gap(value, axis) for axis in summed) < across


def _gap(value: Expr, axis: Axis) -> int:
    """How far apart the elements of a vector along the axis lie, in the operand's nearest load."""
    offsets = [access.index[0] for access in find(Load, value)]
    strides = (offset.stride(axis) for offset in offsets if axis in offset.free)
    gaps = [abs(x.constant) for x in strides if x and x.constant]
    return _FAR if (axis.extent.constant or _FAR) <= _SHORT_RUN else min(gaps, default=_FAR)
