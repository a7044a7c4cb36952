"""How one addressed kernel runs: which axis fills the lanes, what is tiled, how wide a step is."""

from collections.abc import Sequence
from dataclasses import dataclass

from aot.cpu.nodes import MOST_STRIDE, is_shuffled
from aot.cpu.schedule.vectors import Width
from aot.cpu.target import Target
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Expr, Load
from aot.ir.index import ONE, ZERO, Axis, Indirect
from aot.ir.kernel import Kernel, Store
from aot.ir.node import find, walk
from aot.ir.reduce import Scan, SerialProduct
from aot.passes.cost import total_cost
from aot.passes.reindex import unroll_axis

# Rows up to this long would leave too many lanes idle.
SHORT_ROW = 12
# A multiple of any step's span, as every block of a vector axis is.
TILE_COLUMNS = 64
_MOST_TILES = 4
_COSTLY_COMBINER = 8
_MOST_UNROLLED_NODES = 1500


@dataclass(frozen=True)
class Axes:
    """A vector axis among the inner ones runs along rows; among the outer ones, down columns."""

    vector: Axis | None
    # Accesses that are contiguous along `tile` are transposed, a tile at a time.
    tile: Axis | None = None
    # Whether the tile axis is known to be at most SHORT_ROW long.
    short: bool = False


def unroll_short_axes(kernel: Kernel) -> Kernel:
    """Write out short axes that are contiguous in memory, so that a long one gets the lanes."""
    for axis in reversed(kernel.outer):
        extent = axis.extent.constant
        if (
            extent is not None
            and extent <= MOST_STRIDE
            and len(kernel.outer) > 1
            and not kernel.inner
            and extent * len(walk(kernel)) <= _MOST_UNROLLED_NODES
            and kernel.writes_once(*kernel.stores)
            and any(access.index[0].stride(axis) is ONE for access in kernel.accesses)
        ):
            kernel = unroll_axis(kernel, axis)
    return kernel


def choose_axes(kernel: Kernel) -> Axes:
    """The cheapest way through memory. Ties go to the last axis, and to no tile."""
    every = (*kernel.outer, *kernel.inner)
    # The lanes of a vector must all run the same number of inner steps.
    uneven = {free for axis in every for free in axis.extent.free}
    vectors = [axis for axis in reversed(every) if axis not in uneven]
    choices = [Axes(axis) for axis in vectors]
    if _may_tile(kernel):
        tiles = kernel.inner[-1:] or [axis for axis in vectors if axis in kernel.outer]
        choices += [Axes(v, t) for v in vectors if v in kernel.outer for t in tiles if t is not v]
    return min(choices, key=lambda axes: _memory_cost(kernel, axes), default=Axes(None))


def has_slow_scan(kernel: Kernel) -> bool:
    """Along a row, a scan combines several times for each vector, or else lane after lane."""
    return any(
        isinstance(x, SerialProduct) or total_cost(walk(x.combiner)) >= _COSTLY_COMBINER
        for x in find(Scan, kernel)
    )


def across_rows(kernel: Kernel, usual: Axes, short: bool) -> Axes | None:
    """Axes with the lanes across rows instead of along them, if tiles can feed every access."""
    others = [axis for axis in kernel.outer if axis is not usual.vector]
    if usual.tile or not others or kernel.inner not in ((), (usual.vector,)):
        return None
    if not _may_tile(kernel):
        return None
    axes = Axes(others[-1], usual.vector, short)
    tiled = transposed_accesses(kernel, axes)
    rest = [x for x in kernel.accesses if x not in tiled and usual.vector in x.free]
    fed = all(isinstance(x, Load) and x.index[0].stride(others[-1]) is ZERO for x in rest)
    return axes if fed and len(tiled) <= _MOST_TILES else None


def _may_tile(kernel: Kernel) -> bool:
    """Tiles are tasks, which threads share."""
    return kernel.writes_once(*kernel.stores)


def transposed_accesses(kernel: Kernel, axes: Axes) -> list[Load | Store]:
    return [access for access in kernel.accesses if _is_transposed(access, axes)]


