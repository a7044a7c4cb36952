"""Small buffers beside a kernel's loops: transposed tiles, and rows kept between passes."""

from dataclasses import dataclass

from aot.cpu.schedule import Axes, transposed_loads
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Expr, Load, load
from aot.ir.index import ONE, Index, Symbol, ravel
from aot.ir.kernel import Kernel, Store
from aot.ir.node import Node, postorder, replace
from aot.ir.reduce import Component, Scan
from aot.ir.tensor import Buffer, Role

# The corner and the width of the tile at hand.
TILE_ROW, TILE_COLUMN, TILE_WIDTH = Symbol("tile_row"), Symbol("tile_column"), Symbol("tile_width")

# Fewer operations than this are cheaper to do again than to keep.
_WORTH_KEEPING = 10


def stage_tiles(kernel: Kernel, axes: Axes) -> tuple[Kernel, dict[Buffer, Load]]:
    """Make the transposed loads read tiles. Also returns the load that each tile is filled from."""
    if not (axes.vector and axes.tile):
        return kernel, {}
    offset = (axes.tile - TILE_ROW) * TILE_WIDTH + axes.vector - TILE_COLUMN
    tiles = {
        _local(source.dtype, f"tile{at}", ONE): source
        for at, source in enumerate(transposed_loads(kernel, axes))
    }
    return replace(kernel, {source: load(tile, (offset,)) for tile, source in tiles.items()}), tiles


@dataclass(frozen=True)
class KeptRow:
    """A costly value that one pass stores, and later passes load."""

    first_pass: int
    store: Store

    @property
    def load(self) -> Expr:
        return load(self.store.buffer, self.store.index)


def rows_worth_keeping(kernel: Kernel) -> list[KeptRow]:
    kept: dict[Node, KeptRow] = {}
    computed_in: dict[Node, int] = {}
    extents = [axis.extent for axis in kernel.inner]

    def inside(node: Node) -> list[Node]:
        """The operands that are computed at each inner point."""
        if isinstance(node, Component) and not isinstance(node.fold, Scan):
            return []
        return [x for x in node.children if kernel.inner[-1] in x.free and x not in kept]

    for number, current in enumerate(kernel.passes):
        roots = [*current.reductions, *current.stores]
        for node in postorder(roots, lambda node: [] if node in computed_in else inside(node)):
            if node not in computed_in or not isinstance(node, Expr):
                continue
            work = [x for x in postorder([node], inside) if isinstance(x, Expr)]
            if len(work) >= _WORTH_KEEPING:
                row = _local(node.dtype, f"row{len(kept)}", kernel.most_inner_points)
                store = Store(row, kernel.inner, (ravel(kernel.inner, extents),), node, TRUE, None)
                kept[node] = KeptRow(computed_in[node], store)
        for node in postorder(roots, inside):
            computed_in.setdefault(node, number)
    return list(kept.values())


def _local(dtype: DType, name: str, size: Index) -> Buffer:
    return Buffer(dtype, (size,), name, Role.TEMPORARY, None)
