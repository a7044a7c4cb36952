"""Conversions, long sums and cheaper arithmetic keep their promises."""

import pytest
import torch
import torch.nn.functional as F

from tests.cpu.tiers import RUNNABLE
from tests.harness import build, op

NARROW = ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


def narrowing(name):
    return op(lambda x: x.to(getattr(torch, name)), {"x": "float32[N]"})


def add_to_only_row(row, at, x):
    row.unsqueeze(0).index_add_(0, at, x)


def to_float8(x):
    scale = x.abs().amax(1, keepdim=True) / 448
    return tuple(y.to(torch.float8_e4m3fn) for y in (x / scale, x.float() / scale.float() * 0.75))


def floored_in_a_result(x, by, at):
    quotients = (x / by).index_fill(1, at, 0.0)
    return quotients, quotients.floor()


def floored_in_an_argument(cache, x, by):
    cache[1:] = (x / by)[1:]
    return cache.floor()


def end_of_a_long_resize(x):
    return F.interpolate(x[None, None], size=2**24 + 999)[0, 0, -1200:]


def unpacked(x, packed):
    return x * (packed.view(torch.int32) & 15), torch.where(x > 0, packed, 0).view(torch.int32)


@pytest.fixture(scope="module", params=[tier for tier in RUNNABLE if tier != "portable16"])
def package(request):
    matrix = {"x": "float32[M, N]"}
    ops = {
        "widen": op(lambda x: x.float(), {"x": "T[N]"}, dtypes={"T": NARROW}),
        **{f"to_{name}": narrowing(name) for name in NARROW},
        "sums": op(lambda x: (x.sum(0), x.sum(1)), matrix),
        "divided": op(lambda x, by: x / by, {**matrix, "by": "float32[M, 1]"}),
        "floored": op(lambda x, by: (x / by).floor(), {**matrix, "by": "float32[M, 1]"}),
        "floored_in_a_result": op(
            floored_in_a_result, {**matrix, "by": "float32[M, 1]", "at": "int64[K]"}
        ),
        "floored_in_an_argument": op(
            floored_in_an_argument, {"cache": "float32[M, N]!", **matrix, "by": "float32[M, 1]"}
        ),
        "end_of_a_long_resize": op(end_of_a_long_resize, {"x": "float32[N]"}),
        "unpacked": op(unpacked, {"x": "bfloat16[M, N]", "packed": "float32[M, 1]"}),
        "to_float8": op(to_float8, {"x": "bfloat16[M, N]"}),
        "odds": op(lambda x: 1 / (1 - x / x.sum(1, keepdim=True)), matrix),
        "transposed_argmax": op(lambda x: x.t().argmax(), matrix),
        "peaks": op(lambda x, y: (*x.max(1), *y.min(0)), {**matrix, "y": "float32[N, M]"}),
        "add_to_only_row": op(
            add_to_only_row, {"row": "float32[D]!", "at": "int64[N]", "x": "float32[N, D]"}
        ),
        "softmax": op(lambda x: (x * 1e30).softmax(-1), matrix),
        "gelu": op(lambda x: F.gelu(x), {"x": "T[N]"}, dtypes={"T": ["float16", "bfloat16"]}),
        "sigmoid": op(lambda x: x.sigmoid(), {"x": "T[N]"}, dtypes={"T": ["float16", "bfloat16"]}),
    }
    return build(ops, cpu=(request.param,)).module


def every_value(dtype):
    whole = torch.int16 if dtype.itemsize == 2 else torch.int8
    return torch.arange(1 << 8 * dtype.itemsize).to(whole).view(dtype)


def assert_same(got, wanted):
    got, wanted = got.float(), wanted.float()
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got.signbit()[got == 0], wanted.signbit()[wanted == 0])


@pytest.mark.parametrize("name", NARROW)
def test_narrow_floats_convert_as_in_eager(package, name):
    dtype = getattr(torch, name)
    values = every_value(dtype)
    assert_same(package.widen(values), values)
    # Each value of the 16 leading bits, then ties and their neighbours at each format's last place.
    low = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    wide = (
        (torch.arange(1 << 16)[:, None] << 16 | low).to(torch.int32).view(torch.float32).flatten()
    )
    assert_same(getattr(package, f"to_{name}")(wide), wide.to(dtype))


@pytest.mark.parametrize("shape", [(1, 3_000_001), (3_000_001, 1), (4000, 33), (33, 200_000)])
def test_long_sums_do_not_drift(package, shape):
    x = torch.full(shape, 0.3)
    for dim, got in enumerate(package.sums(x)):
        torch.testing.assert_close(got.double(), x.double().sum(dim), rtol=5e-6, atol=0)


