"""Times a built project on arrays in Fortran order, beside the same calls on contiguous ones.

python -m benchmarks.layouts PROJECT WHEEL
"""

from functools import partial

import torch

from aot.driver import timing
from benchmarks.tiers import built_cases, print_row, print_summary


def main() -> None:
    ratios = []
    for case in built_cases(__doc__, ("C", "Fortran")):
        arrays = {key: x for key, x in case.arguments.items() if isinstance(x, torch.Tensor)}
        first = next(iter(arrays.values()))
        if first.ndim != 2:
            continue
        # The first array, and all that have its shape.
        turned = {key: x.T.contiguous().T for key, x in arrays.items() if x.shape == first.shape}
        call = partial(getattr(case.package, case.name), **case.arguments)
        times = timing.time_on_cpu({"C": call, "Fortran": partial(call, **turned)})
        ratios.append(print_row(case.label, times))
    print_summary("Fortran order", ratios)


if __name__ == "__main__":
    main()
