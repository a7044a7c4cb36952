"""At each limit that the manual states an op builds and is right. One past it is refused."""

import numpy as np
import pytest
import torch

from aot.cuda.generate import explain
from aot.cuda.model import Request
from aot.errors import AuthorError
from aot.fuse.plan import make_plan
from aot.ir.node import walk
from aot.reference.interpreted import interpreted
from aot.trace.record import tracer
from tests.harness import build, op
from tests.trace.tracing import refusal, trace


def rank(count):
    return op(lambda x: x.flip(-1) + 1, {"x": f"int32[...{', 2' * (count - 1)}]"})


def arguments(count, results=1):
    args = {f"x{at}": "int32[N]" for at in range(count)}
    return op(lambda *xs: (sum(xs), *(x + 1 for x in xs[: results - 1])), args)


def integers(count):
    args = {"x": "int64[..., N]"} | {f"n{at}": "int" for at in range(count - 1)}
    return op(lambda x, *ns: x + sum(at * n for at, n in enumerate(ns, 1)), args)


def variants(count):
    return op(lambda x, k: x + k // 255, {"x": "int32[N]"}, constants={"k": [*range(count)]})


def branches(count):
    def function(x):
        return x + next((n for n in range(count - 1) if x.shape[0] == n + 1), -1)

    return op(function, {"x": "int32[N]"})


def pinned(count):
    return op(lambda x: x + len(x), {"x": "int32[N]"}, require=f"1 <= N <= {count}")


def characters(count):
    condition = ("N>1" + " and N>1" * count)[: 3 + (count - 3) // 8 * 8]
    size = "N" + "+0" * ((count - 1) // 2)
    return op(
        lambda x: x + 1,
        {"x": f"int32[{size}{'0' * (count - len(size))}]"},
        require=condition.replace(">", ">" + " " * (count - len(condition)), 1),
    )


def nesting(count):
    def function(x):
        size = x.shape[0]
        for _ in range(count):
            size = size * 5 // 4
        return x + size

    return op(function, {"x": "int64[N]"})


def recurrence(count):
    def function(x):
        y, state = torch.empty_like(x), 0
        for step in range(count):
            state = 0.9 * state + x[:, step]
            y[:, step] = state
        return y

    return op(function, {"x": f"float32[B, {count}]"}, require="B > 1")


AT_LIMIT = {
    "rank": rank(10),
    "arguments": arguments(200, results=50),
    "integers": integers(60),
    "variants": variants(256),
    "branches": branches(16),
    "pinned": pinned(8),
    "characters": characters(400),
    "nesting": nesting(100),
}


def ramp(*shape, dtype=torch.int32):
    return torch.arange(torch.Size(shape).numel(), dtype=dtype).view(shape)


@pytest.fixture(scope="module")
def built():
    return build(AT_LIMIT)


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("rank", [[ramp(*[2] * dimensions)] for dimensions in (9, 10, 16)]),
        ("arguments", [[ramp(9) * at for at in range(200)]]),
        ("integers", [[ramp(2, 3, dtype=torch.int64), *range(-9, 50)]]),
        ("variants", [[ramp(3), k] for k in (0, 254, 255)]),
        ("branches", [[ramp(n)] for n in range(18)]),
        ("pinned", [[ramp(n)] for n in range(1, 9)]),
        ("characters", [[ramp(2)]]),
        ("nesting", [[ramp(n, dtype=torch.int64)] for n in (3, 4, 50)]),
    ],
)
def test_at_the_limit(built, name, calls):
    table = AT_LIMIT[name]
    names = [*table["args"], *table.get("constants", ())]
    for values in calls:
        found = getattr(built.module, name)(**dict(zip(names, values, strict=True)))
        torch.testing.assert_close(found, table["function"](*values))


@pytest.mark.parametrize("name", ["rank", "arguments", "integers", "nesting"])
def test_at_the_limit_gpu_kernels_are_written(built, name):
    assert explain(Request(name, built.ops[name].variants[0].plan))


def test_a_gpu_kernel_with_too_many_arrays_and_strides_is_refused():
    args = {f"x{at}": "int32[K, M, N]" for at in range(170)}
    (variant,) = trace(lambda *xs: sum(xs), args, require=["K > 1", "M > 1", "N > 1"]).variants
    with pytest.raises(AuthorError, match="more than 480"):
        explain(Request("sum", make_plan(variant.program)))


@pytest.mark.parametrize("threads", [256, 257])
def test_the_most_threads(built, threads):
    x = np.arange(1 << 24, dtype=np.int32)
    built.module.runtime.set_num_threads(threads)
    try:
        assert np.array_equal(built.module.characters(x), x + 1)
    finally:
        built.module.runtime.set_num_threads(0)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (rank(11), "limit of 10"),
        (arguments(201), "limit of 200"),
        (arguments(200, results=51), "arguments and results"),
        (integers(61), "limit of 60"),
        (variants(257), "limit of 256"),
        (branches(17), "more than 16 ways"),
        (pinned(9), "used as a Python number"),
        (characters(401), "400"),
        (nesting(101), "more than 100 divisions"),
    ],
)
def test_one_past_the_limit(table, words):
    with pytest.raises(AuthorError, match=words):
        build({"past": table})


def test_a_formula_that_doubles_at_each_step_is_refused():
    def function(x):
        size = x.shape[0]
        for _ in range(40):
            size = size // 2 + size // 3 + 5
        return x + size

    assert "50,000 terms" in refusal(function, {"x": "int64[N]"}).cause


def test_operations_are_counted_exactly(monkeypatch):
    def adds(count):
        return lambda x: sum([x] * count, start=x)

    monkeypatch.setattr(tracer, "MAX_OPS", 30)
    assert interpreted(trace(adds(30), {"x": "int32[]"}))(x=ramp() + 1) == 31
    assert "more than 30 ops" in refusal(adds(31), {"x": "int32[]"}).cause


def test_a_long_recurrence_builds_from_shallow_kernels():
    table = recurrence(100)
    built = build({"recurrence": table})
    x = torch.randn(5, 100)
    torch.testing.assert_close(built.module.recurrence(x), table["function"](x))
    plan = built.ops["recurrence"].variants[0].plan
    assert max(load.height for kernel in plan.steps for load in kernel.loads) < 100


def test_views_of_copies_do_not_compound():
    def function(x):
        for _ in range(40):
            x = x.t().reshape(x.shape)
        return x

    traced = trace(function, {"x": "int32[M, N]"}, require=["M > 1", "N > 1"])
    assert max(node.height for node in walk(*make_plan(traced.variants[0].program).steps)) < 100
    assert torch.equal(interpreted(traced)(x=ramp(3, 5)), function(ramp(3, 5)))


def test_slices_of_slices_do_not_compound():
    def function(x):
        for _ in range(14):
            x = x[1:]
        return x.sum()

    traced = trace(function, {"x": "int32[N]"})
    assert max(variant.condition.height for variant in traced.variants) < 10
    for length in (0, 1, 7, 14, 15, 40):
        assert interpreted(traced)(x=ramp(length)) == function(ramp(length))
