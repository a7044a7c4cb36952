"""Triton to PTX to cubins, with no GPU.

A generated kernel has one PTX, sm_80's, which is assembled for every architecture.
"""

import functools
import importlib.metadata
import importlib.util
import pickle
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol, TypeVar
from unittest import mock

from aot.cuda.model import Resources
from aot.cuda.toolchain import early_start, fences
from aot.cuda.toolchain.doubles import with_doubles_paired
from aot.cuda.toolchain.idle_passes import without_idle_passes
from aot.cuda.toolchain.negations import has_risky_negation
from aot.errors import AuthorError
from aot.ir.launch import PTX_CAPABILITY
from aot.store.cache import Cache, digest, digest_of_modules

T = TypeVar("T")

PTX = "ptx"
# For each major version of CUDA, the first driver release.
DRIVER_RELEASES = {12: 525, 13: 580}


# The shared memory that one block may have, on the least of the GPUs that run a major version.
_SHARED_BYTES = {9: 227 << 10, 10: 227 << 10}
_LEAST_SHARED_BYTES = 99 << 10
_TENSOR_MEMORY_COLUMNS = 512
_PASSES = ("compile", "doubles", "fences", "idle_passes", "negations")


class TooLargeError(AuthorError):
    """A kernel needs more of a block's memory than some GPU has."""


@dataclass(frozen=True)
class MapFormat:
    """What the driver needs to make a tensor map, besides the array's place, shape and strides."""

    # Among the words that a launch is given.
    position: int
    pads_with_nan: bool
    # The driver's numbers for them.
    element_type: int
    swizzle: int
    element_bytes: int
    box: tuple[int, ...]


@dataclass(frozen=True)
class TritonInput:
    function: Any
    parameters: Sequence[tuple[str, str, int]]
    constants: Mapping[str, object]
    options: Mapping[str, object]
    # What Triton generates code for.
    target: str
    # Whether the author wrote it, so that a failure is no fault of ours.
    is_authored: bool = False
    # The tensor descriptors that give NaN outside their arrays, and not 0.
    nan_padded: Sequence[str] = ()


class Compilable(Protocol):
    """A kernel whose `repr` settles what it compiles to."""

    @property
    def name(self) -> str: ...

    @property
    def parameters(self) -> Sequence[tuple[str, str, int]]:
        """Each one's name, Triton type, and what it is known to be a multiple of, or 0."""

    def text(self) -> str: ...

    def triton_input(self) -> TritonInput: ...


@dataclass(frozen=True)
class _Ptx:
    text: str
    name: str
    threads: int
    shared_bytes: int
    # Whether it has instructions that one architecture alone runs, as sm_90a's are.
    is_specific: bool
    may_contract: bool
    is_authored: bool
    assembler_options: tuple[str, ...]
    is_cooperative: bool
    may_start_early: bool
    maps: tuple[MapFormat, ...]
    scratch_bytes: int


@dataclass(frozen=True)
class Compiled:
    name: str
    threads: int
    shared_bytes: int
    is_specific: bool
    # By architecture, with the PTX as one more.
    images: Mapping[str, bytes]
    resources: Mapping[str, Resources]
    # Triton's launch_cooperative_grid and launch_pdl. The second is for cubins from sm_90 on.
    is_cooperative: bool = False
    may_start_early: bool = False
    # For each tensor descriptor among its parameters. Empty where those became pointers.
    maps: tuple[MapFormat, ...] = ()
    # The global memory that each block needs for the descriptors that it makes itself.
    scratch_bytes: int = 0
    is_authored: bool = False


@dataclass(frozen=True)
class Assembler:
    path: Path
    version: tuple[int, int]


def capability(architecture: str) -> int:
    return PTX_CAPABILITY if architecture == PTX else int(architecture.removeprefix("sm_"))


def assembler_for(architecture: str) -> Assembler:
    """The oldest of Triton's assemblers that knows it, since that asks the least of the driver."""
    return min(assemblers_for(architecture), key=lambda assembler: assembler.version)


@functools.cache
def assemblers_for(architecture: str) -> tuple[Assembler, ...]:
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
    return tuple(found)


