"""Changes to a kernel's loops that leave its effect the same."""

from collections.abc import Mapping, Sequence
from itertools import count, pairwise

from aot.ir.control.recurrence import recurrence_of
from aot.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    IndexLike,
    Quotient,
    as_index,
    exact_quotient,
    is_nonnegative,
)
from aot.ir.kernel import Kernel, Store
from aot.ir.node import Node, find, substitute, walk
from aot.ir.reduce import Fold, Scan
from aot.ir.tensor import make_axes, positions


def reindex(
    kernel: Kernel,
    values: Mapping[Axis, IndexLike],
    outer: Sequence[Axis],
    inner: Sequence[Axis],
) -> Kernel:
    """The kernel over new axes, given the old ones in terms of them.

    If the kernel has no inner domain yet, its stores move into the new one.
    """
    new: dict[Node, Node] = {axis: as_index(value) for axis, value in values.items()}
    for node in walk(*kernel.stores, into=lambda node: () if node in values else node.children):
        if isinstance(node, Fold):
            operands = tuple(new[operand] for operand in node.operands)
            new[node] = node.build(tuple(inner), operands, node.combiner)
        elif isinstance(node, Store):
            axes = tuple(inner) if node.axes or not kernel.inner else ()
            index = tuple(new[at] for at in node.index)
            fields = (node.buffer, axes, index, new[node.value], new[node.mask], node.combine)
            new[node] = node.build(*fields, tuple(new[axis] for axis in node.parallel))
        elif node not in values:
            new[node] = node.with_children(new)
    stores = (new[store] for store in kernel.stores)
    return Kernel(tuple(outer), tuple(store for store in stores if isinstance(store, Store)))


def rename(kernel: Kernel, outer: Sequence[Axis], inner: Sequence[Axis]) -> Kernel:
    """Order the kernel's axes as given, under the names that all kernels share."""
    new_outer = make_axes("o", [axis.extent for axis in outer])
    new_inner = make_axes("r", [axis.extent for axis in inner])
    values = dict(zip((*outer, *inner), (*new_outer, *new_inner), strict=True))
    return reindex(kernel, values, new_outer, new_inner)


def replace_axis(kernel: Kernel, axis: Axis, value: IndexLike, *parts: Axis) -> Kernel:
    """Loop over the parts in the place of an axis, which is `value` in terms of them."""

    def swapped(axes: Sequence[Axis]) -> list[Axis]:
        return [new for old in axes for new in (parts if old is axis else (old,))]

    return reindex(kernel, {axis: value}, swapped(kernel.outer), swapped(kernel.inner))


def split_axes(kernel: Kernel) -> Kernel:
    """Split each axis that is divided by a factor of its extent, so that the division goes."""
    for fresh in count():
        if not (found := _divided_axis(kernel)):
            break
        axis, low_extent, high_extent = found
        high, low = Axis(f"high{fresh}", high_extent), Axis(f"low{fresh}", low_extent)
        kernel = replace_axis(kernel, axis, high * low_extent + low, high, low)
    return rename(kernel, kernel.outer, kernel.inner)


def _divided_axis(kernel: Kernel) -> tuple[Axis, Index, Index] | None:
    is_ordered = find(Scan, kernel) or recurrence_of(kernel)
    axes = kernel.outer if is_ordered else (*kernel.outer, *kernel.inner)
    for quotient in find(Quotient, kernel):
        for axis in axes:
            step = quotient.dividend.stride(axis)
            if step is None or step is ZERO:
                continue
            low = exact_quotient(quotient.divisor, step if is_nonnegative(step) else -step)
            high = exact_quotient(axis.extent, low) if low else None
            if low and high and ONE not in (low, high) and is_nonnegative(low):
                return axis, low, high
    return None


def merge_axes(kernel: Kernel) -> Kernel:
    """Join neighbouring axes that every index walks as one."""
    while pair := _joinable_axes(kernel):
        high, low = pair
        joined = Axis(low.name, high.extent * low.extent)
        outer, inner = (
            [joined if axis is low else axis for axis in axes if axis is not high]
            for axes in (kernel.outer, kernel.inner)
        )
        kernel = reindex(kernel, {high: 0, low: joined}, outer, inner)
    return rename(kernel, kernel.outer, kernel.inner)


def _joinable_axes(kernel: Kernel) -> tuple[Axis, Axis] | None:
    def walks_as_one(index: Index, high: Axis, low: Axis) -> bool:
        by_high, by_low = index.linear_in(high), index.linear_in(low)
        return bool(by_high and by_low and by_high[0] is by_low[0] * low.extent)

    indices = find(Index, kernel)
    for high, low in (*pairwise(kernel.outer), *pairwise(kernel.inner)):
        is_alike = all(x.is_parallel(high) == x.is_parallel(low) for x in kernel.stores)
        if is_alike and all(walks_as_one(index, high, low) for index in indices):
            return high, low
    return None


def unroll_axis(kernel: Kernel, axis: Axis) -> Kernel:
    """Write out an outer axis of constant extent, as that many copies of the stores."""
    assert axis.extent.constant is not None
    copies = [replace_axis(kernel, axis, at) for at in range(axis.extent.constant)]
    return Kernel(copies[0].outer, tuple(store for copy in copies for store in copy.stores))


def store_kernel(store: Store, outer: Sequence[Axis]) -> Kernel:
    """A kernel of one store, whose domain is the outer axes and the store's own."""
    kept = tuple(axis for axis in outer if axis.extent is not ONE)
    store = substitute(store, dict(zip(outer, positions(outer), strict=True)))
    return split_axes(Kernel(kept, (store,)))
