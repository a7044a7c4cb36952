"""Eager, with each op's result moved as far as a right kernel's may be.

An element that moves little over such runs is stable, and a kernel has to get it right.
"""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from aot.ir.ops import MATH_FUNCTIONS
from aot.reference.compare import finite_sizes, widened
from aot.reference.traps import Untrapped
from aot.reference.unspecified import padding_may_spoil, scrambled, unspecified_elements
from aot.trace import schema
from aot.trace.eager import folds

_ULPS = 4
# A kernel adds no more terms than this one after another.
_LONGEST_RUN = 4096


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These give one of their operands, or a value that needs no rounding.
_MOVES = _names("""
    clone cat stack where masked_fill index index_select gather take embedding flip roll repeat
    tril triu constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d
    replication_pad2d replication_pad3d unsafe_view index_put index_put_impl scatter index_copy
    index_fill fill zero full full_like new_full zeros zeros_like new_zeros ones ones_like new_ones
    scalar_tensor lift_fresh lift_fresh_copy eye slice_scatter select_scatter slice_backward
    select_backward diag_embed im2col pixel_shuffle pixel_unshuffle upsample_nearest1d
    upsample_nearest2d upsample_nearest3d abs copysign nan_to_num threshold_backward
    hardtanh_backward empty empty_like new_empty empty_strided new_empty_strided
""")
# So do these, but a zero may have either sign.
_SELECTIONS = _names("""
    max min amax amin aminmax maximum minimum fmax fmin clamp clamp_min clamp_max relu hardtanh
    threshold hardshrink cummax cummin max_pool2d_with_indices max_pool3d_with_indices
    adaptive_max_pool2d adaptive_max_pool3d sign sgn neg floor ceil trunc round
    sort topk kthvalue median nanmedian
""")
# Rounded once, or not at all where a multiply-add is fused or 16 bits are computed in 32.
_ARITHMETIC = _names("add sub rsub mul div reciprocal sqrt leaky_relu arange to_copy copy")
# Within a few ULP of the true value.
_FUNCTIONS = _names("sigmoid silu") | {*map(str, MATH_FUNCTIONS)} - {"lgamma"}
# These add in any order, so their error goes with the size of the terms, not of the result.
_SUMS = _names("sum nansum cumsum index_add scatter_add dot mv mm bmm")
_MEANS = _names("mean avg_pool2d avg_pool3d adaptive_avg_pool2d adaptive_avg_pool3d")
_PRODUCTS = _names("prod cumprod")
# Any other op is taken to err by an ULP of 1 and of its operands. These err in proportion,
_SCALE_FREE = _PRODUCTS | _names("var std var_mean std_mean softmax linalg_vector_norm")
# and these by an ULP of 1, whatever other rows hold.
_BY_ROW = _names("""
    log_softmax logsumexp logcumsumexp native_layer_norm native_group_norm native_batch_norm
    nll_loss_forward softmax_backward_data log_softmax_backward_data native_layer_norm_backward
""")
# Of the pointwise ones, these err by an ULP of their operands alone.
_LINEAR = _names("add sub rsub addcmul addcdiv lerp")
# These round a mean, which moves a whole row as no change of its elements does.
_CENTRING = _names("native_layer_norm native_group_norm")
_DEFINED_AT_INFINITY = _names("softmax log_softmax logsumexp")


@contextlib.contextmanager
def unfused(run: int) -> Iterator[None]:
    """Eager's attention and transformer layers as their steps, which round and may overflow."""
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH), _RoundedWeights(run):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)


