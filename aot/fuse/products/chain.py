"""Finds chains: a product and the kernels that consume it row by row, as in attention."""

from collections.abc import Mapping, Sequence, Set

from aot.fuse.hazards import depends
from aot.fuse.products.sides import Product, product_of
from aot.ir.control.recurrence import recurrence_of
from aot.ir.control.steps import Control
from aot.ir.expr import Load
from aot.ir.index import (
    Axis,
    Index,
    axes_of,
    exact_quotient,
    is_nonnegative,
    place_in,
    points_in,
    ravel,
)
from aot.ir.index import product as product_of_sizes
from aot.ir.kernel import Chain, Kernel, Step, Store
from aot.ir.node import find
from aot.ir.reduce import Contract
from aot.ir.tensor import Buffer, Role, make_axes
from aot.passes.reindex import reindex

_MOST_KERNELS = 8
# A product with more columns, or an unknown number, is not taken for a network's hidden layer.
_WIDEST_LAYER = 4096
# How many steps may stand among a chain's kernels before they are moved in front of it.
_LOOK_AHEAD = 24


def gather_chains(given: Sequence[Step]) -> tuple[list[Step], list[Chain]]:
    """The steps, reordered so that each chain's kernels follow one another."""
    users: dict[Buffer, set[Step]] = {}
    for step in given:
        for buffer in (*step.reads, *step.writes):
            users.setdefault(buffer, set()).add(step)
    steps, chains, at = list(given), [], 0
    while at < len(steps):
        if found := _chain_from(steps[at : at + _LOOK_AHEAD], users):
            before, members, private = found
            steps[at : at + len(before) + len(members)] = [*before, *members]
            at += len(before)
            rows = next(iter(members.values())).outer[:-1]
            chains.append(Chain(at, rows, tuple(members.values()), private))
        at += len(found[1]) if found else 1
    return steps, chains


def offset_in_row(access: Load | Store, rows: Sequence[Axis]) -> tuple[Index, Index] | None:
    """The offset from the start of the row's own part of a temporary, and that part's size."""
    shape = access.tensor.shape
    if not (size := exact_quotient(product_of_sizes(shape), points_in(rows))):
        return None
    offset = ravel(access.index, shape) - place_in(rows) * size
    is_inside = is_nonnegative(offset) and is_nonnegative(size - 1 - offset)
    return (offset, size) if is_inside else None


def _chain_from(
    steps: Sequence[Step], users: Mapping[Buffer, set[Step]]
) -> tuple[list[Step], dict[Step, Kernel], frozenset[Buffer]] | None:
    """The steps that go in front, each member with its form in the chain, and what is private."""
    first = steps[0]
    if not (isinstance(first, Kernel) and find(Contract, first) and (product := product_of(first))):
        return None
    if product.columns != first.outer[-1:] or not product.rows:
        return None
    rows = make_axes("row", [axis.extent for axis in first.outer[:-1]])
    members: dict[Step, Kernel] = {first: _over_rows(first, rows, [(x,) for x in rows])}
    before: list[Step] = []
    # What holds a value for each column. The chain ends when all of that is consumed.
    wide = set(first.writes)
    for step in steps[1:]:
        if isinstance(step, Control):
            return None
        if not any(depends(step, member) for member in members):
            before.append(step)
            continue
        aligned = _aligned(step, rows, list(members.values()))
        if not aligned or len(members) == _MOST_KERNELS:
            return None
        members[step] = aligned
        if not find(Contract, aligned):
            wide.update(x.buffer for x in aligned.stores if {*axes_of(*x.index)} - {*rows})
        if any(buffer.role is not Role.TEMPORARY for buffer in wide):
            return None
        if all(members.keys() >= users[buffer] for buffer in wide):
            break
    else:
        return None
    kernels = list(members.values())
    written = [x for kernel in kernels for x in kernel.writes]
    private = {x for x in written if x.role is Role.TEMPORARY and members.keys() >= users[x]}
    if _are_layers(product, kernels) or not _is_sound(kernels, rows):
        return None
    return before, members, frozenset(private)


def _are_layers(first: Product, kernels: Sequence[Kernel]) -> bool:
    """A network's layers make no chain, as each reuses its weights best if it takes all rows."""
    has_fold = any(kernel.inner and not find(Contract, kernel) for kernel in kernels)
    is_narrow = 0 < (first.columns[0].extent.constant or 0) <= _WIDEST_LAYER
    feeds_layer = is_narrow and bool(find(Contract, *kernels[1:]))
    return not first.batch and (feeds_layer or not has_fold)


def _aligned(step: Step, rows: tuple[Axis, ...], members: Sequence[Kernel]) -> Kernel | None:
    """The step with the rows for its first outer axes, each of which may be a group of rows."""
    if not isinstance(step, Kernel) or recurrence_of(step):
        return None
    step = _in_order_of_reading(step, {buffer for member in members for buffer in member.writes})
    groups: list[tuple[Axis, ...]] = []
    left = rows
    for axis in step.outer:
        counts = (n for n in range(1, len(left) + 1) if points_in(left[:n]) is axis.extent)
        if not (count := next(counts, 0)):
            break
        groups, left = [*groups, left[:count]], left[count:]
    if left:
        return None
    kernel = _over_rows(step, rows, groups)
    return kernel if _is_sound([*members, kernel], rows) else None


def _in_order_of_reading(kernel: Kernel, buffers: Set[Buffer]) -> Kernel:
    """With its outer axes in the order in which it reads the buffers, not that of its result."""
    index = next((x.index for x in kernel.loads if x.tensor in buffers), ())
    walked = (axis for at in index for axis in kernel.outer if axis in at.free)
    return Kernel(tuple(dict.fromkeys((*walked, *kernel.outer))), kernel.stores)


def _over_rows(kernel: Kernel, rows: Sequence[Axis], groups: Sequence[Sequence[Axis]]) -> Kernel:
    values = dict(zip(kernel.outer, map(place_in, groups), strict=False))
    return reindex(kernel, values, (*rows, *kernel.outer[len(groups) :]), kernel.inner)


def _is_sound(kernels: Sequence[Kernel], rows: Sequence[Axis]) -> bool:
    """Whether no row touches what another writes, and each buffer is written before it is read."""
    written = [buffer for kernel in kernels for buffer in kernel.writes]
    read = {buffer for kernel in kernels for buffer in kernel.reads}
    passed = [x for kernel in kernels for x in kernel.accesses if x.tensor in read & {*written}]
    return (
        len(written) == len({*written})
        and all(kernel.writes_once(*kernel.stores) for kernel in kernels)
        and all(x.role is Role.TEMPORARY for x in read.intersection(written))
        and all(offset_in_row(access, rows) for access in passed)
        and all({*x.reads}.isdisjoint(written[written.index(x.writes[0]) :]) for x in kernels)
    )
