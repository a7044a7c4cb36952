"""Calls on tensors that need gradients."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ._functions import FUNCTIONS, ROLES

_WAY_OUT = "pass it detached, or call under torch.no_grad()"


def check_gradients(op: str, given: Mapping[str, Any]) -> None:
    """Refuse a tensor that needs a gradient which the op cannot give."""
    _, written, differentiable, _ = ROLES[op]
    for name, value in given.items():
        if name in differentiable or not _needs_gradient(value):
            continue
        if name in written:
            raise RuntimeError(f"{op}: {name} requires grad, but is written in place; {_WAY_OUT}")
        raise RuntimeError(
            f"{op}: {name} requires grad, but its gradient was not built; "
            f"add it to the op's `backward`, {_WAY_OUT}"
        )


def save(context: Any, arguments: Sequence[Any], results: Any) -> None:
    tensors = [value if isinstance(value, torch.Tensor) else None for value in arguments]
    context.save_for_backward(*tensors)
    context.others = [None if isinstance(value, torch.Tensor) else value for value in arguments]
    results = [results] if isinstance(results, torch.Tensor) else results
    context.floating = [result.is_floating_point() for result in results]


def gradients(
    op: str,
    context: Any,
    cotangents: Sequence[Any],
    call: Callable[[dict[str, Any]], Sequence[torch.Tensor]],
) -> tuple[Any, ...]:
    """One for each parameter, given a way to call the op's gradient."""
    parameters, _, differentiable, cotangent_names = ROLES[op]
    saved = zip(parameters, context.saved_tensors, context.others, strict=True)
    given = {name: other if tensor is None else tensor for name, tensor, other in saved}
    floating = (c for c, wanted in zip(cotangents, context.floating, strict=True) if wanted)
    seeds = {name: c.resolve_neg() for name, c in zip(cotangent_names, floating, strict=True)}
    present = [name for name in differentiable if given[name] is not None]
    found = dict(zip(present, call(given | seeds), strict=True))
    # The gradient of an argument that was broadcast has the full shape.
    return tuple(
        found[name].sum_to_size(given[name].shape)
        if name in found and _needs_gradient(given[name])
        else None
        for name in parameters
    )


def refuse_second_derivative(op: str) -> Any:
    raise RuntimeError(f"{op}: has no second derivative; use the eager function for that")


def record(op: str, arguments: tuple[Any, ...], out: Any) -> Any:
    if out is not None:
        raise RuntimeError(
            f"{op}: out= cannot record gradients, but a tensor requires grad; "
            "drop out=, or call under torch.no_grad()"
        )
    parameters = ROLES[op][0]
    check_gradients(op, dict(zip(parameters, arguments, strict=True)))
    for name, value in zip(parameters, arguments, strict=True):
        if not isinstance(value, torch.Tensor) and getattr(value, "shape", None):
            raise TypeError(f"{op}: {name} must be a tensor, since another one requires grad")
    return Kernel.apply(*arguments, op)  # type: ignore[no-untyped-call]


def _needs_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, *inputs: Any) -> Any:
        *arguments, op = inputs
        results = FUNCTIONS[op](**dict(zip(ROLES[op][0], arguments, strict=True)))
        context.op = op
        save(context, arguments, results)
        return results

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        op = context.op

        def call(given: dict[str, Any]) -> Any:
            if torch.is_grad_enabled():
                return Gradient.apply(op, list(given), *given.values())  # type: ignore[no-untyped-call]
            return FUNCTIONS[f"{op}_backward"](**given)

        return *gradients(op, context, cotangents, call), None


class Gradient(torch.autograd.Function):
    """Keeps a gradient in the graph, so that a second derivative raises and is not taken for 0."""

    @staticmethod
    def forward(context: Any, op: str, names: list[str], *values: Any) -> Any:
        context.op = op
        return FUNCTIONS[f"{op}_backward"](**dict(zip(names, values, strict=True)))

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        return refuse_second_derivative(context.op)
