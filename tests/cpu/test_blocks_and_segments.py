"""Sliding windows and sums of segments, whose CPU schedules take in several steps of a plan."""

import pytest
import torch
import torch.nn.functional as F

import aot
from aot.cpu.tiers import TIERS
from tests.cpu.interpreted import scheduled
from tests.fuse.planned import planned
from tests.trace.tracing import trace


def _means(x, w):
    return x.unfold(-1, w, 1).mean(-1)


def _causal(x, w):
    return F.pad(x, (w - 1, 0)).unfold(-1, w, 1).amax(-1)


def _statistics(x, w):
    windows = (x * 2).unfold(-1, w, 1)
    return windows.sum(-1), windows.argmax(-1)


def _smoothed_twice(x, w):
    return aot.loop(2, lambda _, y: (_means(F.pad(y, (w - 1, 0)), w),), (x,))[0]


@pytest.mark.parametrize(
    ("function", "goes_by_blocks"),
    # An array of the result's shape may be the result, so its blocks cannot run side by side.
    [(_statistics, True), (_causal, False), (_smoothed_twice, True)],
)
def test_windows(function, goes_by_blocks):
    args, reached = {"x": "float64[..., N]", "w": "int=W"}, set()
    traced = trace(function, args, require=["1 <= W <= N"])
    kernel, x = scheduled(traced, TIERS["avx512"], reached), torch.randn(2, 60).double()[:, :53]
    for w in (2, 25, 53):
        torch.testing.assert_close(kernel(x=x, w=w), function(x, w))
    assert ("by blocks" in reached) == goes_by_blocks


def test_windows_that_are_the_terms_of_segments():
    def function(x):
        peaks = x.unfold(-1, 40, 1).amax(-1)
        return torch.segment_reduce(peaks, "sum", offsets=torch.arange(4) * peaks.numel() // 3)

    traced, reached = trace(function, {"x": "float64[N]"}, sizes=[{"N": 90}]), set()
    x = torch.randn(70).double()
    torch.testing.assert_close(scheduled(traced, TIERS["avx2"], reached)(x=x), function(x))
    assert "by blocks" in reached


def _sparse_product(offsets, columns, values, x):
    return torch.segment_reduce(values * x[columns], "sum", offsets=offsets)


def _row_means(offsets, columns, values, x):
    rows = torch.stack([values, values.exp()]).half()
    return torch.segment_reduce(rows, "mean", offsets=offsets.expand(2, -1), axis=1, initial=1)


def _plain_sums(offsets, columns, values, x):
    return torch.segment_reduce(values, "sum", offsets=offsets)


@pytest.mark.parametrize("function", [_sparse_product, _row_means, _plain_sums])
def test_segments(function, monkeypatch):
    monkeypatch.setattr("aot.cpu.segments._BATCH", 16)
    monkeypatch.setattr("aot.cpu.segments._SEGMENTS_IN_A_TASK", 64)
    args = {"offsets": "int32[M+1]", "columns": "int64[K]", "values": "float32[K]"}
    traced = trace(function, args | {"x": "float32[7]"}, samples={"offsets": [0, 1]})
    given = {"columns": torch.randint(7, [45]), "values": torch.randn(45), "x": torch.randn(7)}
    given["values"][[1, 24]] = torch.nan
    for kernel in (scheduled(traced, TIERS["avx2"], set()), planned(traced)):
        for offsets in ([2, 2, 3, 24, 25, 44], [0, 45], [3] * 66 + [45] * 2):
            given["offsets"] = torch.tensor(offsets, dtype=torch.int32)
            wanted = function(**given)
            torch.testing.assert_close(kernel(**given), wanted, equal_nan=True, atol=9e-3, rtol=0)
        for offsets in ([0, 46], [-1, 4], [0, 9, 8]):
            with pytest.raises((ValueError, IndexError)):
                kernel(**given | {"offsets": torch.tensor(offsets, dtype=torch.int32)})
