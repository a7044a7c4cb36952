"""Keeps a select from becoming a masked `vpternlog`, which Clang gets wrong up to release 22.

Clang joins `(x & c) | (y & ~c)` into that instruction, and finds the form in shifts, sums and
copied signs too. If it then merges a select into it and reads an operand from memory, it uses the
truth table of another order of operands. It cannot merge a select with a value that it cannot see.
"""

from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Const, Expr, Load
from aot.ir.ops import COMPARISONS, Op

_ARITHMETIC = frozenset([Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.FMA, Op.SQRT])


def must_hide(arm: Expr, condition: Expr) -> bool:
    """Hiding costs at most a blend, so it is left out only where the arm is no choice of bits."""
    if arm.dtype is DType.bool or isinstance(arm, Const | Load):
        return False
    # Only a value with no other use is merged. This leaves a minimum or a maximum to be found.
    if isinstance(condition, Apply) and condition.op in COMPARISONS and arm in condition.operands:
        return False
    if isinstance(arm, Apply) and arm.dtype.is_float and arm.op in _ARITHMETIC:
        # Clang sees through a product with 1, or a sum with 0.
        return any(isinstance(x, Const) and x.value in (-1, 0, 1) for x in arm.operands)
    return not (isinstance(arm, Apply) and arm.op is Op.SELECT)