class _RoundedWeights(TorchFunctionMode):
    """Fused attention rounds each weight to 16 bits. Moving each value as far does the like."""

    def __init__(self, run: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(run)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | (
            kwargs or {}
        )
        if function is not F.scaled_dot_product_attention or given["value"].itemsize != 2:
            return function(*args, **kwargs or {})
        value = given["value"]
        given = _map_floats(torch.Tensor.float, given)
        with _disable_current_modes():
            noise = torch.rand(value.shape, generator=self._generator, device="cpu") - 0.5
            factors = (1 + torch.finfo(value.dtype).eps * noise).to(value.device)
        given["value"] = given["value"] * factors
        first = [given.pop(name, None) for name in ("query", "key", "value", "attn_mask")]
        return function(*first, *args[4:], **given).to(value.dtype)


class Jittered(Untrapped):
    """Run 0 moves every result up, run 1 down, and those after 2 each element at random.

    Run 2 rounds correctly. Only it finds the zeros that eager misses, as in a constant row less its
    mean. `gain` scales the rounding errors. With 0, only what is unspecified changes.
    """

    def __init__(self, run: int, gain: float) -> None:
        super().__init__()
        self._run = run
        self._gain = gain
        self._generator = torch.Generator().manual_seed(run)
        self.is_reordered = False

    def compute(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        name = schema.plain_name(op).strip("_")
        unspecified = unspecified_elements(name, op, args, kwargs)
        if op.is_view:
            result = op(*args, **kwargs)
            return result if unspecified is None else self._scrambled(result, unspecified)
        if name == "div" and _multiplies_by_reciprocal(*args):
            args = (args[0], args[0].new_full((), args[1]))
        result = self._moved(name, op, args, kwargs)
        if unspecified is not None:
            result.copy_(self._scrambled(result, unspecified))
        for each, spoiled in zip(
            tree_leaves(result), padding_may_spoil(name, op, args), strict=False
        ):
            if spoiled is not None and self._run % 2:
                each.masked_fill_(spoiled, math.nan)
        return result

    def _moved(self, name: str, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        is_plain = kwargs.get("alpha", 1) == 1 and not kwargs.get("rounding_mode")
        selects = name in _SELECTIONS or any(x in ("amax", "amin") for x in args if type(x) is str)
        if selects and "decimals" not in kwargs:
            return tree_map_only(torch.Tensor, self._flip_zeros, op(*args, **kwargs))
        if name.startswith("index_put") and schema.all_arguments(op, args, kwargs)[3]:
            name = "index_add"
        if not self._gain or (name in _MOVES and "reduce" not in kwargs):
            return op(*args, **kwargs)
        if name in _CENTRING and self._run % 2:
            with self:
                return decomposition_table[op](*args, **kwargs)
        if name == "scaled_mm":
            with self:
                return _scaled_product(self._run % 2 == 0, *schema.all_arguments(op, args, kwargs))
        if name in _SUMS | _MEANS and is_plain:
            return self._sum(name, op, args, kwargs)
        if name in _ARITHMETIC | _FUNCTIONS and is_plain:
            return self._primitive(name, op, args, kwargs)
        return self._composite(name, op, args, kwargs)

    def _primitive(self, name: str, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        exact = _in_float64(op, args, kwargs)
        is_short = all(x.itemsize < 8 or not x.is_floating_point() for x in _tensors(args))
        fits = True if is_short else _fit_float32(args)
        result = op(*args, **kwargs)
        if not result.is_floating_point() or exact is None:
            return result
        reach = (2 * _ULPS if name in _FUNCTIONS else 2) * _eps(result) * exact.abs()
        if name in _FUNCTIONS:
            reach += _tiny(result) * (1 + finite_sizes(args[0]) if name == "silu" else 1)
        elif not self.is_reordered and (name != "div" or _is_power_of_two(args[1])):
            is_exact = result.double() == exact
            if result.dtype is torch.float64 and name not in ("to_copy", "copy"):
                is_exact = _fit_float32([result]) & fits
            reach *= ~is_exact
        overflows = result.isinf() & exact.isfinite() if name == "mul" else None
        return self._move(result, exact, reach, overflows)

    def _sum(self, name: str, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        exact = _in_float64(op, args, kwargs)
        sizes = _map_floats(finite_sizes, args)
        size = _in_float64(op, sizes, kwargs)
        result = op(*args, **kwargs)
        if not result.is_floating_point() or exact is None or size is None:
            return result
        terms = _most_terms(args)
        if name in ("sum", "nansum", "mean"):
            terms = args[0].numel() // max(result.numel(), 1)
        size, run, eps = size.abs(), min(terms, _LONGEST_RUN), _eps(result)
        # Equal terms round the same way again and again, so that error grows with their number.
        reach = eps * ((2 + math.sqrt(run) / 4) * size + run / 8 * exact.abs())
        if name in _SUMS:  # small multiples of a quarter add exactly, in any order
            rounded = _in_float64(op, _map_floats(lambda x: (x * 4).ceil() / 4, sizes), kwargs)
            reach *= (rounded != size) | (size * eps > 1 / 16)
        total = size * (terms if name in _MEANS else 1)
        return self._flip_zeros(self._move(result, exact, reach, total > _largest(result)))

    def _composite(self, name: str, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        """A kernel may take another formula than eager's: right for operands a few ULP away."""
        floats = [x for x in _tensors(args) if x.is_floating_point() and x.numel()]
        is_custom, is_pointwise = op.namespace != "aten", torch.Tag.pointwise in op.tags
        if not is_custom and _gives_no_floats(op, args, kwargs):
            return op(*args, **kwargs)
        nudged = _map_floats(lambda x: self._nudged(x, is_custom), args)
        exact = _in_float64(op, nudged, kwargs)
        floor = _error_floor(name, floats, is_pointwise, is_custom)
        is_extreme = _any([_is_extreme(x) for x in floats], is_pointwise)
        has_nan = _any([x.isnan() for x in floats], True) if is_pointwise else False
        terms = _most_terms(args)
        if isinstance(exact, torch.Tensor) and exact.numel():  # it may reduce several dimensions
            terms = max([terms, *(x.numel() // exact.numel() for x in floats)])
        ulps = _ULPS if is_pointwise else _ULPS + min(terms, _LONGEST_RUN) / 8
        leaves_range: Any = False
        if name in _PRODUCTS:
            ulps, leaves_range = _ULPS + terms, _leaves_range(op, args, kwargs)

        def move(result: Any, wide: Any) -> Any:
            if not torch.is_tensor(result) or not result.numel():
                return result
            if not result.is_floating_point():
                return result.copy_(wide) if is_custom else result
            # Formulas differ in what they make of an infinity or an overflow, which eager may
            # also have hidden. Each must pass a NaN on.
            overflows = (result - wide).abs() > wide.abs() / 2 + 1
            if name not in _DEFINED_AT_INFINITY:
                overflows |= ~result.isfinite() ^ (result.isnan() & has_nan)
            reach = _eps(result) * (ulps * wide.abs() + _ULPS * floor) + _tiny(result) * (wide != 0)
            return self._move(result, wide.double(), reach, overflows & is_extreme | leaves_range)

        results = op(*args, **kwargs)
        if _updates_running_statistics(name, args):
            for running in _tensors(args[3:5]):
                reach = _eps(running) * ulps * (finite_sizes(running) + finite_sizes(args[0]).max())
                self._move(running, running.double(), reach, ~running.isfinite())
        return tree_map(move, results, results if exact is None else exact)

    def _move(
        self,
        result: torch.Tensor,
        exact: torch.Tensor,
        reach: torch.Tensor,
        unspecified: torch.Tensor | None,
    ) -> torch.Tensor:
        if result.itemsize < 4:  # any error may turn the rounding
            reach = reach + (reach > 0) * torch.finfo(result.dtype).eps / 2 * exact.abs()
        moved = exact + reach.nan_to_num(0, 0, 0) * self._gain * self._noise(exact)
        result.copy_(moved)
        if unspecified is not None and unspecified.any():
            result.copy_(self._scrambled(result, unspecified))
        return result

    def _nudged(self, x: torch.Tensor, keeps_halves: bool) -> torch.Tensor:
        """An author's own code is held to ties that need no rounding."""
        wide = x.double()
        moved = wide * (1 + _ULPS * _eps(x) * self._gain * self._noise(wide))
        return moved.where(wide * 2 != (wide * 2).round(), wide) if keeps_halves else moved

    def _noise(self, like: torch.Tensor) -> torch.Tensor | int:
        if self._run < 3:
            return (1, -1, 0)[self._run]
        noise = torch.rand(like.shape, generator=self._generator, device="cpu")
        return (2 * noise - 1).to(like.device, torch.float64)

    def _flip_zeros(self, result: torch.Tensor) -> torch.Tensor:
        if not result.is_floating_point() or result.itemsize == 1:
            return result
        return result.copy_(result.where(result != 0, result.new_zeros(()) * self._noise(result)))

    def _scrambled(self, result: torch.Tensor, where: torch.Tensor) -> torch.Tensor:
        return scrambled(result, where, self._run, self._generator)


class Reordering(TorchFunctionMode):
    """A kernel combines in another order, so it may round where eager's steps are all exact."""

    def __init__(self, jittered: Jittered) -> None:
        super().__init__()
        self._jittered = jittered

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        self._jittered.is_reordered = function in (folds.reduce, folds.scan)
        try:
            return function(*args, **kwargs or {})
        finally:
            self._jittered.is_reordered = False


class Rounding(Untrapped):
    """Notes whether eager runs a reduction that rounds."""

    is_seen = False

    def compute(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        self.is_seen |= schema.plain_name(op).strip("_") in _SUMS | _MEANS | _SCALE_FREE
        return op(*args, **kwargs)


def _scaled_product(scales_first: bool, a: Any, b: Any, row: Any, column: Any, *rest: Any) -> Any:
    """Eager scales the operands on a CPU, and the sums on a GPU."""
    bias, _, dtype, _ = rest
    wide = a.float(), b.float()
    sums = (wide[0] * row) @ (wide[1] * column) if scales_first else torch.mm(*wide) * row * column
    return (sums if bias is None else sums + bias).to(dtype or a.dtype)


def _error_floor(
    name: str, floats: Sequence[torch.Tensor], is_pointwise: bool, is_custom: bool
) -> Any:
    """The size of which a composite op may err by a few ULP, however small its result."""
    if name in _SCALE_FREE:
        return 0
    if is_pointwise:
        return sum(map(finite_sizes, floats), name not in _LINEAR)
    if name in _BY_ROW or is_custom:
        return 1
    return max([1.0, *(float(finite_sizes(x).max()) for x in floats)])


def _updates_running_statistics(name: str, args: Sequence[Any]) -> bool:
    """A batch norm does so in training, which its schema hides."""
    return "batch_norm" in name and "backward" not in name and args[5] is True


def _is_extreme(x: torch.Tensor) -> torch.Tensor:
    """Not finite, or so large or small that a low power of it leaves the dtype's range."""
    size, most = x.double().abs(), math.cbrt(_largest(x))
    return ~(size < most) | ((size < 1 / most) & (size > 0))


def _any(masks: Sequence[torch.Tensor], by_element: bool) -> Any:
    return functools.reduce(operator.or_, (x if by_element else x.any() for x in masks), False)


def _tensors(args: Sequence[Any]) -> list[torch.Tensor]:
    return [x for x in tree_leaves(args) if torch.is_tensor(x)]


def _map_floats(function: Any, args: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda x: function(x) if x.is_floating_point() else x, args)


def _most_terms(args: Sequence[Any]) -> int:
    return max((n for x in _tensors(args) for n in x.shape), default=1)


def _working(x: torch.Tensor) -> torch.finfo:
    return torch.finfo(torch.float64 if x.dtype is torch.float64 else torch.float32)


def _eps(x: torch.Tensor) -> float:
    return _working(x).eps


def _tiny(x: torch.Tensor) -> float:
    return _working(x).smallest_normal


def _largest(x: torch.Tensor) -> float:
    return _working(x).max


def _fit_float32(values: Sequence[Any]) -> Any:
    """Arithmetic in float64 is exact where its operands and its result have so few bits."""
    fits: Any = True
    for x in values:
        if isinstance(x, float) or (torch.is_tensor(x) and x.dtype is torch.float64):
            wide = torch.as_tensor(x, dtype=torch.float64)
            fits = fits & (wide.float().double() == wide)
    return fits


def _is_power_of_two(divisor: Any) -> bool:
    """Otherwise a reciprocal may miss even a quotient that is exact."""
    return isinstance(divisor, int | float) and abs(math.frexp(divisor)[0]) == 0.5


def _multiplies_by_reciprocal(dividend: Any, divisor: Any) -> bool:
    """Eager does so on a GPU to divide by a Python number. A built op divides, as on a CPU."""
    is_wide = torch.is_tensor(dividend) and dividend.dtype in (torch.float32, torch.float64)
    return is_wide and dividend.is_cuda and isinstance(divisor, int | float)


def _gives_no_floats(op: OpOverload, args: Sequence[Any], kwargs: Any) -> bool:
    """Known without running it, for comparisons and for work on integers in place."""
    name = schema.plain_name(op).strip("_")
    return name in ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "argmax", "argmin") or any(
        not x.is_floating_point() for x in schema.written_arguments(op, args, kwargs)
    )


def _leaves_range(op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
    """Whether a product would overflow or underflow in some order."""
    if not args[0].is_floating_point():
        return False
    sizes = finite_sizes(args[0])
    sizes = sizes.where(sizes > 0, 1)
    high, low = (
        _in_float64(op, (x, *args[1:]), kwargs) for x in (sizes.clamp(min=1), sizes.clamp(max=1))
    )
    if high is None or low is None:
        return False
    return (high > _largest(args[0])) | (low < _tiny(args[0]))


def _in_float64(op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
    """On copies of what it writes. None if it needs its own dtypes."""

    def wide(x: Any) -> Any:
        if not torch.is_tensor(x):
            return widened(x)
        is_promoted = x.is_floating_point() or (torch.Tag.pointwise in op.tags and not writes)
        return x.to(torch.float64 if is_promoted else x.dtype, copy=writes)

    writes = op._schema.is_mutable
    try:
        result = op(*tree_map(wide, args), **tree_map(wide, kwargs))
    except (RuntimeError, TypeError, ValueError, AssertionError):
        return None
    return result.double() if torch.is_tensor(result) and op.namespace == "aten" else result
