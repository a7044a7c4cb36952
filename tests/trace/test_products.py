"""Products and convolutions: eager's values, from plain sums with no wasted terms."""

import math

import pytest
import torch
import torch.nn.functional as F

from aot.ir.expr import Apply, Cast, Load
from aot.ir.index import evaluate, points_in
from aot.ir.node import find
from aot.ir.ops import Op
from aot.ir.reduce import Reduce
from aot.ir.tensor import Scattered
from aot.reference.expected import Expected
from aot.reference.interpreted import interpreted
from tests.fuse.planned import planned
from tests.fuzz.judge import RIGHT, Call, Program, judge
from tests.trace.tracing import agrees, checked, nodes, refusal, trace


def assert_right(traced, function, **arguments):
    for run in (interpreted, planned):
        for gradients in [False] + [True] * bool(traced.gradient):
            assert Expected(traced, function, arguments, gradients).mismatch(run(traced)) is None


def wide(*shape):
    return torch.randn(shape, dtype=torch.float64)


@pytest.mark.parametrize(
    ("size", "stride", "padding", "extra", "dilation"),
    [
        (3, 1, 1, 0, 1),
        (2, 1, 3, 1, 2),
        (4, 2, 1, 0, 1),
        (3, 2, 1, 1, 1),
        (2, 5, 0, 3, 1),
        (3, 2, 1, 0, 2),
        (5, 3, 2, 1, 2),
        (4, 4, 3, 5, 6),
    ],
)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_convolutions_and_their_gradients(is_transposed, size, stride, padding, extra, dilation):
    def function(x, w, bias):
        if is_transposed:
            return F.conv_transpose1d(x, w, bias, stride, padding, extra, 2, dilation)
        return F.conv1d(x, w, bias, stride, padding, dilation, 2)

    weight = [4, 3, size] if is_transposed else [6, 2, size]
    args = {"x": "float64[B, 4, N]", "w": f"float64{weight}", "bias": "float64[6]"}
    traced = trace(function, args, sizes=[{"B": 2, "N": 30}], backward=True)
    for batch, length in ((2, 4), (1, 19), (0, 20), (3, 21)):
        if is_transposed or length + 2 * padding > (size - 1) * dilation:
            x = wide(batch, 4, length)
            assert_right(traced, function, x=x, w=wide(*weight), bias=wide(6))


def test_windows_and_settings_that_are_known_only_at_the_call():
    def function(x, w, stride, dilation):
        return (
            F.conv_transpose1d(x, w, stride=2, padding=1),
            F.conv_transpose1d(x, w, stride=stride),
            F.conv_transpose1d(x, w, w[0, :, 0], stride, dilation=dilation),
        )

    args = {"x": "float64[B, C, N]", "w": "float64[C, O, K]", "stride": "int", "dilation": "int"}
    traced = trace(function, args, samples={"stride": [1, 4], "dilation": [1, 4]})
    for size, stride, dilation in ((1, 3, 1), (2, 1, 2), (3, 2, 2), (4, 6, 4), (7, 3, 2)):
        arguments = {"x": wide(2, 3, 4), "w": wide(3, 2, size)}
        assert_right(traced, function, **arguments, stride=stride, dilation=dilation)
    with pytest.raises(ValueError):
        interpreted(traced)(**arguments, stride=0, dilation=1)


def test_a_transposed_convolution_in_three_dimensions():
    def function(x, w):
        return F.conv_transpose3d(x, w, None, (2, 1, 3), (1, 0, 2), (1, 0, 0), 1, (1, 2, 1))

    args = {"x": "float64[2, D, H, W]", "w": "float64[2, 3, 3, 2, 4]"}
    traced = trace(function, args, backward=True)
    assert_right(traced, function, x=wide(2, 3, 1, 4), w=wide(2, 3, 3, 2, 4))


def multiplications(traced, sizes):
    """How many the sums of products make. Each must be plain, with no mask round a product."""
    count = 0
    for tensor in traced.variants[0].program.tensors():
        for fold in find(Reduce, tensor):
            (term,) = fold.operands
            assert isinstance(term, Apply) and term.op is Op.MUL
            count += evaluate(points_in(tensor.axes + fold.axes), sizes)
        assert not (isinstance(tensor, Scattered) and tensor.combine)
    return count


