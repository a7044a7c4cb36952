"""Every kind of loop, on the interpreter that finds overruns, unwritten reads and races."""

from dataclasses import replace

import pytest
import torch

from aot.cpu.schedule.vectors import Span
from aot.cpu.tiers import TIERS
from aot.ir.index import as_index, minimum
from aot.reference.regions import ScheduleError
from tests.cpu.interpreted import _checked_routine, scheduled
from tests.cpu.test_loops import CASES, array
from tests.trace.tracing import trace

# With thresholds so low that small arrays reach every schedule.
SMALL = replace(
    TIERS["avx2"],
    few_tasks=4,
    small_work=16,
    longest_row=64,
    long_row=40,
    row_part=24,
    tallest_column=16,
    tall_column=8,
    column_part=6,
    pointwise_block=32,
    strip=32,
    reread_strip=32,
)
SIZES = [(5, 43, False), (19, 3, True), (2, 70, True)]


def run_case(name, sizes, reached):
    table = CASES[name]
    dtype = table["dtypes"]["T"][0]
    args = {key: declared.replace("T", dtype) for key, declared in table["args"].items()}

    kernel = scheduled(trace(table["function"], args), SMALL, reached)
    for m, n, sliced in sizes:
        inputs = {key: array(declared, m, n, sliced) for key, declared in args.items()}
        got, wanted = kernel(**inputs), table["function"](*inputs.values())
        wanted = tuple(wanted) if isinstance(wanted, tuple) else wanted
        torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_schedules_are_sound_and_right(name):
    torch.manual_seed(0)
    run_case(name, SIZES, set())


def test_small_thresholds_reach_the_special_schedules():
    reached = set()
    run_case("row_passes", SIZES, reached)
    assert {name.split(", ")[1] for name in reached} == {"split", "short rows", "any size"}


@pytest.mark.parametrize(
    ("end", "error"),
    [
        (lambda begin, length, extent: begin + length, "outside"),
        (lambda begin, length, extent: minimum(begin + length + 1, extent), "race"),
    ],
)
def test_a_fault_planted_in_a_schedule_is_found(monkeypatch, end, error):
    def block(number, length, extent):
        return Span(as_index(number) * length, end(as_index(number) * length, length, extent))

    _checked_routine.cache_clear()
    monkeypatch.setattr(Span, "block", block)
    with pytest.raises(ScheduleError, match=error):
        run_case("pointwise", SIZES[:1], set())
    _checked_routine.cache_clear()
