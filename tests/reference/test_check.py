"""The check fails kernels that are wrong only on hard values, and passes those that are right."""

import math

import pytest
import torch
import torch.nn.functional as F

import aot
from aot.errors import AuthorError
from aot.reference.check import check_op
from aot.reference.expected import Expected
from aot.reference.interpreted import interpreted
from tests.trace.tracing import checked, refusal, trace

MATRIX, VECTOR = {"x": "float32[M, N]"}, {"x": "float32[N]"}
LONGS = {"x": "int64[N]"}


def unshifted_softmax(x):
    return x.exp() / x.exp().sum(-1, keepdim=True)


def norm(x, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def ignoring_strides(x):
    return 2 * x.as_strided(x.shape, (x.shape[1], 1)) if x.stride(-1) == 1 else 2 * x


def assuming_alignment(x):
    return 2 * x.as_strided(x.shape, x.stride(), x.storage_offset() // 4 * 4)


def variance_by_squares(x):
    return (x.double().square().mean(-1).float() - x.mean(-1).square()).clamp(min=0)


def dividing_by_one_for_zero(x):
    return 1000 // x.where(x != 0, 1)


WRONG = {
    "softmax with no shift": (lambda x: x.softmax(-1), unshifted_softmax, MATRIX),
    "the same of a vector": (lambda x: x.softmax(-1), unshifted_softmax, VECTOR),
    "the same down columns": (lambda x: x.softmax(0), lambda x: unshifted_softmax(x.T).T, MATRIX),
    "relu for relu6": (lambda x: F.relu6(x), lambda x: x.relu(), VECTOR),
    ">= for >": (lambda x: x > 0.3, lambda x: x >= 0.3, VECTOR),
    ">= for > beside arithmetic": (lambda x: (x > 0.3) * x, lambda x: (x >= 0.3) * x, VECTOR),
    ">= for > after it": (lambda x: x * 2 + 1 > 4, lambda x: x * 2 + 1 >= 4, VECTOR),
    "int64 in int16": (lambda x: x * x + 1, lambda x: (x.short() ** 2 + 1).long(), LONGS),
    "int64 in int32": (lambda x: x // 3, lambda x: (x.int() // 3).long(), LONGS),
    "int64 in float64": (lambda x: x + 1, lambda x: (x.double() + 1).long(), LONGS),
    "a norm without its epsilon": (norm, lambda x: norm(x, 0), MATRIX),
    "or with another": (lambda x: norm(x, 1e-9), lambda x: norm(x, 1e-8), MATRIX),
    "strides ignored": (lambda x: 2 * x, ignoring_strides, MATRIX),
    "alignment assumed": (lambda x: 2 * x, assuming_alignment, VECTOR),
    "variance by squares": (lambda x: x.var(-1, correction=0), variance_by_squares, MATRIX),
    "a maximum from 0": (lambda x: x.sum(0).amax(), lambda x: x.sum(0).amax().relu(), MATRIX),
    "NaN dropped": (lambda x: x.relu(), lambda x: x.where(x > 0, 0), VECTOR),
    "ties rounded away": (lambda x: x.round(), lambda x: (x + x.sign() / 2).trunc(), VECTOR),
    "a masked term times 0": (lambda x: x.where(x > 0, 0) * 3, lambda x: x * (x > 0) * 3, VECTOR),
    "no error": (lambda x: 1000 // (x | 0), dividing_by_one_for_zero, LONGS),
}


@pytest.mark.parametrize("name", WRONG)
def test_fails(name):
    function, kernel, args = WRONG[name]
    traced = trace(function, args, require=["N > 1", "M > 1"] if args is MATRIX else "N > 1")
    with pytest.raises(AuthorError, match="differs from eager on mine"):
        check_op(traced, function, {"mine": kernel})


def test_fails_a_write_between_the_rows():
    def kernel(x):
        if x.numel():
            x.as_strided([(len(x) - 1) * x.stride(0) + x.shape[1]], [1]).zero_()

    def function(x):
        x.zero_()

    with pytest.raises(AuthorError, match="writes beside the elements of x"):
        check_op(trace(function, {"x": "float32[M, N]!"}), function, {"mine": kernel})


def fused(x):
    wide = x.double()
    return (wide * wide - (x * x).double()).float()


def overwriting(x, order=lambda x: x):
    places = (x.nan_to_num().clamp(0, 3)).long()
    return x.new_zeros(4).index_put((order(places),), order(x))


def half_empty(x, fill=torch.empty_like):
    result = fill(x)
    result[::2] = x[::2]
    return result


def saturating(x):
    return x.nan_to_num().double().clamp(-(2**31), 2**31 - 1).int()


RIGHT = {
    "a fused multiply-add": (lambda x: x * x - x * x, fused, VECTOR),
    "its root": (lambda x: (x * x - x * x).sqrt(), lambda x: fused(x).sqrt(), VECTOR),
    "a sum in sequence": (
        lambda x: x.sum(1),
        lambda x: sum(x.unbind(1), x.new_zeros(len(x))),
        MATRIX,
    ),
    "a product backwards": (lambda x: x.prod(1), lambda x: x.flip(1).prod(1), MATRIX),
    "a reciprocal": (lambda x: x / 3 - 2, lambda x: x * (1 / 3) - 2, VECTOR),
    "no overflow in 16 bits": (norm, lambda x: norm(x.float()).half(), {"x": "float16[M, N]"}),
    "a cast that saturates": (lambda x: x.int(), saturating, VECTOR),
    "another write wins": (overwriting, lambda x: overwriting(x, lambda x: x.flip(0)), VECTOR),
    "other garbage": (half_empty, lambda x: half_empty(x, torch.ones_like), VECTOR),
    "the other zero": (lambda x: 1 / x.relu(), lambda x: 1 / x.relu().abs(), VECTOR),
}


@pytest.mark.parametrize("name", RIGHT)
def test_passes(name):
    function, kernel, args = RIGHT[name]
    assert check_op(trace(function, args), function, {"mine": kernel})


def test_passes_a_warp_that_amplifies_its_coordinates():
    def affine_warp(image, matrix):
        height, width = image.shape
        y, x = (torch.arange(size, dtype=matrix.dtype) for size in image.shape)
        u, v = (row[0] * x + row[1] * y[:, None] + row[2] for row in matrix)
        grid = torch.stack((2 * u / (width - 1) - 1, 2 * v / (height - 1) - 1), -1)
        return F.grid_sample(image[None, None], grid[None], align_corners=True)[0, 0]

    def rounding_otherwise(image, matrix):
        return affine_warp(image, matrix * (1 + 2**-52))

    args = {"image": "float64[H, W]", "matrix": "float64[2, 3]"}
    samples = {"matrix": [0, 1], "image": [0, 65535]}
    traced = trace(affine_warp, args, require=["H >= 2", "W >= 2"], samples=samples)
    assert check_op(traced, affine_warp, {"ours": interpreted(traced), "mine": rounding_otherwise})


def test_passes_a_wide_gradient_that_was_rounded_to_16_bits_on_its_way():
    checked(
        lambda x: F.layer_norm(x.bfloat16(), [3], eps=0.1), {"x": "float32[N, 3]"}, backward=True
    )


def centred_and_spread(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred, centred.square().mean(-1).sqrt()


def test_passes_a_singularity_that_eager_misses_by_a_rounding():
    checked(centred_and_spread, MATRIX, backward=True)


def test_leaves_a_modules_running_statistics_alone():
    layers = torch.nn.Sequential(torch.nn.Linear(5, 4), torch.nn.BatchNorm1d(4)).eval()
    checked(layers, {"input": "float32[N, 5]"})
    assert layers[1].running_mean.eq(0).all() and layers[1].running_var.eq(1).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_passes_attention_whose_scores_overflow(dtype):
    args = dict.fromkeys("qkv", f"{dtype}[B, 2, S, 16]")
    checked(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), args)


def test_passes_a_layer_that_eager_runs_as_one_op():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval().bfloat16()
    checked(lambda x: layer(x), {"x": "bfloat16[B, S, 16]"})


def test_eager_survives_the_lowest_integer_over_minus_one():
    checked(lambda x: (x.div(x | -2, rounding_mode="trunc"), x % (x | -2), x.fmod(-1)), LONGS)


def test_samples_bound_hard_values_too():
    seen = []

    def kernel(x):
        seen.extend(x.flatten().tolist())
        return x.log()

    traced = trace(lambda x: x.log(), {"x": "bfloat16[M, N]"}, samples={"x": [0.3, 2]})
    assert check_op(traced, lambda x: x.log(), {"mine": kernel})
    assert 0.3 <= min(seen) < 0.31 and 1.99 < max(seen) < 2 and not any(map(math.isnan, seen))


@pytest.mark.parametrize(("tolerance", "passes"), [(0, False), (1e-4, False), (2e-3, True)])
def test_tolerance(tolerance, passes):
    traced = trace(lambda x: x.tanh(), MATRIX, tolerance=tolerance)
    arguments = traced, lambda x: x.tanh(), {"mine": lambda x: x.tanh() * 1.001}
    if passes:
        assert check_op(*arguments)
    else:
        with pytest.raises(AuthorError, match="give it a `tolerance`"):
            check_op(*arguments)


def clamped_sum(a, b):
    return ((a[0] + b[0]).clamp(-1000, 1000),)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda x: aot.reduce(clamped_sum, (x,), (0,)), MATRIX),
        (lambda x: aot.scan(clamped_sum, (x,)), {"x": "int32[N]"}),
        (lambda x: aot.reduce(clamped_sum, (x.tanh(),), (0,)), MATRIX),  # only long rows get there
        (lambda x: aot.scan(lambda a, b: ((a[0] + b[0]).clamp(max=1000),), (x,)), MATRIX),
    ],
)
def test_a_clamped_sum_is_not_associative(function, args):
    assert "not associative" in refusal(function, args).cause


def welford(a, b):
    count, step = a[0] + b[0], b[1] - a[1]
    share = b[0] / count.clamp(min=1)
    return count, a[1] + step * share, a[2] + b[2] + step * step * a[0] * share


def online_softmax(a, b):
    peak = torch.maximum(a[0], b[0])
    return peak, a[1] * (a[0] - peak).exp() + b[1] * (b[0] - peak).exp()


def best_stretch(a, b):
    total, start, end = a[0] + b[0], a[1].maximum(a[0] + b[1]), b[2].maximum(a[2] + b[0])
    return total, start, end, a[3].maximum(b[3]).maximum(a[2] + b[1])


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda x: aot.reduce(welford, (x * 0 + 1, x, x * 0), (0, 0, 0)), MATRIX),
        (lambda x: aot.reduce(online_softmax, (x, x * 0 + 1), (-1e30, 0)), MATRIX),
        (lambda x: aot.scan(best_stretch, (x,) * 4), {"x": "int32[M, N]"}),
        (lambda x: aot.scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (x, x.cos())), MATRIX),
        (lambda x: aot.scan(clamped_sum, (x.abs().clamp(max=1000),)), MATRIX),
    ],
)
def test_lawful_combiners_pass(function, args):
    checked(function, args)


