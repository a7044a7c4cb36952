"""Ops of our own, for functions that are written in torch ops and need more than ATen has.

Only their rules give them meaning. Run eagerly, on the tracer's examples, they give just shapes.
"""

from collections.abc import Callable
from typing import Any

import torch

NAMESPACE = "_aot"
UNBOUNDED_EXAMPLE = 7
_LIBRARY = torch.library.Library(NAMESPACE, "FRAGMENT")


def _define(schema: str, example: Callable[..., Any]) -> Callable[..., Any]:
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, example, "CompositeExplicitAutograd")
    op: Callable[..., Any] = getattr(getattr(torch.ops, NAMESPACE), name).default
    return op


# 64 bits for each element of `like`, from the numbered draw of a seed that has no dimensions.
random_bits = _define(
    "random_bits(Tensor like, Tensor seed, int number) -> Tensor",
    lambda like, *_: like.new_zeros(like.shape, dtype=torch.int64),
)
# The values. The call fails if one is used where `ok`, which broadcasts to them, is false.
checked = _define("checked(Tensor values, Tensor ok) -> Tensor", lambda values, _: values.clone())
# So many of each row's values in ascending order, from its rank in `first` on, and their positions.
ranked = _define(
    "ranked(Tensor rows, Tensor first, SymInt count) -> (Tensor, Tensor)",
    lambda rows, _, count: tuple(
        rows.new_zeros((*rows.shape[:-1], count), dtype=x) for x in (rows.dtype, torch.int64)
    ),
)
# As `SegmentSums` in the IR.
segment_sums = _define(
    "segment_sums(Tensor terms, Tensor bounds) -> Tensor",
    lambda terms, bounds: terms.new_zeros(bounds[..., 1:].shape),
)
# The values where a mask of their shape holds, in one dimension. No example has just one, for
# which torch would take shortcuts.
compacted = _define(
    "compacted(Tensor values, Tensor keep) -> Tensor",
    lambda values, _: values.new_zeros(values.numel() + (values.numel() == 1)),
)
# `arange` up to an int64 that has no dimensions.
range_of = _define(
    "range_of(Tensor count) -> Tensor", lambda count: count.new_zeros(UNBOUNDED_EXAMPLE)
)
