"""From plans to launch code and GPU images."""

import functools
import multiprocessing
import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path

import aot
from aot.cuda import images, repack
from aot.cuda.compile import PTX, Compiled, capability, compile_source, triton_version
from aot.cuda.defaults import default_schedules
from aot.cuda.emit import Launch
from aot.cuda.launcher import launcher
from aot.cuda.model import GpuCode, KernelReport, Request
from aot.cuda.routes import Route, Step
from aot.emit.cxx import Unit
from aot.ir.expr import FALSE
from aot.ir.kernel import Kernel
from aot.store.cache import Cache, digest
from aot.store.graphs import graph_digest


@dataclass(frozen=True)
class _Built:
    unit: Unit | None
    reports: tuple[KernelReport, ...]
    # By symbol.
    kernels: Mapping[str, Compiled]


def generate(
    requests: Sequence[Request],
    architectures: Sequence[str],
    cache: Path,
    tuning: Path | None = None,
    jobs: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> GpuCode:
    store, jobs = Cache(cache), jobs or len(os.sched_getaffinity(0))
    if not architectures:
        source, _ = images.catalog([], [], store, jobs)
        return GpuCode((None,) * len(requests), ((),) * len(requests), source, {}, {})
    targets = (*sorted(architectures, key=capability, reverse=True), PTX)
    drivers = {target: images.oldest_driver(target) for target in targets}
    tools = digest(_compiler_digest(), triton_version(), *targets)
    keys = [digest(tools, request.label, _plan_digest(request)) for request in requests]
    tasks: dict[str, Callable[[], _Built]] = {
        key: functools.partial(_build, request, targets, store)
        for key, request in zip(keys, requests, strict=True)
    }
    tasks[tools] = functools.partial(_build_copies, targets, store)
    built: dict[str, _Built] = {}
    for key, result in _results(tasks, store, jobs):
        built[key] = result
        if progress:
            progress(len(built), len(tasks))
    source, sizes = images.catalog([built[key].kernels for key in tasks], targets, store, jobs)
    units, reports = (built[key].unit for key in keys), (built[key].reports for key in keys)
    return GpuCode(tuple(units), tuple(reports), source, sizes, drivers)


def explain(request: Request) -> tuple[KernelReport, ...]:
    return _build(request, (), None).reports


def steps_of(request: Request) -> list[Step] | None:
    """None if the plan calls code that runs on the CPU alone."""
    kernels = [step for step in request.plan.steps if isinstance(step, Kernel)]
    if len(kernels) < len(request.plan.steps):
        return None
    return [Step(kernel, request.plan) for kernel in kernels]


def default_routes(step: Step) -> list[Route]:
    choices = [choice for choice in default_schedules(step) if choice[1] is not FALSE]
    routes = [step.route(*choice) for choice in choices]
    return [route for route in routes if route.condition is not FALSE]


def _build(request: Request, targets: Sequence[str], cache: Cache | None) -> _Built:
    if (steps := steps_of(request)) is None:
        return _Built(None, (), {})
    routes = [default_routes(step) for step in steps]
    reports, kernels = [], dict[str, Compiled]()
    for at, choices in enumerate(routes):
        for route in choices:
            for piece, launch in enumerate(route.launches):
                name = _kernel_name(request, at, route, piece)
                text = launch.source.text(name)
                reports.append(KernelReport(name, at, str(launch.schedule), "", text, {}))
                if cache:
                    compiled = compile_source(launch.source, name, targets, cache)
                    kernels.setdefault(_symbol(route, launch), compiled)
                    reports[-1] = replace(reports[-1], resources=compiled.resources)
    return _Built(launcher(request.plan, routes, _symbol), tuple(reports), kernels)


def _build_copies(targets: Sequence[str], cache: Cache) -> _Built:
    sources = {images.FLAT_COPY: repack.flat_copy(), images.TILED_COPY: repack.tiled_copy()}
    kernels = {name: compile_source(x, name, targets, cache) for name, x in sources.items()}
    return _Built(None, (), kernels)


def _kernel_name(request: Request, step: int, route: Route, piece: int) -> str:
    words = f"aot {request.label} {step} {route.schedule} {piece if route.schedule.split else ''}"
    return "_".join(re.findall(r"[A-Za-z0-9]+", words))


def _symbol(route: Route, launch: Launch) -> str:
    return f"aot_gpu_{digest(repr(launch.source), route.architecture or '')[:16]}"


def _plan_digest(request: Request) -> str:
    plan = request.plan
    pairs = sorted((written.name, read.name) for written, read in plan.may_alias)
    return graph_digest((plan.interface, plan.steps, plan.slots, plan.dense_ranks, pairs))


@functools.cache
def _compiler_digest() -> str:
    root = Path(aot.__file__).parent
    files = [x for stage in ("ir", "emit", "fuse", "cuda") for x in (root / stage).glob("*.py")]
    return digest(*(file.read_bytes() for file in sorted(files)))


def _results(
    tasks: Mapping[str, Callable[[], _Built]], cache: Cache, jobs: int
) -> Iterator[tuple[str, _Built]]:
    missing = []
    for key in tasks:
        if stored := cache.get(key):
            yield key, pickle.loads(stored)
        else:
            missing.append(key)
    if not missing:
        return
    # Forked workers inherit the tasks, whose graphs may be too deep to pickle.
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(min(jobs, len(missing)), context, _inherited.update, (tasks,))
    try:
        futures = {pool.submit(_run_inherited, key): key for key in missing}
        for future in as_completed(futures):
            cache.put(futures[future], pickle.dumps(future.result()))
            yield futures[future], future.result()
    finally:
        pool.shutdown(cancel_futures=True)


_inherited: dict[str, Callable[[], _Built]] = {}  # only ever filled in a worker


def _run_inherited(key: str) -> _Built:
    return _inherited[key]()
