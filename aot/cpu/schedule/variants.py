"""The ways to run one of a plan's kernels, among which a call chooses by its sizes and strides.

The choice never depends on the number of threads, so neither do the results.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain

from aot.cpu.math.legalize import with_narrow_positions, with_signs_shown
from aot.cpu.schedule.axes import (
    SHORT_ROW,
    Axes,
    across_rows,
    choose_axes,
    has_slow_scan,
    unroll_short_axes,
)
from aot.cpu.schedule.base import Schedule
from aot.cpu.schedule.columns import SCANNED_COLUMNS, DownColumns, strip_width
from aot.cpu.schedule.interleave import ROWS_IN_A_STEP, interleave_rows
from aot.cpu.schedule.kept_rows import values_worth_keeping
from aot.cpu.schedule.nest import Nest
from aot.cpu.schedule.planes import AcrossPlanes
from aot.cpu.schedule.recurrence import recurrence_schedules
from aot.cpu.schedule.rows import AlongRows
from aot.cpu.schedule.stretches import is_gathered
from aot.cpu.schedule.tables import tabulate_columns
from aot.cpu.schedule.windows import Windows
from aot.cpu.target import Target
from aot.ir.control.recurrence import recurrence_of
from aot.ir.expr import FALSE, TRUE, Expr, at_least
from aot.ir.index import (
    Index,
    as_index,
    ceil_divide,
    maximum,
    minimum,
    points_in,
    product,
)
from aot.ir.kernel import Kernel, Plan
from aot.ir.node import walk
from aot.passes.address import addressed, is_dense
from aot.passes.cost import total_cost
from aot.passes.packing import pack_reused_operands
from aot.passes.split import split_rows

# Enough for several threads, with a row in each lane.
_MANY_SCANNED_ROWS = 8 * SCANNED_COLUMNS
# Of a product whose operands are packed: the longest row, and the fewest columns.
_PACKED_ROW, _PACKED_COLUMNS = 256, 16
# Past these, the best code for unusual sizes would take too long to compile.
_FEW_PASSES, _SMALL_KERNEL = 3, 150


@dataclass(frozen=True)
class Variant:
    name: str
    condition: Expr
    # They run one after another.
    schedules: tuple[Schedule, ...]


def variants_of(kernel: Kernel, plan: Plan, target: Target) -> list[Variant]:
    """In the order in which to try them; the last one takes whatever is left."""
    if recurrence_of(kernel):
        return list(reachable(_with_recurrence(kernel, plan, target)))
    strided, dense = (unroll_short_axes(addressed(kernel, plan, dense)) for dense in (False, True))
    layouts = [("any strides", TRUE, strided, target.is_tuned)]
    if target.is_tuned and _loop_shape(dense) != _loop_shape(strided):
        layouts = [
            ("contiguous", is_dense(kernel, plan), dense, True),
            ("strided", TRUE, strided, False),
        ]
    unaliased = frozenset(
        x for x in kernel.writes if not any(plan.may_overlap(x, y) for y in kernel.reads)
    )
    every = (
        Variant(
            f"{layout}, {variant.name}",
            fits & variant.condition,
            tuple(
                replace(x, unaliased=unaliased) if isinstance(x, DownColumns) else x
                for x in variant.schedules
            ),
        )
        for layout, fits, whole, thorough in layouts
        for variant in reachable(by_size(whole, layout, target, thorough))
    )
    special = _for_images(kernel, dense, plan, target) if target.is_tuned else ()
    return list(reachable(chain(special, every)))


def _with_recurrence(kernel: Kernel, plan: Plan, target: Target) -> Iterator[Variant]:
    for layout, fits, whole, thorough in recurrence_layouts(kernel, plan, target):
        for name, condition, schedule in recurrence_schedules(whole, target, thorough):
            yield Variant(f"{layout}, {name}", fits & condition, (schedule,))


def recurrence_layouts(
    kernel: Kernel, plan: Plan, target: Target
) -> Iterator[tuple[str, Expr, Kernel, bool]]:
    """Contiguous arrays get code of their own only if that lengthens the axis of the lanes."""
    strided, dense = (addressed(kernel, plan, dense) for dense in (False, True))
    if is_longer := target.is_tuned and len(dense.outer) < len(strided.outer):
        yield "contiguous", is_dense(kernel, plan), dense, True
    yield "any strides", TRUE, strided, target.is_tuned and not is_longer


def _for_images(kernel: Kernel, dense: Kernel, plan: Plan, target: Target) -> Iterator[Variant]:
    if (windows := Windows.of(kernel, plan, target)).is_legal():
        yield Variant("padded bands", windows.fits, (windows,))
    may_reread = any((x, y) in plan.may_alias for x in kernel.writes for y in kernel.reads)
    if may_reread or len(dense.outer) < 2:
        return
    if any(is_gathered(access, dense.outer[-1]) for access in dense.loads):
        tabulated = tabulate_columns(dense, "planes table")
        *tables, last = tabulated.kernels if tabulated else [dense]
        planes = AcrossPlanes(target, with_narrow_positions(last, None), Axes(last.outer[0]))
        if planes.is_legal():
            nests = (*(_across(x, target, is_minor=True) for x in tables), planes)
            yield Variant("a plane to a lane", is_dense(kernel, plan) & planes.pays, nests)


def nest_of(kernel: Kernel, target: Target, thorough: bool, axes: Axes | None = None) -> Nest:
    """The schedule of an addressed kernel, by default along its cheapest way through memory."""
    axes = axes or choose_axes(kernel)
    kernel = with_narrow_positions(kernel, axes.vector)
    kind = AlongRows if axes.vector in kernel.inner else DownColumns
    return kind(target, kernel, axes, thorough)


def minor(nest: Nest) -> Nest:
    return replace(nest, thorough=False, is_minor=True)


def _across(kernel: Kernel, target: Target, is_minor: bool) -> Nest:
    nest = nest_of(kernel, target, True, Axes(kernel.outer[-1]))
    return minor(nest) if is_minor else nest


def reachable(variants: Iterable[Variant]) -> Iterator[Variant]:
    for variant in variants:
        if variant.condition is not FALSE:
            yield variant
        if variant.condition is TRUE:
            return


def by_size(kernel: Kernel, tag: str, target: Target, thorough: bool) -> Iterator[Variant]:
    def nests(kernels: Iterable[Kernel], thorough: bool) -> tuple[Nest, ...]:
        return tuple(nest_of(each, target, thorough) for each in kernels)

    def part_or_join(part: Kernel) -> Nest:
        """A kernel that only joins the parts' results touches none of the arrays in a loop."""
        in_loops = (x for x in part.accesses if not x.free.isdisjoint(part.inner))
        arrays = {*kernel.reads, *kernel.writes}
        if any(access.tensor in arrays for access in in_loops):
            return nest_of(part, target, thorough and is_small)
        return minor(nest_of(part, target, False))

    if thorough and (packed := pack_reused_operands(kernel, f"{tag} packed")):
        length = points_in(kernel.inner)
        pays = at_least(_PACKED_ROW, length) & at_least(kernel.outer[-1].extent, _PACKED_COLUMNS)
        yield from _by_rows("operands packed", pays & packed.reused, nests(packed.kernels, True))
    usual = nest_of(kernel, target, thorough)
    is_small = len(kernel.passes) <= _FEW_PASSES and total_cost(walk(kernel)) <= _SMALL_KERNEL
    if thorough and is_small and (short := across_rows(usual.kernel, usual.axes, short=True)):
        assert short.vector and short.tile
        pays = at_least(SHORT_ROW, short.tile.extent)
        pays &= at_least(short.vector.extent, target.few_tasks)
        yield Variant("short rows", pays, (minor(nest_of(kernel, target, False, short)),))
    is_slow_scan = len(kernel.passes) == 1 and has_slow_scan(kernel)
    if thorough and is_slow_scan and (tiled := across_rows(usual.kernel, usual.axes, short=False)):
        assert tiled.vector
        pays = at_least(tiled.vector.extent, SCANNED_COLUMNS)
        pays &= at_least(points_in(kernel.outer), _MANY_SCANNED_ROWS)
        yield Variant("a row to a lane", pays, (nest_of(kernel, target, True, tiled),))
    too_long, part = _splitting(kernel, usual, target)
    if too_long is not FALSE:
        parts, _ = split_rows(with_signs_shown(kernel), part, tag)
        yield Variant("split", too_long, tuple(map(part_or_join, parts)))
    if thorough and (tabulated := tabulate_columns(kernel, f"{tag} table")):
        across = tuple(
            _across(x, target, x is not tabulated.kernels[-1]) for x in tabulated.kernels
        )
        yield Variant("columns tabulated", tabulated.reused, across)
        usual = replace(usual, thorough=False)
    if usual.thorough and (is_small or not kernel.inner):
        yield from _by_rows("any size", TRUE, (usual,))
    else:
        yield Variant("any size", TRUE, (replace(usual, is_whole=target.is_tuned),))


