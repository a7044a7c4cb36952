"""Each distribution against its own formula, which the build's check takes on trust."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from aot.reference.interpreted import interpreted
from tests.trace.tracing import checked, refusal, trace

COUNT = 200_000
ROWS = {"x": "float32[M, N]"}


def _normal(x):
    return torch.special.ndtr(x)


def _draws(function, dtype="float32", seed=1, count=COUNT):
    op = interpreted(trace(function, {"x": f"{dtype}[N]"}))
    return op(x=torch.zeros(count, dtype=getattr(torch, dtype)), seed=seed)


CONTINUOUS = {
    "rand": (torch.rand_like, lambda x: x),
    "uniform": (lambda x: x.clone().uniform_(-3, 5), lambda x: (x + 3) / 8),
    "randn": (torch.randn_like, _normal),
    "normal": (lambda x: torch.normal(x + 2, 3.0), lambda x: _normal((x - 2) / 3)),
    "log_normal": (lambda x: x.clone().log_normal_(1, 0.5), lambda x: _normal(2 * x.log() - 2)),
    "exponential": (lambda x: x.clone().exponential_(4), lambda x: 1 - (-4 * x).exp()),
    "cauchy": (lambda x: x.clone().cauchy_(1, 2), lambda x: ((x - 1) / 2).atan() / math.pi + 0.5),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CONTINUOUS)
def test_by_kolmogorov_and_smirnov(name, dtype):
    function, cdf = CONTINUOUS[name]
    shares = cdf(_draws(function, dtype).double()).sort().values
    distance = (shares - (torch.arange(COUNT) + 0.5) / COUNT).abs().max()
    assert distance * math.sqrt(COUNT) < 1.95  # which chance passes once in 1,000


WEIGHTS = torch.tensor([1.0, 0, 3, 4, 0])
DISCRETE = {
    "bernoulli": (lambda x: x.clone().bernoulli_(0.3), [0.7, 0.3]),
    "bernoulli of each": (lambda x: torch.bernoulli(x + 0.9), [0.1, 0.9]),
    "randint": (lambda x: torch.randint(-2, 5, x.shape) + 2, [1 / 7] * 7),
    "large randint": (lambda x: torch.randint(3 << 61, x.shape) >> 61, [1 / 3] * 3),
    "random": (lambda x: x.to(torch.uint8).random_(), [1 / 256] * 256),
    "geometric": (lambda x: x.clone().geometric_(0.5).clamp(max=3) - 1, [0.5, 0.25, 0.25]),
    "dropout": (lambda x: F.dropout(x + 0.75, 0.25), [0.25, 0.75]),
    "one of each row": (lambda x: (x[:, None] + WEIGHTS).multinomial(1), WEIGHTS / 8),
    "with replacement": (lambda x: WEIGHTS.multinomial(x.shape[0] + 2, True), WEIGHTS / 8),
}


@pytest.mark.parametrize("name", DISCRETE)
def test_by_chi_squared(name):
    function, chances = DISCRETE[name]
    draws, chances = _draws(function).flatten().long(), torch.as_tensor(chances).double()
    counts, expected = draws.bincount(minlength=len(chances)), chances * len(draws)
    assert not counts[chances == 0].any()
    statistic = ((counts - expected) ** 2 / expected)[chances > 0].sum()
    freedom = (chances > 0).sum() - 1
    assert torch.special.gammaincc(freedom / 2, statistic / 2) > 1e-3


def test_neighbours_draws_and_seeds_are_independent():
    def two(x):
        return torch.stack([torch.randn_like(x), torch.randn_like(x)])

    rows = torch.cat([_draws(two, seed=seed) for seed in (0, 1, 1 << 32, -1)])
    rows = torch.cat([rows, rows[:2].roll(1, 1), rows[:2].roll(1024, 1)])
    for values in (rows, rows.square()):
        assert (values.corrcoef() - torch.eye(len(rows))).abs().max() * math.sqrt(COUNT) < 4.5


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_narrow_float_stays_below_its_bound(dtype):
    assert _draws(torch.rand_like, dtype).max() < 1
    assert _draws(lambda x: x.clone().uniform_(1, 3), dtype).max() < 3


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda x: x + torch.randn(x.shape[-1]) * torch.rand_like(x), {"x": "bfloat16[..., N]"}),
        (lambda x, p: F.dropout(x, p).sum(-1), ROWS | {"p": "float"}),
        (lambda x, s: x * x.detach().clone().normal_(1, s), ROWS | {"s": "float"}),
        (lambda x: F.dropout1d(F.alpha_dropout(x, 0.2, True), 0.5), ROWS),
        (lambda x: torch.native_dropout(x, 0.2, True)[0], ROWS),
        (lambda x: F.gumbel_softmax(x), ROWS),
        (lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.1), {"x": "float32[2,5,4]"}),
    ],
)
def test_eager_with_the_same_draws_agrees_and_so_does_the_gradient(function, args):
    checked(function, args, backward=True)


def test_a_bad_parameter_fails_the_call():
    op = interpreted(trace(lambda x, p: x.clone().bernoulli_(p), {"x": "int8[N]", "p": "float"}))
    with pytest.raises(ValueError):
        op(x=torch.zeros(3, dtype=torch.int8), p=1.5, seed=0)
    op = interpreted(trace(lambda x: x.multinomial(1), {"x": "float32[N]"}))
    for weights in ([0.0, 0.0], [2.0, -1.0], [1.0, math.nan]):
        with pytest.raises(ValueError):
            op(x=torch.tensor(weights), seed=0)


def test_an_op_that_draws_nothing_has_no_seed():
    assert trace(lambda x: F.dropout(F.dropout(x, 0.0), 0.5, False), ROWS).parameters == ("x",)


def test_what_would_draw_otherwise_than_eager_is_refused():
    def checkpointed(x):
        return checkpoint(lambda x: F.dropout(x) * x, x, use_reentrant=False)

    assert refusal(checkpointed, ROWS, backward=True).way_out
    assert "`seed`" in refusal(lambda x, seed: torch.rand_like(x), ROWS | {"seed": "int"}).cause
