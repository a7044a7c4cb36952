"""Authors' kernels that use tensor descriptors, made on the host or on the device."""

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.cuda.standin import runner
from tests.harness import build, op


@triton.jit
def doubling(source, target):
    corner = [tl.program_id(0) * 16, tl.program_id(1) * 32]
    target.store(corner, 2 * source.load(corner))


@triton.jit
def describing(x, y, rows, columns):
    source = tl.make_tensor_descriptor(x, [rows, columns], [columns, 1], [16, 32])
    target = tl.make_tensor_descriptor(y, [rows, columns], [columns, 1], [16, 32])
    doubling(source, target)


def grid_of(x):
    return triton.cdiv(x.shape[0], 16), triton.cdiv(x.shape[1], 32)


def on_the_host(x):
    y = torch.empty_like(x)
    doubling[grid_of(x)](*(TensorDescriptor.from_tensor(each, [16, 32]) for each in (x, y)))
    return y


def on_the_device(x):
    y = torch.empty_like(x)
    describing[grid_of(x)](x, y, *x.shape)
    return y


@pytest.fixture(scope="module")
def built():
    args, require = {"x": "float32[M, 4*N]"}, ["M >= 1", "N >= 1"]
    launchers = {"twice": on_the_host, "described": on_the_device}
    ops = {
        x: op(lambda x: 2 * x, args, cuda_function=y, require=require) for x, y in launchers.items()
    }
    return build(ops, cuda=("sm_90",))


def test_the_host_makes_maps_where_the_gpu_takes_them_and_checks_the_address(built, tmp_path):
    code = """
        import torch
        x, y = torch.ones(2, 20, 40)
        capabilities[:] = 90, 86
        call(0), call(1)
        x = torch.ones(801)[1:].view(20, 40)
        call(0)
    """
    *lines, refusal = runner(tmp_path)(code, built)
    native = ["load sm_90", *["map 32 of 40 by 0 16 of 20 by 160"] * 2, "launch in 1"]
    assert lines == [*native, "load ptx", "launch in 2"]
    assert "starts on 16 bytes" in refusal


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["twice", "described"])
def test_they_run(built, name):
    x = torch.randn(301, 204, device="cuda")
    assert torch.equal(getattr(built.module, name)(x), 2 * x)
