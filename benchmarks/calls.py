"""What a call costs beside its kernel: overhead, import time, and sharing threads with torch.

python -m benchmarks.calls [--device cuda]
"""

import argparse
import compileall
import statistics
import subprocess
import sys
import timeit

import numpy as np
import torch

from tests.harness import build, op

FIRST_CALL = """
import numpy, sys, time
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * 4096
x, before, start = numpy.ones(8, "float32"), resident(), time.perf_counter()
import {name}
{name}.add(x, x)
print((time.perf_counter() - start) * 1e3, (resident() - before) / 1e6)
"""


def add(a, b):
    return a + b


def gelu(x):
    return torch.nn.functional.gelu(x)


def microseconds(statements, names, number, settle=lambda: None):
    """The least time of each statement, taking turns so that drift hits all alike."""
    timers = {text: timeit.Timer(text, globals=names) for text in statements}
    best = dict.fromkeys(statements, float("inf"))
    for _ in range(40):
        for text, timer in timers.items():
            settle()
            best[text] = min(best[text], timer.timeit(number) / number * 1e6)
    return best


def report(title, times):
    print(title)
    for text, taken in times.items():
        print(f"  {text:44}{taken:9.2f} us")


def overhead(pkg, device):
    a, b, out = (torch.ones(8, device=device) for _ in range(3))
    names = {"ours": pkg.add, "theirs": torch.add, "a": a, "b": b, "out": out}
    statements = ["ours(a, b, out=out)", "theirs(a, b, out=out)", "ours(a, b)", "a + b"]
    if device == "cuda":
        # Few enough launches that the queue never fills.
        report("CUDA tensors", microseconds(statements, names, 200, torch.cuda.synchronize))
        return
    report("tensors; theirs is torch.add", microseconds(statements, names, 2000))
    names |= {"theirs": np.add, "a": a.numpy(), "b": b.numpy(), "out": out.numpy()}
    report("NumPy arrays; theirs is np.add", microseconds(statements, names, 2000))


def first_call(built):
    compileall.compile_dir(built.folder, quiet=1)  # as pip does
    command = [sys.executable, "-c", FIRST_CALL.format(name=built.project.name)]
    runs = [subprocess.check_output(command, cwd=built.folder.parent).split() for _ in range(9)]
    taken, grown = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    print(f"import and first call: {taken:.1f} ms, {grown:.1f} MB")


def alternation(pkg):
    x = torch.randn(1 << 18)
    names = {"ours": pkg.gelu, "torch": torch, "x": x, "y": x.clone(), "z": x.clone()}
    ours, theirs = "ours(x, out=y)", "torch.sigmoid(x, out=z)"
    times = microseconds([ours, theirs, f"{ours}; {theirs}"], names, 8)
    report(f"alternating with torch on {torch.get_num_threads()} threads", times)
    *apart, together = times.values()
    print(f"  together they take {together / sum(apart):.2f} times as long as apart")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    device = parser.parse_args().device
    ops = {
        "add": op(add, {"a": "float32[N]", "b": "float32[N]"}),
        "gelu": op(gelu, {"x": "float32[N]"}),
    }
    cuda = ("sm_{}{}".format(*torch.cuda.get_device_capability()),) if device == "cuda" else ()
    built = build(ops, cpu=("baseline", "avx2", "avx512"), cuda=cuda)
    overhead(built.module, device)
    if device == "cpu":
        first_call(built)
        alternation(built.module)


if __name__ == "__main__":
    main()
