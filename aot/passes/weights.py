"""Takes what depends on weights alone out of a program, to be computed once and kept."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from aot.ir.derived import derive, varies
from aot.ir.dtypes import DType
from aot.ir.expr import Load, Round, Tensor, cast, load
from aot.ir.node import Node, find, walk
from aot.ir.reduce import Component
from aot.ir.tensor import Buffer, Computed, Program, Returned, Role, compute, inputs_of

# Fewer elements cost a call less than their own kernel would cost the build.
_FEWEST_ELEMENTS = 16
# Up to this size a tensor is kept even if what it is made from is smaller.
_NEGLIGIBLE_BYTES = 1 << 15


def with_weights_folded(program: Program) -> Program:
    chosen = _worth_keeping(program) if program.constants else set()
    if not chosen:
        return program
    new: dict[Node, Any] = {}
    for node in program.nodes():
        new[node] = node.with_fields(new)
        if node in chosen:
            new[node] = _kept(new[node])
    folded = replace(program, outputs={out: new[x] for out, x in program.outputs.items()})
    given = [x for x in program.interface.arrays if x.role is not Role.CONSTANT]
    read = [x for x in folded.tensors() if isinstance(x, Buffer) and x.role is Role.CONSTANT]
    return replace(folded, interface=replace(program.interface, arrays=(*given, *read)))


def _kept(tensor: Tensor) -> Tensor:
    if (dtype := _stored_dtype(tensor)) is tensor.dtype:
        return derive(tensor)
    narrow = derive(compute(tensor.shape, lambda at: cast(load(tensor, at), dtype)))
    return compute(tensor.shape, lambda at: cast(load(narrow, at), tensor.dtype))


def _stored_dtype(tensor: Tensor) -> DType:
    match tensor:
        case Computed(_, _, _, Round(_, _, precision)):
            return precision
    return tensor.dtype


def _worth_keeping(program: Program) -> set[Tensor]:
    """As much as can be done ahead without more bytes to read at each call.

    So quantizing is done once, and dequantizing stays in the kernel that reads the weights.
    """
    # For each tensor of weights alone, the tensors of fewest bytes that it can be computed from.
    narrowest: dict[Tensor, frozenset[Tensor]] = {}
    read_by_calls = list(program.outputs.values())
    for tensor in program.tensors():
        inputs = inputs_of(tensor)
        is_varying = isinstance(tensor, Returned) or any(map(varies, walk(tensor)))
        if is_varying or not all(x in narrowest for x in inputs):
            read_by_calls += inputs
        else:
            below = frozenset(x for source in inputs for x in narrowest[source])
            narrowest[tensor] = _narrowest(tensor, below)
    chosen: set[Tensor] = set()
    for tensor in read_by_calls:
        if sources := narrowest.get(tensor):
            is_no_larger = _bytes([tensor]) <= max(_bytes(sources), _NEGLIGIBLE_BYTES)
            chosen |= {tensor} if is_no_larger and not _is_view_of_buffer(tensor) else sources
    return {x for x in chosen if not isinstance(x, Buffer) and _elements(x) >= _FEWEST_ELEMENTS}


def _narrowest(tensor: Tensor, below: frozenset[Tensor]) -> frozenset[Tensor]:
    """Empty for a tensor that reads no weight, such as a range."""
    if isinstance(tensor, Buffer):
        return frozenset([tensor])
    if not below or _is_view_of_buffer(tensor):
        return below
    must_be_stored = not isinstance(tensor, Computed) or isinstance(tensor.body, Component)
    return frozenset([tensor]) if must_be_stored or _bytes([tensor]) < _bytes(below) else below


def _is_view_of_buffer(tensor: Tensor) -> bool:
    """The layout of a copy is for the kernel that reads it to choose."""
    while isinstance(tensor, Computed) and find(Load, tensor.body) == [tensor.body]:
        (tensor,) = inputs_of(tensor)
    return isinstance(tensor, Buffer)


def _elements(tensor: Tensor) -> int:
    return math.prod(extent.constant or 0 for extent in tensor.shape)


def _bytes(tensors: Collection[Tensor]) -> int:
    return sum(_elements(tensor) * _stored_dtype(tensor).itemsize for tensor in tensors)
