"""Ops for language models. 16-bit inputs are computed in float32."""

import torch
import torch.nn.functional as F
from torch import Tensor

import aot


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """Scales each row to a root mean square of 1, then by `weight`, as Llama does."""
    wide = x.float()
    scale = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return weight * (wide * scale).to(x.dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    """Returns `rms_norm` of `x + residual`, and that sum, which is the next residual."""
    stream = x + residual
    return rms_norm(stream, weight, eps), stream


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    """Brings each row to mean 0 and variance 1, then scales and shifts it."""
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def softmax(x: Tensor, scale: float = 1.0) -> Tensor:
    """The softmax of `scale * x` along the last axis."""
    return (x.float() * scale).softmax(-1).to(x.dtype)


def log_softmax(x: Tensor) -> Tensor:
    """Log-probabilities along the last axis."""
    return x.log_softmax(-1)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`. The two may be halves of one array."""
    return F.silu(gate) * up


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """`gelu(gate) * up`, with the tanh form of GELU, as Gemma has it."""
    return F.gelu(gate, approximate="tanh") * up


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    """The exact GELU of `x + bias`."""
    return F.gelu(x + bias)


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates element i of each head with element i + K, by its position's angle.

    `x` is (batch, heads, positions, 2K); `cos` and `sin` are (batch or 1, positions, 2K).
    """
    first, second = x.chunk(2, -1)
    return x * cos.unsqueeze(1) + torch.cat((-second, first), -1) * sin.unsqueeze(1)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Each row's loss, in float32. A target of -100 gives 0."""
    return F.cross_entropy(logits.float(), target, reduction="none")


def argmax(x: Tensor) -> Tensor:
    """Where each row is largest: the first such place, and a NaN counts as largest."""
    return x.argmax(-1)


def quantize_int8(x: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 codes, and the float32 scale of each row that restores them."""
    wide = x.float()
    scale = wide.abs().amax(-1, keepdim=True).clamp_min(1e-12) / 127
    return (wide / scale).round().to(torch.int8), scale


def update_kv_cache(cache: Tensor, slots: Tensor, values: Tensor) -> None:
    """Writes `values[i]` to `cache[slots[i]]`, but skips the negative slots of padding."""
    real = slots >= 0
    cache[slots[real]] = values[real]


def kv_cache_samples(sizes: dict[str, int], dtypes: dict[str, torch.dtype]) -> dict[str, Tensor]:
    """No slot comes twice, since either write could then win."""
    slots, tokens, width = sizes["S"], sizes["N"], sizes["D"]
    chosen = torch.randperm(slots + tokens)[:tokens]
    return {
        "cache": torch.randn(slots, width).to(dtypes["T"]),
        "slots": chosen.where(chosen < slots, -1),
        "values": torch.randn(tokens, width).to(dtypes["T"]),
    }


def linear_recurrence(decay: Tensor, x: Tensor) -> Tensor:
    """The states `h[t] = decay[t] * h[t - 1] + x[t]` along the last axis, from `h = 0`."""

    def then(early: tuple[Tensor, ...], late: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return early[0] * late[0], early[1] * late[0] + late[1]

    return aot.scan(then, (decay, x), dim=-1)[1]


def adamw_step(
    param: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    step: float,
    lr: float = 1e-3,
    beta1: float = 0.9,
    beta2: float = 0.999,
    eps: float = 1e-8,
    weight_decay: float = 0.01,
) -> None:
    """Updates `param` and its two moments in place, as torch's AdamW. `step` counts from 1."""
    mean.copy_(beta1 * mean + (1 - beta1) * grad)
    square.copy_(beta2 * square + (1 - beta2) * grad.square())
    spread = square.sqrt() / (1 - beta2**step) ** 0.5 + eps
    param.copy_(param * (1 - lr * weight_decay) - lr / (1 - beta1**step) * mean / spread)
