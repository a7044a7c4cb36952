"""Read the manifest and trace every op; compile nothing."""

import argparse
import sys

from aot.commands.common import add_project_arguments, counted, selected_project
from aot.driver.failures import FailedOpsError
from aot.driver.options import Options
from aot.driver.progress import Progress
from aot.link.own_extensions import BACKEND, backend_of
from aot.link.wheel import check_metadata


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_project_arguments(parser)
    parser.add_argument(
        "--format",
        choices=("wheel", "package", "c"),
        help="what will be built (default: a wheel, or a package under another backend)",
    )


def run(arguments: argparse.Namespace) -> int:
    project = selected_project(arguments)
    usual = "wheel" if backend_of(project) in (BACKEND, None) else "package"
    notes = check_metadata(project) if (arguments.format or usual) == "wheel" else []
    from aot import pipeline
    from aot.driver.dry_run import late_failures
    from aot.driver.notes import notes_on

    options = Options(jobs=arguments.jobs)
    ops, failures = pipeline.lower_ops(project, [], options, Progress())
    failures |= late_failures(project, ops, options)
    width = max(map(len, project.ops))
    for name, op in ops.items():
        if name in failures:
            continue
        kernels = max(variant.plan.kernel_count for variant in op.variants)
        parts = [counted(len(op.variants), "variant"), counted(kernels, "kernel")]
        print(f"ok  {name:{width}}  {', '.join(parts + ['backward'] * bool(op.gradient))}")
        notes += notes_on(project, name, op.traced)
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    if failures:
        raise FailedOpsError(failures)
    return 0
