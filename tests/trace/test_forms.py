"""A `...` of any rank, and a `B|1` of either size, give eager's answer or an error."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from aot.ir.expr import TRUE
from aot.reference.interpreted import interpreted
from tests.trace.tracing import checked, trace

ROWS = {"x": "float32[..., D]"}
LOW_RANKS = [(), (5,), (2, 3), (3, 1), (3, 2, 2), (2, 1, 3, 2)]
HIGH_RANKS = [(2, 1, 1, 3, 1), (1, 2, 1, 1, 1, 1, 2), (1,) * 13 + (2, 3)]


def outcome(function, **arguments):
    copies = {name: x.clone() for name, x in arguments.items()}
    try:
        return function(**copies), copies
    except (RuntimeError, IndexError, ValueError, AssertionError):
        return None


def serves(traced, function, leading, may_refuse=False):
    x = torch.randn(*leading, 4)
    x[x > 1] = torch.nan
    found, expected = outcome(interpreted(traced), x=x), outcome(function, x=x)
    if found is not None or not may_refuse:
        torch.testing.assert_close(found, expected, equal_nan=True)


def fill_in_halves(x):
    y = torch.empty_like(x)
    y[..., ::2], y[..., 1::2] = x[..., ::2], -x[..., 1::2]
    return y


def split_heads(x):
    *rows, width = x.shape
    return x.view(*rows, 2, width // 2).softmax(-1).flatten(-2)


@pytest.mark.parametrize(
    "function",
    [
        fill_in_halves,
        split_heads,
        lambda x: x.reshape(-1, x.shape[-1]).mean(0) / x.numel(),
        lambda x: x.movedim(-1, 0).softmax(0).movedim(0, -1),
        lambda x: x.gather(-1, x.argmax(-1, keepdim=True)),
        lambda x: torch.einsum("...i,...j->...ij", x, x),
        lambda x: F.layer_norm(x, x.shape[-1:]).cumsum(-1),
        lambda x: x.new_ones(x.shape[:-1] + (2,)) * x.nan_to_num().amax(),  # noqa: RUF005
    ],
)
def test_one_program_serves_every_rank(function):
    traced = trace(function, ROWS)
    assert all(variant.forms is TRUE for variant in traced.variants)
    for leading in LOW_RANKS + HIGH_RANKS:
        serves(traced, function, leading)


def sum_dimension_by_dimension(x):
    while x.dim() > 1:
        x = x.sum(0)
    return x


def overwrite_the_first(x):
    y = (x > 100).float()
    y[0] = y[-1] + 1
    return y


@pytest.mark.parametrize(
    "function",
    [
        sum_dimension_by_dimension,
        overwrite_the_first,
        lambda x: x.sum(0),
        lambda x: x.softmax(1),
        lambda x: x.t(),
        lambda x: x.tril(1),
        lambda x: x / x.shape[0],
        lambda x: torch.where(x.isnan(), x.nanmean(0), x),
        lambda x: x.clamp(max=100 * x.shape[0]),
        lambda x: x + 1 if x.ndim < 6 else -x,
        lambda x: x + 1 if len(x.shape) != 6 else -x,
        lambda x: x + 1 if len([*x.shape[:-1]]) != 5 else -x,
        lambda x: -x if x.shape[1:] == (1, 1, 3, 1, 4) else x + 1,
        lambda x: x * (x.mean(None, keepdim=True).ndim > 5),
    ],
)
def test_a_function_that_tells_ranks_apart_is_compiled_for_each(function):
    traced = trace(function, ROWS)
    for leading in LOW_RANKS:
        serves(traced, function, leading)
    for leading in HIGH_RANKS:
        serves(traced, function, leading, may_refuse=True)


def test_a_bound_inside_the_leading_dimensions():
    def function(x):
        x[..., 512:, :] = 0

    traced = checked(function, {"x": "float32[..., D]!"})
    for leading in [(8, 300), (600,), (2, 600), (600, 2), (2, 2, 513), ()]:
        serves(traced, function, leading)


def test_rank_0_promotes_as_in_eager():
    def function(x, scale):
        return x * scale

    traced = trace(function, {"x": "int8[...]", "scale": "int64[]"})
    for shape in [(), (1,), (2, 2)]:
        arguments = {"x": torch.full(shape, 100, dtype=torch.int8), "scale": torch.tensor(3)}
        torch.testing.assert_close(interpreted(traced)(**arguments), function(**arguments))


MASKED = {"x": "float32[B, S]", "mask": "float32[B|1, S|1]"}


def both_ways(traced, function, with_gradients=False):
    for shape in itertools.product((3, 1), (4, 1)):
        given = {"x": torch.randn(3, 4), "mask": torch.randn(shape).round()}
        answers = []
        for op in (interpreted(traced), function):
            leaves = {name: x.clone().requires_grad_(with_gradients) for name, x in given.items()}
            answers.append(result := op(**leaves))
            if with_gradients:
                answers[-1] = result, torch.autograd.grad(3 * result.sum(), [*leaves.values()])
        torch.testing.assert_close(*answers)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: x + mask,
        lambda x, mask: (x * mask.exp()).softmax(-1),
    ],
)
def test_one_program_serves_every_broadcast(function):
    traced = trace(function, MASKED, backward=True)
    assert [x.forms for x in (*traced.variants, *traced.gradient.variants)] == [TRUE, TRUE]
    both_ways(traced, function, with_gradients=True)


class ClipGradient(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient.clamp(-1, 1))


def clipped_by_a_hook(x, mask):
    mask = mask * 1
    if mask.requires_grad:
        mask.register_hook(lambda gradient: gradient.clamp(-1, 1))
    return x * mask


@pytest.mark.parametrize(
    "function",
    [
        clipped_by_a_hook,
        lambda x, mask: x + mask.flatten().exp().view(mask.shape),
        lambda x, mask: x * ClipGradient.apply(mask),
        lambda x, mask: x + mask.sum(0),
        lambda x, mask: x * mask / (1 + (mask == 0).sum()),
        lambda x, mask: mask * x.sum(),
    ],
)
def test_a_function_that_tells_a_broadcast_apart_is_compiled_for_each(function):
    both_ways(checked(function, MASKED, backward=True), function, with_gradients=True)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight: F.linear(x, weight).tanh(),
        lambda x, weight: x.cumsum(0) * weight[0],
        lambda x, weight: (x, x.detach())[x.ndim > 3] * weight[0],
    ],
)
def test_a_gradient_follows_the_rank(function):
    traced = trace(function, ROWS | {"weight": "float32[E, D]"}, backward=True)
    for leading in LOW_RANKS:
        x, weight = (torch.randn(n, requires_grad=True) for n in ((*leading, 4), (3, 4)))
        results = (op(x=x, weight=weight).sum() for op in (interpreted(traced), function))
        gradients = (torch.autograd.grad(y, (x, weight), materialize_grads=True) for y in results)
        torch.testing.assert_close(*gradients)


def by_a_caught_error(read):
    def function(x, scale):
        try:
            read(x)
        except IndexError:
            return x + 0
        return -x

    return function


SCRIPT = torch.jit.CompilationUnit("def by_rank(x):\n    return x + 1 if x.dim() < 6 else -x\n")


@pytest.mark.parametrize(
    "function",
    [
        lambda x, scale: SCRIPT.by_rank(x),
        by_a_caught_error(lambda x: x.shape[5]),
        by_a_caught_error(lambda x: x.size(5)),
        lambda x, scale: x * x.new_ones(x.shape[:-4]).sum(),
        lambda x, scale: x * (torch.tensor(x.shape).numel() > 5),
        lambda x, scale: (x + torch.zeros(1, 1, 1, 1, 1)).cumsum(0).reshape(x.shape),
        lambda x, scale: -x if scale.shape[0] != x.shape[-1] and x.ndim > 5 else x + 0,
    ],
)
def test_a_high_rank_that_is_told_apart_unseen_is_refused_at_the_call(function):
    op = interpreted(trace(function, {"x": "float32[..., D]", "scale": "float32[D|1]"}))
    x, scale = torch.randn(2, 3, 2, 2, 2, 3), torch.ones(1)
    torch.testing.assert_close(op(x=x[0, 0, 0], scale=scale), function(x[0, 0, 0], scale))
    with pytest.raises(ValueError, match="no variant"):
        op(x=x, scale=scale)


def test_a_gradient_follows_a_broadcast_beside_the_leading_dimensions():
    def function(x, scale):
        return x * scale.softmax(0)

    traced = trace(function, {"x": "float32[..., D]", "scale": "float32[D|1]"}, backward=True)
    for shape in [(3,), (2, 3), (2, 2, 3)]:
        x, scale = torch.randn(shape, requires_grad=True), torch.ones(1, requires_grad=True)
        found = interpreted(traced)(x=x, scale=scale)
        torch.testing.assert_close(found, x)
        torch.testing.assert_close(torch.autograd.grad(found.sum(), x)[0], torch.ones(shape))


def test_a_size_counted_from_the_end_needs_no_trace_at_high_ranks():
    ranks = set()

    def function(x):
        ranks.add(x.traced.rank)
        return x / x.shape[-1]

    trace(function, {"x": "float32[..., D]"})
    assert max(ranks) == 4
