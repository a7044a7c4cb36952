"""Index maps: how the positions of a view lie in what it views."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from aot.errors import AuthorError
from aot.ir.expr import TRUE, Expr, all_of, at_least, same_index, within
from aot.ir.index import ONE, ZERO, Index, IndexLike, Indirect, as_index, product, ravel, unravel
from aot.trace.refusal import refuse
from aot.trace.sizes.path import Path

Position: TypeAlias = tuple[Index, ...]
Shape: TypeAlias = tuple[Index, ...]


@dataclass(frozen=True)
class IndexMap:
    """By itself, it leaves each position as it is."""

    @property
    def has_inverse(self) -> bool:
        return True

    def source(self, index: Position) -> Position:
        return index

    def inverse(self, index: Position) -> tuple[Position, Expr]:
        """Where an element is in the view, and whether it is. Only a write needs this."""
        return index, TRUE


@dataclass(frozen=True)
class Permuted(IndexMap):
    order: tuple[int, ...]

    def source(self, index: Position) -> Position:
        return tuple(index[self.order.index(dim)] for dim in range(len(index)))

    def inverse(self, index: Position) -> tuple[Position, Expr]:
        return tuple(index[dim] for dim in self.order), TRUE


@dataclass(frozen=True)
class Unsqueezed(IndexMap):
    dims: tuple[int, ...]

    def source(self, index: Position) -> Position:
        return dropped(index, self.dims)

    def inverse(self, index: Position) -> tuple[Position, Expr]:
        return widened(index, self.dims, ZERO), TRUE


@dataclass(frozen=True)
class Squeezed(IndexMap):
    dims: tuple[int, ...]

    def source(self, index: Position) -> Position:
        return widened(index, self.dims, ZERO)

    def inverse(self, index: Position) -> tuple[Position, Expr]:
        return dropped(index, self.dims), TRUE


@dataclass(frozen=True)
class Reshaped(IndexMap):
    # Runs of dimensions that have the same number of elements, before and after.
    groups: tuple[tuple[Shape, Shape], ...]

    def source(self, index: Position) -> Position:
        return _regrouped(index, [(new, old) for old, new in self.groups])

    def inverse(self, index: Position) -> tuple[Position, Expr]:
        return _regrouped(index, self.groups), TRUE


def _regrouped(index: Position, groups: Sequence[tuple[Shape, Shape]]) -> Position:
    converted: Position = ()
    for have, want in groups:
        part, index = index[: len(have)], index[len(have) :]
        wide = [dim for dim, extent in enumerate(want) if extent is not ONE]
        found = iter(unravel(ravel(part, have), [want[dim] for dim in wide]))
        converted += tuple(next(found) if dim in wide else ZERO for dim in range(len(want)))
    return converted


@dataclass(frozen=True)
class Sliced(IndexMap):
    dim: int
    start: Index
    length: Index
    stride: Index

    def source(self, index: Position) -> Position:
        return spliced(index, self.dim, index[self.dim] * self.stride + self.start)

    def inverse(self, index: Position) -> tuple[Position, Expr]:
        offset = index[self.dim] - self.start
        inside = within(offset, 0, self.length * self.stride) & same_index(offset % self.stride, 0)
        return spliced(index, self.dim, offset // self.stride), inside


@dataclass(frozen=True)
class Selected(IndexMap):
    dim: int
    place: Index

    @property
    def has_inverse(self) -> bool:
        """Not at a place that comes from data, so that a write there is an indexed one."""
        return not isinstance(self.place.atom, Indirect)

    def source(self, index: Position) -> Position:
        return inserted(index, self.dim, self.place)

    def inverse(self, index: Position) -> tuple[Position, Expr]:
        return spliced(index, self.dim), same_index(index[self.dim], self.place)


@dataclass(frozen=True)
class Diagonal(IndexMap):
    dims: tuple[int, int]
    # Where it starts along each.
    starts: tuple[Index, Index]

    def source(self, index: Position) -> Position:
        place = {dim: index[-1] + start for dim, start in zip(self.dims, self.starts, strict=True)}
        rest = iter(index)
        return tuple(place[dim] if dim in place else next(rest) for dim in range(len(index) + 1))

    def inverse(self, index: Position) -> tuple[Position, Expr]:
        row, column = (index[dim] - at for dim, at in zip(self.dims, self.starts, strict=True))
        return (*dropped(index, self.dims), row), all_of(same_index(row, column), at_least(row, 0))


@dataclass(frozen=True)
class Expanded(IndexMap):
    shape: Shape
    # For each dimension of the source, whether its one element is repeated.
    repeats: tuple[bool, ...]
    path: Path = field(repr=False)

    def source(self, index: Position) -> Position:
        own = index[len(index) - len(self.repeats) :]
        return tuple(ZERO if r else at for at, r in zip(own, self.repeats, strict=True))

    def inverse(self, index: Position) -> tuple[Position, Expr]:
        added = len(self.shape) - len(self.repeats)
        spread = zip(self.shape, (True,) * added + self.repeats, strict=True)
        copies = product(extent for extent, is_repeated in spread if is_repeated)
        if not self.path.holds(at_least(1, copies)):
            raise _overlapping_write("an expanded tensor", "Write into a clone.")
        return (*[ZERO] * added, *index), at_least(copies, 1)


@dataclass(frozen=True)
class Unfolded(IndexMap):
    dim: int
    count: Index
    size: Index
    stride: Index
    path: Path = field(repr=False)

    def source(self, index: Position) -> Position:
        return spliced(index[:-1], self.dim, index[self.dim] * self.stride + index[-1])

    def inverse(self, index: Position) -> tuple[Position, Expr]:
        if not self.path.holds(at_least(self.stride, self.size)):
            way_out = "Add them up with F.fold or index_add_, or write into a clone."
            raise _overlapping_write("windows that overlap", way_out)
        which, offset = index[self.dim] // self.stride, index[self.dim] % self.stride
        inside = at_least(self.count - 1, which) & at_least(self.size - 1, offset)
        return (*spliced(index, self.dim, which), offset), inside


def _overlapping_write(target: str, way_out: str) -> AuthorError:
    return refuse(f"this writes into {target}, where several elements share their memory", way_out)


def spliced(index: Sequence[IndexLike], dim: int, *new: IndexLike) -> Position:
    """The index, or shape, with other entries in place of one."""
    return tuple(map(as_index, (*index[:dim], *new, *index[dim + 1 :])))


def inserted(index: Sequence[IndexLike], dim: int, *new: IndexLike) -> Position:
    return tuple(map(as_index, (*index[:dim], *new, *index[dim:])))


def dropped(index: Position, dims: Sequence[int]) -> Position:
    return tuple(at for dim, at in enumerate(index) if dim not in dims)


def widened(index: Position, dims: Sequence[int], filler: Index) -> Position:
    """With the filler at these places of the result."""
    rest = iter(index)
    return tuple(filler if dim in dims else next(rest) for dim in range(len(index) + len(dims)))
