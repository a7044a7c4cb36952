"""Finds sliding windows by the structure of a reduction, however the author spelled it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from aot.ir.expr import Checked, Expr, Load, Tensor, at_least, index_value, load, select
from aot.ir.index import ONE, ZERO, Axis, Index, as_index, is_nonnegative, points_in
from aot.ir.node import Node, find, substitute, walk
from aot.ir.ops import Op
from aot.ir.reduce import Component, Reduce, Values, arg_extremum, is_elementary
from aot.ir.tensor import Computed, Program, inputs_of, positions
from aot.passes.inline import Bodies
from aot.passes.windows import moments
from aot.passes.windows.blocks import Position, Tensors, Window, reduced, tensors_of


def with_windows_scanned(program: Program, takes_moments: bool) -> Program:
    """The scans of moments are too wide for a GPU's registers."""
    finder = _Finder(takes_moments)
    program = _rewritten(program, finder.scanned)
    return _rewritten(program, finder.without_idle_fold) if finder.domains else program


def _rewritten(program: Program, rule: Callable[[Computed], Computed]) -> Program:
    new: dict[Node, Any] = {}
    for node in program.nodes():
        new[node] = node.with_fields(new)
        if isinstance(node, Computed):
            new[node] = rule(new[node])
    return replace(program, outputs={out: new[x] for out, x in program.outputs.items()})


class _Finder:
    """Takes tensors in order, inputs first."""

    def __init__(self, takes_moments: bool) -> None:
        self._takes_moments = takes_moments
        # Pointwise tensors that have an element for each place in each window.
        self._unfolded: set[Tensor] = set()
        self._bodies = Bodies()
        # The axes of the reductions that it has replaced.
        self.domains: set[tuple[Axis, ...]] = set()

    def scanned(self, tensor: Computed) -> Computed:
        body = tensor.body
        if isinstance(body, Component) and type(fold := body.fold) is Reduce:
            while unfolded := [x for x in find(Load, fold) if x.tensor in self._unfolded]:
                new: dict[Node, Any] = {x: self._bodies.expand(x) for x in unfolded}
                for node in walk(fold):
                    new.setdefault(node, node.with_children(new))
                fold = new[fold]
            found = None if find(Checked, fold) else self._scanned(tensor, fold, body.position)
            if found:
                self.domains.add((*tensor.axes, *fold.axes))
                return found
        elif not find(Component, body) and (
            self._unfolded & {*inputs_of(tensor)} or _overlaps(tensor)
        ):
            self._unfolded.add(tensor)
        return tensor

    def _scanned(self, tensor: Computed, fold: Reduce, position: int) -> Computed | None:
        found = _plain(tensor, fold, position)
        return found or (_moments(tensor, fold) if self._takes_moments else None)

    def without_idle_fold(self, tensor: Computed) -> Computed:
        """A variance carries each window's first element through a fold of that one value."""
        match tensor.body:
            case Component(_, Reduce(axes, (term,)) as fold) if term.free.isdisjoint(axes):
                if is_elementary(fold, Op.OR) and (*tensor.axes, *axes) in self.domains:
                    return _with_body(tensor, select(at_least(points_in(axes), 1), term, 0))
        return tensor


def _overlaps(tensor: Computed) -> bool:
    """Whether two of its axes run along one index as those of long windows would."""
    return any(
        window.is_long is not ZERO and not is_nonnegative(window.stride - window.length)
        for inner in tensor.axes
        for index in find(Index, tensor.body)
        for window in _candidates(tensor, index, inner)
    )


def _with_body(tensor: Computed, body: Expr) -> Computed:
    return Computed(tensor.dtype, tensor.shape, tensor.axes, body)


def _moments(tensor: Computed, fold: Reduce) -> Computed | None:
    if not (distances := moments.distances_in(fold)):
        return None
    element, centre, power = distances
    parts = _by_windows(tensor, Reduce(fold.axes, moments.run_of(element), moments.JOINING))
    run = tuple(load(x, positions(tensor.axes)) for x in parts or ())
    return _with_body(tensor, moments.sum_about(run, centre, power)) if run else None


def _plain(tensor: Computed, fold: Reduce, position: int) -> Computed | None:
    here, term = positions(tensor.axes), fold.operands[0]
    if parts := _by_windows(tensor, fold):
        return parts[position]
    inner, *others = fold.axes
    is_search = any(fold.combiner is arg_extremum(op, term.dtype) for op in (Op.MIN, Op.MAX))
    if is_search and not others and fold.operands[1] is index_value(inner):
        if not (window := _window(tensor, (term,), inner)):
            return None
        start = here[window.dim] * window.stride
        in_sequence = Reduce(fold.axes, (term, index_value(start + inner)), fold.combiner)
        if parts := _by_windows(tensor, in_sequence):
            in_window = load(parts[1], here) - index_value(start)
            return _with_body(tensor, in_window) if position else parts[0]
    return None


def _by_windows(tensor: Computed, fold: Reduce) -> Tensors | None:
    windows = {x: found for x in fold.axes if (found := _window(tensor, fold.operands, x))}
    if fold.combiner is moments.JOINING and points_in(fold.axes).constant is None:
        # Its short windows would be joined element by element, which soon costs more than scans.
        windows = {axis: replace(x, long_from=8) for axis, x in windows.items()}
    is_separable = len({x.dim for x in windows.values()}) == len(fold.axes)
    if not is_separable or all(x.is_long is ZERO for x in windows.values()):
        return None
    shape = list(tensor.shape)
    for window in windows.values():
        shape[window.dim] = window.span

    def element(term: Expr, index: Position) -> Expr:
        values: dict[Axis, Index] = dict(zip(tensor.axes, index, strict=True))
        for axis, window in windows.items():
            values |= {tensor.axes[window.dim]: ZERO, axis: index[window.dim]}
        return substitute(term, values)

    parts = tensors_of(shape, lambda index: tuple(element(x, index) for x in fold.operands))
    for window in windows.values():
        parts = reduced(parts, window, fold.combiner)
    return parts


def _candidates(tensor: Computed, index: Index, inner: Axis) -> Sequence[Window]:
    if index.stride(inner) is not ONE:
        return ()
    slopes = ((dim, x, index.stride(x)) for dim, x in enumerate(tensor.axes) if x is not inner)
    return [
        Window(dim, outer.extent, inner.extent, stride)
        for dim, outer, slope in slopes
        if slope is not None and (stride := slope.constant or 0) >= 1
    ]


def _window(tensor: Computed, terms: Values, inner: Axis) -> Window | None:
    """If the terms depend on this axis and an outer one only through `outer * stride + inner`."""
    for window in (x for index in find(Index, *terms) for x in _candidates(tensor, index, inner)):
        outer, place = tensor.axes[window.dim], Axis("place", window.span)
        there = {outer: ZERO, inner: as_index(place)}
        back = {place: outer * window.stride + inner}
        if all(substitute(substitute(x, there), back) is x for x in terms):
            return window
    return None
