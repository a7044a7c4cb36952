"""The loop IR as text, for people."""

from collections.abc import Sequence

from aot.emit.scope import Scope
from aot.emit.writer import Writer
from aot.ir.expr import TRUE, Const, Expr, Load, NonNegative, Parameter
from aot.ir.index import Axis, Index, Variable
from aot.ir.node import Node
from aot.ir.printer import index_text, value_text
from aot.ir.reduce import Component, Fold
from aot.ir.tensor import Buffer
from aot.loops import statements as s
from aot.loops.tiles import Lane, Local, lanes_of


def routine_text(routine: s.Routine) -> str:
    listing = _Listing()
    with listing.out.indented(f"parallel for {listing.axes(routine.grid) or 'once'}:"):
        listing.body(routine.body)
    return listing.out.text()


class _Listing:
    def __init__(self) -> None:
        self.out = Writer()
        self._names: Scope[str] = Scope()
        self._count = 0

    def axes(self, axes: Sequence[Axis]) -> str:
        return ", ".join(f"{axis.name} < {self._name(axis.extent)}" for axis in axes)

    def body(self, body: s.Body) -> None:
        for statement in body:
            self._statement(statement)
            self._names.forget(statement.changes)

    def _nested(self, heading: str, body: s.Body) -> None:
        with self.out.indented(f"{heading}:"), self._names.nested():
            self.body(body)

    def _statement(self, statement: s.Statement) -> None:
        line = self.out.line
        if isinstance(statement, s.For | s.While):
            heading = self.axes([statement.axis]) if isinstance(statement, s.For) else ""
            self._names.forget(statement.changes)
        match statement:
            case s.Let(values):
                self._list(values)
            case s.Declare(variables, values):
                typed = (x.name + _type(x) * isinstance(x, Local) for x in variables)
                line(f"var {', '.join(typed)} = {self._list(values)}")
            case s.Assign(variables, values):
                line(f"{self._list(variables)} = {self._list(values)}")
            case s.Allocate(buffer):
                line(f"allocate {buffer.name}: {buffer.dtype}[{self._list(buffer.shape)}]")
            case s.Store(writes):
                for text in [self._write(write) for write in writes]:
                    line(text)
            case s.For(body):
                self._nested(f"for {heading}", body)
            case s.While(body, condition):
                self._nested(f"while {self._name(condition)}", body)
            case s.If(body, condition, otherwise):
                self._nested(f"if {self._name(condition)}", body)
                if otherwise:
                    self._nested("else", otherwise)
            case s.Block(body):
                self._nested(self._call(statement, statement.fields[1:]), body)
            case _:
                line(self._call(statement, statement.fields))

    def _write(self, write: s.Write) -> str:
        element = f"{write.buffer.name}[{self._name(write.offset)}]"
        condition = "" if write.mask is TRUE else f" if {self._name(write.mask)}"
        return f"{element} {'merge' * bool(write.merge)}= {self._name(write.value)}{condition}"

    def _call(self, node: Node, fields: Sequence[object]) -> str:
        return type(node).__name__.lower() + f"({self._list(fields)})" * bool(fields)

    def _list(self, items: Sequence[object]) -> str:
        return ", ".join(self._name(x) if isinstance(x, Node) else str(x) for x in items)

    def _name(self, root: Node) -> str:
        if isinstance(root, Buffer):
            return root.name
        for node in self._names.missing([root], _inputs):
            self._names[node] = self._define(node)
        return self._names[root]

    def _define(self, node: Node) -> str:
        name = self._names.__getitem__
        match node:
            case Const(_, value):
                return repr(value)
            case Variable(text) | Local(_, text) | Parameter(_, text):
                return text
            case Index():
                return index_text(node, name)
            case NonNegative(_, margin) if not lanes_of(margin):
                return f"{name(margin)} >= 0"
            case Component(_, fold, position):
                return f"{name(fold)}.{position}"
            case Expr() | Fold():
                self._count += 1
                self.out.line(f"%{self._count}{_type(node)} = {value_text(node, name)}")
                return f"%{self._count}"
        return ""


def _inputs(node: Node) -> Sequence[Node]:
    if isinstance(node, Load):
        return (*node.index, node.mask)
    return () if isinstance(node, Local | Lane | Axis) else node.children


def _type(node: Node) -> str:
    shape = ", ".join(f"{x.name} < {x.count}" for x in lanes_of(node))
    return f": {node.dtype}" + f"[{shape}]" * bool(shape) if isinstance(node, Expr) else ""
