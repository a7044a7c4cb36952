"""Padded windows on short rows, as in pooling and depthwise convolutions.

Most vectors of a short row touch the padding. So a task copies a band of rows, with its padding,
into the cache. Its taps then need no masks, and neighbouring rows of results share them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from aot.cpu.math.legalize import legalized
from aot.cpu.nodes import FirstLanes, Native, Prefetch
from aot.cpu.schedule.base import Schedule
from aot.cpu.schedule.nest import hoist
from aot.cpu.schedule.vectors import Span, Width, vector_loop
from aot.cpu.target import Target
from aot.ir.dtypes import DType
from aot.ir.expr import (
    TRUE,
    Apply,
    Cast,
    Checked,
    Const,
    Expr,
    Load,
    all_of,
    at_least,
    cast,
    const,
    links,
    load,
    select,
    within,
)
from aot.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    Indirect,
    Size,
    as_index,
    axes_of,
    ceil_divide,
    minimum,
    points_in,
)
from aot.ir.kernel import Kernel, Plan
from aot.ir.node import Node, find, walk
from aot.ir.node import replace as replace_nodes
from aot.ir.ops import Op
from aot.loops.builder import Builder
from aot.loops.placement import Placement
from aot.loops.statements import Write
from aot.loops.tiles import Lane, Scratch, memory_of
from aot.passes.address import in_leading_parts, with_offsets
from aot.passes.cost import total_cost

# The longest row of the input. Past it, masks at the ends cost less than the copy.
_LONGEST_ROW = 128
_FEWEST_PADDED_TAPS, _MANY_TAPS = 4, 25
_MOST_STRIDE, _MOST_REACH = 4, 24


@dataclass(frozen=True)
class _Image:
    """Where a kernel's results, at `row` and `column`, have their windows."""

    # At the axes `_ROW` and `_COLUMN`, and masked only by what is the same for the whole image.
    element: Expr
    height: Index
    width: Index
    strides: tuple[int, int]


@dataclass(frozen=True)
class _Tap:
    value: Expr
    mask: Expr
    down: int
    across: int


_ROW, _COLUMN = (
    Axis(name, as_index(Size(f"{name} count"))) for name in ("image_row", "image_column")
)


def _as_tap(access: Load, row: Axis, column: Axis) -> tuple[_Image, int, int] | None:
    """The image and the offsets, if the load's mask is just whether it is inside that image."""
    if len(access.index) < 2 or find(Indirect, access):
        return None
    *others, y, x = access.index
    strides = [
        step.constant if (step := at.stride(axis)) else 0 for at, axis in ((y, row), (x, column))
    ]
    if not (strides[0] and strides[1] and all(n and 0 < n <= _MOST_STRIDE for n in strides)):
        return None
    down, across = (y - row * strides[0]).constant, (x - column * strides[1]).constant
    height, width = map(in_leading_parts, access.tensor.shape[-2:])
    bounds = links(Op.AND, within(y, 0, height) & within(x, 0, width))
    rest = all_of(*(part for part in links(Op.AND, access.mask) if part not in bounds))
    if down is None or across is None or {row, column} & {*axes_of(rest, *others)}:
        return None
    element = load(access.tensor, (*others, _ROW, _COLUMN), rest)
    return _Image(element, height, width, (strides[0], strides[1])), down, across


def _images_of(kernel: Kernel) -> dict[_Image, list[_Tap]]:
    """Those whose windows are padded at the ends of rows. Narrow floats are copied widened."""
    *_, row, column = kernel.outer
    images: dict[_Image, list[_Tap]] = defaultdict(list)
    widened = {x.operand: x for x in find(Cast, kernel) if x.operand.dtype.is_narrow_float}
    for access in kernel.loads:
        if access.tensor not in kernel.writes and (found := _as_tap(access, row, column)):
            value = widened.get(access, access)
            image = replace(found[0], element=cast(found[0].element, value.dtype))
            images[image].append(_Tap(value, access.mask, *found[1:]))

    def is_worth_copying(taps: Sequence[_Tap]) -> bool:
        offsets = [abs(n) for tap in taps for n in (tap.down, tap.across)]
        padded = sum(column in tap.mask.free for tap in taps)
        is_wide = taps[0].value.dtype.itemsize >= 4
        return is_wide and padded >= _FEWEST_PADDED_TAPS and max(offsets) <= _MOST_REACH

    return {image: taps for image, taps in images.items() if is_worth_copying(taps)}


