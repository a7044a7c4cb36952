"""Formulas of sizes, as C++."""

import ctypes
import subprocess

from aot.emit.cxx import index_text
from aot.ir.index import Size, as_index, evaluate, minimum
from aot.link.toolchain import find_toolchain
from aot.runtime.sources import COMPILE_FLAGS, INCLUDE_DIRS


def nest(depth):
    """Each level uses the one below it twice."""
    index, n = as_index(Size("m")), Size("n")
    for level in range(depth):
        index = minimum(index * 3, n + level) // 2 + index // (level + 2)
    return index


def test_a_nest_of_quotients_stays_short_and_keeps_its_value(tmp_path):
    index = nest(12)
    text = index_text(index, lambda size: size.name)
    assert len(text) < 10_000
    exported = 'extern "C" __attribute__((visibility("default")))'
    source = f"{exported} int64_t value(int64_t m, int64_t n) {{ return {text}; }}"
    (tmp_path / "nest.cpp").write_text(f'#include "runtime/frame.h"\n{source}\n')
    flags = [*COMPILE_FLAGS, f"-I{INCLUDE_DIRS[0]}", "-shared", "nest.cpp", "-o", "nest.so"]
    subprocess.run([*find_toolchain().plain_link_command, *flags], cwd=tmp_path, check=True)
    value = ctypes.CDLL(str(tmp_path / "nest.so")).value
    for m, n in ((0, 0), (7, 1000), (900, 333)):
        assert value(*map(ctypes.c_int64, (m, n))) == evaluate(index, {"m": m, "n": n})
