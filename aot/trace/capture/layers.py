"""Layers of torch.nn whose own code cannot be traced, in terms of ops that can."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import transformer

from aot.trace.capture.recurrent import RECURRENT
from aot.trace.refusal import refuse

_encode = nn.TransformerEncoder.forward
_attend = F.scaled_dot_product_attention


def _require_one_dtype(*tensors: Tensor | None) -> None:
    """As eager's layer does, where the ops that stand for it would promote."""
    if len(dtypes := {str(x.dtype) for x in tensors if x is not None}) > 1:
        raise TypeError(f"expected one dtype, but got {' and '.join(sorted(dtypes))}")


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    _require_one_dtype(input1, input2, weight, bias)
    if weight.ndim != 3:
        raise ValueError("the weight has to be 3D")
    torch._check(input1.shape[:-1] == input2.shape[:-1], lambda: "the batch dimensions differ")
    torch._check(input1.shape[-1] == weight.shape[1], lambda: "input1 does not fit the weight")
    torch._check(bias is None or bias.shape[0] == weight.shape[0], lambda: "the bias does not fit")
    rows = F.linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    products = rows * input1.unsqueeze(-2)
    result: Tensor = products.sum(-1, dtype=products.dtype)
    return result if bias is None else result + bias


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    *,
    offsets: Tensor | None,
    max_norm: float | None,
    norm_type: float,
    scale_grad_by_freq: bool,
    mode: str,
    sparse: bool,
    per_sample_weights: Tensor | None,
    include_last_offset: bool,
    padding_idx: int | None,
) -> Tensor:
    if mode not in ("sum", "mean", "max") or (per_sample_weights is not None and mode != "sum"):
        raise ValueError("mode has to be one of sum, mean or max, and sum with per_sample_weights")
    if input.ndim != (2 if offsets is None else 1) or (offsets is not None and offsets.ndim != 1):
        raise ValueError("input has to be 2D, or 1D with 1D offsets")
    if not weight.is_floating_point():
        raise TypeError("the weight has to hold floats")
    _require_one_dtype(weight, per_sample_weights)
    if scale_grad_by_freq and torch.is_grad_enabled() and weight.requires_grad:
        raise refuse("scale_grad_by_freq has no compiled gradient", "Leave it out.")
    rows = F.embedding(input, weight, None, max_norm, norm_type)
    is_counted = torch.ones_like(input, dtype=torch.bool).unsqueeze(-1)
    if padding_idx is not None:
        size = weight.shape[0]
        torch._check((-size <= padding_idx) & (padding_idx < size), lambda: "no such padding_idx")
        is_counted = (input != padding_idx % size).unsqueeze(-1)
    bags = _Rows(input) if offsets is None else _Runs(input, offsets, include_last_offset)
    counts = bags.fold(is_counted.long(), "sum")
    if mode == "max":
        return _maxima(bags, rows, is_counted).where(counts > 0, 0)

    def counted(factor: Tensor) -> Tensor:
        """Padding is taken out of each factor, or it would reach the other's gradient."""
        return factor if padding_idx is None else factor.where(is_counted, 0)

    rows = counted(rows)
    if per_sample_weights is not None:
        torch._check(input.shape == per_sample_weights.shape, lambda: "a weight for each index")
        rows = rows * counted(per_sample_weights.unsqueeze(-1))
    total = bags.fold(rows, "sum")
    return total / counts.clamp(min=1) if mode == "mean" else total


class _Rows:
    """Each row of the indices is a bag."""

    def __init__(self, indices: Tensor) -> None:
        torch._check(indices.shape[1] > 0, lambda: "the bags have no length")

    def fold(self, values: Tensor, how: str) -> Tensor:
        """From a vector for each index to one for each bag, by "sum", "amin" or "amax"."""
        folded: Tensor = getattr(values, how)(1)
        return folded

    def spread(self, folded: Tensor) -> Tensor:
        """Gives each index its bag's vector."""
        return folded.unsqueeze(1)


