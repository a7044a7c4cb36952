"""Loops at each stage that can be interpreted: the trace, and both back ends' schedules."""

import functools

import pytest
import torch
import torch.nn.functional as F

import aot
from aot.cpu.tiers import TIERS
from aot.cuda.dispatches import dispatches_of
from aot.cuda.routes import ControlDispatch
from aot.cuda.toolchain.compile import Compiler
from aot.cuda.tune.replay import Call
from aot.fuse.plan import make_plan
from aot.ir.control.recurrence import recurrence_of
from aot.ir.control.steps import Alternating, Control
from aot.ir.expr import TRUE
from aot.ir.kernel import Kernel
from aot.reference.control import in_order
from aot.reference.expected import Expected
from aot.reference.interpreted import interpreted
from tests.control.programs import OPS, calls
from tests.cpu.interpreted import scheduled
from tests.cuda import interpreter
from tests.cuda.routines import run_route
from tests.trace.tracing import trace

_IN_ONE_KERNEL = "mandelbrot gcd points_to_rest fibonacci along_rows backwards down_columns"
_IN_ONE_KERNEL += " one_row smoothed_in_place automaton windows walk narrow"
_LARGE = "lstm gru medians warping triangle edit_distance elimination"
_SMALL = [name for name in OPS if name not in _LARGE.split()]


@functools.cache
def traced(name):
    return trace(**OPS[name])


def plan_of(name):
    return make_plan(traced(name).variants[0].program)


def assert_right(name, kernel_for, *choices):
    for variant, sizes, arguments in calls(traced(name), *choices):
        expected = Expected(traced(name), OPS[name]["function"], arguments)
        assert expected.mismatch(kernel_for(variant, sizes)) is None, sizes


@pytest.mark.parametrize("name", OPS)
def test_the_trace(name):
    assert_right(name, lambda *_: interpreted(traced(name)), (6, 5), (1,))


@pytest.mark.parametrize("name", _IN_ONE_KERNEL.split())
def test_a_loop_fuses_with_its_neighbours_and_needs_no_memory(name):
    plan = plan_of(name)
    assert [bool(recurrence_of(step)) for step in plan.steps] == [True]
    assert not plan.temporaries


def test_a_stencil_swaps_two_buffers_and_copies_nothing_between_steps():
    plan = plan_of("heat")
    _, begin, step, end, _ = plan.steps
    assert isinstance(begin, Control) and isinstance(end, Control) and isinstance(step, Kernel)
    assert [type(x) for x in plan.temporaries] == [Alternating] * 2


def body_of(name):
    steps = plan_of(name).steps
    first, last = (at for at, x in enumerate(steps) if isinstance(x, Control))
    return steps[first + 1 : last]


def test_a_state_that_only_takes_anothers_last_value_is_not_copied():
    assert [len(step.stores) for step in body_of("wave")] == [1]


def test_a_row_with_a_border_is_stored_by_its_recurrence():
    assert not any(step.outer for step in body_of("edit_distance"))


def test_the_steps_number_is_the_same_in_every_lane():
    loads = [x for step in body_of("elimination") for x in step.loads]
    assert all(x.mask is TRUE for x in loads)


def test_a_step_reads_nothing_from_an_empty_array():
    def function(x, n):
        def step(i, u):
            return (u.roll(1) + F.pad((x * i).repeat(3), (0, 5)),)

        return aot.loop(n, step, (x.new_ones(3 * x.shape[0] + 5),))[0]

    kernel = scheduled(trace(function, {"x": "int64[N]", "n": "int"}), TIERS["baseline"], set())
    for x in (torch.arange(3), torch.arange(0)):
        assert torch.equal(kernel(x=x, n=2), function(x, 2))


def test_two_sweeps_share_a_task_and_its_memory(monkeypatch):
    monkeypatch.setattr("aot.cpu.schedule.recurrence._STEPS_IN_A_TILE", 4)
    kernel = scheduled(traced("there_and_back"), TIERS["avx2"], reached := set())
    assert_right("there_and_back", lambda *_: kernel, (35, 9))
    assert reached == {"any strides, in sweeps"}


def test_a_step_that_writes_one_element_copies_no_state():
    assert not any(step.outer for step in body_of("substitution"))


@pytest.mark.parametrize("name", _SMALL)
def test_the_cpus_schedules_stay_in_bounds_and_do_not_race(name, monkeypatch):
    monkeypatch.setattr("aot.cpu.schedule.recurrence._STEPS_IN_A_TILE", 4)
    monkeypatch.setattr("aot.cpu.schedule.recurrence._STEPS_AT_A_TIME", 4)
    kernel = scheduled(traced(name), TIERS["baseline"], set())
    assert_right(name, lambda *_: kernel, *[(19, 9), (9, 19)][: 1 + ("columns" in name)], (2, 5))


def on_the_gpu(name, with_triton, variant, sizes):
    plan = make_plan(variant.program)
    steps = [x.step if isinstance(x, ControlDispatch) else x for x in dispatches_of(plan)]

    def kernel(**arguments):
        call = Call(plan, sizes, arguments, variant.program.constants, "cpu")
        call.arrays |= {x: call._new(x, call.sizes) for x in plan.temporaries}
        plain = [x for x in steps if isinstance(x, Control) or not x.skips]
        for step in in_order(plain, call.sizes, call.arrays, lambda x: bool(call.arrays[x])):
            route = next(step.default_routes(Compiler([]), call.fits))
            if with_triton:
                call.prepare(route, interpreter.start)()
            else:
                run_route(call, route, arguments)
        return call.results[0] if len(call.results) == 1 else call.results or None

    return kernel


@pytest.mark.parametrize("name", [x for x in _SMALL if x not in ("rows_to_rest", "substitution")])
def test_the_gpus_schedules(name):
    assert_right(name, functools.partial(on_the_gpu, name, False), (11, 10))


@pytest.mark.parametrize("name", ["mandelbrot", "backwards", "counted_up"])
def test_the_gpus_triton(name):
    assert_right(name, functools.partial(on_the_gpu, name, True), (11, 10))
