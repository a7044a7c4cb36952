"""From plans to launch code and GPU images."""

import functools
import itertools
import os
import pickle
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import aot
from aot.cuda import repack
from aot.cuda.authored import AuthoredDispatch
from aot.cuda.dispatches import dispatches_of, runs_on_gpu
from aot.cuda.launcher import launcher
from aot.cuda.layers import Layers
from aot.cuda.model import GpuCode, KernelReport, Request, Spare
from aot.cuda.routes import Dispatch, Launch, Route, Wanted, with_descriptor_memory
from aot.cuda.toolchain import early_start, images
from aot.cuda.toolchain.compile import PTX, Compiled, Compiler, capability, triton_version
from aot.cuda.toolchain.workers import in_workers
from aot.cuda.tune import tuning as tuning_file
from aot.cuda.tune.tuning import Entry
from aot.emit.cxx import Unit
from aot.emit.listing import routine_text
from aot.errors import AuthorError
from aot.processes import Advance, unreported
from aot.store.cache import Cache, digest, digest_of_modules
from aot.store.graphs import graph_digest


@dataclass(frozen=True)
class _Built:
    unit: Unit | None
    reports: tuple[KernelReport, ...]
    # By symbol.
    kernels: Mapping[str, Compiled]
    tuned: tuple[Entry, ...] = ()
    # By target, where some kernel of the author's does not compile.
    refusals: Mapping[str, AuthorError] = field(default_factory=dict)


# Builds the default routes that are wanted, and all the others.
_Task = Callable[[Wanted], _Built]


def generate(
    requests: Sequence[Request],
    architectures: Sequence[str],
    cache: Path,
    tuning: Path | None = None,
    jobs: int | None = None,
    progress: Advance = unreported,
) -> GpuCode:
    store, jobs = Cache(cache), jobs or len(os.sched_getaffinity(0))
    if not architectures:
        source, _ = images.catalog([], [], store, jobs)
        return GpuCode((None,) * len(requests), ((),) * len(requests), source, {}, {})
    targets = (*sorted(architectures, key=capability, reverse=True), PTX)
    drivers = {target: images.oldest_driver(target) for target in targets}
    entries = [x for x in tuning_file.read(tuning) if x.architecture in architectures]
    tools = digest(_compiler_digest(), triton_version(), *targets)
    tasks: dict[str, _Task] = {}
    labels: dict[str, str] = {}
    built: dict[str, _Built] = {}

    def add(request: Request) -> str:
        own = [entry for entry in entries if entry.op == request.label]
        key = digest(tools, request.label, _plan_digest(request), repr(own), *request.unreached)
        tasks[key] = functools.partial(_build, request, own, Compiler(targets, store))
        labels[key] = request.label
        return key

    def report() -> None:
        pending = [label for key, label in labels.items() if key not in built]
        progress(len(built), len(tasks), pending[:jobs])

    def build_the_rest() -> None:
        report()
        for key, result in _results({x: tasks[x] for x in tasks if x not in built}, store, jobs):
            built[key] = result
            report()

    keys = [add(request) for request in requests]
    tasks[tools] = functools.partial(_build_copies, Compiler(targets, store))
    build_the_rest()
    refused = [(request, built[key].refusals) for request, key in zip(requests, keys, strict=True)]
    _check_some_gpu_runs(refused, targets)
    spare_keys = {
        at: add(Request(request.label, request.spare, allows_tf32=request.allows_tf32))
        for at, request in enumerate(requests)
        if request.spare and PTX in built[keys[at]].refusals
    }
    if spare_keys:
        build_the_rest()
    source, sizes = images.catalog([built[key].kernels for key in tasks], targets, store, jobs)
    units, reports = (built[key].unit for key in keys), [built[key].reports for key in keys]
    spares = {}
    for at, key in spare_keys.items():
        others = (x for x in architectures if x not in built[keys[at]].refusals)
        spares[at] = Spare(built[key].unit, tuple(map(capability, others)))
        reports[at] += built[key].reports
    used = {entry for result in built.values() for entry in result.tuned}
    ops = {request.label.split()[0] for request in requests}
    stale = dict.fromkeys(x.op for x in entries if x not in used and x.op.split()[0] in ops)
    notes = [
        f"{op} has changed since it was tuned, so it gets the defaults. Run `aot tune`."
        for op in stale
    ]
    notes += dict.fromkeys(note for pair in refused for note in _notes(*pair))
    return GpuCode(tuple(units), tuple(reports), source, sizes, drivers, tuple(notes), spares)


def explain(
    request: Request, tuning: Path | None = None, architectures: Sequence[str] = ()
) -> tuple[KernelReport, ...]:
    """The kernels, short of compiling them. The assembler's reports may yet change some."""
    entries = [entry for entry in tuning_file.read(tuning) if entry.op == request.label]
    return _build(request, entries, Compiler([*architectures, PTX])).reports


