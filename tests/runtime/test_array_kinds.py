"""Each library's arrays go in, and results of the same kind come out."""

import array
import ctypes
import gc
import sys
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

X = np.arange(6, dtype=np.float32).reshape(2, 3)


class Producer:
    def __init__(self, source):
        self.source = source
        self.options = []

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()

    def __dlpack__(self, **options):
        self.options.append(options)
        return self.source.__dlpack__(**options)


class LegacyProducer(Producer):
    def __dlpack__(self, stream=None):
        return self.source.__dlpack__(stream=stream)


class CopyingProducer(Producer):
    def __dlpack__(self, **options):
        return self.source.__dlpack__(**options, copy=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, ml_dtypes.bfloat16])
def test_numpy(pkg, dtype):
    result = pkg.add(X.astype(dtype), X.astype(dtype), 2)
    assert type(result) is np.ndarray
    assert result.dtype == dtype
    assert result.flags.c_contiguous and result.flags.writeable and result.flags.owndata
    np.testing.assert_array_equal(result.astype(np.float32), 3 * X)


def test_large_numpy_results_are_aligned_and_resizable(pkg):
    usual = np._core.multiarray.get_handler_name()
    results = [pkg.same(np.arange(n, dtype=np.float32)) for n in range(5000, 5016)]
    assert all(result.ctypes.data % 64 == 0 for result in results)
    assert np._core.multiarray.get_handler_name() == usual
    result = results.pop(0)
    result.resize(9000, refcheck=False)
    np.testing.assert_array_equal(result, np.pad(np.arange(5000), (0, 4000)))


def test_numpy_subclasses_scalars_and_aliases(pkg, tmp_path):
    mapped = np.memmap(tmp_path / "x", np.longlong, "w+", shape=3)
    mapped[:] = 7
    assert pkg.same(mapped).tolist() == [7] * 3
    assert pkg.scale(X[1], np.float32(2)).tolist() == [6, 8, 10]
    assert pkg.scale(torch.ones(2), np.float32(2)).tolist() == [2, 2]
    assert pkg.add(X, X, np.float32(0.5))[1, 1] == pkg.add(X, X, ml_dtypes.bfloat16(0.5))[1, 1] == 6
    assert pkg.ramp(np.int32(2), np.uint8(5)).tolist() == [5, 6]
    assert pkg.masked(X, X, negate=np.True_)[1, 1] == -16


