"""Lets sizes and run-time scalars pass for Python's own numbers in the author's code."""

import contextlib
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch

from aot.trace.numbers import MATH
from aot.trace.refusal import is_authors

_KINDS = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


@contextlib.contextmanager
def disguised_numbers() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in _KINDS:
            stack.enter_context(mock.patch.object(kind, "__getattribute__", _attribute))
        for name in MATH:
            stack.enter_context(mock.patch.object(math, name, _symbolic(getattr(math, name))))
        yield


def _attribute(number: Any, name: str) -> Any:
    """`isinstance` asks for `__class__`. Torch must still be told the truth."""
    if name == "__class__":
        frame: Any = sys._getframe(1)
        if is_authors(frame.f_back if frame.f_code.co_name == "__instancecheck__" else frame):
            return _KINDS[type(number)]
    return object.__getattribute__(number, name)


def _symbolic(function: Callable[..., float]) -> Callable[..., Any]:
    def call(x: Any, *base: Any) -> Any:
        if type(x) not in _KINDS:
            return function(x, *base)
        if base and function.__name__ == "log":
            return call(x) / call(*base)
        return torch.SymFloat(x.node.through(function))

    call.__name__ = function.__name__
    return call
