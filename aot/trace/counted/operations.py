"""The ops whose results have sizes that depend on data, in terms of two primitives.

Eager is not run on them, since the examples' values would give other sizes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._ops import OpOverload

from aot.trace import primitives, schema
from aot.trace.counted.segments import segment_numbers
from aot.trace.refusal import refuse


def _size(count: Tensor, ok: Tensor) -> Any:
    return primitives.range_of(primitives.checked(count, ok)).shape[0]


def _nonzero(x: Tensor) -> Tensor:
    keep = x if x.dtype is torch.bool else x != 0
    if not x.ndim:
        return _places(keep.reshape(1))[0][:, None][:, :0]
    return torch.stack(_places(keep), 1)


def _places(keep: Tensor) -> list[Tensor]:
    def along(dim: int) -> Tensor:
        return torch.arange(keep.shape[dim]).view(-1, *[1] * (keep.ndim - 1 - dim)).expand_as(keep)

    return [primitives.compacted(along(dim), keep) for dim in range(keep.ndim)]


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    _expect(mask.dtype is torch.bool, "masked_select takes a mask of booleans")
    values: Tensor = primitives.compacted(*torch.broadcast_tensors(x, mask))
    return values


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _without_masks(x: Tensor, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
    plain: list[Tensor | None] = []
    for index in indices:
        if index is not None and _is_mask(index):
            _require_shape(index, x.shape[len(plain) : len(plain) + index.ndim])
            plain += _places(index.bool())
        else:
            plain.append(index)
    return plain


def _require_shape(x: Tensor, shape: Sequence[Any]) -> None:
    for ours, wanted in zip(x.shape, shape, strict=True):
        torch._check(ours == wanted, lambda: "the shapes of two tensors do not match")


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    if len(indices) == 1 and (mask := indices[0]) is not None and mask.ndim == x.ndim:
        _require_shape(mask, x.shape)
        return _masked_select(x, mask.bool())
    return torch.ops.aten.index.Tensor(x, _without_masks(x, indices))


def _runs(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Runs of equal rows: each run's value, each row's run number, and each run's length."""
    places, differs = torch.arange(rows.shape[0]), rows != rows.roll(1, 0)
    is_first = (differs.flatten(1).any(1) if rows.ndim > 1 else differs) | (places == 0)
    starts = primitives.compacted(places, is_first)
    values = rows[starts] if rows.ndim > 1 else primitives.compacted(rows, is_first)
    bounds = torch.cat([starts, starts.new_full([1], rows.shape[0])])
    return values, is_first.cumsum(0) - 1, bounds[1:] - bounds[:-1]


def _as_rows(x: Tensor, dim: int | None) -> Tensor:
    return x.reshape(-1) if dim is None else x.movedim(dim, 0)


def _finished(
    x: Tensor, dim: int | None, found: Sequence[Tensor], wants_inverse: bool, wants_counts: bool
) -> tuple[Tensor, Tensor, Tensor]:
    values, inverse, counts = found
    nothing = torch.zeros(0, dtype=torch.int64)
    if dim is not None:
        return values.movedim(0, dim), inverse, counts
    return (
        values,
        inverse.reshape(x.shape) if wants_inverse else nothing,
        counts if wants_counts else nothing,
    )


def _unique_consecutive(x: Tensor, inverse: bool, counts: bool, dim: int | None) -> Any:
    dim = None if not x.ndim else dim
    return _finished(x, dim, _runs(_as_rows(x, dim)), inverse, counts)


def _unique(x: Tensor, dim: int | None, _sorted: bool, inverse: bool, counts: bool) -> Any:
    rows = _as_rows(x, dim)
    if rows.ndim == 1:
        ordered, order = rows.sort()
    else:
        order = _lexicographic_order(rows.flatten(1))
        ordered = rows[order]
    values, numbers, lengths = _runs(ordered)
    found = values, torch.empty_like(numbers).scatter(0, order, numbers), lengths
    return _finished(x, dim, found, inverse, counts)


