"""An author's own argmin or argmax, known by what it does, so that it gets the same schedules."""

import functools
import itertools
import math

from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Parameter, at_least, const, select
from aot.ir.index import points_in
from aot.ir.kernel import Kernel
from aot.ir.node import Node, rewrite, walk
from aot.ir.ops import COMPARISONS, Op
from aot.ir.reduce import Combiner, Component, Reduce, Values, arg_extremum

_ORDER_ONLY = COMPARISONS | {Op.SELECT, Op.MIN, Op.MAX}


def with_known_selections(kernel: Kernel) -> Kernel:
    def rule(node: Node) -> Node:
        if not (isinstance(node, Component) and isinstance(reduce := node.fold, Reduce)):
            return node
        if not (known := _known_selection(reduce.combiner)):
            return node
        found = Reduce(reduce.axes, reduce.operands, known).components[node.position]
        any_terms = at_least(points_in(reduce.axes), 1)
        return select(any_terms, found, reduce.combiner.identity[node.position])

    return rewrite(kernel, rule)


@functools.lru_cache(maxsize=64)
def _known_selection(how: Combiner) -> Combiner | None:
    """The built-in combiner whose every choice this one makes, in one order of its operands.

    A function that only compares and picks sees no more than the order of its four operands, so
    four numbers and NaN cover every case.
    """
    dtype, *rest = (value.dtype for value in how.identity)
    if rest != [DType.int64] or dtype is DType.bool or dtype.is_narrow_float:
        return None
    builtins = [arg_extremum(op, dtype) for op in (Op.MIN, Op.MAX)]
    if how in builtins or not all(map(_only_orders, walk(*how.results))):
        return None
    numbers = [*range(4), *[math.nan] * dtype.is_float]
    points = [(const(x, dtype), const(at, DType.int64)) for x in numbers for at in range(4)]

    def agrees(known: Combiner, left: Values, right: Values) -> bool:
        return known(left, right) in (how(left, right), how(right, left))

    pairs = list(itertools.product(points, repeat=2))
    return next((x for x in builtins if all(agrees(x, *pair) for pair in pairs)), None)


def _only_orders(node: Node) -> bool:
    if isinstance(node, Apply):
        return node.op in _ORDER_ONLY or node.operands[0].dtype is DType.bool
    return isinstance(node, Parameter)
