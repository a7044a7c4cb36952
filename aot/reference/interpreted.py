"""A traced op as a callable that runs on the interpreter, for tests that need no compiler."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from aot.ir.dtypes import DType
from aot.ir.index import Index, Size, evaluate
from aot.ir.node import find
from aot.ir.printer import index_text
from aot.ir.tensor import Buffer, Program, Role
from aot.manifest.forms import LEADING_EXTENTS, LEADING_RANK, form_sizes
from aot.manifest.model import CAPACITY, ArrayType, Dimension, OpDeclaration
from aot.reference.interpret import interpret
from aot.trace.case import leading_dim
from aot.trace.dtypes import to_torch
from aot.trace.functions import Function
from aot.trace.model import Returns, TracedOp, Variant
from aot.trace.sizes.conditions import is_met, symbols_of

Runner = Callable[[Program, Mapping[str, Any], Mapping[str, int]], dict[Buffer, torch.Tensor]]


def interpreted(traced: TracedOp, run_program: Runner = interpret) -> Function:
    """It takes keyword arguments, all of them."""

    def call(**arguments: Any) -> Any:
        run = functools.partial(
            _run_trimmed if traced.declaration.reports_extents else _run,
            run_program,
            traced.declaration,
        )
        if traced.gradient and torch.is_grad_enabled():
            inputs = [
                arguments[name] for name in traced.differentiable if arguments[name] is not None
            ]
            results = _Recorded.apply(run, traced, arguments, *inputs)  # type: ignore[no-untyped-call]
        else:
            results = run(traced, arguments)
        return results[0] if traced.returns is Returns.ARRAY else results or None

    return call


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, run: Any, traced: TracedOp, arguments: Mapping[str, Any], *_: Any) -> Any:
        ctx.run, ctx.traced, ctx.arguments = run, traced, arguments
        ctx.set_materialize_grads(False)
        results = run(traced, arguments)
        ctx.floating = [result.is_floating_point() for result in results]
        return results

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor | None) -> Any:
        gradient = ctx.traced.gradient
        names = [name for name in gradient.parameters if name not in ctx.traced.parameters]
        seeds = dict(zip(names, itertools.compress(grads, ctx.floating), strict=True))
        groups = [seeds]
        if gradient.is_linear and any(seed is None for seed in seeds.values()):
            used = (name for name in names if seeds[name] is not None)
            groups = [dict.fromkeys(names) | {name: seeds[name]} for name in used]
        parts = [ctx.run(gradient, {**ctx.arguments, **group}) for group in groups]
        return None, None, None, *(sum(x[1:], x[0]) for x in zip(*parts, strict=True))


def _run_trimmed(
    run_program: Runner, declaration: OpDeclaration, traced: TracedOp, arguments: Mapping[str, Any]
) -> tuple[torch.Tensor, ...]:
    """Less the report, and cut to the extents that it gives."""
    *results, report = _run(run_program, declaration, traced, arguments)
    is_met, need, *lengths = report.tolist()
    if need > arguments.get(CAPACITY.name, 0):
        return _run_trimmed(run_program, declaration, traced, {**arguments, CAPACITY.name: need})
    if not is_met:
        raise ValueError("needs other sizes than the data gave")
    for position, dim, extent in zip(*(lengths[at::3] for at in range(3)), strict=True):
        results[position] = results[position].narrow(dim, 0, extent)
    return tuple(results)


def _run(
    run_program: Runner, declaration: OpDeclaration, traced: TracedOp, arguments: Mapping[str, Any]
) -> tuple[torch.Tensor, ...]:
    """`declaration` is the author's, also where `traced` is a gradient."""
    shapes = {name: tuple(x.shape) for name, x in arguments.items() if torch.is_tensor(x)}
    form = form_sizes(declaration.args, shapes)
    leading = [form[size.name] for size in LEADING_EXTENTS[: form.get(LEADING_RANK.name, 0)]]

    def flattened(name: str, dim: int | None) -> Any:
        if dim is None:
            return arguments[name]
        shape = shapes[name]
        return arguments[name].reshape(
            *shape[:dim], math.prod(leading), *shape[dim + len(leading) :]
        )

    flat = dict(arguments)
    for name, declared in declaration.args.items():
        if isinstance(declared, ArrayType) and name in shapes:
            flat[name] = flattened(name, leading_dim([x.extent for x in declared.dimensions]))
    sizes = _sizes(declaration, flat) | form
    variant = _chosen(traced, arguments, sizes)
    arrays = variant.program.interface.arrays
    for array in (x for x in arrays if x.role is Role.ARGUMENT and x.name not in declaration.args):
        given = zip(array.shape, flattened(array.name, array.leading).shape, strict=True)
        sizes = {x.atom.name: n for x, n in given if isinstance(x.atom, Size)} | sizes
    flat |= {x.name: flattened(x.name, x.leading) for x in arrays if x.role is Role.ARGUMENT}
    outputs = run_program(variant.program, flat, sizes)
    for buffer, value in outputs.items():
        if buffer.leading is not None:
            dim, shape = buffer.leading, value.shape
            outputs[buffer] = value.reshape([*shape[:dim], *leading, *shape[dim + 1 :]])
        if buffer.role is Role.ARGUMENT:
            arguments[buffer.name].copy_(outputs[buffer])
    return tuple(outputs[x] for x in arrays if x.role is Role.RESULT)


def _chosen(traced: TracedOp, arguments: Mapping[str, Any], sizes: Mapping[str, int]) -> Variant:
    rivals = [x for x in traced.variants if _takes(x, arguments)]
    variant = next((x for x in rivals if is_met(x.applies, sizes)), None)
    if variant is None:
        causes = (bad.condition for x in rivals for bad in x.bad_indices)
        error = IndexError if any(is_met(cause, sizes) for cause in causes) else ValueError
        raise error(f"no variant of {traced.declaration.name} takes {sizes}")
    for integer in find(Index, *variant.checked_integers):
        if abs(evaluate(integer, sizes)) > DType.int64.highest:
            raise ValueError(f"needs {index_text(integer)} to fit int64, but got {sizes}")
    return variant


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
