"""A plan as one C++ unit: its kernels, and the function that chooses and runs them."""

from collections.abc import Mapping

from aot.cpu.columns import ColumnNest
from aot.cpu.externs import with_scalars_computed, write_extern_call
from aot.cpu.nest import Nest
from aot.cpu.rows import RowNest
from aot.cpu.schedule import Axes
from aot.cpu.tiers import Tier
from aot.cpu.variants import Variant, variants_of
from aot.emit.cxx import FrameLayout, Unit, make_unit
from aot.emit.writer import Writer
from aot.fuse.cost import total_cost
from aot.ir.expr import FALSE, TRUE, Expr
from aot.ir.index import Index, points_in
from aot.ir.kernel import ExternalCall, Kernel, Plan
from aot.ir.node import walk
from aot.ir.tensor import Buffer
from aot.loops.memory import share_slots
from aot.manifest.model import Extern


def generate(plan: Plan, tier: Tier, externs: Mapping[str, Extern]) -> Unit:
    steps = [
        variants_of(step, plan, f"step{at}", tier) if isinstance(step, Kernel) else step
        for at, given in enumerate(plan.steps)
        for step in (
            [given] if isinstance(given, Kernel) else with_scalars_computed(given, f"call{at}")
        )
    ]
    frame = _frame_layout(plan, steps)
    functions: dict[str, str] = {}
    declarations, run = Writer(), Writer()

    def launch(kernel: Kernel, axes: Axes, thorough: bool) -> None:
        nest = make_nest(kernel, axes, tier, thorough)
        name = functions.setdefault(nest.function_body(frame), f"kernel{len(functions)}")
        sizes = f"{frame.index(nest.task_count)}, {frame.index(_nanoseconds(kernel, tier))}"
        run.line(f"if (uint32_t faults = parallel_for({name}, frame, {sizes})) return faults;")

    with run.block("uint32_t run([[maybe_unused]] const Frame& frame)"):
        for step in steps:
            if isinstance(step, ExternalCall):
                write_extern_call(declarations, run, step, externs, frame, tier)
                continue
            for at, variant in enumerate(step):
                condition = variant.condition
                test = "" if condition is TRUE else f"if ({frame.condition(condition)})"
                with run.block(("else " * bool(at) + test).strip()):
                    for kernel, axes in variant.kernels.items():
                        launch(kernel, axes, variant.thorough)
        run.line("return 0;")
    frame.write_workspace(declarations)
    kernels = [f"uint32_t {name}{body}" for body, name in functions.items()]
    header = "cpu/extern.h" if any(isinstance(x, ExternalCall) for x in steps) else "cpu/kernel.h"
    body = "\n".join([declarations.text(), *kernels, run.text()])
    return make_unit(tier.name, header, body, frame.constants)


def make_nest(kernel: Kernel, axes: Axes, tier: Tier, thorough: bool) -> Nest:
    return (RowNest if axes.vector in kernel.inner else ColumnNest)(kernel, axes, tier, thorough)


def _frame_layout(plan: Plan, steps: list[list[Variant] | ExternalCall]) -> FrameLayout:
    everything: list[Kernel | ExternalCall] = []
    planned = {buffer for slot in plan.slots for buffer in slot}
    needed_if: dict[Buffer, Expr] = {}
    for step in steps:
        if isinstance(step, ExternalCall):
            everything.append(step)
            continue
        for variant in step:
            everything += variant.kernels
            writes: list[Buffer] = [x for kernel in variant.kernels for x in kernel.writes]
            for buffer in (x for x in writes if x not in planned):
                needed_if[buffer] = needed_if.get(buffer, FALSE) | variant.condition
    return FrameLayout(plan.interface, share_slots(everything), needed_if)


def _nanoseconds(kernel: Kernel, tier: Tier) -> Index:
    """Roughly how long one thread takes."""
    points = points_in(kernel.outer) * kernel.most_inner_points
    return points * (total_cost(walk(kernel)) + 4) // (2 * tier.register_bytes)
