"""A block's lanes, and where in a kernel's domain each of them stands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from aot.cuda.nodes import ONE_BY_ONE, GlobalLoad
from aot.ir.expr import TRUE, Checked, Expr, Load, Tensor, all_of, at_least
from aot.ir.index import (
    ZERO,
    Axis,
    Index,
    IndexLike,
    axes_of,
    maximum,
    minimum,
    product,
    unravel,
)
from aot.ir.node import Node, substitute
from aot.loops.placement import Placement
from aot.loops.tiles import Lane, lane, lanes_of


def longest(axis: Axis) -> Index:
    """The extent, or that of the first and longest part if the axis was split."""
    return substitute(axis.extent, dict.fromkeys(axes_of(axis.extent), ZERO))


@dataclass(frozen=True)
class Cover:
    """Positions along some axes, and the lanes for which those are inside the domain."""

    positions: Mapping[Axis, Index]
    inside: Expr = TRUE
    # Whether a load along these axes spans the enclosing ones too, even if it is the same along
    # them. Triton would otherwise lay it out differently, and move it through shared memory.
    fills_tile: bool = False
    # The hint for the L2 cache on loads of these arrays.
    evictions: Mapping[Tensor, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Vectors:
    """Some lanes, in vectors of `size` elements."""

    count: int
    size: int
    # Each lane's vector, and its place in that.
    number: Index
    element: Index
    # The axis along which neighbouring lanes are neighbours in memory.
    contiguous: Index

    @staticmethod
    def along(name: str, count: int, size: int = 1) -> Vectors:
        element = lane("element", size)
        return Vectors(count, size, lane(name, count), element, element)

    @staticmethod
    def end_to_end(count: int, size: int) -> Vectors:
        """In one dimension of the tile, as a scan needs them."""
        at = lane("fast", count * size)
        return Vectors(count, size, at // size, at % size, at if size > 1 else ZERO)


@dataclass(frozen=True)
class Run:
    """Some axes, walked in row-major order as one."""

    axes: tuple[Axis, ...]
    extents: tuple[Index, ...]

    @property
    def length(self) -> Index:
        """How many places there are to walk. In a split run of several axes, some are outside."""
        return product(self._walked)

    @property
    def _walked(self) -> Sequence[Index]:
        return self.extents if len(self.axes) == 1 else [*map(longest, self.axes)]

    def aligned(self, vectors: Vectors, first: Index, guard: Index | None = None) -> Cover:
        """The vectors from number `first` on, where the last extent is a whole number of them.

        `guard` is the predicate's own copy of `first`.
        """
        at, guard = first + vectors.number, (guard or first) + vectors.number
        if not self.axes:
            return Cover({}, at_least(0, guard))
        *extents, last = self._walked
        shape = (*extents, last // vectors.size)

        def starts(flat: Index) -> tuple[Index, ...]:
            *leading, final = unravel(flat, shape)
            return (*leading, final * vectors.size)

        inside = at_least(product(shape) - 1, guard)
        for start, extent, most in zip(starts(guard), self.extents, self._walked, strict=True):
            inside &= at_least(extent - 1, start) if extent is not most else TRUE
        *leading, final = starts(at)
        return Cover(dict(zip(self.axes, (*leading, final + vectors.element), strict=True)), inside)

    def body(self, vectors: Vectors, first: Index, guard: Index, head: Index) -> Cover:
        """The same, of the whole vectors that follow the first `head` places."""
        place = head + (first + vectors.number) * vectors.size + vectors.element
        end = (guard + vectors.number + 1) * vectors.size
        return self._cover(place, at_least(self.length - head, end))

    def edge(self, vector: int, head: Index) -> Cover:
        """The places before and after the body's."""
        at = lane("edge", vector if head is ZERO else 2 * vector)
        body = maximum(self.length - head, 0) // vector * vector
        place = at + body * minimum(maximum(at - head + 1, 0), 1)
        return self._cover(place, at_least(self.length - 1, place))

    def clamped(self, place: Index) -> Cover:
        """The point at that place, or the last one for a place past it."""
        return self._cover(minimum(place, self.length - 1), TRUE)

    def _cover(self, place: IndexLike, inside: Expr) -> Cover:
        return Cover(dict(zip(self.axes, unravel(place, self.extents), strict=True)), inside)


class Tile(Placement):
    """Turns a kernel's values into those of a block's lanes, masked outside the domain."""

    def __init__(self, *covers: Cover, known: Mapping[Any, Node] | None = None) -> None:
        self._covers, self._known = covers, dict(known or {})
        positions = {axis: at for cover in covers for axis, at in cover.positions.items()}
        super().__init__({**positions, **self._known})

    def covering(self, cover: Cover) -> Tile:
        return Tile(*self._covers, cover, known=self._known)

    def knowing(self, values: Mapping[Any, Node]) -> Tile:
        """With what stands for some values, such as the results of reductions."""
        return Tile(*self._covers, known={**self._known, **values})

    def within(self, known: Mapping[Any, Node], guards: Mapping[Axis, Expr] | None = None) -> Tile:
        assert not guards, "covers guard a tile"
        return self.knowing(known)

    @property
    def inside(self) -> Expr:
        return all_of(*(cover.inside for cover in self._covers))

    @property
    def innermost(self) -> Expr:
        return self._covers[-1].inside

    @property
    def lanes(self) -> tuple[Lane, ...]:
        positions = (at for cover in self._covers for at in cover.positions.values())
        return lanes_of(self.inside, *positions)

    def run(self, axes: Sequence[Axis]) -> Run:
        return Run(tuple(axes), tuple(self(axis.extent) for axis in axes))

    def _guarded(self, original: Node, node: Node) -> Node:
        if type(node) is not type(original) or not isinstance(node, Load | Checked):
            return node

        def is_spanned(cover: Cover) -> bool:
            # A reduction that is the same for every row still has no value in an idle one.
            lanes = lanes_of(cover.inside)
            by_lanes = bool(lanes) and node.free.issuperset(lanes)
            return by_lanes or not original.free.isdisjoint(cover.positions)

        # Masked only along its own axes, so that it keeps its smaller shape.
        spanned = list(filter(is_spanned, self._covers))
        fills_tile = any(cover.fills_tile for cover in spanned)
        inside = self.inside if fills_tile else all_of(*(cover.inside for cover in spanned))
        if isinstance(node, Checked):
            return node.unless(~inside)
        eviction = self._covers[-1].evictions.get(node.tensor, "") if self._covers else ""
        return GlobalLoad.build(*node.fields[:3], node.mask & inside, ONE_BY_ONE, eviction)


def run_of(axes: Sequence[Axis]) -> Run:
    """For axes whose extents depend on no other axis."""
    return Run(tuple(axes), tuple(axis.extent for axis in axes))
