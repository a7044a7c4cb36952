"""The schedules of products and attention against eager, in both interpreters."""

import subprocess
from dataclasses import replace

import pytest
import torch

from aot.cuda.launcher import launcher
from aot.cuda.products.dispatch import TiledDispatch
from aot.cuda.products.schedule import Dot
from aot.cuda.toolchain.compile import Compiler, assembler_for
from aot.cuda.tune.replay import Call
from aot.ir.index import evaluate
from aot.store.cache import Cache, default_cache_folder
from tests.cuda import interpreter
from tests.cuda.products import PRODUCTS, attention, scores_of

# Its interpreter is slow, and these use all that the emitter prints for products.
THROUGH_TRITON = ("batched", "nearest", "padded")


def shrunk(schedule):
    """Tiles so small that small arrays take several of them, and several steps."""
    if isinstance(schedule, Dot) and schedule.scalar:
        return replace(schedule, depth=8, unroll=2)
    small = replace(schedule, rows=16, columns=16 if schedule.split else 32, stages=2)
    return replace(small, depth=16) if isinstance(small, Dot) else small


def one_of_each_kind(dispatch, call):
    """Routes that are right for the call, whether or not they are meant for its sizes."""
    if not isinstance(dispatch, TiledDispatch):
        return [next(dispatch.default_routes(Compiler([]), call.fits))]
    choices = dispatch.choices(["sm_80", "sm_90"])
    kinds = {replace(shrunk(x.schedule), warps=4, native=False): x.target for x in choices}
    routes = (dispatch.route(schedule, target=target) for schedule, target in kinds.items())
    return list(filter(call.fits, routes))


@pytest.mark.parametrize("name", PRODUCTS)
def test_every_kind_of_route_gives_eagers_answer(name, monkeypatch):
    # Triton's interpreter runs no PTX. `test_hardware.py` covers that.
    monkeypatch.setattr("aot.cuda.products.block.with_quick_codes", lambda value: value)
    case, done = PRODUCTS[name], set()
    # The odd sizes go first, and the aligned ones get only the routes that are left.
    for sizes in sorted(case.sizes, key=lambda sizes: sizes.get("K", sizes.get("W", 1)) % 8 == 0):
        trial = case.at(sizes)
        taken = [x for x, _ in trial.call().chosen(trial.dispatches, Compiler([]))]
        assert any(isinstance(x, TiledDispatch) for x in taken)
        choices = [one_of_each_kind(x, trial.call()) for x in taken]
        for turn in range(max(map(len, choices))):
            routes = [fitting[turn % len(fitting)] for fitting in choices]
            is_few = "S" in sizes and sizes["M"] < 16
            if is_few and not any("split" in route.schedule for route in routes):
                continue
            kind = (*(route.schedule for route in routes), min(sizes.values()) == 0, is_few)
            if kind not in done:
                assert trial.mismatch(routes, None) is None, (sizes, kind)
                if name in THROUGH_TRITON:
                    assert trial.mismatch(routes, interpreter.start) is None, (sizes, kind)
            done.add(kind)


@pytest.mark.parametrize("name", ["bfloat16", "convolution", "causal", "nearest"])
def test_the_host_can_choose_a_route_from_the_sizes_alone(name):
    trial = PRODUCTS[name].at(PRODUCTS[name].sizes[0])
    compiler = Compiler(["sm_80", "sm_90"])
    choices = [(x, list(x.default_routes(compiler))) for x in trial.dispatches]
    assert "cuda::launch" in launcher(trial.plan, choices, lambda _: "kernel").source


def first_route(name, sizes, architectures=("sm_90",)):
    """With no data, so that the sizes may be large."""
    trial = PRODUCTS[name].at(PRODUCTS[name].sizes[0])
    shapes = {x.name: [evaluate(n, sizes) for n in x.shape] for x in trial.plan.interface.arrays}
    arguments = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    call = Call(trial.plan, sizes, arguments, {}, "meta")
    chosen = call.chosen(trial.dispatches, Compiler(architectures))
    return next(route for dispatch, route in chosen if isinstance(dispatch, TiledDispatch))


