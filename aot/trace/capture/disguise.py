"""Lets the stand-ins pass for Python's own numbers and for plain tensors in the author's code."""

import builtins
import contextlib
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from aot.trace.capture import layers
from aot.trace.capture.shapes import WatchedShape
from aot.trace.record.standin import Traced
from aot.trace.refusal import is_authors, is_in_project, is_torch_nn
from aot.trace.sizes.numbers import MATH

_KINDS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_PLAIN_TYPES: dict[type, type] = {Traced: torch.Tensor, WatchedShape: torch.Size, **_KINDS}

# For an attribute of some module or class, what stands in its place.
Substitutes = Mapping[tuple[Any, str], Any]


@contextlib.contextmanager
def disguised(substitutes: Substitutes) -> Iterator[None]:
    substitutes = {**substitutes, **layers.SUBSTITUTES}
    substitutes |= {(math, x): _symbolic(getattr(math, x)) for x in MATH}
    by_identity = {id(getattr(*place)): new for place, new in substitutes.items()}
    with contextlib.ExitStack() as stack:
        for place, new in (*substitutes.items(), *_CORRECTIONS.items()):
            stack.enter_context(mock.patch.object(*place, new, create=place in _CORRECTIONS))
        # `from math import sqrt` has kept the original.
        for scope in _authors_scopes():
            names = {x: by_identity[id(old)] for x, old in scope.items() if id(old) in by_identity}
            stack.enter_context(_shadowed(scope, names | ({} if "type" in scope else _TYPE)))
        yield


def _authors_scopes() -> list[dict[str, Any]]:
    scopes = (vars(x) for x in [*sys.modules.values()] if type(x) is ModuleType)
    return [scope for scope in scopes if is_in_project(scope.get("__file__") or "")]


@contextlib.contextmanager
def _shadowed(scope: dict[str, Any], names: Mapping[str, Any]) -> Iterator[None]:
    """Unlike `patch.dict`, this keeps what the function itself assigns."""
    before = {name: scope[name] for name in names if name in scope}
    scope.update(names)
    try:
        yield
    finally:
        for name in (name for name, value in names.items() if scope.get(name) is value):
            del scope[name]
        scope |= {name: value for name, value in before.items() if name not in scope}


class _LikeType(type):
    def __call__(cls, *arguments: Any) -> Any:
        found = builtins.type(*arguments)
        return _PLAIN_TYPES.get(found, found)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, builtins.type)


_TYPE = {"type": _LikeType("type", (), {})}


def _symbolic(function: Callable[..., float]) -> Callable[..., Any]:
    def call(x: Any, *base: Any) -> Any:
        if type(x) not in _KINDS:
            return function(x, *base)
        if base and function.__name__ == "log":
            return call(x) / call(*base)
        return torch.SymFloat(x.node.through(function))

    call.__name__ = function.__name__
    return call


def plain_number(number: Any) -> Any:
    """The value itself, which is refused unless it can have only a few."""
    return _KINDS.get(type(number), lambda x: x)(number)


def _attribute(number: Any, name: str) -> Any:
    """`isinstance` asks for `__class__`. Torch must be told the truth, but for its layers."""
    kind = _KINDS[type(number)]
    if name == "__class__" or (hasattr(kind, name) and not hasattr(type(number), name)):
        frame: Any = sys._getframe(1)
        asker = frame.f_back if frame.f_code.co_name == "__instancecheck__" else frame
        if is_authors(asker) or is_torch_nn(asker):
            return kind if name == "__class__" else getattr(plain_number(number), name)
    return object.__getattribute__(number, name)


def _rounded(number: Any, digits: Any = None) -> Any:
    """To the nearest multiple of a power of ten, and between two to the even one."""
    if digits is None or digits >= 0:
        return number
    unit = 10 ** -plain_number(digits)
    is_odd = number // unit % 2
    return (number + unit // 2 - 1 + is_odd) // unit * unit


def _floor_division(original: Callable[..., Any], is_reflected: bool) -> Callable[..., Any]:
    """Torch floors the rounded quotient, which makes `1 // 0.1` ten."""

    def divide(number: Any, other: Any) -> Any:
        dividend, divisor = (other, number) if is_reflected else (number, other)
        is_whole = type(divisor) is torch.SymInt or (
            type(divisor) in (int, float) and divisor % 1 == 0
        )
        if type(other) not in (int, float, *_KINDS) or is_whole:
            return original(number, other)
        return operator.floordiv(plain_number(dividend), plain_number(divisor))

    return divide


def _hashed(number: Any) -> int:
    if not is_authors(sys._getframe(1)):
        raise TypeError("unhashable type: SymInt")
    return hash(plain_number(number))


def _text(number: Any) -> str:
    text: str = number.node.text()
    return _Text(text, number) if is_authors(sys._getframe(1)) else text


class _Text(str):
    """A number's name. It may be printed, but whatever else is asked of it needs the digits."""

    _number: Any

    def __new__(cls, name: str, number: Any) -> "_Text":
        text = super().__new__(cls, name)
        text._number = number
        return text

    def __getattribute__(self, name: str) -> Any:
        return super().__getattribute__(name) if name[0] == "_" else getattr(self._digits(), name)

    def _digits(self) -> str:
        return str(plain_number(self._number))


def _on_digits(name: str) -> Callable[..., Any]:
    return lambda text, *others: getattr(text._digits(), name)(*others)


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "hash", "len", "iter", "getitem", "contains"):
    setattr(_Text, f"__{_name}__", _on_digits(f"__{_name}__"))

# Where torch's symbolic numbers answer otherwise than Python's.
_CORRECTIONS: dict[tuple[type, str], Callable[..., Any]] = {
    **{(kind, "__getattribute__"): _attribute for kind in _KINDS},
    **{(kind, "__repr__"): _text for kind in _KINDS},
    **{
        (kind, name): _floor_division(getattr(kind, name), name == "__rfloordiv__")
        for kind in (torch.SymInt, torch.SymFloat)
        for name in ("__floordiv__", "__rfloordiv__")
    },
    (torch.SymInt, "__round__"): _rounded,
    (torch.SymInt, "__divmod__"): lambda a, b: (a // b, a % b),
    (torch.SymInt, "__rdivmod__"): lambda b, a: (a // b, a % b),
    (torch.SymInt, "__hash__"): _hashed,
}