def _by_rows(name: str, condition: Expr, nests: tuple[Nest, ...]) -> Iterator[Variant]:
    """With several rows in each step of the last nest where that pays, and then as it is."""
    *first, last = nests
    if interleaved := interleave_rows(last.kernel, last.axes):
        kernel, pays = interleaved
        # Short rows keep the processor as busy as more vectors would.
        several = replace(last, kernel=kernel, thorough=last.axes.vector in kernel.outer)
        yield Variant(f"{name}, {ROWS_IN_A_STEP} rows a step", condition & pays, (*first, several))
    yield Variant(name, condition, nests)


def _loop_shape(kernel: Kernel) -> tuple[object, ...]:
    """What matters to speed. More outer loops around the same inner ones cost little."""
    axes = choose_axes(kernel)
    return tuple(axis and axis.extent for axis in (axes.vector, axes.tile, *kernel.inner))


def _splitting(kernel: Kernel, usual: Nest, target: Target) -> tuple[Expr, Index]:
    """When to split the inner domain, and into parts of how many points."""
    if not kernel.inner:
        return FALSE, as_index(1)
    vector = choose_axes(kernel).vector
    length = points_in(kernel.inner)
    if vector in kernel.inner:
        few = at_least(target.few_tasks - 1, points_in(kernel.outer))
        # Whole rows give later passes a chance to find them in the cache.
        is_reread = len(kernel.passes) > 1 and not values_worth_keeping(
            usual.legal.passes, usual.legal.inner[-1]
        )
        longest = target.longest_row * (4 if is_reread else 1)
        too_long = at_least(length, longest + 1) | (few & at_least(length, target.long_row))
        return too_long, as_index(target.row_part)
    strips = product(
        ceil_divide(x.extent, strip_width(kernel, target)) if x is vector else x.extent
        for x in kernel.outer
    )
    points = points_in(kernel.outer) * length
    few = at_least(target.few_tasks // len(kernel.passes) ** 2 - 1, strips)
    few &= at_least(points, target.small_work)
    too_long = at_least(length, target.tallest_column + 1) | (
        few & at_least(length, target.tall_column)
    )
    return too_long, minimum(maximum(length // 256, target.column_part), target.tallest_column)
