"""Ops beyond the conformance list, and values that OpInfo's samples lack."""

import math

import pytest
import torch
import torch.nn.functional as F

from aot.reference.expected import Expected
from aot.reference.interpreted import interpreted
from tests.trace.tracing import agrees, checked, trace

HEADS = {"q": "float32[B, 4, S, D]", "k": "float32[B, 2, T, D]"}
MATRICES = {"a": "float32[M, K]", "b": "float32[N, K]"}


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (
            lambda q, k: F.scaled_dot_product_attention(q, k, -k, is_causal=True, enable_gqa=True),
            HEADS,
        ),
        (
            lambda a, b: F.scaled_dot_product_attention(
                a, b, b, a @ b.t() > 1, scale=a.shape[1] ** -0.25
            ),
            MATRICES,
        ),
        (lambda a, b: torch.cdist(a, b, 1), MATRICES),
        (lambda a, b: torch.addr(a @ b.t(), a.sum(1), b.sum(1), alpha=2), MATRICES),
        (lambda a, b: a * torch.linspace(-1, 1, a.shape[1]) + torch.eye(*a.shape), MATRICES),
        (
            lambda x: F.grid_sample(x, x[..., :2].tanh(), align_corners=False),
            {"x": "float32[2, 3, H+1, 5]"},
        ),
        (lambda x: F.fold(F.unfold(x, 2), x.shape[2:], 2), {"x": "float32[B, 3, H+2, W+2]"}),
        (
            lambda x: (x.view(torch.int32) >> 23).float().bfloat16().view(torch.int16),
            {"x": "float32[N]"},
        ),
        (lambda x: F.avg_pool2d(x, x.shape[2:]), {"x": "float32[B, C, H, W]"}),
        (lambda x: F.max_pool1d(x, x.shape[1]), {"x": "float32[C, N]"}),
        (lambda x, n: x.unfold(0, n, 2).sum(1), {"x": "float32[N]", "n": "int"}),
        (lambda x: torch.tensordot(x, x, ([1], [1])), {"x": "float32[M, N]"}),
        (torch.nn.TransformerEncoderLayer(8, 2, 16).eval(), {"src": "float32[S+1, B+1, 8]"}),
        (lambda x: x[:, None] - x, {"x": "float32[N]"}),
        (lambda x: F.cross_entropy(x, x.softmax(1)), {"x": "float32[M, N]"}),
        (torch.nn.PixelUnshuffle(2), {"input": "float32[B, 3, 2*H, 2*W]"}),
        (
            lambda x: F.interpolate(x, size=(5, 9), mode="bicubic", antialias=True),
            {"x": "float32[1, 2, H, W]"},
        ),
    ],
)
def test_agrees_with_eager(function, args):
    checked(function, args, require=["K > 0"] if args is MATRICES else [])


SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.0, 1e-30, -1e-42, 88.9, -104.0, 6e4, 3e38, -3e38]
SPECIAL += [math.inf, -math.inf, math.nan]

UNARY = (
    "abs neg sign frac round floor sigmoid logit erfinv sinc reciprocal rsqrt nan_to_num signbit"
)
LAYERS = "relu silu gelu elu celu selu softplus logsigmoid mish"
LAYERS += " hardswish hardsigmoid hardshrink softshrink softsign"
BINARY = "div floor_divide remainder fmod fmax fmin maximum copysign nextafter"
BINARY += " heaviside logaddexp logaddexp2 xlogy pow isclose"


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("name", f"{UNARY} {LAYERS} {BINARY}".split())
def test_special_values(name, dtype):
    operation = getattr(F if name in LAYERS.split() else torch, name)
    values = torch.tensor(SPECIAL, dtype=torch.float64).to(getattr(torch, dtype))
    a, b = torch.cartesian_prod(values, values).unbind(1)

    def function(a, b):
        return operation(a, b) if name in BINARY.split() else operation(a)

    found = interpreted(trace(function, {"a": f"{dtype}[N]", "b": f"{dtype}[N]"}))(a=a, b=b)
    torch.testing.assert_close(found, function(a, b), equal_nan=True)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64"])
@pytest.mark.parametrize(
    "name",
    ["floor_divide", "remainder", "fmod", "pow", "bitwise_left_shift", "bitwise_right_shift"],
)
def test_extreme_integers(name, dtype):
    limits = torch.iinfo(getattr(torch, dtype))
    values = torch.tensor([limits.min + 1, limits.max, -7, -1, 1, 2, 7, 8, 31, 64]).to(
        getattr(torch, dtype)
    )
    arguments = dict(zip("ab", torch.cartesian_prod(values, values).unbind(1), strict=True))

    def function(a, b):
        return getattr(torch, name)(a, b)

    traced = trace(function, {"a": f"{dtype}[N]", "b": f"{dtype}[N]"})
    assert Expected(traced, function, arguments).mismatch(interpreted(traced)) is None


@pytest.mark.parametrize("exponent", [0.5, -0.5, 1.5])
def test_a_run_time_exponent_at_special_values(exponent):
    traced = trace(lambda x, s: x**s, {"x": "float32[N]", "s": "float"})
    x = torch.tensor([-math.inf, -4.0, -0.0, 0.0, 4.0, math.inf])
    found, wanted = interpreted(traced)(x=x, s=exponent), x**exponent
    assert str(found.tolist()) == str(wanted.tolist())


def test_integer_division_by_zero_fails_the_call():
    traced = trace(lambda a: 5 // a, {"a": "int32[N]"})
    with pytest.raises(ZeroDivisionError):
        interpreted(traced)(a=torch.tensor([1, 0], dtype=torch.int32))


@pytest.mark.parametrize(
    ("mode", "antialias", "shape"),
    [("nearest", False, "2, N"), ("nearest", False, "2, N, 130"), ("bicubic", True, "2, N, 9")],
)
def test_a_factor_that_leaves_a_size_as_it_is(mode, antialias, shape):
    def function(x):
        return F.interpolate(x, scale_factor=1.25, mode=mode, antialias=antialias)

    traced = trace(function, {"x": f"float32[1, {shape}]"})
    agrees(traced, function, x=torch.randn(1, *map(int, shape.replace("N", "3").split(","))))


def test_transposed_convolution():
    def function(x, w, bias):
        return F.conv_transpose2d(x, w, bias, (2, 3), (1, 0), (1, 2), groups=2, dilation=(2, 1))

    checked(
        function, {"x": "float32[1, 4, H, W]", "w": "float32[4, 1, 3, 2]", "bias": "float32[2]"}
    )


def test_an_embedding_shrinks_the_rows_that_it_reads():
    def function(table, rows, limit):
        return F.embedding(rows, table, max_norm=limit)

    traced = trace(function, {"table": "float32[V, D]!", "rows": "int64[N]", "limit": "float"})
    table = torch.tensor([[3.0, 4.0], [6.0, 8.0], [0.3, 0.4]])
    agrees(traced, function, table=table, rows=torch.tensor([0, 2, 0]), limit=2.0)


def test_a_sum_of_one_negative_zero_is_positive():
    def function(x):
        return x.sum(1).signbit()

    agrees(trace(function, {"x": "float32[N, 1]"}), function, x=torch.tensor([[-0.0]]))