class _Runs:
    """The same for bags that start at offsets into one row of indices."""

    def __init__(self, indices: Tensor, offsets: Tensor, has_end: bool) -> None:
        length = indices.shape[0]
        torch._check(offsets.shape[0] > 0, lambda: "there are no offsets")
        is_in_order = (offsets[0] == 0) & (offsets[1:] >= offsets[:-1]).all()
        torch._assert_async(is_in_order & (offsets[-1] == length) if has_end else is_in_order)
        starts = offsets.new_zeros(length + 1).index_add(0, offsets, torch.ones_like(offsets))
        self._bags = starts[:length].cumsum(0) - 1
        self._count = offsets.shape[0] - int(has_end)

    def fold(self, values: Tensor, how: str) -> Tensor:
        zeros = values.new_zeros(self._count, values.shape[1])
        if how == "sum":
            return zeros.index_add(0, self._bags, values)
        places = self._bags.unsqueeze(-1).expand_as(values)
        return zeros.scatter_reduce(0, places, values, how, include_self=False)

    def spread(self, folded: Tensor) -> Tensor:
        return folded.index_select(0, self._bags)


def _maxima(bags: _Rows | _Runs, rows: Tensor, is_counted: Tensor) -> Tensor:
    """Eager keeps a bag's first value until it meets a greater one.

    So a NaN wins only if it comes first, and the first of equal maxima gets the whole gradient.
    """
    length = rows.shape[-2]
    places = torch.arange(length).unsqueeze(-1)

    def is_first(among: Tensor) -> Tensor:
        return places == bags.spread(bags.fold(places.where(among, length), "amin"))

    may_win = is_counted & (~rows.isnan() | is_first(is_counted))
    maxima = bags.fold(rows.detach().where(may_win, -torch.inf), "amax")
    if not (torch.is_grad_enabled() and rows.requires_grad):
        return maxima
    wins = is_first(may_win & (rows.isnan() | (rows == bags.spread(maxima))))
    return bags.fold(rows.where(wins, 0), "sum")


def _encoder(
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Tensor:
    """At inference eager leaves out padding that is all at the ends, and puts zeros there."""
    padding, is_dropped = src_key_padding_mask, None
    if padding is not None and _may_drop_padding(encoder, src, mask):
        is_dropped = torch.arange(src.shape[1]) >= padding.logical_not().sum(1, keepdim=True)
        if getattr(encoder, "mask_check", True):
            is_dropped = is_dropped & (is_dropped == padding.bool()).all()
        else:
            padding = is_dropped
    was_fast = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        result: Tensor = _encode(encoder, src, mask, padding, is_causal)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fast)
    if is_dropped is None:
        return result
    blank = result.new_zeros(1, 1, result.shape[-1])
    return (encoder.norm(blank) if encoder.norm else blank).where(is_dropped.unsqueeze(-1), result)


def _may_drop_padding(encoder: nn.TransformerEncoder, src: Tensor, mask: Tensor | None) -> bool:
    first = encoder.layers[0]
    is_learning = torch.is_grad_enabled() and any(
        x.requires_grad for x in (src, *first.parameters())
    )
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not (first.training or is_learning or torch.is_autocast_enabled())
        and src.ndim == 3
        and mask is None
    )


def _is_said_causal(mask: Tensor | None, is_causal: bool | None = None, size: Any = None) -> bool:
    """Torch would compare the mask's values with a causal one's, only to go faster."""
    return is_causal is True


def _attention(*args: Any, **kwargs: Any) -> Tensor:
    """Torch's parser takes no symbolic bool, such as `is_causal=length > 1` gives."""

    def plain(value: Any) -> Any:
        return bool(value) if type(value) is torch.SymBool else value

    return _attend(*map(plain, args), **{name: plain(x) for name, x in kwargs.items()})


LAYERS: dict[object, Callable[..., Any]] = {
    F.bilinear: _bilinear,
    F.embedding_bag: _embedding_bag,
    **RECURRENT,
}

# These never reach a torch function mode.
SUBSTITUTES: dict[tuple[Any, str], Any] = {
    (F, "scaled_dot_product_attention"): _attention,
    (nn.TransformerEncoder, "forward"): _encoder,
    (transformer, "_detect_is_causal_mask"): _is_said_causal,
}
