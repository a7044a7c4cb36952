"""What fusion makes of programs: how many kernels, what memory, and what may alias."""

import math

import pytest
import torch
import torch.nn.functional as F

import aot
from aot.errors import Origin
from aot.fuse.plan import make_plan
from aot.ir.dtypes import DType
from aot.ir.expr import Apply, NonNegative
from aot.ir.index import Quotient
from aot.ir.node import find, walk
from aot.ir.ops import Op
from aot.ir.reduce import Reduce, arg_extremum
from aot.loops.memory import share_slots
from aot.manifest.load import parse_op
from aot.passes.address import addressed
from aot.trace.ops import trace_op

MATRIX, VECTOR = "float32[M, N]", "float32[N]"


def plan_of(function, **args):
    table = {"function": "ops:f", "args": args or {"x": MATRIX}}
    traced = trace_op(parse_op("f", table, Origin("pyproject.toml", 1)), function)
    return make_plan(traced.variants[0].program)


def aliases(plan):
    return {(written.role.name, argument.name) for written, argument in plan.may_alias}


def add_and_norm(x, y):
    total = x + y
    return F.layer_norm(total, total.shape[-1:]), total, total.amax(-1)


def momentum(x, y):
    y.mul_(0.9).add_(x)
    x.sub_(y)


def normalized_and_turned(x):
    x = F.rms_norm(x, x.shape[-1:])
    left, right = x.chunk(2, -1)
    return x + torch.cat([-right, left], -1)


def forces(x):
    apart = x - x[:, None]
    return (apart * (apart.square().sum(-1, keepdim=True) + 1) ** -1.5).sum(1)


@pytest.mark.parametrize(
    ("function", "args", "passes"),
    [
        (lambda x: x.softmax(-1), {}, 3),
        (lambda x: x.log_softmax(0).exp().sum(0), {}, 3),
        (lambda x: x / x.sum(), {}, 2),
        (lambda x: x.cumsum(1) / x.sum(1, keepdim=True), {}, 2),
        (
            lambda x, y: (x * y).sum(1) / (x.norm(dim=1) * y.norm(dim=1)),
            {"x": MATRIX, "y": MATRIX},
            1,
        ),
        (add_and_norm, {"x": MATRIX, "y": MATRIX}, 3),
        (momentum, {"x": f"{VECTOR}!", "y": f"{VECTOR}!"}, 0),
        (lambda x: F.group_norm(x, 4), {"x": "float32[B, 4*G, S]"}, 3),
        (lambda x: x.softmax(-1), {"x": "float32[N, 3]"}, 0),
        (normalized_and_turned, {"x": "float32[M, 2*K]"}, 2),
        (forces, {"x": "float32[N, 3]"}, 1),
    ],
)
def test_rows_fuse_into_one_kernel(function, args, passes):
    plan = plan_of(function, **args)
    assert [len(kernel.passes) for kernel in plan.steps] == [passes]
    assert not plan.temporaries


def test_a_cat_is_cut_at_its_seam():
    plan = plan_of(lambda x: torch.cat(x.chunk(2, -1)[::-1], -1), x="float32[M, 2*K]")
    (kernel,) = plan.steps
    assert len(kernel.stores) == 2
    assert not find(NonNegative, kernel)


def test_a_reshape_splits_axes_instead_of_dividing():
    plan = plan_of(lambda x: x.t().reshape(-1))
    assert not find(Quotient, addressed(plan.steps[0], plan, dense=False))


def test_contiguous_arrays_are_one_loop():
    plan = plan_of(lambda x: x + 1, x="float32[..., H, W]")
    assert len(addressed(plan.steps[0], plan, dense=True).outer) == 1


def test_a_costly_broadcast_is_computed_once():
    first, second = plan_of(lambda x, y: x * y.exp().sin(), x=MATRIX, y=VECTOR).steps
    assert len(first.outer) == 1
    assert {node.op for node in find(Apply, second)} == {Op.MUL}


def smoothed(times):
    def function(x):
        for _ in range(times):
            x = F.pad(x, (1, 1, 1, 1))
            x = (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) / 4
        return x

    return function


def normalized(times):
    def function(x):
        for step in range(times):
            x = x + (x * (step + 2)).softmax(-1).tanh()
        return x

    return function


@pytest.mark.parametrize("chain", [smoothed, normalized])
def test_code_grows_linearly_and_workspace_not_at_all(chain):
    short, long = plan_of(chain(12)), plan_of(chain(48))
    size = [sum(len(walk(kernel)) for kernel in plan.steps) for plan in (short, long)]
    assert size[1] <= 5 * size[0]
    assert len(share_slots(long.steps)) <= len(share_slots(short.steps)) + 1


