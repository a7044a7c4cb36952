"""Time the ops beside eager PyTorch, torch.compile and a plain copy."""

from __future__ import annotations

import argparse
import importlib.util
import json
import platform
import re
import statistics
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aot.commands.common import add_project_arguments, counted, selected_project
from aot.driver.options import Options
from aot.driver.progress import Progress
from aot.errors import AuthorError
from aot.link.built import open_built
from aot.manifest.model import Project

if TYPE_CHECKING:
    from aot.driver.bench import Measurement
    from aot.trace.model import TracedOp

_FORMAT = 1
_CHART_SUFFIXES = (".png", ".svg", ".pdf")
_CONTENDERS = ("copy", "eager", "inductor", "ours")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_project_arguments(parser)
    add = parser.add_argument
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--wheel", metavar="WHEEL", type=Path, help="time this build, and make no new one")
    add("--threads", metavar="N", type=int, help="for every contender (default: torch's)")
    add("--plot", metavar="FILE", type=Path, help="draw a chart: .png, .svg or .pdf")
    add("--json", metavar="FILE", type=Path, help="write the figures")


def run(arguments: argparse.Namespace) -> int:
    project, device = selected_project(arguments), arguments.device
    if arguments.plot and not importlib.util.find_spec("matplotlib"):
        raise AuthorError("--plot needs matplotlib", "Run `pip install matplotlib`.")
    if arguments.plot and arguments.plot.suffix.lower() not in _CHART_SUFFIXES:
        raise AuthorError(f"cannot draw {arguments.plot}", f"Use {', '.join(_CHART_SUFFIXES)}.")
    for file in filter(None, (arguments.plot, arguments.json)):
        file.parent.mkdir(parents=True, exist_ok=True)
    import torch

    from aot.driver import bench, timing
    from aot.driver.verify import import_package

    measurements = []
    with _built(project, arguments) as (folder, record, ops):
        if device == "cuda" and not (record["cuda"] and torch.cuda.is_available()):
            raise AuthorError("--device cuda needs a GPU that torch can use, and a build for it")
        package = import_package(folder)
        torch.set_num_threads(max(arguments.threads or torch.get_num_threads(), 1))
        timing.keep_freed_memory()
        print(machine := _machine(device, package.runtime.info()["cpu"]))
        print(_row("microseconds", *_CONTENDERS, "speed-up"))
        for name, op in ops.items():
            if device == "cuda" and not record["ops"][name]["gpu"]:
                print(_row(name) + " not timed, as it has no GPU code")
                continue
            for each in bench.measure_op(project, op, package, device):
                if isinstance(each, bench.Skipped):
                    print(_row(each.case) + f" not timed, as {each.reason}", flush=True)
                    continue
                measurements.append(each)
                times = (_time_text(getattr(each, contender)) for contender in _CONTENDERS)
                print(_row(each.case, *times, f"{each.speed_up:.2f}"), flush=True)
    if not measurements:
        raise AuthorError(f"no op runs on {device} at the manifest's `sizes`")
    print(summary := _summary(measurements))
    if arguments.json:
        cases = [asdict(each) for each in measurements]
        figures = {"format": _FORMAT, "machine": machine, "cases": cases}
        arguments.json.write_text(json.dumps(figures, indent=1) + "\n")
    if arguments.plot:
        _plot(measurements, f"{machine}\n{summary}", arguments.plot)
    return 0


@contextmanager
def _built(
    project: Project, arguments: argparse.Namespace
) -> Iterator[tuple[Path, Mapping[str, Any], Mapping[str, TracedOp]]]:
    from aot import pipeline

    options, progress = Options(jobs=arguments.jobs), Progress()
    if arguments.wheel:
        with open_built(arguments.wheel) as (folder, record):
            yield folder, record, pipeline.trace_built(project, record, options, progress)
    else:
        unused: dict[str, Any] = (
            {"cuda": ()} if arguments.device == "cpu" else {"cpu": ("baseline",)}
        )
        with pipeline.build(replace(project, **unused), options, progress) as built:
            yield built.folder, built.record, {name: op.traced for name, op in built.ops.items()}


def _machine(device: str, tier: str) -> str:
    import torch

    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    threads = counted(torch.get_num_threads(), "thread")
    return (
        f"{model[1] if model else platform.machine()}, {tier}, {threads}, torch {torch.__version__}"
    )


def _row(title: str, *cells: str) -> str:
    return f"{title:36}" + "".join(f"{cell:>10}" for cell in cells)


def _time_text(microseconds: float | None) -> str:
    return "failed" if microseconds is None else f"{microseconds:.{int(microseconds < 100)}f}"


def _summary(measurements: Sequence[Measurement]) -> str:
    gains = [each.speed_up for each in measurements]
    copies = statistics.geometric_mean(each.ours / each.copy for each in measurements)
    return (
        f"{counted(len(gains), 'case')}; speed-up on the better peer: geomean"
        f" {statistics.geometric_mean(gains):.2f}, worst {min(gains):.2f}; {copies:.2f}x a copy"
    )


def _plot(measurements: Sequence[Measurement], title: str, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.6 + 0.21 * len(measurements)), layout="constrained")
    axes, rows = figure.subplots(), range(len(measurements))
    axes.axvline(1, color="black", linewidth=0.8)
    for contender, label, marker, color in (
        ("eager", "eager", "s", "#999999"),
        ("inductor", "torch.compile", "^", "#e69f00"),
        ("ours", "aotwheel", "o", "#0072b2"),
    ):
        ratios = [(getattr(each, contender) or float("nan")) / each.copy for each in measurements]
        axes.plot(ratios, rows, marker, color=color, label=label)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.3g}")
    axes.set_xlabel("time, in plain copies of the same bytes (less is better)")
    axes.set_yticks(rows, [each.case for each in measurements], fontsize=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.grid(color="#eeeeee")
    figure.suptitle(title, fontsize=10)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(file, dpi=110)
