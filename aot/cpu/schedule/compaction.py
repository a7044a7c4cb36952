"""Stores whose place is a running count of their own mask, as that of `x[mask]` is."""

from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Cast, Expr, const
from aot.ir.index import ONE, Axis, Index, Indirect
from aot.ir.kernel import Kernel, Store, filling
from aot.ir.node import replace
from aot.ir.ops import Op
from aot.ir.reduce import Component, Scan, elementary


def first_place(store: Store, along: Axis) -> Index | None:
    """The offset of its first element, if each of the others follows the one before."""
    (offset,) = store.index
    moving = [x for x in offset.atoms if along in x.free]
    if store.combine or store.axes != (along,) or len(moving) != 1:
        return None
    (place,) = moving
    if not isinstance(place, Indirect) or (offset.linear_in(place) or [None])[0] is not ONE:
        return None
    match count := _moving_term(place.value, along):
        case Component(_, Scan(_, (Cast(_, flag),), how)) if flag is store.mask:
            if how is elementary(Op.ADD, DType.int64):
                return replace(offset, {count: const(1, DType.int64)})
    return None


def _moving_term(value: object, along: Axis) -> Expr | None:
    """Of a sum whose other terms are the same all along the axis."""
    match value:
        case Apply(_, Op.ADD | Op.SUB, (left, right)) if along not in right.free:
            return _moving_term(left, along)
        case Apply(_, Op.ADD, (left, right)) if along not in left.free:
            return _moving_term(right, along)
    return value if isinstance(value, Expr) else None


def as_if_in_place(kernel: Kernel, along: Axis) -> Kernel:
    """For choosing a width: no lane holds the places of such stores."""
    stores = (
        filling(x.buffer, x.axes, (along + 0,), x.value, x.mask)
        if first_place(x, along) is not None
        else x
        for x in kernel.stores
    )
    return Kernel(kernel.outer, tuple(stores))
