"""The launches of a product: those that pack operands, its own, and one that joins partial sums."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from aot.cuda.legalize import cheapened
from aot.cuda.nodes import Lowered
from aot.cuda.products.block import as_plain_load
from aot.cuda.products.formats import Format
from aot.cuda.products.matmul import Matmul, Sum, with_phases_apart
from aot.cuda.products.operands import (
    Group,
    Operand,
    Packer,
    is_along,
    windows_of,
    zero_beyond,
)
from aot.cuda.products.schedule import Dot, FlatMatmul, TileSchedule, part_axis
from aot.cuda.products.vectors import vector_needs
from aot.cuda.routes import Launch, Route, launch_of
from aot.cuda.schedule import access
from aot.cuda.schedule.base import Schedule
from aot.cuda.schedule.folds import Columns
from aot.cuda.schedule.pointwise import Flat, Tiles
from aot.cuda.schedule.vectors import factors_to_prove
from aot.ir.expr import FALSE, TRUE, Expr, all_of, at_least, load
from aot.ir.index import Axis, Index, Symbol, as_index, ceil_divide, place_in
from aot.ir.kernel import Kernel, Plan, Store, filling
from aot.ir.node import Node, find, substitute
from aot.ir.node import replace as replace_nodes
from aot.ir.ops import Op
from aot.ir.reduce import Reduce, elementary
from aot.ir.tensor import Buffer, temporary
from aot.passes.address import addressed, is_dense, with_flat_indices
from aot.passes.reindex import rename

N = TypeVar("N", bound=Node)

# Along an axis shorter than this, a transposing tile would be mostly idle.
_SHORTEST_TRANSPOSED = 32


class Preparation:
    """Collects the kernels around a product's own, for one schedule."""

    def __init__(self, plan: Plan, kernels: Sequence[Kernel], how: TileSchedule) -> None:
        self._plan, self._how = plan, how
        self.packer = Packer()
        self.scratch: list[Buffer] = []
        self.joins: list[Kernel] = []
        arrays = [x for kernel in kernels for x in (*kernel.reads, *kernel.writes)]
        # A strided `...` has three strides, and so is no matrix.
        self._dense = how.aligned and any(x.leading is not None for x in arrays)
        self._layout_fits = all_of(*(is_dense(x, plan) for x in kernels if self._dense))

    def flat(self, node: N, *groups: Group) -> N:
        """Addressed, and over the groups' flat axes."""
        places = {axis: at for group in groups for axis, at in group.positions().items()}
        ranks = {} if self._dense else self._plan.dense_ranks
        return substitute(with_flat_indices(node, ranks), places)

    def operand(
        self, value: Expr, form: Format, kept: Group, summed: Group, may_pack: bool
    ) -> Operand:
        inline = Operand(form, (self.flat(cheapened(value), kept, summed),))
        # Tiles of other widths are slow to transpose.
        ways = (summed, kept) if form.dtype.itemsize in (2, 8) else (summed,)
        if not may_pack or (self._how.aligned and any(_is_in_vectors(inline, x) for x in ways)):
            return inline
        slow, fast = (summed, kept) if kept in ways and is_along(value, kept) else (kept, summed)
        loads, padded = self.packer.matrix(cheapened(value), form, slow, fast)
        return Operand(form, tuple(self.flat(x, slow) for x in loads), {fast.flat: padded})

    def partials(self, like: Expr, *axes: Axis) -> Buffer:
        name = f"partial{len(self.scratch)}"
        self.scratch.append(temporary(like.dtype, name, *(axis.extent for axis in axes)))
        return self.scratch[-1]

    def route(
        self, lowered: Lowered, when: Expr, symbols: dict[Symbol, Index], in_place: bool
    ) -> Route:
        packs = [self._launch(x, "pack", False) for x in self.packer.kernels]
        joins = [self._launch(x, "join", in_place) for x in self.joins]
        family = type(self._how).__name__.lower()
        launches = (*packs, launch_of(lowered, family), *joins)
        condition = all_of(when, self._layout_fits, *(x.condition for x in launches))
        scratch = (*self.packer.scratch, *self.scratch)
        return Route(str(self._how), launches, when, condition, scratch, symbols)

    def _launch(self, kernel: Kernel, family: str, in_place: bool) -> Launch:
        kernel = addressed(rename(kernel, kernel.outer, kernel.inner), self._plan, self._dense)
        for schedule in self._schedules(kernel):
            lowered = schedule.lower(cheapened(kernel), in_place)
            if lowered.condition is not FALSE:
                break
        return launch_of(lowered, family)

    def _schedules(self, kernel: Kernel) -> list[Schedule]:
        """The first that can run a pack or a join is taken."""
        if kernel.inner and self._how.split and self._how.packed:  # few parts of many results
            return [Columns(1, 128, warps=4, unroll=4, wide=True)]
        if kernel.inner:
            return [Columns(8, 32, warps=8, unroll=2, wide=True)]
        fastest, wide = access.fastest_outer(kernel), self._how.wide
        length = fastest.extent.constant if fastest else 1
        tried: list[Schedule] = [Flat(fast=1024, wide=wide)]
        if access.crossing_axis(kernel) and (length is None or length >= _SHORTEST_TRANSPOSED):
            tried = [Tiles(32, 64, wide=wide)]
        elif self._how.aligned and fastest and _is_contiguous(kernel, fastest):
            tried.insert(0, Flat(fast=256, vector=access.vector_along(kernel, fastest), wide=wide))
        return [*tried, replace(tried[-1], wide=True)]


