"""Build a project's wheel, and check it against eager PyTorch."""

from __future__ import annotations

import argparse
import platform
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from aot.commands.common import add_project_arguments, counted, print_table, selected_project
from aot.driver.checked import rows_on_check
from aot.driver.failures import FailedOpsError
from aot.driver.options import Options
from aot.driver.progress import Progress, size_text
from aot.link import wheel
from aot.link.folder import check_destination, publish
from aot.link.notices import NOTICES_FILE
from aot.link.platform_tag import binaries_in, foreign_needs
from aot.link.toolchain import MACHINES, find_toolchain
from aot.manifest.model import Project
from aot.manifest.targets import parse_cpu, parse_cuda
from aot.runtime.sources import INCLUDE_FOLDER, LIBRARY_FOLDER

if TYPE_CHECKING:
    from aot.pipeline import Build


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_project_arguments(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="DIR", type=Path, default=Path("wheels"), help="default: wheels")
    add("--cpu", metavar="LIST", help="CPU tiers, in place of the manifest's")
    add("--cuda", metavar="LIST", help="GPU architectures, or none, in place of the manifest's")
    add("--no-verify", action="store_true", help="skip the check against eager")
    add("--keep-going", action="store_true", help="leave out the ops that fail, and exit 1")
    add(
        "--format",
        choices=("wheel", "package", "c"),
        default="wheel",
        help="package: the importable folder; c: lib/ and include/",
    )
    add("--machine", choices=MACHINES, help="cross-compile, with --format c")


def run(arguments: argparse.Namespace) -> int:
    return 0 if build(arguments)[1] else 1


def build(arguments: argparse.Namespace) -> tuple[Path, bool]:
    """What was written, and whether it holds every op that was asked for."""
    start = time.monotonic()
    project = selected_project(arguments)
    if arguments.cpu is not None:
        project = replace(project, cpu=parse_cpu(arguments.cpu))
    if arguments.cuda is not None:
        project = replace(project, cuda=parse_cuda(arguments.cuda))
    check_destination(arguments.output, project.module if arguments.format == "package" else None)
    if arguments.format not in ("package", "c"):
        for note in wheel.check_metadata(project):
            print(f"note: {note}", file=sys.stderr)
    verify = not arguments.no_verify and arguments.machine in (None, platform.machine())
    options = Options(
        verify=verify,
        keep_going=arguments.keep_going,
        python=verify or arguments.format != "c",
        jobs=arguments.jobs,
        machine=arguments.machine,
    )
    find_toolchain(options.compiler, options.machine)  # to fail before torch's slow import
    from aot import pipeline

    with pipeline.build(project, options, Progress()) as built:
        path = _write(project, built, arguments)
        _summarize(built, path, time.monotonic() - start)
    return path, not built.failures


def _write(project: Project, built: Build, arguments: argparse.Namespace) -> Path:
    folder: Path = arguments.output.absolute()
    machine, partial = built.record["machine"], bool(built.failures or arguments.only)
    match arguments.format:
        case "wheel":
            return wheel.make_wheel(project, built.folder, machine, partial, folder)
        case "editable":
            return wheel.make_editable_wheel(project, built.folder, machine, partial, folder)
        case "package":
            publish(built.folder, place := folder.joinpath(*project.module.split(".")))
            return place
    (library,) = (built.folder / LIBRARY_FOLDER).glob("*.so")
    for file in (*(built.folder / INCLUDE_FOLDER).rglob("*.h"), *library.parent.iterdir()):
        publish(file, folder / file.relative_to(built.folder))
    publish(built.folder / NOTICES_FILE, folder / "share" / "doc" / project.name / NOTICES_FILE)
    return folder / LIBRARY_FOLDER / library.name


def _summarize(built: Build, path: Path, seconds: float) -> None:
    notes = list(built.notes)
    whole = path if path.suffix == ".whl" else built.folder
    if foreign := foreign_needs(binaries_in(whole, built.record["machine"])):
        way_out = "`auditwheel repair` bundles libraries"
        notes.append(f"no manylinux tag promises {', '.join(foreign)}; {way_out}")
    for note in notes:
        print(f"note: {note}", file=sys.stderr)
    if built.failures:
        print(f"error: {FailedOpsError(built.failures)}\n", file=sys.stderr)
    ops, targets = built.record["ops"], [*built.record["cpu"], *built.record["cuda"]]
    variants = counted(sum(len(op["variants"]) for op in ops.values()), "variant")
    files = [file for file in (path, *path.rglob("*")) if file.is_file()]
    rows = [
        ("ops", f"{len(ops)}, in {variants}"),
        ("left out", ", ".join(built.failures)),
        ("targets", ", ".join(targets)),
        ("size", size_text(sum(file.stat().st_size for file in files))),
        *rows_on_check(built.record, built.record["check"]),
    ]
    print(f"Built {path} in {seconds:.0f} s")
    print_table([(f"  {title}", text) for title, text in rows if text], left=2)
