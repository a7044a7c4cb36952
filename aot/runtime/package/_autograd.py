"""Calls on tensors that need gradients."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from ._functions import FUNCTIONS, LINEAR, ROLES, SEEDED, bind
from ._seeds import fresh_seed

# Runs the named op on arguments by name: as the plain function, or through `torch.ops`.
Run = Callable[[str, Mapping[str, Any]], Any]

_WAY_OUT = "pass it detached, or call under torch.no_grad()"


def needs_gradient(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.requires_grad


def record_plain_call(op: str, arguments: tuple[Any, ...], out: Any, weights: object) -> Any:
    if out is not None:
        raise RuntimeError(
            f"{op}: out= cannot record gradients, but a tensor requires grad; "
            "drop out=, or call under torch.no_grad()"
        )
    given = dict(zip(ROLES[op][0], arguments, strict=True))
    functions = FUNCTIONS if weights is None else bind(weights)
    return record(op, given, lambda name, values: functions[name](**values))


def record(op: str, given: Mapping[str, Any], run: Run) -> Any:
    """Refuses a tensor that needs a gradient which the op cannot give."""
    parameters, written, differentiable, _ = ROLES[op]
    if op in SEEDED and given["seed"] is None:  # the gradient needs the same one
        given = {**given, "seed": fresh_seed(op, given.values())}
    arguments = [given[name] for name in parameters]
    if (forward := op.removesuffix("_backward")) != op and forward in ROLES:
        return Gradient.apply(forward, run, *arguments)  # type: ignore[no-untyped-call]
    for name, value in given.items():
        if not isinstance(value, torch.Tensor) and getattr(value, "shape", None):
            raise TypeError(f"{op}: {name} must be a tensor, since another one requires grad")
        if name in differentiable or not needs_gradient(value):
            continue
        if name in written:
            raise RuntimeError(f"{op}: {name} requires grad, but is written in place; {_WAY_OUT}")
        raise RuntimeError(
            f"{op}: {name} requires grad, but its gradient was not built; "
            f"add it to the op's `backward`, {_WAY_OUT}"
        )
    return Kernel.apply(op, run, *arguments)  # type: ignore[no-untyped-call]


def _run_in_order(run: Run, op: str, arguments: tuple[Any, ...]) -> Any:
    return run(op, dict(zip(ROLES[op][0], arguments, strict=True)))


class Kernel(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, op: str, run: Run, *arguments: Any) -> Any:
        results = _run_in_order(run, op, arguments)
        context.op, context.run = op, run
        context.set_materialize_grads(False)  # zeros for a result left out would turn inf into NaN
        context.save_for_backward(*(x if isinstance(x, torch.Tensor) else None for x in arguments))
        context.others = [None if isinstance(x, torch.Tensor) else x for x in arguments]
        listed = [results] if isinstance(results, torch.Tensor) else results
        context.floating = [result.is_floating_point() for result in listed]
        return results

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        parameters, _, differentiable, cotangent_names = ROLES[context.op]
        saved = zip(parameters, context.saved_tensors, context.others, strict=True)
        given = {name: other if tensor is None else tensor for name, tensor, other in saved}
        floating = (c for c, wanted in zip(cotangents, context.floating, strict=True) if wanted)
        named = zip(cotangent_names, floating, strict=True)
        seeds = {name: seed.resolve_neg() for name, seed in named if seed is not None}
        if not seeds:
            return (None,) * (2 + len(parameters))
        gradient, given = f"{context.op}_backward", given | dict.fromkeys(cotangent_names)

        def run(seeds: Mapping[str, torch.Tensor]) -> Any:
            if torch.is_grad_enabled():
                return record(gradient, {**given, **seeds}, context.run)
            return context.run(gradient, {**given, **seeds})

        if gradient in LINEAR and len(seeds) < len(cotangent_names):
            parts = (run({name: seed}) for name, seed in seeds.items())
            results = [sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True)]
        else:
            results = run(seeds)
        present = [name for name in differentiable if given[name] is not None]
        found = dict(zip(present, results, strict=True))
        # The gradient of an argument that was broadcast has the full shape.
        gradients = (
            found[name].sum_to_size(given[name].shape)
            if name in found and needs_gradient(given[name])
            else None
            for name in parameters
        )
        return None, None, *gradients


class Gradient(torch.autograd.Function):
    """Keeps a gradient in the graph, so that a second derivative raises and is not taken for 0."""

    @staticmethod
    def forward(context: Any, op: str, run: Run, *arguments: Any) -> Any:
        context.op = op
        return _run_in_order(run, f"{op}_backward", arguments)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> Any:
        raise RuntimeError(
            f"{context.op}: has no second derivative; use the eager function for that"
        )
