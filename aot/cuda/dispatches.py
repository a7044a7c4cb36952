"""A plan's steps, as the GPU takes them."""

from collections.abc import Iterator

from aot.cuda.authored import AuthoredDispatch
from aot.cuda.fused import FusedDispatch
from aot.cuda.joint import joint_at
from aot.cuda.routes import ControlDispatch, Dispatch
from aot.cuda.sorting.dispatch import SortDispatch
from aot.ir.control.steps import Control
from aot.ir.expr import load
from aot.ir.kernel import ExternalCall, Kernel, Plan, filling
from aot.ir.launch import TritonLaunch
from aot.ir.sort import KeySort
from aot.ir.tensor import Buffer, make_axes, positions


def runs_on_gpu(plan: Plan) -> bool:
    """Not if it calls the author's C++."""
    calls = (step for step in plan.steps if isinstance(step, ExternalCall))
    return all(isinstance(call.callee, TritonLaunch | KeySort) for call in calls)


def dispatches_of(plan: Plan) -> Iterator[Dispatch]:
    for position, step in enumerate(plan.steps):
        if isinstance(step, Kernel):
            if joint := joint_at(plan, position):
                yield joint
            yield FusedDispatch(position, step, plan)
            continue
        if isinstance(step, Control):
            yield ControlDispatch(position, step)
            continue
        if isinstance(step.callee, KeySort):
            yield SortDispatch(position, step, step.callee)
            continue
        assert isinstance(step.callee, TritonLaunch)
        for output, operand in zip(step.writes, step.callee.initial, strict=True):
            if operand is not None and step.reads[operand] is not output:
                yield FusedDispatch(position, _copy(step.reads[operand], output), plan)
        yield AuthoredDispatch(position, step, step.callee)


def _copy(source: Buffer, target: Buffer) -> Kernel:
    axes = make_axes("o", target.shape)
    index = positions(axes)
    return Kernel(axes, (filling(target, (), index, load(source, index)),))
