"""Layers made of matrix products. Sums are in float32, whatever the inputs are."""

import torch
import torch.nn.functional as F
from torch import Tensor


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention over (batch, heads, positions, width).

    Each head of `k` and `v` serves a group of neighbouring heads of `q`.
    """
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


def cached_attention(q: Tensor, keys: Tensor, values: Tensor, length: Tensor) -> Tensor:
    """One query a head, over the first `length[b]` positions of each sequence's cache.

    The rest of the cache must be finite. A length of 0 gives zeros.
    """
    is_filled = torch.arange(keys.shape[2], device=keys.device) < length[:, None]
    mask = is_filled[:, None, None]
    return F.scaled_dot_product_attention(q[:, :, None], keys, values, mask, enable_gqa=True)[
        :, :, 0
    ]


def gated_linear(x: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """`silu(x @ gate.T) * (x @ up.T)`, the first half of Llama's feed-forward block."""
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def int4_linear(x: Tensor, packed: Tensor, scales: Tensor) -> Tensor:
    """`x @ weight.T`, for 4-bit weights with a scale for each group of 128.

    A byte holds two codes, the earlier in its low half. A weight is `(code - 8) * scale`.
    """
    codes = torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
    weight = (codes.to(x.dtype) - 8) * scales[..., None]
    return F.linear(x, weight.flatten(1))


def int8_linear(x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor) -> Tensor:
    """`x @ weight.T` in float32, from the codes and scales that `quantize_int8` gives for each."""
    return torch._int_mm(x, weight.T) * x_scale * weight_scale.T


def linear_cross_entropy(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """Each row's loss on the logits `x @ weight.T`, in float32. A target of -100 gives 0."""
    return F.cross_entropy(F.linear(x, weight).float(), target, reduction="none")
