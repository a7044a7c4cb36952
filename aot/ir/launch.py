"""A launch of the author's own Triton kernel, as the callee of a `Call`."""

from typing import ClassVar

from aot.ir.expr import Expr
from aot.ir.index import Index
from aot.ir.node import Node


class Pointer(Node):
    """So many elements into one of the call's outputs, if written, or else of its operands."""

    is_written: bool
    position: int
    offset: Index


class Candidate(Node):
    """One way to run the launch: there is one for each config of `@triton.autotune`."""

    grid: tuple[Index, Index, Index]
    # The parameters that are not constexpr: pointers, integers, and float64 or bool values.
    arguments: tuple[tuple[str, Pointer | Index | Expr], ...]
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
