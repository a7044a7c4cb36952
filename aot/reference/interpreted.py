"""A traced op as a callable that runs on the interpreter, for tests that need no compiler."""

from collections.abc import Mapping
from typing import Any

import torch

from aot.ir.index import evaluate
from aot.ir.tensor import Role
from aot.manifest.model import ArrayType, Dimension, OpDeclaration
from aot.reference.interpret import interpret
from aot.trace.conditions import is_met, symbols_of
from aot.trace.dtypes import to_torch
from aot.trace.functions import Function
from aot.trace.model import Returns, TracedOp, Variant


def interpreted(traced: TracedOp) -> Function:
    """It takes keyword arguments, all of them, with one dimension for a `...`."""

    def call(**arguments: Any) -> Any:
        if traced.gradient and torch.is_grad_enabled():
            inputs = [
                arguments[name] for name in traced.differentiable if arguments[name] is not None
            ]
            results = _Recorded.apply(traced, arguments, *inputs)  # type: ignore[no-untyped-call]
        else:
            results = _run(traced, arguments)
        return results[0] if traced.returns is Returns.ARRAY else results or None

    return call


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traced: TracedOp, arguments: Mapping[str, Any], *_: Any) -> Any:
        ctx.traced, ctx.arguments = traced, arguments
        return _run(traced, arguments)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> Any:
        names = [
            name for name in ctx.traced.gradient.parameters if name not in ctx.traced.parameters
        ]
        cotangents = dict(zip(names, filter(torch.is_floating_point, grads), strict=True))
        return None, None, *_run(ctx.traced.gradient, {**ctx.arguments, **cotangents})


def _run(traced: TracedOp, arguments: Mapping[str, Any]) -> tuple[torch.Tensor, ...]:
    sizes = _sizes(traced.declaration, arguments)
    rivals = [x for x in traced.variants if _takes(x, arguments)]
    variant = next((x for x in rivals if is_met(x.condition, sizes)), None)
    if variant is None:
        error = IndexError if any(is_met(x.bad_index, sizes) for x in rivals) else ValueError
        raise error(f"no variant of {traced.declaration.name} takes {sizes}")
    outputs = interpret(variant.program, arguments, sizes)
    for buffer, value in outputs.items():
        if buffer.role is Role.ARGUMENT:
            arguments[buffer.name].copy_(value)
    return tuple(outputs[x] for x in variant.program.interface.arrays if x.role is Role.RESULT)


def _takes(variant: Variant, arguments: Mapping[str, Any]) -> bool:
    arrays = [x for x in variant.program.interface.arrays if x.role is Role.ARGUMENT]
    return (
        variant.absent == {name for name, value in arguments.items() if value is None}
        and all(repr(arguments[name]) == repr(value) for name, value in variant.choices.items())
        and all(arguments[x.name].dtype == to_torch(x.dtype) for x in arrays)
    )


def _sizes(declaration: OpDeclaration, arguments: Mapping[str, Any]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    equations: list[tuple[Dimension, int]] = []
    for name, declared in declaration.args.items():
        if arguments[name] is None:
            continue
        if isinstance(declared, ArrayType):
            equations += zip(declared.dimensions, arguments[name].shape, strict=True)
        elif declared.kind is int:
            sizes[declared.size.name if declared.size else name] = arguments[name]
    equations.sort(key=lambda equation: equation[0].may_broadcast and equation[1] == 1)
    for dimension, found in equations * len(equations):
        match [x for x in symbols_of(dimension.extent) if x.name not in sizes]:
            case [size]:
                at_0, at_1 = (evaluate(dimension.extent, sizes | {size.name: n}) for n in (0, 1))
                sizes[size.name] = (found - at_0) // (at_1 - at_0 or 1)
    return sizes
