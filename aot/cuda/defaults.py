"""The schedules that a step gets with no tuning, and the sizes that each is for.

The shapes and thresholds come from timing the candidates on an H200.
"""

from collections.abc import Iterator
from dataclasses import replace

from aot.cuda import layout
from aot.cuda.layout import Addressings
from aot.cuda.schedule import MAX_WARPS, Schedule, Style, resident_rows
from aot.ir.expr import TRUE, Apply, Expr, at_least
from aot.ir.index import Index, ravel
from aot.ir.kernel import Kernel
from aot.ir.node import find
from aot.ir.ops import MATH_FUNCTIONS

Choice = tuple[Schedule, Expr]

# The longest row that each resident schedule takes.
_WIDTHS = (16, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768)
_FEWER_WIDTHS = (16, 64, 256, 512, 1024, 4096)


def default_schedules(kernels: Addressings) -> Iterator[Choice]:
    """In the order that a call tries them. The last is right for every call."""
    if not kernels.dense.inner:
        return _pointwise(kernels)
    return _columns(kernels) if layout.runs_down_columns(kernels.dense) else _rows(kernels)


def relieved(schedule: Schedule) -> Iterator[Schedule]:
    """What to try in turn for the same calls, if a schedule runs out of registers."""
    if schedule.resident:
        if schedule.warps < MAX_WARPS and schedule.slow == 1:
            yield replace(schedule, warps=2 * schedule.warps)
    elif schedule.unroll > 1:
        yield replace(schedule, magic_zero=True)
        yield replace(schedule, unroll=1)
    elif schedule.slow * schedule.fast > 32 * schedule.warps:
        yield replace(schedule, warps=min(schedule.slow * schedule.fast // 32, 8))


def _thinning(kernel: Kernel) -> int:
    """By how much a long body should cut a thread's elements, to keep its code in bounds."""
    cost = sum(16 if x.op in MATH_FUNCTIONS else 1 for x in find(Apply, kernel))
    return 1 if cost < 128 else 2 if cost < 384 else 4


def _between(size: Index, low: int, high: int | None = None) -> Expr:
    return at_least(size, low) & (TRUE if high is None else at_least(high, size))


def _pointwise(kernels: Addressings) -> Iterator[Choice]:
    kernel = kernels.dense
    fastest, thinning = layout.fastest_outer(kernel), _thinning(kernel)
    scalar = Schedule(Style.FLAT, fast=512 // thinning)
    streams = [x for x in layout.accesses(kernel) if x.offset.free.issuperset(kernel.outer)]
    vector = layout.vector_along(kernel, fastest)
    if fastest is None or any(store.may_collide and store.combine for store in kernel.stores):
        yield replace(scalar, wide=True), TRUE
        return

    # Enough vectors that each thread has 32 bytes on their way.
    loaded = vector * sum(x.itemsize for x in streams if not x.is_store)
    repeats = 1 if loaded >= 32 or thinning > 1 else 2 if loaded >= 16 else 4
    repeats = max(repeats, 4 // vector // thinning)  # and four elements
    aligned = Schedule(Style.FLAT, fast=128 * repeats, vector=vector)
    peeled = replace(aligned, peeled=True, dense=True)
    if crossing := layout.crossing_axis(kernel):
        # A few narrow channels are cheaper to read again than to transpose.
        channels = crossing.extent.constant or layout.VECTOR_BYTES
        crossed = sum(x.itemsize for x in streams if x.is_contiguous_along(crossing))
        if vector > 1 and channels * crossed <= layout.VECTOR_BYTES // vector:
            yield aligned, TRUE
        yield from _tiles(kernels, crossing.extent, fastest.extent, thinning)
    elif stencil := layout.stencil_axis(kernel):
        # Neighbouring rows in one block find each other's elements in the L1 cache.
        large = _between(stencil.extent, 6) & _between(fastest.extent, 96)
        yield Schedule(Style.TILES, 8, 128, warps=8 if thinning > 1 else 4), large

    whole = ravel(kernel.outer, [axis.extent for axis in kernel.outer])
    in_step = all(
        x.offset is whole for x in streams if x.is_store or x.is_contiguous_along(fastest)
    )
    if vector > 1 and in_step and len(kernel.outer) == 1:
        yield peeled, TRUE
    if vector > 1 and not (in_step and len(kernels.strided.outer) == 1):
        yield aligned, TRUE
    if vector == 1 or not in_step:
        yield scalar, TRUE
    elif len(kernel.outer) > 1:
        yield peeled, TRUE
    yield replace(scalar, wide=True), TRUE


def _tiles(kernels: Addressings, down: Index, across: Index, thinning: int) -> Iterator[Choice]:
    """Where the fast axis is short, flat lanes waste nothing and the L1 cache transposes."""
    dense = len(kernels.dense.outer) < len(kernels.strided.outer)
    tile = Schedule(Style.TILES, warps=min(4 * thinning, 8), dense=dense)
    yield replace(tile, slow=4, fast=256), _between(down, 2, 6) & _between(across, 128)
    yield replace(tile, slow=16, fast=64), _between(down, 7, 16) & _between(across, 40)
    if thinning == 1:
        yield replace(tile, slow=32, fast=128), _between(down, 17) & _between(across, 80)
    yield replace(tile, slow=32, fast=64 // thinning), _between(down, 17) & _between(across, 40)
    if dense and (down_axis := layout.crossing_axis(kernels.strided)):
        across_axis = layout.fastest_outer(kernels.strided)
        assert across_axis
        both_long = _between(down_axis.extent, 12) & _between(across_axis.extent, 24)
        yield replace(tile, slow=32, fast=32, dense=False), both_long


def _rows(kernels: Addressings) -> Iterator[Choice]:
    kernel, rows, length = kernels.dense, kernels.rows, kernels.length
    dense = len(kernel.inner) < len(kernels.strided.inner)
    shaped, thinning = kernel if dense else kernels.strided, _thinning(kernel)
    vector = layout.vector_along(shaped, shaped.inner[-1])
    peels = vector > 1 and layout.can_peel(shaped)
    rereads = len(kernel.passes) > 1
    stores_rows = bool(kernel.passes[-1].stores)

    # Peeling serves aligned rows too, but then loads what rows share element by element.
    any_alignment = (vector, True) if peels else (1, False)
    forms = [any_alignment]
    looping = [x for x in layout.accesses(shaped) if x.is_contiguous_along(shaped.inner[-1])]
    shares = any(not x.offset.free.issuperset(shaped.outer) for x in looping)
    if (vector > 4 and (stores_rows or not peels)) or (peels and shares):
        forms.insert(0, (vector, False))

    def looped(form: tuple[int, bool], warps: int) -> Schedule:
        fast = 32 * warps * (4 if form[0] == 1 else 1)
        unroll = 4 // thinning
        return Schedule(Style.ROWS, 1, fast, form[0], warps, unroll, peeled=form[1], dense=dense)

    # Below this many rows, one block for each leaves most of a large GPU idle.
    few = _between(rows, 1, 48 if stores_rows else 640) & _between(length, 32769)
    yield replace(looped(any_alignment, 8), split=True), few
    for at, form in enumerate(forms):
        widths = _WIDTHS if rereads and not at else _FEWER_WIDTHS
        longest = 1024 * 32 // thinning
        if not stores_rows:
            longest = 4096 if rereads else 512
        elif vector > 4:
            longest = min(longest, 16384)
        shortest = 1
        for width in (width for width in widths if width <= longest):
            schedule = resident_rows(width, form[0], 32 // thinning)
            yield replace(schedule, peeled=form[1], dense=dense), _between(length, shortest, width)
            shortest = width + 1
        if stores_rows and rereads:
            # The second pass finds the row in the cache only if few rows are open at once.
            if shortest <= 16384:
                yield looped(form, 8), _between(length, shortest, 16384)
            yield looped(form, 32 if vector <= 4 else 16), _between(length, 16385)
        else:
            if shortest <= 4096:
                yield replace(looped(form, 4), slow=4, fast=32), _between(length, shortest, 4096)
            yield looped(form, 4), _between(length, 4097)
    general = Schedule(Style.ROWS, 4, 32, unroll=4 // thinning, wide=True)
    if dense or rows.constant is not None:
        yield replace(general, slow=1, fast=256, warps=8, split=True), few
    yield general, TRUE


def _columns(kernels: Addressings) -> Iterator[Choice]:
    kernel, columns, length = kernels.dense, kernels.rows, kernels.length
    dense = len(kernel.inner) < len(kernels.strided.inner)
    unroll = 4 // _thinning(kernel)
    tile = Schedule(Style.COLUMNS, 8, 32, warps=8, unroll=2 * unroll, dense=dense)
    vector = layout.vector_along(kernel, layout.fastest_outer(kernel))
    plenty = _between(columns, 1 << 18) | at_least(16, length)
    few = _between(columns, 1, 1 << 14) & _between(length, 1024)
    yield replace(tile, slow=64, fast=4, split=True), few & at_least(12, columns)
    for width in dict.fromkeys((vector, 1)):
        shorter = replace(tile, vector=width, unroll=unroll)
        yield replace(shorter if width > 1 else tile, slow=1, fast=256), plenty
        if width > 1:
            yield replace(shorter, split=True), few & at_least(columns, 24 * width)
        if vector > 4 and width > 1:
            yield replace(shorter, slow=16, fast=16), at_least(columns, 24 * width)
    general = replace(tile, unroll=unroll, dense=False, wide=True)
    yield replace(general, split=True), few
    yield general, TRUE
