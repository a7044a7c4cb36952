"""Sliding windows by scans."""

import math

import pytest
import torch
import torch.nn.functional as F

from aot.fuse.plan import make_plan
from aot.ir.node import find
from aot.ir.reduce import Reduce, Scan
from aot.reference.expected import Expected
from tests.fuse.planned import planned
from tests.trace.tracing import trace

ARGS = {"x": "float32[M, N]", "w": "int=W"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: x.unfold(1, w, 1).mean(-1),
        lambda x, w: x.unfold(0, w, 2).amax(-1),
        lambda x, w: x.square().unfold(0, w, 1).unfold(1, 30, 1).sum((2, 3)),
        lambda x, w: torch.std_mean((x + 1000).unfold(1, w, 1), -1, correction=0),
        lambda x, w: (x[:, 4:6].double() + 1e6).unfold(0, w, 1).var(-1),
        lambda x, w: (x.unfold(1, w, 1) - x[:, w - 1 :, None]).square().sum(-1),
        lambda x, w: x.round().unfold(1, w, 3).abs().min(-1),
        lambda x, w: F.pad(x > 1, (w, 0)).unfold(1, w, 1).any(-1),
        lambda x, w: F.max_pool1d(x, 41, 1, 20) + F.avg_pool1d(x, 31, 1, 15),
    ],
)
def test_agrees_with_eager_on_both_sides_of_the_switch(function):
    traced = trace(function, ARGS, sizes=[{"M": 60, "N": 60, "W": 9}])
    assert find(Scan, *make_plan(traced.variants[0].program, serial=True).steps)
    x, kernel = (
        torch.randn(51, 50, generator=torch.Generator().manual_seed(0)),
        planned(traced, serial=True),
    )
    x[3, 5], x[45, 35], x[20, 49] = math.nan, math.inf, -math.inf
    for w in (1, 23, 24, 25, 48, 50):
        assert Expected(traced, function, {"x": x, "w": w}).mismatch(kernel) is None


def test_a_huge_value_spoils_only_its_own_windows():
    x = torch.ones(1, 500)
    x[0, 100] = 1e30
    sums = planned(trace(lambda x, w: x.unfold(1, w, 1).sum(-1), ARGS))(x=x, w=50)[0]
    assert (sums[:51] == 50).all() and (sums[101:] == 50).all()


@pytest.mark.parametrize(("length", "kinds"), [(9, {Reduce}), (1000, {Scan})])
def test_a_fixed_window_is_built_one_way(length, kinds):
    def statistics(x):
        windows = x.unfold(0, length, 1)
        return windows.sum(-1), windows.std(-1), windows.argmax(-1), windows.abs().mean(-1)

    traced = trace(statistics, {"x": "float64[N+1000]"})
    steps = make_plan(traced.variants[0].program, serial=True).steps
    assert {kind for kind in (Reduce, Scan) if find(kind, *steps)} == kinds
