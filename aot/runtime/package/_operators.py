"""Registers the ops with `torch.library`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from . import _autograd
from ._about import NAME
from ._functions import FUNCTIONS, ROLES

_LIBRARY = torch.library.Library(NAME, "FRAGMENT")  # type: ignore[no-untyped-call]


class Sizes(dict[str, Any]):
    """A call's sizes, which may be symbolic. The real call checks that the arguments agree."""

    minimum = staticmethod(torch.sym_min)

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given
        self.leading: Sequence[Any] = ()

    def __missing__(self, name: str) -> int:
        return 1

    def has_dtype(self, argument: str, dtype: str) -> bool:
        return getattr(self._given[argument], "dtype", None) == getattr(torch, dtype, "")

    def bind_leading(self, argument: str, before: int, after: int) -> None:
        if (tensor := self._given[argument]) is not None and "..." not in self:
            self.leading = tensor.shape[before : tensor.ndim - after]
            self["..."] = math.prod(self.leading)

    def bind(
        self, size: str, argument: str, dim: int, scale: Any, offset: Any, may_broadcast: bool
    ) -> None:
        tensor = self._given[argument]
        if (
            tensor is not None
            and size not in self
            and not (may_broadcast and tensor.size(dim) == 1)
        ):
            self[size] = self.divide(tensor.size(dim) - offset, scale)

    @staticmethod
    def divide(dividend: Any, divisor: Any) -> Any:
        return dividend // divisor if divisor != 0 else 0


def register(
    op: str,
    schema: str,
    defaults: tuple[object, ...],
    spelled: Mapping[str, Mapping[str, object]],
    results: Callable[[dict[str, Any]], Any],
) -> None:
    """`spelled` has the values of each constant that the schema takes as a string."""
    parameters, written, differentiable, _ = ROLES[op]
    function, qualified = FUNCTIONS[op], f"{NAME}::{op}"

    def by_name(arguments: tuple[Any, ...]) -> dict[str, Any]:
        # The dispatcher leaves out trailing arguments that equal their defaults.
        arguments += defaults[len(defaults) - len(parameters) + len(arguments) :]
        given = dict(zip(parameters, arguments, strict=True))
        for name, value in given.items():
            given[name] = tuple(value) if isinstance(value, list) else value
        for name, values in spelled.items():
            given[name] = values.get(given[name], given[name])
        if torch.is_grad_enabled():
            _check_gradients(op, given)
        return given

    def packed(arrays: Sequence[torch.Tensor]) -> Any:
        if schema.endswith("[]"):
            return list(arrays)
        return arrays[0] if schema.endswith("Tensor") else tuple(arrays) or None

    def real(*arguments: Any) -> Any:
        returned = function(**by_name(arguments))
        if returned is None or isinstance(returned, torch.Tensor):
            return returned
        # With no tensor among the arguments, the results are NumPy's.
        arrays = returned if isinstance(returned, tuple) else (returned,)
        return packed([a if isinstance(a, torch.Tensor) else _from_numpy(a) for a in arrays])

    def fake(*arguments: Any) -> Any:
        given = by_name(arguments)
        tensors = {name: v for name, v in given.items() if isinstance(v, torch.Tensor)}
        if (found := results(given)) is None:
            came = ", ".join(f"{name}={getattr(v, 'dtype', v)}" for name, v in given.items())
            raise TypeError(
                f"{op}: was not built for {came}; help({__package__}.{op}) lists its types"
            )
        device = next((tensor.device for tensor in tensors.values()), "cpu")
        return packed([torch.empty(s, dtype=getattr(torch, d), device=device) for d, s in found])

    _LIBRARY.define(op + schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    _LIBRARY.impl(op, real, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(qualified, fake, lib=_LIBRARY)
    if differentiable and not written:
        _register_gradient(op)
    elif (forward := op.removesuffix("_backward")) != op and forward in ROLES:
        torch.library.register_autograd(
            qualified, lambda *_: _autograd.refuse_second_derivative(forward), lib=_LIBRARY
        )


def _check_gradients(op: str, given: Mapping[str, Any]) -> None:
    """Gradients are still enabled inside an op only if none are registered for it."""
    _autograd.check_gradients(op, given)
    if any(getattr(value, "requires_grad", False) for value in given.values()):
        raise RuntimeError(
            f"{op}: torch.ops cannot record the gradient of an op that writes into an argument; "
            f"call {__package__}.{op}"
        )


def _from_numpy(array: Any) -> torch.Tensor:
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))


def _register_gradient(op: str) -> None:
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        _autograd.check_gradients(op, dict(zip(ROLES[op][0], inputs, strict=True)))
        _autograd.save(op, ctx, inputs, output)

    def call(given: dict[str, Any]) -> Any:
        return getattr(getattr(torch.ops, NAME), f"{op}_backward")(*given.values())

    def backward(context: Any, *cotangents: Any) -> Any:
        listed = cotangents[0] if isinstance(cotangents[0], list) else cotangents
        return _autograd.gradients(op, context, listed, call)

    torch.library.register_autograd(
        f"{NAME}::{op}", backward, setup_context=setup_context, lib=_LIBRARY
    )
