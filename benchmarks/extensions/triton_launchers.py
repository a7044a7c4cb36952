"""Ordinary Triton code, as its authors would write it."""

import torch
import triton
import triton.language as tl


@triton.jit
def softmax_kernel(out, x, x_stride, out_stride, length, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * x_stride + at, mask=at < length, other=-float("inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values, axis=0))
    target = out + row * out_stride
    tl.store(
        target + at, (powers / tl.sum(powers, axis=0)).to(out.dtype.element_ty), mask=at < length
    )


def softmax(x):
    assert x.is_cuda and x.is_contiguous()
    rows, length = x.shape
    block = triton.next_power_of_2(length)
    out = torch.empty_like(x)
    warps = min(max(block // 512, 4), 16)
    softmax_kernel[(rows,)](
        out, x, x.stride(0), out.stride(0), length, BLOCK=block, num_warps=warps
    )
    return out


def softmax_of_bits(x):
    out = torch.empty_like(x)
    softmax_kernel[(x.shape[0],)](out, x.view(torch.int32), 8, 8, 8, BLOCK=8)
    return out


@triton.autotune(
    configs=[
        triton.Config({"BM": 128, "BN": 128, "BK": 64}, num_warps=8, num_stages=3),
        triton.Config({"BM": 64, "BN": 64, "BK": 32}, num_warps=4, num_stages=4),
    ],
    key=["M", "N", "K"],
)
@triton.heuristics({"EVEN": lambda args: args["K"] % 64 == 0})
@triton.jit
def matmul_kernel(
    a, b, c, M, N, K, a_row, a_inner, b_inner, b_column,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, EVEN: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    inner = tl.arange(0, BK)
    left = a + (rows % M)[:, None] * a_row + inner[None, :] * a_inner
    right = b + inner[:, None] * b_inner + (columns % N)[None, :] * b_column
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        if EVEN:
            total = tl.dot(tl.load(left), tl.load(right), total)
        else:
            inside = inner < K - start
            total = tl.dot(
                tl.load(left, inside[None, :], 0.0), tl.load(right, inside[:, None], 0.0), total
            )
        left += BK * a_inner
        right += BK * b_inner
    inside = (rows < M)[:, None] & (columns < N)[None, :]
    tl.store(c + rows[:, None] * N + columns[None, :], total.to(c.dtype.element_ty), inside)


def linear(x, weight):
    (m, k), n = x.shape, weight.shape[0]
    out = torch.empty((m, n), device="cuda", dtype=x.dtype)

    def grid(meta):
        return triton.cdiv(m, meta["BM"]), triton.cdiv(n, meta["BN"])

    with torch.cuda.device(x.device):
        matmul_kernel[grid](x, weight.t(), out, m, n, k, *x.stride(), *weight.t().stride())
    return out


@triton.jit
def add_into(total, values):
    tl.atomic_add(total, tl.sum(values))


@triton.jit
def scale_kernel(x, total, count, scale, BLOCK: tl.constexpr = 256):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < count, 0.0) * scale
    tl.store(x + at, values, at < count)
    add_into(total, values)


def scale_tail(x, scale):
    """Among torch ops, in place, at an offset and with atomics."""
    total = x.new_zeros(())
    count = x.numel() - 1
    scale_kernel[(triton.cdiv(count, 256),)](x[1:], total, count, scale * 2)
    return total + x[0]


def scale_tail_in_torch(x, scale):
    x[1:] *= scale * 2
    return x.sum()


def wide_enough(configs, named, **_):
    return [config for config in configs if config.kwargs["BLOCK"] >= named["length"]]


pruned_softmax_kernel = triton.autotune(
    [triton.Config({"BLOCK": 64}), triton.Config({"BLOCK": 256})],
    key=["length"],
    prune_configs_by={"early_config_prune": wide_enough},
)(softmax_kernel)


def pruned_softmax(x):
    out = torch.empty_like(x)
    pruned_softmax_kernel[(x.shape[0],)](out, x, x.stride(0), out.stride(0), x.shape[1])
    return out


@triton.jit
def clear_kernel(x, y):
    [tl.store(pointer, 0) for pointer in (x, y)]


def warm_up_only(x):
    out = torch.zeros_like(x)
    clear_kernel.warmup(out, out, grid=(1,))
    return out


def fractional_grid(x):
    clear_kernel[(x.shape[0] / 2,)](x.clone(), x.clone())


def misspelt_option(x):
    clear_kernel[(1,)](x.clone(), x.clone(), num_wraps=2)


def clear_an_argument(x):
    clear_kernel[(1,)](x.clone(), x)
