"""A chain's folds: with a row in each lane, no reduction crosses the lanes."""

from collections.abc import Mapping, Sequence

from aot.cpu.math.legalize import legalized
from aot.cpu.nodes import Transpose, is_shuffled
from aot.cpu.products.packing import zero_block
from aot.cpu.products.panels import Panel
from aot.cpu.schedule import folds
from aot.cpu.schedule.base import loops
from aot.cpu.schedule.kept_rows import values_worth_keeping
from aot.cpu.schedule.nest import hoist
from aot.cpu.schedule.vectors import Span, Width
from aot.cpu.target import Target
from aot.ir.expr import TRUE, Expr, IndexValue, Load, NonNegative, at_least, load
from aot.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    IndexLike,
    Indirect,
    as_index,
    ceil_divide,
    minimum,
    place_in,
)
from aot.ir.kernel import Kernel, Pass, Store
from aot.ir.node import Node, find, replace, rewrite, substitute
from aot.ir.reduce import Reduce
from aot.loops.builder import Builder
from aot.loops.placement import Placement
from aot.loops.statements import Write
from aot.loops.tiles import Local, Scratch, memory_of

# After this many terms the accumulators are emptied into the row's total, to keep sums accurate.
_BLOCK = 256
# A transposition may write so many rows of its tile, however few it needs.
_SPARE_ROWS = 16


class RowsInLanes:
    """Lowers a kernel whose one outer axis counts a block's rows.

    Scratch has whole tiles of rows, and gets them. Past the last row, that row is read again.
    If later checks see those lanes, they take its number too, and so fail only where it does.
    """

    def __init__(
        self, out: Builder, target: Target, width: Width, kernel: Kernel, feeds_checks: bool
    ) -> None:
        self._feeds_checks = feeds_checks
        self._out, self._target, self._width = out, target, width
        (self._row,) = kernel.outer
        self._clamped = Axis("clamped", self._row.extent)
        self._padded = Axis("padded", self._row.extent)
        self._kernel = legalized(rewrite(kernel, self._with_own_row), target, self._padded)

    def _with_own_row(self, node: Node) -> Node:
        """A load's row needs no guard, so that it needs no mask."""
        if self._feeds_checks and isinstance(node, IndexValue | NonNegative):
            return substitute(node, {self._row: self._clamped + 0})
        if not isinstance(node, Load):
            return node
        clamped = substitute(node, {self._row: self._clamped + 0})
        if not isinstance(node.tensor, Scratch):
            return clamped
        # The row picks the lane, and may also pick the column, as on a diagonal.
        return load(node.tensor, (clamped.index[0] - self._clamped + self._padded,), clamped.mask)

    def write(self, most_inner_points: IndexLike) -> None:
        out, width, count = self._out, self._width, self._row.extent
        passes = with_early_stores(self._kernel)
        inner = self._kernel.inner
        first_pass = values_worth_keeping(passes, inner[-1]) if inner else {}
        kept = {
            x: out.allocate("kept", x.dtype, most_inner_points * width.span) for x in first_pass
        }
        with width.block(out), out.loop("tile", ceil_divide(count, width.span)) as tile:
            row = tile * width.span + width.slot
            rows = {self._row: row, self._padded: row, self._clamped: minimum(row, count - 1)}
            place = Placement(rows, {self._row: at_least(count - 1, row)})
            for number, current in enumerate(passes):
                keeps = {x: at for x, at in kept.items() if first_pass[x] == number}
                reuses = {x: at for x, at in kept.items() if first_pass[x] < number}
                place = self._pass(place, current, keeps, reuses)
            out.store(*(self._write(x, place) for x in self._kernel.outer_stores))

    def _pass(
        self,
        outside: Placement,
        current: Pass,
        keeps: Mapping[Expr, Scratch],
        reuses: Mapping[Expr, Scratch],
    ) -> Placement:
        out, width, (*others, last) = self._out, self._width, current.axes
        totals = self._accumulators(current.reductions)
        with (
            loops(out, outside, others) as above,
            out.loop("block", ceil_divide(last.extent, _BLOCK)) as block,
        ):
            hoist(out, above, (*current.reductions, *current.stores))
            partials, span = (
                self._accumulators(current.reductions),
                Span.block(block, _BLOCK, last.extent),
            )
            with out.loop("column", span.length) as column:
                place = above.within({last: span.begin + column})
                offset: Index = place(place_in(current.axes)) * width.span + width.slot
                place = place.within({x: load(at, (offset,)) for x, at in reuses.items()})
                for reduce, partial in partials.items():
                    term = tuple(map(place, reduce.operands))
                    out.assign(partial, folds.with_term(reduce, partial, term, self._target))
                kept = (Write(at, offset, place(x), TRUE, width.tile) for x, at in keeps.items())
                out.store(*kept, *(self._write(store, place) for store in current.stores))
            for reduce, total in totals.items():
                how = folds.legal_combiner(reduce.combiner, self._target)
                out.assign(total, how(total, partials[reduce]))
        results = (zip(x.components, total, strict=True) for x, total in totals.items())
        return outside.within(dict(pair for pairs in results for pair in pairs))

    def _accumulators(self, reductions: Sequence[Reduce]) -> dict[Reduce, tuple[Local, ...]]:
        return {
            x: self._out.declare("sum", x.combiner.identity, self._width.tile) for x in reductions
        }

    def _write(self, store: Store, place: Placement) -> Write:
        mask = place(store.mask) & (TRUE if isinstance(store.buffer, Scratch) else place.inside)
        return Write(
            store.buffer, place(store.index[0]), place(store.value), mask, self._width.tile
        )


def with_arrays_transposed(
    out: Builder, target: Target, kernel: Kernel, padded: Index, most_columns: Index
) -> Kernel:
    """Copies into scratch what the lanes would gather from an array, such as a mask."""
    (row,), pitch, copies = kernel.outer, as_index(target.chain_rows), dict[Node, Expr]()
    for access in kernel.loads if len(kernel.inner) == 1 else ():
        (offset,), (column,) = access.index, kernel.inner
        stride, is_plain = offset.stride(row), access.mask is TRUE and not find(Indirect, offset)
        if not (is_plain and stride and offset.stride(column) is ONE) or is_shuffled(
            stride.constant
        ):
            continue
        if row in column.extent.free or isinstance(access.tensor, Scratch):
            continue
        tile = out.allocate("transposed", access.dtype, (most_columns + _SPARE_ROWS) * pitch)
        corner, array = substitute(offset, {row: ZERO, column: ZERO}), memory_of(access.tensor)
        out.add(
            Transpose(tile, ZERO, array, corner, stride, column.extent, row.extent, pitch, True)
        )
        panel = Panel(tile, ZERO, ONE, pitch)
        zero_block(out, target, panel, row.extent, padded, 0, column.extent)
        copies[access] = panel.at(row, column)
    return replace(kernel, copies)


def with_early_stores(kernel: Kernel) -> list[Pass]:
    """Each store is in the first pass that knows its value."""
    reducing = [x.reductions for x in kernel.passes if x.reductions]
    stores: list[list[Store]] = [[] for _ in range(len(reducing) + 1)]
    for store in (x for x in kernel.stores if x.axes):
        needed = {*find(Reduce, store)}
        stores[max((at + 1 for at, x in enumerate(reducing) if needed & {*x}), default=0)].append(
            store
        )
    passes = (Pass(kernel.inner, x, tuple(y)) for x, y in zip([*reducing, ()], stores, strict=True))
    return [x for x in passes if x.reductions or x.stores]
