"""Moves the channels of the images between a model's layers to the last dimension.

A convolution on packed weights has its lanes along the channels, so it then transposes neither its
image nor its results. The pooling and the pointwise work between two such layers follow suit.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TypeVar

from aot.cpu.products.variants import on_constant_weights
from aot.cpu.target import Target
from aot.fuse.products.sides import product_of
from aot.ir.control.recurrence import recurrence_of
from aot.ir.derived import derive, is_constant
from aot.ir.expr import Expr, Load, Tensor, load
from aot.ir.index import ONE, Atom, Axis, Index
from aot.ir.kernel import Kernel, Plan, Store
from aot.ir.node import Node, find, rewrite
from aot.ir.reduce import Contract, Scan
from aot.ir.tensor import Buffer, Role, compute, temporary
from aot.passes.address import addressed
from aot.passes.reindex import rename
from aot.passes.stand_ins import with_stand_ins

T = TypeVar("T")
# Fewer channels would leave lanes idle.
_FEWEST_CHANNELS = 16


def with_channels_last(plan: Plan, target: Target, fixed: Collection[int]) -> Plan:
    """The steps keep their positions. Those at `fixed`, and their arrays, stay as they are."""

    @functools.cache
    def is_layer(kernel: Kernel) -> bool:
        images = {x for x in (*kernel.reads, *kernel.writes) if _is_image(x)}
        product = product_of(addressed(_moved(kernel, images, True), plan, dense=False))
        return bool(product and on_constant_weights(product, target))

    layers, others, images = [], [], {x for x in plan.temporaries if _is_image(x)}
    for at, step in enumerate(plan.steps):
        if not isinstance(step, Kernel) or at in fixed or not _channel_of(step):
            images -= {*step.reads, *step.writes}
        elif not find(Contract, step):
            others.append(step)
        elif is_layer(with_stand_ins([step]).kernels[0]):
            layers.append(step)
        else:
            images -= {*step.reads, *step.writes}
    for kernel in (*layers, *others):
        channels = (_channel_of(kernel), *(kernel.inner[:1] if kernel in layers else ()))
        accesses = (x for x in kernel.accesses if x.tensor in images)
        images -= {x.tensor for x in accesses if _channel_at(x) not in channels}
    groups = _joined([{x.tensor for x in _over_pixels(kernel)} for kernel in others])
    images.difference_update(*(x for x in groups if not x <= images))
    wanted: set[Tensor] = {*images.intersection(x for y in layers for x in (*y.reads, *y.writes))}
    wanted.update(*(x for x in groups if x & wanted))
    steps = (
        _moved(x, wanted, x in layers)
        if isinstance(x, Kernel) and wanted & {*x.reads, *x.writes}
        else x
        for x in plan.steps
    )
    return replace(plan, steps=tuple(steps))


def _channel_dim(array: Tensor) -> int:
    """The first after the batch that has several elements. A convolution's groups lie between."""
    return next((dim for dim, n in enumerate(array.shape) if dim and n is not ONE), 0)


def _is_image(buffer: Buffer) -> bool:
    if buffer.role is not Role.TEMPORARY or not (dim := _channel_dim(buffer)):
        return False
    channels, *pixels = buffer.shape[dim:]
    return (channels.constant or 0) >= _FEWEST_CHANNELS and any(n is not ONE for n in pixels)


def _channel_at(access: Load | Store) -> Atom | None:
    return access.index[_channel_dim(access.tensor)].atom if access.index else None


def _channel_of(kernel: Kernel) -> Axis | None:
    """The outer axis along the channels of all that it writes, if the order is free."""
    found = {_channel_at(x) for x in kernel.stores}
    is_free = kernel.writes_once(*kernel.stores) and not (
        find(Scan, kernel) or recurrence_of(kernel)
    )
    is_even = all(x.extent.free.isdisjoint(kernel.outer) for x in (*kernel.outer, *kernel.inner))
    return next((x for x in kernel.outer if found == {x} and is_free and is_even), None)


def _over_pixels(kernel: Kernel) -> list[Load | Store]:
    """The accesses that lanes along the channels would gather, unless their channels were last."""
    channel = _channel_of(kernel)
    return [
        x
        for x in kernel.accesses
        if _is_before_others(channel, x.index) and not is_constant(x.tensor)
    ]


def _is_before_others(axis: Axis | None, index: Sequence[Index]) -> bool:
    dims = [dim for dim, at in enumerate(index) if axis in at.free]
    return bool(dims) and any(at.constant != 0 for at in index[dims[0] + 1 :])


def _joined(sets: Sequence[set[Tensor]]) -> list[set[Tensor]]:
    """With those that overlap made one."""
    groups: list[set[Tensor]] = []
    for new in sets:
        apart = [x for x in groups if x.isdisjoint(new)]
        groups = [*apart, new.union(*(x for x in groups if x & new))]
    return groups


def _moved(kernel: Kernel, images: Collection[Tensor], is_layer: bool) -> Kernel:
    channel = _channel_of(kernel)

    def moved(node: Node) -> Node:
        if not isinstance(node, Load | Store) or not isinstance(array := node.tensor, Buffer):
            return node
        if array in images:
            dim = _channel_dim(array)
            new = temporary(array.dtype, array.name, *_to_end(array.shape, dim))
        elif not is_layer and is_constant(array) and _is_before_others(channel, node.index):
            dim = next(dim for dim, at in enumerate(node.index) if channel in at.free)
            new = _transposed(array, dim)
        else:
            return node
        if isinstance(node, Load):
            return load(new, _to_end(node.index, dim), node.mask)
        return node.build(new, node.axes, _to_end(node.index, dim), *node.fields[3:])

    follows = not is_layer or any(x in images for x in kernel.writes)
    outer = sorted(kernel.outer, key=lambda axis: follows and axis is channel)
    return rename(rewrite(kernel, moved), outer, kernel.inner)


def _transposed(constant: Buffer, dim: int) -> Buffer:
    def element(at: tuple[Index, ...]) -> Expr:
        return load(constant, (*at[:dim], at[-1], *at[dim:-1]))

    return derive(compute(_to_end(constant.shape, dim), element))


def _to_end(items: Sequence[T], dim: int) -> tuple[T, ...]:
    return *items[:dim], *items[dim + 1 :], items[dim]
