"""Keeps a loop from failing, or hanging, on work that eager never does.

A step is computed for all elements, even those that have stopped, which may hold a zero divisor or
a bad index. And what is the same at every step is computed before the loop, even if it takes none.
"""

import functools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import cast

from aot.ir.control.loop import Carried, Loop, LoopResult, StepNumber, open_steps
from aot.ir.expr import (
    TRUE,
    Checked,
    Expr,
    Load,
    Tensor,
    all_of,
    at_least,
    index_value,
    load,
    within,
)
from aot.ir.index import ONE, ZERO, Index, Indirect
from aot.ir.node import Node, find, rewrite
from aot.ir.reduce import Component
from aot.ir.tensor import Computed, Returned, Scattered, compute, inputs_of, is_sorted, positions
from aot.trace.rules.build import checked_index
from aot.trace.transform import Unchanged, with_inputs

# For each dimension of the condition but those of 1, the dimension of a tensor that runs along it.
# None if an element of the tensor may serve several of the condition's.
Dims = tuple[int, ...] | None


def with_idle_work_excused(
    loop: Loop, inside: Collection[Tensor], asked: Collection[Tensor]
) -> Loop:
    """`inside` has the body's own tensors, inputs first, and `asked` those of its condition."""
    risky = {x for x in inside if isinstance(x, LoopResult) or find(Checked, x)}
    if not risky:
        return loop
    steps = open_steps([*loop.body, *inside])
    alignments, new = _alignments(loop, inside), Unchanged()
    takes_a_step = at_least(loop.count, 1)

    def excused(proceeds: Expr, node: Node) -> Node:
        if not isinstance(node, Checked):
            return node
        read = (steps.get(x.tensor, ()) for x in find(Load, node.ok))
        varies = any(loop.step in each for each in (node.ok.free, *read))
        is_needed = proceeds if varies else proceeds & takes_a_step
        return node.unless(~is_needed)

    for old in [*asked, *(x for x in inside if x not in asked)]:
        tensor, proceeds = with_inputs(old, new), TRUE
        dims = None if old in asked else alignments.get(old)
        if old in risky and loop.condition and dims is not None:
            if isinstance(tensor, Computed | Scattered):
                proceeds = _proceeds(new[loop.condition], _places(tensor, dims))
            elif not dims:
                proceeds = _proceeds(new[loop.condition], ())
        if isinstance(tensor, LoopResult) and loop.step not in steps[old]:
            tensor = tensor.only_if(proceeds & takes_a_step)
        elif old in risky:
            tensor = rewrite(tensor, functools.partial(excused, proceeds))
        new[old], steps[tensor] = tensor, steps[old]
    return cast(Loop, loop.with_fields({x: new[x] for x in loop.tensors}))


def _proceeds(condition: Tensor, places: Sequence[Index]) -> Expr:
    remaining = iter(places)
    index = tuple(ZERO if extent is ONE else next(remaining) for extent in condition.shape)
    exists = (within(at, 0, n) for at, n in zip(index, condition.shape, strict=True))
    return load(condition, index, all_of(*exists))


def _places(tensor: Computed | Scattered, dims: Sequence[int]) -> list[Index]:
    """Where along these dimensions its definition puts a value."""
    index = positions(tensor.axes) if isinstance(tensor, Computed) else tensor.index
    return [_without_arange(index[dim], tensor.shape[dim]) for dim in dims]


def _without_arange(place: Index, extent: Index) -> Index:
    """The row itself, for the first index of `x[torch.arange(rows), columns]`."""
    rows = compute([extent], lambda at: index_value(at[0]))
    for access in find(Load, place):
        if access.tensor is rows and checked_index(access, extent, wraps=True)[0] is place:
            return access.index[0]
    return place


def _alignments(loop: Loop, inside: Collection[Tensor]) -> dict[Tensor, Dims]:
    """Follows the loads back from the next state. Equal shapes alone would prove nothing."""
    if not loop.condition:
        return {}
    shape = loop.condition.shape
    from_end = [dim - len(shape) for dim, extent in enumerate(shape) if extent is not ONE]
    extents = [shape[dim] for dim in from_end]
    inner = {x.loop.step: x.loop for x in inside if isinstance(x, LoopResult)}
    found: dict[Tensor, Dims] = {}
    pending: list[tuple[Tensor, Dims]] = [
        (x, tuple(len(x.shape) + dim for dim in from_end)) for x in loop.next
    ]
    while pending:
        tensor, dims = pending.pop()
        if dims and not _keeps_apart(tensor, dims, extents):
            dims = None
        is_news = tensor not in found or found[tensor] not in (dims, None)
        if is_news and (tensor in inside or isinstance(tensor, Carried)):
            found[tensor] = None if tensor in found else dims
            pending += _sources(tensor, found[tensor], inner)
    return found


def _keeps_apart(tensor: Tensor, dims: Sequence[int], extents: Sequence[Index]) -> bool:
    """Whether each of its values belongs to the one element of the condition at its own place."""
    if min(dims) < 0 or [tensor.shape[dim] for dim in dims] != extents:
        return False
    match tensor:
        case Computed(_, _, axes, Component(_, fold)):
            return all(axes[dim] not in fold.axes for dim in dims)
        case Scattered():  # only a checked index is in range where its write is masked
            return all(isinstance(x.value, Checked) for x in find(Indirect, *_places(tensor, dims)))
        case Returned():
            return is_sorted(tensor) and len(tensor.shape) - 1 not in dims
    return True


def _sources(
    tensor: Tensor, dims: Dims, inner: Mapping[StepNumber, Loop]
) -> Iterator[tuple[Tensor, Dims]]:
    """What it reads, each with the dimensions that run along these."""
    if isinstance(tensor, Carried) and (loop := inner.get(tensor.step)):
        at = loop.state.index(tensor)
        yield from ((loop.initial[at], dims), (loop.next[at], dims))
        if loop.condition:
            yield loop.condition, _shifted(dims, len(loop.condition.shape) - len(tensor.shape))
    elif isinstance(tensor, LoopResult):
        state, at = tensor.loop.state, tensor.position
        yield (*state, *tensor.loop.outputs)[at], _shifted(dims, -(at >= len(state)))
    elif dims and isinstance(tensor, Computed | Scattered):
        places = _places(tensor, dims)
        for access in find(Load, tensor):
            index = [*map(_without_arange, access.index, access.tensor.shape)]
            is_own = all(at in index for at in places)
            yield access.tensor, tuple(map(index.index, places)) if is_own else None
        if isinstance(tensor, Scattered):
            yield tensor.base, dims
    else:
        yield from ((x, dims) for x in inputs_of(tensor))


def _shifted(dims: Dims, by: int) -> Dims:
    return dims and tuple(dim + by for dim in dims)
