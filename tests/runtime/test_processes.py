"""Threads, forks, exits, leaks and the state of the calling thread."""

import ctypes
import ctypes.util
import shutil
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from aot.runtime.sources import EXTENSION_FILE
from tests.harness import build, op
from tests.runtime.kernels import built, only, run_python

PRELUDE = """
import os, pathlib, sys, numpy as np, calls
x = np.ones((500, 2000), np.float32)
def workers():
    names = pathlib.Path("/proc/self/task").glob("*/comm")
    return sum("aot-worker" in name.read_text() for name in names)
"""


def run(code, **environment):
    return run_python(PRELUDE + textwrap.dedent(code), **environment)


@pytest.fixture
def threads(pkg):
    yield pkg.runtime.set_num_threads
    pkg.runtime.set_num_threads(0)


def test_any_number_of_threads_gives_the_same_bits(pkg, threads):
    x = torch.randn(3_000_001)
    answers = set()
    for count in (1, 2, 3, 7, 40):
        threads(count)
        assert pkg.runtime.info()["threads"] == count
        answers |= {float(pkg.total(x)), float(pkg.total(x.numpy()))}
    assert len(answers) == 1


def test_calls_from_many_threads(pkg, threads):
    threads(3)

    def work(seed):
        x = np.full((seed + 1, 40_000), seed, np.float32)
        for turn in range(30):
            assert (pkg.row_sum(torch.from_numpy(x) if turn % 2 else x) == seed * 40_000).all()
            with pytest.raises(ValueError, match=rf"x has shape \({seed + 1}, 40000\)"):
                pkg.lookup(x)

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(work, range(12)))


def test_the_gil_is_released_for_all_but_tiny_calls(pkg):
    def other_thread_ran_during(x):
        ran, go = [], threading.Event()
        thread = threading.Thread(target=lambda: go.wait() and ran.append(True))
        thread.start()
        go.set()
        for _ in range(2000):
            pkg.total(x)
            if ran:
                break
        answer = bool(ran)
        thread.join()
        return answer

    small, large = np.ones(8, np.float32), np.ones(1_000_000, np.float32)
    pkg.total(small)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        assert other_thread_ran_during(large)
        assert not other_thread_ran_during(small)
    finally:
        sys.setswitchinterval(interval)


def test_importing_starts_and_loads_nothing():
    code = """
        import os, sys
        before = set(sys.modules)
        import calls
        calls.same(b"123")
        maps = open("/proc/self/maps").read()
        print(len(os.listdir("/proc/self/task")), "libcuda" in maps, "libstdc++" in maps)
        print({"numpy", "torch", "cffi"} & set(sys.modules))
    """
    assert run_python(code).split("\n") == ["1 False False", "set()"]


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"AOT_NUM_THREADS": "4", "OMP_NUM_THREADS": "2"}, "4 0 3"),
        ({"OMP_NUM_THREADS": "3,2"}, "3 0 2"),
        ({"AOT_NUM_THREADS": "many"}, "1 0 0"),
    ],
)
def test_the_number_of_threads(environment, expected):
    code = """
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        calls.row_sum(x[:1, :100])
        small = workers()
        calls.row_sum(x)
        print(calls.runtime.info()["threads"], small, workers())
    """
    assert run(code, **environment) == expected


