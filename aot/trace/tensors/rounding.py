"""Eager's roundings to 16 bits.

Narrow floats compute in float32, and each op's result is rounded. A rounding is optional unless the
author asks for it or returns the value; `passes/precision.py` drops those that it shows harmless.
"""

from collections.abc import Iterable, Sequence

from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Bitcast, Expr, OptionalRound, Round, Tensor, round_to
from aot.ir.node import Node, postorder, replace, walk
from aot.ir.ops import MATH_FUNCTIONS, Op
from aot.ir.reduce import Values
from aot.ir.tensor import Computed, inputs_of
from aot.trace.dtypes import convert
from aot.trace.tensors.view import Storage, View, generate
from aot.trace.transform import Rewritten, rewrite_tensors

_ARITHMETIC = {Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FMA, Op.NEG, Op.ABS, Op.SQRT}
_CONTINUOUS = MATH_FUNCTIONS - {Op.ATAN2} | _ARITHMETIC | {Op.MIN, Op.MAX, Op.SELECT}


class Roundings:
    def __init__(self) -> None:
        # Tensors that only round another.
        self._optional: set[Tensor] = set()
        self._kept: set[Tensor] = set()
        # Tensors that the author casts, perhaps to the dtype that they have.
        self._recast: dict[Tensor, None] = {}

    def cast(self, view: View, dtype: DType, *, required: bool) -> View:
        if view.dtype is dtype:
            return view
        if dtype.is_narrow_float and view.dtype.widened is not DType.float32:
            view = self.cast(view, DType.float32, required=required)
        source = view.copy() if dtype.is_narrow_float else view
        result = generate(view.shape, lambda index: convert(source.load(index), dtype))
        if required:
            self._kept.add(result.storage.tensor)
        elif dtype.is_narrow_float:
            self._optional.add(result.storage.tensor)
        return result.typed(dtype)

    def ask_for(self, view: View) -> None:
        """Keeps the latest rounding of each of its elements."""
        if view.dtype.is_narrow_float:
            self._recast[view.storage.tensor] = None

    def undone(self, view: View) -> View:
        """An op's result as it was before its rounding."""
        if view.storage.tensor not in self._optional:
            return view
        source = next(iter(inputs_of(view.storage.tensor)), view.storage.tensor)
        return View(Storage(source), source.dtype, view.shape, view.maps)

    def settle(self, outputs: Sequence[Tensor], returned: Iterable[View]) -> Rewritten:
        """Marks the optional roundings as such."""
        asked_for = postorder(self._recast, lambda x: () if x in self._optional else inputs_of(x))
        optional = self._optional.difference(
            self._kept, asked_for, (view.storage.tensor for view in returned)
        )

        def rule(old: Tensor, new: Tensor) -> Tensor:
            if old in optional and isinstance(new, Computed) and isinstance(new.body, Round):
                return Computed(new.dtype, new.shape, new.axes, OptionalRound(*new.body.fields))
            return new

        return rewrite_tensors(outputs, rule)


def accumulating_in_float32(results: Values) -> Values:
    """A combiner's results, with optional roundings only where they lead to a jump.

    Its values meet in no promised order, and along a row they would stall in 16 bits.
    """

    def jumps(node: Node) -> bool:
        if isinstance(node, Apply) and node.op not in _CONTINUOUS:
            return True
        if isinstance(node, Round | Bitcast):
            return isinstance(node, Bitcast) or node.precision.itemsize == 1
        return isinstance(node, Expr) and not node.dtype.is_float

    nodes = walk(*results)
    decisive = set(walk(*filter(jumps, nodes)))
    settled: dict[Node, Node] = {}
    for node in nodes:
        if isinstance(node, OptionalRound):
            operand = replace(node.operand, settled)
            settled[node] = round_to(operand, node.precision) if node in decisive else operand
    return tuple(replace(result, settled) for result in results)