def test_a_scan_may_round_where_eagers_order_is_exact():
    def function(x):
        def then(early, late):
            return early[0] * late[0], early[1] * late[0] + late[1]

        return aot.scan(then, (torch.full_like(x, 0.5), x))[1]

    def one_by_one(x):
        states = [x[0]]
        for each in x[1:]:
            states.append(states[-1] / 2 + each)
        return torch.stack(states)

    halves = [-471, 132, 425, -21, -354, -329, 427, 438, 393, -297, -503, 388, 404, -56, 103, -20]
    x = torch.tensor([*halves, -510, 266, 354, -182]) / 2
    expected = Expected(trace(function, VECTOR), function, {"x": x}, hard=True)
    assert expected.mismatch(one_by_one) is None
    assert expected.mismatch(lambda x: one_by_one(x) + 0.01) is not None


def test_a_norm_may_round_its_mean():
    def function(x):
        return F.layer_norm(x, (3,))

    def with_mean_rounded(x):
        spread, mean = torch.var_mean(x.double(), -1, correction=0, keepdim=True)
        return (x - mean.float()) * (spread + 1e-5).rsqrt().float()

    x = torch.tensor([[-2998.8703613281, -2998.8842773438, -3001.4313964844]])
    expected = Expected(trace(function, {"x": "float32[M, 3]"}), function, {"x": x}, hard=True)
    assert expected.mismatch(with_mean_rounded) is None
    assert expected.mismatch(lambda x: with_mean_rounded(x) + 0.01) is not None


