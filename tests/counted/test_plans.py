"""Sizes that depend on data, as traced and as planned, with no compiler."""

import pytest
import torch

import aot
from aot.manifest.model import DataSizes
from aot.reference.check import check_op
from aot.reference.interpreted import interpreted
from aot.trace.eager.loops import plain_control_flow
from tests.counted.programs import LABELS, LINE, OPS
from tests.fuse.planned import planned
from tests.trace.tracing import refusal, trace


def _traced(name):
    table = dict(OPS[name])
    if callable(table.get("samples")):
        table["samples"] = f"tests.counted.programs:{table['samples'].__name__}"
    return trace(**table)


@pytest.mark.parametrize("name", OPS)
def test_agrees_with_eager(name):
    traced = _traced(name)
    assert check_op(traced, OPS[name]["function"], {"its plan": planned(traced)})


def test_an_op_reports_only_what_it_must():
    def in_place(x):
        x[x > 0] = x[x > 0].exp()

    assert trace(in_place, {"x": "float32[N]!"}).declaration.data_sizes is DataSizes.NONE
    levels = {"statistics": "COMPACTED", "largest": "REPORTED", "counts": "UNBOUNDED"}
    assert {name: _traced(name).declaration.data_sizes.name for name in levels} == levels


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[x > 9].max(),
        lambda x: x[x > 1][7],
        lambda x: x[x > 1].topk(5).values,
        lambda x: x[x > 1] + x,
        lambda x: x[x > 0] * x[x > 1],
        lambda x: x[x > 0].view(2, -1),
    ],
)
def test_a_size_that_eager_refuses_fails_the_call_and_reads_nothing_outside(function):
    with pytest.raises(ValueError):
        planned(trace(function, LINE))(x=torch.arange(4.0))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x[x > 0].numel() else -x,
        lambda x: x if x.nonzero().shape[0] == 1 else -x,
        lambda x: x.nonzero().squeeze(),
    ],
)
def test_no_variant_is_chosen_by_a_count(function):
    error = refusal(function, LINE)
    assert "depends on the data" in error.cause
    assert error.origin.line == function.__code__.co_firstlineno


def test_an_op_that_may_run_twice_writes_no_argument():
    assert "second try" in refusal(lambda x: x.add_(1).bincount(), {"x": "int64[N]!"}).cause


@pytest.mark.parametrize("function", [lambda x: x.bincount(), lambda x: x.repeat_interleave(x)])
def test_a_negative_count_fails_the_call(function):
    with pytest.raises((ValueError, IndexError)):
        planned(trace(function, LABELS))(x=torch.tensor([3, -1]), capacity=9)


def test_offsets_may_have_a_size_of_their_own():
    def function(x, offsets):
        return torch.segment_reduce(x, "sum", offsets=offsets) + x

    run = planned(trace(function, LINE | {"offsets": "int64[M]"}))
    assert run(x=torch.ones(2), offsets=torch.tensor([0, 0, 2])).tolist() == [1, 3]


def test_one_draw_from_picked_weights():
    run = planned(trace(lambda x: torch.multinomial(x[x >= 0], 1), LINE))
    assert run(x=torch.tensor([-1.0, 0, 2, 0]), seed=0).tolist() == [1]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.repeat_interleave(x, output_size=2),
        lambda x: torch.segment_reduce(torch.ones(2), "sum", lengths=x),
        lambda x: torch.segment_reduce(torch.ones(2), "max", offsets=x.cumsum(0)),
    ],
)
def test_lengths_whose_sum_overflows_fail_the_call(function):
    with pytest.raises(ValueError):
        planned(trace(function, LABELS))(x=torch.tensor([0, 2**63 - 1, 2**63 - 1, 4]))


def _down_to_one(n):
    """Never ends from 0, which is what a count that has outgrown its room leads to."""
    return torch.while_loop(lambda n: n != 1, lambda n: (n - 1,), (n,))[0]


@pytest.mark.parametrize(
    "step",
    [
        lambda i, n: (n + _down_to_one(n),),
        lambda i, n: aot.loop(2, lambda j, m: (m + _down_to_one(m),), (n,)),
        lambda i, n: (n + 100 // n,),
    ],
)
def test_a_loop_neither_hangs_nor_fails_on_a_count_that_needs_a_second_try(step):
    def function(x):
        return aot.loop(x.shape[0], step, (x.bincount().sum(),))[0]

    x = torch.tensor([3, 5000])
    with plain_control_flow():
        assert interpreted(trace(function, LABELS))(x=x, capacity=4) == function(x)


def test_an_inner_loop_does_not_hang_on_sizes_that_eager_refuses():
    def function(x):
        first = (x[x > 0] * x[x > 1]).amin()
        return aot.loop(x.shape[0], lambda _, n: (_down_to_one(n),), (first,))[0]

    with pytest.raises(ValueError):
        interpreted(trace(function, LABELS))(x=torch.tensor([1, 1, 0]))
