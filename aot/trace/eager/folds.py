"""`aot.reduce` and `aot.scan` as they run in eager PyTorch. A trace intercepts them."""

from collections.abc import Callable, Sequence

import torch
from torch.overrides import handle_torch_function, has_torch_function

Tensors = tuple[torch.Tensor, ...]
Combine = Callable[[Tensors, Tensors], Sequence[torch.Tensor]]


def reduce(
    combine: Combine,
    tensors: Sequence[torch.Tensor],
    init: Sequence[float],
    dim: int = -1,
    keepdim: bool = False,
) -> Tensors:
    """Combine the tensors' elements along a dimension, in any order.

    `combine` takes two tuples of tensors, and returns one of the same dtypes. It must be
    elementwise, associative and commutative, with `init` as its identity. The tensors broadcast.
    """
    _check_arguments(tensors, init)
    if has_torch_function(tuple(tensors)):
        return handle_torch_function(reduce, tensors, combine, tensors, init, dim, keepdim)
    rows = tuple(x.movedim(dim, 0) for x in torch.broadcast_tensors(*tensors))
    identity = [x.new_full((1, *x.shape[1:]), value) for x, value in zip(rows, init, strict=True)]
    while len(rows[0]) != 1:
        if len(rows[0]) % 2 or not len(rows[0]):
            rows = tuple(map(torch.cat, zip(rows, identity, strict=True)))
        if half := len(rows[0]) // 2:
            rows = combined(combine, _part(rows, slice(half)), _part(rows, slice(half, None)))
    results = (x.movedim(0, dim) if keepdim else x[0] for x in rows)
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in results)


def scan(
    combine: Combine, tensors: Sequence[torch.Tensor], dim: int = -1, reverse: bool = False
) -> Tensors:
    """Combine each element with all before it, or after it if `reverse`, along a dimension.

    `combine` takes what has come so far and then what comes next, each a tuple of tensors, and
    returns one of the same dtypes. It must be elementwise and associative. The tensors broadcast.
    """
    _check_arguments(tensors, tensors)
    if has_torch_function(tuple(tensors)):
        return handle_torch_function(scan, tensors, combine, tensors, dim, reverse)
    rows = tuple(x.movedim(dim, 0) for x in torch.broadcast_tensors(*tensors))
    flips = [0] if reverse else []
    scanned = _scan_rows(combine, tuple(x.flip(flips) for x in rows))
    return tuple(x.flip(flips).movedim(0, dim).contiguous() for x in scanned)


def _scan_rows(combine: Combine, rows: Tensors) -> Tensors:
    """Scan the pairs, then fill in the rows between."""
    count = len(rows[0])
    if count < 2:
        return rows
    pairs = combined(combine, _part(rows, slice(0, -1, 2)), _part(rows, slice(1, None, 2)))
    odd = _scan_rows(combine, pairs)
    even = combined(combine, _part(odd, slice((count - 1) // 2)), _part(rows, slice(2, None, 2)))
    results = tuple(x.clone() for x in rows)
    for result, at_odd, at_even in zip(results, odd, even, strict=True):
        result[1::2], result[2::2] = at_odd, at_even
    return results


def _part(rows: Tensors, part: slice) -> Tensors:
    return tuple(x[part] for x in rows)


def _check_arguments(tensors: object, init: object) -> None:
    if (
        not isinstance(tensors, tuple | list)
        or not tensors
        or not all(map(torch.is_tensor, tensors))
    ):
        raise TypeError("expected a tuple of tensors, such as (x,)")
    if not isinstance(init, tuple | list) or len(init) != len(tensors):
        raise TypeError(f"`init` must be a tuple of {len(tensors)} numbers, one for each tensor")


def combined(combine: Combine, left: Tensors, right: Tensors) -> Tensors:
    results = combine(left, right)
    if not isinstance(results, tuple | list) or len(results) != len(left):
        raise TypeError(f"`combine` must return a tuple of {len(left)} tensors")
    for at, (result, operand) in enumerate(zip(results, left, strict=True)):
        if not torch.is_tensor(result) or result.dtype != operand.dtype:
            given = result.dtype if torch.is_tensor(result) else type(result).__name__
            raise TypeError(
                f"`combine` takes {operand.dtype} at position {at}, but returns {given}"
            )
        if result.shape != operand.shape:
            raise TypeError(
                f"`combine` must be elementwise, but changes the shape at position {at}"
            )
    return tuple(results)