@pytest.mark.parametrize(("size", "stride", "sums"), [(3, 1, 1), (4, 2, 1), (3, 2, 4), (2, 3, 1)])
@pytest.mark.parametrize("convolve", [F.conv2d, F.conv_transpose2d])
def test_no_term_is_wasted(convolve, size, stride, sums):
    args = {"x": "float32[2, 8, N, N]", "w": f"float32[8, 8, {size}, {size}]"}
    traced = trace(lambda x, w: convolve(x, w, None, stride, 1), args, backward=True)
    windows = 600 // stride if convolve is F.conv2d else 600
    needed = 2 * 8 * 8 * (size * windows) ** 2
    assert multiplications(traced, {"N": 600}) == pytest.approx(needed, rel=0.02)
    assert multiplications(traced.gradient, {"N": 600}) == pytest.approx(2 * needed, rel=0.02)
    assert len(nodes(Reduce, traced)) == (1 if convolve is F.conv2d else sums)


@pytest.mark.parametrize("stride", [2, 4])
def test_an_infinity_reaches_only_the_places_that_its_taps_do(stride):
    def function(x, w):
        return F.conv_transpose1d(x, w, stride=stride)

    traced = trace(function, {"x": "float64[1, 1, N]", "w": "float64[1, 1, 3]"})
    x, w = wide(1, 1, 5), wide(1, 1, 3)
    agrees(traced, function, x=x.index_fill(2, torch.tensor(2), math.inf), w=w)
    agrees(traced, function, x=x, w=w.index_fill(2, torch.tensor(1), math.inf))


def narrow_operands(traced):
    (fold,) = nodes(Reduce, traced)
    factors = fold.operands[0].operands
    assert all(isinstance(x, Cast) and isinstance(x.operand, Load) for x in factors)
    return {x.operand.dtype.name for x in factors}


def test_a_product_of_bytes_sums_in_int32():
    def function(a, b):
        return torch._int_mm(a, b.T)

    traced = checked(function, {"a": "int8[M, K]", "b": "int8[N, K]"})
    lowest = torch.full((3, 300), -128, dtype=torch.int8)
    assert (interpreted(traced)(a=lowest, b=lowest) == 300 * 128 * 128).all()
    assert narrow_operands(traced) == {"int8"}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scales", [("", "1"), ("M, 1", "1, N")])
def test_a_scaled_product_of_8_bit_floats(scales, dtype):
    def function(a, b, row, column, bias):
        return torch._scaled_mm(a, b.T, row, column, bias, out_dtype=dtype)

    args = {"a": "float8_e4m3fn[M, K]", "b": "float8_e4m3fn[N, K]", "bias": "float32[N]"}
    args |= {"row": f"float32[{scales[0]}]", "column": f"float32[{scales[1]}]"}
    assert narrow_operands(checked(function, args)) == {"float8_e4m3fn"}


def test_a_scale_that_only_some_devices_apply_is_refused():
    args = {"a": "float8_e4m3fn[N, N]", "s": "float32[]"}
    assert (
        "scale_result" in refusal(lambda a, s: torch._scaled_mm(a, a.T, s, s, None, s), args).cause
    )


@pytest.mark.parametrize("order", [0, 0.5, 1, 2, 3, math.inf])
def test_the_gradients_of_distances(order):
    def function(a, b):
        return torch.cdist(a, b, order)

    traced = trace(function, {"a": "float64[B, M, D]", "b": "float64[N, D]"}, backward=True)
    a = wide(2, 5, 3)
    assert_right(traced, function, a=a, b=torch.cat((wide(3, 3), a[0, :1])))


def test_the_check_allows_for_the_rounded_weights_of_unfused_attention():
    line = "v0 = F.scaled_dot_product_attention(x0, x0, x0, x0[..., :1].mT, scale=0.5)"
    args = {"x1": "float16[K, 4, N, M]", "x0": "float16[K, M, N]"}
    program = Program(
        args, {"K": 5, "M": 11, "N": 7}, ["K > 1", "N > 1"], False, [line, "return v0,"]
    )
    assert judge(program, "interpreter", [Call({"K": 64, "M": 6, "N": 15}, 161)]).status == RIGHT
