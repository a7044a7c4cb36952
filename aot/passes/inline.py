"""Reading a tensor by computing it on the spot."""

import itertools
import math
from collections.abc import Mapping
from typing import TypeVar, cast

from aot.ir import expr
from aot.ir.dtypes import DType
from aot.ir.expr import (
    Checked,
    Expr,
    Fault,
    Load,
    Parameter,
    Tensor,
    at_least,
    fused_factors,
    load,
)
from aot.ir.index import ONE, Axis, as_index, is_short, points_in
from aot.ir.node import Node, rewrite, substitute, walk
from aot.ir.reduce import Component, Contract, Reduce, Values, accumulated, scanned_alone
from aot.ir.tensor import Buffer, Computed

N = TypeVar("N", bound=Node)

_MOST_UNROLLED = 64

_WANTED = Parameter(DType.bool, "the element is wanted")


def _unroll_short_fold(body: Expr, longest: int) -> Expr:
    if not isinstance(body, Component) or isinstance(body.fold, Contract):
        return body
    if not isinstance(reduce := body.fold, Reduce):
        # A variant's conditions can leave a scan with one element.
        if points_in(body.fold.axes) is not ONE:
            return body
        return scanned_alone(body.fold.combiner, body.fold.operands)[body.position]
    short: dict[Axis, int] = {}
    for axis in reversed(reduce.axes):
        extent = axis.extent.constant or 0
        is_written_out = is_short(axis.extent) or 0 < extent <= longest
        if is_written_out and extent * math.prod(short.values()) <= _MOST_UNROLLED:
            short = {axis: extent, **short}
    if fused_factors(reduce.operands[0]):
        # Down each column of a window in turn, where neighbouring rows of results share loads.
        short = dict(reversed(short.items()))
    values: Values | None = None
    for point in itertools.product(*map(range, short.values())):
        at = dict(zip(short, map(as_index, point), strict=True))
        element = tuple(substitute(operand, at) for operand in reduce.operands)
        values = accumulated(reduce.combiner, values, element) if values else element
    rest = tuple(axis for axis in reduce.axes if axis not in short)
    if values is None:
        return reduce.combiner.identity[body.position]
    if not rest:
        # The identity turns a sum of negative zeros into eager's positive one.
        return reduce.combiner(reduce.combiner.identity, values)[body.position]
    return Reduce(rest, values, reduce.combiner).components[body.position]


def _excused_if_empty(tensor: Computed) -> Expr:
    """The body. A divisor's check may be hoisted out of a loop, but must not fail an empty one."""

    def rule(node: Node) -> Node:
        if not (isinstance(node, Checked) and node.fault is Fault.DIVISION_BY_ZERO):
            return node
        points = points_in(axis for axis in tensor.axes if axis not in node.ok.free)
        return node.unless(at_least(0, points))

    return rewrite(tensor.body, rule)


class Bodies:
    """The definitions of computed tensors, ready to be read at any index."""

    def __init__(self, longest_fold: int = 0) -> None:
        """Folds along axes up to that length are written out, as short ones always are."""
        self._longest_fold = longest_fold
        self._plain: dict[Computed, Expr] = {}
        self._guarded: dict[Computed, Expr] = {}
        self._expanded: dict[Load, Expr] = {}

    def of(self, tensor: Computed) -> Expr:
        if tensor not in self._plain:
            self._plain[tensor] = _unroll_short_fold(_excused_if_empty(tensor), self._longest_fold)
        return self._plain[tensor]

    def expand(self, access: Load) -> Expr:
        """The loaded element's own definition. Where the load is masked, so is all that it does."""
        if access not in self._expanded:
            tensor = access.tensor
            assert isinstance(tensor, Computed)
            if tensor not in self._guarded:
                self._guarded[tensor] = only_where(self.of(tensor), _WANTED)
            values: dict[Node, Node] = {_WANTED: access.mask}
            values.update(zip(tensor.axes, access.index, strict=True))
            self._expanded[access] = substitute(self._guarded[tensor], values)
        return self._expanded[access]


def only_where(value: Expr, wanted: Expr) -> Expr:
    """Where it is not wanted, the value reads nothing, cannot fail, and is unspecified."""

    def guard(node: Node) -> Node:
        match node:
            case Load(_, tensor, index, mask):
                return load(tensor, index, wanted & mask)
            case Checked():
                return node.unless(~wanted)
        return node

    return rewrite(value, guard)


class Inliner:
    """Expands loads until only those of stored tensors are left."""

    def __init__(self, bodies: Bodies, stored: frozenset[Tensor]) -> None:
        self._bodies = bodies
        self._stored = stored
        self._done: dict[Node, Node] = {}

    def __call__(self, root: N) -> N:
        def inputs(node: Node) -> list[Node]:
            return [x for x in self._parts(node) if x not in self._done]

        for node in walk(root, into=inputs):
            if self._inlines(node):
                self._done[node] = self._done[self._parts(node)[0]]
            else:
                self._done[node] = node.with_children(self._done)
        return cast(N, self._done[root])

    def _inlines(self, node: Node) -> bool:
        tensor = node.tensor if isinstance(node, Load) else None
        return isinstance(tensor, Computed) and tensor not in self._stored

    def _parts(self, node: Node) -> tuple[Node, ...]:
        if isinstance(node, Load) and self._inlines(node):
            return (self._bodies.expand(node),)
        return node.children


def load_from_homes(root: N, homes: Mapping[Tensor, Buffer]) -> N:
    """Point each load of a stored tensor at the buffer that holds it."""

    def rule(node: Node) -> Node:
        if isinstance(node, Load) and node.tensor in homes:
            return expr.cast(load(homes[node.tensor], node.index, node.mask), node.dtype)
        return node

    return rewrite(root, rule)
