"""Products over a short axis: transposing an operand once lets the lanes run across the results.

Along rows, each result would end in a reduction across lanes, which costs more than a short row.
"""

from aot.ir.expr import TRUE, Expr, Load, at_least, load
from aot.ir.index import ONE, Indirect, product, ravel
from aot.ir.kernel import Kernel, Store
from aot.ir.node import find, replace
from aot.ir.tensor import Buffer, Role

_LONGEST_ROW = 256
_FEWEST_COLUMNS = 16
_FEWEST_REUSES = 4


def pack_reused_operands(kernel: Kernel, tag: str) -> tuple[Expr, list[Kernel]] | None:
    """When it pays, and the kernels that do it; or None if some operand is read only once."""
    if len(kernel.outer) < 2 or len(kernel.passes) != 1 or kernel.passes[0].stores:
        return None
    *rows, column = kernel.outer
    short = at_least(_LONGEST_ROW, product(axis.extent for axis in kernel.inner))
    pays = short & at_least(column.extent, _FEWEST_COLUMNS)
    copies: list[Kernel] = []
    packed: dict[Load, Expr] = {}
    for source in find(Load, *kernel.passes[0].reductions):
        if column not in source.free or source.index[0].stride(column) is ONE:
            continue
        reuses = [axis.extent for axis in rows if axis not in source.free]
        if not reuses or source.mask is not TRUE or find(Indirect, source):
            return None
        pays &= at_least(product(reuses), _FEWEST_REUSES)
        axes = tuple(axis for axis in (*rows, *kernel.inner, column) if axis in source.free)
        shape = [axis.extent for axis in axes]
        buffer = Buffer(
            source.dtype, (product(shape),), f"{tag}.{len(packed)}", Role.TEMPORARY, None
        )
        offset = (ravel(axes, shape),)
        copies.append(Kernel(axes, (Store(buffer, (), offset, source, TRUE, None),)))
        packed[source] = load(buffer, offset)
    return (pays, [*copies, replace(kernel, packed)]) if packed else None
