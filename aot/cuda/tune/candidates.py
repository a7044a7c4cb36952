"""The schedules that are worth timing for a step at one size."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from aot.cuda.schedule import access
from aot.cuda.schedule.base import MAX_WARPS, Schedule
from aot.cuda.schedule.folds import Columns, Rows, resident_rows
from aot.cuda.schedule.pointwise import Flat, Pairwise, Tiles
from aot.cuda.schedule.target import TARGET
from aot.cuda.schedule.words import in_words
from aot.ir.control.recurrence import recurrence_of
from aot.ir.kernel import Kernel

_FEW_ROWS = 1024
_MANY_COLUMNS = 1 << 15


def candidates(kernel: Kernel, rows: int, length: int) -> list[Schedule]:
    """Some may not fit the call: a vector needs alignment."""
    if recurrence_of(kernel):
        return []
    if not kernel.inner:
        has_tiles = access.crossing_axis(kernel) or access.stencil_axis(kernel)
        found: list[Schedule] = [
            *_flat(kernel, length if len(kernel.outer) > 1 else rows),
            *(_tiles() if has_tiles else ()),
        ]
        if worded := in_words(kernel):
            found += [replace(x, words=True) for x in _flat(worded[0], length) if not x.peeled]
    elif access.runs_down_columns(kernel):
        found = [*_columns(kernel, rows, length)]
    else:
        found = [*_rows(kernel, rows, length)]
    if access.pairwise_axes(kernel) and length <= TARGET.most_pairwise_terms:
        shapes = product(((32, 32), (8, 128), (16, 128)), (2, 4))
        found += [Pairwise(*shape, unroll=copies) for shape, copies in shapes]
    return [replace(schedule, dense=True) for schedule in dict.fromkeys(found)]


def _flat(kernel: Kernel, length: int) -> Iterator[Flat]:
    vector = access.vector_along(kernel, access.fastest_outer(kernel))
    collides = access.merges_collisions(kernel)
    for warps, repeats in product((4, 8), (1, 2, 4)):
        threads = 32 * warps
        if not collides:
            yield Flat(1, threads * repeats, vector, warps, peeled=length % vector > 0)
        if collides or length % vector:
            yield Flat(1, 2 * threads * repeats, 1, warps)


def _tiles() -> Iterator[Schedule]:
    shapes = ((4, 128), (4, 256), (8, 128), (16, 64), (32, 64), (64, 32), (32, 128), (64, 128))
    for (slow, fast), warps in product(shapes, (4, 8)):
        yield Tiles(slow, fast, 1, warps)


def _columns(kernel: Kernel, columns: int, length: int) -> Iterator[Schedule]:
    vector = access.vector_along(kernel, access.fastest_outer(kernel))
    split = columns < _MANY_COLUMNS and length >= 1024
    shapes = ((1, 256), (1, 64), (8, 32), (32, 8))
    for (slow, fast), width, unroll in product(shapes, (1, vector), (4, 8)):
        warps = min(slow * fast // 32, 8)
        schedule = Columns(slow, fast, width, warps, unroll, split=split)
        yield schedule
        yield replace(schedule, magic_zero=unroll == 8 and warps == 8)
    yield Columns(1, 128, 1, 4, 32, split=split)


def _rows(kernel: Kernel, rows: int, length: int) -> Iterator[Schedule]:
    vector = access.vector_along(kernel, kernel.inner[-1])
    peeled = length % vector > 0 and access.can_peel(kernel)
    vector = 1 if length % vector and not peeled else vector
    for per_thread in (8, 16, 32, 64):
        schedule = resident_rows(max(1 << (length - 1).bit_length(), 8), vector, per_thread)
        if schedule.warps <= MAX_WARPS:
            yield replace(schedule, peeled=peeled)
    for threads in (2, 4, 8, 16):
        if 2 <= (unroll := -(-length // threads)) <= 8:
            yield Rows(128 // threads, threads, unroll=unroll, resident=True)
    shapes = ((4, 4), (1, 4), (1, 8), (1, 16), (1, 32))
    for (slow, warps), unroll in product(shapes, (2, 4)):
        fast = 32 * warps // slow * (4 if vector == 1 and slow == 1 else 1)
        schedule = Rows(slow, fast, vector, warps, unroll, peeled=peeled)
        if schedule.step > 2 * length or (warps < 8 and length > 256 * schedule.step):
            continue
        yield schedule
        if warps == 8:
            yield replace(schedule, magic_zero=unroll == 4)
            if rows <= _FEW_ROWS and length > 4 * schedule.step:
                yield replace(schedule, split=True)
