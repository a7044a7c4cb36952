"""The schedules against eager: their Triton in its interpreter, and their loops in ours."""

from dataclasses import replace

import pytest
import torch

from aot.cuda import joint
from aot.cuda.dispatches import dispatches_of
from aot.cuda.emit.folds import either_way_round
from aot.cuda.schedule.defaults import default_schedules
from aot.cuda.schedule.folds import Columns, Folding, Rows
from aot.cuda.schedule.online import welford
from aot.cuda.schedule.pointwise import Pairwise
from aot.cuda.toolchain.compile import Compiler
from aot.cuda.tune.replay import Call
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Apply, Bitcast, const, index_value
from aot.ir.index import Size, Symbol, evaluate
from aot.ir.kernel import Kernel, Plan, Store
from aot.ir.node import rewrite
from aot.ir.ops import Op
from aot.ir.tensor import Buffer, Interface, Role, make_axes
from aot.loops.statements import Barrier, Routine
from aot.reference.regions import ScheduleError
from tests.cuda import interpreter
from tests.cuda.cases import Case
from tests.cuda.programs import PROGRAMS, shared_division
from tests.cuda.routines import run_route

# Looking for races between a block's threads is slow.
MOST_CHECKED_BLOCKS = 32


def shrunk(schedule):
    """A loop short enough that small arrays take several steps, and several parts."""
    if not isinstance(schedule, Folding) or schedule.resident:
        return schedule
    most = 4096 // (schedule.slow * schedule.vector * (2 if schedule.split else 16))
    fast = schedule.fast if isinstance(schedule, Columns) else min(schedule.fast, most, 128)
    return replace(schedule, fast=fast, unroll=min(schedule.unroll, 2), magic_zero=schedule.peeled)


def blocks_of(route, call):
    return sum(evaluate(launch.grid[0], call.sizes_for(route)) for launch in route.launches)


def one_of_each_kind(step, call):
    """Routes that are right for the call, whether or not they are meant for its sizes."""
    routes = {}
    for schedule, _ in default_schedules(step.kernels):
        kind = replace(schedule, slow=1, fast=1, warps=1, unroll=1)
        if schedule.has("split") and call.value(step.kernels.length) < 100:
            continue
        too_short = schedule.has("resident") and schedule.step < call.value(step.kernels.length)
        if (
            kind not in routes
            and not too_short
            and call.fits(route := step.route(shrunk(schedule)))
        ):
            routes[kind] = route
    # With a block for each result, the last routes of a pairwise kernel take too long.
    return list(routes.values())[: 3 if isinstance(next(iter(routes), None), Pairwise) else None]


