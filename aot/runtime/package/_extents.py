"""Ops whose results have shapes that depend on data.

Their native functions give a list: results with room to spare, and last a report on them.
"""

from __future__ import annotations

import functools
import math

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from typing import Any

_LEAST_CAPACITY = 1024


def trimming(
    function: Callable[..., Any], returns_tuple: bool, takes_capacity: bool
) -> Callable[..., Any]:
    op = function.__name__

    @functools.wraps(function)
    def call(*arguments: Any, out: Any = None, **keywords: Any) -> Any:
        if takes_capacity and keywords.get("capacity") is None:
            keywords["capacity"] = _first_capacity((*arguments, *keywords.values()))
        while True:
            returned = function(*arguments, **keywords)
            if type(returned) is not list:  # autograd or a tracer took the call, and finished it
                return returned if out is None else _copied(op, returned, out)
            *results, report = returned
            is_met, need, *lengths = report.tolist()
            if not takes_capacity or need <= keywords["capacity"]:
                break
            keywords["capacity"] = need
        if not is_met:
            raise ValueError(
                f"{op}: a size that depends on the data does not suit the ops that use it, "
                "as when none is picked for a max, or two lengths differ"
            )
        for at in range(0, len(lengths), 3):
            position, dim, extent = lengths[at : at + 3]
            results[position] = _cut(results[position], dim, extent)
        returned = tuple(results) if returns_tuple else results[0] if results else None
        return returned if out is None else _copied(op, returned, out)

    return call


def _first_capacity(arguments: Iterable[Any]) -> Any:
    """A guess that costs no more than reading the arguments does."""
    counts = (math.prod(getattr(argument, "shape", ())) for argument in arguments)
    return max([_LEAST_CAPACITY, *(count for count in counts if type(count) is int)])


def _cut(array: Any, dim: int, extent: int) -> Any:
    """A contiguous array, which holds on to no more than four times its own memory."""
    dim %= array.ndim
    part = array[(*[slice(None)] * dim, slice(extent))]
    if extent == array.shape[dim] or (not dim and 4 * extent >= array.shape[dim]):
        return part
    return part.clone() if hasattr(part, "clone") else part.copy()


def _copied(op: str, returned: Any, out: Any) -> Any:
    results, targets = (x if isinstance(x, tuple) else (x,) for x in (returned, out))
    forms = ([(x.dtype, tuple(x.shape)) for x in arrays] for arrays in (results, targets))
    if returned is None or next(forms) != next(forms):
        raise ValueError(f"{op}: out must have the result's dtype and shape")
    for target, result in zip(targets, results, strict=True):
        target[...] = result
    return out
