"""Show an op's kernels, their schedules, the bytes that they move and their source."""

from __future__ import annotations

import argparse
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from aot.commands.common import counted, with_ops
from aot.driver.failures import FailedOpsError
from aot.driver.options import Options
from aot.driver.progress import Progress, size_text
from aot.errors import AuthorError
from aot.ir.control.steps import Control
from aot.ir.index import Index, as_index, product, total
from aot.ir.kernel import Kernel, Plan
from aot.ir.node import substitute
from aot.ir.printer import axes_text, control_text, index_text, kernel_text, program_text
from aot.ir.tensor import Buffer
from aot.loops.memory import share_slots
from aot.manifest.load import load_project
from aot.manifest.model import TUNING_FILE, Project
from aot.manifest.targets import CPU_TIERS

if TYPE_CHECKING:
    from aot.driver.lower import LoweredVariant


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("project", metavar="PROJECT", type=Path, help="the folder with pyproject.toml")
    add("op", metavar="OP")
    add("--variant", metavar="WORDS", help='those whose titles have these words, or "all"')
    add("--target", choices=(*CPU_TIERS, "cuda"), help="default: the best CPU tier, and cuda")
    add("--trace", action="store_true", help="show the traced program, before fusion")
    add("--loops", action="store_true", help="show each schedule's loop IR")
    add("--no-source", action="store_true", help="leave out the generated source")


def run(arguments: argparse.Namespace) -> int:
    name = arguments.op
    project = with_ops(load_project(arguments.project), [name])
    from aot import pipeline

    default = [project.cpu[-1], *(["cuda"] if project.cuda else [])]
    targets = [arguments.target] if arguments.target else default
    tiers = [target for target in targets if target != "cuda"]
    ops, failures = pipeline.lower_ops(project, tiers, Options(jobs=0), Progress(quiet=True))
    if failures:
        raise FailedOpsError(failures)
    variants = [(label, variant) for label, _, variant in ops[name].labelled(name)]
    labels = ", ".join(dict.fromkeys(label for label, _ in variants))
    words = set((arguments.variant or "").split()) - {"all"}
    chosen = [(label, variant) for label, variant in variants if words <= set(label.split())]
    programs = {id(x): traced.program for _, traced, x in ops[name].labelled(name)}
    if not chosen:
        raise AuthorError(f"no variant matches `{arguments.variant}`", f"There are: {labels}.")
    for label, variant in chosen if arguments.variant else chosen[:1]:
        if arguments.trace:
            print(program_text(programs[id(variant)]), end="\n\n")
        _explain_plan(label, variant.plan, next(iter(project.ops[name].sizes), {}))
        _explain_cpu(variant, arguments.loops, not arguments.no_source)
        if "cuda" in targets:
            _explain_gpu(label, variant, project, arguments)
    if len(variants) > 1 and not arguments.variant:
        print(f"Choose another with --variant: {labels}")
    return 0


def _explain_plan(label: str, plan: Plan, sizes: Mapping[str, int]) -> None:
    def amount(size: Index) -> str:
        known = {s: as_index(sizes[s.name]) for s in plan.interface.integers if s.name in sizes}
        value = substitute(size, known).constant
        exact = f"{index_text(size)} bytes"
        return exact if value is None or not size.free else f"{exact} ({size_text(value)})"

    def listing(buffers: list[Buffer]) -> str:
        names = ", ".join(buffer.name for buffer in buffers)
        return f"{names}: {amount(total(map(_bytes_of, buffers)))}" if buffers else "nothing"

    at = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    print(f"{label}: {counted(plan.kernel_count, 'kernel')}" + f"; amounts at {at}" * bool(at))
    for slot in share_slots(plan.steps):
        print("  workspace:", ", then ".join(listing([buffer]) for buffer in slot))
    for number, step in enumerate(plan.steps):
        if isinstance(step, Control):
            print(f"\n{control_text(step)}")
            continue
        print(f"\nKernel {number}" + ("" if isinstance(step, Kernel) else f": {step.callee}"))
        print(f"  reads {listing(step.reads)}\n  writes {listing(list(step.writes))}")
        if isinstance(step, Kernel):
            for index, loop in enumerate(step.passes):
                work = counted(
                    len(loop.reductions or loop.stores), "reduction" if loop.reductions else "store"
                )
                print(f"  pass {index}: {work} over {axes_text(loop.axes)}")
            print(textwrap.indent(kernel_text(step), "  "))
    print()


def _explain_cpu(variant: LoweredVariant, with_loops: bool, with_source: bool) -> None:
    from aot.cpu.scheduled import ScheduledKernel, scheduled_steps
    from aot.cpu.tiers import TIERS
    from aot.emit.listing import routine_text

    for tier, unit in variant.units.items():
        for step in scheduled_steps(variant.plan, TIERS[tier]):
            if not isinstance(step, ScheduledKernel):
                continue
            print(f"{tier}, kernel {step.position}:")
            for way in step.variants:
                print(f"  {way.name}:", "; then ".join(map(str, way.schedules)))
                for schedule in way.schedules if with_loops else ():
                    print(textwrap.indent(routine_text(schedule.lower()), "    "))
        source = "\n".join(part.source for part in unit.with_callees)
        print(textwrap.indent(source, "    ") if with_source else "")


def _explain_gpu(
    label: str, variant: LoweredVariant, project: Project, arguments: argparse.Namespace
) -> None:
    from aot.cuda.generate import explain
    from aot.cuda.model import Request

    allows_tf32 = project.ops[arguments.op].precision == "tf32"
    request = Request(label, variant.cuda_plan or variant.plan, allows_tf32=allows_tf32)
    for kernel in explain(request, project.root / TUNING_FILE, project.cuda):
        print(f"cuda, kernel {kernel.step}: {kernel.name}\n  {kernel.schedule}; {kernel.when}")
        if arguments.loops:
            print(textwrap.indent(kernel.loops, "    "))
        print("" if arguments.no_source else textwrap.indent(kernel.source, "    "))


def _bytes_of(buffer: Buffer) -> Index:
    return product(buffer.shape) * buffer.dtype.itemsize
