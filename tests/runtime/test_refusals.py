"""Wrong calls are refused before anything is written, with a message that says what would work."""

import ctypes
import re

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode

X = np.ones((2, 3), np.float32)
T = torch.ones(2, 3)
SWAPPED = (ctypes.c_float.__ctype_be__ * 3 * 2)()


def fake():
    with FakeTensorMode():
        return torch.ones(2, 3)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: X.astype("i4"), TypeError, "has dtype int32, but must be float32"),
        (lambda: X.astype("f8"), TypeError, "float64, but must be float32 when x is float32"),
        (lambda: X.astype("c8"), TypeError, "has dtype complex64"),
        (lambda: T.to(torch.complex64).conj(), TypeError, "has dtype complex64"),
        (lambda: X.astype(object), TypeError, "has dtype object"),
        (lambda: X.astype(">f4"), TypeError, "float32 in swapped byte order"),
        (lambda: SWAPPED, TypeError, "swapped byte order"),
        (lambda: np.ma.masked_array(X), TypeError, "is a masked array"),
        (lambda: X.tolist(), TypeError, "has type list, but must be an array"),
        (lambda: None, TypeError, "is None, but must be an array"),
        (lambda: X[:, :2], ValueError, "(2, 2), but must be [..., D], with D = 3 (from x)"),
        (lambda: X[:1], ValueError, "with ... = (2,) (from x)"),
        (lambda: X[None], ValueError, "with ... = (2,) (from x)"),
        (lambda: X[0, 0], ValueError, "which has at least 1 dimension"),
        (lambda: np.ones((1,) * 17, "f"), ValueError, "has 17 dimensions, but may have at most 16"),
        (lambda: T.to("meta"), ValueError, "is on the meta device"),
        (lambda: T.to_sparse(), TypeError, "is a sparse_coo tensor"),
        (fake, TypeError, "is a FakeTensor"),
        (lambda: torch._neg_view(T), ValueError, "pass y.resolve_neg()"),
        (lambda: torch._efficientzerotensor(2, 3), ValueError, "has no memory behind it"),
        (lambda: T.clone().requires_grad_(), RuntimeError, ""),
    ],
)
def test_a_wrong_array(pkg, make, error, message):
    out = np.full((2, 3), 7, np.float32)
    with pytest.raises(error, match=f"^add: {'y ' * bool(message)}.*{re.escape(message)}"):
        pkg.add(X, make(), out=out)
    assert (out == 7).all()


def test_a_batched_tensor(pkg):
    with pytest.raises(TypeError, match=r"same: x .* cannot be read"):
        torch.vmap(lambda x: pkg.same(x))(T)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (X.T.copy(), ValueError, "has shape (3, 2), but must be (2, 3)"),
        (X.astype("f8"), TypeError, "has dtype float64, but must be float32"),
        (np.frombuffer(bytes(24), "f").reshape(2, 3), ValueError, "is written, but is read-only"),
        (torch.ones(3).expand(2, 3), ValueError, "is written, but its elements overlap"),
        (X[::-1], ValueError, "is written, but overlaps x"),
        ((X.copy(),), ValueError, "is a tuple, but the op returns one array"),
    ],
)
def test_a_wrong_out(pkg, out, error, message):
    with pytest.raises(error, match=re.escape(f"add: out {message}")):
        pkg.add(X, X, out=out)
    assert (X == 1).all()


def test_a_wrong_out_for_several_results_or_none(pkg):
    values = np.full(2, 7, np.float32)
    with pytest.raises(ValueError, match="out must be a tuple of 2 arrays"):
        pkg.peak(X, out=values)
    with pytest.raises(ValueError, match=r"out\[1\] has shape \(3,\)"):
        pkg.peak(X, out=(values, np.zeros(3, np.int64)))
    at = np.zeros(2, np.int64)
    with pytest.raises(ValueError, match=r"out\[0\] is written, but overlaps out\[1\]"):
        pkg.peak(X, out=(at.view("f")[:2], at))
    with pytest.raises(ValueError, match="returns nothing"):
        pkg.bump(bytearray(1), b"1", out=values)
    assert (values == 7).all()


