"""What the commands share."""

import argparse
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from aot.driver.options import available_cpus
from aot.errors import AuthorError
from aot.manifest.load import load_project
from aot.manifest.model import Project
from aot.manifest.table import suggestion


@contextmanager
def reporting_mistakes() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise SystemExit(1) from None
    except (AuthorError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None


def add_project_arguments(parser: argparse.ArgumentParser, optional: bool = True) -> None:
    parser.add_argument(
        "project",
        metavar="PROJECT",
        type=Path,
        nargs="?" if optional else None,
        default=Path(),
        help="the folder with pyproject.toml",
    )
    parser.add_argument("--only", metavar="OP,OP", help="take these ops alone")
    parser.add_argument(
        "-j",
        "--jobs",
        metavar="N",
        type=_count,
        default=available_cpus(),
        help="processes to run at once (default: %(default)s)",
    )


def selected_project(arguments: argparse.Namespace) -> Project:
    project = load_project(arguments.project)
    if arguments.only is None:
        return project
    if not (names := arguments.only.replace(",", " ").split()):
        raise AuthorError("--only names no op", f"Choose from: {', '.join(project.ops)}.")
    return with_ops(project, names)


def with_ops(project: Project, names: Sequence[str]) -> Project:
    for name in names:
        if name not in project.ops:
            raise AuthorError(f"the project has no op `{name}`", suggestion(name, project.ops))
    return replace(project, ops={name: op for name, op in project.ops.items() if name in names})


def print_table(rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """The first columns are flush left, and the others flush right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (f"{cell:{'<' if at < left else '>'}{widths[at]}}" for at, cell in enumerate(row))
        print("  ".join(padded).rstrip())


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + "s" * (count != 1)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a count")
    return int(text)
