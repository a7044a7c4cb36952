"""Sizes and `int` arguments behave as Python's ints do, or the call fails."""

import contextlib
from math import sqrt

import pytest
import torch

from aot.reference.interpreted import interpreted
from tests.trace.tracing import agrees, refusal, trace

ARGS = {"x": "float64[N]", "a": "int", "b": "int"}
X = torch.ones(3, dtype=torch.float64)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: x * (1 - a**3 / b**3),
        lambda x, a, b: x * (6 / (a * (a * a - 1))),
        lambda x, a, b: x * ((a - b) * (a - b) + 0.0),
        lambda x, a, b: x * sqrt(a * a + b * b),
        lambda x, a, b: x * (a * 10**20 / b),
    ],
)
@pytest.mark.parametrize(("a", "b"), [(2_000_000, 4_000_000), (2**32 + 3, 2**32), (-(2**31), 7)])
def test_an_int_that_becomes_a_float_need_not_fit(function, a, b):
    found = interpreted(trace(function, ARGS))(x=X, a=a, b=b)
    torch.testing.assert_close(found, function(X, a, b), rtol=1e-14, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: x * (a**3 % b),
        lambda x, a, b: x * (a**3 // b / 2),
        lambda x, a, b: x + a * a * a,
        lambda x, a, b: x * (torch.tensor(a**3) > b),
        lambda x, a, b: x.roll(a**3),
    ],
)
def test_any_other_fails_the_call_where_it_does_not(function):
    traced = trace(function, ARGS)
    agrees(traced, function, x=X, a=2_000_000, b=1001)
    with pytest.raises(ValueError, match="to fit int64"):
        interpreted(traced)(x=X, a=3_000_000, b=1001)


def test_the_sizes_of_one_array_need_no_check():
    traced = trace(
        lambda x: x.reshape(x.shape[0] * x.shape[1]) * (x.numel() + 1), {"x": "int64[M, N]"}
    )
    assert not traced.variants[0].checked_integers


def test_a_size_is_compared_with_any_constant():
    traced = trace(lambda x: x + 1 if x.shape[0] < 2**70 else x, {"x": "float64[N]"})
    assert len(traced.variants) == 1


@pytest.mark.parametrize("a", [-35, -25, -26, 4, 5, 15, 25, 26, 150, 250])
def test_rounding_to_tens_goes_to_even(a):
    def function(x, a, b):
        return x * round(a, -1) + round(a, -2) + round(a, 2)

    agrees(trace(function, ARGS), function, x=X, a=a, b=0)


FEW = [
    lambda x: x * (x.shape[0] // 0.1),
    lambda x: x * float((x.shape[0] - 10) ** 3.0),
    lambda x: x * len(str(x.shape[0] * 5)),
    lambda x: x * {"1": 5}.get(f"{x.shape[0]}", 7),
    lambda x: x * (x.shape[0] in {1, 9}),
    lambda x: x * x.shape[0].bit_count(),
]


@pytest.mark.parametrize("function", FEW)
def test_what_needs_the_value_itself_is_right_or_refused(function):
    assert "Python number" in refusal(function, {"x": "float64[N]"}).cause
    traced = trace(function, {"x": "float64[N]"}, require="N in (1, 3)")
    for length in (1, 3):
        agrees(traced, function, x=X[:length])


def test_text_may_be_printed_but_not_computed_with():
    def function(x):
        print(f"{x.shape[0]} rows of {x.shape}")
        return x + 1

    trace(function, {"x": "float64[N]"})
    assert "str()" in refusal(lambda x: x * len(f"n{x.shape[0]}"), {"x": "float64[N]"}).way_out


def test_type_sees_pythons_own():
    def function(x, n, s):
        kinds = (
            type(x) is torch.Tensor,
            type(n) is int,
            type(s) is float,
            type(x.shape) is torch.Size,
        )
        return x * sum(kinds) * isinstance(int, type)

    agrees(
        trace(function, {"x": "float64[...]", "n": "int", "s": "float"}), function, x=X, n=1, s=2.0
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a, b: x * a,
        lambda x, a, b: x * (-a / 2),
        lambda x, a, b: x * (a == -(2**63)),
        lambda x, a, b: x * (a + 1.0 == a),
        lambda x, a, b: x * -a,
        lambda x, a, b: x * abs(a),
        lambda x, a, b: x * (b // a),
    ],
)
def test_the_lowest_int_has_no_negation(function):
    op = interpreted(trace(function, ARGS))
    torch.testing.assert_close(op(x=X, a=-5, b=7), function(X, -5, 7))
    try:
        found = op(x=X, a=-(2**63), b=7)
    except ValueError as error:
        assert "int64" in str(error)
    else:
        torch.testing.assert_close(found, function(X, -(2**63), 7))


@pytest.mark.parametrize("kind", [torch.LongTensor, torch.BoolTensor])
def test_a_float_that_torch_rounds_into_a_tensor_is_refused(kind):
    error = refusal(lambda x, s: x * kind([s]), {"x": "float32[N]", "s": "float"})
    assert "plain number" in error.cause


def test_a_layers_own_test_of_a_scalar_is_checked_at_the_call():
    def function(x, power):
        return torch.nn.functional.lp_pool1d(x, power, 2)

    traced, x = trace(function, {"x": "float32[2, 4]", "power": "float"}), torch.rand(2, 4) + 2
    agrees(traced, function, x=x, power=2.0)
    with contextlib.suppress(ValueError):
        agrees(traced, function, x=x, power=torch.inf)


def test_an_int_that_a_float_cannot_hold_is_not_rounded_in_a_comparison():
    with pytest.raises(ValueError, match="int64"):
        interpreted(trace(lambda x, a, b: x * (a == 2.0**62), ARGS))(x=X, a=2**62 + 1, b=0)
    op = interpreted(trace(lambda x, a, b: x * (a > 1e6), ARGS))
    torch.testing.assert_close(op(x=X, a=2**62 + 1, b=0), X)
