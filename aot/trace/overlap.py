"""Whether an in-place op may read what it has overwritten, at any sizes and indices."""

from collections.abc import Collection, Sequence

import torch
from torch._ops import OpOverload

from aot.errors import AuthorError
from aot.ir.expr import FALSE, Expr, all_of, at_least, same_index
from aot.ir.index import ZERO, Axis, Indirect, Size, as_index, axes_of, ravel
from aot.ir.node import find, replace
from aot.ir.tensor import make_axes, positions
from aot.trace.conditions import negated
from aot.trace.path import Path
from aot.trace.refusal import refuse
from aot.trace.rules.build import broadcast
from aot.trace.view import Position, View


def check_indexed_write(path: Path, op: OpOverload, target: View, sources: Sequence[View]) -> None:
    if any(_may_share_elements(path, target, x) for x in _views_into(target, sources)):
        raise refusal(op)


def check_whole_write(path: Path, op: OpOverload, target: View, operands: Sequence[View]) -> None:
    others = [x for x in _views_into(target, operands) if not _is_same_view(x, target)]
    is_copy = op is torch.ops.aten.copy_.default
    if is_copy or torch.Tag.pointwise in op.tags:
        spread = (broadcast(path, x, target.shape) for x in others)
        may_read = any(_may_read_overwritten(path, target, x, is_copy) for x in spread)
    else:
        may_read = any(_may_share_elements(path, target, x) for x in others)
    if may_read:
        raise refusal(op)


def refusal(op: OpOverload) -> AuthorError:
    return refuse(
        f"{op._opname} may read elements that it has already overwritten, "
        "so eager's result depends on the order of its loops",
        "Read from a clone, as in x[1:] += x[:-1].clone().",
    )


def _views_into(target: View, views: Sequence[View]) -> list[View]:
    """Those of its storage, but for any of no dimensions, which eager may read just once."""
    return [x for x in views if x.storage is target.storage and x.rank]


def _is_same_view(a: View, b: View) -> bool:
    """Of one storage."""
    index = positions(make_axes("i", a.shape))
    return a.shape == b.shape and a.locate(index) == b.locate(index)


def _may_share_elements(path: Path, a: View, b: View) -> bool:
    (one, in_a), (other, in_b) = _any_point(a, "one"), _any_point(b, "other")
    return _may_hold(path, in_a, in_b, *map(same_index, a.locate(one), b.locate(other)))


def _may_read_overwritten(path: Path, target: View, operand: View, is_copy: bool) -> bool:
    """For an elementwise op, which eager runs in memory's order, on views of one shape."""
    index, shape = positions(make_axes("i", target.shape)), target.storage.tensor.shape
    pairs = zip(target.locate(index), operand.locate(index), strict=True)
    # Along the other axes the two views stay in step.
    moving = axes_of(*(place for pair in pairs if pair[0] is not pair[1] for place in pair))
    (earlier, has_earlier), (later, has_later) = (
        _any_point(target, name, moving) for name in ("earlier", "later")
    )
    written, written_later, read, read_later = (
        ravel(view.locate(point), shape) for view in (target, operand) for point in (earlier, later)
    )
    conditions = [same_index(written, read_later), at_least(written_later, written + 1)]
    if is_copy:  # of an element onto itself changes nothing
        conditions.append(negated(same_index(written, read)))
    return _may_hold(path, has_earlier, has_later, *conditions)


def _any_point(
    view: View, name: str, moving: Collection[Axis] | None = None
) -> tuple[Position, Expr]:
    """A position for the search to choose, and whether the view has it."""
    point = tuple(
        as_index(Size(f"{name} {axis.name}")) if moving is None or axis in moving else ZERO
        for axis in make_axes("i", view.shape)
    )
    return point, all_of(*(at_least(n - 1, at) for n, at in zip(view.shape, point, strict=True)))


def _may_hold(path: Path, *conditions: Expr) -> bool:
    """An index from data may be any that is in range."""
    condition = all_of(*conditions)
    loaded = {x: Size(f"loaded {at}") for at, x in enumerate(find(Indirect, condition))}
    condition &= all_of(*(at_least(x.limit - 1, place) for x, place in loaded.items()))
    return condition is not FALSE and path.may_hold(replace(condition, loaded))
