"""A chain of kernels, a block of rows at a time: attention, or a loss over a vocabulary.

Each row has a lane. So what one kernel leaves in scratch is already the next product's panel, and
the keys, values or weights are read where they lie.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from aot.cpu.math.legalize import legalized
from aot.cpu.nodes import AMX_SIDE
from aot.cpu.products.dead_columns import Skipping, column_axis
from aot.cpu.products.lanes import RowsInLanes, with_arrays_transposed, with_early_stores
from aot.cpu.products.packed import TERMS_IN_A_STORE, Packed
from aot.cpu.products.runs import held, held_block
from aot.cpu.schedule.base import THREADS, Schedule
from aot.cpu.schedule.variants import nest_of
from aot.cpu.schedule.vectors import Span, Width
from aot.cpu.target import Target
from aot.fuse.products.chain import offset_in_row
from aot.fuse.products.sides import product_of
from aot.ir.expr import TRUE, Checked, Load, Tensor, all_of, at_least, load
from aot.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    Size,
    as_index,
    ceil_divide,
    maximum,
    minimum,
    place_in,
    points_in,
)
from aot.ir.kernel import Chain, Kernel, Plan, Store
from aot.ir.node import Node, find, rewrite, substitute
from aot.ir.reduce import Contract, Scan
from aot.ir.tensor import LEADING, LEADING_PARTS, Buffer, temporary
from aot.loops.builder import Builder
from aot.loops.statements import Break
from aot.loops.tiles import Cursor, Scratch
from aot.passes.address import with_offsets
from aot.passes.reindex import merge_axes, reindex, split_axes

# A product writes whole tiles, of which AMX's may end so many columns late.
_SPARE_COLUMNS = AMX_SIDE
_ROW_BLOCK = Size("row block")


@dataclass(frozen=True)
class _Block:
    """What a task knows as it lowers the kernels."""

    out: Builder
    # Of each row axis but the last.
    positions: Mapping[Axis, Index]
    rows: Span
    columns: Span
    scratch: Mapping[Tensor, Scratch]


@dataclass(frozen=True)
class ByRows(Schedule):
    rows: tuple[Axis, ...]
    # With offsets for indices. Those into a private temporary count within one row's part.
    kernels: tuple[Kernel, ...]
    private: tuple[Buffer, ...]
    # As in `Skipping`. Without margins, every column is taken.
    margins: tuple[Index, ...] = ()
    wide: frozenset[Buffer] = frozenset()
    flags: tuple[Buffer, ...] = ()

    @staticmethod
    def of(chain: Chain, skipping: Skipping | None, plan: Plan, target: Target) -> ByRows:
        chain, parts = skipping.chain if skipping else chain, {}
        for access in (x for kernel in chain.kernels for x in kernel.accesses):
            if access.tensor in chain.private and (found := offset_in_row(access, chain.rows)):
                buffer = access.tensor
                assert isinstance(buffer, Buffer)
                parts[buffer] = temporary(buffer.dtype, buffer.name, found[1])

        def in_row(node: Node) -> Node:
            if not (isinstance(node, Load | Store) and node.tensor in parts):
                return node
            found, part = offset_in_row(node, chain.rows), parts[node.tensor]
            assert found
            if isinstance(node, Load):
                return load(part, found[:1], node.mask)
            return node.build(part, node.axes, found[:1], *node.fields[3:])

        # A `...` is three axes in memory.
        groups = [
            [Axis(f"{x.name}_{n}", as_index(size)) for n, size in enumerate(LEADING_PARTS)]
            if x.extent is as_index(LEADING)
            else [x]
            for x in chain.rows
        ]
        rows = tuple(axis for group in groups for axis in group)
        values = dict(zip(chain.rows, map(place_in, groups), strict=True))
        kernels = tuple(
            with_offsets(
                reindex(kernel, values, (*rows, *kernel.outer[len(groups) :]), kernel.inner),
                plan.dense_ranks,
            )
            for kernel in (rewrite(x, in_row) for x in chain.kernels)
        )
        schedule = ByRows(target, rows, kernels, tuple(parts.values()))
        if not skipping:
            return schedule
        return replace(
            schedule,
            margins=tuple(
                with_offsets(substitute(x, values), plan.dense_ranks) for x in skipping.margins
            ),
            wide=frozenset(parts[x] for x in skipping.wide),
            flags=tuple(parts[x] for x in skipping.flags),
        )

    def is_legal(self) -> bool:
        if find(Scan, *self.kernels) or any(LEADING in x.free for x in (*self.rows, *self.margins)):
            return False
        if any(LEADING in x.shape[0].free for x in self.private):
            return False
        block = self._start(Builder(), [as_index(Cursor(x.name)) for x in self.rows])
        for at, given in enumerate(self.kernels):
            kernel = self._in_block(block, at)
            is_private = [x in self.private for x in given.writes]
            if len(kernel.outer) > 1 and any(is_private) != all(is_private):
                return False
            if find(Contract, kernel) and not self._product(kernel):
                return False
        return True

    @cached_property
    def _width(self) -> Width:
        terms = [x.operands[0] for x in find(Contract, *self.kernels)]
        size = max(4, *(term.dtype.itemsize for term in terms))
        return Width(self.target.register_bytes // size, size, 2)

    @property
    def sizes(self) -> Mapping[Size, Index]:
        if self.margins:  # the block's rows settle its columns, and so the order of its sums
            return {_ROW_BLOCK: as_index(self.target.chain_rows)}
        share = ceil_divide(points_in(self.rows), THREADS * self._width.span) * self._width.span
        return {_ROW_BLOCK: minimum(share, self.target.chain_rows)}

    @property
    def grid(self) -> Sequence[Index]:
        *others, last = self.rows
        return [*(axis.extent for axis in others), ceil_divide(last.extent, _ROW_BLOCK)]

    @property
    def nanoseconds(self) -> Index:
        first = self.kernels[0]
        terms = points_in(first.outer) * (first.most_inner_points + TERMS_IN_A_STORE)
        return terms // self.target.register_bytes

    def __str__(self) -> str:
        rows, skips = self.target.chain_rows, ", skipping masked columns" * bool(self.margins)
        return f"{len(self.kernels)} kernels on up to {rows} rows at a time, a row to a lane{skips}"

    @cached_property
    def _overwritten(self) -> dict[Tensor, Tensor]:
        """The temporaries that take the place of another, as a softmax's weights do its scores'."""
        found: dict[Tensor, Tensor] = {}
        for at, kernel in enumerate(self.kernels):
            if kernel.outer != self.rows or len(kernel.inner) != 1:
                continue
            index, later = (kernel.inner[0] + 0,), self.kernels[at + 1 :]
            needed: set[Tensor] = {x for each in later for x in each.reads}
            needed.update(x.tensor for x in kernel.loads if x.index != index)
            free = [x for x in kernel.reads if x in self.private and x not in needed]
            for store in with_early_stores(kernel)[-1].stores:
                new = store.buffer
                old = next((x for x in free if (x.dtype, x.shape) == (new.dtype, new.shape)), None)
                is_alike = (new in self.wide) == (old in self.wide) and store.index == index
                if old and is_alike and new in self.private and store.mask is TRUE:
                    found[new] = old
                    free.remove(old)
        return found

    def _start(self, out: Builder, task: Sequence[Index]) -> _Block:
        (*others, last), (*positions, number) = self.rows, task
        scratch: dict[Tensor, Scratch] = {
            x: out.allocate(
                "private", x.dtype, (x.shape[0] + _SPARE_COLUMNS) * self.target.chain_rows
            )
            for x in self.private
            if x not in self._overwritten
        }
        for new, old in self._overwritten.items():
            scratch[new] = scratch[old]
        fixed = {x: held(out, "row", at) for x, at in zip(others, positions, strict=True)}
        rows = held_block(out, number, _ROW_BLOCK, last.extent)
        return _Block(out, fixed, rows, Span(ZERO, self.kernels[0].outer[-1].extent), scratch)

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        block = self._start(out, task)
        if not self.margins:
            self._write_kernels(block)
            return
        everything, live = block.columns, self._live_columns(block)
        first, count = out.cursor("first", 0), out.cursor("count", 0)
        with self._width.block(out):  # in which a length can be loaded
            out.move(first, legalized(live.begin, self.target))
            out.move(count, legalized(maximum(live.length, 0), self.target))
        # First the live columns alone, and then all of them if the others were not harmless.
        with out.loop("attempt", 2):
            self._write_kernels(replace(block, columns=Span(first + 0, first + count)))
            is_whole = out.cursor("is_whole", 1)
            width = self._width
            with (
                width.block(out),
                out.loop("tile", ceil_divide(block.rows.length, width.span)) as tile,
            ):
                row = tile * width.span + width.slot
                are_harmless = all_of(*(load(block.scratch[x], (row,)) for x in self.flags))
                with out.only_if(~are_harmless & at_least(block.rows.length - 1, row)):
                    out.move(is_whole, 0)
            with out.only_if(at_least(is_whole, 1) | at_least(count, everything.length)):
                out.add(Break())
            out.move(first, 0)
            out.move(count, everything.length)

    def _live_columns(self, block: _Block) -> Span:
        """Outside them, one margin is negative for every row of the block."""
        begin, end, column = ZERO, block.columns.end, self.kernels[0].outer[-1]
        for margin in self.margins:
            rises = ((margin.stride(self.rows[-1]) or ZERO).constant or 0) > 0
            row = block.rows.end - 1 if rises else block.rows.begin
            best = substitute(margin, {**block.positions, self.rows[-1]: row, column: ZERO})
            if margin.stride(column) is ONE:
                begin = maximum(begin, -best)
            else:
                end = minimum(end, best + 1)
        return Span(begin, end)

    def _write_kernels(self, block: _Block) -> None:
        out, span = block.out, self._width.span
        padded = held(out, "padded", ceil_divide(block.rows.length, span) * span)
        for at, given in enumerate(self.kernels):
            if given.outer == self.rows:
                kernel = self._in_block(block, at)
                feeds_checks = bool(find(Checked, *self.kernels[at + 1 :]))
                if not (feeds_checks or find(Checked, kernel)):  # zeros could fail a check
                    most = given.most_inner_points
                    kernel = with_arrays_transposed(out, self.target, kernel, padded, most)
                lanes = RowsInLanes(out, self.target, self._width, kernel, feeds_checks)
                lanes.write(given.most_inner_points)
                continue
            is_private = given.writes[0] in self.private
            kernel = self._in_block(block, at, padded if is_private else None)
            schedule: Schedule | None = self._product(kernel) if find(Contract, kernel) else None
            schedule = schedule or nest_of(merge_axes(split_axes(kernel)), self.target, False)
            schedule.write_serially(out)

    def _product(self, kernel: Kernel) -> Packed | None:
        """With the lanes along the block's rows."""
        product, row = product_of(kernel), kernel.outer[0]
        if not product or product.batch or product.rows != (row,):
            return None
        return Packed(self.target, kernel, True, self.target.chain_rows, self._width.span)

    def _in_block(self, block: _Block, at: int, padded: Index | None = None) -> Kernel:
        """The kernel over the block's rows and columns. Padding repeats the last row."""
        kernel, row = self.kernels[at], Axis("row", padded or block.rows.length)
        step = minimum(row, block.rows.length - 1) if padded else as_index(row)
        values = {**block.positions, self.rows[-1]: block.rows.begin + step}
        outer, inner = [row, *kernel.outer[len(self.rows) :]], list(kernel.inner)
        if axis := column_axis(kernel, at == 0, self.wide):
            live = Axis(axis.name, block.columns.length)
            values[axis] = block.columns.begin + live
            outer, inner = ([live if x is axis else x for x in axes] for axes in (outer, inner))

        def in_scratch(node: Node) -> Node:
            if not (isinstance(node, Load | Store) and node.tensor in block.scratch):
                return node
            first = block.columns.begin if node.tensor in self.wide else ZERO
            index = ((node.index[0] - first) * self.target.chain_rows + row,)
            buffer = block.scratch[node.tensor]
            if isinstance(node, Load):
                return load(buffer, index, node.mask)
            return Store(
                buffer, node.axes, index, node.value, node.mask, None, (*outer, *node.axes)
            )

        return rewrite(reindex(kernel, values, outer, inner), in_scratch)
