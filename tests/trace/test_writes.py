"""Views, writes through them, and indexed writes."""

import itertools

import pytest
import torch
import torch.nn.functional as F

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
    ],
)
def test_picked_rows_may_be_mixed_and_counted(rows):
    def function(x, keep):
        x[keep] = rows(x, keep)

    checked(function, {"x": "float32[N]!", "keep": "bool[N]"})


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


def divide_where_possible(a, b):
    result, keep = a.clone(), b != 0
    result[keep] = a[keep] // b[keep] + a[keep] % b[keep]
    return result


def look_up_what_is_there(a, b):
    result, keep = a.new_zeros(a.shape[0], 3), (b >= 0) & (b < 3)
    result[keep] = F.embedding(b[keep], a[:3, None].expand(-1, 3)) + F.one_hot(b[keep], 3)
    return result


@pytest.mark.parametrize("function", [divide_where_possible, look_up_what_is_there])
def test_a_row_that_is_not_picked_cannot_fail_the_call(function):
    traced = trace(function, {"a": "int64[N]", "b": "int64[N]"}, require=["N >= 3"])
    agrees(traced, function, a=torch.tensor([7, -7, 9, 4]), b=torch.tensor([2, 0, -4, 5]))


def test_a_row_that_is_picked_can():
    def function(a, b):
        a[a > 0] //= b[a > 0]

    traced = trace(function, {"a": "int32[N]!", "b": "int32[N]"})
    with pytest.raises(ZeroDivisionError):
        interpreted(traced)(a=torch.tensor([1, 1]).int(), b=torch.tensor([1, 0]).int())


@pytest.mark.parametrize(
    "maybe_copy",
    [
        lambda y: y.t().contiguous(),
        lambda y: y.t().reshape(-1),
        lambda y: y[:, :2].flatten(),
        lambda y: y[:, ::2].reshape(-1),
        lambda y: y.view(-1).view(y.shape)[:, 0].contiguous(),
    ],
)
@pytest.mark.parametrize("example", [{"M": 5, "N": 7}, {"M": 1, "N": 2}])
def test_sizes_decide_whether_a_write_shows_through_a_reshape(maybe_copy, example):
    def function(x):
        y = x * 2
        z = maybe_copy(y).add_(1)
        return y.mul_(3), z

    traced = trace(function, {"x": "float32[M, N]"}, sizes=[example])
    for shape in itertools.product((1, 2, 3, 4), repeat=2):
        agrees(traced, function, x=torch.randn(shape))


def test_a_copy_whose_source_is_not_seen_again_needs_one_variant():
    def function(x):
        return (x * 2).transpose(1, 2).contiguous().add_(1)

    assert len(trace(function, {"x": "float32[B, S, D]"}).variants) == 1


def test_a_write_that_reaches_an_unmarked_argument_at_size_1_is_refused():
    error = refusal(lambda x: x.t().contiguous().add_(1), {"x": "float32[M, N]"})
    assert "writes into the argument x" in error.cause and "do not copy" in error.way_out


def test_an_op_may_not_read_what_it_has_overwritten():
    args = {"x": "float32[M, N]!"}
    assert "clone" in refusal(lambda x: x.div_(x[:, :1]), args).way_out
    assert "overwritten" in refusal(lambda x: x[:, 1:].copy_(x[:, :-1]), args).cause
    checked(lambda x: x[:, ::2].add_(x[:, 1::2]), {"x": "float32[M, 2*N]!"})


PLACES = {"x": "float32[M, N]!", "n": "int", "at": "int64[]"}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n, at: x[:, 40:].add_(x[:, :-40]),
        lambda x, n, at: x[:, 100:].copy_(x[:, :-100]),
        lambda x, n, at: torch.mul(x[:, :-40], 2, out=x[:, 40:]),
        lambda x, n, at: x[:, 1:].sub_(x[:, 40:41]),
        lambda x, n, at: x[:, n : n + 2].copy_(x[:, :2]),
        lambda x, n, at: x[1:, 1:].sub_(x[at, 1:]),
        lambda x, n, at: x.index_add_(1, torch.stack([at, at + 1]), x[:, :2]),
        lambda x, n, at: torch.cumsum(x[:, :-40], 1, out=x[:, 40:]),
    ],
)
def test_an_op_may_not_do_so_at_other_sizes_or_indices(function):
    assert "overwritten" in refusal(function, PLACES).cause


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n, at: x[:, :-40].add_(x[:, 40:]),
        lambda x, n, at: x[:, n].add_(x[:, at]),
        lambda x, n, at: x[:, 40:].copy_(x[:, 40:41]),
        lambda x, n, at: x[:, 1:].div_(x[:, :1]),
        lambda x, n, at: x[:, 2:].index_add_(1, torch.stack([at, at + 1]), x[:, :2]),
        lambda x, n, at: torch.cumsum(x[:, 1:], 1, out=x[:, 1:]),
    ],
)
def test_an_op_may_read_what_it_has_yet_to_change(function):
    arguments = {"x": torch.randn(3, 100), "n": 2, "at": torch.tensor(2)}
    agrees(trace(function, PLACES), function, **arguments)


def test_a_sum_is_taken_in_the_dtype_of_out():
    checked(lambda x: torch.sum(x * 9, 0, out=x.new_empty((), dtype=int)), {"x": "float32[N]"})


@pytest.mark.parametrize("kind", ["int", "int64[]"])
def test_one_index_selects_a_view(kind):
    def function(x, at):
        x[:, at] += 1
        x[at].mul_(2)
        return x[..., None, at], x[[0, 0], at], x[at, x[0].argmax()]

    traced = trace(function, {"x": "float32[M, N]!", "at": kind})
    for at in (-3, 0, 2):
        agrees(traced, function, x=torch.randn(3, 4), at=at if kind == "int" else torch.tensor(at))
    with pytest.raises(IndexError):
        interpreted(traced)(x=torch.ones(3, 4), at=3 if kind == "int" else torch.tensor(3))


@pytest.mark.parametrize("shape", [(3, 3), (3, 4), (1, 4)])
def test_a_reshape_to_the_same_extents_is_a_view(shape):
    def function(x):
        return x.t().reshape(x.shape).add_(1) * 2

    agrees(trace(function, {"x": "float32[M, N]!"}), function, x=torch.randn(shape))


@pytest.mark.parametrize("dtype", ["bfloat16", "int32"])
def test_fill_diagonal(dtype):
    def function(x):
        x.t().fill_diagonal_(3)
        return (x * 2).fill_diagonal_(-7).sum(1)

    checked(function, {"x": f"{dtype}[M, N]!"})


def test_an_overlap_that_needs_large_sizes_is_checked_at_the_call():
    def function(x):
        x[700:] += x[:-700]

    traced = trace(function, {"x": "float32[N]!"})
    agrees(traced, function, x=torch.rand(1400))
    with pytest.raises(ValueError):
        interpreted(traced)(x=torch.rand(1401))


def test_an_operand_of_no_dimensions_may_be_overwritten_too():
    args = {"x": "float32[M, N]!"}
    assert "overwritten" in refusal(lambda x: x[:, 0].sub_(x[0, 0]), args).cause
    checked(lambda x: x[:, 0].fill_(x[0, 0]), args)
