"""A plan as C++: a function for each distinct routine, and one that chooses and runs them."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from aot.cpu.emit.externs import write_extern_call
from aot.cpu.emit.routine import Argument, Code, routine_code
from aot.cpu.schedule.base import Schedule
from aot.cpu.scheduled import ScheduledKernel, scheduled_steps
from aot.cpu.target import Target
from aot.emit.cxx import FrameLayout, Unit, make_function, make_unit
from aot.emit.writer import Writer
from aot.ir.expr import FALSE, TRUE, Expr
from aot.ir.index import Index, Symbol, points_in
from aot.ir.kernel import ExternalCall, Plan
from aot.ir.tensor import Buffer
from aot.loops.check import check_routine
from aot.loops.memory import UsesMemory, share_slots
from aot.loops.statements import Routine
from aot.manifest.model import Extern

_HEADER = "cpu/include/kernel.h"


@dataclass(frozen=True)
class _Launch:
    function: Unit
    arguments: Sequence[Argument]
    tasks: Index
    nanoseconds: Index
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]


# The launches of each variant of a kernel, after the variant's condition.
_Choices = list[tuple[Expr, list[_Launch]]]


def generate(plan: Plan, target: Target, externs: Mapping[str, Extern]) -> Unit:
    compiled = functools.cache(_compiled)

    def launch(step: ScheduledKernel, schedule: Schedule) -> _Launch:
        routine, code, function = compiled(schedule)
        arguments = [step.actual(x) if isinstance(x, Buffer) else x for x in code.arguments]
        reads, writes = ([*map(step.actual, x)] for x in (routine.reads, routine.writes))
        tasks = points_in(routine.grid)
        return _Launch(function, arguments, tasks, schedule.nanoseconds, reads, writes)

    steps: list[_Choices | ExternalCall] = [
        [(x.condition, [launch(step, each) for each in x.schedules]) for x in step.variants]
        if isinstance(step, ScheduledKernel)
        else step
        for step in scheduled_steps(plan, target)
    ]
    frame = _frame_layout(plan, steps)
    declarations, run = Writer(), Writer()
    functions: dict[Unit, None] = {}
    with run.block("uint32_t run([[maybe_unused]] const Frame& frame)"):
        for step in steps:
            if isinstance(step, ExternalCall):
                write_extern_call(declarations, run, step, externs, frame, target)
                continue
            for at, (condition, launches) in enumerate(step):
                test = "" if condition is TRUE else f"if ({frame.condition(condition)})"
                with run.block(("else " * bool(at) + test).strip()):
                    for each in launches:
                        functions[each.function] = None
                        run.line(f"if (uint32_t faults = {_call(each, frame)}) return faults;")
        run.line("return 0;")
    frame.write_workspace(declarations)
    has_externs = any(isinstance(step, ExternalCall) for step in steps)
    header = "cpu/include/extern.h" if has_externs else "runtime/frame.h"
    body = "\n".join([declarations.text(), run.text()])
    return make_unit(target.name, header, body, frame.constants, functions)


def _compiled(schedule: Schedule) -> tuple[Routine, Code, Unit]:
    routine = schedule.lower()
    check_routine(routine)
    code = routine_code(routine)
    return routine, code, make_function(schedule.target.name, _HEADER, code.text)


def _call(launch: _Launch, frame: FrameLayout) -> str:
    def word(argument: Argument) -> str:
        if isinstance(argument, Buffer):
            return frame.pointer(argument)
        return frame.index(argument + 0) if isinstance(argument, Symbol) else frame.real(argument)

    sizes = f"{frame.index(launch.tasks)}, {frame.index(launch.nanoseconds)}"
    return f"launch({', '.join([launch.function.symbol, sizes, *map(word, launch.arguments)])})"


def _frame_layout(plan: Plan, steps: Sequence[_Choices | ExternalCall]) -> FrameLayout:
    users: list[UsesMemory] = []
    planned = {buffer for step in plan.steps for buffer in step.writes}
    needed_if: dict[Buffer, Expr] = {}
    for step in steps:
        if isinstance(step, ExternalCall):
            users.append(step)
            continue
        for condition, launches in step:
            users += launches
            for buffer in (x for each in launches for x in each.writes if x not in planned):
                needed_if[buffer] = needed_if.get(buffer, FALSE) | condition
    return FrameLayout(plan.interface, share_slots(users), needed_if)
