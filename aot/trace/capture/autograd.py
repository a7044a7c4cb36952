"""Runs autograd's engine inside a trace: for an op's gradient, and where the function calls it."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.nn.attention import SDPBackend, sdpa_kernel

from aot.ir.node import postorder
from aot.trace.record.tracer import Tracer
from aot.trace.refusal import UnsupportedError, as_authors, refuse

Tensors = Sequence[torch.Tensor]

_OWN_BACKWARD = (
    "Give that step a backward of your own, in a torch.autograd.Function, or do it outside the op."
)


class NeedsAutograd(BaseException):
    """Ends a run that was begun without it. No `except Exception` of the author's may catch it."""


def has_own_backward(outputs: Tensors) -> bool:
    """Whether an `autograd.Function` of the author's is on the way to them."""
    return any(isinstance(node, BackwardCFunction) for node in _nodes(outputs))


def _nodes(outputs: Tensors) -> list[Any]:
    roots: list[Any] = [x.grad_fn for x in outputs if x.grad_fn]
    return postorder(roots, lambda node: [x for x, _ in node.next_functions if x])


@contextlib.contextmanager
def recording(enabled: bool, is_grad_mode: bool) -> Iterator[None]:
    # Below autograd, layers such as layer_norm reach the tracer whole. With it, views must be
    # replayed, or the gradient of a write into one would go through as_strided.
    tracking = torch.autograd.grad_mode._force_original_view_tracking
    with (
        torch.set_grad_enabled(is_grad_mode),
        tracking(True) if enabled else torch._C._AutoDispatchBelowADInplaceOrView(),
        sdpa_kernel(SDPBackend.MATH) if enabled else contextlib.nullcontext(),
    ):
        yield


def run_backward(
    tracer: Tracer,
    outputs: Tensors,
    seeds: Sequence[torch.Tensor | None],
    inputs: Tensors,
    *,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    allow_unused: bool = True,
    accumulates: bool = False,
) -> Sequence[torch.Tensor | None]:
    """`torch.autograd.grad` would run the author's backward with our function mode off."""
    with _blaming_the_forward(tracer, outputs):
        found: Sequence[torch.Tensor | None] = (
            torch.autograd.Variable._execution_engine.run_backward(
                tuple(outputs),
                tuple(seeds),
                create_graph if retain_graph is None else retain_graph,
                create_graph,
                tuple(inputs),
                allow_unreachable=allow_unused,
                accumulate_grad=accumulates,
            )
        )
    return found


def trace_grad(
    tracer: Tracer,
    outputs: Tensors,
    inputs: Tensors,
    *,
    grad_outputs: Any,
    only_inputs: bool,
    is_grads_batched: bool,
    materialize_grads: bool,
    **settings: Any,
) -> tuple[torch.Tensor | None, ...]:
    """`torch.autograd.grad`, with its arguments as it hands them to a mode."""
    if is_grads_batched:
        raise refuse("batched gradients are not supported", "Leave out `vectorize`, or loop.")
    seeds = _seeds(outputs, grad_outputs)
    found = run_backward(tracer, outputs, seeds, inputs, **settings)
    if not materialize_grads:
        return tuple(found)
    return tuple(
        torch.zeros_like(x) if y is None else y for x, y in zip(inputs, found, strict=True)
    )


def trace_backward(tracer: Tracer, tensors: Any, *, inputs: Any, **settings: Any) -> None:
    """`Tensor.backward` and `torch.autograd.backward`, likewise."""
    gradient = settings.pop("gradient" if "gradient" in settings else "grad_tensors")
    outputs, wanted = (_listed(x) for x in (tensors, inputs))
    leaves = wanted or [x.variable for x in _nodes(outputs) if hasattr(x, "variable")]
    if any(tracer.is_given(x) for x in leaves):
        raise refuse(
            "backward() adds to the .grad of an argument or a captured tensor",
            "Return torch.autograd.grad(...), or differentiate x.detach().requires_grad_().",
        )
    run_backward(tracer, outputs, _seeds(outputs, gradient), wanted, accumulates=True, **settings)


def _listed(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors or ())


def _seeds(outputs: Tensors, given: Any) -> Sequence[torch.Tensor | None]:
    seeds = _listed(given) or [None] * len(outputs)
    for output, seed in zip(outputs, seeds, strict=True):
        if seed is None and output.numel() != 1:
            raise RuntimeError("grad can be implicitly created only for scalar outputs")
        if seed is not None and seed.shape != output.shape:
            raise RuntimeError("a gradient's shape differs from its output's")
    return [torch.ones_like(x) if y is None else y for x, y in zip(outputs, seeds, strict=True)]


@contextlib.contextmanager
def _blaming_the_forward(tracer: Tracer, outputs: Tensors) -> Iterator[None]:
    """Torch's formulas run under no line of the author's, so name the one that they are for."""
    started: list[int] = []
    for node in _nodes(outputs):
        node.register_prehook(functools.partial(_note_start, started, node._sequence_nr()))
    try:
        yield
    except Exception as error:
        line = tracer.recorded_at.get(started[-1]) if started else None
        found = as_authors(error, line)
        if found.origin != line:  # in a backward of the author's own
            raise
        way_out = _OWN_BACKWARD if isinstance(found, UnsupportedError) else found.way_out
        raise type(found)(f"in this line's gradient, {found.cause}", way_out, line) from error


def _note_start(started: list[int], sequence_number: int, _: object) -> None:
    started.append(sequence_number)
