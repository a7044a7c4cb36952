"""From plans to launch code and GPU images."""

import functools
import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import aot
from aot.cuda import images, repack
from aot.cuda import tuning as tuning_file
from aot.cuda.compile import PTX, Compiled, capability, compile_source, triton_version
from aot.cuda.defaults import default_schedules, relieved
from aot.cuda.emit import Launch
from aot.cuda.launcher import launcher
from aot.cuda.model import GpuCode, KernelReport, Request
from aot.cuda.routes import Route, Step
from aot.cuda.tuning import Entry
from aot.cuda.workers import in_workers
from aot.emit.cxx import Unit
from aot.ir.expr import FALSE
from aot.ir.kernel import Kernel
from aot.store.cache import Cache, digest
from aot.store.graphs import graph_digest

# A math function's rare path spills a little.
_TOLERATED_SPILL_BYTES = 64


@dataclass(frozen=True)
class _Built:
    unit: Unit | None
    reports: tuple[KernelReport, ...]
    # By symbol.
    kernels: Mapping[str, Compiled]
    tuned: tuple[Entry, ...] = ()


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
    entries = [x for x in tuning_file.read(tuning) if x.architecture in architectures]
    tools = digest(_compiler_digest(), triton_version(), *targets)
    keys: list[str] = []
    tasks: dict[str, Callable[[], _Built]] = {}
    for request in requests:
        own = [entry for entry in entries if entry.op == request.label]
        keys.append(digest(tools, request.label, _plan_digest(request), repr(own)))
        tasks[keys[-1]] = functools.partial(_build, request, own, targets, store)
    tasks[tools] = functools.partial(_build_copies, targets, store)
    built: dict[str, _Built] = {}
    for key, result in _results(tasks, store, jobs):
        built[key] = result
        if progress:
            progress(len(built), len(tasks))
    source, sizes = images.catalog([built[key].kernels for key in tasks], targets, store, jobs)
    units, reports = (built[key].unit for key in keys), (built[key].reports for key in keys)
    used = {entry for result in built.values() for entry in result.tuned}
    ops = {request.label.split()[0] for request in requests}
    stale = dict.fromkeys(x.op for x in entries if x not in used and x.op.split()[0] in ops)
    notes = [
        f"{op} has changed since it was tuned, so it gets the defaults. Run `aot tune`."
        for op in stale
    ]
    return GpuCode(tuple(units), tuple(reports), source, sizes, drivers, tuple(notes))


def explain(request: Request, tuning: Path | None = None) -> tuple[KernelReport, ...]:
    """The kernels, short of compiling them. The assembler's reports may yet change some."""
    entries = [entry for entry in tuning_file.read(tuning) if entry.op == request.label]
    return tuple(
        report
        for at, step in enumerate(steps_of(request) or ())
        for route in (*_tuned_routes(step, entries).values(), *default_routes(step))
        for report in _reports(request, at, route)
    )


def steps_of(request: Request) -> list[Step] | None:
    """None if the plan calls code that runs on the CPU alone."""
    kernels = [step for step in request.plan.steps if isinstance(step, Kernel)]
    if len(kernels) < len(request.plan.steps):
        return None
    return [Step(kernel, request.plan) for kernel in kernels]


def default_routes(step: Step) -> list[Route]:
    choices = dict.fromkeys(choice for choice in default_schedules(step) if choice[1] is not FALSE)
    routes = [step.route(*choice) for choice in choices]
    return [route for route in routes if route.condition is not FALSE]


def _tuned_routes(step: Step, entries: Sequence[Entry]) -> dict[Entry, Route]:
    return {
        entry: replace(
            step.route(entry.schedule, tuning_file.near(step, entry)),
            architecture=entry.architecture,
        )
        for entry in entries
        if tuning_file.applies(entry, step)
    }


def unspilled(
    step: Step, route: Route, compile_route: Callable[[Route], Sequence[Compiled]]
) -> Route | None:
    """The route, or one for the same calls that spills less. A resident one may go altogether."""

    def spilled(candidate: Route) -> int:
        kernels = compile_route(candidate)
        return max(usage.spill_bytes for kernel in kernels for usage in kernel.resources.values())

    best, least = route, spilled(route)
    for schedule in relieved(route.schedule):
        if least <= _TOLERATED_SPILL_BYTES:
            break
        other = step.route(schedule, route.when)
        if (spill := spilled(other)) < least:
            best, least = other, spill
    return None if least > _TOLERATED_SPILL_BYTES and route.schedule.resident else best


def _build(
    request: Request, entries: Sequence[Entry], targets: Sequence[str], cache: Cache
) -> _Built:
    if (steps := steps_of(request)) is None:
        return _Built(None, (), {})

    def compile_route(at: int, route: Route) -> list[Compiled]:
        wanted = [route.architecture] if route.architecture else targets
        return [
            compile_source(launch.source, _kernel_name(request, at, route, piece), wanted, cache)
            for piece, launch in enumerate(route.launches)
        ]

    routes, reports, used = [], list[KernelReport](), list[Entry]()
    kernels: dict[str, Compiled] = {}
    for at, step in enumerate(steps):
        tuned = _tuned_routes(step, entries)
        used += tuned
        compile_here = functools.partial(compile_route, at)
        defaults = (unspilled(step, route, compile_here) for route in default_routes(step))
        routes.append([*tuned.values(), *filter(None, defaults)])
        for route in routes[-1]:
            parts = zip(
                route.launches, _reports(request, at, route), compile_here(route), strict=True
            )
            for launch, report, compiled in parts:
                kernels.setdefault(_symbol(route, launch), compiled)
                reports.append(replace(report, resources=compiled.resources))
    return _Built(launcher(request.plan, routes, _symbol), tuple(reports), kernels, tuple(used))


def _reports(request: Request, step: int, route: Route) -> Iterator[KernelReport]:
    for piece, launch in enumerate(route.launches):
        name = _kernel_name(request, step, route, piece)
        yield KernelReport(
            name, step, str(launch.schedule), route.describe(), launch.source.text(name), {}
        )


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
    for at, result in in_workers([tasks[key] for key in missing], jobs):
        cache.put(missing[at], pickle.dumps(result))
        yield missing[at], result
