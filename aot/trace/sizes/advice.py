"""Which of our loops stands for a Python loop that cannot be unrolled."""

import ast
import linecache

from aot.errors import Origin

_LOOP = "Write aot.loop(n, step, state), where step(i, *state) returns the next state."
_ITERATE = (
    "Write aot.iterate(step, state, until=done, limit=n), which stops each element by itself, "
    "or torch.while_loop, which stops all at once."
)
_RECUR = (
    "Write aot.recur(step, state, items, dim), which hands each slice to the step and stacks its "
    "outputs, or aot.loop(n, step, state)."
)


def way_round_loop(origin: Origin | None) -> str | None:
    """None if the line does not begin a loop."""
    try:
        nodes = ast.walk(ast.parse("".join(linecache.getlines(origin.file) if origin else ())))
    except SyntaxError:
        return None
    for loop in nodes:
        if isinstance(loop, ast.For | ast.While) and origin and loop.lineno == origin.line:
            inside = list(ast.walk(loop))
            if isinstance(loop, ast.While) or any(isinstance(x, ast.Break) for x in inside):
                return _ITERATE
            indices = (x.slice for x in inside if isinstance(x, ast.Subscript))
            is_indexing = _names(*indices) & _names(loop.target)
            is_counting = "range" in _names(loop.iter)
            return _LOOP if is_counting and not is_indexing else _RECUR
    return None


def _names(*nodes: ast.AST) -> set[str]:
    return {x.id for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name)}
