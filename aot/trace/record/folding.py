"""Constant folding. Ops on constants alone are recorded, and run only if a value is asked for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from aot.ir.node import postorder
from aot.trace.record.arguments import leaves, mapped


@dataclass(eq=False)
class Deferred:
    """A call that has not run yet. Each tensor among its arguments is a `Known`."""

    function: Callable[..., Any]
    args: Any = ()
    kwargs: Any = field(default_factory=dict)
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    _tensors: list[torch.Tensor] | None = None

    def run(self) -> Any:
        """After those of the calls before it that have not run either."""
        with contextlib.ExitStack() as eager:
            eager.enter_context(_disable_current_modes())
            eager.enter_context(torch._C.DisableTorchFunction())
            eager.enter_context(torch.autocast("cpu", enabled=False))
            eager.callback(torch.set_default_dtype, torch.get_default_dtype())
            for call in postorder([self], Deferred._missing_inputs):
                args, kwargs = mapped(_value_of, (call.args, call.kwargs))
                torch.set_default_dtype(call.default_dtype)
                result = call.function(*args, **kwargs)
                call._tensors = [*filter(torch.is_tensor, leaves(result))]
        return result

    def _missing_inputs(self) -> list[Deferred]:
        calls = (x.call for x in leaves(self.args, self.kwargs) if isinstance(x, Known))
        return [call for call in calls if call._tensors is None]


@dataclass(frozen=True)
class Known:
    """One of the tensors that a call gives."""

    call: Deferred
    position: int = 0

    @property
    def value(self) -> torch.Tensor:
        if self.call._tensors is None:
            self.call.run()
        assert self.call._tensors is not None
        return self.call._tensors[self.position]


def _value_of(argument: Any) -> Any:
    return argument.value if isinstance(argument, Known) else argument
