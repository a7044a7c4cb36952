"""Rewrites of whole graphs of tensors."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, cast

from aot.errors import Origin
from aot.ir.control.loop import LoopResult
from aot.ir.expr import Load, Tensor
from aot.ir.index import Index, Size
from aot.ir.node import Node, postorder, rewrite, substitute
from aot.ir.tensor import Buffer, Call, Program, Returned, Scattered, inputs_of

Rewritten = dict[Tensor, Tensor]


class Unchanged(Rewritten):
    """A tensor that has no replacement stands for itself."""

    def __missing__(self, tensor: Tensor) -> Tensor:
        return tensor


def rewrite_tensors(roots: Iterable[Tensor], rule: Callable[[Tensor, Tensor], Tensor]) -> Rewritten:
    """Each tensor's replacement. The rule sees it as it was, and with its inputs replaced."""
    new: Rewritten = {}
    for tensor in postorder(roots, inputs_of):
        new[tensor] = rule(tensor, with_inputs(tensor, new))
    return new


def with_inputs(tensor: Tensor, new: Rewritten) -> Tensor:
    def redirect(node: Node) -> Node:
        if isinstance(node, Load) and new[node.tensor] is not node.tensor:
            return Load(node.dtype, new[node.tensor], node.index, node.mask)
        return node

    if all(new[source] is source for source in inputs_of(tensor)):
        return tensor
    updated = rewrite(tensor, redirect)
    if isinstance(updated, Scattered):
        return _with_base(updated, new[updated.base])
    if isinstance(updated, Returned):
        return _with_operands(updated, lambda x: new.get(cast(Tensor, x), x))
    if isinstance(updated, LoopResult):
        loop = updated.loop.with_fields({x: new[x] for x in updated.loop.tensors})
        return LoopResult(updated.dtype, updated.shape, loop, updated.position)  # type: ignore[arg-type]
    return updated


def substitute_sizes(roots: Iterable[Tensor], values: Mapping[Any, Node]) -> Rewritten:
    def rule(_: Tensor, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Returned):
            outputs = tuple(substitute(output, values) for output in tensor.outputs)
            tensor = Returned(tensor.dtype, tensor.shape, tensor.call, outputs, tensor.position)
            tensor = _with_operands(tensor, lambda x: x if x.closed else substitute(x, values))
        return substitute(tensor, values)

    return rewrite_tensors(roots, rule)


def _with_base(x: Scattered, base: Tensor) -> Scattered:
    return Scattered(x.dtype, x.shape, base, *x.fields[3:])


def _with_operands(tensor: Returned, change: Callable[[Any], Any]) -> Returned:
    call = Call(tensor.call.callee, tuple(map(change, tensor.call.operands)))
    return Returned(tensor.dtype, tensor.shape, call, tensor.outputs, tensor.position)


def rewritten(program: Program, new: Rewritten) -> Program:
    def renamed(buffer: Buffer) -> Buffer:
        found = new.get(buffer, buffer)
        assert isinstance(found, Buffer)
        return found

    origins: dict[Tensor, Origin] = {}
    for tensor, line in program.origins.items():
        if tensor in new:
            origins.setdefault(new[tensor], line)
    return Program(
        replace(program.interface, arrays=tuple(map(renamed, program.interface.arrays))),
        {renamed(buffer): new[tensor] for buffer, tensor in program.outputs.items()},
        {renamed(buffer): data for buffer, data in program.constants.items()},
        origins,
        counted=program.counted,
        reads_after_writes=frozenset(
            (renamed(a), renamed(b)) for a, b in program.reads_after_writes
        ),
    )


def specialised(program: Program, values: Mapping[Size, Index]) -> Program:
    """The program for calls in which some sizes are known to equal something else."""
    roots = [*program.interface.arrays, *program.outputs.values()]
    return rewritten(program, substitute_sizes(roots, values))


def with_leading(program: Program, leading: Mapping[Buffer, int | None]) -> Program:
    """Say which dimension of some of the arrays is the signature's `...`."""

    def marked(old: Tensor, new: Tensor) -> Tensor:
        return (
            Buffer(old.dtype, old.shape, old.name, old.role, leading[old])
            if isinstance(old, Buffer) and old in leading
            else new
        )

    return rewritten(
        program, rewrite_tensors([*program.interface.arrays, *program.outputs.values()], marked)
    )
