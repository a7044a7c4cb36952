"""Ops that sort or select. Of equal values, the earlier comes first."""

import torch
import torch.nn.functional as F
from torch import Tensor

import aot

# Rows of a fixed length need far fewer GPU kernels than those of a run-time `top_k`.
MOST_CANDIDATES = 128


def sample(logits: Tensor, temperature: float = 1.0, top_k: int = 50, top_p: float = 1.0) -> Tensor:
    """Draws each row's token from the `top_k` likeliest, cut to the fewest that hold `top_p`."""
    best, tokens = logits.topk(MOST_CANDIDATES)
    is_out = torch.arange(MOST_CANDIDATES, device=logits.device) >= top_k
    chances = (best.float() / temperature).masked_fill(is_out, -torch.inf).softmax(-1)
    likelier = F.pad(chances, (1, -1)).cumsum(-1)
    choice = torch.multinomial(chances * (likelier <= top_p), 1)
    return tokens.gather(-1, choice)[:, 0]


def non_maximum_suppression(boxes: Tensor, scores: Tensor, threshold: float = 0.5) -> Tensor:
    """The rows of the (x1, y1, x2, y2) boxes to keep, best first, as torchvision's `nms`."""
    order = scores.argsort(descending=True, stable=True)
    left, top, right, bottom = (boxes[order, side] for side in range(4))
    area, places = (
        (right - left) * (bottom - top),
        torch.arange(order.shape[0], device=order.device),
    )

    def suppress(i: int, kept: Tensor) -> tuple[Tensor]:
        width = (right.minimum(right[i]) - left.maximum(left[i])).clamp(min=0)
        height = (bottom.minimum(bottom[i]) - top.maximum(top[i])).clamp(min=0)
        overlap = width * height / (area + area[i] - width * height)
        return (kept & ~(kept[i] & (places > i) & (overlap > threshold)),)

    (kept,) = aot.loop(order.shape[0], suppress, (torch.ones_like(order, dtype=torch.bool),))
    return order[kept]


def box_samples(sizes: dict[str, int], dtypes: dict[str, torch.dtype]) -> dict[str, Tensor]:
    corners, sides = torch.rand(2, sizes["N"], 2)
    return {"boxes": torch.cat([corners, corners + sides], 1), "scores": torch.rand(sizes["N"])}


def nearest_neighbours(points: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The Euclidean distances from each query to its `k` nearest points, and those points' rows."""
    squares, rows = (queries[:, None] - points).square().sum(-1).topk(k, largest=False)
    return squares.sqrt(), rows


def median_filter(image: Tensor) -> Tensor:
    """The median of each 3 x 3 window. The result lacks 1 pixel on each side."""
    return image.unfold(0, 3, 1).unfold(1, 3, 1).flatten(2).median(-1).values
