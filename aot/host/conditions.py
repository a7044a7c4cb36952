"""Conditions on sizes as text: for messages, and as Python."""

from collections.abc import Callable

from aot.ir.expr import Apply, Const, Expr, NonNegative
from aot.ir.index import Index
from aot.ir.ops import Op
from aot.ir.printer import index_text


def condition_text(condition: Expr, text: Callable[[Index], str] = index_text) -> str:
    def grouped(part: Expr) -> str:
        inner = condition_text(part, text)
        return f"({inner})" if isinstance(part, Apply) else inner

    match condition:
        case Const(_, value):
            return str(bool(value))
        case NonNegative(_, index):
            left = Index(tuple(term for term in index.terms if term[1] > 0))
            if left.constant is not None:
                return f"{text(left - index)} <= {text(left)}"
            return f"{text(left)} >= {text(left - index)}"
        case Apply(_, Op.NOT, (operand,)):
            return f"not ({condition_text(operand, text)})"
        case Apply(_, Op.AND | Op.OR as op, operands):
            return f" {op.name.lower()} ".join(map(grouped, operands))
    raise TypeError(f"{condition!r} is not a condition on sizes")
