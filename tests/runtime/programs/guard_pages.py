"""Calls each op, on each tier, with every array set against an unreadable page."""

import ctypes
import importlib
import itertools
import math
import mmap
import sys

import ml_dtypes
import numpy as np

pkg = importlib.import_module(sys.argv[1])
libc = ctypes.CDLL(None)
ROOM = 64 * mmap.PAGESIZE


def fenced_memory():
    memory = np.frombuffer(mmap.mmap(-1, ROOM + 2 * mmap.PAGESIZE), np.uint8)
    for fence in (memory[: mmap.PAGESIZE], memory[-mmap.PAGESIZE :]):
        assert libc.mprotect(ctypes.c_void_p(fence.ctypes.data), mmap.PAGESIZE, 0) == 0
    return memory[mmap.PAGESIZE : -mmap.PAGESIZE]


MEMORIES = [fenced_memory() for _ in range(3)]


def placed(array, memory, at_end):
    room = memory[ROOM - array.nbytes :] if at_end else memory[: array.nbytes]
    view = room.view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


def check(name, reference, *inputs):
    expected = np.asarray(reference(*inputs))
    for at_end in (False, True):
        arrays = (*inputs, np.zeros_like(expected, order="C"))
        *given, out = (placed(*pair, at_end) for pair in zip(arrays, MEMORIES, strict=False))
        getattr(pkg, name)(*given, out=out)
        assert np.allclose(out.astype("f8"), expected.astype("f8"), 1e-5), (name, inputs[0].shape)


def check_repacking(array):
    for at_end in (False, True):
        x, out = (placed(array, memory, at_end).T for memory in MEMORIES[:2])
        assert (pkg.same(x, out=out) == array.T).all()


def numbers(dtype, *shape):
    return (np.arange(math.prod(shape)) * 7 % 23).astype(dtype).reshape(shape)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


EDGES = (1, 2, 3, 7, 8, 9, 15, 16, 17, 31, 33, 65)
for tier in pkg.runtime.info()["cpu_tiers"]:
    pkg.runtime.set_cpu(tier)
    for n in range(1, 140):
        for dtype in ("u1", ml_dtypes.bfloat16, "f8"):
            check("double", lambda x: x + x, numbers(dtype, n))
        check("take", lambda x, at: x[at], numbers("f4", 23), numbers("i8", n))
        check("planes", lambda x: x.T.astype("f4"), numbers("u1", n, 3))
        x = numbers("f4", 3, n)
        check("softmax", softmax, x)
        check("argmax", lambda x: x.argmax(-1), x)
        check("cumsum", lambda x: x.cumsum(-1), x)
        check("column_sum", lambda x: x.sum(0), x)
        check("smooth", lambda x: x[:-2] + x[1:-1] + x[2:], numbers("f4", n + 2))
    for shape in itertools.product(EDGES, repeat=2):
        for dtype in ("u1", "i2", "f4", "i8"):
            check("transposed", lambda x: x.T + 1, numbers(dtype, *shape))
            check_repacking(numbers(dtype, *shape))
    print(tier)
