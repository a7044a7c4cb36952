"""What the host stage takes and gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from aot.emit.cxx import Unit
from aot.host.constants import DataFile
from aot.ir.kernel import Plan
from aot.trace.model import TracedOp


@dataclass(frozen=True)
class CompiledVariant:
    plan: Plan
    # For each CPU tier that was built; baseline always is.
    cpu: Mapping[str, Unit]
    # None where there is no GPU code.
    cuda: Unit | None = None
    # The plan of the variant's `cuda_program`, if it has one.
    cuda_plan: Plan | None = None
    # If only targets of these capabilities have the author's kernels: what the other GPUs run.
    capabilities: tuple[int, ...] = ()
    spare: CompiledVariant | None = None


@dataclass(frozen=True)
class CompiledOp:
    traced: TracedOp
    # One for each of `traced.variants`.
    variants: tuple[CompiledVariant, ...]
    gradient: CompiledOp | None = None


@dataclass(frozen=True)
class Host:
    """Generated files, as text by relative path."""

    # C++ for the library, to compile with the runtime's flags.
    sources: Mapping[str, str]
    # The public headers, for `include/`.
    headers: Mapping[str, str]
    # Python files and stubs, for the module's folder.
    python: Mapping[str, str]
    # None if the ops capture no tensor.
    data: DataFile | None
