"""Links the C library and the Python extension."""

import functools
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from aot.cpu.tiers import CLANG_FLAGS, TIERS
from aot.emit.cxx import Unit
from aot.errors import AuthorError
from aot.link.externs import CONSTRUCTORS_SOURCE, extern_link_flags, extern_sources, isolate_tier
from aot.link.linker import link
from aot.link.notices import notices
from aot.link.objects import Compiled, Compiler, Source, write_text
from aot.link.toolchain import Toolchain, python_include_dirs
from aot.manifest.model import Project
from aot.processes import Advance
from aot.runtime import sources as runtime
from aot.store.cache import digest

# An op's units share a file, to parse the headers once, up to this many characters.
_FILE_LENGTH = 300_000
# Zig's driver would keep a frame pointer and write debug information.
_LEAN_FLAGS = ("-g0", "-fomit-frame-pointer", "-ffunction-sections", "-fdata-sections")
GPU_LAUNCHERS = "cuda"


@dataclass(frozen=True)
class Code:
    """All the C++ that was generated for a library."""

    # For each op, its units under a CPU tier's name, or under GPU_LAUNCHERS.
    units: Mapping[str, Mapping[str, Sequence[Unit]]]
    # The other files, by name.
    files: Mapping[str, str]
    # The ops that call the author's C++.
    extern_callers: Collection[str]


@dataclass(frozen=True)
class Library:
    file: Path
    # For each op, a hash of its kernels' objects and the runtime's.
    fingerprints: Mapping[str, str]
    notices: str


class RefusedKernelsError(Exception):
    """The compiler's words for each op whose code it refused."""

    def __init__(self, messages: Mapping[str, str]) -> None:
        super().__init__(messages)
        self.messages = messages


def link_library(
    compiler: Compiler,
    project: Project,
    code: Code,
    extra_flags: Sequence[str],
    progress: Advance,
) -> Library:
    flags = (*runtime.COMPILE_FLAGS, *_LEAN_FLAGS, *extra_flags)
    targets = {target for units in code.units.values() for target in units} & set(TIERS)
    tiers = sorted({TIERS[target].without_amx.name for target in targets})
    kernels = dict(_kernel_sources(code, flags, _cpu_flags(compiler.toolchain)))
    externs = {tier: extern_sources(compiler, project, tier, extra_flags) for tier in tiers}
    generated = [Source(Path(name).name, text, flags) for name, text in code.files.items()]
    has_gpu = any(units[GPU_LAUNCHERS] for units in code.units.values())
    files = [*runtime.LIBRARY_SOURCES, *runtime.CUDA_SOURCES * has_gpu]
    files += runtime.CHECKPOINT_SOURCES if project.weights else ()
    fixed = [_runtime_source(file, flags) for file in files]
    constructors = [_runtime_source(CONSTRUCTORS_SOURCE, flags)] if project.externs else []
    own = [source for tier in tiers for source in externs[tier]]
    sources = [*kernels, *generated, *fixed, *constructors, *own]
    compiled = dict(zip(sources, compiler.compile(sources, progress), strict=True))

    objects = [_object(source, compiled[source]) for source in (*generated, *fixed, *constructors)]
    for tier, group in externs.items():
        objects += isolate_tier([_object(s, compiled[s]) for s in group], tier, project)
    if refused := {op: compiled[s].messages for s, op in kernels.items() if not compiled[s].file}:
        raise RefusedKernelsError(refused)
    objects += [_object(source, compiled[source]) for source in kernels]

    file = compiler.folder / f"lib{project.name}.so"
    write_text(compiler.folder / "exports.map", f"{{ global: {project.name}_*; local: *; }};\n")
    options = [f"-Wl,-soname,{file.name}", "-Wl,--version-script=exports.map", *extra_flags]
    # A sanitizer's own library comes in with the program.
    options += [] if extra_flags else ["-s", "-Wl,--no-undefined"]
    link_with = functools.partial(
        _link, compiler, objects, [*options, *extern_link_flags(project)], file
    )
    toolchain = compiler.toolchain
    if project.externs or extra_flags:
        link_with(toolchain.link_command if project.externs else toolchain.plain_link_command)
    else:
        try:
            link_with(toolchain.bare_link_command)
        except AuthorError:  # a kernel needs one of the compiler's routines after all
            link_with(toolchain.plain_link_command)
    keys = {
        op: [compiled[x].key for x in (*fixed, *own * (op in code.extern_callers))]
        for op in code.units
    }
    for source, op in kernels.items():
        keys[op].append(compiled[source].key)
    fingerprints = {op: digest(*parts) for op, parts in keys.items()}
    return Library(file, fingerprints, notices(compiler.toolchain, has_gpu))


def link_extension(compiler: Compiler, extra_flags: Sequence[str]) -> Path:
    includes = [f"-I{folder}" for folder in python_include_dirs()]
    # The macro puts Python's version into the cache's key; its headers are not hashed.
    flags = (*runtime.COMPILE_FLAGS, *_LEAN_FLAGS, *includes, f"-DAOT_BUILT_BY={sys.hexversion}")
    # As one file, since Python's headers take longer than its code does.
    text = "".join(_runtime_source(file, flags).text for file in runtime.EXTENSION_SOURCES)
    sources = [Source("extension.cpp", text, (*flags, *extra_flags))]
    objects = list(map(_object, sources, compiler.compile(sources)))
    file = compiler.folder / runtime.EXTENSION_FILE
    _link(
        compiler, objects, list(extra_flags) or ["-s"], file, compiler.toolchain.bare_link_command
    )
    return file


def _cpu_flags(toolchain: Toolchain) -> tuple[str, ...]:
    return CLANG_FLAGS if toolchain.is_clang and toolchain.machine == "x86_64" else ()


def _kernel_sources(
    code: Code, flags: tuple[str, ...], cpu_flags: tuple[str, ...]
) -> Iterable[tuple[Source, str]]:
    defined: set[str] = set()
    for op, targets in code.units.items():
        exceptions = ["-fexceptions"] * (op in code.extern_callers)
        for target, units in targets.items():
            every = (part for unit in units for part in unit.with_callees)
            new = {unit.symbol: unit.source for unit in every if unit.symbol not in defined}
            defined.update(new)
            tier_flags = (*cpu_flags, *exceptions, *TIERS[target].flags) if target in TIERS else ()
            for text in _concatenated(new.values()):
                yield Source(f"{target}.cpp", text, (*flags, *tier_flags), about=op), op


def _concatenated(texts: Iterable[str]) -> list[str]:
    files: list[str] = []
    for text in texts:
        if files and len(files[-1]) + len(text) <= _FILE_LENGTH:
            files[-1] += text
        else:
            files.append(text)
    return files


def _runtime_source(file: Path, flags: tuple[str, ...]) -> Source:
    path = file.relative_to(runtime.INCLUDE_DIRS[0])
    return Source(file.name, f'#include "{path}"\n', flags)


def _object(source: Source, compiled: Compiled) -> Path:
    if compiled.file is None:
        raise AuthorError(f"{source.name} does not compile:\n{compiled.messages.rstrip()}")
    return compiled.file


def _link(
    compiler: Compiler,
    objects: Sequence[Path],
    options: Sequence[str],
    file: Path,
    command: Sequence[str],
) -> None:
    write_text(compiler.folder / "objects.txt", "\n".join(file.name for file in objects))
    words = ["@objects.txt", "-Wl,--gc-sections", *options, "-o", file.name]
    link(compiler.toolchain, compiler.cache, command, words, compiler.folder)