@pytest.mark.parametrize("shape", [(3, 300_000), (5000, 70)])
def test_threads_do_not_change_the_bits(package, shape):
    x, results = torch.randn(shape), []
    for threads in (1, 2, 5):
        package.runtime.set_num_threads(threads)
        results.append(package.sums(x))
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)


def test_a_reciprocal_survives_extreme_divisors(package):
    by = torch.tensor([1e-44, 1e-39, 3e38, 0.0, -0.0, float("inf"), float("nan"), 3.0])[:, None]
    x = torch.tensor([0.0, 1e-42, 1e-30, 1.0, -3e38, float("inf")]).repeat(8, 7)
    torch.testing.assert_close(
        package.divided(x, by), x / by, rtol=3e-7, atol=3e-45, equal_nan=True
    )


def test_a_division_that_is_rounded_stays_exact(package):
    by = torch.arange(1.0, 200)[:, None]
    x = by * torch.arange(50.0)
    assert torch.equal(package.floored(x, by), (x / by).floor())


def test_a_division_that_is_rounded_after_a_write_stays_exact(package):
    by, whole = torch.arange(1.0, 200)[:, None], torch.arange(50.0).repeat(199, 1)
    assert torch.equal(package.floored_in_a_result(by * whole, by, torch.tensor([0]))[1], whole)
    assert torch.equal(package.floored_in_an_argument(whole.clone(), by * whole, by), whole)


def test_a_cast_to_float8_gives_eagers_codes(package):
    x = torch.randn(300, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    for found, expected in zip(package.to_float8(x), to_float8(x), strict=True):
        assert torch.equal(found.view(torch.uint8), expected.view(torch.uint8))


def test_a_divisor_that_cancels_is_zero(package):
    x = torch.diag(torch.arange(1.0, 100))
    assert torch.equal(package.odds(x), 1 / (1 - torch.eye(99)))


@pytest.mark.parametrize("length", [1025, 3075, 40_000])
def test_the_first_peak_wins_in_whichever_block_and_lane(package, length):
    generator, pairs = torch.Generator().manual_seed(0), [(9, 9), (torch.nan, 9), (torch.nan,) * 2]
    x = torch.randint(-50, 0, (30, length), generator=generator).float()
    x[:2] = -torch.inf
    for row, pair in zip(x[1:], [*pairs, (0.0, -0.0)] * 7, strict=False):
        row[torch.randint(length, (2,), generator=generator)] = torch.tensor(pair).float()
    x[-1, -1] = 1
    y = -x.T.contiguous()
    expected = (*x.max(1), *y.min(0))
    torch.testing.assert_close(package.peaks(x, y), expected, rtol=0, atol=0, equal_nan=True)


def test_a_tie_goes_to_the_lowest_position_not_the_lowest_address(package):
    x = torch.zeros(2, 3000)
    x[0, 2500] = x[1, 1500] = 9
    assert package.transposed_argmax(x) == 3001


@pytest.mark.parametrize("width", [1, 20])
def test_adds_to_one_row_are_not_lost(package, width):
    package.runtime.set_num_threads(2)
    row, count = torch.zeros(width), 300_000
    package.add_to_only_row(row, torch.zeros(count, dtype=torch.int64), torch.ones(count, width))
    assert row.tolist() == [count] * width


def test_a_product_is_not_fused_into_the_difference_from_its_maximum(package):
    x = torch.randn(4, 37)
    assert torch.equal(package.softmax(x), (x * 1e30).softmax(-1))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_short_exponential_is_within_one_ulp(package, dtype):
    x = every_value(dtype)
    x = x[~x.isnan()]
    steps = package.sigmoid(x).view(torch.int16) - x.sigmoid().view(torch.int16)
    assert steps.abs().max() <= 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_short_gelu_is_within_one_ulp(package, dtype):
    x = every_value(dtype)
    x = x[x.isfinite()]
    # Eager's own 1 + erf is good to float32's step at 1, for inputs down to -6.
    expected, info = F.gelu(x.double()), torch.finfo(dtype)
    torch.testing.assert_close(package.gelu(x).double(), expected, rtol=info.eps, atol=3 * 2**-23)
    assert not package.gelu(x)[x < -6].any()


def test_a_position_past_the_exact_floats_is_rounded_once(package):
    x = torch.arange(9_000_001.0)
    assert torch.equal(package.end_of_a_long_resize(x), end_of_a_long_resize(x))


def test_bits_that_look_like_a_nan_survive_beside_bfloat16(package):
    x = torch.ones(20, 70, dtype=torch.bfloat16)
    packed = torch.arange(-20, 0, dtype=torch.int32).view(torch.float32)[:, None]
    torch.testing.assert_close(package.unpacked(x, packed), unpacked(x, packed), rtol=0, atol=0)
