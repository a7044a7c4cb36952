"""Time the candidate schedules on this machine's GPU, and write aot-tuning.json."""

from __future__ import annotations

import argparse
import math
import time
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from aot.commands.common import add_project_arguments, counted, selected_project
from aot.driver.options import Options
from aot.driver.progress import Progress
from aot.errors import AuthorError
from aot.manifest.model import TUNING_FILE, Project
from aot.store.cache import Cache

if TYPE_CHECKING:
    from aot.cuda.model import Request
    from aot.trace.model import TracedOp, Variant

    Work = tuple[str, TracedOp, Variant, Request, Mapping[str, int]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_project_arguments(parser)
    parser.add_argument(
        "--budget",
        metavar="SECONDS",
        type=float,
        default=math.inf,
        help="start nothing new after this long; the largest cases go first",
    )


def run(arguments: argparse.Namespace) -> int:
    deadline = time.monotonic() + arguments.budget
    project, options = selected_project(arguments), Options(jobs=arguments.jobs)
    from aot.cuda.tune import tuning
    from aot.cuda.tune.device import Device, gpu_sizes
    from aot.cuda.tune.search import Case, Search
    from aot.driver.lower import load_function
    from aot.reference.check import Expected
    from aot.trace.samples import largest_argument, sample_arguments
    from aot.trace.sizes.conditions import is_met

    file = project.root / TUNING_FILE
    entries = tuning.read(file)
    work = sorted(_work(project, options), key=lambda x: -largest_argument(x[1].declaration, x[4]))
    if not work:
        raise AuthorError("there is nothing to tune", "Give the ops typical `sizes`.")
    architecture = _architecture(project)
    search = Search(architecture, Device(architecture), Cache(options.cache / "cuda"), options.jobs)
    gpu = gpu_sizes(architecture)
    work = [x for x in work if is_met(x[2].gpus, {**x[4], **gpu}) and search.can_run(x[3])]
    for done, (name, traced, variant, request, sizes) in enumerate(work):
        if time.monotonic() > deadline:
            print(f"The time is up, with {counted(len(work) - done, 'case')} left as they were.")
            break
        at = ", ".join(f"{key}={size}" for key, size in sizes.items())
        title = f"[{done + 1}/{len(work)}] {request.label} at {at}"
        try:
            samples = sample_arguments(traced, variant, sizes, "cuda")
            expected = Expected(traced, load_function(project, name), samples)
        except Exception as error:  # the author's code may raise anything
            print(f"{title}: left out, since eager fails on the GPU: {error}")
            continue
        outcomes = list(search.outcomes(Case(request, variant, {**sizes, **gpu}, expected)))
        entries = tuning.revised(
            entries, request.label, architecture, {x.key: x.entry for x in outcomes}
        )
        tuning.write(file, entries)
        before = sum(x.default_us for x in outcomes)
        after = sum(x.entry.tuned_us if x.entry else x.default_us for x in outcomes)
        change = f"-> {after:.1f} us" if any(x.entry for x in outcomes) else "us, the default stays"
        report = f"{before:.1f} {change}" if outcomes else "its kernels run jointly, in one way"
        print(f"{title}: {report}", flush=True)
        for schedule in (schedule for outcome in outcomes for schedule in outcome.wrong):
            print(f"  passed over, since it differs from eager: {schedule}")
    print(f"{file} holds {len(entries)} tuned {'kernel' if len(entries) == 1 else 'kernels'}.")
    return 0


def _work(project: Project, options: Options) -> Iterator[Work]:
    from aot import pipeline
    from aot.cuda.dispatches import runs_on_gpu
    from aot.cuda.model import Request
    from aot.driver.failures import FailedOpsError
    from aot.driver.lower import variant_label
    from aot.trace.samples import variant_sizes

    ops, failures = pipeline.lower_ops(project, [], options, Progress())
    if failures:
        raise FailedOpsError(failures)
    for name, op in ops.items():
        for variant, lowered in zip(op.traced.variants, op.variants, strict=True):
            label = variant_label(name, op.traced, variant)
            allows_tf32 = op.traced.declaration.precision == "tf32"
            request = Request(label, lowered.cuda_plan or lowered.plan, allows_tf32=allows_tf32)
            for wanted in op.traced.declaration.sizes if runs_on_gpu(request.plan) else ():
                sizes = variant_sizes(op.traced, variant, wanted)
                if sizes is not None and wanted.items() <= sizes.items():
                    yield name, op.traced, variant, request, sizes


def _architecture(project: Project) -> str:
    """The one whose cubins this machine's GPU runs."""
    import torch

    from aot.cuda.toolchain.compile import capability

    if not torch.cuda.is_available():
        way_out = f"Run it on a machine with one. Builds anywhere then read its {TUNING_FILE}."
        raise AuthorError("`aot tune` needs an NVIDIA GPU that torch can use", way_out)
    major, minor = torch.cuda.get_device_capability()
    usable = [x for x in project.cuda if 10 * major <= capability(x) <= 10 * major + minor]
    if not usable:
        cause = f"the project builds no cubins for this GPU, of capability {major}.{minor}"
        raise AuthorError(cause, f'Add "sm_{major}{minor}" to `cuda` under [tool.aot].')
    return max(usable, key=capability)
