"""The schedules for images: padded bands, a plane to a lane, and rows whose ends are gathered.

The data are small whole numbers, so that every order of summing gives eager's very bits.
"""

import pytest
import torch
import torch.nn.functional as F

from aot.cpu.tiers import TIERS
from tests.conformance.judge import best_tier
from tests.cpu.interpreted import scheduled
from tests.harness import build, op
from tests.trace.tracing import trace

BANDS, PLANES, ANY = "padded bands", "a plane to a lane", "any size"


def depthwise(size, dtype="float32", **settings):
    def function(x, w):
        return F.conv2d(x, w, groups=x.shape[0], **settings)

    return op(function, {"x": f"{dtype}[C, H, W]", "w": f"{dtype}[C, 1, {size[0]}, {size[1]}]"})


def image(function, dtype="float32"):
    return op(function, {"x": f"{dtype}[C, H, W]"})


def volume(x):
    return F.max_pool3d(x[None] - 5, (3, 2, 4), 1, 1)


CASES = {
    "wide": (BANDS, depthwise((5, 7), padding=(2, 3))),
    "strided": (BANDS, depthwise((3, 3), "bfloat16", padding=1, stride=(3, 2))),
    "dilated": (BANDS, depthwise((2, 3), "float64", padding=(3, 10), dilation=(2, 9))),
    "largest": (BANDS, image(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True))),
    "around": (BANDS, image(lambda x: x - F.max_pool2d(x * x - 5, 3, 1, 1))),
    "volume": (BANDS, image(volume)),
    "peaks": (PLANES, image(lambda x: F.adaptive_max_pool2d(x, (3, 5), True), "float16")),
    "resized": (PLANES, image(lambda x: F.interpolate(x, 23, mode="nearest-exact"), "uint8")),
    "picked": (PLANES, image(lambda x: x[..., torch.arange(x.shape[2]) ** 2 % x.shape[2]] * 2)),
    "edged": (ANY, image(lambda x: F.pad(x, (4, 3, 0, 1), "replicate"), "int16")),
}


def assert_exact(kernel, table, channels, height, width, margin=0):
    inputs = {}
    for name, declared in table["args"].items():
        dtype, dimensions = declared[:-1].split("[")
        sizes = {"C": channels, "H": height, "W": width}
        shape = [int(sizes.get(dim, dim)) for dim in dimensions.split(", ")]
        whole = torch.randint(0, 4, [n + margin for n in shape]).to(getattr(torch, dtype))
        inputs[name] = whole[tuple(map(slice, shape))]
    got, wanted = kernel(**inputs), table["function"](**inputs)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, msg=f"{channels} x {height} x {width}")


@pytest.mark.parametrize("name", CASES)
def test_they_are_sound(name):
    (schedule, table), reached = CASES[name], set()
    kernel = scheduled(trace(**table), TIERS["avx2"], reached)
    for sizes in [(67, 2, 7)] if schedule == PLANES else [(2, 1, 2), (1, 30, 11)]:
        assert_exact(kernel, table, *sizes)
    assert any(schedule in each for each in reached)


def box_sums(x):
    padded, (height, width) = F.pad(x, (1, 1, 1, 1)), x.shape[-2:]
    return sum(padded[..., y : y + height, at : at + width] for y in range(3) for at in range(3))


def filtered(x):
    padded = F.pad(x, (2, 2))
    return sum(padded[..., at : at + x.shape[-1]] for at in range(5))


@pytest.mark.parametrize(("function", "shape"), [(box_sums, "..., H, W"), (filtered, "..., W")])
def test_bands_take_any_leading_dimensions(function, shape):
    x, reached = torch.randint(0, 4, (2, 5, 7)).float(), set()
    kernel = scheduled(trace(function, {"x": f"float32[{shape}]"}), TIERS["avx2"], reached)
    assert torch.equal(kernel(x=x), function(x)) and reached == {BANDS}


def test_the_padding_past_an_image_fails_no_check():
    def function(x):
        return 1000 // box_sums(x)

    x = torch.randint(1, 4, (9, 5))
    kernel = scheduled(trace(function, {"x": "int64[H, W]"}), TIERS["avx2"], set())
    assert torch.equal(kernel(x=x), function(x))


@pytest.fixture(scope="module")
def package():
    return build({name: table for name, (_, table) in CASES.items()}, cpu=(best_tier(),)).module


@pytest.mark.parametrize("name", CASES)
def test_they_give_eagers_bits(package, name):
    widths = [*range(2, 36), 63, 64, 65, *range(120, 131)]
    sizes = [(3, n % 9 + 1, n) for n in widths] + [(2, n, 9) for n in (27, 28, 29, 57, 90)]
    for shape in [*sizes, *((n, 6, 10) for n in (63, 64, 65, 95, 96, 200))]:
        for margin in (0, 3):
            assert_exact(getattr(package, name), CASES[name][1], *shape, margin)