@functools.cache
def triton_version() -> str:
    return importlib.metadata.version("triton")


@dataclass(frozen=True)
class Compiler:
    # Architectures, and PTX. With none, nothing is compiled.
    targets: Sequence[str]
    cache: Cache | None = None

    def compile(self, source: Compilable, only: str | None = None) -> Compiled:
        if not self.cache:
            return Compiled(source.name, 0, 0, False, {}, {})
        key = digest(triton_version(), _own_digest(), repr(source))
        ptx = cached(self.cache, key, lambda: _to_ptx(source))
        images, resources = {}, {}
        for target in [only] if only else self.targets:
            limit = _SHARED_BYTES.get(capability(target) // 10, _LEAST_SHARED_BYTES)
            if ptx.shared_bytes > limit:
                raise TooLargeError(
                    f"it needs {ptx.shared_bytes} bytes of shared memory, of {limit}"
                )
            if target != PTX:
                images[target], registers, spill_bytes = _assembled(ptx, target, self.cache)
                resources[target] = Resources(registers, spill_bytes, ptx.shared_bytes)
                continue
            if ptx.assembler_options:
                raise AuthorError("a driver that assembles PTX takes no ptx_options")
            if ptx.is_authored:  # Triton lets through instructions that only later GPUs have
                _assembled(ptx, f"sm_{PTX_CAPABILITY}", self.cache)
            images[PTX] = ptx.text.encode() + b"\0"
        fields = ptx.name, ptx.threads, ptx.shared_bytes, ptx.is_specific, images, resources
        launching = ptx.is_cooperative, ptx.may_start_early, ptx.maps, ptx.scratch_bytes
        return Compiled(*fields, *launching, ptx.is_authored)


def _assembled(ptx: _Ptx, target: str, cache: Cache) -> tuple[bytes, int, int]:
    flags = [f"--gpu-name={target}{'a' * ptx.is_specific}"]
    flags += [f"--fmad={str(ptx.may_contract).lower()}", *ptx.assembler_options]
    is_ours_to_overlap = capability(target) >= early_start.FIRST_CAPABILITY and not ptx.is_authored
    text = early_start.with_early_start(ptx.text) if is_ours_to_overlap else ptx.text
    key = digest(text, str(assembler_for(target).version), *flags)
    try:
        return cached(cache, key, lambda: assemble(text, assembler_for(target), flags))
    except RuntimeError as error:
        if not ptx.is_authored:
            raise
        complaint = re.search(r"(?:error|fatal) *: (.*)", str(error))
        raise AuthorError(f"ptxas refuses it: {complaint[1] if complaint else error}") from None


@functools.cache
def _own_digest() -> str:
    """Of the files that hold Triton's options, and our passes over its IR."""
    own = [Path(__file__).with_name(f"{x}.py") for x in _PASSES]
    return digest_of_modules([*own, Path(__file__).parents[1] / "emit" / "source.py"])


def cached(cache: Cache, key: str, make: Callable[[], T]) -> T:
    """Where several workers need one value, one makes it and the others wait."""
    if not (stored := cache.get(key)):
        with cache.locked(key):
            if not (stored := cache.get(key)):
                cache.put(key, stored := pickle.dumps(make()))
    value: T = pickle.loads(stored)
    return value


def _to_ptx(source: Compilable) -> _Ptx:
    from triton import knobs
    from triton.backends.compiler import GPUTarget
    from triton.errors import TritonError
    from triton.runtime import driver

    given = source.triton_input()
    target = GPUTarget("cuda", capability(given.target), 32)
    # `tl.target_info` asks the driver, which would answer for this machine's GPU.
    answering = mock.patch.object(
        driver, "_active", SimpleNamespace(get_current_target=lambda: target)
    )
    # Triton's passes raise RuntimeError, and its options ValueError or AssertionError.
    refusals = (RuntimeError, ValueError, AssertionError) if given.is_authored else ()
    with knobs.compilation.scope(), knobs.runtime.scope(), answering:
        knobs.compilation.disable_line_info = True
        knobs.runtime.interpret = False
        try:
            for fenced in (None, fences.likely_negations, fences.all_arithmetic):
                ptx = _run_stages(given, target, fenced)
                if not has_risky_negation(ptx.text):
                    return ptx
        except (TritonError, *refusals) as error:
            raise AuthorError(f"Triton refuses it: {error}") from None
    raise AuthorError(
        "it negates an integer in inline assembly, in a way that NVIDIA's assembler may get wrong",
        "Write the negation in Triton.",
    )


def _run_stages(given: TritonInput, target: Any, fenced: fences.Choice | None) -> _Ptx:
    """All but Triton's last, which would pick the assembler and drop its report."""
    from triton._C.libtriton import ir
    from triton.backends.nvidia.compiler import ptx_get_version
    from triton.compiler import ASTSource, make_backend

    names = given.function.arg_names
    kinds = {name: kind for name, kind, _ in given.parameters}
    hints = {(names.index(x),): [["tt.divisibility", by]] for x, _, by in given.parameters if by}
    signature = {name: kinds.get(name, "constexpr") for name in names}
    tree = ASTSource(given.function, signature, dict(given.constants), hints)
    backend = make_backend(target)
    release = (
        (min(DRIVER_RELEASES), 0) if given.target == PTX else assembler_for(given.target).version
    )
    version = ptx_get_version(".".join(map(str, release)))
    options = backend.parse_options({**given.options, "ptx_version": version})
    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, tree.language)
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options)
    module = tree.make_ir(target, options, functions, backend.get_module_map(), context)
    found: dict[str, Any] = {"num_warps": options.num_warps}
    with nullcontext() if given.is_authored else without_idle_passes(module, target.arch):
        for stage in ("ttir", "ttgir", "llir", "ptx"):
            module = stages[stage](module, found)
            if stage == "ttir" and fenced:
                fences.add_fences(module, context, fenced)
    if target.arch == 90 and not given.is_authored:
        module = with_doubles_paired(module)
    if options.num_ctas > 1:
        raise AuthorError("clusters of blocks cannot be launched")
    if (columns := found.get("tmem_size") or 0) > _TENSOR_MEMORY_COLUMNS:
        raise TooLargeError(
            f"it needs {columns} columns of tensor memory, of {_TENSOR_MEMORY_COLUMNS}"
        )
    return _Ptx(
        module,
        found["name"],
        threads=32 * found["num_warps"],
        shared_bytes=found["shared"],
        is_specific=target.arch >= 90,
        may_contract=options.enable_fp_fusion,
        is_authored=given.is_authored,
        assembler_options=tuple(str(given.options.get("ptx_options") or "").split()),
        is_cooperative=options.launch_cooperative_grid,
        may_start_early=options.launch_pdl or not given.is_authored,
        maps=tuple(_map_formats(given, found.get("tensordesc_meta") or ())),
        scratch_bytes=found["global_scratch_size"],
    )