@dataclass(frozen=True)
class _Band:
    """One image's copy. Its first element is at the offsets of the highest and leftmost taps."""

    image: _Image
    padding: Const
    top: int
    bottom: int
    left: int
    right: int
    pitch: int
    memory: Scratch


@dataclass(frozen=True)
class Windows(Schedule):
    # With indices, not offsets. Its last two outer axes count rows and columns.
    kernel: Kernel
    dense_ranks: tuple[tuple[Node, int], ...]

    @staticmethod
    def of(kernel: Kernel, plan: Plan, target: Target) -> "Windows":
        return Windows(target, in_leading_parts(kernel), tuple(plan.dense_ranks.items()))

    def is_legal(self) -> bool:
        kernel = self.kernel
        if kernel.inner or len(kernel.outer) < 2 or axes_of(*(x.extent for x in kernel.outer)):
            return False
        if find(Checked, kernel):  # the lanes past an image's edge would fail on its padding
            return False
        column = kernel.outer[-1]
        is_plain = all(x.index and x.index[-1].stride(column) is ONE for x in kernel.stores)
        return is_plain and kernel.writes_once(*kernel.stores) and bool(self._images)

    @cached_property
    def _images(self) -> dict[_Image, list[_Tap]]:
        return _images_of(self.kernel)

    @property
    def fits(self) -> Expr:
        """The calls whose rows the copies have room for."""
        columns = self.kernel.outer[-1].extent
        spans = (n for x in self._images for n in (x.width, columns * x.strides[1]))
        return all_of(*(at_least(_LONGEST_ROW, span) for span in spans))

    @cached_property
    def _width(self) -> Width:
        lane_bytes = max(taps[0].value.dtype.itemsize for taps in self._images.values())
        return Width(self.target.register_bytes // lane_bytes, lane_bytes)

    @cached_property
    def _step(self) -> int:
        """The rows of results at once. Long sums need more, to hide their latency."""
        return 7 if sum(map(len, self._images.values())) >= _MANY_TAPS else 4

    @cached_property
    def _rows(self) -> int:
        return 28 if all(image.strides[0] == 1 for image in self._images) else 4 * self._step

    @property
    def grid(self) -> Sequence[Index]:
        *others, row, _ = self.kernel.outer
        return [*(axis.extent for axis in others), ceil_divide(row.extent, self._rows)]

    @property
    def nanoseconds(self) -> Index:
        cost = total_cost(walk(self.kernel))
        return points_in(self.kernel.outer) * cost // (4 * self.target.register_bytes)

    def __str__(self) -> str:
        return f"{self._step} rows x {self._width.lanes} lanes, from padded copies of bands"

    def write_task(self, out: Builder, task: Sequence[Index]) -> None:
        *others, row, _ = self.kernel.outer
        place = Placement(dict(zip(others, task, strict=False)))
        rows = Span.block(task[-1], self._rows, row.extent)
        bands = [self._allocate(out, image, taps) for image, taps in self._images.items()]
        with self._width.block(out):
            for band in bands:
                self._copy(out, place, band, rows)
            self._compute(out, place, bands, rows)

    @cached_property
    def _paddings(self) -> Mapping[Expr, tuple[Expr, Const]]:
        """For each tap that a constant replaces outside its image: that select and constant."""
        masks = {x.value: {*links(Op.AND, x.mask)} for taps in self._images.values() for x in taps}
        found = {}
        for node in find(Apply, self.kernel):
            match node:
                case Apply(_, Op.SELECT, (inside, value, Const() as padding)):
                    if {*links(Op.AND, inside)} == masks.get(value):
                        found[value] = node, padding
        return found

    def _allocate(self, out: Builder, image: _Image, taps: Sequence[_Tap]) -> _Band:
        dtype, lanes = image.element.dtype, self._width.lanes
        known = (self._paddings[tap.value][1] for tap in taps if tap.value in self._paddings)
        downs, acrosses = [0, *(x.down for x in taps)], [0, *(x.across for x in taps)]
        reach = max(acrosses) - min(acrosses)
        pitch = (_LONGEST_ROW + reach + (image.strides[1] + 1) * lanes) // lanes * lanes + lanes
        height = (self._rows - 1) * image.strides[0] + max(downs) - min(downs) + 1
        sides = min(downs), max(downs), min(acrosses), max(acrosses)
        memory = out.allocate("band", dtype, height * pitch)
        return _Band(image, next(known, const(0, dtype)), *sides, pitch, memory)

    def _addressed(self, root: Expr) -> Expr:
        return with_offsets(root, dict(self.dense_ranks))

    def _copy(self, out: Builder, place: Placement, band: _Band, rows: Span) -> None:
        image, width, (down, across) = band.image, self._width, band.image.strides
        element = legalized(self._addressed(image.element), self.target)
        is_present = all_of(*(x.mask for x in find(Load, element)))
        steps = ceil_divide(rows.length, self._step) * self._step
        columns = ceil_divide(self.kernel.outer[-1].extent, width.lanes) * width.lanes
        end = (columns - 1) * across + band.right + 1
        with out.loop("row", (steps - 1) * down + band.bottom - band.top + 1) as row:
            source = rows.begin * down + band.top + row

            def write(column: Index, value: Expr) -> None:
                offset = row * band.pitch + column - band.left + width.lane
                out.store(Write(band.memory, offset, value, TRUE, width.tile))

            for column in range(band.left, 0, width.lanes):
                write(as_index(column), band.padding)
            filled = out.cursor("filled", 0)
            with out.only_if(within(source, 0, image.height) & place(is_present)):
                here = place.within({_ROW: source, is_present: TRUE})
                for trip in vector_loop(out, here, _COLUMN, Span(ZERO, image.width), width):
                    write(trip.start, select(trip.active, trip.place(element), band.padding))
                    out.move(filled, trip.start + width.lanes)
            with out.repeat_while(at_least(end - 1, filled)):
                write(filled + 0, band.padding)
                out.move(filled, filled + width.lanes)

    def _prefetch(self, out: Builder, place: Placement, band: _Band, row: Index, x: Index) -> None:
        """What a step will need in the next task. Past an image's end lies the next, as a rule."""
        (source,), (down, across) = (
            find(Load, self._addressed(band.image.element)),
            band.image.strides,
        )
        for n in range(self._step * down):
            here = place.within({_ROW: row * down + n, _COLUMN: x * across})
            size = self._width.lanes * across * source.dtype.itemsize
            out.add(Prefetch(memory_of(source.tensor), here(source.index[0]), size))

    def _compute(self, out: Builder, place: Placement, bands: Sequence[_Band], rows: Span) -> None:
        *_, row, column = self.kernel.outer
        copies: dict[Expr, Expr] = {}
        for band in bands:
            down, across = band.image.strides
            for tap in self._images[band.image]:
                offset = (_ROW * down + tap.down - band.top) * band.pitch
                offset += _COLUMN * across + tap.across - band.left
                copies[tap.value] = load(band.memory, (offset,))
                whole, padding = self._paddings.get(tap.value, (tap.value, None))
                if padding is band.padding:
                    copies[whole] = copies[tap.value]
        kernel = with_offsets(replace_nodes(self.kernel, copies), dict(self.dense_ranks))
        stores = legalized(kernel, self.target).stores
        lane, within_step = self._width.lane, Lane("row", as_index(self._step))
        hoist(out, place, stores)
        with (
            out.loop("step", ceil_divide(rows.length, self._step)) as step,
            out.loop("vector", ceil_divide(column.extent, lane.count)) as vector,
        ):
            y, x = step * self._step + within_step, vector * lane.count
            active = FirstLanes(DType.bool, lane, minimum(column.extent - x, lane.count))
            guards = {row: at_least(row.extent - 1, rows.begin + y), column: active}
            known = {row: rows.begin + y, _ROW: y, column: x + lane, _COLUMN: x + lane}
            for band in bands:
                self._prefetch(out, place, band, rows.end + step * self._step, x)
            here, lanes = place.within(known, guards), (within_step, lane)
            values = {x: here(x.value) for x in stores}
            values = {x: Native(y.dtype, "pinned", (y,)) for x, y in values.items()}
            out.store(
                *(
                    Write(x.buffer, here(x.index[0]), values[x], here(x.mask) & here.inside, lanes)
                    for x in stores
                )
            )
