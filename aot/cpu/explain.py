"""A kernel's schedules, in words."""

from aot.cpu.generate import make_nest
from aot.cpu.nest import Nest
from aot.cpu.tiers import Tier
from aot.cpu.variants import variants_of
from aot.ir.kernel import Kernel, Plan
from aot.ir.printer import index_text


def describe(kernel: Kernel, plan: Plan, tier: Tier) -> list[str]:
    """One line for each variant, in the order in which a call tries them."""
    return [
        f"{variant.name}: "
        + "; then ".join(
            _loops(make_nest(*part, tier, variant.thorough)) for part in variant.kernels.items()
        )
        for variant in variants_of(kernel, plan, "", tier)
    ]


def _loops(nest: Nest) -> str:
    vector, tile, inner = nest.axes.vector, nest.axes.tile, nest.kernel.inner
    if vector is None:
        return "one element"
    text = f"{nest.width.copies} x {nest.width.lanes} lanes along {index_text(vector.extent)}"
    if tile:
        text += f", transposing tiles along {index_text(tile.extent)}"
    if inner:
        count = len(nest.kernel.passes)
        direction = "along rows" if vector in inner else "down columns"
        text += f", {count} pass{'es' * (count > 1)} {direction}"
    return text
