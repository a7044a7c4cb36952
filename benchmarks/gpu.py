"""GPU figures that `aot bench` does not give. Run from the root: python -m benchmarks.gpu"""

from dataclasses import replace

import torch

from aot.cuda.schedule.text import parse_schedule
from aot.cuda.toolchain.compile import Compiler
from aot.cuda.tune.device import Device
from aot.driver.options import available_cpus
from aot.store.cache import Cache, default_cache_folder
from tests.cuda.programs import PROGRAMS
from tests.harness import build, op

ARCHITECTURE = "sm_{}{}".format(*torch.cuda.get_device_capability())
ELEMENTS = 1 << 26
LENGTHS = (10, 16, 64, 128, 200, 512, 1001, 2048, 8192, 32768, 1 << 20)
UNROLLED = (
    ("sum", {"M": 4096, "N": 16384}, "rows 1x256x4 warps=8 unroll=8 peeled"),
    ("variance", {"M": 4096, "N": 16384}, "rows 1x256x4 warps=8 unroll=4 peeled"),
    ("argmax", {"M": 1024, "N": 128256}, "rows 1x128x8 warps=4 unroll=4 peeled"),
    ("rms_norm", {"M": 4096, "N": 16384}, "rows 1x512x8 warps=16 unroll=4"),
    ("column_sum", {"M": 1024, "N": 131072}, "columns 8x32x1 warps=8 unroll=8"),
)


def package():
    ops = {x: op(PROGRAMS[x].function, PROGRAMS[x].args) for x in ("sum", "softmax", "rms_norm")}
    return build(ops, cuda=(ARCHITECTURE,), jobs=available_cpus()).module


def row_lengths(kernels, timed):
    print("Row length, then the time in plain copies: sum, softmax, rms_norm bfloat16")
    for length in LENGTHS:
        x = torch.randn(ELEMENTS // length, length, device="cuda")
        narrow, half = x.bfloat16(), torch.randn(x.numel() // 2, device="cuda")
        copy = timed(torch.neg, half)
        times = (
            timed(kernels.sum, x) / copy,
            timed(kernels.softmax, x) / timed(torch.neg, x),
            timed(kernels.rms_norm, narrow, narrow[0].clone(), 1e-6) / copy,
        )
        print(f"{length:9}", *(f"{ratio:6.2f}" for ratio in times))


def magic_zero(device):
    compiler = Compiler([ARCHITECTURE], Cache(default_cache_folder() / "cuda"))
    print("Registers and microseconds, without the magic zero and with it")
    for name, sizes, text in UNROLLED:
        trial, cells = replace(PROGRAMS[name], spoil=None).at(sizes, "cuda"), []
        for magic in (False, True):
            route = trial.steps[0].route(replace(parse_schedule(text), magic_zero=magic))
            kernel = compiler.compile(route.launches[0].source)
            device.load(route.launches[0].source, kernel)
            taken = device.time(trial.call().prepare(route, device.start), 41)
            cells.append(f"{kernel.resources[ARCHITECTURE].registers:5}{taken:8.1f}")
        print(f"  {name:12}{text:40}", *cells)


def main():
    kernels, device = package(), Device(ARCHITECTURE)

    def timed(function, *arguments):
        function(*arguments)
        return device.time(lambda: function(*arguments), 21)

    print(torch.cuda.get_device_name())
    row_lengths(kernels, timed)
    magic_zero(device)


if __name__ == "__main__":
    main()
