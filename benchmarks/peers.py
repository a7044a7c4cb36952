"""Times a few ops of kernels/ beside NumPy, JAX's jit and Numba, and sums at small sizes too.

Each contender takes its own kind of array, allocates its result, and may use every CPU.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numba
import numpy as np
import torch

from aot import pipeline
from aot.commands.common import print_table, with_ops
from aot.driver import timing
from aot.driver.lower import load_function
from aot.driver.options import Options
from aot.driver.progress import Progress
from aot.driver.verify import import_package
from aot.manifest.load import load_project

SUM_SHAPES = [(10, 100), (100, 100), (100, 10000), (1000, 1000)]
SHAPES = {
    "row_sum": SUM_SHAPES,
    "column_sum": SUM_SHAPES,
    "softmax": [(2048, 1024)],
    "logsumexp": [(2000, 1000)],
    "transpose": [(1000, 1000)],
}


def softmax(arrays: Any, x: Any) -> Any:
    powers = arrays.exp(x - x.max(1, keepdims=True))
    return powers / powers.sum(1, keepdims=True)


def logsumexp(arrays: Any, x: Any) -> Any:
    peak = x.max(1)
    return peak + arrays.log(arrays.exp(x - peak[:, None]).sum(1))


# Each takes `numpy` or `jax.numpy` first.
ARRAY_CODE: dict[str, Callable[[Any, Any], Any]] = {
    "row_sum": lambda arrays, x: x.sum(1),
    "column_sum": lambda arrays, x: x.sum(0),
    "softmax": softmax,
    "logsumexp": logsumexp,
    "transpose": lambda arrays, x: x.T.copy(),
}


def row_sum_loops(x: Any) -> Any:
    sums = np.empty(x.shape[0], x.dtype)
    for row in numba.prange(x.shape[0]):
        total = np.float32(0)
        for column in range(x.shape[1]):
            total += x[row, column]
        sums[row] = total
    return sums


def column_sum_loops(x: Any) -> Any:
    sums = np.zeros(x.shape[1], x.dtype)
    for block in numba.prange((x.shape[1] + 511) // 512):
        part = sums[block * 512 : block * 512 + 512]
        for row in range(x.shape[0]):
            values = x[row, block * 512 : block * 512 + 512]
            for column in range(len(part)):
                part[column] += values[column]
    return sums


def softmax_loops(x: Any) -> Any:
    y = np.empty_like(x)
    for row in numba.prange(x.shape[0]):
        peak, total = x[row].max(), np.float32(0)
        for column in range(x.shape[1]):
            y[row, column] = math.exp(x[row, column] - peak)
            total += y[row, column]
        for column in range(x.shape[1]):
            y[row, column] /= total
    return y


def logsumexp_loops(x: Any) -> Any:
    y = np.empty(x.shape[0], x.dtype)
    for row in numba.prange(x.shape[0]):
        peak, total = x[row].max(), np.float32(0)
        for column in range(x.shape[1]):
            total += math.exp(x[row, column] - peak)
        y[row] = peak + math.log(total)
    return y


def transpose_loops(x: Any) -> Any:
    y = np.empty(x.shape[::-1], x.dtype)
    for column in numba.prange(x.shape[1]):
        for row in range(x.shape[0]):
            y[column, row] = x[row, column]
    return y


LOOP_CODE = {
    "row_sum": row_sum_loops,
    "column_sum": column_sum_loops,
    "softmax": softmax_loops,
    "logsumexp": logsumexp_loops,
    "transpose": transpose_loops,
}


def rows(name: str, function: Any, kernel: Any) -> Iterator[list[str]]:
    serial, threaded = (
        numba.njit(LOOP_CODE[name], fastmath=True, parallel=p) for p in (False, True)
    )
    jitted = jax.jit(partial(ARRAY_CODE[name], jax.numpy))
    for shape in SHAPES[name]:
        x = np.random.default_rng(0).standard_normal(shape, np.float32)
        tensor = torch.tensor(x)
        torch.compiler.reset()
        compiled = torch.compile(function, dynamic=False)
        contenders = {
            "numpy": partial(ARRAY_CODE[name], np, x),
            "eager": partial(function, tensor),
            "inductor": partial(compiled, tensor),
            "jax": partial(lambda x: jitted(x).block_until_ready(), jax.numpy.asarray(x)),
            "numba": partial(serial, x),
            "numba threads": partial(threaded, x),
            "ours": partial(kernel, x),
        }
        for call in contenders.values():
            np.testing.assert_allclose(call(), function(tensor), rtol=1e-4, atol=1e-3)
        times = timing.time_on_cpu(contenders)
        times["numba"] = min(times["numba"], times.pop("numba threads"))
        yield [f"{name} {shape[0]}x{shape[1]}", *(f"{time:.1f}" for time in times.values())]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    project = with_ops(load_project(Path(__file__).parents[1] / "kernels"), list(SHAPES))
    with pipeline.build(replace(project, cuda=()), Options(), Progress()) as built:
        package = import_package(built.folder)
    timing.keep_freed_memory()
    table = [["microseconds, float32", "NumPy", "eager", "inductor", "JAX", "Numba", "ours"]]
    for name in SHAPES:
        table += rows(name, load_function(project, name), getattr(package, name))
    print_table(table)


if __name__ == "__main__":
    main()
