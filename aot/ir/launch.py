"""A launch of the author's own Triton kernel, as the callee of a `Call`."""

from dataclasses import dataclass
from typing import ClassVar

from aot.ir.expr import Expr
from aot.ir.index import Index, Size
from aot.ir.node import Node

PTX_CAPABILITY = 80
# The capability of the target whose cubins of the author's kernels a call's GPU runs, or else:
GPU_TARGET = Size("GPU target")
CPU_TARGET, PTX_TARGET = 0, 1


@dataclass(frozen=True)
class GpuProperty:
    """One that an architecture does not settle, and that the runtime therefore reads."""

    # In torch, and as the driver's CUdevice_attribute.
    name: str
    attribute: int
    example: int

    @property
    def size(self) -> Size:
        return Size(f"the GPU's {self.name}")


GPU_PROPERTIES = (
    GpuProperty("multi_processor_count", 16, 108),
    GpuProperty("L2_cache_size", 38, 40 << 20),
    GpuProperty("max_threads_per_multi_processor", 39, 2048),
    GpuProperty("shared_memory_per_multiprocessor", 81, 164 << 10),
    GpuProperty("shared_memory_per_block_optin", 97, 163 << 10),
)


class Pointer(Node):
    """So many elements into one of the call's outputs, if written, or else of its operands."""

    is_written: bool
    position: int
    offset: Index


class Described(Node):
    """A tensor descriptor that the launcher makes: a strided array, and the shape of its tiles."""

    base: Pointer
    shape: tuple[Index, ...]
    strides: tuple[Index, ...]
    tile: tuple[int, ...]
    pads_with_nan: bool


class Candidate(Node):
    """One way to run the launch: there is one for each config of `@triton.autotune`."""

    grid: tuple[Index, Index, Index]
    # The parameters that are not constexpr. An `Expr` is a float64 or a bool.
    arguments: tuple[tuple[str, Pointer | Described | Index | Expr], ...]
    # The rest, with any None. A Triton dtype stands as itself.
    constants: tuple[tuple[str, object], ...]
    # Those of num_warps, num_stages and the like that the author gave.
    options: tuple[tuple[str, object], ...]


class TritonLaunch(Node):
    closed: ClassVar[bool] = True
    # `module:attribute` of the kernel, under any autotuner or heuristics, and a hash of its code.
    kernel: str
    source_hash: str
    candidates: tuple[Candidate, ...]
    # For each output, the operand to copy into it first, or None where it starts undefined.
    initial: tuple[int | None, ...]
