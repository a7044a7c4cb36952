"""The stages of a build, in order."""

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from aot.driver import assemble
from aot.driver.failures import FailedOpsError, InternalError
from aot.driver.lower import LoweredOp, load_function, load_module, lower, trace
from aot.driver.notes import notes_on
from aot.driver.options import Options
from aot.driver.progress import Progress
from aot.driver.record import built_part_of, make_record, write_record
from aot.driver.verify import verify
from aot.driver.workers import for_each_op
from aot.errors import AuthorError
from aot.host.generate import generate as generate_host
from aot.link.folder import write_folder
from aot.link.library import RefusedKernelsError, link_extension, link_library
from aot.link.objects import Compiler
from aot.link.toolchain import check_python_toolchain, find_toolchain
from aot.manifest.model import Project
from aot.store.cache import Cache
from aot.trace.model import TracedOp


@dataclass(frozen=True)
class Build:
    folder: Path
    record: Mapping[str, Any]
    ops: Mapping[str, LoweredOp]
    notes: tuple[str, ...]
    # The ops that `keep_going` left out.
    failures: Mapping[str, AuthorError]


def lower_ops(
    project: Project, tiers: list[str], options: Options, progress: Progress
) -> tuple[dict[str, LoweredOp], dict[str, AuthorError]]:
    """Traces, fuses and generates C++ for each op by itself."""

    def lower_op(name: str) -> LoweredOp:
        jobs = options.jobs // len(project.ops)
        return lower(project, trace(project, name), tiers, Cache(options.cache), jobs)

    with progress.stage("Tracing and fusing") as advance:
        # Imported here, the author's modules serve every worker.
        _, failures = for_each_op(partial(load_function, project), list(project.ops), 0, advance)
        names = [name for name in project.ops if name not in failures]
        if names:
            load_module(project)
        ops, more_failures = for_each_op(lower_op, names, options.jobs, advance)
    return ops, failures | more_failures


@contextmanager
def build(project: Project, options: Options, progress: Progress) -> Iterator[Build]:
    """The result lies in a scratch folder, which goes when the context ends."""
    toolchain = find_toolchain(options.compiler, options.machine)
    if options.python:
        check_python_toolchain(toolchain)
    if toolchain.machine != "x86_64":
        project = replace(project, cpu=("baseline",))
    tiers = {place: options.stand_ins.get(place, place) for place in project.cpu}
    ops, failures = lower_ops(project, sorted(set(tiers.values())), options, progress)
    while ops and (options.keep_going or not failures):
        with tempfile.TemporaryDirectory(prefix="aot-") as scratch:
            compiler = Compiler(toolchain, Cache(options.cache), Path(scratch), options.jobs or 1)
            try:
                built = _package(project, ops, tiers, compiler, options, progress)
            except FailedOpsError as error:
                failures |= error.failures
                ops = {name: op for name, op in ops.items() if name not in failures}
            else:
                yield replace(built, failures=failures)
                return
    raise FailedOpsError(failures)


def _package(
    project: Project,
    ops: Mapping[str, LoweredOp],
    tiers: Mapping[str, str],
    compiler: Compiler,
    options: Options,
    progress: Progress,
) -> Build:
    with progress.stage("Compiling GPU kernels") as advance:
        gpu = assemble.generate_gpu(project, ops, options, advance)
    derived = assemble.derivations(ops, gpu, tiers["baseline"])
    host = generate_host(project, assemble.compiled_ops(ops, tiers, gpu), derived.by_recipe)
    code = assemble.library_code(ops, gpu, derived, host)
    with progress.stage("Compiling C++") as advance:
        # First, so that its sources are read along with the Python files that it must match.
        extension = link_extension(compiler, options.flags) if options.python else None
        try:
            library = link_library(compiler, project, code, options.flags, advance)
        except RefusedKernelsError as error:
            failures = {op: InternalError.of(text) for op, text in error.messages.items()}
            raise FailedOpsError(failures) from None
    folder = compiler.folder / "package"
    write_folder(folder, host, library.file, extension, library.notices)
    record = make_record(project, compiler.toolchain.machine, ops, gpu, library)
    if options.verify and extension:
        record["check"] = verify(
            project, ops, folder, record, options, progress, library.fingerprints
        )
    write_record(folder, record)
    notes = [note for name, op in ops.items() for note in notes_on(project, name, op.traced)]
    return Build(folder, record, ops, (*notes, *gpu.code.notes), {})


def lower_built(
    project: Project, record: Mapping[str, Any], options: Options, progress: Progress
) -> dict[str, LoweredOp]:
    """The ops that an earlier build holds, traced again so that they can be checked or timed."""
    project = built_part_of(project, record)
    ops, failures = lower_ops(project, [], options, progress)
    if failures:
        raise FailedOpsError(failures)
    return ops


def trace_built(
    project: Project, record: Mapping[str, Any], options: Options, progress: Progress
) -> dict[str, TracedOp]:
    return {name: op.traced for name, op in lower_built(project, record, options, progress).items()}
