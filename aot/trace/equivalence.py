"""Shows that two programs compute the same, by bringing both to one normal form.

In it, copies are inlined, a tensor has only the axes that its values depend on, and each run of the
dimensions that a `...` stands for is one axis. Nodes are interned, so the rest is `is`.
"""

from collections.abc import Collection, Iterator, Sequence

from aot.ir.control.loop import LoopResult
from aot.ir.expr import TRUE, Cast, Const, Expr, Load, Tensor, cast
from aot.ir.index import ONE, ZERO, Axis, Index, Symbol, as_index, product, ravel
from aot.ir.node import N, Node, rewrite, substitute
from aot.ir.reduce import Component, Scan, renamed_axes, scanned_alone
from aot.ir.tensor import Buffer, Computed, Program, Returned, Role, Scattered, make_axes


class _Normal(Tensor):
    definition: tuple[object, ...]


class _Unmerged(Exception):
    """A tensor tells the dimensions of the run apart."""


class NormalForm:
    """`run` has the extents to merge. `repeated` has arguments' dimensions of stride 0."""

    def __init__(
        self,
        program: Program,
        run: Sequence[Index] = (),
        repeated: Collection[tuple[str, int]] = (),
    ) -> None:
        self._run, self._repeated, self._constants = tuple(run), repeated, program.constants
        self._elements: dict[Tensor, Expr] = {}
        for tensor in program.tensors():
            try:
                self._elements[tensor] = self._element(tensor)
            except _Unmerged:  # and so it equals no other
                self._elements[tensor] = Load(
                    tensor.dtype, _Normal(tensor.dtype, (), (tensor,)), (), TRUE
                )
        self._outputs = {
            (output.role, output.name): (self._shape(x), cast(self._elements[x], output.dtype))
            for output, x in program.outputs.items()
        }
        self._late_reads = {(a.name, b.name) for a, b in program.reads_after_writes}

    def serves(self, other: "NormalForm") -> bool:
        """Whether this program may run in the place of the other. False may mean unknown."""
        return self._outputs == other._outputs and self._late_reads >= other._late_reads

    def _groups(self, shape: Sequence[Index]) -> Iterator[slice]:
        """The dimensions that each axis of the normal form stands for."""
        start = 0
        while start < len(shape):
            is_run = self._run and tuple(shape[start : start + len(self._run)]) == self._run
            end = start + (len(self._run) if is_run else 1)
            if shape[start] is not ONE:
                yield slice(start, end)
            start = end

    def _shape(self, tensor: Tensor) -> tuple[Index, ...]:
        return tuple(product(tensor.shape[group]) for group in self._groups(tensor.shape))

    def _position(self, tensor: Tensor, index: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(ravel(index[x], tensor.shape[x]) for x in self._groups(tensor.shape))

    def _merged(self, prefix: str, old: Sequence[Axis]) -> tuple[list[Axis], dict[Axis, Index]]:
        """The new axes, and the old ones in terms of them."""
        shape = [axis.extent for axis in old]
        groups = list(self._groups(shape))
        new = make_axes(prefix, [product(shape[group]) for group in groups])
        values = dict.fromkeys(old, ZERO)
        for axis, group in zip(new, groups, strict=True):
            # As `unravel` gives them, but with quotients that only cancelling can remove.
            counts = [ZERO, *(Symbol(f"quotient {prefix} {x.name}") for x in old[group][1:]), axis]
            for dim, part in enumerate(old[group]):
                values[part] = counts[dim + 1] - counts[dim] * part.extent
        return list(new), values

    def _value(self, root: N, axes: dict[Axis, Index]) -> N:
        def read(node: Node) -> Node:
            if not isinstance(node, Load) or isinstance(node.tensor, _Normal):
                return node
            own = make_axes("i", self._shape(node.tensor))
            position = dict(zip(own, self._position(node.tensor, node.index), strict=True))
            # The mask only says where the value is not needed.
            return substitute(self._elements[node.tensor], position)

        value = substitute(rewrite(root, read), axes)
        if any(x.name.startswith("quotient ") for x in value.free if isinstance(x, Symbol)):
            raise _Unmerged
        return value

    def _element(self, tensor: Tensor) -> Expr:
        """Its value at the merged axes."""
        own = make_axes("i", tensor.shape)
        axes, old = self._merged("i", own)
        definition: tuple[object, ...]
        match tensor:
            case Buffer(dtype, shape, name, role):
                dims = [dim for dim in range(len(shape)) if (name, dim) not in self._repeated]
                offset = ravel([old[own[dim]] for dim in dims], [shape[dim] for dim in dims])
                if role is Role.CONSTANT:
                    name = self._constants[tensor].identity
                return Load(dtype, _Normal(dtype, (), (role, name)), (offset,), TRUE)
            case Computed():
                body = self._body(tensor)
                if isinstance(body.operand if isinstance(body, Cast) else body, Load | Const):
                    return body
                axes = [axis for axis in axes if axis in body.free]
                renamed = make_axes("i", [axis.extent for axis in axes])
                definition = (
                    substitute(body, dict(zip(axes, map(as_index, renamed), strict=True))),
                )
            case Scattered():
                domain, at = self._merged("i", tensor.axes)
                parts = (*self._position(tensor, tensor.index), tensor.value, tensor.mask)
                values = (self._value(part, at) for part in parts)
                definition = (self._elements[tensor.base], *domain, *values, tensor.combine)
            case Returned(_, _, call, outputs, position):
                operands = (
                    (self._shape(x), self._elements[x]) if isinstance(x, Tensor) else x
                    for x in call.operands
                )
                definition = (call.callee, *operands, *map(self._shape, outputs), position)
            case LoopResult(_, _, loop, position):
                tensors = ((self._shape(x), self._elements[x]) for x in loop.tensors)
                counts = len(loop.state), len(loop.outputs), loop.count
                definition = (loop.step, loop.is_reversed, *counts, *tensors, position)
        normal = _Normal(tensor.dtype, tuple(axis.extent for axis in axes), definition)
        return Load(tensor.dtype, normal, tuple(map(as_index, axes)), TRUE)

    def _body(self, tensor: Computed) -> Expr:
        _, at = self._merged("i", tensor.axes)
        if not isinstance(body := tensor.body, Component):
            return self._value(body, at)
        fold = body.fold
        if isinstance(fold, Scan):
            if (place := at[fold.axes[0]]) is not ZERO and not isinstance(place.atom, Axis):
                raise _Unmerged
            along = [] if place is ZERO else [place]
        else:
            merged, inner = self._merged("r", fold.axes)
            along, at = [*map(as_index, merged)], at | inner
        operands = tuple(self._value(operand, at) for operand in fold.operands)
        if along:
            return type(fold)(renamed_axes(along), operands, fold.combiner).components[
                body.position
            ]
        if isinstance(fold, Scan):
            return scanned_alone(fold.combiner, operands)[body.position]
        return fold.combiner(fold.combiner.identity, operands)[body.position]