def _map_formats(given: TritonInput, metadata: Sequence[Any]) -> Iterator[MapFormat]:
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    position, left = 0, list(metadata)
    for name, kind, _ in given.parameters:
        if kind.startswith("tensordesc") and left:
            meta = left.pop(0)
            if meta["fp4_padded"]:
                raise AuthorError("descriptors of padded 4-bit elements cannot be launched")
            element = (
                TMA_DTYPE_DEVICE_TO_HOST[meta["elem_type"]],
                meta["swizzle"],
                meta["elem_size"],
            )
            yield MapFormat(position, name in given.nan_padded, *element, tuple(meta["block_size"]))
            position += 2 * len(meta["block_size"])
        position += 1


def assemble(ptx: str, assembler: Assembler, flags: Sequence[str]) -> tuple[bytes, int, int]:
    """The cubin, its registers and its spilled bytes."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        log = _run(assembler.path, "-v", *flags, "-o", "kernel.cubin", "kernel.ptx", folder=folder)
        cubin = Path(folder, "kernel.cubin").read_bytes()
    registers = max(map(int, re.findall(r"Used (\d+) registers", log)))
    return cubin, registers, sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))


def _run(*command: str | Path, folder: str | None = None) -> str:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(f"ptxas failed with status {done.returncode}:\n{done.stderr}")
    return done.stdout + done.stderr
