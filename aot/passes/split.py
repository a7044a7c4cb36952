"""Sharing long rows among workers: partial results go to memory, and a later kernel joins them."""

from collections.abc import Sequence

from aot.ir.expr import TRUE, Expr, at_least, load, select
from aot.ir.index import (
    Axis,
    Index,
    axes_of,
    ceil_divide,
    maximum,
    minimum,
    place_in,
    points_in,
    product,
)
from aot.ir.kernel import Kernel, Store, filling
from aot.ir.node import find, replace, substitute
from aot.ir.ops import Op
from aot.ir.reduce import Fold, Reduce, Scan, SerialProduct, Values, elementary
from aot.ir.tensor import Buffer, temporary
from aot.passes.reindex import reindex


def split_rows(kernel: Kernel, chunk: Index, tag: str) -> tuple[list[Kernel], list[Buffer]]:
    """Kernels that do an addressed kernel's work in parts of about `chunk` inner points.

    Also returns the temporaries between them, whose names start with the tag.
    """
    split = _Split(kernel, chunk, tag)
    return split.kernels, split.temporaries


class _Split:
    def __init__(self, kernel: Kernel, chunk: Index, tag: str) -> None:
        self.kernels: list[Kernel] = []
        self.temporaries: list[Buffer] = []
        self._tag = tag
        # The stores that already hold a value of each part.
        self._of_parts: dict[Expr, Store] = {}
        self._outer = kernel.outer
        self._parts: tuple[Axis, ...] = ()
        self._within: tuple[Axis, ...] = ()
        self._positions: dict[Axis, Index] = {}
        for dim, axis in enumerate(kernel.inner):
            later = [other.extent for other in kernel.inner[dim + 1 :]]
            length = maximum(chunk // product(later), 1) if later else chunk
            part = Axis(f"part{dim}", ceil_divide(axis.extent, length))
            within = Axis(axis.name, minimum(length, axis.extent - part * length))
            self._parts, self._within = (*self._parts, part), (*self._within, within)
            self._positions[axis] = part * length + within

        while reductions := (kernel.passes[0].reductions if kernel.passes else ()):
            joined = self._reduce(reductions)
            if len(kernel.passes) == 1:
                self.kernels.append(replace(kernel, joined))
                return
            kernel = replace(kernel, dict(zip(joined, self._keep([*joined.values()]), strict=True)))
        if inner_stores := tuple(store for store in kernel.stores if store.axes):
            whole = Kernel(self._outer, inner_stores)
            is_serial = find(SerialProduct, whole)
            self.kernels.append(
                whole if is_serial else self._carry_scans(self._in_parts(inner_stores))
            )
        if kernel.outer_stores:
            self.kernels.append(Kernel(self._outer, kernel.outer_stores))

    def _in_parts(self, stores: Sequence[Store]) -> Kernel:
        whole = Kernel(self._outer, tuple(stores))
        return reindex(whole, self._positions, (*self._outer, *self._parts), self._within)

    def _stores(self, values: Sequence[Expr], axes: Sequence[Axis]) -> list[Store]:
        """Stores of the values into new temporaries, which have an element at each point."""
        stores = []
        for value in values:
            name = f"{self._tag}.{len(self.temporaries)}"
            self.temporaries.append(temporary(value.dtype, name, points_in(axes)))
            stores.append(filling(self.temporaries[-1], (), (place_in(axes),), value))
        return stores

    def _keep(self, values: Sequence[Expr]) -> Values:
        """Compute values once for each row. Returns loads of them."""
        stores = self._stores(values, self._outer)
        self.kernels.append(Kernel(self._outer, tuple(stores)))
        return _loads(stores)

    def _reduce(self, reductions: Sequence[Reduce]) -> dict[Expr, Expr]:
        """Reduce each part. Returns, for each component, the reduction of its parts."""
        stores = [self._stores(x.components, (*self._parts, *self._outer)) for x in reductions]
        self.kernels.append(self._in_parts([store for group in stores for store in group]))
        self._of_parts |= {store.value: store for store in self.kernels[-1].stores}
        joined: dict[Expr, Expr] = {}
        for reduce, group in zip(reductions, stores, strict=True):
            whole = Reduce(self._parts, _loads(group), reduce.combiner)
            joined |= zip(reduce.components, whole.components, strict=True)
        return joined

    def _carry_scans(self, kernel: Kernel) -> Kernel:
        """Start each part's scans from the total of the parts before it."""
        carried: dict[Expr, Expr] = {}
        for scan in find(Scan, kernel):
            (part,), axes = self._parts, (*self._parts, *self._outer)
            totals = self._totals(scan, axes)
            if missing := tuple(x for x in totals if x not in self._of_parts.values()):
                self.kernels.append(Kernel(kernel.outer, missing))
            running = Scan(self._parts, _loads(totals), scan.combiner)
            sums = [
                _looped(store, self._parts, TRUE)
                for store in self._stores(running.components, axes)
            ]
            self.kernels.append(Kernel(self._outer, tuple(sums)))
            later = at_least(part, 1)
            before = [
                select(
                    later, load(x.buffer, (substitute(x.index[0], {part: part - 1}),), later), start
                )
                for x, start in zip(sums, scan.combiner.identity, strict=True)
            ]
            carried |= zip(scan.components, scan.combiner(before, scan.components), strict=True)
        return replace(kernel, carried)

    def _totals(self, scan: Fold, axes: Sequence[Axis]) -> list[Store]:
        dtype = scan.operands[0].dtype
        commuting = (Op.ADD, Op.MUL, Op.MIN, Op.MAX) if dtype.is_float or dtype.is_integer else ()
        if any(scan.combiner is elementary(op, dtype) for op in commuting):
            (total,) = Reduce(*scan.fields).components
            return (
                [self._of_parts[total]] if total in self._of_parts else self._stores([total], axes)
            )
        (axis,) = scan.axes
        at_end = at_least(axis, axis.extent - 1)
        return [_looped(store, scan.axes, at_end) for store in self._stores(scan.components, axes)]


def _looped(store: Store, axes: tuple[Axis, ...], mask: Expr) -> Store:
    """The mask must let only one of the axes' points through, unless the index tells them apart."""
    parallel = tuple(axes_of(*store.index, *axes))
    return Store(store.buffer, axes, store.index, store.value, mask, None, parallel)


def _loads(stores: Sequence[Store]) -> Values:
    return tuple(load(store.buffer, store.index) for store in stores)
