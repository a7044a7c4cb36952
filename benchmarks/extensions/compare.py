"""Times what authors supply beside what it stands in for. Install this folder's wheel first."""

import argparse
from functools import partial

import aot_extensions as kernels
import functions
import torch

from aot.driver import timing

ARGMIN_SHAPES = {"cpu": ((64, 32000), (4096, 512)), "cuda": ((512, 131072), (16384, 4096))}
NORM_SHAPES = {"cpu": ((512, 4096), (4096, 768)), "cuda": ((16384, 4096), (65536, 768))}


def training_step(function, x, weight, upstream):
    leaves = x.detach().requires_grad_(), weight.detach().requires_grad_()
    return torch.autograd.grad(function(*leaves), leaves, upstream)


def pairs(device):
    """Each case's title, our function, the other one, and their arguments."""
    for shape in ARGMIN_SHAPES[device]:
        x = torch.randn(shape, device=device)
        yield f"argmin {shape}: aot.reduce, built in", kernels.own_argmin, kernels.argmin, [x]
    for shape in NORM_SHAPES[device]:
        for dtype in (torch.float32, torch.bfloat16):
            torch.compiler.reset()
            x, upstream = torch.randn(2, *shape, device=device, dtype=dtype)
            yield (
                f"RMSNorm and its gradient {shape} {dtype}: ours, torch.compile",
                partial(training_step, kernels.rms_norm),
                partial(training_step, torch.compile(functions.rms_norm, dynamic=False)),
                [x, x[0].clone(), upstream],
            )
    if device == "cuda":
        import triton_launchers as jit

        x = torch.randn(16384, 4096, device=device)
        yield "Triton softmax: ours, the JIT", kernels.softmax, jit.softmax, [x]
        matrices = torch.randn(2, 4096, 4096, device=device).half()
        yield "Triton matmul: ours, the JIT", kernels.linear, jit.linear, [*matrices]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    device = parser.parse_args().device
    timing.keep_freed_memory()
    timed = timing.time_on_gpu if device == "cuda" else timing.time_on_cpu
    print("Microseconds")
    for title, ours, other, arguments in pairs(device):
        times = timed({"ours": partial(ours, *arguments), "other": partial(other, *arguments)})
        print(f"{title:76}{times['ours']:9.1f}{times['other']:9.1f}", flush=True)


if __name__ == "__main__":
    main()
