"""What a loop's body may and may not do, and the way round a Python loop."""

import pytest
import torch
from torch import nn

import aot
from aot.fuse.plan import make_plan
from aot.trace.eager.loops import plain_control_flow
from tests.trace.tracing import agrees, checked, refusal, trace

ARGUMENTS = {"x": "float32[N]", "n": "int"}


def repeats(x, n):
    for _ in range(n):
        x = x * 2
    return x


def walks(x, n):
    total = x.new_zeros(())
    for i in range(x.shape[0]):
        total = total / 2 + x[i]
    return total


def converges(x, n):
    for _ in range(n):
        x = x / 2
        if x.max() < 1:
            break
    return x


def waits(x, n):
    while x.max() > 1:
        x = x / 2
    return x


@pytest.mark.parametrize(
    ("function", "way"),
    [
        (repeats, "aot.loop"),
        (walks, "aot.recur"),
        (converges, "aot.iterate"),
        (waits, "aot.iterate"),
    ],
)
def test_a_python_loop_is_told_its_way_round(function, way):
    assert refusal(function, ARGUMENTS).way_out.startswith(f"Write {way}(")


def leaks(x, n):
    seen = []
    aot.loop(n, lambda _, x: (seen.append(x + 1) or x,), (x,))
    return seen[0]


def looping(step):
    return lambda x, n: aot.loop(n, lambda i, state: step(i, state, x), (x.clone(),))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (looping(lambda i, s, x: (s if i == 0 else -s,)), "branches on a step's number"),
        (looping(lambda i, s, x: (s * [1, 2][i],)), "used as a Python number"),
        (looping(lambda i, s, x: (s + x[:i].sum(),)), "a shape depends on the step's number"),
        (looping(lambda i, s, x: (s[1:],)), "must keep the state's shapes and dtypes"),
        (looping(lambda i, s, x: (s.double(),)), "turns float32[N] into float64[N]"),
        (looping(lambda i, s, x: s), "must be a tuple of tensors"),
        (looping(lambda i, s, x: (s + x[x > 0].sum(),)), "depends on the data"),
        (lambda x, n: (y := x + 1, aot.loop(n, lambda _, s: (s + y.mul_(2),), (x,)))[1], "outside"),
        (lambda x, n: aot.loop(x.sum().long(), lambda _, s: (s,), (x,)), "count is a tensor"),
        (
            lambda x, n: aot.iterate(lambda s: (s,), (x[0],), until=lambda s: x > s, limit=n),
            "broad",
        ),
        (lambda x, n: torch.cond(x[0] > 0, lambda: x, lambda: x[0]), "the same number, shapes"),
        (leaks, "leaves a loop's step"),
    ],
)
def test_refused_bodies(function, cause):
    assert cause in refusal(function, ARGUMENTS).cause


def test_a_loop_has_no_gradient_of_its_own():
    error = refusal(looping(lambda i, s, x: (s * x,)), ARGUMENTS, backward=True)
    assert "torch.autograd.Function" in error.way_out


def test_a_loop_may_stand_in_a_function_with_its_own_gradient():
    class Power(torch.autograd.Function):
        @staticmethod
        def forward(context, x, n):
            (lower,) = aot.loop(n - 1, lambda _, y: (y * x,), (torch.ones_like(x),))
            context.save_for_backward(lower * n)
            return lower * x

        @staticmethod
        def backward(context, grad):
            return grad * context.saved_tensors[0], None

    checked(lambda x, n: Power.apply(x, n), ARGUMENTS, backward=True, samples={"n": [1, 5]})


def test_an_index_that_rises_too_far_fails_the_call():
    function = looping(lambda i, s, x: (s + x[2 * i + 1],))
    traced = trace(function, ARGUMENTS)
    agrees(traced, function, x=torch.randn(6), n=3)
    assert traced.variants[0].bad_indices


def test_a_branch_on_a_size_or_a_step():
    def function(x, n):
        def step(i, x):
            return torch.cond(torch.tensor(i) < x.shape[0], lambda: (x + x[i],), lambda: (-x,))

        return torch.cond(x.shape[0] > 2, lambda: aot.loop(n, step, (x,)), lambda: (x * 0,))

    traced = trace(function, ARGUMENTS)
    for size in (2, 3):
        with plain_control_flow():  # torch.compile cannot follow the index
            agrees(traced, function, x=torch.randn(size), n=5)


@pytest.mark.parametrize(
    "layer", [nn.LSTM(3, 4, proj_size=2, bias=False), nn.RNN(3, 4, 2, "relu"), nn.GRUCell(3, 4)]
)
def test_other_recurrent_layers(layer):
    def function(x):
        return layer(x)[0]

    traced = trace(function, {"x": "float32[T, 3]"})
    with torch.no_grad():
        agrees(traced, function, x=torch.randn(5, 3))


def test_a_sequence_of_fixed_length_has_a_gradient():
    layer = nn.GRU(2, 3, bidirectional=True)
    assert trace(lambda x: layer(x)[0], {"x": "float32[2, B, 2]"}, backward=True).gradient


def test_a_sequence_of_one_item():
    def function(x):
        return aot.recur(lambda s, v: (s, (s[0] + v[0],)), (x[:, 0] * 2,), (x,))[1][0] + x

    checked(function, {"x": "float32[N, 1]"})
    assert make_plan(trace(function, {"x": "float32[N, 1]"}).variants[0].program).steps


def test_a_branch_on_a_number_draws_as_eager_does():
    def function(x, n, s):
        def step(i, x):
            return torch.cond(i % 2 == 0, lambda: (x + torch.rand_like(x),), lambda: (x * 2,))

        (x,) = aot.loop(n, step, (x,))
        return torch.cond(s > 0.2, lambda: x + torch.rand_like(x), lambda: -x) + torch.rand_like(x)

    checked(function, ARGUMENTS | {"s": "float"}, samples={"n": [3, 6], "s": [0, 0.4]})
