"""Traces `aot.reduce` and `aot.scan` into the same nodes as the built-in reductions."""

from collections.abc import Sequence

import torch
from torch.utils._python_dispatch import _disable_current_modes

from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Checked, Expr, Load, Parameter, Tensor, cast, const, select
from aot.ir.index import ONE
from aot.ir.node import find, postorder, replace, walk
from aot.ir.reduce import Combiner, Fold, Values, combiner
from aot.ir.tensor import Buffer, Computed, Role, inputs_of
from aot.trace.dtypes import to_torch
from aot.trace.eager.folds import Combine, Tensors, combined
from aot.trace.record.standin import Traced
from aot.trace.record.tracer import Tracer
from aot.trace.refusal import refuse
from aot.trace.rules.build import fold_dims, scan, without_unit_dims
from aot.trace.tensors.maps import Position, spliced
from aot.trace.tensors.rounding import accumulating_in_float32
from aot.trace.tensors.view import View, generate


def trace_reduce(
    tracer: Tracer,
    combine: Combine,
    tensors: Sequence[torch.Tensor],
    init: Sequence[float],
    dim: int,
    keepdim: bool,
) -> Tensors:
    operands, dim = _operands(tracer, "aot.reduce", tensors, dim)
    if not all(isinstance(value, int | float) for value in init):
        raise refuse("`init` must be known at build time", "Give plain numbers.")
    views = [x.traced for x in operands]
    identity = [const(value, x.dtype.widened) for value, x in zip(init, views, strict=True)]
    how = combiner(identity, lambda left, right: _inline(tracer, combine, views, left, right))
    results = fold_dims(how, views[0].shape, [dim], lambda i: tuple(x.load(i) for x in views))
    return _wrapped(tracer, [x if keepdim else without_unit_dims(x, [dim]) for x in results], views)


def trace_scan(
    tracer: Tracer, combine: Combine, tensors: Sequence[torch.Tensor], dim: int, reverse: bool
) -> Tensors:
    operands, dim = _operands(tracer, "aot.scan", tensors, dim)
    views = [x.traced for x in operands]
    shape = views[0].shape
    zeros = [const(0, x.dtype.widened) for x in views]
    plain = combiner(zeros, lambda left, right: _inline(tracer, combine, views, left, right))
    how = _with_identity(plain)

    def turned(index: Position) -> Position:
        return spliced(index, dim, shape[dim] - 1 - index[dim]) if reverse else index

    def at(index: Position) -> Values:
        return (*(x.load(turned(index)) for x in views), TRUE)

    def in_order(x: View) -> View:
        return generate(shape, lambda index: x.load(turned(index))) if reverse else x

    return _wrapped(tracer, [*map(in_order, scan(how, shape, dim, at)[:-1])], views)


def _with_identity(plain: Combiner) -> Combiner:
    """One more component says whether the others hold anything."""

    def combine(left: Values, right: Values) -> Values:
        (*a, has_a), (*b, has_b) = left, right
        each = zip(a, b, plain(a, b), strict=True)
        return (*(select(has_b, select(has_a, both, y), x) for x, y, both in each), has_a | has_b)

    return combiner([*plain.identity, const(False, DType.bool)], combine)


def _operands(
    tracer: Tracer, name: str, tensors: Sequence[torch.Tensor], dim: int
) -> tuple[list[Traced], int]:
    if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
        raise refuse(
            f"{name} has no compiled gradient",
            "Call it inside a torch.autograd.Function, and write the backward pass there.",
        )
    operands = [tracer.adopt(x) for x in torch.broadcast_tensors(*tensors)]
    operands[0].size(dim)  # for eager's own error
    if tracer.selections.occur_in(operands[0].traced.shape):
        raise tracer.selections.refusal()
    return operands, dim % operands[0].ndim


def _inline(
    tracer: Tracer, combine: Combine, like: Sequence[View], left: Values, right: Values
) -> Values:
    """What `combine` makes of tensors of one element, as expressions of those elements."""
    values: dict[Tensor, Expr] = {}

    def stand_in(parameter: Expr, x: View) -> Traced:
        assert isinstance(parameter, Parameter)
        buffer = Buffer(parameter.dtype, (ONE,), parameter.name, Role.TEMPORARY, None)
        values[buffer] = parameter
        return tracer.stand_in(View.of(buffer).typed(x.dtype))

    sides = [tuple(map(stand_in, side, like)) for side in (left, right)]
    results = [tracer.adopt(x).traced.as_tensor() for x in combined(combine, *sides)]
    settled = tracer.roundings.settle(results, [])
    for tensor in postorder(map(settled.__getitem__, results), inputs_of):
        if tensor not in values:
            values[tensor] = _value_of(tracer, tensor, values)
    inlined = tuple(cast(values[settled[x]], x.dtype.widened) for x in results)
    if any(not value.free <= {*left, *right} for value in inlined):
        raise _not_closed()
    return accumulating_in_float32(inlined)


def _value_of(tracer: Tracer, tensor: Tensor, values: dict[Tensor, Expr]) -> Expr:
    is_single = all(extent is ONE for extent in tensor.shape)
    if is_single and isinstance(tensor, Buffer) and (weight := tracer.constants.get(tensor)):
        if weight.names:
            raise _not_closed()
        data = bytearray(weight.data)
        with _disable_current_modes():
            return const(torch.frombuffer(data, dtype=to_torch(tensor.dtype)).item(), tensor.dtype)
    if not (is_single and isinstance(tensor, Computed)) or any(
        isinstance(node, Fold | Checked) for node in walk(tensor)
    ):
        raise _not_closed()
    return replace(tensor.body, {load: values[load.tensor] for load in find(Load, tensor)})


def _not_closed() -> Exception:
    return refuse(
        "`combine` may only do elementwise work on its arguments and on fixed numbers",
        "Pass any other tensor or run-time number as one more operand, and divide in floats.",
    )


def _wrapped(tracer: Tracer, results: Sequence[View], like: Sequence[View]) -> Tensors:
    tracer.note_origin(results)
    pairs = zip(results, like, strict=True)
    return tuple(
        tracer.stand_in(tracer.roundings.cast(a, b.dtype, required=False)) for a, b in pairs
    )
