"""The schedules that are worth timing for a step at one size."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from aot.cuda import layout
from aot.cuda.schedule import MAX_WARPS, Schedule, Style, resident_rows
from aot.ir.kernel import Kernel

_FEW_ROWS = 4096


def candidates(kernel: Kernel, rows: int, length: int) -> list[Schedule]:
    """Some may not fit the call: a vector needs alignment."""
    if not kernel.inner:
        found = [*_flat(kernel), *(_tiles(kernel) if len(kernel.outer) > 1 else ())]
    elif layout.runs_down_columns(kernel):
        found = [*_columns(kernel, length)]
    else:
        found = [*_resident_rows(kernel, length), *_looped_rows(kernel, rows, length)]
    return list(dict.fromkeys(found))


def _flat(kernel: Kernel) -> Iterator[Schedule]:
    vector = layout.vector_along(kernel, layout.fastest_outer(kernel))
    for warps, repeats in product((4, 8), (1, 2, 4)):
        schedule = Schedule(Style.FLAT, 1, 32 * warps * repeats, vector, warps, dense=True)
        yield schedule
        yield replace(schedule, peeled=vector > 1)
        yield replace(schedule, fast=schedule.fast * 2, vector=1)


def _tiles(kernel: Kernel) -> Iterator[Schedule]:
    shapes = ((4, 256), (8, 128), (16, 64), (32, 32), (64, 32), (32, 64), (64, 64), (32, 128))
    for (slow, fast), warps in product(shapes, (4, 8)):
        yield Schedule(Style.TILES, slow, fast, 1, warps, dense=True)


def _columns(kernel: Kernel, length: int) -> Iterator[Schedule]:
    vector = layout.vector_along(kernel, layout.fastest_outer(kernel))
    shapes = ((1, 256), (8, 32), (32, 8))
    for (slow, fast), width, unroll, split in product(shapes, {1, vector}, (4, 8), (False, True)):
        if not split or length > 4 * slow * unroll:
            schedule = Schedule(Style.COLUMNS, slow, fast, width, 8, unroll, dense=True)
            yield replace(schedule, split=split)
            yield replace(schedule, split=split, magic_zero=unroll == 8)


def _row_alignments(kernel: Kernel) -> Iterator[tuple[int, bool]]:
    """Vector widths, and whether to peel."""
    vector = layout.vector_along(kernel, kernel.inner[-1])
    yield from ((1, False), (vector, False))
    if vector > 1 and layout.can_peel(kernel):
        yield vector, True


def _resident_rows(kernel: Kernel, length: int) -> Iterator[Schedule]:
    width = max(1 << (length - 1).bit_length(), 8)
    for (vector, peeled), per_thread in product(_row_alignments(kernel), (8, 16, 32, 64)):
        schedule = resident_rows(width, vector, per_thread)
        if schedule.warps <= MAX_WARPS:
            yield replace(schedule, peeled=peeled, dense=True)


def _looped_rows(kernel: Kernel, rows: int, length: int) -> Iterator[Schedule]:
    shapes = ((4, 4), (1, 4), (1, 8), (1, 16), (1, 32))
    for (vector, peeled), (slow, warps), loads in product(_row_alignments(kernel), shapes, (2, 4)):
        fast = 32 * warps // slow * (4 if vector == 1 and slow == 1 else 1)
        schedule = Schedule(Style.ROWS, slow, fast, vector, warps, loads, peeled=peeled, dense=True)
        if schedule.step > 2 * length or (warps < 8 and length > 256 * schedule.step):
            continue
        yield schedule
        if warps == 8:
            yield replace(schedule, magic_zero=loads == 4)
            if rows <= _FEW_ROWS and length > 4 * schedule.step:
                yield replace(schedule, split=True)
