"""Times a built project on AVX2 and on AVX-512 in turns, to show that the wider tier never loses.

python -m benchmarks.tiers PROJECT WHEEL
"""

import argparse
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from aot import pipeline
from aot.driver import timing
from aot.driver.lower import variant_label
from aot.driver.options import Options
from aot.driver.progress import Progress
from aot.driver.verify import import_package
from aot.link.built import open_built
from aot.manifest.load import load_project
from aot.trace.samples import sample_arguments, variant_sizes

TIERS = ("avx2", "avx512")


@dataclass(frozen=True)
class Case:
    package: ModuleType
    name: str
    label: str
    arguments: dict[str, Any]


def built_cases(description: str | None, columns: tuple[str, str]) -> Iterator[Case]:
    """Prints a heading, and gives each variant of the command line's wheel at its listed sizes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("project", type=Path)
    parser.add_argument("wheel", type=Path)
    options = parser.parse_args()
    timing.keep_freed_memory()
    with open_built(options.wheel) as (folder, record):
        ops = pipeline.trace_built(load_project(options.project), record, Options(), Progress())
        package = import_package(folder)
        unit = f"microseconds, {torch.get_num_threads()} threads"
        print(f"{unit:36}{columns[0]:>10}{columns[1]:>10}")
        for name, op in ops.items():
            wanted = op.declaration.sizes[0]
            for variant in op.variants:
                sizes = variant_sizes(op, variant, wanted)
                if sizes is not None and wanted.items() <= sizes.items():
                    label = variant_label(name, op, variant)
                    yield Case(package, name, label, sample_arguments(op, variant, sizes))


def print_row(label: str, times: dict[str, float]) -> float:
    """Returns the second time over the first."""
    first, second = times.values()
    print(f"{label:36}{first:10.0f}{second:10.0f}{second / first:8.2f}", flush=True)
    return second / first


def print_summary(subject: str, ratios: list[float]) -> None:
    mean = statistics.geometric_mean(ratios)
    print(f"{subject} takes {mean:.2f}x the time, and at most {max(ratios):.2f}x")


def call_on(tier: str, case: Case) -> None:
    case.package.runtime.set_cpu(tier)
    getattr(case.package, case.name)(**case.arguments)


def main() -> None:
    ratios = []
    for case in built_cases(__doc__, TIERS):
        times = timing.time_on_cpu({x: partial(call_on, x, case) for x in TIERS})
        ratios.append(print_row(case.label, times))
    print_summary("AVX-512", ratios)


if __name__ == "__main__":
    main()
