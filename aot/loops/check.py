"""The loop IR's rules that hold whatever the sizes. `reference/loops.py` checks runs."""

from collections.abc import Iterable

from aot.ir.dtypes import DType
from aot.ir.expr import Expr, Load
from aot.ir.index import Axis, Index
from aot.ir.node import Node, walk
from aot.ir.reduce import Fold
from aot.loops.statements import (
    Allocate,
    Assign,
    Body,
    Break,
    Declare,
    For,
    If,
    Routine,
    Statement,
    Store,
    While,
    Write,
)
from aot.loops.tiles import Cursor, Lane, Local, Scratch, lanes_of, memory_of


def check_routine(routine: Routine) -> None:
    """Raises AssertionError, as a routine that breaks a rule is the compiler's own fault."""
    for axis in routine.grid:
        _require(not _changing([axis.extent]), axis, "has an extent that is not fixed")
    for size, _ in routine.sizes:
        _require(not size.name.isidentifier(), size, "has a name that an author's size may have")
    _check_body(routine.body, set(routine.grid), in_loop=False)


def _check_body(body: Body, outside: set[Node], in_loop: bool) -> None:
    scope = set(outside)
    for statement in body:
        used = _operands(statement)
        _require(scope.issuperset(_changing(used)), statement, "uses a variable out of scope")
        for node in walk(*used):
            _check_node(node, scope)
        _check_statement(statement, scope, in_loop)
        for inner in statement.bodies:
            is_loop = isinstance(statement, For | While)
            _check_body(inner, scope | {*statement.bound}, in_loop or is_loop)


def _operands(statement: Statement) -> list[Node]:
    match statement:
        case For(_, axis):
            return [axis.extent]
        case Declare(_, values):
            return list(values)
    return [child for child in statement.children if not isinstance(child, Statement)]


def _changing(nodes: Iterable[Node]) -> set[Node]:
    """The variables that statements make. Lanes and the call's symbols are always there."""
    free = {variable for node in nodes for variable in node.free}
    return {x for x in free if isinstance(x, Axis | Cursor | Local) and not isinstance(x, Lane)}


def _check_node(node: Node, scope: set[Node]) -> None:
    if isinstance(node, Load | Write):
        memory = memory_of(node.tensor if isinstance(node, Load) else node.buffer)
        _require(memory in scope or not isinstance(memory, Scratch), node, "uses freed memory")
    match node:
        case Load(_, _, index):
            _require(len(index) == 1, node, "has no flat offset")
        case Write(buffer, _, value, _, lanes):
            _require(value.dtype is buffer.dtype, node, f"puts {value.dtype} into {buffer.dtype}")
            _require({*lanes_of(node)} == {*lanes}, node, "spans lanes that it does not run over")
        case Fold(axes):
            _require(all(isinstance(x, Lane) for x in axes), node, "folds outside a tile")


def _check_statement(statement: Statement, scope: set[Node], in_loop: bool) -> None:
    """Also brings into scope what the statement makes."""
    match statement:
        case Assign(variables, values):
            for variable, value in zip(variables, values, strict=True):
                _require(_can_hold(variable, value), statement, "assigns a value of another type")
            if isinstance(statement, Declare):
                _require(scope.isdisjoint(variables), statement, "declares a variable again")
                scope.update(variables)
        case Allocate(buffer):
            _require(not _changing(buffer.shape), statement, "has a size that is not fixed")
            scope.add(buffer)
        case For(_, axis):
            _require(not lanes_of(axis), statement, "has a length that differs among lanes")
        case While(_, condition) | If(_, condition):
            _require(condition.dtype is DType.bool, statement, "tests a number")
        case Store(writes):
            _require(bool(writes), statement, "writes nothing")
        case Break():
            _require(in_loop, statement, "is outside any loop")


def _can_hold(variable: Local | Cursor, value: Expr | Index) -> bool:
    if isinstance(variable, Cursor):
        return isinstance(value, Index) and not lanes_of(value)
    fits = {*lanes_of(value)} <= {*variable.lanes}
    return isinstance(value, Expr) and value.dtype is variable.dtype and fits


def _require(holds: bool, node: Node, problem: str) -> None:
    if not holds:
        raise AssertionError(f"{node!r} {problem}")
