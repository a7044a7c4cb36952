"""The library from C, C++, cffi and ctypes."""

import ctypes
import gc
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.runtime.kernels import built

X = np.arange(6, dtype=np.float32).reshape(2, 3)
EXPECTED = """\
0: 0 21 42 13 34 55
0: 0 201 402 103 304 505
2: add: the workspace has 1 bytes, but this call needs 512; ask _plan
1: add: y is missing, but is not optional
0: -0.5 -1.5 -4.5 -9.5 -16.5 -25.5
0: -3 -12
"""


@pytest.mark.parametrize("compiler", [("gcc", "-std=c11"), ("g++", "-std=c++17", "-xc++")])
def test_a_program_with_no_python(compiler, tmp_path):
    if not shutil.which(compiler[0]):
        pytest.skip(f"needs {compiler[0]}")
    source, folder = Path(__file__).parent / "programs" / "caller.c", built().library.parent
    flags = ["-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{built().include_dir}"]
    libraries = [f"-L{folder}", "-lcalls", f"-Wl,-rpath,{folder}"]
    subprocess.run([*compiler, *flags, source, *libraries, "-o", tmp_path / "caller"], check=True)
    assert subprocess.check_output([tmp_path / "caller"], text=True, env={}) == EXPECTED


def test_only_the_packages_own_names_are_exported():
    command = ["nm", "-D", "--defined-only", "--format=just-symbols", built().library]
    names = subprocess.check_output(command, text=True).split()
    assert "calls_add_plan" in names
    assert [name for name in names if not name.startswith("calls_")] == []


def test_cffi(pkg):
    from calls.runtime import ffi, lib, tensor

    out = torch.zeros(3, 2).T
    temporary = tensor(X * 2)
    gc.collect()
    assert lib.calls_add(tensor(X), temporary, 0.5, tensor(out), ffi.NULL) == 0
    assert out.tolist() == (2 * X).tolist()
    assert lib.calls_activate(tensor(X), 2, 0, tensor(out[0]), ffi.NULL) == lib.AOT_VALUE_ERROR
    assert lib.calls_same(tensor(X), ffi.NULL, ffi.NULL) == lib.AOT_TYPE_ERROR
    assert lib.calls_same(tensor(X), tensor(out), ffi.new("aot_call*")) == lib.AOT_VALUE_ERROR


def test_tensor_wraps_a_raw_pointer(pkg):
    ffi, lib, tensor = pkg.runtime.ffi, pkg.runtime.lib, pkg.runtime.tensor
    pointers = X.ctypes.data, ffi.from_buffer(X), X.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    for pointer, dtype in zip(pointers, ("float32", np.float32, torch.float32), strict=True):
        out = np.zeros((3, 2), np.float32)
        assert lib.calls_same(tensor(pointer, (3, 2), dtype, (1, 3)), tensor(out), ffi.NULL) == 0
        np.testing.assert_array_equal(out, X.T)
    with pytest.raises(TypeError, match="complex64"):
        tensor(X.astype("c8"))
    with pytest.raises(TypeError, match="both a shape and a dtype"):
        tensor(X.ctypes.data, (2, 3))


def test_plan_needs_no_memory_and_heeds_a_real_output(pkg):
    ffi, lib, tensor = pkg.runtime.ffi, pkg.runtime.lib, pkg.runtime.tensor
    values, at, size = tensor(0, (), "bool"), ffi.new("DLTensor*"), ffi.new("size_t*")
    assert lib.calls_peak_plan(tensor(0, (70, 9), "float32"), values, at, size) == 0
    assert (values.ndim, values.shape[0], values.dtype.code, values.dtype.bits) == (1, 70, 2, 32)
    assert (at.ndim, at.dtype.code, at.dtype.bits, at.device.device_type) == (1, 0, 64, 1)
    assert lib.calls_same_plan(tensor(X), tensor(X.copy()), size) == size[0] == 0
    assert lib.calls_same_plan(tensor(X), tensor(X.copy("F")), size) == 0
    assert size[0] > 0


def test_ctypes_and_each_threads_own_error(pkg):
    library = ctypes.CDLL(pkg.runtime.library_path)
    library.calls_last_error.restype = library.calls_cpu_tier.restype = ctypes.c_char_p
    assert (library.calls_abi_version(), library.calls_cpu_tier()) == (1, b"baseline")
    assert library.calls_same(None, None, None) == 1
    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(library.calls_last_error).result() == b""
    assert library.calls_last_error() == b"same: x is missing, but is not optional"
    assert Path(pkg.runtime.include_dir, "calls.h").is_file()
