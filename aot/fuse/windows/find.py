"""Finds sliding windows by the structure of a reduction, however the author spelled it."""

from dataclasses import replace
from typing import Any

from aot.fuse.windows.blocks import Position, Window, reduced, tensors_of
from aot.ir.expr import Checked, Expr
from aot.ir.index import ONE, ZERO, Axis, Index, as_index
from aot.ir.node import Node, find, substitute
from aot.ir.reduce import Component, Reduce
from aot.ir.tensor import Computed, Program


def with_windows_scanned(program: Program) -> Program:
    new: dict[Node, Any] = {}
    for node in program.nodes():
        new[node] = node.with_fields(new)
        if isinstance(node, Computed):
            new[node] = _scanned(new[node])
    return replace(program, outputs={out: new[x] for out, x in program.outputs.items()})


def _scanned(tensor: Computed) -> Computed:
    if not (isinstance(body := tensor.body, Component) and type(fold := body.fold) is Reduce):
        return tensor
    windows = {axis: found for axis in fold.axes if (found := _window(tensor, fold, axis))}
    is_separable = len({x.dim for x in windows.values()}) == len(fold.axes)
    if not is_separable or all(x.is_long is ZERO for x in windows.values()) or find(Checked, fold):
        return tensor
    shape = list(tensor.shape)
    for window in windows.values():
        shape[window.dim] = window.span

    def element(term: Expr, index: Position) -> Expr:
        values: dict[Axis, Index] = dict(zip(tensor.axes, index, strict=True))
        for axis, window in windows.items():
            values |= {tensor.axes[window.dim]: ZERO, axis: index[window.dim]}
        return substitute(term, values)

    parts = tensors_of(shape, lambda index: tuple(element(x, index) for x in fold.operands))
    for window in windows.values():
        parts = reduced(parts, window, fold.combiner)
    return parts[body.position]


def _window(tensor: Computed, fold: Reduce, inner: Axis) -> Window | None:
    """If the terms depend on this axis and an outer one only through `outer * stride + inner`."""
    for index in find(Index, *fold.operands):
        for dim, outer in enumerate(tensor.axes):
            slope = index.stride(outer) if index.stride(inner) is ONE else None
            if slope is None or (stride := slope.constant or 0) < 1:
                continue
            window = Window(dim, outer.extent, inner.extent, stride)
            place = Axis("place", window.span)
            there, back = {outer: ZERO, inner: as_index(place)}, {place: outer * stride + inner}
            if all(substitute(substitute(x, there), back) is x for x in fold.operands):
                return window
    return None
