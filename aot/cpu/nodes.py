"""Values that exist only between the CPU's lowering and its emitter."""

from aot.ir.expr import FALSE, Expr


class Rarely(Expr):
    """A select whose first choice is computed only in vectors where some lane takes it."""

    condition: Expr
    rare: Expr
    usual: Expr


class Native(Expr):
    """A function of `native.h`."""

    function: str
    operands: tuple[Expr, ...]


def rarely(condition: Expr, rare: Expr, usual: Expr) -> Expr:
    return usual if condition is FALSE else Rarely(usual.dtype, condition, rare, usual)
