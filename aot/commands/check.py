"""Read the manifest and trace every op; compile nothing."""

import argparse
import sys

from aot.commands.common import add_project_arguments, counted, selected_project
from aot.driver.failures import FailedOpsError
from aot.driver.options import Options
from aot.driver.progress import Progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_project_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    project = selected_project(arguments)
    from aot import pipeline
    from aot.driver.notes import notes_on

    ops, failures = pipeline.lower_ops(project, [], Options(jobs=arguments.jobs), Progress())
    width = max(map(len, project.ops))
    for name, op in ops.items():
        kernels = max(len(variant.plan.steps) for variant in op.variants)
        parts = [counted(len(op.variants), "variant"), counted(kernels, "kernel")]
        print(f"ok  {name:{width}}  {', '.join(parts + ['backward'] * bool(op.gradient))}")
    for name, op in ops.items():
        for note in notes_on(name, op.traced):
            print(f"note: {note}", file=sys.stderr)
    if failures:
        raise FailedOpsError(failures)
    return 0
