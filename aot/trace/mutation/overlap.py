"""Whether an in-place op may read what it has overwritten, at any sizes and indices."""

import itertools
from collections.abc import Collection, Sequence

import torch
from torch._ops import OpOverload

from aot.errors import AuthorError
from aot.ir.expr import FALSE, Expr, Load, all_of, at_least, same_index
from aot.ir.index import ZERO, Axis, Indirect, Size, as_index, axes_of, ravel
from aot.ir.node import find, postorder, replace
from aot.ir.reduce import Reduce
from aot.ir.tensor import inputs_of, make_axes, positions
from aot.trace import schema
from aot.trace.mutation.strides import in_memory
from aot.trace.refusal import EagerError, current_line, watched
from aot.trace.rules.build import broadcast
from aot.trace.sizes.conditions import negated, symbols_of
from aot.trace.sizes.path import Path
from aot.trace.tensors.maps import Position, Shape
from aot.trace.tensors.view import View

# These read a tensor of no dimensions as a number, before they write.
_READ_A_NUMBER = {"fill_", "masked_fill_", "index_fill_"}
_SMALL_SIZE = 256


def check_indexed_write(
    path: Path, op: OpOverload, target: View, sources: Sequence[View], is_masked_fill: bool
) -> None:
    if is_masked_fill:  # which reads its value first, and its mask in step with the target
        sources = [mask for mask in sources[:1] if not _is_same_view(mask, target)]
    for source in _views_into(op, target, sources):
        _rule_out(path, op, _shared_element(target, source))


def check_results(path: Path, op: OpOverload, targets: Sequence[View]) -> None:
    """Where two of them share an element, either may be written last."""
    for one, other in itertools.combinations(targets, 2):
        if one.storage is other.storage:
            _rule_out(path, op, _shared_element(one, other))


def check_whole_write(
    path: Path, op: OpOverload, target: View, operands: Sequence[View], result: View
) -> None:
    """`operands` are those that the op reads, in order."""
    is_copy = op is torch.ops.aten.copy_.default
    is_elementwise = is_copy or torch.Tag.pointwise in op.tags
    for operand in _views_into(op, target, operands):
        if _is_same_view(operand, target) and (
            is_elementwise or _may_overwrite(op, operand, operands, result)
        ):
            continue
        if is_elementwise:
            spread = broadcast(path, operand, target.shape)
            _rule_out(path, op, _read_after_write(path, target, spread, is_copy))
        else:
            _rule_out(path, op, _shared_element(target, operand))


def _rule_out(path: Path, op: OpOverload, overlap: Expr) -> None:
    """Unless it is shown impossible, the calls that risk it are refused; at small sizes, the op."""
    loaded = {x: Size(f"loaded {at}") for at, x in enumerate(find(Indirect, overlap))}
    overlap &= all_of(*(at_least(x.limit - 1, place) for x, place in loaded.items()))
    overlap = replace(overlap, loaded)
    risk = path.where_possible(overlap)
    if risk is FALSE:
        return
    small = (at_least(_SMALL_SIZE, x) for x in symbols_of(overlap) if isinstance(x, Size))
    has_witness = path.has_witness(all_of(overlap, *small))
    if has_witness or path.holds(risk):
        raise watched(
            (AuthorError if has_witness else EagerError)(
                f"{schema.plain_name(op)} may read elements that it has already overwritten, "
                "so eager's result depends on the order of its loops",
                "Read from a clone, as in x[1:] += x[:-1].clone().",
                current_line(),
            )
        )


def _views_into(op: OpOverload, target: View, views: Sequence[View]) -> list[View]:
    reads_numbers = schema.plain_name(op) in _READ_A_NUMBER
    return [x for x in views if x.storage is target.storage and (x.rank or not reads_numbers)]


def _is_same_view(a: View, b: View) -> bool:
    """Of one storage."""
    index = positions(make_axes("i", a.shape))
    return a.shape == b.shape and a.locate(index) == b.locate(index)


def _may_overwrite(op: OpOverload, operand: View, operands: Sequence[View], result: View) -> bool:
    """Whether an op that is not known to be elementwise has done with each element it replaces."""
    if schema.is_reduction(op):  # which clears its result first
        return False
    if operand is operands[0] and operand not in operands[1:] and schema.may_overwrite_input(op):
        return True
    given = {x.storage.tensor for x in operands}
    made = postorder([result.storage.tensor], lambda x: () if x in given else inputs_of(x))
    steps = [x for x in made if x not in given]
    # A product goes back to its factors, and a search to its table.
    places = (
        at for x in find(Load, *steps) if x.tensor is operand.storage.tensor for at in x.index
    )
    return not find(Reduce, *steps) and not find(Indirect, *places)


def _shared_element(a: View, b: View) -> Expr:
    (one, in_a), (other, in_b) = _any_point(a, "one"), _any_point(b, "other")
    return in_a & in_b & _same_place(a.storage.tensor.shape, a.locate(one), b.locate(other))


def _read_after_write(path: Path, target: View, operand: View, is_copy: bool) -> Expr:
    """For an elementwise op, which eager runs in memory's order, on views of one shape."""
    index = positions(make_axes("i", target.shape))
    pairs = zip(target.locate(index), operand.locate(index), strict=True)
    # Along the other axes the two views stay in step.
    moving = axes_of(*(place for pair in pairs if pair[0] is not pair[1] for place in pair))
    (earlier, has_earlier), (later, has_later) = (
        _any_point(target, name, moving) for name in ("earlier", "later")
    )
    (written, shape), (written_later, _), (read, _), (read_later, _) = (
        in_memory(path, view, point) for view in (target, operand) for point in (earlier, later)
    )
    overlap = _same_place(shape, written, read_later) & _precedes(shape, written, written_later)
    if is_copy:  # of an element onto itself changes nothing
        overlap &= _precedes(shape, written, read) | _precedes(shape, read, written)
    return has_earlier & has_later & overlap


# These two say it both by offsets and by dimensions: a proof may be linear in only one of them.


def _same_place(shape: Shape, a: Position, b: Position) -> Expr:
    return all_of(same_index(ravel(a, shape), ravel(b, shape)), *map(same_index, a, b))


def _precedes(shape: Shape, a: Position, b: Position) -> Expr:
    in_order = FALSE
    for left, right in zip(reversed(a), reversed(b), strict=True):
        in_order = negated(at_least(left, right)) | (same_index(left, right) & in_order)
    return at_least(ravel(b, shape), ravel(a, shape) + 1) & in_order


def _any_point(
    view: View, name: str, moving: Collection[Axis] | None = None
) -> tuple[Position, Expr]:
    """A position that stands for all, and whether the view has it."""
    point = tuple(
        as_index(Size(f"{name} {axis.name}")) if moving is None or axis in moving else ZERO
        for axis in make_axes("i", view.shape)
    )
    return point, all_of(*(at_least(n - 1, at) for n, at in zip(view.shape, point, strict=True)))
