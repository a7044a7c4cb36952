"""Times `capped_window_attention` beside torch's FlexAttention, on a GPU.

Install the wheel of benchmarks/products first.
"""

import functools

import products
import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from aot.driver.timing import time_on_gpu

CAP, WINDOW, DEPTH = 30, 256, 64
SHAPES = ((2, 16, 4096), (1, 13, 3583))


def capped(score, *_):
    return CAP * torch.tanh(score / CAP)


def in_window(batch, head, query, key):
    return (key <= query) & (query - key < WINDOW)


def cases():
    compiled = torch.compile(flex_attention, dynamic=False)
    for dtype in (torch.float32, torch.bfloat16):
        for shape in SHAPES:
            arrays = torch.empty(3, *shape, DEPTH, device="cuda").uniform_(-2, 2).to(dtype)
            blocks = create_block_mask(in_window, None, None, shape[2], shape[2])
            theirs = functools.partial(compiled, *arrays, capped, blocks)
            ours = functools.partial(products.capped_window_attention, *arrays)
            expected = theirs().float()
            error = (ours().float() - expected).norm() / expected.norm()
            assert error < (1e-5 if dtype is torch.float32 else 2e-2), error
            yield f"{dtype} {shape}", {"theirs": theirs, "ours": ours}


def main():
    print(f"{'microseconds':32}{'flex':>8}{'ours':>8}  speed-up")
    for name, contenders in list(cases()):
        theirs, ours = time_on_gpu(contenders).values()
        print(f"{name:32}{theirs:8.0f}{ours:8.0f}{theirs / ours:10.2f}")


if __name__ == "__main__":
    main()
