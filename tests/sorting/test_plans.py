"""Sorting as traced and as planned, with no compiler."""

import pytest
import torch

from aot.fuse.plan import make_plan
from aot.ir.kernel import ExternalCall
from aot.ir.tensor import Role
from aot.reference.expected import Expected
from tests.fuse.planned import planned
from tests.sorting.programs import OPS, calls, hard_rows
from tests.trace.tracing import checked, trace

ROWS = {"x": "float32[M, N]"}


@pytest.mark.parametrize("name", OPS)
def test_hard_rows(name):
    traced = trace(**OPS[name])
    kernel = planned(traced)
    for arguments in calls(name, [1, 2, 33, 1001]):
        assert Expected(traced, OPS[name]["function"], arguments).mismatch(kernel) is None


@pytest.mark.parametrize("name", ["pairs", "wide_pairs"])
def test_a_stable_sort_keeps_the_order_of_zeros(name):
    (arguments,) = calls(name, [40])
    values, _ = planned(trace(**OPS[name]))(**arguments)
    expected = OPS[name]["function"](**arguments).values
    assert torch.equal(values.nan_to_num().signbit(), expected.nan_to_num().signbit())


def _sorts(traced):
    steps = make_plan(traced.variants[0].program).steps
    return [step.writes[0] for step in steps if isinstance(step, ExternalCall)]


def test_no_call_sorts_a_constant_that_all_calls_share():
    weights = torch.randn(70)
    traced = trace(lambda x: weights.topk(x.shape[0]).values + x, {"x": "float32[N]"})
    assert [x.role for x in _sorts(traced)] == [Role.TEMPORARY]
    assert torch.equal(planned(traced)(x=torch.zeros(5)), weights.topk(5).values)


def test_only_what_is_used_is_sorted():
    assert [str(x.dtype) for x in _sorts(trace(**OPS["values"]))] == ["int32"]
    assert [str(x.dtype) for x in _sorts(trace(**OPS["pairs"]))] == ["int64"]


def test_constants_are_sorted_at_build_time():
    table = torch.tensor([3.0, 1, 2])
    assert not _sorts(checked(lambda x: x * table.quantile(0.3).item() + table.sort()[0][0], ROWS))


def test_a_short_window_is_one_kernel():
    assert len(make_plan(trace(**OPS["window"]).variants[0].program).steps) == 1


def test_the_best_of_a_long_row_come_from_a_few_of_its_elements():
    traced = trace(lambda x: x.topk(10).values, {"x": "float32[M, 64000]"})
    assert [x.shape[-1].constant for x in _sorts(traced)] == [2000, 320]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sort(0).values,
        lambda x: x.topk(2).values.softmax(-1),
        lambda x: x.kthvalue(2).values + x.median(-1).values,
        lambda x: x.median() * x.nanmedian(0).values,
        lambda x: x.quantile(0.3, 1) + x.nanquantile(torch.tensor([0.2, 0.9]), 1),
    ],
)
def test_gradients(function):
    checked(function, ROWS, backward=True, require=["M > 1", "N > 1"])


def test_leading_dimensions_share_one_program():
    traced = checked(lambda x: x.sort().indices, {"x": "int8[..., N]"}, require=["N > 1"])
    assert len(traced.variants) == 1
    checked(lambda x: x.sort(0).values, {"x": "int8[..., N]"})


def test_a_rank_that_does_not_exist_fails_the_call():
    x = hard_rows(5, torch.float32)
    with pytest.raises(ValueError):
        planned(trace(lambda x, k: x.topk(k), ROWS | {"k": "int"}))(x=x, k=6)
    with pytest.raises(ValueError):
        planned(trace(**OPS["quantile"]))(x=x, q=1.5)


def test_draws_without_replacement_are_distinct_and_weighted():
    draw = planned(trace(lambda x: x.multinomial(2), ROWS))
    first, second = draw(x=torch.tensor([1.0, 0, 2, 5]).expand(40000, 4), seed=3).T
    assert (first != second).all() and (second != 1).all()
    shares = second[first == 3].bincount() / (first == 3).sum()
    assert abs((first == 3).float().mean() - 5 / 8) < 0.01 and abs(shares[2] - 2 / 3) < 0.01
    order = planned(trace(lambda x: torch.randperm(x.shape[1]), ROWS))(x=torch.ones(1, 99), seed=0)
    assert order.tolist() != sorted(order.tolist()) == list(range(99))
