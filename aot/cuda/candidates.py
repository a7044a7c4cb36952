"""The schedules that are worth timing for a step at one size."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from aot.cuda import layout
from aot.cuda.routes import Step
from aot.cuda.schedule import MAX_WARPS, Schedule, Style, resident_rows

_FEW_ROWS = 4096


def candidates(step: Step, rows: int, length: int) -> list[Schedule]:
    """Some may not fit the call: a vector needs alignment."""
    kernel = step.dense
    if not kernel.inner:
        found = [*_flat(step), *(_tiles(step) if len(kernel.outer) > 1 else ())]
    elif layout.runs_down_columns(kernel):
        found = [*_columns(step, length)]
    else:
        found = [*_resident_rows(step, length), *_looped_rows(step, rows, length)]
    return list(dict.fromkeys(found))


def _flat(step: Step) -> Iterator[Schedule]:
    vector = layout.vector_along(step.dense, layout.fastest_outer(step.dense))
    for warps, repeats in product((4, 8), (1, 2, 4)):
        schedule = Schedule(Style.FLAT, 1, 32 * warps * repeats, vector, warps, dense=True)
        yield schedule
        yield replace(schedule, peeled=vector > 1)
        yield replace(schedule, fast=schedule.fast * 2, vector=1)


def _tiles(step: Step) -> Iterator[Schedule]:
    shapes = ((4, 256), (8, 128), (16, 64), (32, 32), (64, 32), (32, 64), (64, 64), (32, 128))
    for (slow, fast), warps in product(shapes, (4, 8)):
        yield Schedule(Style.TILES, slow, fast, 1, warps, dense=True)


def _columns(step: Step, length: int) -> Iterator[Schedule]:
    vector = layout.vector_along(step.dense, layout.fastest_outer(step.dense))
    shapes = ((1, 256), (8, 32), (32, 8))
    for (slow, fast), width, unroll, split in product(shapes, {1, vector}, (4, 8), (False, True)):
        if not split or length > 4 * slow * unroll:
            schedule = Schedule(Style.COLUMNS, slow, fast, width, 8, unroll, dense=True)
            yield replace(schedule, split=split)
            yield replace(schedule, split=split, magic_zero=unroll == 8)


def _row_alignments(step: Step) -> Iterator[tuple[int, bool]]:
    """Vector widths, and whether to peel."""
    vector = layout.vector_along(step.dense, step.dense.inner[-1])
    yield from ((1, False), (vector, False))
    if vector > 1 and layout.can_peel(step.dense):
        yield vector, True


def _resident_rows(step: Step, length: int) -> Iterator[Schedule]:
    width = max(1 << (length - 1).bit_length(), 8)
    for (vector, peeled), per_thread in product(_row_alignments(step), (8, 16, 32, 64)):
        schedule = resident_rows(width, vector, per_thread)
        if schedule.warps <= MAX_WARPS:
            yield replace(schedule, peeled=peeled, dense=True)


def _looped_rows(step: Step, rows: int, length: int) -> Iterator[Schedule]:
    shapes = ((4, 4), (1, 4), (1, 8), (1, 16), (1, 32))
    for (vector, peeled), (slow, warps), loads in product(_row_alignments(step), shapes, (2, 4)):
        fast = 32 * warps // slow * (4 if vector == 1 and slow == 1 else 1)
        schedule = Schedule(Style.ROWS, slow, fast, vector, warps, loads, peeled=peeled, dense=True)
        if schedule.step > 2 * length or (warps < 8 and length > 256 * schedule.step):
            continue
        yield schedule
        if warps == 8:
            yield replace(schedule, magic_zero=loads == 4)
            if rows <= _FEW_ROWS and length > 4 * schedule.step:
                yield replace(schedule, split=True)
