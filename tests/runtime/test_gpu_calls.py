"""Calls on a real GPU, from each library that has arrays there."""

import ctypes
import importlib
import threading

import numpy as np
import pytest
import torch

from tests.harness import build, op

pytestmark = pytest.mark.gpu

TABLE = torch.arange(8.0)


def axpy(x, y, a=2.0):
    return a * x + y


def norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * weight


def peak(x):
    return x.amax(-1), x.argmax(-1)


def bump(x, y):
    x.add_(y)


def shifted(x):
    return x + TABLE.to(x.device)


@pytest.fixture(scope="module")
def pkg():
    major, minor = torch.cuda.get_device_capability()
    ops = {
        "axpy": op(axpy, {"x": "float32[..., D]", "y": "float32[..., D]", "a": "float"}),
        "norm": op(norm, {"x": "float32[M, D]", "weight": "float32[D]"}, backward=True),
        "peak": op(peak, {"x": "float32[M, N]"}),
        "bump": op(bump, {"x": "float32[M, N]!", "y": "float32[M, N]"}),
        "shifted": op(shifted, {"x": "float32[M, 8]"}),
    }
    return build(ops, cuda=(f"sm_{major}{minor}",), jobs=8).module


def randn(*shape):
    return torch.randn(shape, device="cuda")


def in_new_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_results_are_tensors_on_the_arguments_device(pkg):
    x, y = randn(3, 5, 33), randn(3, 5, 33)
    torch.testing.assert_close(pkg.axpy(x, y), axpy(x, y))
    torch.testing.assert_close(pkg.peak(x[0]), peak(x[0]))
    torch.testing.assert_close(pkg.shifted(x[0, :, :8]), shifted(x[0, :, :8]))
    assert pkg.axpy(x[:0], y[:0]).shape == (0, 5, 33)
    assert pkg.runtime.info()["cuda"][0].startswith("sm_")


def test_any_layout_is_read_and_written(pkg):
    x = randn(2, 3, 4, 5, 40).permute(3, 1, 0, 2, 4)
    y = randn(40, 4, 2, 3, 5).permute(4, 3, 2, 1, 0)
    out = randn(5, 3, 2, 4, 80)[..., ::2]
    torch.testing.assert_close(pkg.axpy(x, y, out=out), axpy(x, y))
    target, row = randn(70, 50).T, randn(1, 70).expand(50, 70)
    expected = target + row
    pkg.bump(target, row)
    torch.testing.assert_close(target, expected)


def test_mixed_devices_are_refused(pkg):
    with pytest.raises(ValueError, match="y is on the CPU, but x is on cuda:0"):
        pkg.axpy(randn(2, 2), torch.ones(2, 2))


def test_it_runs_on_the_current_stream(pkg):
    x = torch.zeros(64, 64, device="cuda")
    pkg.axpy(x, x.T)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.fill_(1)
        assert (pkg.axpy(x, x.T) == 3).all()


def test_it_runs_from_a_new_thread(pkg):
    x, out = randn(9, 9), randn(9, 9)
    torch.testing.assert_close(in_new_thread(lambda: pkg.axpy(x, x, out=out)), 3 * x)


def test_a_graph_captures_a_call_with_workspace(pkg):
    x, y = randn(64, 64), randn(64, 64).T
    pkg.runtime.load(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result, row = pkg.axpy(x, y), pkg.shifted(x[:, :8])
    x.normal_(), y.normal_()
    graph.replay()
    torch.testing.assert_close((result, row), (axpy(x, y), shifted(x[:, :8])))


def test_gradients_and_torch_ops(pkg):
    importlib.import_module(f"{pkg.__name__}.torch")
    operator = getattr(torch.ops, pkg.__name__).norm
    inputs, seed = (randn(37, 130).requires_grad_(), randn(130).requires_grad_()), randn(37, 130)
    expected = torch.autograd.grad(norm(*inputs), inputs, seed)
    for function in (pkg.norm, operator):
        got = torch.autograd.grad(function(*inputs), inputs, seed)
        torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)
    torch.library.opcheck(operator, inputs)


def test_a_failed_allocation_is_a_memory_error(pkg):
    huge = randn(1, 1).expand(1 << 20, 1 << 20)
    with pytest.raises(MemoryError, match="axpy"):
        pkg.axpy(huge, huge)


class Producer:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_any_dlpack_producer_is_waited_for(pkg):
    x, out = torch.zeros(64, 64, device="cuda"), randn(64, 64)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        x.fill_(1)
        pkg.axpy(Producer(x), Producer(x), out=Producer(out))
        assert (out == 3).all()


def test_the_c_abi_loads_a_device(pkg):
    load = getattr(ctypes.CDLL(pkg.runtime.library_path), f"{pkg.__name__}_load")
    assert load(0) == 0
    assert load(torch.cuda.device_count()) != 0


def test_cupy(pkg):
    cupy = pytest.importorskip("cupy")
    host = np.random.default_rng(0).standard_normal((2, 48, 48), dtype=np.float32)

    def run():
        with cupy.cuda.Stream(non_blocking=True):
            x, y = cupy.asarray(host[0]), cupy.asarray(host[1])
            result, (_, at) = pkg.axpy(x[::-1], y.T), pkg.peak(x)
            assert isinstance(result, cupy.ndarray)
            pkg.bump(x, y)
            return result.get(), at.get(), x.get()

    for result, at, bumped in (run(), in_new_thread(run)):
        np.testing.assert_allclose(result, axpy(host[0][::-1], host[1].T), atol=1e-6)
        np.testing.assert_array_equal(at, host[0].argmax(-1))
        np.testing.assert_array_equal(bumped, host[0] + host[1])


def test_jax(pkg, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    host = np.random.default_rng(0).standard_normal((48, 48), dtype=np.float32)
    x = jax.numpy.asarray(host) * 2
    for result in (pkg.axpy(x, x), in_new_thread(lambda: pkg.axpy(x, x))):
        assert isinstance(result, jax.Array)
        assert result.devices() == x.devices()
        np.testing.assert_allclose(result, 6 * host, atol=1e-5)
    np.testing.assert_array_equal(pkg.peak(x)[1], host.argmax(-1))
    with pytest.raises(ValueError, match="read-only"):
        pkg.bump(x, x + 1)
