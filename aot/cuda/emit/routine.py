"""Prints a routine as a Triton kernel, and finds the arguments that it takes."""

from aot.cuda.arguments import Argument
from aot.cuda.emit.memory import Memory, anywhere
from aot.cuda.emit.source import Source, signature_type
from aot.cuda.legalize import expansion_beside_products
from aot.cuda.nodes import Lowered, PipelinedFor, TileStore
from aot.cuda.toolchain.compile import PTX
from aot.emit.writer import Writer
from aot.ir.expr import Expr
from aot.ir.index import Arithmetic, Index, Indirect, as_index
from aot.ir.node import Node, find
from aot.loops import statements as s
from aot.loops.tiles import Cursor, Local, Mma, lanes_of
from aot.store.cache import digest


def emit(lowered: Lowered, family: str) -> tuple[Source, tuple[Argument, ...]]:
    """The kernel is named for its content, so that equal ones compile once."""
    routine = lowered.routine
    printer = _Statements(routine, lowered.bits)
    for dim, axis in enumerate(routine.grid):
        printer.out.line(f"{axis.name} = tl.program_id({dim})")
    printer.body(routine.body)
    alignments: dict[Argument, int] = dict(lowered.aligned.items())
    parameters = tuple(
        (name, signature_type(argument), alignments.get(argument, 0))
        for argument, name in printer.arguments.items()
    )
    content = printer.functions(), parameters, printer.out.text(), lowered.warps
    source = Source(*content, f"aot_{family}_{digest(repr(content))[:8]}", lowered.target or PTX)
    return source, tuple(printer.arguments)


class _Statements(Memory):
    def __init__(self, routine: s.Routine, bits: int) -> None:
        super().__init__(Writer("    "), bits)
        if any(isinstance(x, Mma) for x in routine.nodes):
            self._expansion = expansion_beside_products
        assignments = (x for x in routine.nodes if type(x) is s.Assign)
        self._reassigned = {variable for x in assignments for variable in x.variables}

    def body(self, body: s.Body) -> None:
        for statement in body:
            self._statement(statement)

    def _statement(self, statement: s.Statement) -> None:
        match statement:
            case s.Let(values):
                for value in values:
                    self._value(value)
            case s.Declare((Local() as variable,), (Expr() as value,)) if (
                variable not in self._reassigned
            ):
                self.names[variable] = self.over(value, variable.lanes)
                return
            case s.Assign(variables, values):
                texts = [self._assigned(*pair) for pair in zip(variables, values, strict=True)]
                self.out.line(f"{', '.join(x.name for x in variables)} = {', '.join(texts)}")
            case s.Store(writes):
                for write in writes:
                    for value in (write.value, write.mask, *find(Indirect, write.offset)):
                        self._value(value.value if isinstance(value, Indirect) else value)
                for write in writes:
                    self.write(write)
            case s.For():
                self._for(statement)
            case s.While():
                self._while(statement)
            case s.If(body, condition, otherwise):
                with self.scope(f"if {self._anywhere(condition)}:"):
                    self._nested(body)
                if otherwise:
                    with self.scope("else:"):
                        self._nested(otherwise)
            case TileStore():
                self.store_tile(statement)
            case s.Barrier():
                self.out.line("tl.debug_barrier()")
            case _:
                raise TypeError(f"{statement!r} has no Triton form")
        self.names.forget(statement.changes)

    def _nested(self, body: s.Body) -> None:
        self.body(body)
        if all(isinstance(statement, s.Let | s.Declare) for statement in body):
            self.out.line("pass")

    def _value(self, value: Node) -> str:
        return self.index(as_index(value)) if isinstance(value, Arithmetic) else self(value)

    def _assigned(self, variable: Local | Cursor, value: Expr | Index) -> str:
        if isinstance(variable, Local) and isinstance(value, Expr):
            return self.over(value, variable.lanes)
        return self._value(value)

    def _anywhere(self, condition: Expr) -> str:
        return anywhere(self(condition), lanes_of(condition))

    def _for(self, loop: s.For) -> None:
        options = [f"loop_unroll_factor={loop.unroll}"] * (loop.unroll > 1)
        if isinstance(loop, PipelinedFor):
            options.append(f"num_stages={loop.pipelining.stages}")
            options += ["flatten=True"] * loop.pipelining.is_flattened
        listed = ", ".join([self.index(loop.axis.extent), *options])
        self.names.forget(loop.changes)
        with self.scope(f"for {loop.axis.name} in {'tl.' * bool(options)}range({listed}):"):
            self._nested(loop.body)

    def _while(self, loop: s.While) -> None:
        going = self.fresh("going")
        self.out.line(f"{going} = {self._anywhere(loop.condition)}")
        self.names.forget(loop.changes)
        with self.scope(f"while {going}:"):
            self.body(loop.body)
            self.out.line(f"{going} = {self._anywhere(loop.condition)}")
