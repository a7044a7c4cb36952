"""A plan's steps with their schedules. Equal kernels are scheduled once."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from aot.cpu.emit.externs import with_scalars_computed
from aot.cpu.schedule.sorting import sort_variants
from aot.cpu.schedule.variants import Variant, variants_of
from aot.cpu.target import Target
from aot.ir.derived import rebound
from aot.ir.kernel import ExternalCall, Kernel, Plan, with_buffers
from aot.ir.sort import KeySort
from aot.ir.tensor import Buffer, Role


@dataclass(frozen=True)
class ScheduledKernel:
    # Its place in the plan.
    position: int
    # Over stand-ins for the temporaries and constants. A call takes the first that applies.
    variants: Sequence[Variant]
    stood_for: Mapping[Buffer, Buffer]

    def actual(self, buffer: Buffer) -> Buffer:
        """The plan's buffer. A temporary that a schedule has added is this step's alone."""
        if buffer.role is Role.TEMPORARY and buffer not in self.stood_for:
            name = f"step{self.position} {buffer.name}"
            return Buffer(buffer.dtype, buffer.shape, name, buffer.role, None)
        return rebound(buffer, self.stood_for)


def scheduled_steps(plan: Plan, target: Target) -> Iterator[ScheduledKernel | ExternalCall]:
    known: dict[Kernel, Sequence[Variant]] = {}
    for at, given in enumerate(plan.steps):
        if isinstance(given, ExternalCall) and isinstance(given.callee, KeySort):
            stand_ins = _stand_ins(given.reads)
            variants = sort_variants(given.callee, [stand_ins[x] for x in given.reads], target)
            yield ScheduledKernel(at, variants, {new: x for x, new in stand_ins.items()})
            continue
        parts = [given] if isinstance(given, Kernel) else with_scalars_computed(given, f"call{at}")
        for step in parts:
            if isinstance(step, ExternalCall):
                yield step
                continue
            stand_ins = _stand_ins([*step.reads, *step.writes])
            kernel = with_buffers(step, stand_ins)
            if kernel not in known:
                known[kernel] = variants_of(kernel, plan, target)
            yield ScheduledKernel(at, known[kernel], {new: x for x, new in stand_ins.items()})


def _stand_ins(buffers: Sequence[Buffer]) -> dict[Buffer, Buffer]:
    dense = (x for x in dict.fromkeys(buffers) if x.role in (Role.TEMPORARY, Role.CONSTANT))
    return {x: Buffer(x.dtype, x.shape, f"buffer{at}", x.role, None) for at, x in enumerate(dense)}
