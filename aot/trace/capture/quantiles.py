"""Quantiles, by eager's arithmetic. Eager sorts whole rows, but one quantile needs two ranks."""

from typing import Any

import torch
from torch import Tensor

from aot.trace import primitives

QUANTILES = {torch.quantile, torch.nanquantile, Tensor.quantile, Tensor.nanquantile}

_ROUNDINGS = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}


def quantile(
    skips_nans: bool,
    input: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
    out: Tensor | None = None,
) -> Tensor:
    shares = q if torch.is_tensor(q) else torch.scalar_tensor(q, dtype=torch.float64)
    _check(input, q, interpolation)
    shares = primitives.checked(shares, (shares >= 0) & (shares <= 1)).to(input.dtype)
    rows = input.reshape(-1) if dim is None or not input.ndim else input.movedim(dim, -1)
    torch._check(rows.numel() > 0)
    length, nans = rows.shape[-1], rows.isnan().sum(-1, keepdim=True, dtype=torch.int32)
    if skips_nans:
        ranks = (shares * (length - 1 - nans)).clamp(min=0)
    else:
        ranks = torch.where(nans > 0, length - 1, shares * (length - 1))
    ranks = _ROUNDINGS[interpolation](ranks) if interpolation in _ROUNDINGS else ranks
    # Past 2**24, a float32 rank may round up to the length.
    below, above = (x.long().clamp(0, length - 1) for x in (ranks, ranks.ceil()))
    if shares.ndim:
        ordered, first = rows.sort().values, torch.zeros_like(below)
    else:
        count = 1 if interpolation in _ROUNDINGS else torch.sym_min(length, 2)
        first = below.clamp(max=length - count)
        ordered, places = primitives.ranked(rows.detach(), first.squeeze(-1), count)
        ordered = rows.gather(-1, places) if rows.requires_grad else ordered
    values = ordered.gather(-1, below - first)
    if interpolation not in _ROUNDINGS:
        weights = torch.full_like(ranks, 0.5) if interpolation == "midpoint" else ranks - below
        values = values.lerp(ordered.gather(-1, above - first), weights)
    values = values.movedim(-1, 0)
    if keepdim and dim is None:
        values = values.reshape(-1, *[1] * input.ndim)
    elif keepdim and dim is not None and input.ndim:
        values = values.unsqueeze(1 + dim % input.ndim)
    values = values if shares.ndim else values.squeeze(0)
    return values if out is None else out.copy_(values)


def _check(x: Tensor, q: Any, interpolation: str) -> None:
    if interpolation not in (*_ROUNDINGS, "linear", "midpoint"):
        raise ValueError(f"quantile has no interpolation {interpolation!r}")
    if x.dtype not in (torch.float32, torch.float64):
        raise TypeError("quantile takes float32 or float64")
    if torch.is_tensor(q) and (q.ndim > 1 or q.dtype is not x.dtype):
        raise TypeError("quantile's q must have the input's dtype, and at most one dimension")
    if not torch.is_tensor(q):
        torch._check((q >= 0) & (q <= 1), lambda: "quantile's q must be from 0 to 1")
