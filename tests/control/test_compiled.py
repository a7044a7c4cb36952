"""Loops in a built package."""

import os
import signal
import threading

import pytest
import torch

import aot
from aot.driver.options import available_cpus
from aot.reference.expected import Expected
from tests.control.programs import OPS, calls
from tests.cpu.tiers import RUNNABLE
from tests.harness import build, op

_BEST = [tier for tier in RUNNABLE if tier != "portable16"][-1]
_ON_EVERY_TIER = ["mandelbrot", "backwards", "one_row"]
_FOREVER = 1 << 60


def spin(x, n):
    """Only the last elements go on, so with two threads it is the other one that is busy."""
    return aot.iterate(lambda x: (x + 1,), (x,), until=lambda x: x < 0, limit=n)[0]


def hop(table, at):
    """It would never end after a bad index."""
    return torch.while_loop(lambda at: at != 3, lambda at: (table[at],), (at,))[0]


_ENDLESS = {
    "spin": op(spin, {"x": "float32[N]", "n": "int"}),
    "strides": op(
        lambda x, n: aot.loop(n, lambda i, total: (total + x[4 * i],), (x.new_zeros(()),))[0],
        {"x": "float32[N]", "n": "int"},
    ),
    "hop": op(hop, {"table": "int64[N]", "at": "int64[]"}),
}


@pytest.fixture(scope="module")
def built():
    return build({x: OPS[x] for x in OPS if x not in ("lstm", "medians")} | _ENDLESS, cpu=[_BEST])


def assert_right(built, name, *choices, device="cpu"):
    traced = built.ops[name].traced
    for _, sizes, arguments in calls(traced, *choices):
        moved = {key: x.to(device) if torch.is_tensor(x) else x for key, x in arguments.items()}
        expected = Expected(traced, OPS[name]["function"], arguments)
        assert expected.mismatch(getattr(built.module, name), moved) is None, sizes


@pytest.mark.parametrize("name", [x for x in OPS if x not in ("lstm", "medians")])
def test_against_eager(built, name):
    assert_right(built, name, (45, 70), (2, 7), (1,))


@pytest.mark.parametrize("name", ["along_rows", "up_columns"])
def test_past_a_strip_and_with_nothing_to_do(built, name):
    assert_right(built, name, (530, 140), (140, 530), (0, 3), (3, 0))


def test_a_stencils_last_whole_trip_may_end_anywhere(built):
    for length in range(60, 135):
        u = torch.randn(length)
        torch.testing.assert_close(built.module.heat(u, 2), OPS["heat"]["function"](u, 2))


@pytest.mark.parametrize("tier", [tier for tier in RUNNABLE if tier != _BEST])
def test_the_other_tiers(tier):
    other = build({name: OPS[name] for name in _ON_EVERY_TIER}, cpu=[tier])
    for name in _ON_EVERY_TIER:
        assert_right(other, name, (75, 70))


@pytest.mark.gpu
def test_on_a_gpu():
    architecture = "sm_{}{}".format(*torch.cuda.get_device_capability())
    package = build(OPS, cuda=(architecture,), jobs=available_cpus())
    for name in OPS:
        assert_right(package, name, (45, 70), (2, 7), (1,), device="cuda")
    for name in ("mandelbrot", "along_rows", "gcd"):
        assert_right(package, name, (40001, 20), device="cuda")


def test_a_count_below_one_takes_no_step(built):
    x = torch.randn(9)
    for count in (0, -1, -(2**63)):
        assert torch.equal(built.module.heat(x, count), x)
        assert torch.equal(built.module.spin(x.abs(), count), x.abs())


def test_a_fault_ends_a_loop(built):
    assert built.module.hop(torch.tensor([2, 0, 3]), torch.tensor(1)) == 3
    with pytest.raises(IndexError):
        built.module.hop(torch.tensor([9, 0]), torch.tensor(1))


@pytest.mark.parametrize("count", [4, 2**62 + 1, 2**63 - 1])
def test_an_index_past_the_end_is_refused_before_the_loop(built, count):
    with pytest.raises(ValueError):
        built.module.windows(torch.ones(5), count)
    with pytest.raises(IndexError if count == 4 else (IndexError, ValueError)):
        built.module.strides(torch.ones(9), count)


@pytest.mark.parametrize(
    ("name", "x"),
    [
        ("spin", torch.ones(1)),
        ("spin", torch.cat([-torch.ones(50_000), torch.ones(1)])),
        ("heat", torch.ones(5)),
        ("heat", torch.ones(200_000)),
    ],
)
def test_ctrl_c_stops_a_call(built, name, x):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            getattr(built.module, name)(x, _FOREVER)
    finally:
        signal.signal(signal.SIGINT, before)
    assert built.module.spin(torch.zeros(3), 2).tolist() == [2] * 3


def test_a_signals_handler_may_call_an_op_and_let_the_loop_go_on(built):
    seen, x = [], torch.rand(200_000)

    def handler(*_):
        seen.append(built.module.heat(x, 3))
        if len(seen) == 2:
            raise TimeoutError
        signal.setitimer(signal.ITIMER_REAL, 0.01)

    before = signal.signal(signal.SIGALRM, handler)
    try:
        with pytest.raises(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            built.module.heat(x, _FOREVER)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert all(torch.equal(each, built.module.heat(x, 3)) for each in seen)
