"""The elements of an op's result that may hold anything."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from aot.trace import schema

_KINKED = {
    f"{name}_backward"
    for name in [
        "threshold",
        "hardtanh",
        "leaky_relu",
        "hardswish",
        "elu",
        "logit",
        "hardshrink",
        "softshrink",
    ]
}
_INT32 = torch.iinfo(torch.int32)


def unspecified_elements(
    name: str, op: OpOverload, args: Sequence[Any], kwargs: Any
) -> torch.Tensor | None:
    """A mask that broadcasts to the result, or None if there is none. Ask before the op runs."""
    mask = _mask(name, op, args, kwargs)
    return mask if mask is not None and mask.any() else None


def _mask(name: str, op: OpOverload, args: Sequence[Any], kwargs: Any) -> torch.Tensor | None:
    if "empty" in name.split("_"):
        return torch.tensor(True)
    if name == "copy":
        return _cannot_hold(args[0].dtype, args[1])
    if name == "to_copy":
        return _cannot_hold(kwargs.get("dtype"), args[0])
    if args and (lost := _cannot_hold(kwargs.get("dtype"), args[0])) is not None:
        return None if name.endswith("_like") or name.startswith("new_") else lost.any()
    # A NaN's sign and bits.
    if op is torch.ops.aten.view.dtype and args[0].is_floating_point():
        nans = args[0].double().isnan()
        return nans if args[0].itemsize == args[1].itemsize else nans.any()  # type: ignore[no-any-return]
    if name in ("signbit", "copysign") and torch.is_tensor(args[-1]):
        return args[-1].isnan()
    # At a NaN, eager's vector code and its scalar code take different sides of a kink.
    if name in _KINKED:
        return args[-1 if name == "elu_backward" else 1].isnan()  # type: ignore[no-any-return]
    # Where the quotient overflows, eager's vector code gives NaN and its scalar code does not.
    if name in ("fmod", "remainder") and torch.result_type(*args[:2]).is_floating_point:
        return torch.div(*args[:2]).isinf() & (args[1] != 0)  # type: ignore[no-any-return]
    counts = _writes_to_each_element(name, op, args, kwargs)
    return None if counts is None else counts > 1


def _cannot_hold(dtype: torch.dtype | None, source: Any) -> torch.Tensor | None:
    if dtype is None or dtype.is_floating_point or dtype is torch.bool:
        return None
    if not (torch.is_tensor(source) and source.is_floating_point()):
        return None
    info, values = torch.iinfo(dtype), source.double()
    low, high = min(info.min, _INT32.min), max(info.max, _INT32.max)
    return ~((values >= float(low)) & (values < float(high + 1)))


def _writes_to_each_element(
    name: str, op: OpOverload, args: Sequence[Any], kwargs: Any
) -> torch.Tensor | None:
    """For indexed writes, of which any may win."""
    if name not in ("index_put", "index_put_impl", "scatter", "index_copy"):
        return None
    given = schema.named_arguments(op, args, kwargs)
    source = given.get("values", given.get("src", given.get("source")))
    if given.get("accumulate") or given.get("reduce") or source is None or source.numel() < 2:
        return None
    counts = torch.zeros_like(args[0], dtype=torch.int64)
    ones = torch.ones_like(source, dtype=torch.int64)
    if name == "scatter":
        return counts.scatter_add_(args[1], args[2], ones)
    if name == "index_copy":
        return counts.index_add_(args[1], args[2], ones)
    return torch.ops.aten.index_put_(counts, args[1], ones, True)  # type: ignore[no-any-return]


def padding_may_spoil(name: str, op: OpOverload, args: Sequence[Any]) -> list[torch.Tensor | None]:
    """For each result of a convolution or its gradient: the channels in which a padded zero may
    meet a factor that is not finite. Eager skips such a term or not, by size and dtype."""

    def reached_from(factor: int, result: int) -> torch.Tensor | None:
        if args[factor].isfinite().all():
            return None
        marks = [torch.ones_like(x, dtype=torch.float64) if torch.is_tensor(x) else x for x in args]
        marks[factor] = (~args[factor].isfinite()).double()
        if name == "convolution":
            marks[2] = None  # the bias
        found = tree_leaves(op(*marks))[result]
        return None if found is None else (found > 0).any(tuple(range(2, found.ndim)), True)

    if name == "convolution":
        return [reached_from(1, 0)]
    if name == "convolution_backward":
        is_transposed = args[7]
        return [reached_from(2, 0), reached_from(1 if is_transposed else 0, 1)]
    return []


def scrambled(
    values: torch.Tensor, where: torch.Tensor, run: int, generator: torch.Generator
) -> torch.Tensor:
    """With other values there: a telling one in each of the first runs, and then random ones."""
    if values.is_floating_point():
        telling: Sequence[float] = (math.nan, 0.0, math.inf, -math.inf)
    elif values.dtype is torch.bool:
        telling = (False, True)
    else:
        telling = (0, torch.iinfo(values.dtype).max, torch.iinfo(values.dtype).min, 1)
    others = torch.randint(-300, 300, values.shape, generator=generator, device="cpu")
    if run < len(telling):
        others = torch.tensor(telling[run], device="cpu")
    return torch.where(where.to(values.device), others.to(values), values)
