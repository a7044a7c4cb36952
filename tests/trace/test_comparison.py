"""The check against eager fails wrong kernels, and passes right ones."""

import math

import pytest
import torch
import torch.nn.functional as F

from aot.errors import AuthorError
from aot.reference.check import check_op
from aot.reference.placement import beside
from tests.trace.tracing import trace

MATRIX = {"x": "float32[M, N]"}


def wrong_tail(x):
    y = x.exp()
    y[:, x.shape[1] // 16 * 16 :] *= 1.001
    return y


def equal_rows(x):
    return x[:1].expand(7, -1)


def two_pass_variance(x):
    return (x - x.sum(0) / 7).square().sum(0) / 6


def normalized(x):
    return F.layer_norm(x, x.shape[1:])


def two_pass_norm(x):
    return (x - x.sum(0) / 7) * 1e-5**-0.5


def last_of_ties(x):
    return x.shape[1] - 1 - x.flip(1).argmax(1)


@pytest.mark.parametrize(
    ("function", "kernel", "dtype"),
    [
        (lambda x: x.exp(), wrong_tail, "float32"),
        (lambda x: x.exp(), lambda x: x.float().exp().double(), "float64"),
        (lambda x: x.exp(), lambda x: x.exp() * 1.04, "bfloat16"),
        (lambda x: x.exp(), lambda x: x.double().exp(), "float32"),
        (lambda x: x.log(), lambda x: x.log().nan_to_num(), "float32"),
        (lambda x: x.sin(), lambda x: x.sin().where(x < 3, math.nan), "float32"),
        (lambda x: x.sum(1), lambda x: x[:, 1:].sum(1), "float32"),
        (lambda x: x.softmax(1), lambda x: x.softmax(1) + 1e-5, "float32"),
        (lambda x: x.t(), lambda x: x.t() * (1 + 2**-22), "float32"),
        (lambda x: x.argmax(1), last_of_ties, "bfloat16"),
        (lambda x: (x * 9).round().int(), lambda x: (x * 9).int(), "bfloat16"),
        (lambda x: x.float().sum(1).long(), lambda x: x.sum(1) - 1, "int32"),
        (lambda x: (x * 3).tanh().int(), lambda x: (x * 9).tanh().int(), "float32"),
        (lambda x: equal_rows(x).var(0), lambda x: equal_rows(x).var(0) + 1e-9, "float32"),
        (lambda x: x.softmax(1).sum(1) - 1, lambda x: x.softmax(1).sum(1) - 1.0003, "float32"),
    ],
)
def test_fails_a_wrong_kernel(function, kernel, dtype):
    with pytest.raises(AuthorError, match="differs from eager on mine"):
        check_op(trace(function, {"x": f"{dtype}[M, N]"}), function, {"mine": kernel})


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (lambda x: x.sum(0), lambda x: x.flip(0).sum(0)),
        (lambda x: (x * 1.1 * 1000).floor().long(), lambda x: (x * 1100).floor().long()),
        (lambda x: equal_rows(x).var(0), lambda x: two_pass_variance(equal_rows(x))),
        (lambda x: normalized(equal_rows(x).t()), lambda x: two_pass_norm(equal_rows(x)).t()),
        (lambda x: (x * 6).tanh().int(), lambda x: (2 * (x * 12).sigmoid() - 1).int()),
        (lambda x: x.softmax(1).sum(1) < 1, lambda x: x.softmax(1).flip(1).sum(1) < 1),
        (lambda x: (x * 1.1 * 7).tan(), lambda x: (x * 7.7).tan()),
        (
            lambda x: 1 / (x - x.mean(1, keepdim=True)),
            lambda x: 1 / (x - x.flip(1).mean(1, keepdim=True)),
        ),
    ],
)
def test_passes_a_kernel_that_only_rounds_otherwise(function, kernel):
    assert check_op(trace(function, MATRIX), function, {"mine": kernel})


def test_eager_follows_its_arguments_to_their_device():
    layer, table = torch.nn.Linear(3, 2), torch.ones(3)

    def function(x):
        result = torch.zeros(len(x), 2)
        result += layer(x * torch.arange(3) + table.exp())
        return result, table

    x = torch.ones(4, 3, device="meta")
    assert {each.device for each in beside([x], function)(x)} == {x.device}
    assert layer.weight.is_cpu
