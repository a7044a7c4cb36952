"""Check a built wheel against eager PyTorch, on every target that this machine can run."""

import argparse
from pathlib import Path

from aot.commands.common import add_project_arguments, counted, selected_project
from aot.driver.options import Options
from aot.driver.progress import Progress
from aot.link.built import open_built


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_project_arguments(parser, optional=False)
    parser.add_argument("wheel", metavar="WHEEL", type=Path, help="a wheel, or a package folder")


def run(arguments: argparse.Namespace) -> int:
    project = selected_project(arguments)
    options, progress = Options(jobs=arguments.jobs), Progress()
    with open_built(arguments.wheel) as (folder, record):
        from aot import pipeline
        from aot.driver.verify import verify_on_cpu, verify_on_gpu

        ops = pipeline.trace_built(project, record, options, progress)
        verified = verify_on_cpu(project, ops, folder, options, progress, fingerprints={})
        verified += verify_on_gpu(project, ops, folder, record, progress)
    print(f"Verified {counted(len(ops), 'op')} on {', '.join(verified)}")
    if missing := [name for name in project.ops if name not in ops]:
        print(f"Not in the wheel: {', '.join(missing)}")
    if others := [target for target in (*record["cpu"], *record["cuda"]) if target not in verified]:
        print(f"Not run on this machine: {', '.join(others)}")
    return 0
