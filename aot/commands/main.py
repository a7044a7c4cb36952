"""Compiles plain PyTorch functions into a wheel of CPU and GPU kernels."""

import argparse
import gc
from collections.abc import Sequence

from aot import __version__
from aot.commands import bench, build, check, explain, init, inspect, tune, verify
from aot.commands.common import reporting_mistakes
from aot.commands.workspace import workspace

_COMMANDS = (init, check, build, verify, tune, explain, inspect, bench)
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def collect_garbage_rarely() -> None:
    """At Python's default, an eighth of a build goes to walking torch's objects."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


def main(words: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="aot", description=__doc__)
    parser.add_argument("--version", action="version", version=f"aotwheel {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for command in _COMMANDS:
        name, summary = command.__name__.rpartition(".")[2], command.__doc__
        subparser = subparsers.add_parser(name, help=summary, description=summary)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(words)
    collect_garbage_rarely()
    with reporting_mistakes(), workspace():
        return int(arguments.run(arguments))
