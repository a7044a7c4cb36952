"""Eager on values that would kill its process, or on which it raises."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from aot.dispatch_mode import DispatchMode
from aot.trace import schema

_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_POOL_GRADIENTS = {f"max_pool{rank}d_with_indices_backward": rank for rank in (2, 3)}


class Untrapped(DispatchMode):
    """The lowest integer over -1 wraps, where a processor would trap."""

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = schema.plain_name(op).strip("_"), kwargs or {}
        if _divides_integers(name, args, kwargs) or name in ("gcd", "lcm"):
            dtype = torch.result_type(*args[:2])
            a, b = (torch.as_tensor(x).to(dtype) for x in args[:2])
            lowest = torch.iinfo(dtype).min
            if name not in _DIVISIONS and lowest and ((a == lowest) | (b == lowest)).any():
                raise OverflowError(f"{name} of {lowest}")
            if lowest and (traps := (a == lowest) & (b == -1)).any():
                packet: Any = op.overloadpacket
                return packet(args[0], torch.where(traps, 1, b), **kwargs)
        if name in _POOL_GRADIENTS:
            # Eager writes past the plane for a dilated window that holds no element.
            grad, x, *settings, places = args
            is_inside = places < x.shape[-_POOL_GRADIENTS[name] :].numel()
            args = (grad.where(is_inside, 0), x, *settings, places * is_inside)
        return self.compute(op, args, kwargs)

    def compute(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        return op(*args, **kwargs)


class Repaired(Untrapped):
    """Mends a zero divisor or an index that is out of range, in one of two ways.

    A result that differs between the two depends on the bad value, so a built op must raise.
    """

    def __init__(self, second_way: bool) -> None:
        super().__init__()
        self._second_way = second_way

    def compute(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        name, args = schema.plain_name(op).strip("_"), list(args)
        if _divides_integers(name, args, kwargs) and torch.is_tensor(args[1]):
            args[1] = args[1].where(args[1] != 0, 7 if self._second_way else 1)
        elif name in ("gather", "index_select"):
            args[2] = self._within(args[2], 0, args[0].size(args[1]))
        elif name == "embedding":
            args[1] = self._within(args[1], 0, len(args[0]))
        elif name == "index" and not schema.index_masks(op, args):
            pairs = zip(args[1], args[0].shape, strict=False)
            args[1] = [x if x is None else self._within(x, -n, n) for x, n in pairs]
        return op(*args, **kwargs)

    def _within(self, index: torch.Tensor, low: int, high: int) -> torch.Tensor:
        return index.where((index >= low) & (index < high), (high - 1) * self._second_way)


def _divides_integers(name: str, args: Sequence[Any], kwargs: Any) -> bool:
    if name not in _DIVISIONS or (name == "div" and not kwargs.get("rounding_mode")):
        return False
    dtype = torch.result_type(*args[:2])
    return not dtype.is_floating_point and dtype is not torch.bool