def _lexicographic_order(rows: Tensor) -> Tensor:
    """Each turn ranks the values of every column, and joins pairs of columns into one."""
    if not isinstance(rows.shape[1], int):
        raise refuse(
            "unique along a dimension needs slices of a fixed size",
            "Write the other dimensions as numbers in `args`, or combine each slice into one key.",
        )
    columns = rows.t() if rows.shape[1] else rows.new_zeros(1, rows.shape[0])
    while columns.shape[0] > 1:
        ordered, order = columns.sort()
        ranks = torch.empty_like(order).scatter(1, order, (ordered != ordered.roll(1, 1)).cumsum(1))
        ranks = F.pad(ranks, (0, 0, 0, ranks.shape[0] % 2))
        columns = (ranks[::2] << 32) + ranks[1::2]
    return columns[0].argsort(stable=True)


def _is_integer(x: Tensor) -> bool:
    return not x.is_floating_point() and x.dtype is not torch.bool


def _bincount(x: Tensor, weights: Tensor | None, least: Any) -> Tensor:
    _expect(x.ndim == 1 and _is_integer(x), "bincount takes integers in one dimension")
    torch._check(least >= 0)
    bins = x.long()
    lowest, highest = F.pad(bins, (0, 1), value=0).amin(), F.pad(bins, (0, 1), value=-1).amax()
    size = _size((highest + 1).clamp(min=least), lowest >= 0)
    if weights is None:
        weights = torch.ones_like(bins)
    elif weights.dtype is not torch.float32:
        weights = weights.double()
    return weights.new_zeros(size).index_add(0, bins, weights)


def _repeated_places(repeats: Tensor, size: Any = None) -> Tensor:
    is_index = repeats.dtype in (torch.int32, torch.int64)
    _expect(repeats.ndim == 1 and is_index, "repeats must be int32 or int64, in one dimension")
    total, ends = repeats.sum(), repeats.cumsum(0)
    ok = ((repeats >= 0) & (ends >= 0)).all()  # a sum that overflows turns negative
    size = _size(total, ok) if size is None else size
    ends = primitives.checked(ends, ok & (total == size))
    return segment_numbers(ends, size).to(repeats.dtype)


def _diff(x: Tensor, times: int, dim: int, before: Tensor | None, after: Tensor | None) -> Tensor:
    """Torch's own `diff` branches on the length, which a count does not allow."""
    x = torch.cat([part for part in (before, x, after) if part is not None], dim).movedim(dim, 0)
    for _ in range(times):
        x = x[1:] ^ x[:-1] if x.dtype is torch.bool else x[1:] - x[:-1]
    return x.movedim(0, dim)


def _expect(holds: bool, message: str) -> None:
    if not holds:
        raise TypeError(message)


_aten = torch.ops.aten
_FUNCTIONS: dict[OpOverload, Callable[..., Any]] = {
    _aten.nonzero.default: _nonzero,
    _aten.masked_select.default: _masked_select,
    _aten._unique.default: lambda x, _, inverse: _unique(x, None, True, inverse, False)[:2],
    _aten._unique2.default: lambda x, *rest: _unique(x, None, *rest),
    _aten.unique_dim.default: _unique,
    _aten.unique_consecutive.default: _unique_consecutive,
    _aten.bincount.default: _bincount,
    _aten.repeat_interleave.Tensor: _repeated_places,
}
# Torch's own code makes these of the above.
_COMPOSITES = (
    _aten.argwhere.default,
    _aten.nonzero_numpy.default,
    _aten.where.default,
    _aten.repeat_interleave.self_Tensor,
)


def is_sized_by_data(op: OpOverload) -> bool:
    return op in _FUNCTIONS


def counting_form(
    op: OpOverload, args: Sequence[Any], kwargs: Any, compacts: bool
) -> Callable[[], Any] | None:
    """What to run in the op's place, if anything. Masks are left alone unless `compacts`."""
    if op in _FUNCTIONS:
        return lambda: _FUNCTIONS[op](*schema.all_arguments(op, args, kwargs))
    if op in _COMPOSITES and (decomposition := schema.find_decomposition(op)):
        return lambda: decomposition(*args, **kwargs)
    if op is _aten.diff.default and any(map(args[0].tracer.path.is_counted, args[0].traced.shape)):
        return lambda: _diff(*schema.all_arguments(op, args, kwargs))
    if not (compacts and schema.index_masks(op, args)):
        return None
    if op is _aten.index.Tensor:
        return lambda: _index(*args)
    if schema.fills_by_mask(op, args, kwargs):
        return None
    return lambda: op(args[0], _without_masks(*args[:2]), *args[2:], **kwargs)
