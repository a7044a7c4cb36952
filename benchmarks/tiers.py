"""Times a built project on AVX2 and on AVX-512 in turns, to show that the wider tier never loses.

python -m benchmarks.tiers PROJECT WHEEL
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("project", type=Path)
    parser.add_argument("wheel", type=Path)
    options = parser.parse_args()
    timing.keep_freed_memory()
    ratios = []
    with open_built(options.wheel) as (folder, record):
        ops = pipeline.trace_built(load_project(options.project), record, Options(), Progress())
        package = import_package(folder)

        def call(tier: str, name: str, arguments: dict[str, object]) -> None:
            package.runtime.set_cpu(tier)
            getattr(package, name)(**arguments)

        print(
            f"{f'microseconds, {torch.get_num_threads()} threads':36}{TIERS[0]:>10}{TIERS[1]:>10}"
        )
        for name, op in ops.items():
            wanted = op.declaration.sizes[0]
            for variant in op.variants:
                sizes = variant_sizes(op, variant, wanted)
                if sizes is None or not wanted.items() <= sizes.items():
                    continue
                label, arguments = (
                    variant_label(name, op, variant),
                    sample_arguments(op, variant, sizes),
                )
                times = timing.time_on_cpu({x: partial(call, x, name, arguments) for x in TIERS})
                narrow, wide = times.values()
                ratios.append(wide / narrow)
                print(f"{label:36}{narrow:10.0f}{wide:10.0f}{ratios[-1]:8.2f}", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"AVX-512 takes {mean:.2f}x the time, and at most {max(ratios):.2f}x")


if __name__ == "__main__":
    main()
