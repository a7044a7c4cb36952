"""The sizes along which a whole plan falls into independent slices.

Along such a size, a call may be cut into smaller calls on slices of its arrays. The runtime does
so for arrays that kernels cannot read as they lie, to repack one block at a time in the cache.
"""

from aot.ir.expr import TRUE, Load, Tensor
from aot.ir.index import ZERO, Axis, Index, Size, as_index, is_nonnegative
from aot.ir.kernel import Kernel, Plan, Store
from aot.ir.node import Node, walk
from aot.ir.tensor import LEADING, LEADING_PARTS, Buffer, Role

_MOST_PIECES = 16


def separable_sizes(plan: Plan) -> dict[Buffer, tuple[Size | None, ...]]:
    """For each dimension of each array in memory, the separable size that it goes with."""
    arrays = [x for x in plan.interface.arrays if x.role is not Role.CONSTANT]
    sizes = {x for array in arrays for n in array.shape for x in n.free if isinstance(x, Size)}
    sizes = {size for size in sizes if _is_separable(size, plan, arrays)}

    def along(array: Buffer, dim: int) -> tuple[Size | None, ...]:
        size = next((x for x in sizes if x in array.shape[dim].free), None)
        if dim != array.leading:
            return (size,)
        return LEADING_PARTS if size else (None,) * len(LEADING_PARTS)

    return {x: tuple(n for dim in range(len(x.shape)) for n in along(x, dim)) for x in arrays}


def _is_separable(size: Size, plan: Plan, arrays: list[Buffer]) -> bool:
    for array in arrays:
        dims = [dim for dim, extent in enumerate(array.shape) if size in extent.free]
        if len(dims) > 1:
            return False
        if dims and _margin(array.shape[dims[0]], size) is None and pieces_of(array, size) == 1:
            return False
        if size is LEADING and dims not in ([], [array.leading]):
            return False
    if size is LEADING and any(
        not step.free.isdisjoint(LEADING_PARTS) for step in plan.steps if isinstance(step, Kernel)
    ):
        return False
    return all(isinstance(step, Kernel) and _slices_apart(step, size) for step in plan.steps)


def pieces_of(array: Tensor, size: Size | None) -> int:
    """How many times the size goes into the last dimension, as in the input of a gated unit."""
    stride = array.shape[-1].linear_in(size) if size and size is not LEADING else None
    count = stride[0].constant if stride and stride[1] is ZERO else None
    return count if count and 1 < count <= _MOST_PIECES else 1


def _margin(extent: Index, size: Size) -> int | None:
    """How far a dimension exceeds the size, as that of a stencil's input does."""
    margin = (extent - size).constant
    return margin if margin is not None and margin >= 0 else None


def _slices_apart(kernel: Kernel, size: Size) -> bool:
    """Whether one outer axis counts up to the size, and only picks each access's own slice."""
    axes = [axis for axis in (*kernel.outer, *kernel.inner) if size in axis.extent.free]
    if len(axes) != 1 or axes[0] not in kernel.outer or axes[0].extent is not as_index(size):
        return False
    places = {access: _place(access, size, axes[0]) for access in kernel.accesses}
    if any(place is None and _spans(x, size) for x, place in places.items()):
        return False
    if any(places[store] is None for store in kernel.stores):
        return False

    def others(node: Node) -> tuple[Node, ...]:
        if not isinstance(node, Load | Store):
            return node.children
        index = tuple(at for dim, at in enumerate(node.index) if dim != places[node])
        return (*index, node.mask, *([node.value] if isinstance(node, Store) else []))

    return size not in walk(*kernel.stores, into=others)


def _spans(access: Load | Store, size: Size) -> bool:
    return any(size in extent.free for extent in access.tensor.shape)


def _place(access: Load | Store, size: Size, axis: Axis) -> int | None:
    """The one dimension that goes with the size, if the access stays in the axis's slice of it."""
    dims = [dim for dim, extent in enumerate(access.tensor.shape) if size in extent.free]
    if len(dims) == 1 and (pieces := pieces_of(access.tensor, size)) > 1:
        is_in_a_piece = any(access.index[-1] is axis + size * at for at in range(pieces))
        return dims[0] if is_in_a_piece else None
    if len(dims) != 1 or (margin := _margin(access.tensor.shape[dims[0]], size)) is None:
        return None
    shift = access.index[dims[0]] - axis
    if size in shift.free or (margin and (isinstance(access, Store) or access.mask is not TRUE)):
        return None
    return dims[0] if is_nonnegative(shift) and is_nonnegative(margin - shift) else None
