"""A model's weights and its many launches, on a GPU and against a stand-in driver."""

import textwrap
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch import nn

from tests.cuda.standin import PRELUDE, shared_library
from tests.harness import build, op
from tests.runtime.kernels import run_python

WIDTH, LAYERS = 64, 16


@triton.jit
def scaled_row(x, gain, y, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at = tl.program_id(0) * WIDTH + columns
    tl.store(y + at, tl.load(x + at) * tl.load(gain + columns) + 1)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        for _ in range(LAYERS):
            x = x * self.gain.tanh() + 1
        return x

    def launch(self, x):
        """Launches that nothing fuses, and that are quick to compile."""
        for _ in range(LAYERS):
            y = torch.empty_like(x)
            scaled_row[(x.shape[0],)](x, self.gain.tanh(), y, WIDTH=WIDTH)
            x = y
        return x


def built_for(architecture):
    module, args = Network(), {"x": f"float32[N, {WIDTH}]"}
    ops = {"run": op(module, args, require=["1 <= N <= 100000"], cuda_function=module.launch)}
    return module, build(ops, weights=module, cuda=(architecture,))


CALLS = """
def call(rows, weights=ffi.NULL, start=4096):
    arrays = [tensor(at << 20, (rows, 64), "float32", device="cuda") for at in (start, 1)]
    options = ffi.new("aot_call*", [ffi.sizeof("aot_call"), ffi.NULL, ffi.cast("void*", 1 << 40)])
    options.workspace_bytes, options.weights = 1 << 30, weights
    assert not getattr(lib, pkg.__name__ + "_run")(*arrays, options)
    print("end", flush=True)
capabilities[0] = 80
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    source, folder = Path(__file__).with_name("graph_driver.c"), tmp_path_factory.mktemp("driver")
    driver = shared_library(folder / "libcuda.so.1", "-Wl,-soname,libcuda.so.1", "-xc", source)
    _, built = built_for("sm_80")
    prelude = PRELUDE.format(module=built.project.module, driver=driver) + CALLS

    def calls(code):
        """The lines of each call, each split into words."""
        text = run_python(prelude + textwrap.dedent(code), built).removesuffix("end")
        return [[line.split() for line in call.splitlines()] for call in text.split("end\n")]

    return calls


def ways(call):
    return {words[0] for words in call} & {"plain", "graph"}


def test_a_graph_runs_just_what_plain_launches_would(run):
    plain, replayed = (
        run(f"""
            os.environ["AOT_CUDA_GRAPHS"] = {setting!r}
            for at, rows in enumerate([5000, 5000, 5000, 5000, 6000, 7000, 5000]):
                call(rows, start=4096 + at // 2)
        """)
        for setting in "01"
    )
    assert [*map(ways, plain)] == [{"plain"}] * 7
    assert [*map(ways, replayed)] == [{"plain"}] * 2 + [{"graph"}] * 5
    # A constant's address differs from process to process.
    kernels = [
        [[x[1:] if int(x[2]) < 1 << 41 else x[1] for x in call] for call in calls[1:]]
        for calls in (plain, replayed)
    ]
    assert kernels[0] == kernels[1] and kernels[0][2] != kernels[0][3]


@pytest.mark.parametrize("trouble", ["caller_is_capturing", "update_result"])
def test_where_a_graph_cannot_serve_the_launches_are_plain(run, trouble):
    calls = run(f"""
        for _ in range(3):
            call(5000)
        ctypes.c_int.in_dll(driver, {trouble!r}).value = 1
        call(6000), call(6000)
    """)
    assert [*map(ways, calls[2:])] == [{"graph"}, {"plain"}, {"plain"}]
    assert len(calls[2]) == len(calls[3]) >= LAYERS


def test_each_set_of_weights_is_uploaded_at_its_first_call(run):
    calls = run("""
        handle, gain = ffi.new("aot_weights**"), tensor(np.ones(64, np.float32))
        load = getattr(lib, pkg.__name__ + "_load_arrays")
        assert not load(1, [ffi.new("char[]", b"gain")], gain, ffi.NULL, handle)
        for weights in (ffi.NULL, ffi.NULL, handle[0], handle[0]):
            call(5, weights)
        getattr(lib, pkg.__name__ + "_free_weights")(handle[0])
    """)
    assert [call.count(["upload", "256"]) for call in calls] == [1, 0, 1, 0]


@pytest.mark.gpu
def test_sets_of_weights_streams_and_graphs_on_the_hardware():
    module, built = built_for("sm_{}{}".format(*torch.cuda.get_device_capability()))
    other = Network()
    pairs = (module, built.module), (other, built.module.load(other.state_dict()))
    inputs = [torch.randn(rows, WIDTH) for rows in (9, 9, 9, 9, 300, 301, 9, 2000, 2001, 2002)]
    on_gpu = [x.cuda() for x in inputs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AOT_CUDA_GRAPHS", "0")
        wanted = [model.run(x) for x in on_gpu for _, model in pairs]
    for (eager, _), found in zip(pairs, wanted, strict=False):
        torch.testing.assert_close(found.cpu(), eager(inputs[0]).detach(), atol=1e-3, rtol=0)
    torch.cuda.synchronize()
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            found = [model.run(x) for x in on_gpu for _, model in pairs]
        torch.cuda.synchronize()
        assert all(map(torch.equal, found, wanted))
    fresh = built.module.load(other.state_dict())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = fresh.run(on_gpu[0])
    graph.replay()
    assert torch.equal(captured, wanted[1])