def _is_in_vectors(operand: Operand, along: Group) -> bool:
    """Whether it can move straight into shared memory, in calls whose arrays are aligned."""
    plain, vector = as_plain_load(operand.values[0], operand.format), operand.format.vector
    if not plain or factors_to_prove(along.flat.extent, vector) is None:
        return False
    return vector_needs(plain.index[0], TRUE, along.flat, vector) is not None


def _is_contiguous(kernel: Kernel, axis: Axis) -> bool:
    return all(
        x.is_contiguous_along(axis) for x in access.accesses(kernel) if axis in x.offset.free
    )


def prepared(matmul: Matmul, how: Dot, out: Preparation) -> FlatMatmul:
    if how.transposed:
        matmul = matmul.transposed
        matmul = matmul if how.packed else with_phases_apart(matmul)
    imaged: dict[Expr, list[Expr]] = {}
    if how.packed:
        matmul, imaged = _with_windows_packed(matmul, out.packer)
    rows, columns, summed = (
        Group.of(name, axes)
        for name, axes in zip("mnk", (matmul.rows, matmul.columns, matmul.summed), strict=True)
    )
    operands: dict[Expr, Operand] = {}
    for side, kept in enumerate((rows, columns)):
        # A few rows are cheap to pack, and every block reads them.
        may_pack = how.packed or (how.transposed and side == 1 and not how.scalar)
        for value in matmul.operands(side):
            if value in imaged:
                parts = tuple(out.flat(x, kept, summed) for x in imaged[value])
                operands[value] = Operand(matmul.format, parts)
            else:
                operands[value] = out.operand(value, matmul.format, kept, summed, may_pack)
    sums = [[(operands[a], operands[b]) for a, b in terms] for terms in matmul.sums]
    axes = matmul.batch, rows.flat, columns.flat, summed.flat
    if matmul.folds:
        return FlatMatmul(*axes, sums, matmul.format, (), _folded(matmul, how, rows, columns, out))
    stores = _in_parts(matmul, out) if how.split else matmul.stores
    flat = [out.flat(cheapened(store), rows, columns) for store in stores]
    return FlatMatmul(*axes, sums, matmul.format, flat, ())


def image_of(matmul: Matmul) -> tuple[Expr, int, Axis] | None:
    """The operand that a convolution slides over, its side, and its axis of channels."""
    for side, outer in enumerate((matmul.rows, matmul.columns)):
        image, *others = matmul.operands(side)
        taps = [window.tap for window in windows_of(image, outer, matmul.summed)]
        channels = [axis for axis in matmul.summed if axis not in taps]
        if taps and channels and not others and channels[-1] in image.free:
            return image, side, channels[-1]
    return None


def _with_windows_packed(matmul: Matmul, packer: Packer) -> tuple[Matmul, dict[Expr, list[Expr]]]:
    """Sums over the channels last, in whole vectors, so that each tap reads a run of the image."""
    if not (found := image_of(matmul)):
        return matmul, {}
    _, side, channel = found
    vector = matmul.format.vector
    padded = Axis(channel.name, ceil_divide(channel.extent, vector) * vector)
    inside = at_least(channel.extent - 1, padded)
    matmul = matmul.with_operands(lambda x: zero_beyond(x, {channel: as_index(padded)}, inside))
    matmul = replace(matmul, summed=(*(x for x in matmul.summed if x is not channel), padded))
    (image,) = matmul.operands(side)
    windows = windows_of(image, (matmul.rows, matmul.columns)[side], matmul.summed[:-1])
    return matmul, {image: packer.windows(cheapened(image), matmul.format, windows, padded)}


def _in_parts(matmul: Matmul, out: Preparation) -> list[Store]:
    """Stores of each part's sums. The epilogue moves to the kernel that adds those up."""
    part, outer = part_axis(), (*matmul.batch, *matmul.rows, *matmul.columns)
    place, stores, totals = tuple(map(as_index, (part, *outer))), [], {}
    for result in find(Sum, *matmul.stores):
        buffer = out.partials(result, part, *outer)
        stores.append(filling(buffer, (), place, result))
        how = elementary(Op.ADD, result.dtype)
        (totals[result],) = Reduce((part,), (load(buffer, place),), how).components
    out.joins.append(replace_nodes(Kernel(outer, matmul.stores), totals))
    return stores


def _folded(
    matmul: Matmul, how: Dot, rows: Group, columns: Group, out: Preparation
) -> list[tuple[Reduce, list[Buffer]]]:
    """Each tile reduces its own columns, and a second kernel joins the tiles of a row."""
    along, kept, size = (
        (rows, columns, how.rows) if how.transposed else (columns, rows, how.columns)
    )
    tile = Axis("tile", ceil_divide(along.flat.extent, size))
    axes = (tile, *matmul.batch, *kept.axes)
    place, folds, totals = tuple(map(as_index, axes)), [], dict[Expr, Expr]()
    for fold in matmul.folds:
        buffers = [out.partials(x, tile, *matmul.batch, kept.flat) for x in fold.operands]
        operands = tuple(out.flat(cheapened(x), rows, columns) for x in fold.operands)
        folds.append((Reduce((along.flat,), operands, fold.combiner), buffers))
        index = (*place[: 1 + len(matmul.batch)], place_in(kept.axes))
        joined = Reduce((tile,), tuple(load(x, index) for x in buffers), fold.combiner)
        totals |= zip(fold.components, joined.components, strict=True)
    out.joins.append(replace_nodes(Kernel(axes[1:], matmul.stores), totals))
    return folds
