"""Which torch calls a function makes, and on which tensors: all that autograd follows."""

import itertools
from collections.abc import Hashable, MutableMapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary


class Dataflow:
    def __init__(self) -> None:
        self._calls: list[Hashable] = []
        self._count = itertools.count()
        self._numbers: MutableMapping[torch.Tensor, int] = WeakIdKeyDictionary()

    def note(self, function: Any, arguments: Any, found: Any) -> None:
        """A query, which gives a number or a shape, is left out."""
        if found is None or any(map(torch.is_tensor, tree_leaves(found))):
            given = tree_leaves((arguments, found))
            flags = (x for x in given if type(x) is bool)  # as in set_grad_enabled(False)
            self._calls.append(
                (function, *map(self._number, filter(torch.is_tensor, given)), *flags)
            )

    def calls(self) -> Hashable:
        return tuple(self._calls)

    def _number(self, tensor: torch.Tensor) -> Hashable:
        """An argument goes by its name."""
        if tensor not in self._numbers:
            self._numbers[tensor] = next(self._count)
        return getattr(tensor, "argument", None) or self._numbers[tensor]
