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
    with open_built(arguments.wheel) as (folder, record):
        from aot import pipeline

        verified = pipeline.verify_built(
            project, folder, record, Options(jobs=arguments.jobs), Progress()
        )
    print(f"Verified {counted(len(project.ops), 'op')} on {', '.join(verified)}")
    if others := [target for target in (*record["cpu"], *record["cuda"]) if target not in verified]:
        print(f"This machine cannot run {', '.join(others)}")
    return 0
