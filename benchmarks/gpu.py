"""GPU figures that `aot bench` does not give. Run from the root: python -m benchmarks.gpu"""

import torch

from aot.cuda.tune.device import Device
from aot.driver.options import available_cpus
from tests.cuda.programs import PROGRAMS
from tests.harness import build, op

ARCHITECTURE = "sm_{}{}".format(*torch.cuda.get_device_capability())
ELEMENTS = 1 << 26
LENGTHS = (10, 16, 64, 128, 200, 512, 1001, 2048, 8192, 32768, 1 << 20)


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


def main():
    kernels, device = package(), Device(ARCHITECTURE)

    def timed(function, *arguments):
        function(*arguments)
        return device.time(lambda: function(*arguments), 21)

    print(torch.cuda.get_device_name())
    row_lengths(kernels, timed)


if __name__ == "__main__":
    main()
