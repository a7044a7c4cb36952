"""Libraries under qemu-user, on processors that this machine is not."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from aot.link.toolchain import find_toolchain
from aot.manifest.model import Extern
from tests.harness import build, op

ARM_SYSTEM = Path("/usr/aarch64-linux-gnu")
EXTERN = """
#include <aot/extern.h>
#include <string>

#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
typedef float Vector __attribute__((vector_size(4 * LANES)));

[[gnu::noinline]] inline float lanes() { return LANES; }
volatile float seed = 1;
Vector ones = Vector{} + seed;  // a constructor with this tier's instructions

extern "C" float tenth(float x);
extern "C" int describe(const DLTensor* x, DLTensor* out, const aot_call*) {
  if (x->shape[0] != 1) throw std::string("not one");
  static_cast<float*>(out->data)[0] = lanes() + tenth(ones[LANES - 1]);
  return 0;
}
"""
ARM_PROGRAM = """
#include <stdio.h>
#include "on_arm.h"

int main() {
  float x[2][37], y[2][37];
  int64_t shape[] = {2, 37};
  for (int at = 0; at < 74; ++at) x[at / 37][at % 37] = at % 7 - 3;
  DLTensor in = {x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, NULL, 0}, out = in;
  out.data = y;
  if (on_arm_softmax(&in, &out, NULL)) return puts(on_arm_last_error());
  for (int at = 0; at < 74; ++at) printf("%.9g\\n", y[at / 37][at % 37]);
}
"""


@torch.library.custom_op("link_test::describe", mutates_args=())
def describe(x: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(x)


describe.register_fake(torch.empty_like)


@pytest.fixture(scope="module")
def with_extern(tmp_path_factory):
    folder = tmp_path_factory.mktemp("extern")
    (folder / "describe.cpp").write_text(EXTERN)
    (folder / "tenth.c").write_text("float tenth(float new) { return new / 10; }\n")
    extern = Extern("link_test::describe", "describe", tuple(sorted(folder.iterdir())))
    ops = {"describe": op(lambda x: describe(x), {"x": "float32[N]"})}
    return build(ops, cpu=("baseline", "avx2", "avx512"), externs=[extern], compiler="g++")


@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
@pytest.mark.parametrize(("processor", "expected"), [("Nehalem", "4.1"), ("Haswell", "8.1")])
def test_each_tier_of_an_extern_keeps_to_itself(with_extern, processor, expected):
    script = (
        f"import array, {with_extern.project.module} as kernels; y = array.array('f', [0]);"
        "kernels.describe(array.array('f', [0]), out=y); print(round(y[0], 1))"
    )
    command = ["qemu-x86_64", "-cpu", processor, sys.executable, "-Sc", script]
    done = subprocess.run(command, cwd=with_extern.folder.parent, capture_output=True, text=True)
    assert done.stdout.strip() == expected, done.stderr


def test_an_extern_s_exception_becomes_a_python_error(with_extern):
    with pytest.raises(RuntimeError, match="describe"):
        with_extern.module.describe(torch.ones(2))


@pytest.mark.skipif(
    not (shutil.which("qemu-aarch64") and ARM_SYSTEM.exists()),
    reason="needs qemu-user and libc6-arm64-cross",
)
def test_the_library_runs_on_arm(tmp_path, monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    ops = {"softmax": op(lambda x: x.softmax(-1), {"x": "float32[M, N]"})}
    built = build(ops, name="on_arm", machine="aarch64", python=False)
    (tmp_path / "main.c").write_text(ARM_PROGRAM)
    compiler = find_toolchain(machine="aarch64").plain_link_command
    flags = ["-O2", "-s", f"-I{built.include_dir}", f"-Wl,-rpath,{built.library.parent}"]
    subprocess.run(
        [*compiler, *flags, "main.c", built.library, "-o", "main"], cwd=tmp_path, check=True
    )
    output = subprocess.check_output(["qemu-aarch64", "-L", ARM_SYSTEM, tmp_path / "main"])
    expected = (torch.arange(74) % 7 - 3.0).view(2, 37).softmax(-1).flatten()
    np.testing.assert_allclose([float(line) for line in output.split()], expected, rtol=1e-6)
