"""Reductions over runs of given lengths, and histograms, as scatters."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from aot.trace import primitives

# Each one's name in `scatter_reduce`, and what an empty segment gives.
_REDUCTIONS = {
    "sum": ("sum", 0.0),
    "mean": ("sum", 0.0),
    "prod": ("prod", 1.0),
    "max": ("amax", -math.inf),
    "min": ("amin", math.inf),
}


def segment_numbers(ends: Tensor, length: Any) -> Tensor:
    """For each place along a last dimension of this length, how many of the ends it has reached."""
    marks = torch.zeros((*ends.shape[:-1], length + 1), dtype=torch.int64)
    places = ends.long().clamp(0, length)
    return marks.scatter_add(-1, places, torch.ones_like(places))[..., :-1].cumsum(-1)


def segment_reduce(
    data: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None = None,
    indices: Tensor | None = None,
    offsets: Tensor | None = None,
    axis: int = 0,
    unsafe: bool = False,
    initial: Any = None,
) -> Tensor:
    axis, given = axis % data.ndim, lengths if offsets is None else offsets
    if given is None or indices is not None or axis != given.ndim - 1:
        raise ValueError("segment_reduce needs lengths or offsets, whose last dimension is `axis`")
    if not data.is_floating_point() or given.dtype not in (torch.int32, torch.int64):
        raise TypeError("segment_reduce takes floats, with lengths or offsets of int32 or int64")
    how, empty = _REDUCTIONS[reduce.removeprefix("a")]
    size = data.shape[axis]
    if offsets is None:
        bounds = torch.nn.functional.pad(given.cumsum(-1), (1, 0))
    else:
        torch._check(given.shape[-1] > 0, lambda: "segment_reduce needs at least one offset")
        bounds = given.long()
    starts, ends = bounds[..., :-1], bounds[..., 1:]
    counts, is_valid = ends - starts, (starts >= 0) & (starts <= ends) & (ends <= size)
    if offsets is None and not unsafe:
        is_valid = is_valid & (bounds[..., -1:] == size)
    across = (..., *[None] * (data.ndim - 1 - axis))
    if how == "sum" and axis == data.ndim - 1 and not data.requires_grad:
        rows = bounds.clamp(0, size).expand(*data.shape[:-1], -1)
        totals = primitives.segment_sums(data, rows)
        totals = totals if initial is None else totals + initial
    else:
        # The first and the last segment are for the elements outside all the others.
        shape = (*data.shape[:axis], bounds.shape[-1] + 1, *data.shape[axis + 1 :])
        totals = data.new_full(shape, empty if initial is None else initial)
        numbers = segment_numbers(bounds, size)[across].expand_as(data)
        totals = totals.scatter_reduce(axis, numbers, data, how).narrow(axis, 1, counts.shape[-1])
    if reduce == "mean":
        totals = totals / (counts if initial is None else counts.clamp(min=1))[across]
    ok = primitives.checked(torch.ones_like(counts, dtype=torch.bool), is_valid)
    return torch.where(ok[across], totals, 0)


def histc(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    """By eager's arithmetic, as it decides the bin of a value on an edge."""
    values = x.reshape(-1)
    first, last = (torch.scalar_tensor(bound, dtype=torch.float64) for bound in (low, high))
    from_data = (first == last) & (torch.scalar_tensor(x.numel(), dtype=torch.int64) > 0)
    least = torch.nn.functional.pad(values, (0, 1), value=math.inf).amin()
    greatest = torch.nn.functional.pad(values, (0, 1), value=-math.inf).amax()
    first, last = torch.where(from_data, least, first), torch.where(from_data, greatest, last)
    widening = (first == last).double()
    first, last = first - widening, last + widening
    ok = first.isfinite() & last.isfinite() & (first <= last)
    first, last = first.to(x.dtype), last.to(x.dtype)
    is_inside = (values >= first) & (values <= last)
    scaled = (values - first) * torch.scalar_tensor(bins, dtype=x.dtype) / (last - first)
    places = torch.where(
        is_inside, scaled.nan_to_num().clamp(0, bins).int().clamp(max=bins - 1), bins
    )
    counts = torch.zeros(bins + 1, dtype=torch.int64)
    counts = counts.index_add(0, places, torch.ones_like(places, dtype=torch.int64))
    result: Tensor = primitives.checked(counts[:bins].to(x.dtype), ok)
    return result


def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = mask.reshape(-1).cumsum(0) * mask.reshape(-1)
    taken = torch.nn.functional.pad(source.reshape(-1), (1, 0))[places]
    return torch.where(mask, taken.view(mask.shape), x)


SCATTERING_OPS: dict[object, Callable[..., Tensor]] = {
    torch.ops.aten.histc.default: histc,
    torch.ops.aten.masked_scatter.default: masked_scatter,
}