def test_only_an_elementwise_op_works_in_place(pkg):
    square = np.eye(3, dtype=np.float32)
    with pytest.raises(ValueError, match="out is the same array as x"):
        pkg.transposed(square, out=square)
    with pytest.raises(ValueError, match="overlaps x"):
        pkg.same(square, out=square.T)
    with pytest.raises(ValueError, match="x is written, but is read-only"):
        pkg.bump(b"1", b"2")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda pkg: pkg.add(X), TypeError, "add() is missing the argument 'y'"),
        (lambda pkg: pkg.add(X, X, 1, X), TypeError, "at most 3 positional arguments, but got 4"),
        (lambda pkg: pkg.add(X, X, beta=1), TypeError, "unexpected keyword argument 'beta'"),
        (lambda pkg: pkg.add(X, X, x=X), TypeError, "multiple values for argument 'x'"),
        (lambda pkg: pkg.add(X, X, "1"), TypeError, "alpha has type str, but must be a float"),
        (lambda pkg: pkg.add(X, X, T[0, 0]), TypeError, "alpha has type Tensor"),
        (lambda pkg: pkg.add(X, X, None), TypeError, "alpha has type NoneType"),
        (lambda pkg: pkg.add(X, X, 10**400), ValueError, "alpha is too large for a float"),
        (lambda pkg: pkg.ramp(2, 1.0), TypeError, "start has type float, but must be an int"),
        (lambda pkg: pkg.ramp(2, 2**63), ValueError, "start is too large"),
        (lambda pkg: pkg.ramp(-1, 0), ValueError, "width is -1, but must be a size"),
        (lambda pkg: pkg.masked(X, X, negate=1), TypeError, "has type int, but must be a bool"),
    ],
)
def test_a_wrong_call(pkg, call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call(pkg)


def test_sizes_that_overflow(pkg):
    with pytest.raises(ValueError, match=r"x is too large.*overflow"):
        pkg.same(torch.ones(1).expand(2**30, 2**30))
    with pytest.raises(ValueError, match=r"out is too large.*overflow"):
        pkg.ramp(2**56, 0)
    with pytest.raises(ValueError, match="out would have 17 dimensions"):
        pkg.tall(np.ones((1,) * 16, np.float32))


def test_a_failed_allocation(pkg):
    huge = torch.ones(1).expand(2**25, 2**25)
    for x in (huge, huge.numpy()):
        with pytest.raises(MemoryError, match="same: cannot allocate out"):
            pkg.same(x)
    with pytest.raises(MemoryError, match="total: cannot allocate a workspace"):
        pkg.total(torch.ones(1).expand(2**50))


def test_faults_in_a_kernel(pkg):
    index = np.zeros(200_000, np.int64)
    assert pkg.take(X[0], index - 3).sum() == len(index)
    index[-1] = 3
    with pytest.raises(IndexError, match="take: an index is out of range"):
        pkg.take(X[0], index)
    with pytest.raises(ZeroDivisionError, match="quotient"):
        pkg.quotient(np.ones(3, np.int32), 0)


def test_a_gpu_array_without_gpu_code(pkg):
    runtime = pkg.runtime
    x, out = (runtime.tensor(at, (2, 3), "float32", device="cuda:1") for at in (4096, 8192))
    lib, null = runtime.lib, runtime.ffi.NULL
    assert lib.calls_same(x, out, null) == lib.AOT_RUNTIME_ERROR
    assert b"rebuild it with --cuda" in runtime.ffi.string(lib.calls_last_error())
    assert lib.calls_same(runtime.tensor(X), out, null) == lib.AOT_VALUE_ERROR
    assert b"out is on cuda:1, but x is on the CPU" in runtime.ffi.string(lib.calls_last_error())
    with pytest.raises(RuntimeError, match="no GPU code"):
        runtime.load(0)
