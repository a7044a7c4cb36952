"""Ops for images."""

import torch
import torch.nn.functional as F
from torch import Tensor


def normalize_image(pixels: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """From (batch, height, width, 3) bytes to a model's (batch, 3, height, width) input."""
    return ((pixels / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()


def grayscale(pixels: Tensor) -> Tensor:
    """The luma of RGB bytes, between 0 and 1, with the weights of ITU-R BT.601."""
    red, green, blue = pixels.float().unbind(-1)
    return (0.299 * red + 0.587 * green + 0.114 * blue) / 255


def gaussian_blur(image: Tensor) -> Tensor:
    """A 5 x 5 binomial blur. The result lacks 2 pixels on each side."""

    def down(x: Tensor) -> Tensor:
        return (x[:-4] + x[4:] + 4 * (x[1:-3] + x[3:-1]) + 6 * x[2:-2]) / 16

    return down(down(image).T).T


def sobel(image: Tensor) -> Tensor:
    """The length of the Sobel gradient. The result lacks 1 pixel on each side."""

    def slope(x: Tensor) -> Tensor:
        step = x[2:] - x[:-2]
        return step[:, :-2] + 2 * step[:, 1:-1] + step[:, 2:]

    return (slope(image).square() + slope(image.T).T.square()).sqrt()


def to_bytes(image: Tensor, gain: float = 1.0) -> Tensor:
    """`gain * image` as bytes, where 1 is 255, rounded and clamped."""
    return (image * gain * 255).round().clamp(0, 255).to(torch.uint8)


def max_pool(x: Tensor) -> Tensor:
    """The largest of each 2 x 2 block of (batch, channels, height, width)."""
    return F.max_pool2d(x, 2)


def channels_last(x: Tensor) -> Tensor:
    """Copies (batch, channels, height, width) to (batch, height, width, channels)."""
    return x.movedim(1, -1).contiguous()


def transpose(x: Tensor) -> Tensor:
    """A contiguous copy of a matrix's transpose."""
    return x.T.contiguous()
