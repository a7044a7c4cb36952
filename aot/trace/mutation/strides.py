"""Where eager keeps a view's elements, given row-major arguments.

A result follows the layout of its operands, so `x.t() * 2` is column-major.
"""

from collections.abc import Sequence

from aot.ir.expr import Expr, all_of, at_least, same_index
from aot.ir.index import ONE, ZERO, Axis, Index, Indirect, product, ravel
from aot.ir.node import find, replace, substitute
from aot.trace.sizes.conditions import any_of
from aot.trace.sizes.path import Path
from aot.trace.tensors.maps import Position, Shape
from aot.trace.tensors.view import View


def in_memory(path: Path, view: View, index: Sequence[Axis | Index]) -> tuple[Position, Shape]:
    """An element's position, and the shape around it, from the slowest dimension to the fastest."""
    position = view.locate(index)
    if view.storage.layout is None:
        return position, view.storage.tensor.shape
    first, strides = view.storage.layout
    for extent in first.shape if first.rank > 1 else ():
        if path.example(extent) < 2 and extent.free.isdisjoint(path.unknowns):
            path.holds(at_least(extent, 2))  # the example does not show where this one goes
    order = sorted(range(first.rank), key=lambda dim: -strides[dim])
    position, _ = first.find(position)
    return tuple(position[dim] for dim in order), tuple(first.shape[dim] for dim in order)


def strides_of(path: Path, view: View) -> list[Index]:
    """That of a dimension with fewer than two elements means nothing."""
    axes = [Axis(f"i{dim}", extent + 2) for dim, extent in enumerate(view.shape)]
    offset = ravel(*in_memory(path, view, axes))
    offset = replace(offset, dict.fromkeys(find(Indirect, offset), ZERO))
    origin = dict.fromkeys(axes, ZERO)
    return [
        offset.stride(axis) or substitute(offset, origin | {axis: ONE}) - substitute(offset, origin)
        for axis in axes
    ]


def is_dense(path: Path, view: View, order: Sequence[int]) -> Expr:
    """Whether it has no gaps, with its dimensions in this order from the slowest to the fastest."""
    strides, shape = strides_of(path, view), view.shape
    packed = (
        any_of(
            same_index(strides[dim], product(shape[inner] for inner in order[at + 1 :])),
            same_index(shape[dim], 1),
        )
        for at, dim in enumerate(order)
    )
    return all_of(*packed)
