"""Products: transposing an operand once lets the lanes run across the results.

Along rows, each result would end in a reduction across lanes, which costs more than a short row.
"""

from dataclasses import dataclass

from aot.ir.expr import TRUE, Expr, Load, all_of, at_least, load
from aot.ir.index import ONE, Indirect, place_in, points_in, product
from aot.ir.kernel import Kernel, filling
from aot.ir.node import find, replace
from aot.ir.tensor import Buffer, temporary

FEWEST_REUSES = 4


@dataclass(frozen=True)
class Packed:
    # Whether each operand is read often enough to repay its copy.
    reused: Expr
    # The copies, and last the kernel that reads them.
    kernels: tuple[Kernel, ...]

    @property
    def temporaries(self) -> list[Buffer]:
        return [buffer for copy in self.kernels[:-1] for buffer in copy.writes]


def pack_reused_operands(kernel: Kernel, tag: str) -> Packed | None:
    """None if there is nothing to transpose, or if some operand is read only once."""
    if len(kernel.outer) < 2 or len(kernel.passes) != 1 or kernel.passes[0].stores:
        return None
    *rows, column = kernel.outer
    reused: list[Expr] = []
    copies: list[Kernel] = []
    packed: dict[Load, Expr] = {}
    for source in find(Load, *kernel.passes[0].reductions):
        if column not in source.free or source.index[0].stride(column) is ONE:
            continue
        reuses = [axis.extent for axis in rows if axis not in source.free]
        if not reuses or source.mask is not TRUE or find(Indirect, source):
            return None
        reused.append(at_least(product(reuses), FEWEST_REUSES))
        axes = tuple(axis for axis in (*rows, *kernel.inner, column) if axis in source.free)
        buffer = temporary(source.dtype, f"{tag}.{len(packed)}", points_in(axes))
        offset = (place_in(axes),)
        copies.append(Kernel(axes, (filling(buffer, (), offset, source),)))
        packed[source] = load(buffer, offset)
    return Packed(all_of(*reused), (*copies, replace(kernel, packed))) if packed else None
