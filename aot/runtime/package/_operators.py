"""Registers the ops with `torch.library`."""

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from . import _autograd, _kinds, _tensors
from ._about import NAME
from ._functions import FUNCTIONS, ROLES, SEEDED

_kinds.require_torch((2, 5), "for torch.ops and tracing")

_LIBRARY = torch.library.Library(NAME, "FRAGMENT")
# For each op, a function with the plain one's parameters that goes through `torch.ops`.
TRACEABLE: dict[str, Callable[..., Any]] = {}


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
            self["..."], self["len(...)"] = math.prod(self.leading), len(self.leading)
            self.update({f"...[{dim}]": extent for dim, extent in enumerate(self.leading)})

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
    def from_data() -> Any:
        return torch.library.get_ctx().new_dynamic_size()

    @staticmethod
    def divide(dividend: Any, divisor: Any) -> Any:
        return dividend // divisor if divisor != 0 else 0


def register(
    op: str,
    schema: str,
    defaults: Mapping[str, object],
    spelled: Mapping[str, Mapping[str, object]],
    results: Callable[[dict[str, Any]], Any],
) -> None:
    """`spelled` has the values of each constant that the schema takes as a string."""
    parameters, function = ROLES[op][0], FUNCTIONS[op]

    def completed(arguments: tuple[Any, ...]) -> dict[str, Any]:
        # The dispatcher leaves out trailing arguments that equal their defaults.
        return {**defaults, **dict(zip(parameters, arguments, strict=False))}

    def by_name(arguments: tuple[Any, ...]) -> dict[str, Any]:
        given = completed(arguments)
        for name, value in given.items():
            given[name] = tuple(value) if isinstance(value, list) else value
        for name, values in spelled.items():
            given[name] = values.get(given[name], given[name])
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

    def with_gradients(*arguments: Any) -> Any:
        """torch's own kernels for this step give zeros under `torch.func.jvp` and `grad`."""
        for name, value in zip(parameters, arguments, strict=False):
            if isinstance(value, torch.Tensor):
                _tensors.refuse_dual(op, name, value)
        if torch.is_grad_enabled() and any(map(_autograd.needs_gradient, arguments)):
            returned = _autograd.record(op, completed(arguments), _run_operator)
            return packed(returned) if isinstance(returned, tuple) else returned
        with torch._C._AutoDispatchBelowAutograd():
            return operator(*arguments)

    random = [torch.Tag.nondeterministic_seeded] * (op in SEEDED)
    _LIBRARY.define(op + schema, tags=(torch.Tag.pt2_compliant_tag, *random))
    operator = _operator(op)
    _LIBRARY.impl(op, real, "CompositeExplicitAutograd")
    _LIBRARY.impl(op, with_gradients, "Autograd")
    torch.library.register_fake(operator, fake, lib=_LIBRARY)
    _redirect_in_graphs(op, defaults, spelled)


def _operator(op: str) -> Any:
    return getattr(getattr(torch.ops, NAME), op).default


def _run_operator(op: str, given: Mapping[str, Any]) -> Any:
    returned = _operator(op)(*(given[name] for name in ROLES[op][0]))
    return tuple(returned) if isinstance(returned, list) else returned


def _redirect_in_graphs(
    op: str, defaults: Mapping[str, object], spelled: Mapping[str, Mapping[str, object]]
) -> None:
    """Lets tracers see through the plain function too."""
    parameters, operator = ROLES[op][0], _operator(op)

    def traced(*arguments: Any, out: Any = None, **keywords: Any) -> Any:
        # Not by `zip`, which torch.compile takes to be strict in version 2.5.
        ordered = {name: arguments[at] for at, name in enumerate(parameters[: len(arguments)])}
        given = {**defaults, **ordered, **keywords}
        if len(given) != len(parameters) or len(arguments) > len(parameters):
            raise TypeError(f"{op}() takes the arguments {parameters}")
        for name, values in spelled.items():
            position = _kinds.find_choice(op, name, given[name], tuple(values.values()))
            given[name] = list(values)[position]
        needs_gradients = [_autograd.needs_gradient(value) for value in given.values()]
        if op in SEEDED and given["seed"] is None and any(needs_gradients):
            given["seed"] = torch.randint(2**63 - 1, (), device="cpu").item()
        results = operator(*(given[name] for name in parameters))
        if out is None:
            return tuple(results) if isinstance(results, list) else results
        pairs = zip(out, results, strict=True) if isinstance(out, tuple) else [(out, results)]
        for target, result in pairs:
            if target.dtype != result.dtype or target.shape != result.shape:
                raise ValueError(f"{op}: out must have the result's dtype and shape")
            target.copy_(result)
        return out

    TRACEABLE[op] = traced
    torch.compiler.substitute_in_graph(FUNCTIONS[op], skip_signature_check=True)(traced)


def trace_plain_call(op: str, arguments: tuple[Any, ...], out: Any, weights: object) -> Any:
    """For `make_fx` and `torch.jit.trace`, which see only what goes through the dispatcher."""
    if weights is not None:
        raise RuntimeError(
            f"{op}: cannot be traced on loaded weights, since `torch.ops` has the package's own"
        )
    importlib.import_module(".torch", __package__)
    return TRACEABLE[op](*arguments, out=out)


def _from_numpy(array: Any) -> torch.Tensor:
    bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
    return bits.view(getattr(torch, array.dtype.name))
