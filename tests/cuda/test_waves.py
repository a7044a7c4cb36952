"""Kernels that run side by side, and layers that share their routes."""

import pytest
import torch

from aot.cuda.arguments import buffers_of
from aot.cuda.layers import Layers
from aot.cuda.toolchain.compile import Compiler
from aot.cuda.waves import waves_of
from aot.loops.memory import share_slots
from tests.cuda.cases import Case
from tests.cuda.standin import runner
from tests.harness import build, op

WEIGHTS = [
    [x / 8 for x in layer]
    for layer in torch.randn(4, 3, 64, 64, generator=torch.Generator().manual_seed(0))
]
ARGS = {"x": "float32[M, 64]", "kept": "float32[4, 1, M, 64]!"}


def blocks(x, kept):
    for layer, (first, second, third) in enumerate(WEIGHTS):
        a, b, c = (x @ first).flip(1), (x @ second).roll(1, 1), (x @ third).roll(2, 1)
        kept[layer, 0] += b
        x = (a * b + c).softmax(1) * 8
    return x


@pytest.fixture(scope="module")
def trial():
    return Case(blocks, ARGS).at({"M": 5})


def test_a_wave_shares_no_written_memory(trial):
    waves = list(waves_of(trial.dispatches, trial.plan))
    assert sorted(x.position for wave in waves for x in wave.dispatches) == [
        x.position for x in trial.dispatches
    ]
    assert sum(len(wave.dispatches) >= 3 for wave in waves) >= len(WEIGHTS)
    homes = {buffer: slot[0] for slot in share_slots(waves) for buffer in slot}
    for wave in waves:
        for writer in wave.dispatches:
            others = (x for x in wave.dispatches if x is not writer)
            used = {homes.get(x, x) for other in others for x in (*other.reads, *other.writes)}
            assert used.isdisjoint(homes.get(x, x) for x in writer.writes)


def test_shared_routes_in_the_order_of_waves_give_eagers_answer(trial):
    layers, call = Layers(trial.plan, False, Compiler([]), bool), trial.call()
    ordered = [x for wave in waves_of(trial.dispatches, trial.plan) for x in wave.dispatches[::-1]]
    routes = [next(filter(call.fits, layers.default_routes(x))) for x in ordered]
    launches = [launch for route in routes for launch in route.launches]
    assert len({x.routine for x in launches}) < len(launches) / 2
    assert not any(x.name.startswith("buffer") for y in launches for x in buffers_of(y.arguments))
    kept = trial.arguments["kept"].clone()
    expected = blocks(trial.arguments["x"], kept)
    torch.testing.assert_close(trial.run(routes, None), expected)
    torch.testing.assert_close(trial.arguments["kept"], kept)


def test_the_second_of_a_wave_has_one_more_block_that_waits(tmp_path):
    table = op(lambda x: (x[:1] + 1, x[1:].repeat(2) * 2), {"x": "float32[4]"})
    built = build({"pair": table}, cuda=("sm_90",))
    code = f"""
        ctypes.c_int.in_dll(driver, "shows_grids").value = 1
        capabilities[0], capabilities[1] = 90, 86
        for device in (0, 1):
            held = [np.ones(n, np.float32) for n in (4, 1, 6)]
            arrays = [*map(tensor, held)]
            for array in arrays:
                array.device.device_type, array.device.device_id = 2, device
            assert not lib.{built.project.module}_pair(*arrays, ffi.NULL)
    """
    lines = [x for x in runner(tmp_path)(code, built) if x.startswith(("attribute", "grid"))]
    early = "attribute 6 = 1"
    assert lines == [early, "grid 1", early, "grid 2", "grid 1", "grid 1"]


@pytest.mark.gpu
def test_waves_on_hardware():
    """The later calls of each size replay a graph."""
    target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    kernel = build({"blocks": op(blocks, ARGS)}, cuda=[target], jobs=4).module.blocks
    for rows in (1, 5, 300, 40000):
        for _ in range(6):
            x, kept = torch.randn(rows, 64), torch.randn(4, 1, rows, 64)
            on_gpu = kept.cuda()
            torch.testing.assert_close(kernel(x.cuda(), on_gpu).cpu(), blocks(x, kept))
            torch.testing.assert_close(on_gpu.cpu(), kept)
