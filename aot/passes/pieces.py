"""Cutting a loop where a condition on its axis changes, as at the seam of a `cat`."""

from aot.ir.expr import NonNegative
from aot.ir.index import ONE, ZERO, Axis, Index, Indirect, Quotient, axes_of, is_nonnegative
from aot.ir.kernel import Kernel
from aot.ir.node import find
from aot.passes.reindex import rename, replace_axis

_MOST_PIECES = 8
# A piece known to be thinner than this is a border, which a mask handles better than a loop.
_THINNEST = 16


def cut_at_seams(kernel: Kernel, thinnest: int = _THINNEST) -> list[Kernel]:
    """The kernel's pieces. Those with equal domains share one loop, and so their loads."""
    pending, pieces = [kernel], []
    while pending:
        piece = pending.pop()
        if piece.inner or not (seam := _find_seam(piece, thinnest)):
            pieces.append(rename(piece, piece.outer, piece.inner))
            continue
        if len(pieces) + len(pending) + 2 > _MOST_PIECES:
            return [kernel]
        axis, at = seam
        before, after = Axis(axis.name, at), Axis(axis.name, axis.extent - at)
        pending += [_piece(piece, axis, after, at), _piece(piece, axis, before, ZERO)]
    domains = dict.fromkeys(piece.outer for piece in pieces)
    return [
        Kernel(outer, tuple(s for piece in pieces if piece.outer == outer for s in piece.stores))
        for outer in domains
    ]


def _piece(kernel: Kernel, axis: Axis, part: Axis, start: Index) -> Kernel:
    if part.extent is ONE:
        return replace_axis(kernel, axis, start)
    return replace_axis(kernel, axis, part + start, part)


def _find_seam(kernel: Kernel, thinnest: int) -> tuple[Axis, Index] | None:
    seams: dict[Axis, list[Index]] = {}
    for condition in find(NonNegative, kernel):
        if len(axes := axes_of(condition)) != 1 or not (step := condition.index.stride(axes[0])):
            continue
        rest = condition.index - step * axes[0]
        if find(Indirect, rest):  # a loop's extent cannot come from data
            continue
        # An extent is used even when the axis is empty, where a divisor could be 0.
        if step.constant in (1, -1) and all(x.divisor.constant for x in find(Quotient, rest)):
            seams.setdefault(axes[0], []).append(-rest if step.constant == 1 else rest + 1)
    for axis, places in seams.items():
        for at in places:
            widths = (at, axis.extent - at)
            if all(
                is_nonnegative(width) and not _is_thin(width, axis, thinnest) for width in widths
            ):
                return axis, at
    return None


def _is_thin(width: Index, axis: Axis, thinnest: int) -> bool:
    # A short constant axis is cut whatever the widths: its pieces mostly share one loop.
    whole = axis.extent.constant
    if whole is not None and whole <= _MOST_PIECES:
        return False
    return width.constant is not None and width.constant < thinnest
