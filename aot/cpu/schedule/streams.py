"""The accesses that run through memory only once, and so are worth prefetching."""

from collections.abc import Mapping, Sequence

from aot.ir.expr import Load
from aot.ir.index import ONE, ZERO, Axis, Index, total
from aot.ir.kernel import Kernel, Store
from aot.ir.node import Node, walk
from aot.ir.reduce import Component, Reduce
from aot.loops.placement import Placement
from aot.loops.tiles import Scratch, memory_of

_MOST_IN_AN_ARRAY = 4
_TALLEST_STENCIL = 8


def leading_streams(
    roots: Sequence[Node], kernel: Kernel, vector: Axis, near: int
) -> list[Load | Store]:
    """Of a stencil's taps, which are under `near` elements apart, only the first at each line."""

    def inside(node: Node) -> Sequence[Node]:
        return (
            () if isinstance(node, Component) and isinstance(node.fold, Reduce) else node.children
        )

    leaders: dict[Node, list[Load | Store]] = {}
    for access in walk(*roots, into=inside):
        if not isinstance(access, Load | Store) or isinstance(memory_of(access.tensor), Scratch):
            continue
        (offset,) = access.index
        if offset.stride(vector) is not ONE or not offset.free.issuperset(kernel.outer):
            continue
        streams = leaders.setdefault(access.tensor, [])
        for at, leader in enumerate(streams):
            if (lead := _lead(offset, leader.index[0], kernel.outer)) and abs(lead[1]) < near:
                streams[at] = access if lead > (0, 0) else leader
                break
        else:
            streams.append(access)
    return [x for streams in leaders.values() for x in streams[-_MOST_IN_AN_ARRAY:]]


def _lead(offset: Index, other: Index, axes: Sequence[Axis]) -> tuple[int, int] | None:
    """By how many rows and elements it is ahead of the other, if those are constants."""
    gap = offset - other
    if gap.constant is not None:
        return 0, gap.constant
    for pitch in (x for x in map(offset.stride, axes) if x and x.constant is None):
        for rows in range(-_TALLEST_STENCIL, _TALLEST_STENCIL + 1):
            if (rest := (gap - pitch * rows).constant) is not None:
                return rows, rest
    return None


def distance(offset: Index, place: Placement, moved: Mapping[Axis, Index]) -> Index:
    """For a hint: what the offset gains when some axes move so far."""
    return total(place(offset.stride(axis) or ZERO) * by for axis, by in moved.items())
