"""Finds the edges in a photo-sized image with NumPy arrays alone, and times NumPy beside it.

Needs numpy and the aot_kernels wheel, and no torch.
"""

import statistics
import timeit
from functools import partial

import aot_kernels
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
GAIN = 2.0


def edges_with_kernels(pixels: Bytes) -> Bytes:
    smooth = aot_kernels.gaussian_blur(aot_kernels.grayscale(pixels))
    return aot_kernels.to_bytes(aot_kernels.sobel(smooth), GAIN)


def edges_with_numpy(pixels: Bytes) -> Bytes:
    x = pixels @ (np.array([0.299, 0.587, 0.114], np.float32) / 255)
    x = (x[:-4] + x[4:] + 4 * (x[1:-3] + x[3:-1]) + 6 * x[2:-2]) / 16
    x = (x[:, :-4] + x[:, 4:] + 4 * (x[:, 1:-3] + x[:, 3:-1]) + 6 * x[:, 2:-2]) / 16
    down, across = x[2:] - x[:-2], x[:, 2:] - x[:, :-2]
    down = down[:, :-2] + 2 * down[:, 1:-1] + down[:, 2:]
    across = across[:-2] + 2 * across[1:-1] + across[2:]
    length = np.sqrt(down * down + across * across)
    return (length * (GAIN * 255)).round().clip(0, 255).astype(np.uint8)


def make_picture(height: int, width: int) -> Bytes:
    """Coloured rings with some noise."""
    rows, columns = np.ogrid[:height, :width]
    ring = np.hypot(rows - height / 2, columns - width / 2).astype(int) // 40
    random = np.random.default_rng(0)
    colours = random.integers(0, 240, (ring.max() + 1, 3), np.uint8)
    return colours[ring] + random.integers(0, 16, (height, width, 3), np.uint8)


def main() -> None:
    pixels = make_picture(1080, 1920)
    difference = edges_with_kernels(pixels).astype(int) - edges_with_numpy(pixels)
    print(f"largest difference: {np.abs(difference).max()} of 255")
    for name, edges in (("NumPy", edges_with_numpy), ("aot_kernels", edges_with_kernels)):
        seconds = statistics.median(timeit.repeat(partial(edges, pixels), number=1, repeat=30))
        print(f"{name:12}{seconds * 1e3:7.2f} ms")


if __name__ == "__main__":
    main()
