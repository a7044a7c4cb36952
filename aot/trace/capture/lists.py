"""Python lists that hold run-time numbers or tensors, which torch would read as plain values."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from aot.trace.capture.composites import number_as_tensor
from aot.trace.record.standin import Traced
from aot.trace.sizes.numbers import SYMBOLIC

# Torch takes a shorter list for a tuple of subscripts, if some item is more than a number.
_LONGEST_KEY = 32


def tensor_of(data: Any, dtype: torch.dtype | None = None, **_: object) -> torch.Tensor:
    """`torch.tensor`, of run-time numbers and tensors of one element."""
    if dtype is None:
        with _disable_current_modes():
            dtype = torch.tensor([*map(_hint, numbers_in(data))]).dtype
    if isinstance(data, torch.Tensor):
        return data.detach().reshape(()).to(dtype)
    if isinstance(data, list | tuple):
        return torch.stack([tensor_of(item, dtype) for item in data])
    return number_as_tensor(data, dtype)


def with_lists_joined(key: Any) -> Any:
    """A subscript, with a tensor for each list that holds run-time numbers or tensors."""
    if isinstance(key, list) and len(key) < _LONGEST_KEY and any(map(_makes_a_key, key)):
        key = tuple(key)

    def joined(part: Any) -> Any:
        if not isinstance(part, list | tuple) or not (has_symbols(part) or lists_tensors(part)):
            return part
        places = tensor_of(part)
        return places if places.dtype in (torch.bool, torch.uint8) else places.long()

    return tuple(map(joined, key)) if isinstance(key, tuple) else joined(key)


def _makes_a_key(item: Any) -> bool:
    return item is None or item is ... or isinstance(item, torch.Tensor | Sequence | slice)


def _hint(number: Any) -> Any:
    if isinstance(number, Traced):
        return torch.zeros((), dtype=number.dtype)
    return number.node.hint if isinstance(number, SYMBOLIC) else number


def lists_tensors(*values: Any) -> bool:
    lists = [value for value in values if isinstance(value, list | tuple)]
    return any(isinstance(item, Traced) for item in numbers_in(lists))


def numbers_in(value: Any) -> list[Any]:
    is_nested = isinstance(value, list | tuple)
    return [x for item in value for x in numbers_in(item)] if is_nested else [value]


def has_symbols(*values: Any) -> bool:
    return any(isinstance(value, SYMBOLIC) for value in numbers_in(values))
