"""Streams, allocation and faults of GPU calls, against a stand-in driver."""

import ctypes.util
import subprocess
import textwrap
from pathlib import Path

import pytest

from aot.link.toolchain import find_toolchain
from tests.harness import build, op
from tests.runtime.kernels import run_python

PROGRAMS = Path(__file__).with_name("programs")
PRELUDE = """
import ctypes, sys, numpy as np, {module} as pkg
sys.path.append({programs!r})
from gpu_arrays import Producer, ndarray
x, out = np.ones((4, 4), np.float32), np.ones((4, 4), np.float32)
def install_driver(**settings):
    driver = ctypes.CDLL({driver!r})
    for name, value in settings.items():
        ctypes.c_int.in_dll(driver, name).value = value
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    driver = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    flags = ["-shared", "-fPIC", "-O1", "-Wl,-soname,libcuda.so.1", "-o", driver, "-xc"]
    subprocess.run(
        [*find_toolchain().plain_link_command, *flags, PROGRAMS / "driver.c"], check=True
    )
    built = build({"twice": op(lambda x: x * 2, {"x": "float32[M, N]"})}, cuda=("sm_80",))
    prelude = PRELUDE.format(
        module=built.project.module, programs=str(PROGRAMS), driver=str(driver)
    )
    return lambda code: run_python(prelude + textwrap.dedent(code), built).split("\n")


def test_a_library_with_a_stream_allocates_and_is_not_waited_for(run):
    code = """
        install_driver()
        print(type(pkg.twice(ndarray(x))).__name__, flush=True)
        pkg.twice(ndarray(x[:, ::2]), out=ndarray(out[:, ::2]))
        print(pkg.runtime.info()["cuda"])
    """
    direct = ["allocate float32", "launch 77", "ndarray"]
    repacked = ["allocate uint8", "launch 77", "launch 77", "launch 77"]
    assert run(code) == [*direct, *repacked, "{0: 'sm_80'}"]


def test_any_other_producer_is_told_the_stream_and_waited_for(run):
    code = """
        install_driver()
        pkg.twice(Producer(x), out=Producer(out))
        pkg.twice(Producer(x), out=ndarray(out))
        try:
            pkg.twice(Producer(x))
        except TypeError as error:
            print("out=" in str(error))
    """
    alone = ["ready on 1", "ready on 1", "launch 0", "wait 0"]
    mixed = ["ready on 77", "launch 77", "wait 77"]
    assert run(code) == [*alone, *mixed, "ready on 1", "True"]


@pytest.mark.parametrize(
    ("setup", "way_out"),
    [
        ("pass", "no NVIDIA driver was found"),
        ("install_driver(version=11080)", "Install driver 525 or later"),
        ("install_driver(capability=75)", "Use a newer GPU"),
        ("install_driver(launch_result=719)", "restart the process"),
    ],
)
def test_a_fault_names_the_way_out_and_spares_cpu_calls(run, setup, way_out):
    if setup == "pass" and ctypes.util.find_library("cuda"):
        pytest.skip("needs a machine with no NVIDIA driver")
    code = f"""
        {setup}
        try:
            pkg.twice(ndarray(x), out=ndarray(out))
        except RuntimeError as error:
            print(error)
        print(pkg.twice(x).sum())
    """
    message, total = run(code)
    assert message.startswith("twice: ") and way_out in message
    assert total == "32.0"


def test_the_driver_is_not_opened_for_cpu_calls(run):
    code = """
        pkg.twice(x)
        install_driver()
        print(pkg.runtime.info()["cuda"])
    """
    # Had the call looked for a driver, it would have found none, and that is remembered.
    assert run(code) == ["{0: 'sm_80'}"]
