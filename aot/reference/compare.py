"""Whether a result is as near the truth as eager's is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# A sum's error, in float32 ULPs of its typical size.
_SLACK_ULPS = 192


class InFloat64(TorchFunctionMode):
    """Runs a function with float64 in place of every float that it names or captures."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in ("float", "half", "bfloat16"):
            function = torch.Tensor.double
        keywords = {name: widened(value) for name, value in (kwargs or {}).items()}
        return widened(function(*map(widened, args), **keywords))


def widened(value: Any) -> Any:
    if isinstance(value, torch.dtype) and value.is_floating_point:
        return torch.float64
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    return type(value)(map(widened, value)) if type(value) in (list, tuple) else value


def differs(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """Where they are unequal, NaN being equal to itself."""
    if not found.is_floating_point():
        return found.long() != expected.long()
    if found.dtype is not expected.dtype or found.itemsize == 1:
        found, expected = found.double(), expected.double()
    return (found != expected) & ~(found.isnan() & expected.isnan())


def is_identical(one: torch.Tensor, other: torch.Tensor) -> bool:
    bits = getattr(torch, f"int{8 * one.itemsize}")
    return torch.equal(one.resolve_neg().view(bits), other.resolve_neg().view(bits))


def last_places(eager: torch.Tensor) -> torch.Tensor:
    """The error that any computed element may have."""
    info = torch.finfo(eager.dtype)
    ulps = {1: 1, 2: 2}.get(eager.itemsize, 16)
    return info.eps * (ulps * finite_sizes(eager) + info.smallest_normal)


def share_of_size(eager: torch.Tensor, share: float) -> float:
    return share * float(finite_sizes(eager).max()) if share else 0.0


def usual_error(eager: torch.Tensor, exact: torch.Tensor, scale: float) -> torch.Tensor:
    """The error allowed where all inputs are of about the size `scale`. `exact` is in float64."""
    info = torch.finfo(eager.dtype)
    size = finite_sizes(torch.where(exact.isfinite(), exact, eager.double()))
    relative = {1: 1, 2: 2}.get(eager.itemsize, 16) * info.eps * size
    # With few elements, nothing tells the size of a sum that has cancelled but its inputs.
    typical = max(float(size.clamp(max=_near_top(size)).mean()), scale * (size.numel() < 64))
    slack = _SLACK_ULPS * min(info.eps, 2**-23) * typical + info.smallest_normal * info.eps
    eagers = finite_sizes(eager.double() - exact)
    # Where eager cancels, its errors elsewhere say what luck it had here; but not those of the
    # few elements at which it fell on the other side of a jump.
    excess = (eagers - relative / 4).clamp(min=0)
    elsewhere = min(float(excess.max()), max(2 * _near_top(excess), info.eps * max(typical, scale)))
    return relative + slack + 2 * eagers + 8 * elsewhere


class Spread:
    """How far each element of eager's result moves among other right ways to compute it."""

    def __init__(self, eager: torch.Tensor) -> None:
        self._eager = eager.double() if eager.is_floating_point() else eager
        self._dtype = eager.dtype
        self._reach = torch.zeros_like(eager, dtype=torch.float64)
        # An integer that moves at all, or a float that is finite only at times.
        self._unstable = torch.zeros_like(eager, dtype=torch.bool)

    def add(self, other: torch.Tensor) -> None:
        if other.shape != self._eager.shape:
            return
        moved = differs(other, self._eager)
        if self._dtype.is_floating_point:
            distance = (other.double() - self._eager).abs()
            self._reach = self._reach.maximum(distance.nan_to_num(0, 0, 0))
            moved &= ~distance.isfinite()
        self._unstable |= moved

    def explains(self, found: torch.Tensor, allowed: torch.Tensor | float) -> torch.Tensor:
        if not self._dtype.is_floating_point:
            return self._unstable
        reach = allowed + 2 * self._reach
        # Near the end of the dtype's range, a small error is an infinity.
        most = torch.finfo(self._dtype).max
        return self._unstable | ((found.double().clamp(-most, most) - self._eager).abs() <= reach)


def finite_sizes(values: torch.Tensor) -> torch.Tensor:
    """In float64, with 0 for what is not finite."""
    return values.double().nan_to_num(0, 0, 0).abs()


def _near_top(values: torch.Tensor) -> float:
    """The 99th percentile, of a spread of at most a few thousand."""
    some = values.flatten()[:: values.numel() // 4096 | 1]
    return float(some.kthvalue(-(-some.numel() * 99 // 100)).values)
