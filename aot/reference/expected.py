"""Eager's answer to one call, against which built ops are judged."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from aot.ir.expr import Apply
from aot.ir.node import find
from aot.ir.ops import MATH_FUNCTIONS, Op
from aot.ir.reduce import Fold
from aot.ir.tensor import Returned, is_sorted
from aot.manifest.model import ArrayType
from aot.reference.compare import (
    InFloat64,
    Spread,
    differs,
    finite_sizes,
    is_identical,
    last_places,
    share_of_size,
    usual_error,
    widened,
)
from aot.reference.jitter import Jittered, Reordering, Rounding, unfused
from aot.reference.layouts import Layout
from aot.reference.placement import beside
from aot.reference.ties import StableTies
from aot.reference.traps import Repaired, Untrapped
from aot.trace.eager.loops import giving_up_after
from aot.trace.functions import Function, call_authors_function
from aot.trace.model import TracedOp
from aot.trace.run import cotangent_names, unpack

Arguments = Mapping[str, Any]
Outputs = dict[str, torch.Tensor]

_INEXACT = MATH_FUNCTIONS | {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.SQRT, Op.FMA}
# Only a wrong kernel pays for them all, as each is run when the earlier ones have not sufficed.
_JITTERS = 40
# Eager combines as a tree, and a kernel mostly in sequence, which errs more.
_OWN_COMBINER_GAIN = 16
# Of a result's size, where a GPU may round the factors of its products to 11 bits.
_TF32_SHARE = 2.0**-8
# Of a loop that its data ends. On a NaN it may never.
_MOST_STEPS, _MOST_HARD_STEPS = 50_000, 1000


class Expected:
    """Making one runs the function, and raises what it raises.

    With `gradients`, the outputs that are compared are the arguments' gradients, from all results
    but those whose cotangents are `left_out`. With `hard`, the values may be of any sizes side by
    side, so no element's error is measured against the others.
    """

    def __init__(
        self,
        traced: TracedOp,
        function: Function,
        arguments: Arguments,
        gradients: bool = False,
        *,
        hard: bool = False,
        left_out: frozenset[str] = frozenset(),
    ) -> None:
        self.traced = traced
        self.arguments = arguments
        self.gradients = gradients
        self._function = function
        self._hard = hard
        self.left_out = left_out
        self._cotangents: dict[int, torch.Tensor] = {}
        with Untrapped() if hard else contextlib.nullcontext():
            self._eager = self._run_eagerly(arguments)
        # Tiers and layouts often give the same bits, which need judging only once.
        self._passed = {name: [value] for name, value in self._eager.items()}
        self._usual_errors: Outputs = {}
        self._spreads: dict[str, Spread] = {}
        self._failed_runs = 0
        self._resized: set[str] = set()

    @property
    def results(self) -> list[torch.Tensor]:
        return [x for name, x in self._eager.items() if name not in self.arguments]

    def mismatch(
        self, kernel: Function, arguments: Arguments | None = None, layout: Layout | None = None
    ) -> str | None:
        """What is wrong with a built op's outputs, given these values in this or another layout."""
        found = self._outputs(lambda given: kernel(**given), arguments or self.arguments, layout)
        if list(found) != list(self._eager):
            return f"it gives {len(found)} arrays, and eager {len(self._eager)}"
        for name, value in found.items():
            eager = self._eager[name]
            if (value.dtype, value.shape) != (eager.dtype, eager.shape):
                if (value.dtype, value.ndim) == (eager.dtype, eager.ndim) and self._may_resize(
                    name
                ):
                    continue
                return f"{name} is {_form(value)}, and eager's is {_form(eager)}"
            if layout and name in self.arguments and layout.overrun(name):
                return f"it writes beside the elements of {name}"
            in_tf32 = value.is_cuda and self.traced.declaration.precision == "tf32"
            value = value.to(eager.device)
            if any(is_identical(value, other) for other in self._passed[name]):
                continue
            wrong = self._wrong_elements(name, value, _TF32_SHARE * in_tf32)
            if wrong.any() and not self._may_resize(name):
                place = tuple(wrong.nonzero()[0].tolist())
                return (
                    f"{name}{list(place)} is {value[place].item()}, and eager's is "
                    f"{eager[place].item()} ({int(wrong.sum())} of {wrong.numel()} are wrong)"
                )
            self._passed[name].append(value.clone())
        return None

    def may_raise(self) -> bool:
        """Whether eager raises too when it rounds otherwise, as at an index from a float."""
        while not self._failed_runs and self._jitter_once_more():
            pass
        return bool(self._failed_runs)

    def _may_resize(self, name: str) -> bool:
        """Whether its size depends on a rounding, as where a mask compares a sum."""
        has_counts = self.traced.declaration.reports_extents
        while has_counts and name not in self._resized and self._jitter_once_more():
            pass
        return name in self._resized

    def _wrong_elements(self, name: str, value: torch.Tensor, share: float) -> torch.Tensor:
        """The cheap tests come first."""
        eager = self._eager[name]
        wrong = differs(value, eager)
        allowed: torch.Tensor | float = 0.0
        if value.is_floating_point():
            allowed = share_of_size(eager, max(self.traced.declaration.tolerance or 0, share))
            allowed = allowed + last_places(eager) if self._rounds else allowed
            error = (value.double() - eager.double()).abs()
            wrong &= ~(error <= allowed)
            if self._hard and self.traced.has_own_combiner:
                # What overflows or underflows depends on the order. The second costs an ULP of 1.
                wrong &= error.isfinite() & (error > last_places(eager.new_ones(())))
            if self._rounds and not self._hard and wrong.any():
                allowed = self._usual_error(name).maximum(torch.as_tensor(allowed))
                is_near = (value.double() - self._exact[name]).abs() <= allowed
                wrong &= ~(error <= allowed) & ~is_near & differs(value, self._exact[name])
        while wrong.any():
            if self._spreads:
                wrong &= ~self._spreads[name].explains(value, allowed)
            if wrong.any() and not self._jitter_once_more():
                # Hard values that near to an error say nothing.
                return wrong & (not self._hard or self._failed_runs < _JITTERS // 2)
        return wrong

    def _usual_error(self, name: str) -> torch.Tensor:
        if name not in self._usual_errors:
            sizes = (finite_sizes(x).max() for x in self._floats)
            scale = max(map(float, sizes), default=1.0)
            self._usual_errors[name] = usual_error(self._eager[name], self._exact[name], scale)
        return self._usual_errors[name]

    def _jitter_once_more(self) -> bool:
        """Widens the spreads by one more run, if there is one."""
        if not self._spreads:
            self._spreads = {name: Spread(value) for name, value in self._eager.items()}
            self._other_runs = self._run_otherwise()
        outputs = next(self._other_runs, None)
        for name, value in (outputs or {}).items():
            self._spreads[name].add(value)
            if value.shape != self._eager[name].shape:
                self._resized.add(name)
        return outputs is not None

    def _run_otherwise(self) -> Iterator[Outputs]:
        # A kernel drops most roundings to 16 bits, and the overflows with them.
        if self._rounds and _has_narrow_floats(self.traced):
            yield self._exact
        # Under a dispatch mode, some of torch's gradient formulas multiply by a mask, not select.
        if self.gradients and self._hard:
            yield self._run_eagerly(self.arguments, forward_mode=Untrapped)
        gain = self._rounds * (_OWN_COMBINER_GAIN if self.traced.has_own_combiner else 1)
        for run in range(_JITTERS):
            try:
                with Jittered(run, gain) as jittered, contextlib.ExitStack() as modes:
                    if not run % 2:
                        modes.enter_context(unfused(run))
                    if self.traced.has_own_combiner:
                        modes.enter_context(Reordering(jittered))
                    outputs = self._run_eagerly(self.arguments)
            except Exception:  # moved out of the function's domain
                self._failed_runs += 1
                outputs = {}
            yield outputs

    def _run_eagerly(
        self, arguments: Arguments, forward_mode: Callable[[], Any] = contextlib.nullcontext
    ) -> Outputs:
        def call(given: Arguments) -> Any:
            with forward_mode(), StableTies() if self._sorts else contextlib.nullcontext():
                return call_authors_function(self.traced.declaration, self._function, given)

        patience = giving_up_after(_MOST_HARD_STEPS if self._hard else _MOST_STEPS)
        with warnings.catch_warnings(action="ignore"), patience:
            return self._outputs(beside([*arguments.values()], call), arguments)

    def _outputs(
        self, call: Callable[[Arguments], Any], arguments: Arguments, layout: Layout | None = None
    ) -> Outputs:
        if layout:
            arrays = {name: x for name, x in arguments.items() if torch.is_tensor(x)}
            arguments = {**arguments, **{name: layout.place(name, x) for name, x in arrays.items()}}
        if self.gradients:
            return self._gradients(call, arguments, layout)
        return _forward(self.traced, call, arguments, copy=layout is None)

    def _gradients(
        self, call: Callable[[Arguments], Any], arguments: Arguments, layout: Layout | None
    ) -> Outputs:
        names = [name for name in self.traced.differentiable if arguments[name] is not None]
        leaves = {name: arguments[name].detach().requires_grad_() for name in names}
        with torch.enable_grad():
            results = unpack(call({**arguments, **leaves}))[1]
        floats = [(at, x) for at, x in enumerate(results) if x.is_floating_point()]
        if not self._cotangents:  # sixteenths, which every dtype holds exactly
            generator = torch.Generator().manual_seed(0)
            for at, x in floats:
                self._cotangents[at] = torch.randint(-31, 32, x.shape, generator=generator) / 16
        used, seeds = [], []
        for name, (at, x) in zip(cotangent_names(self.traced.declaration), floats, strict=False):
            if x.requires_grad and name not in self.left_out:
                seed = self._cotangents[at].to(x)
                used.append(x)
                seeds.append(layout.place(name, seed) if layout else seed)
        if used:
            torch.autograd.backward(used, seeds, inputs=[*leaves.values()] or None)
        return {
            f"the gradient of {name}": torch.zeros_like(x) if x.grad is None else x.grad
            for name, x in leaves.items()
        }

    @functools.cached_property
    def _sorts(self) -> bool:
        return any(is_sorted(x) for each in self.traced.variants for x in each.program.tensors())

    @functools.cached_property
    def _rounds(self) -> bool:
        if self.gradients or _rounds(self.traced):
            return True
        # A norm of one element needs no arithmetic, but eager may still take a power and a root.
        rounding = Rounding()
        with rounding:
            self._run_eagerly(self.arguments)
        return rounding.is_seen

    @property
    def _floats(self) -> list[torch.Tensor]:
        tensors = [x for x in self.arguments.values() if isinstance(x, torch.Tensor)]
        return [x for x in tensors if x.is_floating_point() and x.numel()]

    @functools.cached_property
    def _exact(self) -> Outputs:
        """In float64, unless it needs its own dtypes: for a view of the bits, or a custom op."""
        arguments = {name: widened(value) for name, value in self.arguments.items()}
        exact: Outputs = {}
        with contextlib.suppress(Exception), InFloat64(), Untrapped():
            exact = self._run_eagerly(arguments)
        return {
            name: widened(exact[name] if name in exact and exact[name].shape == x.shape else x)
            for name, x in self._eager.items()
        }


def must_raise(traced: TracedOp, function: Function, arguments: Arguments) -> bool:
    """Whether a result depends on a zero divisor, or on a read that is out of range."""
    call = functools.partial(call_authors_function, traced.declaration, function)
    runs = []
    try:
        for second_way in (False, True):
            patience = giving_up_after(_MOST_HARD_STEPS)
            with warnings.catch_warnings(action="ignore"), Repaired(second_way), patience:
                runs.append(_forward(traced, call, arguments, copy=True))
    except Exception:  # for another cause, which a built op need not see
        return False
    return any(differs(runs[0][name], runs[1][name]).any() for name in runs[0])


def _forward(
    traced: TracedOp, call: Callable[[Arguments], Any], arguments: Arguments, copy: bool
) -> Outputs:
    written = {
        name: arguments[name].clone() if copy else arguments[name]
        for name, declared in traced.declaration.args.items()
        if isinstance(declared, ArrayType) and declared.written and arguments.get(name) is not None
    }
    with torch.set_grad_enabled(traced.uses_autograd):
        results = unpack(call({**arguments, **written}))[1]
    names = ["the result"] if len(results) == 1 else [f"result {n}" for n in range(len(results))]
    return {name: x.detach() for name, x in (*zip(names, results, strict=True), *written.items())}


def _form(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"


def _has_narrow_floats(traced: TracedOp) -> bool:
    tensors = [tensor for variant in traced.variants for tensor in variant.program.tensors()]
    return any(tensor.dtype.is_narrow_float for tensor in tensors)


def _rounds(traced: TracedOp) -> bool:
    """Whether it does float arithmetic. What only moves and compares must match exactly."""
    tensors = [tensor for variant in traced.variants for tensor in variant.program.tensors()]
    combined = [result for fold in find(Fold, *tensors) for result in fold.combiner.results]
    is_merged = any(getattr(x, "combine", None) in _INEXACT and x.dtype.is_float for x in tensors)
    return (
        is_merged
        or any(isinstance(x, Returned) and not is_sorted(x) for x in tensors)
        or any(x.op in _INEXACT and x.dtype.is_float for x in find(Apply, *tensors, *combined))
    )
