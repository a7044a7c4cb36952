"""The author's own Triton kernels, compiled ahead of time."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from aot.cuda.dispatches import dispatches_of
from aot.driver.options import available_cpus
from aot.fuse.plan import make_plan
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, const
from tests.harness import build, op
from tests.trace import triton_launchers
from tests.trace.tracing import trace

OPS = {
    "softmax": op(
        lambda x: x.softmax(-1),
        {"x": "float32[M, N]"},
        cuda_function=triton_launchers.softmax,
        require=["513 <= N <= 2048"],
    ),
    "linear": op(
        lambda x, weight: F.linear(x, weight),
        {"x": "float16[M, K]", "weight": "float16[N, K]"},
        cuda_function=triton_launchers.linear,
    ),
    "scale_tail": op(
        triton_launchers.scale_tail_in_torch,
        {"x": "float32[N+1]!", "scale": "float"},
        cuda_function=triton_launchers.scale_tail,
    ),
}


@pytest.fixture(scope="module")
def built():
    major, minor = torch.cuda.get_device_capability() if torch.cuda.is_available() else (9, 0)
    return build(OPS, cuda=(f"sm_{major}{minor}",), jobs=available_cpus())


def test_they_build_with_no_gpu_and_the_cpu_keeps_the_definition(built):
    assert "matmul_kernel" in str(built.record)
    x = torch.randn(3, 600)
    torch.testing.assert_close(built.module.softmax(x), x.softmax(-1))


@triton.jit
def fill_kernel(out, value: tl.float32):
    tl.store(out, value)


def three(x):
    out = torch.empty_like(x)
    fill_kernel[(1,)](out, 3)
    return out


def test_an_integer_becomes_the_float_that_a_parameter_is_declared_as():
    table = {"cuda_function": f"{__name__}:three"}
    (variant,) = trace(lambda x: torch.full_like(x, 3), {"x": "float32[]"}, **table).variants
    *_, step = dispatches_of(make_plan(variant.cuda_program))
    for route in step.routes("as written", TRUE, "sm_90"):
        assert route.launches[0].arguments[1] is const(3, DType.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [600, 1001, 2048])
def test_a_softmax(built, length):
    x = torch.randn(37, length, device="cuda")
    torch.testing.assert_close(built.module.softmax(x), x.softmax(-1))


@pytest.mark.gpu
@pytest.mark.parametrize(("m", "n", "k"), [(256, 384, 512), (131, 256, 64), (77, 45, 101)])
def test_a_matmul(built, m, n, k):
    x, weight = (torch.randint(-2, 3, (rows, k), device="cuda").half() for rows in (m, n))
    assert torch.equal(built.module.linear(x, weight), F.linear(x, weight))


@pytest.mark.gpu
def test_a_launch_among_torch_ops_in_place_and_at_an_offset(built):
    x = torch.randint(-9, 9, (1000,), device="cuda").float()
    expected = x.clone()
    total = triton_launchers.scale_tail_in_torch(expected, 1.5)
    assert torch.equal(built.module.scale_tail(x, 1.5), total)
    assert torch.equal(x, expected)
