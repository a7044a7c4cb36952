"""What the GPU back end takes and gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from aot.emit.cxx import Unit
from aot.ir.kernel import Plan


@dataclass(frozen=True)
class Request:
    """One variant of an op. The label names it in messages, as in "softmax bfloat16"."""

    label: str
    plan: Plan
    # Where the plan launches the author's kernels: that of `function`, for GPUs that lack them.
    spare: Plan | None = None
    # The architectures that never take this variant.
    unreached: tuple[str, ...] = ()
    allows_tf32: bool = False


@dataclass(frozen=True)
class Spare:
    """The launch code of a request's spare plan."""

    # None if it needs the CPU.
    unit: Unit | None
    # Of the architectures that do have the author's kernels.
    others: tuple[int, ...]


@dataclass(frozen=True)
class Resources:
    """What the assembler reports for a kernel."""

    registers: int
    spill_bytes: int
    shared_bytes: int


@dataclass(frozen=True)
class KernelReport:
    name: str
    # The position in the plan of the step that it carries out, or a part of.
    step: int
    schedule: str
    # The calls that take it.
    when: str
    source: str
    # By architecture; empty if nothing was compiled.
    resources: Mapping[str, Resources]
    is_authored: bool = False
    # Its loop IR, if it was only explained and not compiled.
    loops: str = ""


@dataclass(frozen=True)
class GpuCode:
    # For each request, its launch code, or None if it needs the CPU.
    units: tuple[Unit | None, ...]
    kernels: tuple[tuple[KernelReport, ...], ...]
    # C++ with the compressed images that the units and the runtime refer to. Link it always.
    images: str
    # Compressed bytes for each architecture, and for "ptx".
    image_bytes: Mapping[str, int]
    # The oldest driver that runs each architecture's code, and "ptx", such as 525.
    oldest_drivers: Mapping[str, int]
    # For the author: stale tuning entries, for one.
    notes: tuple[str, ...] = ()
    # By position, for the requests whose kernels some GPUs cannot run.
    spares: Mapping[int, Spare] = field(default_factory=dict)
