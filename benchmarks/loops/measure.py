"""Times loops beside Numba, both on one thread. Each allocates its result, and both are checked."""

import argparse
import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import by_numba
import numba
import numpy as np

from aot import pipeline
from aot.commands.common import print_table, with_ops
from aot.driver import timing
from aot.driver.options import Options
from aot.driver.progress import Progress
from aot.driver.verify import import_package
from aot.manifest.load import load_project

# Two sets of paths give prices this far apart.
TOLERANCES = {"monte_carlo": 0.1}


def cases() -> Iterator[tuple[str, str, tuple[Any, ...]]]:
    """Each one's title, op and arguments."""
    rng = np.random.default_rng(0)
    uniform, normal = rng.uniform, rng.standard_normal
    plane = np.linspace(-2, 0.6, 512), np.linspace(-1.2, 1.2, 512)
    yield "Mandelbrot, 512 x 512, 200 steps", "mandelbrot", (*plane, 200)
    yield "Newton's method, 100,000", "newton", (uniform(0, 6, 10**5), uniform(0, 0.7, 10**5))
    yield "Runge-Kutta, 1, 100,000 steps", "runge_kutta_alone", (normal(3), 1e-5, 10**5)
    yield "Runge-Kutta, 1,000, 500 steps", "runge_kutta", (normal((1000, 3)), 1e-3, 500)
    yield "Heat, 256 x 256, 100 steps", "heat", (normal((256, 256)), 100)
    for shape in ((1, 100_000), (256, 500)):
        system = uniform(-1, 1, shape), uniform(3, 4, shape), uniform(-1, 1, shape), normal(shape)
        yield f"Tridiagonal, {shape[0]} of {shape[1]:,}", "tridiagonal", system
    yield "Time warping, 1,000 x 1,000", "time_warping", (normal(1000), normal(1000))
    yield "Monte Carlo, 10,000 paths of 100", "monte_carlo", (np.array(100.0), 10**4, 100)
    offsets = np.cumsum([0, *rng.integers(1, 32, 20_000)])
    matrix = offsets, rng.integers(0, 20_000, offsets[-1]), normal(offsets[-1])
    yield "CSR product, 20,000 rows of 16", "csr_product", (*matrix, normal(20_000))
    yield "Rolling mean, 1,000,000 by 1,000", "rolling_mean", (normal(10**6), 1000)
    yield "Compaction, 1,000,000", "compaction", (normal(10**6),)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", help="default: all")
    parser.add_argument("--cpu", default="avx2", help="the tier to build")
    parser.add_argument("--fastmath", action="store_true", help="let Numba reorder arithmetic")
    arguments = parser.parse_args()
    project = load_project(Path(__file__).parent)
    project = with_ops(
        replace(project, cpu=("baseline",), cuda=()), arguments.ops or [*project.ops]
    )
    options = Options(verify=False, jobs=1, stand_ins={"baseline": arguments.cpu})
    rows, ratios = [["microseconds", "Numba", "ours", "speedup"]], []
    timing.keep_freed_memory()
    with pipeline.build(project, options, Progress(quiet=True)) as built:
        package = import_package(built.folder, project.module)
        package.runtime.set_num_threads(1)
        for title, name, given in (case for case in cases() if case[1] in project.ops):
            theirs = numba.njit(getattr(by_numba, name), fastmath=arguments.fastmath)
            calls = {
                "numba": partial(theirs, *given),
                "ours": partial(getattr(package, name), *given),
            }
            tolerance = TOLERANCES.get(name, 1e-7)
            if not (arguments.fastmath and name == "mandelbrot"):  # whose counts then change
                np.testing.assert_allclose(*(x() for x in calls.values()), tolerance, 1e-10)
            times = timing.time_on_cpu(calls)
            ratios.append(times["numba"] / times["ours"])
            rows.append([title, *(f"{times[x]:.0f}" for x in calls), f"{ratios[-1]:.2f}"])
    print_table(rows)
    print(f"geomean {statistics.geometric_mean(ratios):.2f}, worst {min(ratios):.2f}")


if __name__ == "__main__":
    main()
