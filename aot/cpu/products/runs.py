"""Several axes as one side of a matrix, and the runs in which a block of that lies in memory."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from aot.cpu.schedule.vectors import Span
from aot.ir.expr import at_least
from aot.ir.index import ONE, ZERO, Axis, Index, IndexLike, as_index, minimum, points_in, unravel
from aot.loops.builder import Builder


def held(out: Builder, prefix: str, index: IndexLike) -> Index:
    """The index in a variable, which a kernel that is scheduled within a task takes for a size."""
    index = as_index(index)
    return index if index.constant is not None else as_index(out.cursor(prefix, index))


def held_block(out: Builder, number: Index, length: IndexLike, extent: Index) -> Span:
    if extent.constant is not None and extent.constant <= (as_index(length).constant or 0):
        return Span(ZERO, extent)
    begin = held(out, "begin", number * length)
    return Span(begin, begin + held(out, "count", minimum(length, extent - begin)))


@dataclass(frozen=True)
class Run:
    """Points of a block that differ along the last axis alone."""

    # The leading axes' positions.
    fixed: Mapping[Axis, Index]
    along: Axis | None
    start: Index
    length: Index
    # Of its first point, within the block.
    offset: Index

    def over(self, name: str) -> tuple[tuple[Axis, ...], dict[Axis, Index], Index]:
        """Its own axes, every axis of the side in terms of those, and the place in the block."""
        if self.along is None:
            return (), {}, ZERO
        axes = () if self.length is ONE else (Axis(name, self.length),)
        step = as_index(axes[0]) if axes else ZERO
        return axes, {**self.fixed, self.along: self.start + step}, self.offset + step


@contextmanager
def runs(out: Builder, axes: Sequence[Axis], block: Span) -> Iterator[Run]:
    """A loop over the runs of a block of the axes' points, in row-major order."""
    if len(axes) < 2:
        yield Run({}, axes[0] if axes else None, block.begin, block.length, ZERO)
        return
    at = out.cursor("run", block.begin)
    with out.repeat_while(at_least(block.end - 1, at)):
        *leading, start = (held(out, "at", x) for x in unravel(at, [x.extent for x in axes]))
        length = held(out, "count", minimum(axes[-1].extent - start, block.end - at))
        yield Run(dict(zip(axes, leading, strict=False)), axes[-1], start, length, at - block.begin)
        out.move(at, at + length)


@dataclass(frozen=True)
class Depth:
    """The summed axes. Blocks divide the major ones, and take the minor ones whole."""

    major: tuple[Axis, ...]
    minor: tuple[Axis, ...]

    @staticmethod
    def of(axes: Sequence[Axis], most_minor: int) -> Depth:
        """The minor ones are a window's taps, or the codes that share a scale."""
        split = len(axes)
        while split > 1 and 0 < (points_in(axes[split - 1 :]).constant or 0) <= most_minor:
            split -= 1
        return Depth(tuple(axes[:split]), tuple(axes[split:]))

    @property
    def unit(self) -> int:
        """The terms at each point of the major axes."""
        return points_in(self.minor).constant or 1
