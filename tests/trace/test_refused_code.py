"""What cannot be compiled is named, with its line and a way round."""

import sys

import pytest
import torch
import torch.nn.functional as F

from tests.trace.tracing import refusal

STATE = torch.zeros(3)


@torch.library.custom_op("refused_code::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: x.mode().values, "mode is not supported"),
        (lambda x: torch.poisson(x), "distribution that is not supported"),
        (lambda x: x + torch.rand(1, generator=torch.Generator()), "torch.Generator"),
        (lambda x: torch.manual_seed(0) and torch.rand_like(x), "seeds torch's generator"),
        (lambda x: x * x.max().item(), ".item()"),
        (lambda x: x if x.sum() > 0 else -x, "a condition reads"),
        (lambda x: torch.tensor(x.tolist()), "tolist"),
        (lambda x: F.one_hot(x.long()), "depends on the data"),
        (lambda x: torch.fft.fft(x).abs(), "complex"),
        (lambda x: (x * 1j).abs(), "complex"),
        (lambda x: x.as_strided((2,), (2,)), "memory layout"),
        (lambda x: x * x.stride(0), "memory layout"),
        (lambda x: x.view(torch.uint8), "memory layout"),
        (lambda x: x + STATE.add_(1)[0], "captured tensor"),
        (lambda x: torch.digamma(x), "digamma is not supported"),
        (lambda x: opaque(x), "refused_code::opaque"),
        (lambda x: x[: x.argmax()], ".item()"),
        (lambda x: x + torch.ones(1, device="cuda"), "names a device"),
        (lambda x: sys.exit(2), "SystemExit"),
    ],
)
def test_names_the_cause_and_the_line(function, words):
    error = refusal(function, {"x": "float32[N]"})
    assert words in error.cause
    assert (error.origin.file, error.origin.line) == (__file__, function.__code__.co_firstlineno)
    assert error.way_out


def test_eagers_own_error_is_passed_on_with_the_sizes():
    error = refusal(lambda x: x.sum(3), {"x": "float32[N]"})
    assert "Dimension out of range" in error.cause
    assert "N = " in error.way_out


@pytest.mark.parametrize(
    "function", [lambda x: {"y": x}, lambda x: x.shape[0], lambda x: (x, None)]
)
def test_only_tensors_are_returned(function):
    assert "the function returns a" in refusal(function, {"x": "float32[N]"}).cause


def test_parameters_must_match_the_manifest():
    assert "`weight`" in refusal(lambda x, weight: x, {"x": "int8[N]", "wieght": "int8[N]"}).way_out
    assert "`weight`" in refusal(lambda x, weight: x, {"x": "int8[N]"}).cause
