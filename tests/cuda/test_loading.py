"""Which image each GPU gets, and when it is loaded, against a stand-in driver."""

import ctypes
import random
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

import aot
from aot.cuda.toolchain.images import pack
from tests.cuda.standin import runner, shared_library
from tests.harness import build, op

TABLE = torch.arange(4.0)


@triton.jit
def doubling(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, 2 * tl.load(x + at, at < n), at < n)


def launch_doubling(x):
    y = torch.empty_like(x)
    doubling[(triton.cdiv(x.shape[0], 128),)](x, y, x.shape[0], BLOCK=128)
    return y


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    ops = {
        "twice": op(lambda x: x * 2, {"x": "float32[N]"}),
        "shifted": op(lambda x: x + TABLE, {"x": "float32[4]"}),
    }
    built = build(ops, cuda=("sm_80", "sm_87", "sm_90", "sm_100"), jobs=2)
    lines = runner(tmp_path_factory.mktemp("driver"))
    return lambda code, package=built: lines(code, package)


@pytest.mark.parametrize(
    ("capability", "image"),
    {
        80: "sm_80",
        86: "sm_80",
        87: "sm_87",
        89: "sm_80",
        90: "sm_90",
        101: "ptx",
        103: "sm_100",
        120: "ptx",
    }.items(),
)
def test_a_gpu_gets_its_familys_cubin_or_else_the_ptx(run, capability, image):
    code = f"capabilities[0] = {capability}; call(); print(pkg.runtime.info()['cuda'][0])"
    assert run(code) == [f"load {image}", "launch in 1", image]


def test_an_older_gpu_is_refused(run):
    (message,) = run("capabilities[0] = 75; call()")
    assert "7.5" in message and "8.0 or later" in message


def test_the_ptx_can_be_forced(run):
    code = "os.environ['AOT_CUDA'] = 'ptx'; capabilities[0] = 90; call()"
    assert run(code) == ["load ptx", "launch in 1"]


def test_a_cubin_that_does_not_load_gives_way_to_the_ptx(run):
    code = """
        capabilities[:], cubin_result.value = (90, 90), 209
        call(), call()
        print(pkg.runtime.info()["cuda"])
    """
    info = "{0: 'ptx', 1: 'sm_90'}"
    assert run(code) == ["reject sm_90", "load ptx", "launch in 1", "launch in 1", info]


@pytest.mark.parametrize(("forced", "result"), [("cubin", 209), ("", 2)])
def test_not_when_cubins_are_forced_or_memory_is_short(run, forced, result):
    code = f"capabilities[0], cubin_result.value, os.environ['AOT_CUDA'] = 90, {result}, '{forced}'"
    rejected, message = run(f"{code}; call()")
    assert rejected == "reject sm_90" and "could not load" in message


def test_an_authors_kernel_gives_way_too_and_orin_takes_no_desktop_cubin(run):
    table = op(lambda x: x * 2, {"x": "float32[N]"}, cuda_function=launch_doubling)
    built = build({"twice": table}, cuda=("sm_80",))
    assert run("capabilities[0] = 87; call()", built) == ["load ptx", "launch in 1"]
    assert run("capabilities[0] = 80; call()", built) == ["load sm_80", "launch in 1"]
    refusing = "capabilities[0], cubin_result.value = 80, 200"
    *rejected, loaded, first, second = run(f"{refusing}; call(); call()", built)
    assert set(rejected) == {"reject sm_80"}
    assert (loaded, first, second) == ("load ptx", "launch in 1", "launch in 1")
    assert run(f"{refusing}; load(0); print('loaded', flush=True); call()", built)[-2] == "loaded"


def test_each_context_loads_once_and_the_callers_own_is_kept(run):
    code = """
        capabilities[:] = 80, 90
        call(0), call(0)
        driver.cuCtxPushCurrent_v2(ctypes.c_long(11))
        call(0), call(1), call(1)
        print(driver.current_context())
    """
    primary = ["load sm_80", "launch in 1", "launch in 1"]
    own, other = ["load sm_80", "launch in 11"], ["load sm_90", "launch in 2", "launch in 2"]
    assert run(code) == [*primary, *own, *other, "11"]


def test_after_loading_a_call_loads_and_uploads_nothing(run):
    lines = run("capabilities[0] = 90; load(0); call(0, 'shifted'); call(0)")
    assert set(lines[:-2]) == {"load sm_90", "upload 16"}
    assert lines[-2:] == ["launch in 1"] * 2


def test_the_runtime_unpacks_what_the_build_packs(tmp_path):
    root = Path(aot.__file__).parent
    (tmp_path / "entry.cpp").write_text(
        '#include "runtime/cuda_unpack.cpp"\n'
        'extern "C" bool unpack(const char* packed, size_t count, unsigned char* out, size_t bytes)'
        "{ return aot::cuda::unpack({packed, count, bytes}, out); }"
    )
    path = shared_library(tmp_path / "unpack.so", "-std=c++17", f"-I{root}", tmp_path / "entry.cpp")
    unpack = ctypes.CDLL(path).unpack
    unpack.argtypes, unpack.restype = [ctypes.c_char_p, ctypes.c_size_t] * 2, ctypes.c_bool
    text = b"".join(file.read_bytes() for file in sorted(root.glob("*/*.py")))
    noise = random.Random(0).randbytes(70000)
    for data in (b"x", bytes(5000), noise + noise, text, Path(path).read_bytes()):
        out, packed = ctypes.create_string_buffer(len(data)), pack(data)
        assert unpack(packed, len(packed), out, len(data)) and out.raw == data
    assert not unpack(noise, len(noise), out, len(out))


def test_a_launch_makes_a_tensor_map_of_each_descriptor(run):
    built = build({"twice": op(lambda x: x @ x.T, {"x": "bfloat16[2048, 256]"})}, cuda=("sm_90",))
    code = """
        import torch
        x, y = (torch.zeros(2048, n, dtype=torch.bfloat16) for n in (256, 2048))
        capabilities[:] = 90, 86
        call(0), call(1)
    """
    operands = [f"map 64 of 256 by 0 {rows} of 2048 by 512" for rows in (128, 256)]
    native = ["load sm_90", *operands, "map 64 of 2048 by 0 128 of 2048 by 4096", "launch in 1"]
    assert run(code, built) == [*native, "load ptx", "launch in 2"]
