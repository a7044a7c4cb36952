"""A loop as one kernel, where each element of its results needs only a few of the state's.

That is found by following loads. An element of a result reads some elements of the state, whose
next values read others. If that ends soon, they are the scalars of one outer point.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from aot.ir.control.loop import Carried, Loop, LoopResult, broadcast_load
from aot.ir.control.recurrence import Carry, During, Final, Recurred, Recurrence
from aot.ir.expr import FALSE, TRUE, Expr, Load, Tensor, joined, load, select
from aot.ir.index import ONE, Axis, Index, as_index, is_nonnegative, place_in
from aot.ir.kernel import Kernel, filling
from aot.ir.node import Node, find, postorder
from aot.ir.ops import Op
from aot.ir.reduce import Component
from aot.ir.tensor import Computed, inputs_of, make_axes, positions, temporary
from aot.passes.inline import Bodies

# A dimension of the state up to this long may be written out, and so may a sum of as many terms.
_LONGEST_WRITTEN_OUT = 16
_MOST_SCALARS = 64
_MOST_NODES = 3000

Position = tuple[Index, ...]


class _Coupled(Exception):
    """An element depends on too many others."""


def in_registers(
    loop: Loop, results: Sequence[LoopResult], outside: Collection[Tensor]
) -> list[Tensor] | None:
    """Short dimensions are written out only if their elements are not independent."""
    for longest in () if find(Load, loop.count) else (1, _LONGEST_WRITTEN_OUT):
        groups: dict[Position, list[LoopResult]] = defaultdict(list)
        for result in results:
            shape = _shape_at_a_step(result)
            groups[tuple(x for x in shape if not _is_written_out(x, longest))].append(result)
        try:
            found: dict[LoopResult, Tensor] = {}
            for extents, group in groups.items():
                kernel = _Scalars(loop, outside, extents, longest).kernel(group)
                found |= {x: Recurred(x.dtype, x.shape, kernel, at) for at, x in enumerate(group)}
            return [found[result] for result in results]
        except _Coupled:
            continue
    return None


def _is_stacked(result: LoopResult) -> bool:
    return result.position >= len(result.loop.state)


def _shape_at_a_step(result: LoopResult) -> Position:
    return result.shape[_is_stacked(result) :]


def _is_written_out(extent: Index, longest: int) -> bool:
    return extent.constant is not None and 1 <= extent.constant <= longest


class _Scalars:
    def __init__(
        self, loop: Loop, outside: Collection[Tensor], extents: Position, longest: int
    ) -> None:
        self._loop, self._outside, self._longest = loop, outside, longest
        self._outer = make_axes("o", extents)
        self._step = Axis("step", loop.count)
        self._bodies = Bodies(longest_fold=_LONGEST_WRITTEN_OUT)
        self._reads_state: set[Tensor] = set(loop.state)
        for tensor in postorder(loop.body, lambda x: () if x in outside else inputs_of(x)):
            if not self._reads_state.isdisjoint(inputs_of(tensor)):
                self._reads_state.add(tensor)
        self._values: dict[Node, Any] = {loop.step: positions([self._step])[0]}
        # The loads of the state that have been met so far.
        self._elements: list[Load] = []

    def kernel(self, results: Sequence[LoopResult]) -> Kernel:
        loop, places = self._loop, [(x, at) for x in results for at in self._places(x)]
        sources = [*loop.state, *loop.outputs]
        values = [self._value(load(sources[x.position], at)) for x, at in places]
        recurrence = self._recurrence()
        stores = []
        for (result, index), value in zip(places, values, strict=True):
            buffer = temporary(result.dtype, f"result{results.index(result)}", *result.shape)
            if _is_stacked(result):
                index = (self._values[loop.step], *index)
                stores.append(
                    filling(buffer, (self._step,), index, During(value.dtype, recurrence, value))
                )
            else:
                final = Final(value.dtype, recurrence, recurrence.state.index(value))
                stores.append(filling(buffer, (), index, final))
        return Kernel(self._outer, tuple(stores))

    def _places(self, result: LoopResult) -> Iterator[Position]:
        outer = iter(self._outer)
        choices = [
            [*map(as_index, range(n.constant or 0))]
            if _is_written_out(n, self._longest)
            else [as_index(next(outer))]
            for n in _shape_at_a_step(result)
        ]
        if math.prod(map(len, choices)) > _MOST_SCALARS:
            raise _Coupled
        return itertools.product(*choices)

    def _recurrence(self) -> Recurrence:
        loop = self._loop
        initial, following, conditions = [], [], []
        for element in self._elements:  # which grows meanwhile
            assert isinstance(element.tensor, Carried)
            at, index = loop.state.index(element.tensor), element.index
            proceeds = (
                self._value(broadcast_load(loop.condition, index)) if loop.condition else TRUE
            )
            initial.append(load(loop.initial[at], index))
            new = self._value(load(loop.next[at], index))
            following.append(select(proceeds, new, self._values[element]))
            conditions.append(proceeds)
        state = tuple(self._values[element] for element in self._elements)
        proceeds = joined(Op.OR, [FALSE, *dict.fromkeys(conditions)]) if loop.condition else TRUE
        return Recurrence(
            self._step, loop.is_reversed, state, tuple(initial), tuple(following), proceeds
        )

    def _value(self, root: Expr) -> Any:
        """With the body's tensors inlined, and a scalar in place of each load of the state."""
        values = self._values
        for node in postorder(list[Node]([root]), lambda x: () if x in values else self._parts(x)):
            if node in values:
                continue
            if not self._is_inside(node):
                values[node] = node.with_children(values)
            elif parts := self._parts(node):
                values[node] = values[parts[0]]
            else:
                assert isinstance(node, Load)
                values[node] = Carry(
                    node.dtype, f"state{len(self._elements)}", place_in(self._outer)
                )
                self._elements.append(node)
        if len(self._elements) > _MOST_SCALARS or len(values) > _MOST_NODES:
            raise _Coupled
        return values[root]

    def _is_inside(self, node: Node) -> bool:
        return isinstance(node, Load) and node.tensor not in self._outside

    def _parts(self, node: Node) -> Sequence[Node]:
        if not (isinstance(node, Load) and self._is_inside(node)):
            return () if isinstance(node, Axis) else node.children
        tensor = node.tensor
        if tensor in self._reads_state:
            self._require_own(node)
            if node.mask is not TRUE:  # the element exists, so there is no harm in reading it
                return [load(tensor, node.index)]
        if isinstance(tensor, Carried):
            return ()
        if not isinstance(tensor, Computed) or isinstance(self._bodies.of(tensor), Component):
            raise _Coupled
        return [self._bodies.expand(node)]

    def _require_own(self, access: Load) -> None:
        """Each index is an outer axis or a number, and in range."""
        for at, extent in zip(access.index, access.tensor.shape, strict=True):
            # A fixed place among several would be computed again by each of the others.
            is_fixed = at.constant is not None and (extent is ONE or self._longest > 1)
            is_inside = access.mask is TRUE or all(map(is_nonnegative, (at, extent - 1 - at)))
            if not (is_inside and (is_fixed or at.atom in self._outer)):
                raise _Coupled
