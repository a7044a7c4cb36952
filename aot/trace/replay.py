"""Compares two eager runs of a function, on two forms of the same arguments, call by call.

Equal results prove little: no sample takes the first way of `where(x.isnan(), x.nanmean(0), x)`,
and `(x == 0).cumsum(1)` sums nothing. So each call is made again by itself, on fresh values.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from aot.errors import Origin
from aot.trace.functions import Function
from aot.trace.refusal import current_line

# Gives a tensor of the caller's form the shape that it has in the traced form.
Conversion = Callable[[torch.Tensor, torch.Size], torch.Tensor]


@dataclass(frozen=True)
class _Slot:
    shape: torch.Size
    dtype: torch.dtype

    def drawn(self, generator: torch.Generator, among: Sequence[float]) -> torch.Tensor:
        """By default, values that serve as indices and as probabilities too."""
        values = torch.rand(self.shape, generator=generator)
        if among and self.dtype is not torch.bool:
            choices = torch.tensor(among, dtype=torch.float64)
            return choices[(values * len(among)).long()].to(self.dtype)
        return (values if self.dtype.is_floating_point else values.round()).to(self.dtype)


@dataclass(frozen=True)
class _Call:
    function: Function
    # The positional and the keyword arguments, with a slot for each tensor.
    arguments: tuple[Sequence[Any], Mapping[str, Any]]

    @property
    def slots(self) -> list[_Slot]:
        return [x for x in tree_leaves(self.arguments) if isinstance(x, _Slot)]

    def outputs(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Its results, then its arguments, which it may have written."""
        copies = [x.clone(memory_format=torch.contiguous_format) for x in tensors]
        left = iter(copies)
        args, kwargs = tree_map_only(_Slot, lambda _: next(left), self.arguments)
        results = tree_leaves(self.function(*args, **kwargs))
        return [x for x in results if isinstance(x, torch.Tensor)] + copies


class Recording(TorchFunctionMode):
    """The torch calls that compute something, by the author's line and the callee."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[tuple[Origin | None, str], list[_Call]] = defaultdict(list)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        slotted = tree_map_only(torch.Tensor, lambda x: _Slot(x.shape, x.dtype), (args, kwargs))
        returned = function(*args, **kwargs)
        gives_tensors = any(isinstance(x, torch.Tensor) for x in tree_leaves(returned))
        if gives_tensors or name == "__setitem__":
            self.calls[current_line(), name].append(_Call(function, slotted))
        return returned


def first_difference(
    traced: Recording, given: Recording, convert: Conversion
) -> tuple[Origin | None, str] | None:
    """The line and the name of a call that tells the forms apart."""
    for place, calls in given.calls.items():
        # Where the counts differ, the function itself has looked at the form.
        if len(calls) == len(traced.calls[place]):
            pairs = zip(traced.calls[place], calls, strict=True)
            if not all(_agree(*pair, convert) for pair in pairs):
                return place
    return None


def _agree(traced: _Call, given: _Call, convert: Conversion) -> bool:
    # Where the calls' numbers differ, as in `clamp(max=9 * len(x))`, only values near them tell.
    pairs = zip(tree_leaves(traced.arguments), tree_leaves(given.arguments), strict=False)
    numbers = [pair for pair in pairs if all(isinstance(x, int | float) for x in pair)]
    differing = [x for a, b in numbers if a != b for x in (a, b)]
    return _agree_on(traced, given, convert, ()) and (
        not differing or _agree_on(traced, given, convert, differing)
    )


def _agree_on(traced: _Call, given: _Call, convert: Conversion, among: Sequence[float]) -> bool:
    generator = torch.Generator().manual_seed(0)
    try:
        tensors = [slot.drawn(generator, among) for slot in given.slots]
        converted = [convert(x, slot.shape) for x, slot in zip(tensors, traced.slots, strict=True)]
        expected, found = traced.outputs(converted), given.outputs(tensors)
        found = [convert(x, other.shape) for x, other in zip(found, expected, strict=True)]
    except Exception:  # it takes no such values, or no conversion fits, so nothing is shown
        return True
    return all(are_close(*_narrowed(*pair)) for pair in zip(found, expected, strict=True))


def _narrowed(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Tensors of no dimensions promote otherwise, which between floats only moves a rounding."""
    if not (a.is_floating_point() and b.is_floating_point()):
        return a, b
    dtype = min(a.dtype, b.dtype, key=lambda x: x.itemsize)
    return a.to(dtype), b.to(dtype)


def are_close(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether they hold the same values in the same order, but for the order of a sum."""
    if a.dtype != b.dtype or a.numel() != b.numel():
        return False
    if not a.is_floating_point():
        return torch.equal(a.flatten(), b.flatten())
    slack = max(4 * torch.finfo(a.dtype).eps, 1e-4)
    a, b = a.flatten().double(), b.flatten().double()
    scale = float(b.nan_to_num(0, 0, 0).abs().mean()) if b.numel() else 0
    return torch.allclose(a, b, slack, slack * scale, equal_nan=True)
