"""The long middle of a vector axis, where loads need no masks and indices neither wrap nor turn."""

from collections.abc import Sequence
from dataclasses import dataclass

from aot.ir.expr import TRUE, Expr, Load, NonNegative, at_least, load, select, within
from aot.ir.index import (
    Axis,
    Index,
    Indirect,
    Minimum,
    Quotient,
    Size,
    as_index,
    axes_of,
    evaluate,
    is_nonnegative,
)
from aot.ir.kernel import Kernel
from aot.ir.node import Node, find, replace, rewrite, substitute, walk

# What every size is taken to be, in guessing where the middle is. A bad guess only costs time.
# It is small, so that ends of more than a vector or two stay with the gather that suits them.
_TYPICAL_SIZE = 32
_LONGEST_END = 4


def straighten_loads(kernel: Kernel, vector: Axis) -> Kernel:
    """Split each load at a clamped, mirrored or wrapped index into its middle and its ends."""

    def split(node: Node) -> Node:
        if not (isinstance(node, Load) and (straight := _straightened(node.index[0], vector))):
            return node
        offset, inside = straight
        middle = load(node.tensor, (offset,), node.mask & inside)
        return select(inside, middle, load(node.tensor, node.index, node.mask & ~inside))

    return rewrite(kernel, split)


def is_gathered(access: Load, vector: Axis) -> bool:
    """Whether it goes lane by lane even in the middle of the axis."""
    return not (access.index[0].stride(vector) or _straightened(access.index[0], vector))


@dataclass(frozen=True)
class Ends:
    """So many positions at each end of an axis, between which the bounds all hold."""

    before: int
    after: int
    bounds: tuple[NonNegative, ...]


def gathered_ends(kernel: Kernel, vector: Axis) -> Ends | None:
    """Of a straightened kernel, if they are so short that single elements beat masked vectors."""
    gathers = [x for x in kernel.loads if not x.index[0].stride(vector)]
    tests = [x for x in find(NonNegative, *(x.mask for x in gathers)) if vector in x.free]
    before, after, bounds = 0, 0, []
    for bound in (side for x in tests for side in (x, ~x) if _holds_in_middle(side, vector)):
        step = bound.index.stride(vector) if isinstance(bound, NonNegative) else None
        if not (step and step.constant and isinstance(bound, NonNegative)):
            return None
        places = (
            n if step.constant > 0 else vector.extent - 1 - n for n in range(_LONGEST_END + 1)
        )
        holds = [is_nonnegative(substitute(bound.index, {vector: as_index(x)})) for x in places]
        if True not in holds:
            return None
        if step.constant > 0:
            before = max(before, holds.index(True))
        else:
            after = max(after, holds.index(True))
        bounds.append(bound)
    return Ends(before, after, tuple(dict.fromkeys(bounds))) if before + after else None


def _straightened(offset: Index, vector: Axis) -> tuple[Index, Expr] | None:
    """A linear offset, and where it equals this one."""
    if offset.stride(vector) or any(vector in x.free for x in find(Indirect, offset)):
        return None
    inside = TRUE
    while pieces := _pieces_of_first_turn(offset, vector):
        middle = next((x for x, where in pieces.items() if _holds_in_middle(where, vector)), None)
        if middle is None:
            return None
        offset, inside = middle, inside & pieces[middle]
    stride = offset.stride(vector)
    return (offset, inside) if stride and stride.constant else None


def _pieces_of_first_turn(offset: Index, vector: Axis) -> dict[Index, Expr]:
    """The offset without its innermost minimum or quotient, in some forms, and where each holds."""
    turn = next(
        (x for x in walk(offset) if isinstance(x, Minimum | Quotient) and vector in x.free), None
    )
    match turn:
        case Minimum(left, right):
            values = {left: at_least(right, left), right: at_least(left, right)}
        case Quotient(dividend, by):
            values = {as_index(n): within(dividend - n * by, 0, by) for n in (0, -1, 1)}
        case _:
            return {}
    return {replace(offset, {turn: value}): where for value, where in values.items()}


def _holds_in_middle(condition: Expr, vector: Axis) -> bool:
    """Over the middle half of the axis, for every row."""
    bounds, variables = find(NonNegative, condition), condition.free | vector.free
    windows = [x for x in axes_of(condition) if x.extent.constant and x is not vector]
    sizes = [x for x in variables if isinstance(x, Size)]
    if not bounds or find(Indirect, condition) or variables != {vector, *windows, *sizes}:
        return False
    values = {x.name: _TYPICAL_SIZE for x in sizes} | {x.name: 0 for x in windows}
    quarter = evaluate(vector.extent, values) // 4
    ends = (values | {vector.name: n * quarter} for n in (1, 3))
    return all(evaluate(bound.index, end) >= 0 for end in ends for bound in bounds)


def unmasked_stretches(roots: Sequence[Node], vector: Axis) -> list[list[NonNegative]]:
    """Stretches of the axis, in order, each with the bounds on loads that hold throughout it.

    A single seam, as of a `cat` or a `roll`, makes two. Otherwise there is one, the middle.
    """
    steps = {
        bound: step.constant
        for bound in find(NonNegative, *(access.mask for access in find(Load, *roots)))
        if not find(Indirect, bound)
        and (step := bound.index.stride(vector))
        and step.constant is not None
    }
    tested = set(find(NonNegative, *roots))
    interior = [bound for bound in steps if ~bound not in tested]
    sides = sorted((x for x in steps if steps[x] and ~x in steps), key=steps.__getitem__)
    if len(sides) == 2:
        return [[*interior, side] for side in sides]
    return [interior + [side for side in sides if _holds_in_middle(side, vector)]]
