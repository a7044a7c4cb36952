"""A built op runs where its arguments are, whatever the function creates or captures on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from aot.trace.functions import Function


def beside(arguments: Sequence[object], function: Function) -> Function:
    """The function, made to run eagerly on the arguments' device in the same way."""
    device = next((x.device for x in arguments if isinstance(x, torch.Tensor)), None)
    if device is None or device.type == "cpu":
        return function
    mover = _Mover(device)

    def placed(*args: object, **keywords: object) -> Any:
        with device, mover:
            return tree_map_only(torch.Tensor, mover.moved, function(*args, **keywords))

    return placed


class _Mover(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        # Each is copied once, which keeps copies out of a timed call.
        self._copies: dict[torch.Tensor, torch.Tensor] = {}

    def moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.device == self._device:
            return tensor
        if tensor not in self._copies:
            self._copies[tensor] = tensor.to(self._device)
        return self._copies[tensor]

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        if any(x.device == self._device for x in tensors):
            args, kwargs = tree_map_only(torch.Tensor, self.moved, (args, kwargs))
        return function(*args, **(kwargs or {}))
