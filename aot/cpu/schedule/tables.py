"""Values that depend on the column alone, as a resize's places and weights do.

Computed once into tables, they cost each row a load.
"""

from aot.ir.expr import Checked, Expr, Load, at_least, load
from aot.ir.index import Axis, Indirect, place_in, points_in
from aot.ir.kernel import Kernel, Store, filling
from aot.ir.node import Node, find, replace, walk
from aot.ir.reduce import Fold
from aot.ir.tensor import temporary
from aot.passes.cost import total_cost
from aot.passes.packing import FEWEST_REUSES, Packed

# A value that costs no more is as quickly computed as loaded.
_CHEAP = 8


def tabulate_columns(kernel: Kernel, tag: str) -> Packed | None:
    """None unless a table holds places to gather from: only those repay a variant."""
    if len(kernel.outer) < 2:
        return None
    *rows, column = kernel.outer
    # What reads memory or can fail stays under its own guards.
    tied: set[Node] = set()
    for node in walk(kernel):
        if isinstance(node, Load | Checked | Fold) or not tied.isdisjoint(node.children):
            tied.add(node)

    def is_shared(node: Node) -> bool:
        is_plain = isinstance(node, Expr) and node not in tied
        return is_plain and column in node.free and node.free.isdisjoint(rows)

    reached = walk(kernel, into=lambda node: () if is_shared(node) else node.children)
    values = [
        x for x in reached if isinstance(x, Expr) and is_shared(x) and total_cost(walk(x)) > _CHEAP
    ]
    if not any(place.value in values for place in find(Indirect, kernel)):
        return None
    fills: dict[tuple[Axis, ...], list[Store]] = {}
    entries: dict[Expr, Expr] = {}
    for value in values:
        axes = tuple(axis for axis in (*kernel.inner, column) if axis in value.free)
        table = temporary(value.dtype, f"{tag}.{len(entries)}", points_in(axes))
        offset = (place_in(axes),)
        fills.setdefault(axes, []).append(filling(table, (), offset, value))
        entries[value] = load(table, offset)
    kernels = (Kernel(axes, tuple(stores)) for axes, stores in fills.items())
    return Packed(at_least(points_in(rows), FEWEST_REUSES), (*kernels, replace(kernel, entries)))
