"""Arrays whose rows are not contiguous run a block at a time, where slices are independent."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from aot.fuse.plan import make_plan
from aot.passes.separable import separable_sizes
from tests.conformance.judge import best_tier
from tests.harness import build, op
from tests.trace.tracing import trace


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x.exp(), "MN"),
        (lambda x: x.T.contiguous(), "MN"),
        (lambda x: x.softmax(1), "M"),
        (lambda x: x.cumsum(0), "N"),
        (lambda x: x.flip(0), "N"),
        (lambda x: x[1:], "N"),
        (lambda x: x / x.shape[0], "N"),
        (lambda x: x + torch.arange(x.shape[1]), "M"),
        (lambda x: x[x.argmax(1) * 0], ""),
        (lambda x: x - x[0], "N"),
        (lambda x: x.flatten(), ""),
        (lambda x: x.tril(), ""),
        (lambda x: x @ x.T, ""),
        (lambda x: (x * 2, x.sum()), ""),
        (lambda x: F.pad(x, (1, 0)), "M"),
    ],
)
def test_which_sizes_are_separable(function, expected):
    traced = trace(function, {"x": "float32[M, N]"}, require=["M > 1", "N > 1"])
    sizes = next(iter(separable_sizes(make_plan(traced.variants[0].program)).values()))
    assert "".join(size.name for size in sizes if size) == expected


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: F.glu(x), "MN"),
        (lambda x: x[:, ::2] + 1, "M"),
        (lambda x: x[:, 1 : x.shape[1] // 2 + 1] + 1, "M"),
        (lambda x: F.glu(x.flip(1)), "M"),
    ],
)
def test_a_last_dimension_may_be_several_pieces(function, expected):
    traced = trace(function, {"x": "float32[M, 2*N]"}, require=["M > 1", "N > 1"])
    sizes = next(iter(separable_sizes(make_plan(traced.variants[0].program)).values()))
    assert "".join(size.name for size in sizes if size) == expected


def gate(x, y):
    first, second, third = x.unflatten(1, (3, -1)).unbind(1)
    second.add_(y)
    return first * third


def stencil(u):
    return u[:-2, 1:-1] + u[2:, 1:-1] - u[1:-1, :-2] * u[1:-1, 2:]


def step(x, y):
    x.add_(y)


OPS = {
    "stencil": op(stencil, {"u": "int32[M+2, N+2]"}),
    "centre": op(lambda x, w: (x - x.amax(-1, True)) * w, {"x": "int32[..., N]", "w": "int32[N]"}),
    "step": op(step, {"x": "int32[..., N]!", "y": "int16[..., N]"}),
    "gate": op(gate, {"x": "int32[M, 3*N]!", "y": "int32[M, N]"}),
    "same": op(lambda x: x.clone(), {"x": "T[M, N]"}, dtypes={"T": ["int8", "int16", "int64"]}),
    "pick": op(lambda x, at: x.gather(1, at), {"x": "int32[M, N]", "at": "int64[M, 1]"}),
}


@pytest.fixture(scope="module")
def blocks():
    return build(OPS, name="blocks").module


def reversed_layout(*shape, dtype=torch.int32):
    return torch.randint(-99, 99, shape[::-1], dtype=dtype).permute(*reversed(range(len(shape))))


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "shape", [(3, 5), (90, 101), (1031, 1517), (70_001, 3), (3, 70_001), (33, 40_000)]
)
def test_blocks_give_the_whole_result(blocks, shape, threads):
    blocks.runtime.set_num_threads(threads)
    x, w = reversed_layout(*shape), reversed_layout(shape[1] * 2)[::2]
    assert torch.equal(blocks.stencil(x), stencil(x))
    out = reversed_layout(*shape)
    assert torch.equal(blocks.centre(x, w, out=out), OPS["centre"]["function"](x, w))
    at = torch.randint(shape[1], (shape[0], 1))
    assert torch.equal(blocks.pick(x, at), x.gather(1, at))
    at[-1] = shape[1]
    with pytest.raises(IndexError):
        blocks.pick(x, at)


@pytest.mark.parametrize("is_reversed", [False, True])
@pytest.mark.parametrize("shape", [(40, 9001), (33, 4096), (1500, 70)])
def test_a_block_takes_the_same_part_of_each_piece(blocks, shape, is_reversed):
    x, y = reversed_layout(shape[0], 3 * shape[1]), reversed_layout(*shape)
    x = x if is_reversed else x.contiguous()
    expected = x.clone()
    assert torch.equal(blocks.gate(x, y), gate(expected, y))
    assert torch.equal(x, expected)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int64])
@pytest.mark.parametrize("shape", [(16, 17), (31, 33), (127, 2047), (130, 2048), (2049, 65)])
def test_every_width_is_transposed_both_ways(blocks, shape, dtype):
    x = reversed_layout(*shape, dtype=dtype)
    assert torch.equal(blocks.same(x), x)
    assert torch.equal(blocks.same(x.contiguous(), out=torch.empty_like(x)), x)


@pytest.mark.parametrize("agree", [False, True])
@pytest.mark.parametrize("shape", [(700, 900), (50, 61, 70), (9, 1, 40, 33, 17)])
def test_an_argument_is_written_in_its_own_layout(blocks, shape, agree):
    x, y = reversed_layout(*shape), reversed_layout(*shape, dtype=torch.int16)
    expected = x + y
    blocks.step(x, y if agree else y.contiguous())
    assert torch.equal(x, expected)


@pytest.mark.parametrize("shape", [(7, 50), (8, 2), (33, 70), (9, 40_000), (5000, 9), (3, 40, 21)])
def test_a_reduction_reads_a_transposed_array_in_place(shape):
    sums = reductions()
    x = torch.randint(-99, 99, (*shape[:-2], shape[-1], shape[-2]), dtype=torch.int32).mT
    w = reversed_layout(shape[-1] * 2)[::2]
    assert torch.equal(sums.rows(x, w), (x * w).amax(-1))
    assert torch.equal(sums.where(x), x.argmin(-2))
    assert torch.equal(sums.total(x), x.sum())
    ffi, tensor = sums.runtime.ffi, sums.runtime.tensor
    size = ffi.new("size_t*")
    assert sums.runtime.lib.reductions_total_plan(tensor(x), ffi.NULL, size) == 0
    assert (size[0] < x.nbytes) == (shape[-2] >= 8) or best_tier() == "baseline" or x.nbytes < 999


@functools.cache
def reductions():
    ops = {
        "rows": op(lambda x, w: (x * w).amax(-1), {"x": "int32[..., N]", "w": "int32[N]"}),
        "where": op(lambda x: x.argmin(-2), {"x": "int32[..., M, N]"}),
        "total": op(lambda x: x.sum(), {"x": "int32[..., N]"}),
    }
    return build(ops, cpu=(best_tier(),), name="reductions", verify=True).module


def test_no_copy_is_in_the_workspace(blocks):
    ffi, tensor = blocks.runtime.ffi, blocks.runtime.tensor
    size, x = ffi.new("size_t*"), np.zeros((3000, 2000), np.int32, order="F")
    assert blocks.runtime.lib.blocks_centre_plan(tensor(x), tensor(x[0]), ffi.NULL, size) == 0
    assert size[0] == 0
