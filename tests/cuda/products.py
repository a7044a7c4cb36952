"""Products, convolutions and attention, with sizes just past a small tile."""

import math

import torch
import torch.nn.functional as F

from tests.cuda.cases import Case

MATRICES = ({"M": 40, "N": 24, "K": 48}, {"M": 17, "N": 35, "K": 67})
IMAGES = ({"B": 2, "C": 8, "O": 24, "H": 3, "W": 8}, {"B": 1, "C": 3, "O": 17, "H": 6, "W": 5})
HEADS = ({"B": 1, "H": 1, "M": 35, "S": 70}, {"B": 2, "H": 1, "M": 3, "S": 133})


def matmul(dtype, sizes=MATRICES, **options):
    return Case(
        lambda a, b: a @ b, {"a": f"{dtype}[M, K]", "b": f"{dtype}[K, N]"}, sizes, **options
    )


def linear(function, dtype="bfloat16", samples=None, **others):
    return Case(
        function, {"x": f"{dtype}[M, K]", "w": f"{dtype}[N, K]", **others}, MATRICES, samples
    )


def infinities(a, b):
    a[0, 1], a[1, 2], a[2, 3], a[-1, 4] = math.inf, -math.inf, math.nan, 2
    b[1, 0], b[1, 1], b[4, 2], b[2, 3] = 1, 0, math.inf, -math.inf


def int4_linear(x, packed, scales):
    codes = torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
    return F.linear(x, ((codes.to(x.dtype) - 8) * scales[..., None]).flatten(1))


def scaled_mm(x, w):
    x, w = (y.to(torch.float8_e4m3fn) for y in (x, w))
    return x.float() @ w.float().T


def convolution(function, dtype="bfloat16", filters="[O, C, 3, 3]"):
    return Case(function, {"x": f"{dtype}[B, C, H+2, W]", "w": dtype + filters}, IMAGES)


def attention(function, dtype="bfloat16", depth=16, sizes=HEADS, samples=None, **others):
    args = {
        "q": f"{dtype}[B, 2*H, M, {depth}]",
        **dict.fromkeys("kv", f"{dtype}[B, H, S, {depth}]"),
    }
    return Case(function, args | others, sizes, samples)


def sdpa(q, k, v, *mask, **options):
    return F.scaled_dot_product_attention(q, k, v, *mask, enable_gqa=True, **options)


def scores_of(q, k):
    return q @ k.repeat_interleave(2, 1).mT


def windowed(q, k, v):
    scores = 5 * torch.tanh(scores_of(q, k) / 5)
    behind = torch.arange(q.shape[2])[:, None].to(q.device) - torch.arange(k.shape[2]).to(q.device)
    weights = scores.masked_fill((behind < 0) | (behind >= 35), -math.inf).softmax(-1)
    return weights @ v.repeat_interleave(2, 1)


def padded(q, k, v, length):
    return sdpa(
        q, k, v, (torch.arange(k.shape[2], device=k.device) < length[:, None])[:, None, None]
    )


def with_logsumexp(q, k, v):
    scores = scores_of(q, k) * 0.25
    return scores.softmax(-1) @ v.repeat_interleave(2, 1), scores.logsumexp(-1)


def holes(keep, **_):
    keep[0, :20], keep[0, 20:], keep[-1, 100:] = False, True, False


def huge_scores(q, k, v):
    q *= 2**20
    k *= 2**12


WEIGHT = torch.randn(24, 48, generator=torch.Generator().manual_seed(0))

PRODUCTS = {
    "float32": matmul("float32", (*MATRICES, {"M": 3, "N": 5, "K": 0}, {"M": 0, "N": 5, "K": 9})),
    "infinities": matmul("float32", MATRICES[:1], spoil=infinities),
    "bfloat16": matmul("bfloat16"),
    "float64": matmul("float64"),
    "gelu": Case(
        lambda x, w, b: F.gelu(F.linear(x, w, b)),
        {"x": "float16[..., K]", "w": "float16[N, K]", "b": "float16[N]"},
        ({"...": 19, "N": 24, "K": 40}, {"...": 1, "N": 7, "K": 9}),
    ),
    "batched": Case(
        lambda a, b: a @ b.mT,
        {"a": "bfloat16[B, M, K]", "b": "bfloat16[B, N, K]"},
        ({"B": 3, "M": 17, "N": 24, "K": 40},),
    ),
    "gated": linear(lambda x, w, up: F.silu(x @ w.T) * (x @ up.T), up="bfloat16[N, K]"),
    "accumulate": linear(lambda x, w, y: y.addmm_(x, w.T), "float32", y="float32[M, N]!"),
    "constant": Case(lambda x: x @ WEIGHT.to(x.device).T, {"x": "float32[M, 48]"}, ({"M": 19},)),
    "int8": Case(
        lambda x, w: torch._int_mm(x, w.T),
        {"x": "int8[M+17, 8*K]", "w": "int8[8*N, 8*K]"},
        ({"M": 3, "N": 3, "K": 6}, {"M": 0, "N": 1, "K": 5}),
    ),
    "float8": linear(scaled_mm, "float32"),
    "int4": Case(
        int4_linear,
        {"x": "bfloat16[M, 64*G]", "packed": "uint8[N, G, 32]", "scales": "bfloat16[N, G]"},
        ({"M": 3, "N": 24, "G": 2},),
        {"packed": [0, 256]},
    ),
    "cross_entropy": linear(
        lambda x, w, t: F.cross_entropy((x @ w.T).float(), t, reduction="none"),
        samples={"t": [0, "N"], "w": [-0.2, 0.2]},
        t="int64[M]",
    ),
    "nearest": linear(lambda x, w: (w.square().sum(1) - 2 * x @ w.T).argmin(1), "float32"),
    "convolution": convolution(lambda x, w: F.conv2d(x, w, padding=1).relu()),
    "strided": convolution(lambda x, w: F.conv2d(x, w, None, 2, 2, 2), "float32"),
    "transposed": convolution(
        lambda x, w: F.conv_transpose2d(x, w, None, 2), filters="[C, O, 4, 4]"
    ),
    "causal": attention(lambda q, k, v: sdpa(q, k, v, is_causal=True)),
    "unmasked": attention(sdpa, "float32", 24),
    "any_depth": attention(sdpa, "float16", "D", ({**HEADS[0], "D": 13},)),
    "windowed": attention(windowed),
    "padded": attention(padded, samples={"length": [0, "S+1"]}, length="int64[B]"),
    "holes": attention(lambda q, k, v, keep: sdpa(q, k, v, keep[:, None, None]), keep="bool[B, S]"),
    "biased": attention(lambda q, k, v, b: sdpa(q, k, v, b), b="bfloat16[M, S]"),
    "logsumexp": attention(with_logsumexp, "float32"),
    "sigmoid": attention(lambda q, k, v: scores_of(q, k).sigmoid() @ v.repeat_interleave(2, 1)),
    "huge_scores": attention(sdpa, sizes=HEADS[:1]),
}
PRODUCTS["holes"].spoil, PRODUCTS["huge_scores"].spoil = holes, huge_scores
