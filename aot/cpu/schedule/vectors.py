"""The loop whose trips take vectors: several at once in the middle, and masked ones at the ends."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from aot.cpu.nodes import VECTOR, FirstLanes, Vectors
from aot.cpu.schedule.stretches import unmasked_stretches
from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, TRUE, Expr, NonNegative, at_least
from aot.ir.index import ZERO, Axis, Index, IndexLike, as_index, axes_of, minimum
from aot.ir.node import Node, substitute
from aot.loops.builder import Builder
from aot.loops.placement import Placement
from aot.loops.statements import Break
from aot.loops.tiles import Lane, lane, lanes_of


@dataclass(frozen=True)
class Width:
    lanes: int
    # The size of the elements that fill one register at that many lanes.
    lane_bytes: int
    # How many vectors a whole trip takes.
    copies: int = 1
    # Whether they take even and odd elements in turn.
    alternate: bool = False
    # Whether every trip is a masked one, which saves a body.
    is_masked: bool = False

    @property
    def lane(self) -> Lane:
        return Lane(VECTOR, as_index(self.lanes))

    @property
    def span(self) -> int:
        return self.lanes * self.copies

    @property
    def single(self) -> Width:
        return replace(self, copies=1, alternate=False)

    @property
    def tile(self) -> tuple[Lane, ...]:
        """The lanes of a whole trip, with the register's own last."""
        return (*lanes_of(self.slot - self.lane), self.lane)

    @property
    def slot(self) -> Index:
        """Each lane's place if the vectors are laid end to end."""
        if not self.alternate:
            return lane("copy", self.copies) * self.lanes + self.lane
        return (lane("copy", self.copies // 2) * 2 + lane("odd", 2)) * self.lanes + self.lane

    @property
    def element(self) -> Index:
        """Each lane's element, from the start of the trip."""
        if not self.alternate:
            return self.slot
        return (lane("copy", self.copies // 2) * self.lanes + self.lane) * 2 + lane("odd", 2)

    def block(self, out: Builder) -> AbstractContextManager[None]:
        return out.nested(lambda body: [Vectors(body, self.lanes, self.lane_bytes)])


@dataclass(frozen=True)
class Span:
    """The positions [begin, end) of an axis."""

    begin: Index
    end: Index
    # Whether it may start or stop short of a block's ends.
    is_trimmed: bool = False

    @staticmethod
    def block(number: IndexLike, length: IndexLike, extent: Index) -> Span:
        begin = as_index(number) * length
        return Span(begin, minimum(begin + length, extent))

    @property
    def length(self) -> Index:
        return self.end - self.begin

    def after(self, start: Index) -> Span:
        return replace(self, begin=start + self.begin, end=start + self.end)


@dataclass(frozen=True)
class Trip:
    """One trip of a vector loop. Its width is `single` if it is a masked one."""

    place: Placement
    width: Width
    start: Index
    active: Expr = TRUE

    def knowing(self, known: Mapping[Any, Node]) -> Trip:
        return replace(self, place=self.place.within(known))


def vector_loop(
    out: Builder,
    place: Placement,
    axis: Axis,
    span: Span,
    width: Width,
    roots: Sequence[Node] = (),
    may_repeat: bool = False,
) -> Iterator[Trip]:
    """Yields once for each body of the loop. The masks of the roots' loads go where they can.

    If elements `may_repeat`, the last whole trip moves back in place of several masked ones.
    """
    at = out.cursor("at", span.begin)

    def whole_trips(bounds: Sequence[NonNegative], has_tail: bool = True) -> Iterator[Trip]:
        """A bound that rises along the axis is tested once, and the others give the last start."""
        last, has_begun = span.end - width.span, TRUE
        for bound in bounds:
            rise = (bound.index.stride(axis) or ZERO).constant or 0
            at_zero = place(substitute(bound.index, {axis: ZERO}))
            if rise < 0:
                last = minimum(last, at_zero // -rise - (width.span - 1))
            else:
                has_begun &= at_least(at_zero + at * rise, 0)
        fits, moves_back = at_least(last, at), may_repeat and has_tail and width.copies > 1
        with out.only_if(has_begun), out.repeat_while(fits) if moves_back else nullcontext():
            with out.repeat_while(fits):
                yield Trip(place.assuming(bounds).within({axis: at + width.element}), width, at + 0)
                out.move(at, at + width.span)
            with out.only_if(
                at_least(last + width.span - width.lanes, at) if moves_back else FALSE
            ):
                out.move(at, last)

    # A kept row is in the order of its trips, so alternating ones must be the same in every pass.
    is_plain = width.alternate or width.is_masked
    stretches = [] if is_plain else _testable_stretches(roots, axis, place)
    if not (stretches or width.is_masked):
        extent = None if span.is_trimmed else axis.extent.constant
        has_tail = extent is None or extent % width.span > 0
        yield from whole_trips((), has_tail)
        if not has_tail:
            return
    with out.repeat_while(at_least(span.end - 1, at)):
        for bounds in stretches:
            yield from whole_trips(bounds)
        with out.only_if(at_least(at, span.end) if stretches else FALSE):
            out.add(Break())
        active = FirstLanes(DType.bool, width.lane, minimum(span.end - at, width.lanes))
        masked = place.within({axis: at + width.lane}, {axis: active})
        yield Trip(masked, width.single, at + 0, active)
        out.move(at, at + width.lanes)


def _testable_stretches(
    roots: Sequence[Node], axis: Axis, place: Placement
) -> list[tuple[NonNegative, ...]]:
    def is_testable(bound: NonNegative) -> bool:
        return all(x is axis or x in place for x in axes_of(bound))

    stretches = (tuple(filter(is_testable, x)) for x in unmasked_stretches(roots, axis))
    return list(dict.fromkeys(filter(None, stretches)))
