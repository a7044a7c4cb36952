"""The windows along one dimension, from scans of blocks.

The sequence is cut into blocks as long as a window. Any window is then the end of one block and
the start of the next, and two scans give all of those (van Herk; Gil and Werman). Nothing is
subtracted, so an infinity, a NaN or a huge value reaches only the windows that hold it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Expr, at_least, cast, load, select, within
from aot.ir.index import ZERO, Index, maximum, minimum, unravel
from aot.ir.ops import Op
from aot.ir.reduce import Combiner, Reduce, Scan, Values, elementary
from aot.ir.tensor import Computed, make_axes, positions

Position = tuple[Index, ...]
Tensors = Sequence[Computed]

# Scans beat a direct reduction once a window is this many strides long.
_LONG_WINDOW = 24


@dataclass(frozen=True)
class Window:
    dim: int
    count: Index
    length: Index
    stride: int
    long_from: int = _LONG_WINDOW

    @property
    def span(self) -> Index:
        """The elements from the first window's start to the last one's end."""
        is_filled = minimum(self.count, 1) * minimum(self.length, 1)
        return is_filled * ((self.count - 1) * self.stride + self.length)

    @property
    def is_long(self) -> Index:
        """1 in a call that takes the scans, else 0. The other method's tensors are empty."""
        return minimum(self.length // (self.long_from * self.stride), 1)


def tensors_of(shape: Sequence[Index], at: Callable[[Position], Values]) -> Tensors:
    axes = make_axes("i", shape)
    return [Computed(x.dtype, tuple(shape), axes, x) for x in at(positions(axes))]


def _spliced(index: Position, dim: int, *new: Index) -> Position:
    return (*index[:dim], *new, *index[dim + 1 :])


def reduced(parts: Tensors, window: Window, how: Combiner) -> Tensors:
    if window.is_long is ZERO:
        return _directly(parts, window, how)
    shape = _spliced(parts[0].shape, window.dim, window.count)
    is_long = at_least(window.is_long, 1)
    scanned, direct = _by_scans(parts, window, how), _directly(parts, window, how)

    def either(index: Position) -> Values:
        pairs = zip(scanned(index, is_long), direct, strict=True)
        return tuple(select(is_long, x, load(tensor, index, ~is_long)) for x, tensor in pairs)

    return tensors_of(shape, either)


def _directly(parts: Tensors, window: Window, how: Combiner) -> Tensors:
    (inner,), dim = make_axes("r", [window.length]), window.dim

    def at(index: Position) -> Values:
        place = _spliced(index, dim, index[dim] * window.stride + inner)
        return Reduce((inner,), tuple(load(x, place) for x in parts), how).components

    return tensors_of(_spliced(parts[0].shape, dim, window.count * (1 - window.is_long)), at)


def _by_scans(parts: Tensors, window: Window, how: Combiner) -> Callable[[Position, Expr], Values]:
    dim, length = window.dim, window.length
    blocks = window.is_long * (window.span // maximum(length, 1) + 1)
    shape = _spliced(parts[0].shape, dim, blocks, length)
    # A scan adds one term after another, which in float32 would err more than a sum does.
    if how is elementary(Op.ADD, DType.float32):
        how = elementary(Op.ADD, DType.float64)

    def scans(source: Callable[[Index, Index], tuple[Index, Expr]]) -> Tensors:
        def at(index: Position) -> Values:
            place, is_wanted = source(index[dim] * length + index[dim + 1], index[dim + 1])
            is_wanted &= within(place, 0, window.span)
            position = (*index[:dim], place, *index[dim + 2 :])
            terms = (
                select(is_wanted, cast(load(x, position, is_wanted), nothing.dtype), nothing)
                for x, nothing in zip(parts, how.identity, strict=True)
            )
            return Scan((make_axes("i", shape)[dim + 1],), tuple(terms), how).components

        return tensors_of(shape, at)

    # What precedes each element in its block, and, in reverse, each element with what follows it.
    last = blocks * length - 1
    before = scans(lambda flat, in_block: (flat - 1, at_least(in_block, 1)))
    after = scans(lambda flat, _: (last - flat, TRUE))

    def read(tensors: Tensors, index: Position, flat: Index, mask: Expr) -> Values:
        position = _spliced(index, dim, *unravel(flat, (blocks, length)))
        return tuple(load(x, position, mask) for x in tensors)

    def combined(index: Position, mask: Expr) -> Values:
        start = index[dim] * window.stride
        both = how(
            read(after, index, last - start, mask), read(before, index, start + length, mask)
        )
        return tuple(cast(x, part.dtype) for x, part in zip(both, parts, strict=True))

    return combined
