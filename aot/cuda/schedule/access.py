"""What an addressed kernel's offsets say about its memory traffic."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from aot.ir.expr import Expr, Load, Tensor
from aot.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    Indirect,
    points_in,
)
from aot.ir.kernel import Kernel
from aot.ir.node import Node, find, postorder, substitute, walk
from aot.ir.reduce import Fold, Scan

VECTOR_BYTES = 16
_EARLY_LOADS = 8
_STAGES, _STAGED_BYTES = 3, 64 << 10


@dataclass(frozen=True)
class Addressings:
    """One kernel, for contiguous arrays and for arrays with run-time outer strides."""

    dense: Kernel
    strided: Kernel

    @property
    def rows(self) -> Index:
        return points_in(self.dense.outer)

    @property
    def length(self) -> Index:
        return points_in(self.dense.inner)


@dataclass(frozen=True)
class Access:
    buffer: Tensor
    offset: Index
    is_store: bool

    @property
    def itemsize(self) -> int:
        return self.buffer.dtype.itemsize

    def is_contiguous_along(self, axis: Axis) -> bool:
        return self.offset.stride(axis) is ONE


def accesses(kernel: Kernel) -> list[Access]:
    """The loads and stores. Those that span the most axes come first, and among them the stores."""
    found = [Access(x.buffer, x.index[0], True) for x in kernel.stores]
    found += [Access(x.tensor, x.index[0], False) for x in kernel.loads]
    axes = {*kernel.outer, *kernel.inner}
    return sorted(found, key=lambda access: -len(access.offset.free & axes))


def streamed_loads(kernel: Kernel) -> list[Load]:
    """The loads that depend on every axis, and so read no element twice."""
    axes = (*kernel.outer, *kernel.inner)
    return [x for x in kernel.loads if x.free.issuperset(axes) and not find(Indirect, x)]


def reads_own_rows(kernel: Kernel) -> bool:
    """Whether each outer point has a row in memory to itself, and not a window or a shared one."""

    def is_own(offset: Index) -> bool:
        if find(Indirect, offset):
            return offset.stride(kernel.inner[-1]) is ONE
        strides = [offset.stride(axis) for axis in (*kernel.outer, *kernel.inner)]
        return len({*strides} - {None, ZERO}) == len(strides)

    return any(is_own(x.index[0]) for x in kernel.loads)


def streamed_arrays(kernel: Kernel) -> set[Tensor]:
    """The arrays that are read by a single load, each element once."""
    loads = Counter(x.tensor for x in kernel.loads)
    return {x.tensor for x in streamed_loads(kernel) if loads[x.tensor] == 1}


def stages(kernel: Kernel, points: int) -> int:
    """The depth of a pipeline over rows. Only 16-bit rows need one to keep memory busy."""
    sizes = [x.dtype.itemsize for x in kernel.loads if not x.free.isdisjoint(kernel.inner)]
    fits = (_STAGES - 1) * points * sum(sizes) <= _STAGED_BYTES
    return _STAGES if fits and all(x.dtype.itemsize == 2 for x in streamed_loads(kernel)) else 1


def fastest_outer(kernel: Kernel) -> Axis | None:
    """The outer axis that should lie along the fast lanes."""
    for access in accesses(kernel):
        for axis in reversed(kernel.outer):
            if access.is_contiguous_along(axis):
                return axis
    return kernel.outer[-1] if kernel.outer else None


def crossing_axis(kernel: Kernel) -> Axis | None:
    """Another axis, along which an operand that strides across the fastest is contiguous."""
    if (fastest := fastest_outer(kernel)) is None:
        return None
    for access in accesses(kernel):
        if access.offset.stride(fastest) and not access.is_contiguous_along(fastest):
            for axis in kernel.outer:
                if fastest in access.offset.free and access.is_contiguous_along(axis):
                    return axis
    return None


def stencil_axis(kernel: Kernel) -> Axis | None:
    """The axis before the last, if one step along it comes to elements that were just loaded."""
    if len(kernel.outer) < 2 or fastest_outer(kernel) is not kernel.outer[-1]:
        return None
    axis = kernel.outer[-2]
    rows: dict[Tensor, set[Index]] = {}
    for access in accesses(kernel):
        if not access.is_store:
            rows.setdefault(access.buffer, set()).add(_without_constant(access.offset))
    for offsets in rows.values():
        for offset, steps in itertools.product(offsets, (1, 2)):
            later = _without_constant(offset + steps * (offset.stride(axis) or ZERO))
            if later is not offset and later in offsets:
                return axis
    return None


def _without_constant(index: Index) -> Index:
    return Index(tuple(term for term in index.terms if term[0]))


def runs_down_columns(kernel: Kernel) -> bool:
    """Whether, of what the passes touch, no less is contiguous across rows than along them."""
    if (fastest := fastest_outer(kernel)) is None:
        return False
    looped = [x for x in accesses(kernel) if not x.offset.free.isdisjoint(kernel.inner)]
    across = sum(access.is_contiguous_along(fastest) for access in looped)
    along = sum(any(map(access.is_contiguous_along, kernel.inner)) for access in looped)
    return across >= max(along, 1)


def pairwise_axes(kernel: Kernel) -> tuple[list[Axis], list[Axis]] | None:
    """The rows and columns of a reduction whose every operand is the same along one of them."""
    if len(kernel.outer) < 2 or len(kernel.passes) != 1 or kernel.passes[0].stores:
        return None
    loads = find(Load, *kernel.passes[0].reductions)
    by_column = {axis for x in loads if kernel.outer[-1] in x.free for axis in x.free}
    by_row = {axis for x in loads if kernel.outer[-1] not in x.free for axis in x.free}
    rows = [axis for axis in kernel.outer if axis in by_row and axis not in by_column]
    columns = [axis for axis in kernel.outer if axis in by_column and axis not in by_row]
    return (rows, columns) if rows and columns else None


def has_wide_gaps(kernel: Kernel, axis: Axis, vector: int) -> bool:
    """Whether threads that each took a vector along the axis would load far from one another."""
    loads = [x for x in accesses(kernel) if not x.is_store and axis in x.offset.free]
    steps = [(x.offset.stride(axis) or ZERO).constant or 0 for x in loads]
    gaps = [abs(step) * x.itemsize * vector for step, x in zip(steps, loads, strict=True)]
    return 2 * sum(gap > VECTOR_BYTES for gap in gaps) > len(gaps)


def vector_along(kernel: Kernel, axis: Axis | None) -> int:
    """How many elements of the widest operand that is contiguous along the axis fill a vector."""
    sizes = [x.itemsize for x in accesses(kernel) if axis and x.is_contiguous_along(axis)]
    return VECTOR_BYTES // max(sizes, default=VECTOR_BYTES)


def plain_loads(values: Sequence[Expr]) -> list[Load]:
    """The first few loads that the values make outside their folds, and that wait for no other."""
    nodes: list[Node] = postorder(
        values, lambda node: () if isinstance(node, Fold) else node.children
    )
    loads = [node for node in nodes if isinstance(node, Load)][:_EARLY_LOADS]
    return [x for x in loads if not any(isinstance(y, Load | Fold) for y in walk(*x.children))]


def merges_collisions(kernel: Kernel) -> bool:
    """Whether it has atomic stores. Those need one thread for each lane, so it cannot peel."""
    return any(store.combine for store in kernel.stores)


def can_peel(kernel: Kernel) -> bool:
    """A scan cannot, as it must take its elements in order."""
    return len(kernel.inner) == 1 and not find(Scan, kernel) and row_start(kernel) is not None


def row_start(kernel: Kernel) -> Index | None:
    """Where the row that vectors should suit begins, if that is known before the passes."""
    (axis,) = kernel.inner
    for access in accesses(kernel):
        if access.is_contiguous_along(axis) and not find(Fold, access.offset):
            return substitute(access.offset, {axis: ZERO})
    return None
