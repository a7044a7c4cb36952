"""What only tracing can make, in a real package: own folds, gradients and masked writes."""

import pytest
import torch
import torch.nn.functional as F

import aot
from aot.reference.check import check_op
from tests.conformance.judge import best_tier, package_for
from tests.harness import op
from tests.trace.test_gradients import Recurrence
from tests.trace.test_own_folds import argmin, then
from tests.trace.test_writes import CACHE, update_cache


def distinct_slots(sizes, dtypes):
    slots = torch.randperm(sizes["S"] + sizes["N"])[: sizes["N"]]
    return {"slot": slots.where(slots < sizes["S"], -1)}


def pooled(x, weight):
    return F.avg_pool1d(F.conv1d(x, weight, padding=1), 2)


OPS = {
    "own_argmin": op(argmin, {"x": "float32[M, N]"}),
    "recurrence": op(lambda x: aot.scan(then, (x.sigmoid(), x), -1)[1], {"x": "float32[M, N]"}),
    "own_gradient": op(lambda x: Recurrence.apply(x * 4), {"x": "float32[M, N]"}, backward=True),
    "layer_norm": op(
        lambda x, w, eps: F.layer_norm(x, w.shape, w, eps=eps),
        {"x": "bfloat16[..., D]", "w": "bfloat16[D]", "eps": "float"},
        backward=True,
    ),
    "pooled": op(pooled, {"x": "float32[B, 2, L+2]", "weight": "float32[4, 2, 3]"}, backward=True),
    "update_cache": op(update_cache, CACHE, samples=distinct_slots),
}


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def target(request):
    return request.param, package_for(OPS, best_tier(), request.param, jobs=2)


@pytest.mark.parametrize("name", OPS)
def test_agrees_with_eager(target, name):
    device, built = target
    assert name not in built.failures, built.failures[name]
    kernels = {device: getattr(built.module, name)}
    assert check_op(built.ops[name].traced, OPS[name]["function"], kernels, device)
