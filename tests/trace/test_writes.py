"""Views, writes through them, and indexed writes."""

import pytest
import torch

from aot.ir.tensor import Buffer, Scattered
from aot.reference.interpreted import interpreted
from tests.trace.tracing import agrees, checked, nodes, refusal, trace


def through_a_transpose(x):
    x.t()[::2].mul_(3)
    return x.sum(0)


def through_a_reshape(x):
    x.view(-1)[1::3] = 5


def a_view_sees_a_later_write(x):
    rows = x[1::2]
    x.add_(1)
    return rows * 2


def a_copy_does_not(x):
    before = x.clone(), x.t().reshape(-1), x.flip(0), x + 0
    x.zero_()
    return before


def a_copy_takes_its_own_writes(x):
    y = x.t().contiguous()
    y.add_(1)
    x.contiguous().sub_(2)
    return y


def a_diagonal_of_a_temporary(x):
    y = x * 2
    y.diagonal(1).fill_(7)
    y[:, :1] = x[:, -1:]
    return y


def with_out(x):
    torch.add(x, x.flip(1), out=x)
    y = torch.empty(x.shape[0])
    torch.sum(x, 1, out=y)
    return y


def with_operators(x):
    x += 1
    x[:, ::2] *= 2
    x[x > 1] = 0
    x[x < -1] += 5
    y = x * 2
    row = y[0]
    y.t_().unsqueeze_(0).add_(1)
    return y, row


@pytest.mark.parametrize(
    "function",
    [
        through_a_transpose,
        through_a_reshape,
        a_view_sees_a_later_write,
        a_copy_does_not,
        a_copy_takes_its_own_writes,
        a_diagonal_of_a_temporary,
        with_out,
        with_operators,
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_writes_follow_eager(function, dtype):
    checked(function, {"x": f"{dtype}[M, N]!"}, require=["M > 1", "N > 1"])


def test_a_write_into_a_temporary_is_a_choice_that_can_fuse():
    assert not nodes(Scattered, trace(a_diagonal_of_a_temporary, {"x": "float32[M, N]"}))


def update_cache(cache, slot, x):
    keep = slot >= 0
    cache[slot[keep]] = x[keep]


CACHE = {"cache": "bfloat16[S, D]!", "slot": "int64[N]", "x": "bfloat16[N, D]"}


def test_a_masked_update_is_one_write_into_the_argument():
    traced = trace(update_cache, CACHE)
    (write,) = traced.variants[0].program.outputs.values()
    assert isinstance(write, Scattered) and isinstance(write.base, Buffer)
    cache, x = torch.randn(6, 3).bfloat16(), torch.randn(4, 3).bfloat16()
    agrees(traced, update_cache, cache=cache, slot=torch.tensor([4, -1, 0, -99]), x=x)
    with pytest.raises(IndexError):
        interpreted(traced)(cache=cache, slot=torch.tensor([4, 6, 0, 1]), x=x)


def test_an_indexed_write_through_a_view_stays_in_the_argument():
    def function(cache, place, x):
        cache[1, :, place] = x
        cache[0].index_add_(1, place.abs(), x)

    traced = trace(
        function, {"cache": "float32[2, H, S]!", "place": "int64[N]", "x": "float32[H, N]"}
    )
    (write,) = traced.variants[0].program.outputs.values()
    assert isinstance(write.base.base, Buffer)
    agrees(
        traced, function, cache=torch.rand(2, 3, 5), place=torch.tensor([-1, 1]), x=torch.rand(3, 2)
    )


@pytest.mark.parametrize(
    "rows",
    [
        lambda x, keep: x[keep].flip(0),
        lambda x, keep: x[keep].cumsum(0),
        lambda x, keep: x[keep] - x[keep].mean(),
        lambda x, keep: x[keep] * x[keep].shape[0],
        lambda x, keep: x[~keep],
        lambda x, keep: x * 2,
    ],
)
def test_picked_rows_may_not_be_mixed_or_counted(rows):
    def function(x, keep):
        x[keep] = rows(x, keep)

    assert "depends on the data" in refusal(function, {"x": "float32[N]!", "keep": "bool[N]"}).cause


def test_a_write_into_an_unmarked_argument_is_refused():
    error = refusal(through_a_transpose, {"x": "float32[M, N]"})
    assert "writes into the argument x" in error.cause
    assert error.origin.line == through_a_transpose.__code__.co_firstlineno + 1


def test_an_argument_that_is_read_after_a_write_may_not_be_the_written_one():
    args = {"x": "float32[N]!", "y": "float32[N]"}
    early, late = (
        trace(function, args).variants[0].program.reads_after_writes
        for function in (lambda x, y: x.mul_(y).add_(1), lambda x, y: x.add_(1).mul_(y))
    )
    assert not early
    assert [(written.name, read.name) for written, read in late] == [("x", "y")]


def test_data_may_be_written_into_but_not_replaced():
    def replace(x):
        x.data = x.data - 1

    checked(lambda x: x.data.sub_(1), {"x": "float32[N]!"})
    assert ".data" in refusal(replace, {"x": "float32[N]!"}).cause


def test_an_index_into_a_dimension_that_a_view_adds_is_checked():
    args = {"x": "float32[D]!", "at": "int64[N]", "rows": "float32[N, D]"}
    traced = trace(lambda x, at, rows: x.unsqueeze(0).index_add_(0, at, rows), args)
    with pytest.raises(IndexError):
        interpreted(traced)(x=torch.ones(3), at=torch.tensor([0, 1]), rows=torch.ones(2, 3))
