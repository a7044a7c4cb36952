"""Rewrites that give each thread a point in each of several equal parts of an axis.

What those points have in common is then one node, and is computed once.
"""

from aot.ir.expr import Expr, at_least
from aot.ir.index import Axis, Index, Indirect, as_index
from aot.ir.kernel import Kernel, Store
from aot.ir.node import Node, find, rewrite, substitute, walk
from aot.ir.reduce import Reduce, Scan

PLANES = 4


def with_halves_together(kernel: Kernel) -> Kernel:
    """Folds a row that has a seam in its middle, such as one whose halves change places."""
    if len(kernel.inner) != 1 or find(Scan, kernel) or not kernel.writes_once(*kernel.stores):
        return kernel
    (axis,) = kernel.inner
    half = Axis(axis.name, axis.extent // 2)
    if half.extent * 2 is not axis.extent or at_least(axis, half.extent) not in walk(kernel):
        return kernel
    places = ({axis: as_index(half)}, {axis: half + half.extent})

    def rule(node: Node) -> Node:
        if not isinstance(node, Reduce):
            return node
        halves = ([substitute(x, place) for x in node.operands] for place in places)
        return Reduce((half,), node.combiner(*halves), node.combiner)

    stores = (
        _moved(store, place, half) if store.axes else store
        for store in rewrite(kernel, rule).stores
        for place in (places if store.axes else places[:1])
    )
    return Kernel(kernel.outer, tuple(stores))


def in_stacks(kernel: Kernel) -> tuple[Kernel, Expr] | None:
    """For an addressed kernel that gathers from the same places in every plane, as a resize does.

    Gives the kernel that works on several planes at once, and the sizes that allow it.
    """
    if not (axis := _plane_axis(kernel)):
        return None
    stack = Axis(axis.name, axis.extent // PLANES)
    places = [{axis: stack + at * stack.extent} for at in range(PLANES)]
    stores = tuple(_moved(store, place, stack) for place in places for store in kernel.stores)
    outer = tuple(stack if x is axis else x for x in kernel.outer)
    return Kernel(outer, stores), at_least(0, axis.extent % PLANES)


def _plane_axis(kernel: Kernel) -> Axis | None:
    if kernel.inner or not kernel.writes_once(*kernel.stores):
        return None
    places = find(Indirect, *kernel.loads)
    # With one place for each result, memory takes the time anyway.
    if sum(kernel.outer[-1] in x.free for x in places if kernel.outer) < 2:
        return None
    planes = [x for x in kernel.outer if not any(x in place.free for place in places)]
    return planes[-1] if planes else None


def _moved(store: Store, place: dict[Axis, Index], part: Axis) -> Store:
    """The store at other positions of an axis, whose place among its loops the part takes."""
    axes, parallel = (
        tuple(part if x in place else x for x in each) for each in (store.axes, store.parallel)
    )
    index = tuple(substitute(x, place) for x in store.index)
    value, mask = substitute(store.value, place), substitute(store.mask, place)
    return Store(store.buffer, axes, index, value, mask, None, parallel)
