"""No byte outside an array is touched, on any tier, whatever the caller describes."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from aot.runtime import sources
from tests.harness import build, op
from tests.runtime.kernels import BY_ITEMSIZE, only, run_python, transposed

PROGRAMS = Path(__file__).with_name("programs")
ROWS = {"x": "float32[M, N]"}
OPS = only("take", "same") | {
    "double": op(lambda x: x + x, {"x": "T[N]"}, dtypes={"T": ["uint8", "bfloat16", "float64"]}),
    "mix": op(lambda x, y: x - y, {"x": "int32[..., D]", "y": "int32[..., D]"}),
    "transposed": op(transposed, {"x": "T[M, N]"}, dtypes=BY_ITEMSIZE),
    "planes": op(lambda x: x.T.float(), {"x": "uint8[N, 3]"}),
    "softmax": op(lambda x: x.softmax(-1), ROWS),
    "argmax": op(lambda x: x.argmax(-1), ROWS),
    "cumsum": op(lambda x: x.cumsum(-1), ROWS),
    "column_sum": op(lambda x: x.sum(0), ROWS),
    "smooth": op(lambda x: x[:-2] + x[1:-1] + x[2:], {"x": "float32[N+2]"}),
    "corners": op(lambda u: u[2:, 2:] - u[:-2, :-2], {"u": "int32[M+2, N+2]"}),
}
needs_gcc = pytest.mark.skipif(not shutil.which("g++"), reason="needs GCC's sanitizers")


@pytest.fixture(scope="module")
def all_tiers():
    return build(OPS, cpu=("baseline", "avx2", "avx512"))


@pytest.fixture(scope="module")
def sanitized():
    flags = ("-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-O1")
    return build(OPS, cpu=("avx2" if has_avx2() else "baseline",), compiler="g++", flags=flags)


def has_avx2():
    return " avx2 " in Path("/proc/cpuinfo").read_text()


def run_program(name, package, **environment):
    code = f"""
        import runpy, sys
        sys.argv[1:] = [{package.project.module!r}]
        runpy.run_path({str(PROGRAMS / name)!r})
    """
    return run_python(code, package, **environment)


def with_sanitizers():
    runtime = subprocess.check_output(["g++", "-print-file-name=libasan.so"], text=True).strip()
    return {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}


def run_sanitized(name, package):
    return run_program(name, package, **with_sanitizers())


def test_tails_and_tiles_against_unreadable_pages(all_tiers):
    tiers = all_tiers.module.runtime.info()["cpu_tiers"]
    assert run_program("guard_pages.py", all_tiers).split() == tiers


def test_sixteen_lanes_against_unreadable_pages():
    assert run_program("guard_pages.py", build(OPS, cpu=("portable16",))) == "baseline"


@needs_gcc
def test_tails_and_tiles_under_sanitizers(sanitized):
    assert run_sanitized("guard_pages.py", sanitized).startswith("baseline")


@needs_gcc
def test_a_last_block_has_room_for_padding_that_the_others_lack(sanitized):
    code = f"""
        import numpy as np, {sanitized.project.module} as pkg
        for length in (1024, 2048, 4096):
            u = np.random.randint(99, size=(length, 130), dtype="i4").T
            print((pkg.corners(u) == u[2:, 2:] - u[:-2, :-2]).all())
    """
    assert run_python(code, sanitized, **with_sanitizers()).split() == ["True"] * 3


@needs_gcc
def test_arbitrary_descriptors_under_sanitizers(sanitized):
    assert int(run_sanitized("descriptors.py", sanitized).split()[1]) > 1000


@needs_gcc
def test_the_pool_under_thread_sanitizer(tmp_path):
    files = [*sources.FOLDER.glob("threads/*.cpp"), sources.FOLDER / "library" / "error.cpp"]
    includes = [f"-I{folder}" for folder in sources.INCLUDE_DIRS]
    flags = ["-std=c++17", "-O1", "-fsanitize=thread", "-pthread", *includes]
    program = tmp_path / "stress"
    subprocess.run(["g++", *flags, PROGRAMS / "pool_stress.cpp", *files, "-o", program], check=True)
    # ThreadSanitizer cannot cope with every randomized address space.
    command = ["setarch", platform.machine(), "-R", program]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("mistakes 0, workers helped\n", "")


def test_an_array_past_two_to_the_31_elements(pkg):
    if os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGESIZE") < 1 << 30:
        pytest.skip("needs 1 GB of free memory")
    # Pages that are only read cost no memory.
    x = np.zeros((1 << 31) + 77, np.uint8)
    x[[5, 1 << 31, -1]] = 1, 2, 4
    assert pkg.total(x) == 7
    rows = np.lib.stride_tricks.as_strided(x, (2, 77), (1 << 31, 1))
    pkg.bump(rows, np.ones((2, 77), np.uint8))
    assert (x[1 << 31], x[-1]) == (3, 5)
    np.testing.assert_array_equal(pkg.same(rows.T), rows.T)


TIER_CHECK = """
    import array, {name} as pkg
    x = memoryview(array.array("f", [0] * 40)).cast("B").cast("f", (2, 20))
    print(pkg.runtime.info()["cpu"], round(pkg.softmax(x)[1, 19], 4))
"""


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(
    ("processor", "cap", "tier"),
    [
        ("qemu64", "", "baseline"),
        ("SandyBridge", "avx512", "baseline"),
        ("Haswell", "", "avx2"),
        ("Haswell,-xsave", "", "baseline"),
        ("Haswell,-fma", "", "baseline"),
        ("Haswell", "baseline", "baseline"),
    ],
)
def test_the_tier_follows_the_processor_and_the_cap(all_tiers, processor, cap, tier):
    python = ["qemu-x86_64", "-cpu", processor, sys.executable, "-S"]
    code = TIER_CHECK.format(name=all_tiers.project.module)
    assert run_python(code, all_tiers, python=python, AOT_CPU=cap) == f"{tier} 0.05"


def test_a_tier_that_does_not_exist_is_refused(all_tiers):
    with pytest.raises(ValueError, match="use one of baseline"):
        all_tiers.module.runtime.set_cpu("sse9")
    code = """
        import calls
        try:
            calls.same(b"1")
        except RuntimeError as error:
            print(error)
    """
    assert "AOT_CPU is 'sse9', but must be" in run_python(code, AOT_CPU="sse9")
