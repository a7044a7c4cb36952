"""Times a built project on arrays in Fortran order, beside the same calls on contiguous ones.

python -m benchmarks.layouts PROJECT WHEEL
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
        print(f"{f'microseconds, {torch.get_num_threads()} threads':36}{'C':>10}{'Fortran':>10}")
        for name, op in ops.items():
            wanted = op.declaration.sizes[0]
            for variant in op.variants:
                sizes = variant_sizes(op, variant, wanted)
                if sizes is None or not wanted.items() <= sizes.items():
                    continue
                given = sample_arguments(op, variant, sizes)
                first = next(x for x in given.values() if isinstance(x, torch.Tensor))
                if first.ndim != 2:
                    continue
                # The first array, and all that have its shape.
                turned = {
                    key: x.T.contiguous().T
                    for key, x in given.items()
                    if isinstance(x, torch.Tensor) and x.shape == first.shape
                }
                call = partial(getattr(package, name), **given)
                times = timing.time_on_cpu({"C": call, "Fortran": partial(call, **turned)})
                plain, strided = times.values()
                ratios.append(strided / plain)
                label = variant_label(name, op, variant)
                print(f"{label:36}{plain:10.0f}{strided:10.0f}{ratios[-1]:8.2f}", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"Fortran order takes {mean:.2f}x the time, and at most {max(ratios):.2f}x")


if __name__ == "__main__":
    main()
