"""Eager's answer to one call, against which built ops are judged."""

import functools
import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from aot.ir.expr import Apply
from aot.ir.node import find
from aot.ir.ops import MATH_FUNCTIONS, Op
from aot.ir.reduce import Fold
from aot.ir.tensor import Returned
from aot.manifest.model import ArrayType
from aot.reference.compare import InFloat64, differs, strays, widened
from aot.reference.jitter import Jittered
from aot.reference.placement import beside
from aot.trace.functions import Function, call_authors_function
from aot.trace.model import TracedOp
from aot.trace.run import unpack

Arguments = Mapping[str, Any]

_INEXACT = MATH_FUNCTIONS | {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.SQRT}
_NEIGHBOURS = 12
_JITTERS = 8


class Expected:
    """Making one runs the function, and raises what it raises.

    With `gradients`, the outputs that are compared are the arguments' gradients.
    """

    def __init__(
        self, traced: TracedOp, function: Function, arguments: Arguments, gradients: bool = False
    ) -> None:
        self.traced = traced
        self._gradients = gradients
        self.arguments = arguments
        self._function = function
        self._eager = self._run_eagerly(arguments)

    def mismatch(self, kernel: Function, arguments: Arguments | None = None) -> str | None:
        """What is wrong with a built op's outputs, given these values in this or another layout."""
        found = self._outputs(lambda given: kernel(**given), arguments or self.arguments)
        if list(found) != list(self._eager):
            return f"it gives {len(found)} arrays, and eager {len(self._eager)}"
        for name, value in found.items():
            eager = self._eager[name]
            if (value.dtype, value.shape) != (eager.dtype, eager.shape):
                return f"{name} is {_form(value)}, and eager's is {_form(eager)}"
            wrong = self._wrong_elements(name, value)
            if wrong.any():
                place = tuple(wrong.nonzero()[0].tolist())
                return (
                    f"{name}{list(place)} is {value[place].item()}, and eager's is "
                    f"{eager[place].item()} ({int(wrong.sum())} of {wrong.numel()} are wrong)"
                )
        return None

    def _wrong_elements(self, name: str, value: torch.Tensor) -> torch.Tensor:
        eager = self._eager[name]
        wrong = differs(value, eager)
        if not wrong.any() or not (self._gradients or _rounds(self.traced)):
            return wrong
        exact = self._exact.get(name, eager)
        exact = exact if exact.shape == eager.shape else eager
        return strays(
            value,
            eager,
            exact,
            self._scale,
            lambda: [x[name] for x in self._jittered],
            lambda: [x[name] for x in self._neighbours],
        )

    def _run_eagerly(self, arguments: Arguments) -> dict[str, torch.Tensor]:
        call = functools.partial(call_authors_function, self.traced.declaration, self._function)
        with warnings.catch_warnings(action="ignore"):
            return self._outputs(beside([*arguments.values()], call), arguments)

    def _outputs(
        self, call: Callable[[Arguments], Any], arguments: Arguments
    ) -> dict[str, torch.Tensor]:
        if self._gradients:
            return _gradients(call, arguments, self.traced.differentiable)
        written = {
            name: arguments[name].clone()
            for name, declared in self.traced.declaration.args.items()
            if isinstance(declared, ArrayType)
            and declared.written
            and arguments.get(name) is not None
        }
        with torch.no_grad():
            results = unpack(call({**arguments, **written}))[1]
        names = (
            ["the result"] if len(results) == 1 else [f"result {n}" for n in range(len(results))]
        )
        return {
            name: x.detach() for name, x in (*zip(names, results, strict=True), *written.items())
        }

    @functools.cached_property
    def _floats(self) -> dict[str, torch.Tensor]:
        tensors = {name: x for name, x in self.arguments.items() if isinstance(x, torch.Tensor)}
        return {name: x for name, x in tensors.items() if x.is_floating_point() and x.numel()}

    @functools.cached_property
    def _scale(self) -> float:
        sizes = (x.double().nan_to_num(0, 0, 0).abs().max() for x in self._floats.values())
        return max(map(float, sizes), default=1.0)

    @functools.cached_property
    def _exact(self) -> dict[str, torch.Tensor]:
        arguments = {name: widened(value) for name, value in self.arguments.items()}
        try:
            with InFloat64():
                exact = self._run_eagerly(arguments)
        except Exception:  # it needs its own dtypes: a view of the bits, say, or a custom op
            return self._eager
        return {name: widened(value) for name, value in exact.items()}

    @functools.cached_property
    def _jittered(self) -> Sequence[dict[str, torch.Tensor]]:
        runs = []
        for seed, sign in itertools.product((None, *range(_JITTERS // 2 - 1)), (1, -1)):
            generator = None if seed is None else torch.Generator().manual_seed(seed)
            try:
                with Jittered(sign, generator):
                    runs.append(self._run_eagerly(self.arguments))
            except Exception:  # moved out of the function's domain
                continue
        return runs

    @functools.cached_property
    def _neighbours(self) -> Sequence[dict[str, torch.Tensor]]:
        runs = []
        for seed, sign in itertools.product(range(_NEIGHBOURS // 2), (1, -1)):
            generator = torch.Generator().manual_seed(seed)
            moved = {name: _nudged(x, sign, generator) for name, x in self._floats.items()}
            try:
                runs.append(self._run_eagerly({**self.arguments, **moved}))
            except Exception:  # nudged out of the function's domain
                continue
        return runs


def _gradients(
    call: Callable[[Arguments], Any], arguments: Arguments, names: Sequence[str]
) -> dict[str, torch.Tensor]:
    leaves = {x: arguments[x].detach().requires_grad_() for x in names if arguments[x] is not None}
    with torch.enable_grad():
        results = unpack(call({**arguments, **leaves}))[1]
    generator = torch.Generator().manual_seed(0)
    # Sixteenths, which every dtype holds exactly.
    seeds = [(torch.randint(-31, 32, x.shape, generator=generator) / 16).to(x) for x in results]
    if live := [(x, seed) for x, seed in zip(results, seeds, strict=True) if x.requires_grad]:
        torch.autograd.backward(
            [x for x, _ in live], [seed for _, seed in live], inputs=[*leaves.values()] or None
        )
    return {
        f"the gradient of {name}": torch.zeros_like(x) if x.grad is None else x.grad
        for name, x in leaves.items()
    }


def _nudged(values: torch.Tensor, sign: int, generator: torch.Generator) -> torch.Tensor:
    reach = 1 if values.itemsize < 4 else 8
    steps = (
        (torch.randint(2, values.shape, generator=generator).to(values.device) * 2 - 1)
        * sign
        * reach
    )
    return (values.double() * (1 + steps.double() * torch.finfo(values.dtype).eps)).to(values.dtype)


def _form(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _rounds(traced: TracedOp) -> bool:
    """Whether it does float arithmetic. What only moves and compares must match exactly."""
    tensors = [tensor for variant in traced.variants for tensor in variant.program.tensors()]
    combined = [result for fold in find(Fold, *tensors) for result in fold.combiner.results]
    is_merged = any(getattr(x, "combine", None) in _INEXACT and x.dtype.is_float for x in tensors)
    return (
        is_merged
        or any(isinstance(tensor, Returned) for tensor in tensors)
        or any(x.op in _INEXACT and x.dtype.is_float for x in find(Apply, *tensors, *combined))
    )
