"""A plan as C++: a function for each distinct routine, and one that chooses and runs them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from aot.cpu.emit.externs import write_extern_call
from aot.cpu.emit.routine import Argument, Code, routine_code
from aot.cpu.schedule.base import THREADS, Schedule
from aot.cpu.scheduled import ScheduledKernel, scheduled_steps
from aot.cpu.target import Target
from aot.emit.control import within_loops
from aot.emit.cxx import FrameLayout, Unit, make_function, make_unit
from aot.emit.writer import Writer
from aot.ir.control.steps import Control
from aot.ir.expr import FALSE, TRUE, Expr
from aot.ir.index import Index, Size, Symbol, points_in
from aot.ir.kernel import ExternalCall, Kernel, Plan
from aot.ir.node import find
from aot.ir.reduce import Contract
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
    layers: Mapping[Size, int]
    sizes: Sequence[tuple[Size, Index]]
    tasks: Index
    nanoseconds: Index
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]


# The launches of each variant of a kernel, after the variant's condition.
_Choices = list[tuple[Expr, list[_Launch]]]


def generate(
    plan: Plan, targets: Sequence[Target], externs: Mapping[str, Extern]
) -> dict[str, Unit]:
    """By the targets' names."""
    compiled = functools.cache(_compiled)
    unit = functools.cache(lambda target: _unit(plan, target, externs, compiled))
    has_products = any(isinstance(x, Kernel) and find(Contract, x) for x in plan.steps)
    return {x.name: unit(x if has_products else x.without_amx) for x in targets}


def _unit(
    plan: Plan,
    target: Target,
    externs: Mapping[str, Extern],
    compiled: Callable[[Schedule], tuple[Routine, Code, Unit]],
) -> Unit:
    def launch(step: ScheduledKernel, schedule: Schedule) -> _Launch:
        routine, code, function = compiled(schedule)
        arguments = [step.actual(x) if isinstance(x, Buffer) else x for x in code.arguments]
        reads, writes = ([*map(step.actual, x)] for x in (routine.reads, routine.writes))
        tasks = points_in(routine.grid)
        return _Launch(
            function,
            arguments,
            step.layers,
            routine.sizes,
            tasks,
            schedule.nanoseconds,
            reads,
            writes,
        )

    steps: list[_Choices | ExternalCall | Control] = [
        [(x.condition, [launch(step, each) for each in x.schedules]) for x in step.variants]
        if isinstance(step, ScheduledKernel)
        else step
        for step in scheduled_steps(plan, target)
    ]
    frame = _frame_layout(plan, steps)
    declarations, run = Writer(), Writer()
    functions: dict[Unit, None] = {}
    step_names: dict[str, str] = {}
    with run.block("uint32_t run([[maybe_unused]] const Frame& frame)"):
        for step in within_loops(run, steps, frame):
            if isinstance(step, ExternalCall):
                write_extern_call(declarations, run, step, externs, frame, target.without_amx)
                continue
            functions |= dict.fromkeys(x.function for _, launches in step for x in launches)
            definition, operands = _step_function(step, frame)
            name = step_names.setdefault(definition, f"step{len(step_names)}")
            run.line(f"if (uint32_t faults = {name}({', '.join(operands)})) return faults;")
        run.line("return 0;")
    frame.write_workspace(declarations)
    has_externs = any(isinstance(step, ExternalCall) for step in steps)
    header = "cpu/include/extern.h" if has_externs else "runtime/frame.h"
    defined = (f"[[gnu::noinline]] uint32_t {name}{text}" for text, name in step_names.items())
    body = "\n".join([declarations.text(), *defined, run.text()])
    return make_unit(target.without_amx.name, header, body, frame.constants, functions)


def _compiled(schedule: Schedule) -> tuple[Routine, Code, Unit]:
    routine = schedule.lower()
    check_routine(routine)
    code = routine_code(routine)
    return routine, code, make_function(schedule.target.name, _HEADER, code.text)


def _step_function(step: _Choices, frame: FrameLayout) -> tuple[str, list[str]]:
    """Its parameters and body, and what to pass. Equal layers have the same text."""
    launches = [launch for _, choice in step for launch in choice]
    passed: dict[Argument, str] = {}
    for launch in launches:
        passed |= {x: frame.pointer(x) for x in launch.arguments if isinstance(x, Buffer)}
        passed.update((size, str(layer)) for size, layer in launch.layers.items())
    names = {x: f"operand{at}" for at, x in enumerate(passed)}
    typed = (
        f"{'void*' if isinstance(x, Buffer) else 'int64_t'} {name}" for x, name in names.items()
    )
    out = Writer()
    with out.block(f"({', '.join(['[[maybe_unused]] const Frame& frame', *typed])})"):
        for at, (condition, choice) in enumerate(step):
            test = "" if condition is TRUE else f"if ({frame.condition(condition)})"
            with out.block(("else " * bool(at) + test).strip()):
                for launch in choice:
                    _write_launch(out, launch, frame, names)
        out.line("return 0;")
    return out.text(), ["frame", *passed.values()]


def _write_launch(
    out: Writer, launch: _Launch, frame: FrameLayout, operands: Mapping[Argument, str]
) -> None:
    own: dict[Symbol, str] = {THREADS: "threads"}
    own.update((size, operands[size]) for size in launch.layers)

    def word(argument: Argument) -> str:
        if isinstance(argument, Symbol):
            return frame.index(argument + 0, own)
        return operands[argument] if isinstance(argument, Buffer) else frame.real(argument)

    with out.block() if launch.sizes else nullcontext():
        if launch.sizes:
            out.line("[[maybe_unused]] const int64_t threads = threads_for_call();")
        for size, index in launch.sizes:
            out.line(f"const int64_t size{len(own)} = maximum({frame.index(index, own)}, 1);")
            own[size] = f"size{len(own)}"
        amounts = (frame.index(x, own) for x in (launch.tasks, launch.nanoseconds))
        arguments = ", ".join([launch.function.symbol, *amounts, *map(word, launch.arguments)])
        out.line(f"if (uint32_t faults = launch({arguments})) return faults;")


def _frame_layout(plan: Plan, steps: Sequence[_Choices | ExternalCall | Control]) -> FrameLayout:
    """A temporary takes room only in calls that may write it."""
    users: list[UsesMemory] = []
    needed_if: dict[Buffer, Expr] = {}
    for step in steps:
        if isinstance(step, ExternalCall | Control):
            users.append(step)
            needed_if |= dict.fromkeys(step.writes, TRUE)
            continue
        users += (launch for _, launches in step for launch in launches)
        written = [{x for launch in launches for x in launch.writes} for _, launches in step]
        for buffer in set().union(*written):
            is_needed = FALSE
            for (condition, _), buffers in reversed([*zip(step, written, strict=True)]):
                is_needed = condition | is_needed if buffer in buffers else ~condition & is_needed
            needed_if[buffer] = needed_if.get(buffer, FALSE) | is_needed
    return FrameLayout(plan.interface, share_slots(users), needed_if)
