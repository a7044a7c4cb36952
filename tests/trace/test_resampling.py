"""Resizing and sampling read the pixels that eager reads. A NaN shows each one that is read."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import inf, nan

from aot.reference.interpreted import interpreted
from tests.trace.tracing import trace

TOLERANCES = {"float32": 1e-5, "float64": 1e-13, "bfloat16": 0.15}
# Ties that the dtype or eager's choice of kernel turns, sizes that stay, and whole ratios.
RESIZES = [(2, 41), (2, 141), (84, 160), (84, 60), (26, 44), (7, 7), (1, 5), (5, 1), (9, 27)]


def with_holes(*shape, dtype):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(getattr(torch, dtype))
    x.view(-1)[2::11] = nan
    if dtype != "bfloat16":  # where a small weight may be rounded to 0, or not
        x.view(-1)[5::17] = inf
    return x


def assert_close(found, expected, dtype):
    limit = TOLERANCES[dtype]
    torch.testing.assert_close(found, expected, rtol=limit, atol=limit, equal_nan=True)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("mode", "rank", "settings"),
    [
        *itertools.product(["nearest", "nearest-exact"], [1, 2], [{}]),
        ("linear", 1, {}),
        ("bilinear", 2, {"align_corners": True}),
        ("bilinear", 2, {"antialias": True}),
        ("bicubic", 2, {}),
    ],
)
def test_a_resize_and_its_gradient(mode, rank, settings, dtype):
    def function(x, n):
        return F.interpolate(x, [3, n][-rank:], mode=mode, **settings)

    args = {"x": f"{dtype}[1, 1, {'3, ' * (rank - 1)}W]", "n": "int=V"}
    op = interpreted(trace(function, args, backward=True))
    for old, new in RESIZES:
        x = with_holes(1, 1, *[3, old][-rank:], dtype=dtype).requires_grad_()
        results = op(x=x, n=new), function(x, new)
        assert_close(*results, dtype)
        seed = with_holes(*results[0].shape, dtype=dtype)
        assert_close(*(torch.autograd.grad(result, x, seed) for result in results), dtype)


@pytest.mark.parametrize("channels", [3, 4])
def test_eager_has_another_kernel_for_channels_last(channels):
    def function(x):
        return F.interpolate(x.permute(0, 3, 1, 2), (2, 160))

    x = torch.randn(1, 2, 84, channels, dtype=torch.float64)
    assert torch.equal(interpreted(trace(function, {"x": "float64[1, 2, W, C]"}))(x=x), function(x))


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample_at_ties_edges_and_wild_places(mode, padding, dtype):
    def function(x, grid):
        return [F.grid_sample(x, grid, mode, padding, corners) for corners in (False, True)]

    op = interpreted(trace(function, {"x": f"{dtype}[1, 1, H, W]", "grid": f"{dtype}[1, P, Q, 2]"}))
    ties = (torch.arange(-12, 13, dtype=torch.float64) / 6).to(getattr(torch, dtype))
    wild = ties.new_tensor([nan, inf, -inf, 1e30, 3e9, -7e4])
    places = torch.cat((ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1), wild))
    grid = torch.stack(torch.meshgrid(places, places, indexing="ij"), -1)[None]
    for shape in ((1, 1), (4, 3), (3, 7)):
        x = with_holes(1, 1, *shape, dtype=dtype)
        assert_close(op(x=x, grid=grid), function(x, grid), dtype)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("aligns", [False, True])
def test_antialiased_bytes_are_eagers_to_the_bit(mode, aligns):
    def resize(x, height, width):
        return F.interpolate(x, (height, width), mode=mode, antialias=True, align_corners=aligns)

    traced = trace(resize, {"x": "uint8[1, C, H, W]", "height": "int=A", "width": "int=B"})
    generator = torch.Generator().manual_seed(0)
    for _ in range(12):
        channels, *sides = (torch.randint(1, n, (), generator=generator) for n in (7, *[50] * 4))
        x = torch.randint(256, (1, channels, *sides[:2]), dtype=torch.uint8, generator=generator)
        for height, width in (map(int, sides[2:]), (x.shape[2], 7)):
            found = interpreted(traced)(x=x, height=height, width=width)
            assert torch.equal(found, resize(x, height, width))