def test_read_only_and_empty_inputs(pkg):
    frozen = np.frombuffer(X.tobytes(), np.float32)
    np.testing.assert_array_equal(pkg.same(frozen), frozen)
    for make in (np.zeros, torch.zeros):
        assert pkg.same(
            make((0, 3), dtype=make(1).dtype if make is torch.zeros else "f")
        ).shape == (0, 3)
    assert pkg.row_sum(torch.zeros(2, 0)).tolist() == [0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_torch(pkg, dtype):
    x = torch.from_numpy(X).to(dtype)
    result = pkg.add(x, torch.nn.Parameter(x, requires_grad=False))
    assert type(result) is torch.Tensor
    assert result.is_contiguous() and result.data_ptr() % 64 == 0
    torch.testing.assert_close(result, 2 * x)
    result.resize_(100)


def test_torch_settings_do_not_change_where_results_go(pkg):
    x = torch.ones(2, 3)
    with torch.device("meta"), torch.inference_mode():
        values, at = pkg.peak(x)
        pkg.peak(x, out=(values, at))
    assert (values.tolist(), at.tolist(), at.dtype) == ([1, 1], [0, 0], torch.int64)


def test_a_write_bumps_the_version_counter(pkg):
    x, y, out = (torch.ones(3, dtype=torch.uint8) for _ in range(3))
    pkg.bump(x, y)
    assert pkg.same(y, out=out) is out
    assert (x._version, y._version, out._version) == (1, 0, 1)


def test_results_follow_the_first_array(pkg):
    assert isinstance(pkg.add(torch.from_numpy(X), X), torch.Tensor)
    assert isinstance(pkg.add(X, torch.from_numpy(X)), np.ndarray)
    assert isinstance(pkg.ramp(2, 0), np.ndarray)


@pytest.mark.parametrize("kind", [Producer, LegacyProducer])
def test_dlpack_producers(pkg, kind):
    source, out = X.copy(), np.zeros((3, 2), np.float32)
    pkg.add(kind(source), kind(source[::-1]), out=kind(out.T))
    np.testing.assert_array_equal(out.T, X + X[::-1])
    np.testing.assert_array_equal(pkg.same(kind(source)), X)
    with pytest.raises(ValueError, match="shape"):
        pkg.add(kind(source), kind(source.T))
    alive = weakref.ref(source)
    del source
    gc.collect()
    assert alive() is None


def test_a_cpu_producer_is_given_no_stream(pkg):
    producer = Producer(X)
    pkg.same(producer)
    assert producer.options == [{"max_version": (1, 1)}]


def test_a_producers_flags_are_honoured(pkg):
    frozen = np.frombuffer(X.tobytes(), np.float32).reshape(2, 3)
    for out in (Producer(frozen), CopyingProducer(X.copy())):
        with pytest.raises(ValueError, match="out is written, but is read-only"):
            pkg.same(X, out=out)


def test_a_producer_with_a_namespace_makes_the_results(pkg):
    class Wrapped(Producer):
        device, float32 = "cpu", "f"

        def __array_namespace__(self):
            return self

        def empty(self, shape, dtype, device):
            return Wrapped(np.empty(shape, dtype))

    np.testing.assert_array_equal(pkg.row_sum(Wrapped(X)).source, X.sum(-1))
    with pytest.raises(TypeError, match=r"peak: cannot make out\[1\].*no int64"):
        pkg.peak(Wrapped(X))


def test_a_result_that_is_shared_as_a_copy_is_refused(pkg):
    class Wrapped(CopyingProducer):
        device, float32 = "cpu", "f"

        def __array_namespace__(self):
            return self

        def empty(self, shape, dtype, device):
            return Wrapped(np.zeros(shape, dtype))

    with pytest.raises(TypeError, match=r"row_sum: out was allocated .* as a copy"):
        pkg.row_sum(Wrapped(X))


def test_buffers(pkg):
    grid = (ctypes.c_float * 3 * 2)((1, 2, 3), (6, 5, 4))
    values, at = pkg.peak(grid)
    assert (type(values), values[:], at[:]) == (ctypes.c_float * 2, [3, 6], [2, 0])
    assert pkg.same(array.array("h", [1, 2])) == array.array("h", [1, 2])
    assert pkg.same(memoryview(b"abcd")[::-2]).tobytes() == b"db"
    assert pkg.total(b"\1\2").tolist() == 3
    assert len(pkg.same(b"")) == 0
    target = bytearray(b"ab")
    pkg.bump(target, b"\1\1")
    assert target == b"bc"
    target += b"no longer exported"


def test_jax(pkg):
    jax = pytest.importorskip("jax")
    x = jax.numpy.asarray(X)
    values, at = pkg.peak(x)
    assert isinstance(values, jax.Array)
    assert (values.tolist(), at.tolist(), at.dtype) == ([2, 5], [2, 2], np.int64)
    half = x.astype("bfloat16")
    assert pkg.add(half, half).dtype == half.dtype
    assert [float(pkg.total(row)) for row in x] == [3, 12]
    assert jax.numpy.zeros(()) == 0
    with pytest.raises(ValueError, match="read-only"):
        pkg.same(x, out=x + 1)
    with pytest.raises(TypeError, match="tracer"):
        jax.jit(lambda x: pkg.same(x))(x)


def test_storage_dtypes(pkg):
    values = torch.tensor([0.0, 1.0, 96.0])
    for name in ("uint16", "uint32", "float8_e4m3fn", "float8_e5m2", "float16", "bool"):
        stored = values.to(getattr(torch, name))
        assert pkg.widen(stored).tolist() == stored.float().tolist()
        as_numpy = values.numpy().astype(getattr(ml_dtypes, name, name))
        assert pkg.widen(as_numpy).tolist() == stored.float().tolist()
    for results in (pkg.narrow(values), pkg.narrow(values.numpy())):
        names = [str(result.dtype).removeprefix("torch.") for result in results]
        assert names == ["float8_e4m3fn", "uint16", "bfloat16"]
        assert all(result.tolist() == values.tolist() for result in results)


def test_an_array_is_not_kept(pkg):
    x = X.copy()
    before = sys.getrefcount(x)
    pkg.add(x, x, out=x)
    assert sys.getrefcount(x) == before
