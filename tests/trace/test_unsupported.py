"""An op that cannot be compiled is named, and the way round that is offered works."""

import numpy as np
import pytest
import torch

from aot.trace.record.unsupported import REWRITES
from tests.trace.tracing import agrees, checked, refusal, trace

SQUARE = {"x": "float32[N, N]"}


@pytest.mark.parametrize(
    ("name", "function"),
    {
        "linalg_solve": lambda x: torch.linalg.solve(x, x),
        "linalg_inv": lambda x: torch.linalg.inv(x),
        "linalg_cholesky": lambda x: torch.linalg.cholesky(x),
        "linalg_det": lambda x: torch.linalg.det(x),
        "linalg_pinv": lambda x: torch.linalg.pinv(x),
        "stft": lambda x: torch.stft(x, 4, return_complex=True).abs(),
        "fft_rfft": lambda x: torch.fft.rfft(x).abs(),
        "digamma_": lambda x: x.clone().digamma_(),
    }.items(),
)
def test_it_is_named_and_neither_sizes_nor_data_are_blamed(name, function):
    error = refusal(function, SQUARE)
    assert error.cause.partition(",")[0] == f"{name} is not supported"
    assert "outside the op" in error.way_out and "N = " not in error.way_out
    assert ("view_as_real" in error.way_out) == ("ft" in name)
    assert (error.origin.file, error.origin.line) == (__file__, function.__code__.co_firstlineno)


def test_a_mistake_in_a_supported_composite_is_still_the_authors():
    error = refusal(lambda x: torch.matmul(x, x[1:]), SQUARE)
    assert "not supported" not in error.cause


@pytest.mark.parametrize(
    ("name", "function"),
    {
        "equal": lambda x, y: torch.tensor(torch.equal(x, y)),
        "allclose": lambda x, y: torch.tensor(torch.allclose(x, y)),
    }.items(),
)
def test_the_rewrite_that_is_offered_builds_and_gives_the_same(name, function):
    args = {"x": "int64[N]", "y": "int64[N]"}
    assert REWRITES[name] in refusal(function, args).way_out
    traced = trace(eval(f"lambda x, y: {REWRITES[name]}", {"torch": torch}), args)
    x = torch.tensor([4, 1, 1, 0])
    for y in (x, x.flip(0)):
        agrees(traced, function, x=x, y=y)


def test_a_size_that_torch_itself_pins_is_not_blamed_on_the_authors_python():
    error = refusal(lambda x: torch.kron(x, x), SQUARE)
    assert "inside torch's kron" in error.cause and "len(x)" not in error.way_out
    assert "len(x)" in refusal(lambda x: x * len(x), SQUARE).way_out
    checked(lambda x: torch.kron(x, x), SQUARE, require=["N in (2, 3)"])


def test_a_distribution_is_told_not_to_validate():
    def entropy(x, **options):
        return torch.distributions.Categorical(logits=x, **options).entropy()

    # Spelled out, since `torch.compile` changes the default for the whole process.
    validating = refusal(lambda x: entropy(x, validate_args=True), SQUARE)
    assert "validate_args=False" in validating.way_out
    checked(lambda x: entropy(x, validate_args=False), SQUARE)


def test_a_numpy_function_is_answered_with_torchs():
    assert "torch.exp" in refusal(lambda x: np.exp(x), SQUARE).way_out


def test_divmod_takes_sizes():
    checked(lambda x: x * divmod(x.shape[0], 3)[1] + divmod(50, x.shape[0] + 1)[0], SQUARE)


def test_an_extern_is_offered():
    assert "custom op" in refusal(lambda x: x.mode().values, SQUARE).way_out


class LogGamma(torch.autograd.Function):
    """With Stirling's approximation of the derivative."""

    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x.lgamma()

    @staticmethod
    def backward(context, cotangent):
        (x,) = context.saved_tensors
        return cotangent * (x.log() - 0.5 / x)


def test_for_a_gradient_a_backward_of_ones_own_is_offered_and_builds():
    args, table = {"x": "float32[3]"}, {"backward": True, "samples": {"x": [5, 9]}}
    error = refusal(lambda x: x.lgamma(), args, **table)
    assert error.cause == "in this line's gradient, digamma is not supported"
    assert "autograd.Function" in error.way_out and "custom op" not in error.way_out
    assert checked(lambda x: LogGamma.apply(x), args, **table).gradient
