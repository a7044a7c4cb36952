"""The ways to run one of a plan's kernels, among which a call chooses by its sizes and strides.

The choice never depends on the number of threads, so neither do the results.
"""

from dataclasses import dataclass

from aot.cpu.columns import strip_width
from aot.cpu.lower import find_positions_separately
from aot.cpu.packing import pack_reused_operands
from aot.cpu.schedule import choose_axes, unroll_short_axes
from aot.cpu.tiers import Tier
from aot.fuse.address import addressed, is_dense
from aot.fuse.split import split_rows
from aot.ir.expr import FALSE, TRUE, Expr, at_least
from aot.ir.index import Index, as_index, ceil_divide, maximum, minimum, product
from aot.ir.kernel import Kernel, Plan

# Fewer tasks than this would leave threads idle.
_FEW_TASKS = 32
# Along rows: the longest that one task takes, the shortest worth sharing, and a share.
_LONGEST_ROW, _LONG_ROW, _ROW_PART = 1 << 18, 1 << 15, 1 << 14
# Down columns, where a lane adds every value by itself.
_TALLEST_COLUMN, _TALL_COLUMN, _COLUMN_PART = 1 << 12, 1 << 8, 1 << 7
_SMALL_WORK = 1 << 16


@dataclass(frozen=True)
class Variant:
    name: str
    condition: Expr
    kernels: tuple[Kernel, ...]
    # Whether it is worth the compile time of the fastest code.
    thorough: bool


def variants_of(kernel: Kernel, plan: Plan, tag: str, tier: Tier) -> list[Variant]:
    """In the order in which to try them; the last one takes whatever is left."""
    thorough = tier.name != "baseline"
    strided, dense = (unroll_short_axes(addressed(kernel, plan, dense)) for dense in (False, True))
    layouts = [("any strides", TRUE, strided, thorough)]
    if thorough and _loop_shape(dense) != _loop_shape(strided):
        layouts = [
            ("contiguous", is_dense(kernel, plan), dense, True),
            ("strided", TRUE, strided, False),
        ]
    variants = []
    for name, fits, whole, is_thorough in layouts:
        if is_thorough and (packed := pack_reused_operands(whole, f"{tag} {name} packed")):
            pays, kernels = packed
            variants.append(Variant(f"{name}, packed", fits & pays, _finished(*kernels), True))
        too_long, part = _splitting(whole)
        if too_long is not FALSE:
            kernels, _ = split_rows(whole, part, f"{tag} {name}")
            variants.append(
                Variant(f"{name}, split", fits & too_long, _finished(*kernels), is_thorough)
            )
        if too_long is not TRUE:
            variants.append(Variant(name, fits, _finished(whole), is_thorough))
    return [variant for variant in variants if variant.condition is not FALSE]


def _finished(*kernels: Kernel) -> tuple[Kernel, ...]:
    return tuple(map(find_positions_separately, kernels))


def _loop_shape(kernel: Kernel) -> tuple[object, ...]:
    """What matters to speed. More outer loops around the same inner ones cost little."""
    axes = choose_axes(kernel)
    return tuple(axis and axis.extent for axis in (axes.vector, axes.tile, *kernel.inner))


def _splitting(kernel: Kernel) -> tuple[Expr, Index]:
    """When to split the inner domain, and into parts of how many points."""
    if not kernel.inner:
        return FALSE, as_index(1)
    vector = choose_axes(kernel).vector
    length = product(axis.extent for axis in kernel.inner)
    if vector in kernel.inner:
        few = at_least(_FEW_TASKS - 1, product(axis.extent for axis in kernel.outer))
        return at_least(length, _LONGEST_ROW + 1) | (few & at_least(length, _LONG_ROW)), as_index(
            _ROW_PART
        )
    strips = product(
        ceil_divide(x.extent, strip_width(kernel)) if x is vector else x.extent
        for x in kernel.outer
    )
    points = product(axis.extent for axis in kernel.outer) * length
    few = at_least(_FEW_TASKS // len(kernel.passes) ** 2 - 1, strips) & at_least(
        points, _SMALL_WORK
    )
    too_long = at_least(length, _TALLEST_COLUMN + 1) | (few & at_least(length, _TALL_COLUMN))
    return too_long, minimum(maximum(length // 256, _COLUMN_PART), _TALLEST_COLUMN)
