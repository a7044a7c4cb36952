"""Subscripts that torch's parser refuses or reads: run-time integers, and tensors of one index."""

from typing import Any

import torch

from aot.ir.expr import at_least
from aot.trace.record.standin import Traced
from aot.trace.record.tracer import Tracer
from aot.trace.rules.build import checked_index
from aot.trace.sizes.numbers import Number


def with_places_selected(tracer: Tracer, x: torch.Tensor, key: Any) -> tuple[torch.Tensor, Any]:
    """The view that those parts of the key select, and the rest of the key."""
    parts = list(key) if isinstance(key, tuple) else [key]
    if not any(map(_is_place, parts)):
        return x, key
    if sum(map(_width, parts)) > x.ndim:
        raise IndexError(f"too many indices for tensor of dimension {x.ndim}")
    for at in reversed(range(len(parts))):
        if _is_place(parts[at]):
            is_from_end = any(earlier is ... for earlier in parts[:at])
            dim = -sum(map(_width, parts[at:])) if is_from_end else sum(map(_width, parts[:at]))
            place = parts.pop(at)
            x = x.select(dim, _loaded(tracer, place, x, dim) if torch.is_tensor(place) else place)
    return x, tuple(parts) or ...


def assigned_as_copy(x: torch.Tensor, key: Any, value: Any) -> bool:
    """Does `x[key] = value` if the key gives a view. Torch's way would fork on every size of 1."""
    parts = key if isinstance(key, tuple) else (key,)
    is_view = all(part is None or part is ... or type(part) in (int, slice) for part in parts)
    if not (is_view and isinstance(value, torch.Tensor) and 0 < value.ndim <= (to := x[key]).ndim):
        return False
    if to.requires_grad or not _is_same_view(to, value):  # as it is after `x[key] += 1`
        to.copy_(value)
    return True


def _is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    if not (isinstance(a, Traced) and isinstance(b, Traced)):
        return False
    return vars(a.traced) == vars(b.traced)


def _is_mask(part: Any) -> bool:
    return isinstance(part, torch.Tensor) and part.dtype in (torch.bool, torch.uint8)


def _is_place(part: Any) -> bool:
    if isinstance(part, Traced):
        return not (part.ndim or _is_mask(part) or part.is_floating_point())
    return isinstance(part, torch.SymInt)


def _width(part: Any) -> int:
    """How many dimensions it indexes."""
    if part is None or part is ... or isinstance(part, bool):
        return 0
    return int(part.ndim) if _is_mask(part) else 1


def _loaded(tracer: Tracer, place: torch.Tensor, x: torch.Tensor, dim: int) -> torch.SymInt:
    view, extent = tracer.adopt(place).traced, tracer.adopt(x).traced.shape[dim]
    if not tracer.path.is_counted(extent) and not tracer.path.holds(at_least(extent, 1)):
        raise IndexError("index is out of bounds for a dimension of size 0")
    tracer.writes.note_reads([view])
    index, _ = checked_index(view.load(()), extent, wraps=True)
    return torch.SymInt(Number(tracer.numbers, index, 0))