@pytest.mark.parametrize("which", ["second", pytest.param("others", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_kind_of_route_gives_eagers_answer(name, which):
    second = PROGRAMS[name].sizes[:2][-1]
    for sizes in (x for x in PROGRAMS[name].sizes if (x is second) == (which == "second")):
        trial = PROGRAMS[name].at(sizes)
        choices = [one_of_each_kind(step, trial.call()) for step in trial.steps]
        for turn in range(max(map(len, choices), default=1)):
            routes = [fitting[turn % len(fitting)] for fitting in choices]
            problem = trial.mismatch(routes, interpreter.start)
            assert problem is None, (sizes, [route.schedule for route in routes])
            blocks = sum(blocks_of(route, trial.call()) for route in routes)
            if sizes is second and blocks <= MOST_CHECKED_BLOCKS:
                assert trial.mismatch(routes, None) is None, [route.schedule for route in routes]


@pytest.mark.parametrize("name", ["norm_gradient", "norm_gradient_narrow"])
def test_a_norms_gradient_reads_its_arrays_once(name, monkeypatch):
    monkeypatch.setattr(joint, "_OPEN_POINTS", 1024)  # so that a block takes several turns
    for sizes in PROGRAMS[name].sizes[:2]:
        trial = PROGRAMS[name].at(sizes)
        (route,) = trial.default_routes()
        assert "joint" in route.schedule and trial.mismatch([route], None) is None
        assert trial.mismatch([route], interpreter.start) is None


def test_steps_stay_apart_if_one_overwrites_what_the_other_reads():
    def function(x, total):
        x *= x.flip(0).amax(-1, keepdim=True)
        total += x.sum(0)

    trial = Case(function, {"x": "float32[M, N]!", "total": "float32[N]!"}).at({"M": 5, "N": 64})
    assert not any(joint.joint_at(trial.plan, at) for at in range(len(trial.plan.steps)))


@pytest.mark.parametrize(
    ("name", "at", "word", "is_taken"),
    [
        ("pairs_float32", 0, "words", True),
        ("channels", 0, "words", True),
        ("halve", 0, "words", True),
        ("halve", 2, "words", False),
        ("distances", 0, "product", True),
        ("convolution", 0, "product", True),
    ],
)
def test_a_call_takes_the_schedule_that_is_meant_for_it(name, at, word, is_taken):
    trial = PROGRAMS[name].at(PROGRAMS[name].sizes[at])
    assert (word in trial.default_routes()[0].schedule) == is_taken


def test_a_resize_shares_its_places_among_planes_that_come_in_fours():
    for channels, is_stacked in ((8, True), (3, False)):
        trial = PROGRAMS["enlarge"].at({"B": 1, "C": channels, "H": 3, "W": 6})
        kinds = [route.schedule for route in one_of_each_kind(trial.steps[0], trial.call())]
        assert any("stacked" in kind for kind in kinds) == is_stacked


def test_a_row_whose_halves_change_places_is_read_once():
    (step,) = PROGRAMS["rotate_normalized"].at({"M": 3, "N": 12}).steps
    assert [x.tensor.name for x in step.kernels.dense.loads].count("x") == 2


def test_threads_that_exchange_moments_agree_on_every_bit():
    how = either_way_round(welford(DType.float32))
    draws = torch.rand(50, 2, 4, generator=torch.Generator().manual_seed(0)).tolist()
    for pair in draws:
        a, b = ([const(x + 1, DType.float32) for x in values] for values in pair)
        one, other = (tuple(map(evaluated, how(*order))) for order in ((a, b), (b, a)))
        assert one == other


def evaluated(value):
    """A formula of constants, with its bit casts, maxima and FMAs done so that the rest folds."""

    def rule(node):
        if isinstance(node, Bitcast):
            return const(torch.tensor(node.operand.value).view(torch.int32).item(), node.dtype)
        if isinstance(node, Apply) and node.op is Op.MAX:
            return max(node.operands, key=lambda operand: operand.value)
        if isinstance(node, Apply) and node.op is Op.FMA:
            a, b, c = (operand.value for operand in node.operands)
            return const(a * b + c, node.dtype)
        return node

    return rewrite(value, rule).value


@pytest.mark.parametrize("name", ["softmax", "rms_norm", "column_sum", "rotate"])
@pytest.mark.parametrize(("start", "spare"), [(0, 8), (0, 3), (1, 7)])
def test_slices_run_in_place_with_only_the_vectors_that_they_allow(name, start, spare):
    trial = PROGRAMS[name].at({"M": 6, "N": 48})
    x = trial.arguments["x"]
    wider = x.new_full((len(x), start + x.shape[1] + spare), torch.nan)
    trial.arguments["x"] = wider[:, start : start + x.shape[1]].copy_(x)
    routes = trial.default_routes()
    assert any(route.launches[0].aligned for route in routes) == ((start, spare) == (0, 8))
    assert trial.mismatch(routes, interpreter.start) is None


@pytest.mark.parametrize(
    ("case", "spoiled", "message"),
    [
        (PROGRAMS["gather"], {"i": 5}, "index out of range"),
        (PROGRAMS["scatter_sum_float32"], {"index": 37}, "index out of range"),
        (
            Case(
                lambda a, b: a // b, {"a": "int32[N]", "b": "int32[N]"}, ({"N": 9},), {"b": [1, 9]}
            ),
            {"b": 0},
            "by zero",
        ),
    ],
)
def test_a_fault_trips_an_assert(case, spoiled, message):
    trial = case.at(case.sizes[0])
    for name, value in spoiled.items():
        trial.arguments[name][-1] = value
    with pytest.raises(interpreter.DeviceAssertError, match=message):
        trial.run(trial.default_routes(), interpreter.start)


@pytest.mark.parametrize(
    ("case", "sizes", "is_wide"),
    [
        (PROGRAMS["gelu"], {"...": 2**20, "N": 1024}, False),
        (PROGRAMS["gelu"], {"...": 2**21, "N": 1024}, True),
        (PROGRAMS["softmax"], {"M": 2**24, "N": 1024}, False),
        (PROGRAMS["sum"], {"M": 2, "N": 2**31}, True),
        (PROGRAMS["column_sum"], {"M": 2**21, "N": 1024}, True),
    ],
)
def test_indices_are_narrow_only_where_the_sizes_prove_it(case, sizes, is_wide):
    trial = case.at(dict.fromkeys(sizes, 8))
    arguments = {
        x.name: torch.empty([evaluate(n, sizes) for n in x.shape], device="meta")
        for x in trial.plan.interface.arrays
    }
    call = Call(trial.plan, sizes, arguments, {}, "meta")
    route = next(trial.steps[0].default_routes(Compiler([]), call.fits))
    assert ("wide" in route.schedule) == is_wide


def test_a_quotient_that_flattening_enlarges_does_not_wrap():
    rows, length, scale = Size("M"), Size("N"), Symbol("k")
    result = Buffer(DType.int64, (rows + 0, length + 0), "result", Role.RESULT, None)
    i, j = make_axes("o", result.shape)
    store = Store(result, (), (i + 0, j + 0), index_value(j * scale // length), TRUE, None)
    interface = Interface((rows, length, scale), (), (result,))
    plan = Plan(interface, (Kernel((i, j), (store,)),), {result: 1}, frozenset())
    call = Call(plan, {"M": 100, "N": 12, "k": 2**24}, {}, {}, "cpu")
    (step,) = dispatches_of(plan)
    call.prepare(next(step.default_routes(Compiler([]), call.fits)), interpreter.start)()
    assert torch.equal(call.results[0], (torch.arange(12) * 2**24 // 12).expand(100, 12))


def test_division_by_a_shared_value_is_still_correctly_rounded():
    case = shared_division("float32")
    trial = case.at(case.sizes[0])
    routes = trial.default_routes()
    assert "tl.fma" in routes[0].launches[0].source.body
    assert torch.equal(trial.run(routes, interpreter.start), case.function(**trial.arguments))


def test_threads_that_race_without_a_barrier_are_found():
    trial = PROGRAMS["in_place_rows"].at({"M": 2, "N": 2403})
    (step,) = trial.steps
    route = step.route(Rows(1, 256))
    assert trial.mismatch([route], None) is None
    (launch,) = route.launches
    body = tuple(x for x in launch.routine.body if not isinstance(x, Barrier))
    planted = replace(launch, routine=Routine(launch.routine.grid, body))
    with pytest.raises(ScheduleError, match="threads race"):
        trial.run([replace(route, launches=(planted,))], None)


def test_a_vector_that_the_call_has_not_proved_is_found():
    trial = PROGRAMS["sum"].at({"M": 5, "N": 200})
    route = trial.steps[0].route(Rows(4, 32, 4))
    trial.arguments["x"] = torch.zeros(5, 201)[:, :200]
    assert not trial.call().fits(route)
    with pytest.raises(ScheduleError, match="not contiguous and aligned"):
        run_route(trial.call(), route, trial.arguments)
