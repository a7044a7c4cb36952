"""Sorting on each CPU tier, and its schedules on the loop IR's interpreter."""

import pytest
import torch

from aot.cpu.tiers import TIERS
from aot.reference.expected import Expected
from tests.cpu.interpreted import scheduled
from tests.cpu.tiers import RUNNABLE
from tests.harness import build
from tests.sorting.programs import OPS, calls, hard_rows
from tests.trace.tracing import trace

# Between them, these sort both widths of key, in whole and in part.
_ON_EVERY_TIER = ["values", "wide_values", "median"]
_TIERS = [tier for tier in RUNNABLE if tier not in ("portable16", "amx")]
# On both sides of each network's length, and long enough to be split.
_LENGTHS = [1, 2, 7, 16, 17, 33, 64, 65, 129, 256, 257, 700, 4099, 70001]


@pytest.fixture(scope="module", params=_TIERS)
def built(request):
    return build({name: OPS[name] for name in _ON_EVERY_TIER}, cpu=[request.param])


def _check(built, name):
    for arguments in calls(name, _LENGTHS):
        expected = Expected(built.ops[name].traced, OPS[name]["function"], arguments)
        assert expected.mismatch(getattr(built.module, name)) is None, arguments["x"].shape


@pytest.mark.parametrize("name", _ON_EVERY_TIER)
def test_hard_rows(built, name):
    _check(built, name)


@pytest.mark.slow
def test_every_way_to_sort():
    every_op = build(OPS, cpu=_TIERS[-1:])
    for name in OPS:
        _check(every_op, name)


def test_one_thread_sorts_a_long_row_whole(built):
    x, runtime = torch.randn(1, 70_001), built.module.runtime
    runtime.set_num_threads(1)
    try:
        assert torch.equal(built.module.values(x), OPS["values"]["function"](x))
    finally:
        runtime.set_num_threads(0)


def test_every_short_length(built):
    for length in range(600):
        x = hard_rows(length, torch.int64).T.contiguous()
        assert torch.equal(built.module.wide_values(x), x.sort(0, descending=True).values)


def test_the_schedules_stay_in_bounds_and_do_not_race(monkeypatch):
    monkeypatch.setattr("aot.cpu.schedule.sorting._LONG_ROW", 20)
    reached = set()
    for name in ("values", "nanmedian"):
        traced = trace(**OPS[name])
        kernel = scheduled(traced, TIERS["avx2"], reached)
        for arguments in calls(name, [5, 21]):
            arguments["x"] = arguments["x"][::4]
            assert Expected(traced, OPS[name]["function"], arguments).mismatch(kernel) is None
    assert {"in parts", "a row to a task"} <= reached
