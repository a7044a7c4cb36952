"""Several rows in one step, so that they share their loads and their latencies overlap."""

from aot.cpu.schedule.axes import Axes
from aot.ir.expr import TRUE, Expr, at_least
from aot.ir.index import Axis, axes_of, ceil_divide, minimum, points_in
from aot.ir.kernel import Kernel
from aot.ir.node import find, substitute, walk
from aot.ir.reduce import Scan
from aot.passes.cost import total_cost

ROWS_IN_A_STEP = 4
# A row up to this long waits more on each of its reductions than on its elements.
_SHORT_PASS, _SHORT_PASSES = 64, 128
# A short sum is written out, and shows only in the number of its loads.
_FEWEST_WRITTEN_OUT = 8
# Past this, the copies would take too long to compile.
_MOST_COST = 320


def interleave_rows(kernel: Kernel, axes: Axes) -> tuple[Kernel, Expr] | None:
    """The kernel with its stores repeated for neighbouring rows, and the calls that gain by it.

    The last step repeats the last row. That is harmless, as a step's loads precede its stores.
    """
    if axes.tile or not _can_interleave(kernel):
        return None
    if axes.vector in kernel.inner:
        longest = _SHORT_PASSES if len(kernel.passes) > 1 else _SHORT_PASS
        row, pays = kernel.outer[-1], at_least(longest, points_in(kernel.inner))
    elif shared := _sharing_axis(kernel, axes):
        row, pays = shared, TRUE
    else:
        return None
    steps = Axis(row.name, ceil_divide(row.extent, ROWS_IN_A_STEP))
    rows = (minimum(steps * ROWS_IN_A_STEP + at, row.extent - 1) for at in range(ROWS_IN_A_STEP))
    stores = tuple(substitute(store, {row: at}) for at in rows for store in kernel.stores)
    outer = tuple(steps if axis is row else axis for axis in kernel.outer)
    return Kernel(outer, stores), pays & at_least(row.extent, ROWS_IN_A_STEP)


def _sharing_axis(kernel: Kernel, axes: Axes) -> Axis | None:
    """The outer axis along which a product's results read the same vectors."""
    vectors = [x for x in kernel.loads if axes.vector in x.free]
    if kernel.inner:
        vectors = [x for x in vectors if not x.free.isdisjoint(kernel.inner)]
    if len(vectors) < (1 if kernel.inner else _FEWEST_WRITTEN_OUT):
        return None
    shared = (x for x in reversed(kernel.outer) if all(x not in load.free for load in vectors))
    return next(shared, None)


def _can_interleave(kernel: Kernel) -> bool:
    return (
        bool(kernel.outer)
        and not axes_of(*(axis.extent for axis in (*kernel.outer, *kernel.inner)))
        and kernel.writes_once(*kernel.stores)
        and not find(Scan, kernel)
        and total_cost(walk(kernel)) <= _MOST_COST
    )
