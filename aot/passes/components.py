"""Sums of short vectors, such as forces or colours: their components share one loop."""

from aot.ir.expr import Load
from aot.ir.index import Axis, Indirect
from aot.ir.kernel import Kernel
from aot.ir.node import find
from aot.ir.reduce import Contract
from aot.passes.reindex import rename, unroll_axis

_MOST_COMPONENTS = 4


def counts_components(axis: Axis) -> bool:
    return axis.extent.constant is not None and axis.extent.constant <= _MOST_COMPONENTS


def with_components_together(kernel: Kernel) -> Kernel:
    """Writes out such an axis if the terms have a factor in common, which is then computed once."""
    if len(kernel.passes) != 1 or kernel.passes[0].stores or find(Contract, kernel):
        return kernel
    loads = find(Load, *kernel.passes[0].reductions)
    looped = [x for x in loads if x.free.issuperset(kernel.inner)]
    # Where the term gathers, the shared factor is a table, and the components are planes.
    if any(kernel.outer[-1] in x.free for x in find(Indirect, *looped) if kernel.outer):
        return kernel
    for axis in filter(counts_components, reversed(kernel.outer)):
        if any(axis not in x.free for x in looped):
            unrolled = unroll_axis(kernel, axis)
            return rename(unrolled, unrolled.outer, unrolled.inner)
    return kernel