@pytest.mark.parametrize(
    ("name", "sizes", "word", "launches"),
    [
        ("bfloat16", {"M": 4096, "N": 4096, "K": 4096}, "persistent", 1),
        ("bfloat16", {"M": 4095, "N": 4095, "K": 4095}, "descriptors", 3),
        ("bfloat16", {"M": 4, "N": 8192, "K": 4096}, "transposed", 1),
        ("float32", {"M": 3, "N": 8191, "K": 4095}, "scalar", 1),
        ("bfloat16", {"M": 64, "N": 64, "K": 1 << 20}, "split", 2),
        ("batched", {"B": 1 << 20, "M": 48, "N": 48, "K": 64}, "wide", 1),
        ("causal", {"B": 2, "H": 8, "M": 16384, "S": 16384}, "peeled", 1),
        ("causal", {"B": 2, "H": 8, "M": 16384, "S": 16384}, "64x64", 1),
        ("causal", {"B": 2, "H": 8, "M": 1, "S": 16384}, "split", 2),
    ],
)
def test_a_call_takes_the_schedule_that_is_meant_for_it(name, sizes, word, launches):
    route = first_route(name, sizes)
    assert word in route.schedule.split() and len(route.launches) == launches


@pytest.mark.parametrize(
    ("name", "architecture", "instructions"),
    [
        ("bfloat16", "sm_90", ("HGMMA", "UTMALDG", "UTMASTG")),
        ("bfloat16", "sm_100", ("UTCHMMA", "UTMALDG")),
        ("bfloat16", "sm_80", ("HMMA.16816", "LDGSTS")),
        ("float64", "sm_90", ("DMMA.16x8",)),
        ("int8", "sm_90", ("IGMMA",)),
        ("convolution", "sm_90", ("HGMMA", "LDGSTS.E.BYPASS.128")),
    ],
)
def test_the_matrix_instructions_are_there(name, architecture, instructions, tmp_path):
    sizes = {"M": 4096, "N": 4096, "K": 4096, "B": 64, "C": 64, "O": 128, "H": 54, "W": 56}
    *_, launch = first_route(name, sizes, [architecture]).launches
    kernel = Compiler([architecture], Cache(default_cache_folder() / "cuda")).compile(launch.source)
    (tmp_path / "kernel.cubin").write_bytes(kernel.images[architecture])
    command = [assembler_for("sm_90").path.with_name("nvdisasm"), "-c", tmp_path / "kernel.cubin"]
    sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(instruction in sass for instruction in instructions)
    assert kernel.resources[architecture].spill_bytes <= 64


def test_float32_keeps_every_bit_of_its_operands():
    trial = PRODUCTS["float32"].at({"M": 40, "N": 48, "K": 48})
    trial.arguments["b"] = torch.eye(48)
    assert torch.equal(trial.run(trial.default_routes(), None), trial.arguments["a"])


def test_a_plain_sum_beside_a_softmax_is_not_rescaled_with_it():
    def function(q, k, v):
        scores = scores_of(q, k)
        return scores.softmax(-1) @ v.repeat_interleave(2, 1), scores.mean(-1)

    trial = attention(function, "float32").at({"B": 1, "H": 1, "M": 9, "S": 70})
    assert trial.mismatch(trial.default_routes(), None) is None


@pytest.mark.parametrize("name", ["causal", "windowed", "padded", "holes"])
def test_attention_never_reads_the_blocks_that_its_mask_rules_out(name):
    trial = PRODUCTS[name].at({"B": 1, "H": 1, "M": 20, "S": 200})
    arguments = trial.arguments
    arguments.get("length", torch.zeros(1)).fill_(30)
    arguments.get("keep", torch.zeros(1, 200))[:, 30:] = False
    routes = trial.default_routes()
    expected = trial.run(routes, None)
    arguments["v"][:, :, 64:] = torch.nan
    assert expected.isfinite().all() and torch.equal(trial.run(routes, None), expected)
