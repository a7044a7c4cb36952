"""Where a kernel may trade the last bits of a value for speed."""

from collections.abc import Callable, Iterable

from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Cast, Const, Expr, Round
from aot.ir.kernel import Kernel, RereadStore, Store
from aot.ir.node import Node, walk
from aot.ir.ops import Op
from aot.ir.reduce import Component, Fold, elementary
from aot.ir.tensor import Role

# These pass a small relative error on as a small relative error.
_SCALING = frozenset([Op.MUL, Op.DIV, Op.NEG, Op.ABS, Op.SQRT, Op.RSQRT])
# And these pass a small error on as no larger, wherever their argument lies.
_GENTLE = frozenset([Op.ADD, Op.SUB, Op.FMA, Op.MIN, Op.MAX, Op.ERF, Op.TANH, Op.ATAN])


def coarse_values(kernel: Kernel) -> frozenset[Node]:
    """Values on which only 16-bit results depend, with no cancellation on the way."""
    positive = _never_negative(kernel)

    def passes_on(node: Node) -> Iterable[Node]:
        if isinstance(node, Store):
            return [node.value] if node.buffer.dtype.is_narrow_float and _is_final(node) else []
        terms = _terms(node)
        return terms if terms and positive.issuperset(terms) else _factors(node)

    return _only_reaching(kernel, passes_on)


def smooth_values(kernel: Kernel) -> frozenset[Node]:
    """Values that reach the results through sums, products and gentle functions alone.

    No comparison, rounding function, integer cast or edge of a function's domain can turn a
    change in their last bit into a large one.
    """

    def passes_on(node: Node) -> Iterable[Node]:
        if isinstance(node, Store):
            return [node.value] if node.buffer.dtype.is_float and _is_final(node) else []
        if isinstance(node, Apply) and node.op is Op.DIV:
            # A divisor that should cancel to 0 must do so.
            return [x for x in node.operands[:1] if x is not node.operands[1]]
        if isinstance(node, Apply) and node.op in (Op.SQRT, Op.RSQRT):
            return []
        return (
            node.operands
            if isinstance(node, Apply) and node.op in _GENTLE
            else _terms(node) or _factors(node)
        )

    return _only_reaching(kernel, passes_on)


def _is_final(store: Store) -> bool:
    is_reread = store.buffer.role is Role.TEMPORARY or isinstance(store, RereadStore)
    return not is_reread and store.combine is None


def _only_reaching(kernel: Kernel, passes_on: Callable[[Node], Iterable[Node]]) -> frozenset[Node]:
    """The nodes whose every path to a store goes through edges that `passes_on` names."""
    barred: set[Node] = set()
    nodes = walk(*kernel.stores)
    for node in reversed(nodes):
        allowed = () if node in barred else tuple(passes_on(node))
        barred.update(child for child in node.children if child not in allowed)
    return frozenset(nodes) - barred


def _factors(node: Node) -> tuple[Node, ...]:
    match node:
        case Apply(_, Op.SELECT, (_, *choices)):
            return tuple(choices)
        case Apply(dtype, op, operands) if op in _SCALING and dtype.is_float:
            return operands
        case Cast(dtype, operand) | Round(_, operand, dtype) if dtype.is_float:
            return (operand,) if dtype.itemsize > 1 else ()  # float8 jumps as an integer does
        case Component(_, fold):
            return (fold,)
    return ()


def _terms(node: Node) -> tuple[Expr, ...]:
    """What the node adds up, if it is a sum."""
    match node:
        case Apply(_, Op.ADD, operands):
            return operands
        case Fold(_, (operand,), combiner) if operand.dtype in (DType.float32, DType.float64):
            return (operand,) if combiner is elementary(Op.ADD, operand.dtype) else ()
    return ()


def _never_negative(kernel: Kernel) -> set[Node]:
    found: set[Node] = set()
    for node in walk(kernel):
        match node:
            case Const(_, value):
                holds = value >= 0
            case Apply(_, Op.EXP | Op.EXP2 | Op.ABS | Op.SQRT | Op.RSQRT):
                holds = True
            case Apply(_, Op.MUL, (left, right)) if left is right:
                holds = True
            case Apply(_, Op.NEG):
                holds = False
            case _:
                parts = _terms(node) or _factors(node)
                holds = bool(parts) and found.issuperset(parts)
        if holds:
            found.add(node)
    return found
