"""Triton source to PTX, and that one PTX to a cubin for each architecture, with no GPU."""

import functools
import importlib.metadata
import importlib.util
import pickle
import re
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from aot.cuda.model import Resources
from aot.cuda.source import Source
from aot.errors import AuthorError
from aot.store.cache import Cache, digest

T = TypeVar("T")

PTX = "ptx"
PTX_CAPABILITY = 80
_OPTIONS = {
    "ptx_version": 80,
    "num_stages": 1,
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
    "debug": True,  # or asserts vanish
    "sanitize_overflow": False,
}
_ASSEMBLER_FLAGS = ("-v", "--fmad=false")
# For each major version of CUDA, the first driver release.
DRIVER_RELEASES = {12: 525, 13: 580}


@dataclass(frozen=True)
class Compiled:
    name: str
    threads: int
    shared_bytes: int
    # By architecture, with the PTX as one more.
    images: Mapping[str, bytes]
    resources: Mapping[str, Resources]


@dataclass(frozen=True)
class Assembler:
    path: Path
    version: tuple[int, int]


def capability(architecture: str) -> int:
    return PTX_CAPABILITY if architecture == PTX else int(architecture.removeprefix("sm_"))


@functools.cache
def assembler_for(architecture: str) -> Assembler:
    """The oldest of Triton's assemblers that knows it, since that asks the least of the driver."""
    spec = importlib.util.find_spec("triton")
    if not spec or not spec.origin:
        raise AuthorError("Triton is not installed", "Install it, or build with --cuda none.")
    found = []
    for path in sorted(Path(spec.origin).parent.glob("backends/nvidia/bin/ptxas*")):
        release = re.search(r"release (\d+)\.(\d+)", _run(path, "--version"))
        if release and f"'{architecture}'" in _run(path, "--help"):
            found.append(Assembler(path, (int(release[1]), int(release[2]))))
    if not found:
        way_out = "Upgrade Triton, or leave it out of `cuda`: such a GPU then runs the PTX."
        raise AuthorError(f"Triton {triton_version()} cannot assemble for {architecture}", way_out)
    return min(found, key=lambda assembler: assembler.version)


@functools.cache
def triton_version() -> str:
    return importlib.metadata.version("triton")


def compile_source(source: Source, name: str, targets: Sequence[str], cache: Cache) -> Compiled:
    inputs = (triton_version(), repr(_OPTIONS), repr(source), name)
    ptx, shared_bytes = cached(cache, digest(*inputs), lambda: _to_ptx(source, name))
    images, resources = {}, {}
    for target in targets:
        if target == PTX:
            images[PTX] = ptx.encode() + b"\0"
            continue
        key = digest(ptx, target, str(assembler_for(target).version), *_ASSEMBLER_FLAGS)
        images[target], *usage = cached(cache, key, functools.partial(_assemble, ptx, target))
        resources[target] = Resources(usage[0], usage[1], shared_bytes)
    return Compiled(name, 32 * source.warps, shared_bytes, images, resources)


def cached(cache: Cache, key: str, make: Callable[[], T]) -> T:
    if stored := cache.get(key):
        value: T = pickle.loads(stored)
        return value
    value = make()
    cache.put(key, pickle.dumps(value))
    return value


def _to_ptx(source: Source, name: str) -> tuple[str, int]:
    """Runs Triton's stages but the last. sm_80's PTX serves every later GPU."""
    from triton import knobs

    with knobs.compilation.scope(), knobs.runtime.scope():
        knobs.compilation.disable_line_info = True
        knobs.runtime.interpret = False
        return _run_stages(source, name)


def _run_stages(source: Source, name: str) -> tuple[str, int]:
    from triton._C.libtriton import ir
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend

    signature = {parameter: kind for parameter, kind, _ in source.parameters}
    hints = {
        (at,): [["tt.divisibility", alignment]]
        for at, (_, _, alignment) in enumerate(source.parameters)
        if alignment
    }
    tree = ASTSource(source.define(name)[name], signature, attrs=hints)
    target = GPUTarget("cuda", PTX_CAPABILITY, 32)
    backend = make_backend(target)
    options = backend.parse_options(_OPTIONS | {"num_warps": source.warps})
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, tree.language)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options)
    module = tree.make_ir(target, options, functions, backend.get_module_map(), context)
    metadata: dict[str, Any] = {}
    for stage in ("ttir", "ttgir", "llir", "ptx"):
        module = stages[stage](module, metadata)
    assert not metadata["global_scratch_size"]
    return module, metadata["shared"]


def _assemble(ptx: str, architecture: str) -> tuple[bytes, int, int]:
    """The cubin, its registers and its spilled bytes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        flags = (*_ASSEMBLER_FLAGS, f"--gpu-name={architecture}", "-o", "kernel.cubin")
        log = _run(assembler_for(architecture).path, *flags, "kernel.ptx", folder=folder)
        cubin = Path(folder, "kernel.cubin").read_bytes()
    registers = max(map(int, re.findall(r"Used (\d+) registers", log)))
    return cubin, registers, sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


def _run(*command: str | Path, folder: str | None = None) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"ptxas failed with status {done.returncode}:\n{done.stderr}")
    return done.stdout + done.stderr
