"""Ops beyond the conformance list, and values that OpInfo's samples lack."""

import math

import pytest
import torch
import torch.nn.functional as F

from aot.reference.expected import Expected
from aot.reference.interpreted import interpreted
from tests.trace.tracing import checked, trace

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
        (lambda x: torch.tensordot(x, x, ([1], [1])), {"x": "float32[M, N]"}),
        (torch.nn.TransformerEncoderLayer(8, 2, 16).eval(), {"src": "float32[S+1, B+1, 8]"}),
        (lambda x: x[:, None] - x, {"x": "float32[N]"}),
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


def test_integer_division_by_zero_fails_the_call():
    traced = trace(lambda a: 5 // a, {"a": "int32[N]"})
    with pytest.raises(ZeroDivisionError):
        interpreted(traced)(a=torch.tensor([1, 0], dtype=torch.int32))