def _build(
    request: Request, entries: Sequence[Entry], compiler: Compiler, wanted: Wanted = bool
) -> _Built:
    if not runs_on_gpu(request.plan):
        return _Built(None, (), {})
    routes, reports, used = [], list[KernelReport](), list[Entry]()
    kernels: dict[str, Compiled] = {}
    dispatches = list(dispatches_of(request.plan, request.allows_tf32))
    reached = [target for target in compiler.targets if target not in request.unreached]
    refusals = _refusals(dispatches, replace(compiler, targets=reached))
    able = replace(compiler, targets=[x for x in reached if x not in refusals])
    layers = Layers(request.plan, request.allows_tf32, compiler, wanted)
    for dispatch in dispatches:
        is_authored = isinstance(dispatch, AuthoredDispatch)
        applying = [entry for entry in entries if tuning_file.applies(entry, dispatch)]
        usable = (x for x in applying if not (is_authored and x.architecture in refusals))
        tuned = [route for entry in usable for route in tuning_file.routes(entry, dispatch)]
        used += applying
        if is_authored:
            own = [*tuned, *dispatch.default_routes(able, wanted)]
            routes.append([with_descriptor_memory(route, compiler) for route in own])
        else:
            routes.append([*tuned, *layers.default_routes(dispatch)])
        for route in routes[-1]:
            for piece, launch in enumerate(route.launches, 1):
                if not (compiled := kernels.get(symbol := _symbol(launch))):
                    compiled = kernels[symbol] = compiler.compile(launch.source, launch.target)
                part = f", {piece} of {len(route.launches)}" * (len(route.launches) > 1)
                about = compiled.name, dispatch.position, route.schedule + part, route.describe()
                code = (
                    launch.source.text(),
                    compiled.resources,
                    is_authored,
                    _loops(launch, compiler),
                )
                reports.append(KernelReport(*about, *code))
    unit = launcher(request.plan, list(zip(dispatches, routes, strict=True)), _symbol)
    return _Built(unit, tuple(reports), kernels, tuple(used), refusals)


def _loops(launch: Launch, compiler: Compiler) -> str:
    return routine_text(launch.routine) if launch.routine and not compiler.cache else ""


def _refusals(dispatches: Sequence[Dispatch], compiler: Compiler) -> dict[str, AuthorError]:
    refusals: dict[str, AuthorError] = {}
    authored = [x for x in dispatches if isinstance(x, AuthoredDispatch)]
    for target, dispatch in itertools.product(compiler.targets, authored):
        if refusal := dispatch.refusal(target, compiler):
            refusals.setdefault(target, refusal)
    return refusals


def _check_some_gpu_runs(
    refused: Sequence[tuple[Request, Mapping[str, AuthorError]]], targets: Sequence[str]
) -> None:
    """A launcher's path for some targets may fail on all of them, if that for others does not."""
    working = [x for x, refusals in refused if {*targets} - {*x.unreached, *refusals}]
    labels = {request.label for request in working}
    for request, refusals in refused:
        is_excused = request.unreached and request.label in labels
        if refusals and not is_excused and not {*targets} - {*request.unreached, *refusals}:
            raise next(iter(refusals.values()))


def _notes(request: Request, refusals: Mapping[str, AuthorError]) -> tuple[str, ...]:
    op, instead = request.label.split()[0], "`function`" if PTX in refusals else "the PTX"
    places = {PTX: "GPUs that have no cubin"}
    return tuple(
        f"{error.origin}: {op} runs {instead} on {places.get(target, target)}, since {error.cause}"
        for target, error in refusals.items()
    )


def _build_copies(compiler: Compiler, _: Wanted) -> _Built:
    sources = repack.flat_copy(), repack.tiled_copy()
    return _Built(None, (), {source.name: compiler.compile(source) for source in sources})


def _symbol(launch: Launch) -> str:
    return f"aot_gpu_{digest(repr(launch.source), launch.target or '')[:16]}"


def _plan_digest(request: Request) -> str:
    plan = request.plan
    pairs = sorted((written.name, read.name) for written, read in plan.may_alias)
    return graph_digest(vars(plan) | {"may_alias": pairs, "tf32": request.allows_tf32})


@functools.cache
def _compiler_digest() -> str:
    root = Path(aot.__file__).parent
    stages = ("ir", "loops", "emit", "fuse", "passes", "cuda")
    modules = (x for stage in stages for x in (root / stage).rglob("*.py"))
    return digest_of_modules([*modules, early_start.HEADER])


def _results(tasks: Mapping[str, _Task], cache: Cache, jobs: int) -> Iterator[tuple[str, _Built]]:
    missing = []
    for key in tasks:
        if stored := cache.get(key):
            yield key, pickle.loads(stored)
        else:
            missing.append(key)
    if missing and (shares := jobs // len(missing)) > 1:
        # After an edit of one op, idle cores fill the cache with a share of its kernels each.
        fills = [
            functools.partial(tasks[key], functools.partial(_is_in_share, share, shares))
            for key in missing
            for share in range(shares)
        ]
        list(in_workers(fills, jobs))
    for at, result in in_workers([functools.partial(tasks[key], bool) for key in missing], jobs):
        cache.put(missing[at], pickle.dumps(result))
        yield missing[at], result


def _is_in_share(share: int, shares: int, route: Route) -> bool:
    return zlib.crc32(route.describe().encode()) % shares == share
