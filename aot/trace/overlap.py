"""Whether an in-place op reads what it has overwritten, at sizes other than the example's."""

from aot.ir.expr import FALSE, Expr, all_of, at_least, same_index
from aot.ir.index import ZERO, Index, Indirect, Size, as_index, axes_of, ravel
from aot.ir.node import Node, find, replace, substitute
from aot.ir.tensor import make_axes, positions
from aot.trace.conditions import negated
from aot.trace.path import Path
from aot.trace.view import View


def may_read_overwritten(path: Path, target: View, operand: View, is_copy: bool) -> bool:
    """For an elementwise op, which eager runs in memory's order, on views of one shape."""
    axes = make_axes("i", target.shape)
    written, read = (view.locate(positions(axes)) for view in (target, operand))
    differing = [pair for pair in zip(written, read, strict=True) if pair[0] is not pair[1]]
    if not differing:
        return False
    # Two points of the loop, and any index from data, are for the search to choose.
    moving = axes_of(*(place for pair in differing for place in pair))
    earlier, later = (
        {axis: as_index(Size(f"{axis.name} {when}")) if axis in moving else ZERO for axis in axes}
        for when in ("earlier", "later")
    )
    loaded = {x: Size(f"loaded {at}") for at, x in enumerate(find(Indirect, *written, *read))}

    def offset(position: tuple[Index, ...], point: dict[Node, Index]) -> Index:
        return substitute(replace(ravel(position, target.storage.tensor.shape), loaded), point)

    first = offset(written, earlier)
    conditions: list[Expr] = [
        same_index(first, offset(read, later)),
        at_least(offset(written, later), first + 1),
        *(at_least(axis.extent - 1, point[axis]) for point in (earlier, later) for axis in axes),
        *(at_least(x.limit - 1, place) for x, place in loaded.items()),
    ]
    if is_copy:  # of an element onto itself changes nothing
        conditions.append(negated(same_index(first, offset(read, earlier))))
    return all_of(*conditions) is not FALSE and path.may_hold(*conditions)
