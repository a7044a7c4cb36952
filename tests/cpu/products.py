"""Products of every kind. Their sizes are named M, N and K, with B for a batch."""

import torch
import torch.nn.functional as F


def unpacked(x, packed, scales):
    codes = torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
    return F.linear(x, ((codes.to(x.dtype) - 8) * scales[..., None]).flatten(1))


def windowed(q, k, v):
    behind = torch.arange(q.shape[1])[:, None] - torch.arange(k.shape[1])
    scores = (q @ k.mT).tanh().masked_fill((behind < 0) | (behind >= 20), -torch.inf)
    return scores.softmax(-1) @ v


def faintly_masked(q, k, v):
    """With so mild a mask, the columns that it rules out still count."""
    later = torch.arange(q.shape[1])[:, None] < torch.arange(k.shape[1])
    return (q @ k.mT).masked_fill(later, -2.0).softmax(-1) @ v


def padded(q, k, v, length):
    keep = torch.arange(k.shape[1]) < length[:, None]
    return F.scaled_dot_product_attention(q, k, v, keep[:, None])


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def grouped(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def accumulate(total, a, b):
    total += a @ b
    return total.neg()


def masked(q, k, v, bias):
    return (q @ k.mT + bias).softmax(-1) @ v


FILTERS = torch.randint(-1, 2, (64, 45, 3, 3), generator=torch.Generator().manual_seed(0)).float()
GATE, UP = FILTERS.flatten()[: 2 * 104 * 34].view(2, 104, 34).clone()

MATRICES = {"a": "T[M, K]", "b": "T[K, N]"}
LINEAR = {"x": "T[M, K]", "w": "T[N, K]"}
CODES = {"x": "int8[M, K]", "w": "int8[N, K]"}
HEADS = {"q": "T[B, M, K]", "k": "T[B, N, K]", "v": "T[B, N, 20]"}
IMAGES = {"x": "T[B, K, 3, M]", "w": "T[N, K, 3, 3]"}

# Each with its arguments. Those in ROUNDED do not give whole numbers for whole numbers.
PRODUCTS = {
    "matmul": (lambda a, b: a @ b, MATRICES),
    "in_place": (accumulate, {"total": "T[M, N]!", **MATRICES}),
    "linear": (lambda x, w, c: F.linear(x, w, c).relu(), {**LINEAR, "c": "T[N]"}),
    "leading": (lambda x, w: F.linear(x, w), {**LINEAR, "x": "T[..., K]"}),
    "batched": (lambda a, b: a @ b.mT, {"a": "T[B, M, K]", "b": "T[B, N, K]"}),
    "gram": (lambda a, b: (a - 1).T @ b, {"a": "T[K, M]", "b": "T[K, N]"}),
    "gated": (lambda x, w, u: F.linear(x, w).relu() * F.linear(x, u), {**LINEAR, "u": "T[N, K]"}),
    "by_hand": (lambda x, w: (x[:, None] - w).abs().sum(-1), LINEAR),
    "min_plus": (lambda x, w: F.pad(x[:, None] + w, (0, 0)).amin(-1), LINEAR),
    "counting": (lambda x, w: (x[:, None] > w).sum(-1), CODES),
    "wrapping": (lambda x, w: x @ w.T, CODES),
    "nibbles": (unpacked, {"x": "T[M, 32*K]", "packed": "uint8[N, K, 16]", "scales": "T[N, K]"}),
    "fixed_vector": (lambda x, w: F.linear(x, w), {"x": "T[1, 75]", "w": "T[37, 75]"}),
    "layers": (lambda x: F.linear(x + 1, GATE).relu() * F.linear(x + 1, UP), {"x": "T[M, 34]"}),
    "convolution": (lambda x, w: F.conv2d(x, w, padding=1), IMAGES),
    "strided": (lambda x, w: F.conv2d(x, w, stride=2, padding=2, dilation=2), IMAGES),
    "filters": (lambda x: F.conv2d(x, FILTERS, padding=1).relu(), {"x": "T[B, 45, 1, 7]"}),
    "strided_filters": (
        lambda x: F.conv2d(x, FILTERS[:, :2], stride=2, padding=1),
        {"x": "T[B, 2, 4, 5]"},
    ),
    "transposed": (
        lambda x, w: F.conv_transpose2d(x, w, stride=2),
        {**IMAGES, "w": "T[K, N, 3, 4]"},
    ),
    "weight_gradient": (
        lambda x, g: torch.nn.grad.conv2d_weight(x, (g.shape[1], x.shape[1], 3, 3), g, padding=1),
        {"x": "T[B, M, 3, K]", "g": "T[B, N, 3, K]"},
    ),
    "nearest": (lambda x, w: (w.sum(1) - x @ w.T).min(1), LINEAR),
    "loss": (
        lambda x, w: F.cross_entropy(x @ w.T, (x.sum(1).long() % w.shape[0]), reduction="none"),
        LINEAR,
    ),
    "causal": (causal, {"q": "T[B, 1, M, K]", "k": "T[B, 1, N, K]", "v": "T[B, 1, N, K]"}),
    "windowed": (windowed, HEADS),
    "faintly_masked": (faintly_masked, HEADS),
    "padded": (padded, {**HEADS, "length": "int64[B]"}),
    "masked": (masked, {**HEADS, "bias": "T[M, N]"}),
    "grouped": (grouped, {"q": "T[B, 4, M, K]", "k": "T[B, 1, N, K]", "v": "T[B, 1, N, K]"}),
}
ROUNDED = {"loss", "causal", "windowed", "faintly_masked", "padded", "masked", "grouped"}
BYTES = (lambda x, w: torch._int_mm(x, w.T), CODES)


def declared(args, dtype):
    return {name: text.replace("T[", f"{dtype}[") for name, text in args.items()}


def arrays(args, sizes, sliced=False):
    """Small whole numbers, so that every order of summing gives the same bits."""
    made = {}
    for name, text in args.items():
        dtype, dimensions = text.rstrip("]!").split("[")
        shape = [eval(x.replace("...", "M"), dict(sizes)) for x in dimensions.split(", ")]
        low, high = {"uint8": (0, 256), "int8": (-128, 128), "int64": (0, 40)}.get(dtype, (-1, 2))
        whole = torch.randint(low, high, [*shape[:-1], shape[-1] + 3 * sliced])
        made[name] = whole.to(getattr(torch, dtype))[..., : shape[-1]]
    return made


def assert_like_eager(name, kernel, function, inputs):
    wanted = function(*(x.clone() for x in inputs.values()))
    wanted = tuple(wanted) if isinstance(wanted, tuple) else wanted
    is_narrow = any(x.is_floating_point() and x.itemsize == 2 for x in inputs.values())
    tolerance = (3e-2 if is_narrow else 2e-5) * (name in ROUNDED)
    got = kernel(**inputs)
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