def test_tensors_use_torchs_team_until_a_fork():
    code = """
        import torch
        torch.set_num_threads(3)
        tensor = torch.from_numpy(x)
        before = len(os.listdir("/proc/self/task"))
        calls.row_sum(tensor)
        print(len(os.listdir("/proc/self/task")) - before, workers(), flush=True)
        calls.runtime.set_num_threads(2)
        calls.row_sum(x)
        if os.fork() == 0:
            right = [calls.row_sum(a).tolist() == [2000] * 500 for a in (tensor, x)]
            print(right, workers(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run(code).split("\n") == ["2 0", "[True, True] 1"]


def test_forks_and_exit_while_other_threads_are_calling():
    code = """
        import threading
        def forever():
            while True:
                calls.row_sum(x)
        for _ in range(2):
            threading.Thread(target=forever, daemon=True).start()
        for _ in range(10):
            if os.fork() == 0:
                os._exit(int(calls.row_sum(x).sum() != x.size))
            assert os.wait()[1] == 0
        import atexit
        atexit.register(lambda: print(calls.row_sum(x)[0]))
    """
    assert run(code, AOT_NUM_THREADS="3") == "2000.0"


def test_two_packages_share_a_process(pkg, threads):
    second = build(only("lookup", "row_sum"))
    # An installer may link equal files, and then the process loads the extension once.
    (second.folder / EXTENSION_FILE).unlink()
    (second.folder / EXTENSION_FILE).hardlink_to(built().folder / EXTENSION_FILE)
    other = second.module
    x = np.ones((300, 1000), np.float32)
    threads(5)
    other.runtime.set_num_threads(2)
    assert (pkg.runtime.info()["threads"], other.runtime.info()["threads"]) == (5, 2)
    np.testing.assert_array_equal(other.row_sum(x), pkg.row_sum(x))
    with pytest.raises(RuntimeError, match="total: x requires grad"):
        pkg.total(torch.ones(3, requires_grad=True))


def test_the_callers_floating_point_state_is_ignored_and_kept(pkg):
    libm = ctypes.CDLL(ctypes.util.find_library("m"))
    all_exceptions, toward_zero = 0x3D, 0xC00
    x = np.tile(np.array([1e-40, 1, 3e38], np.float32), 100_000)
    y = np.tile(np.array([1e-40, 1.1e-7, 3e38], np.float32), 100_000)
    with np.errstate(over="ignore"):
        expected = (x + y).tobytes()
    tensors = torch.from_numpy(x), torch.from_numpy(y)
    torch.set_flush_denormal(True)
    libm.fesetround(toward_zero)
    try:
        from_torch = pkg.add(*tensors)
        libm.feclearexcept(all_exceptions)
        from_numpy = pkg.add(x, y)
        state = libm.fetestexcept(all_exceptions), (x[:1] + y[:1]).tobytes(), x[1] + y[1]
    finally:
        libm.fesetround(0)
        torch.set_flush_denormal(False)
    assert from_numpy.tobytes() == from_torch.numpy().tobytes() == expected
    assert state == (0, bytes(4), 1)


def test_a_million_calls_leak_nothing():
    code = """
        import gc, torch
        a, t, big = x[:2, :3].copy(), torch.ones(2, 3), x[:3]
        class Producer:
            __dlpack__, __dlpack_device__ = a.__dlpack__, a.__dlpack_device__
        producer, raw, alpha, kind = Producer(), bytes(9), 2.5, "".join(["n", "eg"])
        good = [
            lambda: calls.add(a, a, alpha), lambda: calls.add(t, t, out=t.clone()),
            lambda: calls.peak(t), lambda: calls.same(a.T), lambda: calls.same(big),
            lambda: calls.same(producer), lambda: calls.same(raw),
            lambda: calls.activate(a, kind=kind, dims=[1]), lambda: calls.add(a, a, np.float32(1)),
        ]
        bad = [
            lambda: calls.add(a, a.T), lambda: calls.add(t, raw), lambda: calls.add(producer, 1),
            lambda: calls.add(a, a, kind), lambda: calls.peak(a, out=(a, t)),
            lambda: calls.take(a[0], np.array([5])), lambda: calls.add(a, nothing=a),
        ]
        def measure(rounds):
            for _ in range(rounds):
                for call in good:
                    call()
                for call in bad:
                    try:
                        call()
                    except (TypeError, ValueError, IndexError):
                        continue
                    raise AssertionError
            gc.collect()
            watched = (a, t, producer, raw, alpha, kind, a.dtype, np.ndarray, torch.float32)
            resident = int(open("/proc/self/statm").read().split()[1]) * 4096
            counts = [*map(sys.getrefcount, watched)]
            return counts, sys.getrefcount(None), sys.getallocatedblocks(), resident
        before, after = measure(2000), measure(1_000_000 // len(good + bad))
        assert before[0] == after[0], (before, after)
        assert abs(after[1] - before[1]) < 5000, (before, after)
        assert after[2] - before[2] < 5000 and after[3] - before[3] < 1 << 20, (before, after)
        print("steady")
    """
    assert run(code) == "steady"


@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13"])
def test_one_package_serves_each_python(version):
    installed = sorted(Path.home().glob(f".pyenv/versions/{version}.*/bin/python"))
    python = installed[-1] if installed else shutil.which(f"python{version}")
    if python is None:
        pytest.skip(f"needs Python {version}")
    code = """
        import array, inspect, calls
        x = array.array("f", [1, 2])
        print(calls.add(x, x, alpha=2).tolist(), inspect.signature(calls.add))
    """
    assert run_python(code, built(), python=[python]) == "[3.0, 6.0] (x, y, alpha=1.0, *, out=None)"


def test_files_of_two_builds_raise_and_do_not_crash():
    code = """
        import calls, calls._tensors, torch
        fewer = calls._tensors.hooks()[:-1]
        calls._tensors.hooks = lambda: fewer
        try:
            calls.same(torch.ones(1))
        except ImportError as error:
            print(error)
    """
    assert "two builds" in run_python(code)


def test_a_kernel_that_cannot_keep_its_row_raises_memory_error():
    shares = build({"shares": op(lambda x: x.softmax(-1), {"x": "float32[M, N]"})})
    code = f"""
        import resource, numpy, {shares.project.module} as package
        x, hoard = numpy.ones((64, 30000), "f"), []
        out = x.copy()
        resource.setrlimit(resource.RLIMIT_AS, (1, resource.RLIM_INFINITY))
        try:
            while True:
                hoard.append(bytes(100000))
        except MemoryError:
            pass
        try:
            package.shares(x, out=out)
        except MemoryError as error:
            print(error)
    """
    output = run_python(code, shares, AOT_NUM_THREADS="1")
    assert output == "shares: cannot allocate a copy of a row"
