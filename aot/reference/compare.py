"""Whether a result is as near the truth as eager's is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

# A sum's error, in float32 ULPs of its typical size.
_SLACK_ULPS = 192
# The share of an integer result that may sit so near a tie that it falls the other way.
_MOST_TIES = 0.05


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
    found, expected = found.double(), expected.double()
    return (found != expected) & ~(found.isnan() & expected.isnan())


def strays(
    found: torch.Tensor,
    eager: torch.Tensor,
    exact: torch.Tensor,
    scale: float,
    jittered: Callable[[], Sequence[torch.Tensor]],
    neighbours: Callable[[], Sequence[torch.Tensor]],
) -> torch.Tensor:
    """Where a computed result is wrong.

    `exact` was computed in float64, and `scale` is the size of the inputs. `jittered` are eager's
    results with its ops rounded otherwise, and `neighbours` those for inputs a few ULPs away.
    They show where a function jumps, is steep or cancels.
    """
    wrong = differs(found, eager)
    if not wrong.any():
        return wrong
    allowed = torch.zeros_like(found, dtype=torch.int64)
    if found.is_floating_point():
        allowed = _allowed_error(eager, exact, scale)
        found, eager, exact = found.double(), eager.double(), exact.double()
        wrong &= ~((found - exact).abs() <= allowed) & ~((found - eager).abs() <= allowed)
        wrong &= differs(found, exact)
    if wrong.any():
        wrong &= ~_is_among(found, eager, jittered(), allowed)
    # Nudged inputs would also excuse a tie that is always broken the wrong way.
    if wrong.any() and (found.is_floating_point() or wrong.sum() <= 2 + _MOST_TIES * wrong.numel()):
        wrong &= ~_is_among(found, eager, (exact, *neighbours()), allowed)
    return wrong


def _is_among(
    found: torch.Tensor, eager: torch.Tensor, others: Sequence[torch.Tensor], allowed: torch.Tensor
) -> torch.Tensor:
    nearby = torch.stack([x.to(allowed.dtype) for x in (eager, *others)])
    if found.is_floating_point():  # one that is not finite must not excuse everything
        nearby = torch.where(nearby.isfinite(), nearby, eager)
    found = found.to(allowed.dtype)
    return (found >= nearby.amin(0) - allowed) & (found <= nearby.amax(0) + allowed)


def _allowed_error(eager: torch.Tensor, exact: torch.Tensor, scale: float) -> torch.Tensor:
    info = torch.finfo(eager.dtype)
    size = torch.where(exact.isfinite(), exact, eager.double()).nan_to_num(0, 0, 0).abs()
    relative = {1: 1, 2: 2}.get(eager.itemsize, 16) * info.eps * size
    # With few elements, nothing tells the size of a sum that has cancelled but its inputs.
    typical = max(float(size.clamp(max=_near_top(size)).mean()), scale * (size.numel() < 64))
    slack = _SLACK_ULPS * min(info.eps, 2**-23) * typical + info.smallest_normal * info.eps
    eagers = (eager.double() - exact).nan_to_num(0, 0, 0).abs()
    # Where eager cancels, its errors elsewhere say what luck it had here; but not those of the
    # few elements at which it fell on the other side of a jump.
    excess = (eagers - relative / 4).clamp(min=0)
    elsewhere = min(float(excess.max()), max(2 * _near_top(excess), info.eps * max(typical, scale)))
    return relative + slack + 2 * eagers + 8 * elsewhere


def _near_top(values: torch.Tensor) -> float:
    return float(values.flatten().kthvalue(-(-values.numel() * 99 // 100)).values)