def test_the_sign_of_a_scattered_maximums_zero_is_unspecified():
    def function(x):
        return 1 / x.scatter_reduce(0, torch.zeros_like(x, dtype=torch.int64), x, "amax")

    x = torch.tensor([-0.0, 0.0])
    expected = Expected(trace(function, {"x": "float32[N]"}), function, {"x": x}, hard=True)
    for sign in (1, -1):
        assert expected.mismatch(lambda x, sign=sign: x.new_tensor([sign, 1]) * torch.inf) is None


def test_eager_may_round_where_the_program_does_not():
    def function(x):
        return torch.linalg.vector_norm(x, 6)

    expected = Expected(trace(function, {"x": "float32[]"}), function, {"x": torch.tensor(0.3)})
    assert expected.mismatch(lambda x: x.nextafter(x + 1)) is None
    assert expected.mismatch(lambda x: x + 0.001) is not None


def test_sums_of_segments_may_add_in_another_order():
    def thirds(x):
        return torch.segment_reduce(x, "sum", offsets=torch.arange(4) * x.numel() // 3)

    x = torch.randn(900, generator=torch.Generator().manual_seed(0))
    expected = Expected(trace(thirds, VECTOR), thirds, {"x": x})
    assert expected.mismatch(lambda x: x.view(3, -1).sum(1)) is None
    assert expected.mismatch(lambda x: x.view(3, -1)[:, 1:].sum(1)) is not None
