"""Eager, with each op that may round in more than one way moved as far as a right kernel's may.

Nudged inputs cannot show that: a variance of equal values stays 0, and integers cannot be nudged.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from aot.ir.ops import MATH_FUNCTIONS
from aot.reference.compare import widened
from aot.trace import schema

_ULPS = 4

# These may add in any order, so their error goes with the size of the terms, not of the result.
_SUMS = {"sum", "nansum", "mean", "cumsum", "index_add", "scatter_add", "convolution"}
_SUMS |= {"dot", "mv", "mm", "bmm", "addmm", "addmv", "baddbmm"}
_SUMS |= {"avg_pool2d", "avg_pool3d", "adaptive_avg_pool2d", "adaptive_avg_pool3d"}
_FUNCTIONS = {*map(str, MATH_FUNCTIONS), "sigmoid", "silu", "gelu", "elu", "softplus", "mish"}
_FUNCTIONS |= {"softmax", "log_softmax", "logsumexp", "logcumsumexp", "logaddexp"}
_FUNCTIONS |= {"prod", "cumprod", "linalg_vector_norm"}
# These subtract a mean, and are taken apart so that it moves.
_NORMS = {"native_layer_norm", "native_group_norm", "native_batch_norm"}
_SPREADS = {"var", "std", "var_mean", "std_mean"}


class Jittered(TorchDispatchMode):
    """Moves results up if `sign` is 1 and down if -1; with a generator, each element either way."""

    def __init__(self, sign: int, generator: torch.Generator | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sign = sign
        self._generator = generator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which saves importing it

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = schema.plain_name(op).strip("_"), kwargs or {}
        if name in _NORMS:
            with self:
                return decomposition_table[op](*args, **kwargs)
        if name in _SPREADS and not schema.out_names(op):
            in_steps = schema.find_decomposition(op) or functools.partial(_spread, name)
            with self:
                return in_steps(*args, **kwargs)
        if name == "div" and _multiplies_by_reciprocal(*args):
            return op(args[0], args[0].new_full((), args[1]), **kwargs)
        if name not in _SUMS | _FUNCTIONS or schema.out_names(op):
            return op(*args, **kwargs)
        exact = size = _in_float64(op, args, kwargs)
        if name in _SUMS:
            size = _in_float64(op, tree_map_only(torch.Tensor, torch.abs, args), kwargs)
        result = op(*args, **kwargs)
        if not result.is_floating_point():
            return result
        if name in _SUMS:
            reach = _reach_of_sum(result, exact, size)
        else:
            reach = _reach_of_function(result, exact)
        moved = exact + reach * self._signs(result)
        return result.copy_(torch.where(moved.isfinite(), moved, result))

    def _signs(self, like: torch.Tensor) -> torch.Tensor | int:
        if self._generator is None:
            return self._sign
        flips = torch.randint(2, like.shape, generator=self._generator, device="cpu")
        return (2 * flips.to(like.device) - 1) * self._sign


def _multiplies_by_reciprocal(dividend: Any, divisor: Any) -> bool:
    """Eager does so on a GPU to divide by a Python number. A built op divides, as on a CPU."""
    is_wide = torch.is_tensor(dividend) and dividend.dtype in (torch.float32, torch.float64)
    return is_wide and dividend.is_cuda and isinstance(divisor, int | float)


def _working_eps(result: torch.Tensor) -> float:
    return torch.finfo(torch.promote_types(result.dtype, torch.float32)).eps


def _reach_of_sum(result: torch.Tensor, exact: torch.Tensor, size: torch.Tensor) -> torch.Tensor:
    """Whole numbers add exactly, in any order."""
    reach = _working_eps(result) * (size + _ULPS * exact.abs())
    return reach * ((size != size.round()) | (reach >= 1))


def _reach_of_function(result: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    relative = max(_ULPS * _working_eps(result), torch.finfo(result.dtype).eps)
    is_rounded = (result != exact) | (result.dtype is torch.float64)
    return relative * exact.abs() * is_rounded


def _in_float64(op: OpOverload, args: Sequence[Any], kwargs: Any) -> torch.Tensor:
    def is_promoted(x: Any) -> bool:
        return torch.is_tensor(x) and torch.Tag.pointwise in op.tags

    copies = [x.clone() if torch.is_tensor(x) else x for x in args]
    wide = [x.double() if is_promoted(x) else widened(x) for x in copies]
    result: torch.Tensor = op(*wide, **{name: widened(x) for name, x in kwargs.items()})
    return result.double()


def _spread(
    name: str,
    x: torch.Tensor,
    dims: Sequence[int] | None = None,
    correction: float | None = None,
    keepdim: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    along = [*(dims or range(x.ndim))]
    count = math.prod(x.shape[dim] for dim in along) if x.ndim else 1
    mean = torch.ops.aten.mean.dim(wide, along, True)
    squares = ((wide - mean) * (wide - mean)).sum(along, keepdim)
    variance = squares / max(count - (1 if correction is None else correction), 0)
    spread: torch.Tensor = (variance.sqrt() if "std" in name else variance).to(x.dtype)
    return (spread, mean.reshape(spread.shape).to(x.dtype)) if "mean" in name else spread
