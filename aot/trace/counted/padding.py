"""Gives each tensor of a size that depends on data the most room that it can need.

Its elements past the true extents are unspecified: loads, checks, folds and writes are masked
there. So the later stages see only ordinary sizes, and a GPU never waits in the middle of a call.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from aot.errors import AuthorError
from aot.ir import expr
from aot.ir.control.loop import Carried, LoopResult
from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, TRUE, Checked, Const, Expr, Load, Tensor, all_of, at_least, load
from aot.ir.index import Axis, Index, Indirect, Quotient, Size, as_index, maximum
from aot.ir.node import Node, postorder, walk
from aot.ir.ops import Op
from aot.ir.reduce import Component, Reduce, SegmentSums
from aot.ir.sort import Ranking
from aot.ir.tensor import Buffer, Call, Computed, Returned, Role, Scattered, compute, inputs_of
from aot.manifest.model import CAPACITY
from aot.trace.sizes.counts import Capacities, Count
from aot.trace.transform import with_inputs

Position = tuple[Index, ...]


class Padding:
    """Indices rely on the conditions on the counts, but a call learns late whether they hold."""

    def __init__(
        self, counts: Mapping[Size, Count], conditions: Sequence[Expr], roots: Sequence[Tensor]
    ) -> None:
        self._counts, self._conditions = counts, conditions
        limits = {size: count.bound or as_index(CAPACITY) for size, count in counts.items()}
        self.capacity = Capacities(limits)
        self.tensors: dict[Tensor, Tensor] = {}
        self._true_sizes: dict[Node, Node] = {}
        # The true value of each count that has no bound, and so the capacity that it needs.
        self.needs: dict[Size, Expr] = {}
        # The counts that each tensor depends on.
        self._sources: dict[Tensor, frozenset[Size]] = {}
        self._find_sources(postorder([*(x.value for x in counts.values()), *roots], inputs_of))
        for size, count in counts.items():
            self._settle(size, count)

    def _settle(self, size: Size, count: Count) -> None:
        """A count that outgrows its room is 0 for this call, which the caller will repeat."""
        value, room = load(self.padded(count.value), ()), self.capacity(as_index(size))
        fits = (value >= 0) & (value <= expr.index_value(room))
        settled = compute((), lambda _: expr.select(fits, value, 0))
        self._true_sizes[size] = as_index(Indirect(load(settled, ()), room + 1))
        if count.bound is None:
            self.needs[size] = value

    def padded(self, root: Tensor) -> Tensor:
        for old in postorder([root], lambda x: () if x in self.tensors else inputs_of(x)):
            if old in self.tensors:
                continue
            sizes, sources = self._sizes_in(old), self._sources[old]
            is_touched = sizes or not sources.isdisjoint(self.needs)
            new = self._rebuilt(old) if is_touched else with_inputs(old, self.tensors)
            if isinstance(new, LoopResult):  # a call that will fail or be repeated has wrong values
                new = new.only_if(self._has_room(sources) & self._is_sound(sources))
            self.tensors[old] = new
        return self.tensors[root]

    def _find_sources(self, tensors: Sequence[Tensor]) -> None:
        """A loop's state depends on all that the loop does, which takes a turn for each nesting."""
        loops = {x.loop.step: x for x in tensors if isinstance(x, LoopResult)}
        sources, is_growing = self._sources, True
        while is_growing:
            is_growing = False
            for tensor in tensors:
                sizes = self._sizes_in(tensor)
                below = [*inputs_of(tensor), *(self._counts[size].value for size in sizes)]
                below += [loops.get(tensor.step, tensor)] if isinstance(tensor, Carried) else []
                found = frozenset(sizes).union(*(sources.get(x, ()) for x in below))
                is_growing |= bool(loops) and found != sources.get(tensor)
                sources[tensor] = found

    def true_value(self, root: Any) -> Any:
        """An index or a condition on sizes, with each count read from the data."""
        return self._rewriter({}, TRUE, FALSE)(root)

    def _sizes_in(self, tensor: Tensor) -> list[Size]:
        parts: list[Node] = [tensor, *(n for x in inputs_of(tensor) for n in x.shape)]
        parts += tensor.call.children if isinstance(tensor, Returned) else ()
        return [size for size in self._counts if any(size in part.free for part in parts)]

    def _shape(self, tensor: Tensor) -> Position:
        return tuple(map(self.capacity, tensor.shape))

    def _has_room(self, sizes: frozenset[Size]) -> Expr:
        room = expr.index_value(CAPACITY)
        return all_of(*(need <= room for size, need in self.needs.items() if size in sizes))

    def _is_sound(self, sizes: frozenset[Size]) -> Expr:
        """Whether the conditions on these counts alone hold."""
        others = self._counts.keys() - sizes
        return all_of(*(self.true_value(x) for x in self._conditions if x.free.isdisjoint(others)))

    def _rebuilt(self, old: Tensor) -> Tensor:
        is_outgrown = ~self._has_room(self._sources[old])
        match old:
            case Buffer(dtype, _, name, Role.ARGUMENT, leading):
                return Buffer(dtype, given_shape(old, self._counts), name, Role.ARGUMENT, leading)
            case Computed(dtype, _, axes, Component(_, fold, position)):
                new, inside = self._domain([*axes, *fold.axes])
                terms = tuple(map(self._rewriter(new, inside, is_outgrown), fold.operands))
                if isinstance(fold, Reduce):
                    pairs = zip(terms, fold.combiner.identity, strict=True)
                    terms = tuple(expr.select(self._domain(fold.axes)[1], *x) for x in pairs)
                body = type(fold)(_renamed(fold.axes, new), terms, fold.combiner).components
                return Computed(dtype, self._shape(old), _renamed(axes, new), body[position])
            case Computed(dtype, _, axes, value):
                new, inside = self._domain(axes)
                value = self._rewriter(new, inside, is_outgrown)(value)
                return Computed(dtype, self._shape(old), _renamed(axes, new), value)
            case Scattered(dtype, _, base, axes, index, value, mask, combine, parallel):
                new, inside = self._domain(axes)
                moved, shape = self._rewriter(new, inside, is_outgrown), self._shape(old)
                index = tuple(map(moved, index))
                mask = inside & moved(mask) & self._is_in_bounds(index, shape)
                write = _renamed(axes, new), index, moved(value), mask, combine
                return Scattered(dtype, shape, self.tensors[base], *write, _renamed(parallel, new))
            case Returned(_, _, Call(Ranking() as order, _)):
                return self._ranking(old, order)
            case Returned(_, _, Call(SegmentSums(), _)):
                return self._segment_sums(old)
        if sizes := self._sizes_in(old):
            raise AuthorError(
                "a size that depends on data reaches a loop, an extern or a kernel of your own",
                "Keep the shape, and mask with torch.where.",
                self._counts[sizes[0]].origin,
            )
        return with_inputs(old, self.tensors)

    def _domain(self, axes: Sequence[Axis]) -> tuple[dict[Axis, Axis], Expr]:
        """The axes with their full room, and where they are within their true extents."""
        new = {axis: Axis(axis.name, self.capacity(axis.extent)) for axis in axes}
        grown = (axis for axis in new if new[axis] is not axis)
        return new, all_of(*(at_least(self.true_value(x.extent) - 1, new[x]) for x in grown))

    def _is_in_bounds(self, index: Position, shape: Position) -> Expr:
        pairs = zip(index, shape, strict=True) if self._conditions else ()
        return all_of(*(expr.within(at, 0, extent) for at, extent in pairs))

    def _rewriter(self, axes: Mapping[Axis, Axis], inside: Expr, is_outgrown: Expr) -> Any:
        new: dict[Node, Any] = self._true_sizes | {x: as_index(y) for x, y in axes.items()}

        def moved(node: Node) -> Node:
            match node:
                case Indirect(value, limit):
                    return as_index(Indirect(new[value], self.capacity(limit)))
                case Quotient(dividend, divisor) if not divisor.free.isdisjoint(self._counts):
                    return new[dividend] // maximum(new[divisor], 1)  # type: ignore[no-any-return]
                case Checked(_, operand, ok, fault, shown):
                    excused = new[ok] | ~inside | is_outgrown
                    return expr.checked(new[operand], excused, fault, tuple(new[x] for x in shown))
                case Load(_, tensor, index, mask):
                    source, place = self.tensors[tensor], tuple(new[at] for at in index)
                    needed = inside if place else TRUE
                    return load(
                        source, place, needed & new[mask] & self._is_in_bounds(place, source.shape)
                    )
            return node.with_children(new)

        def rewritten(root: Node) -> Any:
            for node in walk(root, into=lambda node: () if node in new else node.children):
                if node not in new:
                    new[node] = moved(node)
            return new[root]

        return rewritten

    def _segment_sums(self, old: Returned) -> Tensor:
        """Each row of bounds is padded with the terms' padded length."""
        given_terms, given = inputs_of(old)
        terms, bounds = self.tensors[given_terms], self.tensors[given]
        end = expr.index_value(terms.shape[-1])

        def bound(index: Position) -> Expr:
            pairs = zip(given.shape, index, strict=True)
            is_inside = all_of(*(at_least(self.true_value(size) - 1, at) for size, at in pairs))
            return expr.select(is_inside, load(bounds, index, is_inside), end)

        sums = Tensor(old.dtype, self._shape(old))
        call = Call(SegmentSums(), (terms, compute((*sums.shape[:-1], sums.shape[-1] + 1), bound)))
        return Returned(old.dtype, sums.shape, call, (sums,), 0)

    def _ranking(self, old: Returned, order: Ranking) -> Tensor:
        """Each row is padded with the value that sorts last."""
        given, given_first = old.call.operands
        assert isinstance(given, Tensor) and isinstance(given_first, Tensor)
        values, first, shape = self.tensors[given], self.tensors[given_first], self._shape(old)
        length, dtype = maximum(values.shape[-1], shape[-1]), values.dtype
        greatest = float("nan") if dtype.is_float else dtype.highest

        def element(index: Position) -> Expr:
            is_inside = at_least(self.true_value(given.shape[-1]) - 1, index[-1])
            filler = dtype.lowest if order.descending else greatest
            return expr.select(is_inside, load(values, index, is_inside), filler)

        def existing(row: Position) -> Expr:
            rank = expr.apply(Op.MIN, load(first, row), expr.index_value(length - shape[-1]))
            return expr.apply(Op.MAX, rank, 0)

        is_zero = (
            isinstance(first, Computed) and isinstance(first.body, Const) and not first.body.value
        )
        rows = compute((*shape[:-1], length), element)
        call = Call(order, (rows, first if is_zero else compute(shape[:-1], existing)))
        forms = Tensor(dtype, shape), Tensor(DType.int64, shape)
        return Returned(old.dtype, shape, call, forms, old.position)


def own_extent(cotangent: Buffer, dim: int) -> Index:
    return as_index(Size(f"{cotangent.name}.shape[{dim}]"))


def given_shape(cotangent: Buffer, counts: Mapping[Size, Count]) -> Position:
    """A cotangent comes with its true extents, which are sizes of the call like any other."""
    extents = enumerate(cotangent.shape)
    return tuple(
        x if x.free.isdisjoint(counts) else own_extent(cotangent, dim) for dim, x in extents
    )


def _renamed(axes: Sequence[Axis], new: Mapping[Axis, Axis]) -> tuple[Axis, ...]:
    return tuple(new[axis] for axis in axes)
