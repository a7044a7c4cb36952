"""Convolutions with captured filters, alone and in networks."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from aot.cpu.products.constant_filters import ConstantFilters
from aot.cpu.scheduled import scheduled_steps
from aot.cpu.tiers import TIERS
from aot.fuse.plan import make_plan
from tests.cpu.interpreted import scheduled
from tests.cpu.products import arrays, assert_like_eager
from tests.cpu.tiers import RUNNABLE
from tests.harness import build, op
from tests.trace.tracing import trace

BEST = [x for x in ("baseline", "avx2", "avx512") if x in RUNNABLE][-1]


def weights(*shape):
    return torch.randint(-1, 2, shape, generator=torch.Generator().manual_seed(0)).float()


STEM, DEEP, LINE, CUBE = (
    weights(*x) for x in [(30, 3, 5, 5), (16, 44, 3, 3), (32, 6, 4), (16, 3, 2, 3, 2)]
)
WIDEN, EACH, NARROW = weights(32, 30, 3, 3), weights(32, 1, 3, 3), weights(16, 32, 2, 2)
SPOILT = DEEP.clone()
SPOILT[3, 5, 0, 1] = torch.inf


def network(x):
    x = F.max_pool2d(F.conv2d(x, STEM, padding=2).clamp(0, 3), 3, 2, 1)
    x = F.conv2d(x, WIDEN, padding=1).clamp(-2, 2)
    x = x + F.conv2d(x, EACH, padding=1, groups=32)
    return F.conv2d(x, NARROW, padding=1)


SHALLOW, MANY = {"x": "float32[B, 3, M, N]"}, {"x": "float32[B, 44, M, N]"}
LAYERS = {
    "strided": (lambda x: F.conv2d(x, STEM, stride=(2, 3), padding=(3, 2)), SHALLOW),
    "dilated": (lambda x: F.conv2d(x, DEEP, padding=2, dilation=2), MANY),
    "filled": (lambda x: F.conv2d(F.pad(x, (1, 1, 2, 0), value=2.0), DEEP), MANY),
    # Eager's own convolution may skip the padding, and with it the NaN.
    "infinite": (lambda x: F.conv2d(F.pad(x, (1, 1, 1, 1)), SPOILT), MANY),
    "line": (lambda x: F.conv1d(x, LINE, stride=2, padding=2), {"x": "float32[B, 6, N]"}),
    "cube": (lambda x: F.conv3d(x, CUBE, padding=1), {"x": "float32[B, 3, 2, M, N]"}),
    "network": (network, SHALLOW),
}


def table(name):
    function, args = LAYERS[name]
    return function, args, [f"{x} > 1" for x in "MN" if x in args["x"]]


def schedules(name, target):
    function, args, require = table(name)
    program = trace(function, args, require=require).variants[0].program
    steps = scheduled_steps(make_plan(program, serial=True), target)
    return [x for step in steps for variant in step.variants for x in variant.schedules]


@pytest.mark.parametrize("name", LAYERS)
def test_filters_are_packed_once(name):
    assert any(isinstance(x, ConstantFilters) for x in schedules(name, TIERS["avx2"]))


def test_images_between_layers_have_their_channels_last():
    written = {x for each in schedules("network", TIERS["avx2"]) for x in each.kernel.writes}
    assert {x.shape[-1].constant for x in written} == {30, 32, None}


@pytest.mark.parametrize("name", ["strided", "infinite", "line"])
def test_layers_are_sound_and_right(name):
    function, args, require = table(name)
    target = replace(TIERS["avx2"], panel_bytes=2048)
    kernel = scheduled(trace(function, args, require=require), target, set())
    assert_like_eager(name, kernel, function, arrays(args, {"B": 1, "M": 2, "N": 3}))


@pytest.fixture(scope="module")
def package():
    ops = {name: op(*table(name)[:2], require=table(name)[2]) for name in LAYERS}
    return build(ops, cpu=(BEST,)).module


@pytest.mark.parametrize("name", LAYERS)
def test_layers_give_eagers_values(package, name):
    function, args = LAYERS[name]
    for at, (b, m, n) in enumerate([(1, 2, 2), (3, 7, 5), (2, 30, 29), (1, 3, 700), (0, 4, 4)]):
        inputs = arrays(args, {"B": b, "M": m, "N": n}, at % 2)
        assert_like_eager(name, getattr(package, name), function, inputs)
