"""Turns each outermost loop into one kernel or one call, so that fusion never sees a body."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from aot.fuse.control.in_registers import in_registers
from aot.fuse.control.over_kernels import over_kernels
from aot.ir.control.loop import Loop, LoopResult, inputs_outside, open_steps
from aot.ir.expr import Tensor
from aot.ir.node import Node, postorder
from aot.ir.tensor import Program, sources_of


def with_loops_closed(program: Program) -> Program:
    """What a body computes that is the same at every step stays outside, and is computed once."""
    if not any(isinstance(tensor, LoopResult) for tensor in program.tensors()):
        return program
    steps = open_steps(program.outputs.values())
    wanted: dict[Loop, list[LoopResult]] = defaultdict(list)
    for tensor in postorder(program.outputs.values(), inputs_outside(steps)):
        if isinstance(tensor, LoopResult):
            wanted[tensor.loop].append(tensor)
    outside = frozenset(tensor for tensor, open in steps.items() if not open)
    closed: dict[Node, Tensor] = {}
    for loop, results in wanted.items():
        tensors = in_registers(loop, results, outside) or over_kernels(loop, results, outside)
        closed.update(zip(results, tensors, strict=True))

    def sources(node: Node) -> Sequence[Node]:
        return [closed[node]] if node in closed else sources_of(node)

    new: dict[Node, Any] = {}
    for node in postorder(list[Node](program.outputs.values()), sources):
        new[node] = new[closed[node]] if node in closed else node.with_fields(new)
    return replace(program, outputs={out: new[x] for out, x in program.outputs.items()})
