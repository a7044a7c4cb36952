"""What a loop's body may and may not do, and the way round a Python loop."""

import pytest
import torch
from torch import nn

import aot
from aot.fuse.plan import make_plan
from aot.trace.eager.loops import plain_control_flow
from tests.fuse.planned import planned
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
        (looping(lambda i, s, x: (s + x[x > 0].max(),)), "depends on the data"),
        (looping(lambda i, s, x: (s + x.long().bincount().sum(),)), "depends on the data"),
        (looping(lambda i, s, x: (s + x[x[x.long()] > i].sum(),)), "depends on the data"),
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


def until_past(end, step, at, other):
    return aot.iterate(step, (at, other), until=lambda at, _: at >= end, limit=9)


def sums_rows(at, x):
    return until_past(x.shape[0], lambda at, s: (at + 1, s + x[at].sum(-1)), at, at)


def gathers(at, x):
    return until_past(
        x.shape[1], lambda at, s: (at + 1, s + x.gather(1, at[:, None])[:, 0]), at, at
    )


def scatters(at, x):
    return until_past(x.shape[1], lambda at, x: (at + 1, x.scatter(1, at, at)), at[:, None], x)


def counts_in_rows(at, x):
    def step(at, x):
        x[torch.arange(x.shape[0]), at[:, 0]] += 1
        return at + 1, x

    return until_past(x.shape[1], step, at[:, None], x)


def divides_in_a_loop(at, x):
    def step(at, s):
        return at + 1, aot.loop(x.shape[0], lambda _, a, b: (a + b, b + 9 // (2 - at)), (s, s))[0]

    return until_past(2, step, at, at)


_PLACES = {"at": "int64[N]", "x": "int64[N, N]"}


@pytest.mark.parametrize(
    "function", [sums_rows, gathers, scatters, counts_in_rows, divides_in_a_loop]
)
def test_an_element_that_has_stopped_fails_nothing(function):
    at, x = torch.tensor([0, 1]), torch.tensor([[1, 2], [3, 4]])
    torch.testing.assert_close(planned(trace(function, _PLACES))(at=at, x=x), function(at, x))


def test_an_element_that_has_stopped_hides_no_other_ones_fault():
    def function(at, x):
        return until_past(2, lambda at, s: (at + 9, x[0][at.flip(0)].flip(0)), at, at)

    with pytest.raises(IndexError):
        planned(trace(function, _PLACES))(at=torch.tensor([-7, 2]), x=torch.ones(2, 2).long())


@pytest.mark.parametrize("divided", [lambda s, x: s // x, lambda s, x: s.roll(1) + 9 // x])
def test_a_step_that_is_not_taken_fails_nothing(divided):
    function = looping(lambda i, s, x: (divided(s, x),))
    run, x = planned(trace(function, {"x": "int64[N]", "n": "int"})), torch.tensor([0, 1])
    assert torch.equal(run(x=x, n=0)[0], x)
    with pytest.raises(ZeroDivisionError):
        run(x=x, n=1)


def doubled_to_one(x):
    """It never ends unless x is positive."""
    return torch.while_loop(lambda x: x < 1, lambda x: (x * 2,), (x,))[0]


def test_a_loop_that_is_not_needed_is_not_run():
    def function(x, n, s):
        (x,) = aot.loop(n, lambda _, x: (x + doubled_to_one(torch.tensor(s)),), (x,))
        return torch.cond(s > 0, lambda: x + doubled_to_one(torch.tensor(s)), lambda: -x)

    run = planned(trace(function, ARGUMENTS | {"s": "float"}))
    assert run(x=torch.ones(1), n=0, s=0.0).tolist() == [-1]
    assert run(x=torch.ones(1), n=1, s=0.75).tolist() == [4]


def test_a_loop_is_not_run_on_the_values_of_a_wrong_count():
    run = planned(trace(lambda x: doubled_to_one(x[x > 0].max()), {"x": "float32[N]"}))
    assert run(x=torch.tensor([0.75, -1])) == 1.5
    with pytest.raises(ValueError):
        run(x=-torch.ones(2))
    run = planned(trace(lambda x: doubled_to_one(x.bincount().sum() / 8), {"x": "int64[N]"}))
    assert run(x=torch.tensor([5, 0, 5]), capacity=2) == 1.5


@pytest.mark.parametrize("n", [0, 1])
def test_results_share_no_memory(n):
    def function(x, n):
        y = x * 2
        a, b = aot.loop(n, lambda _, a, b: (a + b,) * 2, (y, y))
        torch.cond(x.sum() > 0, lambda: y, lambda: -y).add_(1)
        return a.add_(1), b, y

    with plain_control_flow():
        agrees(trace(function, ARGUMENTS), function, x=torch.ones(3), n=n)