def _is_transposed(access: Load | Store, axes: Axes) -> bool:
    if not (axes.vector and axes.tile and access.mask is TRUE):
        return False
    if isinstance(access, Store) and access.combine:
        return False
    (offset,) = access.index
    across = offset.stride(axes.vector)
    return (
        offset.stride(axes.tile) is ONE
        and across is not None
        and not is_shuffled(across.constant)
        and not find(Indirect, offset)
    )


def _memory_cost(kernel: Kernel, axes: Axes) -> float:
    assert axes.vector
    cost = 0.0
    for access in kernel.accesses:
        stride = access.index[0].stride(axes.vector)
        if stride is ZERO and isinstance(access, Load):
            each = 0.5
        elif stride is ZERO and isinstance(access, Store) and kernel.writes_once(access):
            each = 1.0  # a reduction across the lanes
        elif stride is ONE:
            each = 1.0
        elif stride and is_shuffled(stride.constant):
            each = 2.0
        else:
            each = 3.0 if _is_transposed(access, axes) else 10.0
        # What stays the same through the passes is done once a row.
        once = kernel.inner and access.free.isdisjoint(kernel.inner)
        cost += each * (0.01 if once else 1.1 if isinstance(access, Store) else 1)
    extent = axes.vector.extent.constant
    if extent is not None and extent < 8:
        cost *= 8 / max(extent, 1)
    if extent is not None and extent <= TILE_COLUMNS and axes.vector in kernel.inner:
        cost += 0.5  # each short row ends in a reduction across the lanes
    return cost + bool(axes.vector in kernel.inner and find(Scan, kernel))


def choose_width(kernel: Kernel, axes: Axes, target: Target, thorough: bool) -> Width:
    """For a legalized kernel. One that is not `thorough` saves compile time instead of cycles."""
    vector = axes.vector
    values = [x for x in find(Expr, kernel) if vector in x.free and x.dtype is not DType.bool]
    in_loops = [x for x in values if not x.free.isdisjoint(kernel.inner)]
    sizes: Sequence[int] = [value.dtype.itemsize for value in in_loops or values] or [4]
    lane_bytes = max(sizes)
    if lane_bytes == 8 and 4 * sizes.count(8) < len(sizes):
        lane_bytes = 4
    lane_bytes = max(lane_bytes, target.register_bytes // 32)
    lanes = target.register_bytes // lane_bytes
    by_lane = vector and any(
        not (stride := access.index[0].stride(vector)) or not is_shuffled(stride.constant)
        for access in kernel.accesses
        if access.free.issuperset(kernel.inner[-1:]) and not _is_transposed(access, axes)
    )
    extent = vector.extent.constant if vector else 1
    if axes.tile:
        extent = min(extent or TILE_COLUMNS, TILE_COLUMNS)
    copies = 1 if by_lane or len(values) > 600 else 2 if len(values) > 200 or not thorough else 4
    while extent is not None and copies > 1 and copies * lanes > extent:
        copies //= 2
    # Each vector has accumulators of its own, which may fill half of the registers.
    folds = [current.reductions or find(Scan, *current.stores) for current in kernel.passes]
    state = max((sum(len(fold.operands) for fold in group) for group in folds), default=0)
    while copies > 1 and copies * state > target.registers // 2:
        copies //= 2
    return Width(
        lanes,
        lane_bytes,
        copies,
        copies > 1 and lane_bytes == 4 and _should_alternate(kernel, axes),
    )


def _should_alternate(kernel: Kernel, axes: Axes) -> bool:
    """bfloat16 elements widen and narrow with no shuffle in that order; other dtypes need one."""
    moving = [access for access in kernel.accesses if axes.vector in access.free]
    if (
        axes.tile
        or not axes.vector
        or find(Scan, kernel)
        or (kernel.inner and axes.vector in kernel.outer)
    ):
        return False
    plain = all(
        x.index[0].stride(axes.vector) is ONE
        and x.mask is TRUE
        and not (isinstance(x, Store) and x.combine)
        for x in moving
    )
    return plain and 3 * sum(x.tensor.dtype is DType.bfloat16 for x in moving) >= 2 * len(moving)