def test_a_cache_update_touches_only_what_it_writes():
    def update(cache, slots, x):
        before = cache[slots]
        cache[slots] = x
        return before + cache[slots]

    plan = plan_of(update, cache="float32[C, N]!", slots="int64[M]", x=MATRIX)
    extents = {axis.extent.atom.name for kernel in plan.steps for axis in kernel.outer}
    assert extents == {"M", "N"}


def test_a_write_that_would_overtake_its_reads_goes_through_memory():
    plan = plan_of(lambda x: x.copy_(x.flip(0)).sum(), x=f"{VECTOR}!")
    assert all(set(kernel.reads).isdisjoint(kernel.writes) for kernel in plan.steps)


def test_only_elementwise_arguments_may_be_the_output():
    assert aliases(plan_of(lambda x, y: x.softmax(1) + y.flip(1), x=MATRIX, y=MATRIX)) == {
        ("RESULT", "x")
    }


def test_an_argument_read_after_a_write_may_not_be_the_written_one():
    args = {"x": f"{VECTOR}!", "y": VECTOR}
    assert ("ARGUMENT", "y") in aliases(plan_of(lambda x, y: x.mul_(y).add_(1), **args))
    assert ("ARGUMENT", "y") not in aliases(plan_of(lambda x, y: x.add_(1).mul_(y), **args))


@pytest.mark.parametrize(("divisor", "divides"), [(4, False), (-0.5, False), (3, True), (0, True)])
def test_only_a_power_of_two_has_an_exact_reciprocal(divisor, divides):
    steps = plan_of(lambda x: x / divisor).steps
    assert any(node.op is Op.DIV for node in find(Apply, *steps)) == divides


def picking(prefers):
    def combine(p, q):
        first = prefers(*p, *q)
        return torch.where(first, p[0], q[0]), torch.where(first, p[1], q[1])

    def function(x):
        at = torch.arange(x.shape[-1]).expand_as(x)
        return aot.reduce(combine, (x, at), init=(math.inf, 2**62))

    return function


@pytest.mark.parametrize(
    ("prefers", "is_argmin"),
    [
        (lambda a, i, b, j: (a < b) | ((a == b) & (i < j)), True),
        (lambda a, i, b, j: ~((b < a) | ((a == b) & (j <= i))), True),
        # The last place wins a tie; NaN loses; magnitudes are compared.
        (lambda a, i, b, j: (a < b) | ((a == b) & (i > j)), False),
        (lambda a, i, b, j: (a < b) | (b != b) | ((a == b) & (i < j)), False),
        (lambda a, i, b, j: (a.abs() < b.abs()) | ((a.abs() == b.abs()) & (i < j)), False),
    ],
)
def test_an_authors_argmin_is_known_by_its_choices(prefers, is_argmin):
    (reduce,) = find(Reduce, *plan_of(picking(prefers)).steps)
    assert (reduce.combiner is arg_extremum(Op.MIN, DType.float32)) == is_argmin


def at_a_loaded_row(x, at):
    x[at[0]] = 1.0


@pytest.mark.parametrize(
    ("function", "at", "parallel"),
    [
        (lambda x, at: x.index_fill_(0, at, 1.0), "int64[K]", {"N"}),
        (lambda x, at: x.index_add_(1, at, x.new_ones(x.shape[0], at.shape[0])), "int64[K]", {"M"}),
        (lambda x, at: x.scatter_(1, at, 1.0), "int64[M, K]", {"M"}),
        (lambda x, at: x.put_(at, at.float()), "int64[K]", set()),
        (lambda x, at: x[:1].index_fill_(0, at, 1.0), "int64[K]", {"N"}),
        (lambda x, at: x[:, :1].fill_(1.0), "int64[K]", {"M"}),
        (at_a_loaded_row, "int64[1]", {"N"}),
    ],
)
def test_a_store_is_parallel_only_where_the_trace_shows_it(function, at, parallel):
    def writing(x, at):
        function(x, at)

    args = {"x": f"{MATRIX}!", "at": at}
    table = {"function": "ops:f", "args": args, "require": ["M > 1", "N > 1"]}
    traced = trace_op(parse_op("f", table, Origin("pyproject.toml", 1)), writing)
    plan = make_plan(traced.variants[0].program)
    for kernel in (plan.steps[-1], addressed(plan.steps[-1], plan, dense=True)):
        found = {axis.extent.atom.name for axis in kernel.outer if kernel.is_parallel(axis)}
        assert found == parallel
