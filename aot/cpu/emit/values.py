"""Straight-line vector C++ for the loop IR's values.

Every value is a vector, and one that does not span the vector's lane is the same all along it.
A tile of several registers is computed one operation at a time, so that their latencies overlap.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from aot.cpu.emit.selects import must_hide
from aot.cpu.emit.types import element_type, literal, number, vector_type
from aot.cpu.nodes import VECTOR, AddProduct, FirstLanes, Lookup, Native, PairProducts
from aot.emit.cxx import string
from aot.emit.scope import Scope
from aot.emit.writer import Writer
from aot.ir import expr
from aot.ir.dtypes import DType
from aot.ir.expr import Expr
from aot.ir.index import Atom, Index, Indirect, Minimum, Quotient, Variable, as_index
from aot.ir.node import Node, find
from aot.ir.ops import COMPARISONS, MATH_FUNCTIONS, Op
from aot.ir.printer import sum_text
from aot.loops.tiles import Lane, Local, Rarely, Reinterpreted, Shuffle, Stack, lanes_of, memory_of

# A position along each lane that counts registers.
Point = Mapping[Lane, int]

_OPERATORS = {
    Op.ADD: "+",
    Op.SUB: "-",
    Op.MUL: "*",
    Op.DIV: "/",
    Op.REM: "%",
    Op.AND: "&",
    Op.OR: "|",
    Op.XOR: "^",
    Op.SHL: "<<",
    Op.SHR: ">>",
}
_LIBM_NAMES = {Op.REM: "fmod", Op.LGAMMA: "unsigned_lgamma"}
_REFUSALS = {
    expr.Fault.INDEX_OUT_OF_RANGE: "refuse_index",
    expr.Fault.DIVISION_BY_ZERO: "refuse_divisor",
    expr.Fault.VALUE_OUT_OF_DOMAIN: "refuse_value",
}


@dataclass(frozen=True)
class Function:
    """The C++ function being written."""

    out: Writer
    # Of its buffers, symbols and reals.
    names: Mapping[Node, str]
    _numbers: Iterator[int] = field(default_factory=itertools.count)

    def fresh(self) -> str:
        return f"v{next(self._numbers)}"

    def pointer(self, buffer: Node) -> str:
        name = self.names[memory_of(buffer)]
        if isinstance(buffer, Reinterpreted):
            return f"reinterpret_cast<{element_type(buffer.dtype)}*>({name})"
        return name


def points(lanes: Sequence[Lane]) -> list[Point]:
    """The registers of a tile, in order."""
    counting = [lane for lane in lanes if lane.name != VECTOR]
    positions = itertools.product(*(range(lane.count) for lane in counting))
    return [dict(zip(counting, at, strict=True)) for at in positions]


class Values:
    """Emits each node once for as long as it stays right. A subclass knows how to load."""

    def __init__(self, function: Function, lanes: int) -> None:
        self.function = function
        self.out = function.out
        self.lanes = lanes
        self.lane = Lane(VECTOR, as_index(lanes))
        # For each node, a name for each of its registers.
        self.scope: Scope[Sequence[str]] = Scope()
        self._counting: dict[Node, list[Lane]] = {}

    def load_text(self, load: expr.Load, point: Point) -> str:
        raise NotImplementedError

    @contextmanager
    def block(self, heading: str = "", closing: str = "}") -> Iterator[None]:
        with self.out.block(heading, closing), self.scope.nested():
            yield

    def varies(self, node: Node) -> bool:
        return self.lane in node.free

    def name(self, node: Node, point: Point) -> str:
        if isinstance(node, expr.Const):
            return literal(node)
        register = 0
        for lane in self._counting_lanes(node):
            register = register * lane.count + point[lane]
        return f"{node.name}_{register}" if isinstance(node, Local) else self.scope[node][register]

    def index(self, index: Index, point: Point, lane: str = "") -> str:
        """A scalar: the index at one lane of a register, by default the first."""
        terms: dict[tuple[str, ...], int] = {}
        for atoms, factor in index.terms:
            texts = []
            for atom in atoms:
                if isinstance(atom, Lane) and not (atom is self.lane and lane):
                    factor *= 0 if atom is self.lane else point[atom]
                else:
                    texts.append(self._atom(atom, point, lane))
            terms[tuple(texts)] = terms.get(tuple(texts), 0) + factor
        return sum_text(term for term in terms.items() if term[1])

    def scalar(self, index: Index) -> str:
        self.emit(index)
        return self.index(index, {})

    def per_lane(self, index: Index, point: Point) -> str:
        return f"[&](int64_t lane) AOT_ALWAYS {{ return {self.index(index, point, 'lane')}; }}"

    def test(self, condition: Expr) -> str:
        """Whether it holds in any lane. One on indices alone writes no line."""
        if text := self.plain_test(condition):
            return text
        self.emit(condition)
        masks = [self.name(condition, point) for point in points(lanes_of(condition))]
        is_uniform = len(masks) == 1 and not self.varies(condition)
        return f"{masks[0]}[0]" if is_uniform else f"any({' | '.join(masks)})"

    def plain_test(self, condition: Expr) -> str | None:
        match condition:
            case expr.Const(_, value):
                return "true" if value else "false"
            case expr.NonNegative(_, margin) if not (lanes_of(margin) or find(Indirect, margin)):
                return f"{self.index(margin, {})} >= 0"
            case expr.Apply(_, Op.NOT, (operand,)) if test := self.plain_test(operand):
                return f"!({test})"
            case expr.Apply(_, Op.AND | Op.OR as op):
                tests = [self.plain_test(part) for part in expr.links(op, condition)]
                if all(tests):
                    return (" && " if op is Op.AND else " || ").join(f"({x})" for x in tests)
        return None

    def emit(self, *roots: Node) -> None:
        for node in self.scope.missing(roots, self.inputs):
            if node not in self.scope:  # a check emits its own operand
                self._define(node)

    def inputs(self, node: Node) -> Sequence[Node]:
        match node:
            case Rarely(_, condition, _, usual):
                return condition, usual
            case expr.Checked(_, _, ok, _, shown):
                return ok, *shown
            case Indirect(value):
                return (value,)
            case Variable() | Local():
                return ()
        return node.children

    def _counting_lanes(self, node: Node) -> list[Lane]:
        if node not in self._counting:
            self._counting[node] = [x for x in lanes_of(node) if x.name != VECTOR]
        return self._counting[node]

    def _atom(self, atom: Atom, point: Point, lane: str) -> str:
        if isinstance(atom, Variable):
            return lane if atom is self.lane else self.function.names.get(atom, atom.name)
        if isinstance(atom, Indirect):
            # One lane of a uniform value, so that the lanes visibly share an address.
            return f"{self.name(atom.value, point)}[{lane if lane and self.varies(atom) else 0}]"
        if atom in self.scope:
            return self.name(atom, point)
        function = "floor_divide" if isinstance(atom, Quotient) else "minimum"
        return f"{function}({', '.join(self.index(side, point, lane) for side in atom.fields)})"

    def _define(self, node: Node) -> None:
        every = points(self._counting_lanes(node))
        match node:
            case expr.Const() | Local():
                pass
            case Quotient() | Minimum() if not self.varies(node):
                self._bind(node, "const int64_t", lambda point: self._atom(node, point, ""))
            case Rarely():
                self._define_rarely(node, every)
            case expr.Checked(_, operand):
                self._check(node)
                self.emit(operand)
                self.scope[node] = [self.name(operand, point) for point in every]
            case Stack(_, lane, operands):
                self.scope[node] = [self.name(operands[point[lane]], point) for point in every]
            case Shuffle(_, operand, lane, (source,)) if lane is not self.lane:
                self.scope[node] = [self.name(operand, {**at, lane: source}) for at in every]
            case Expr(dtype):
                self._bind(node, vector_type(dtype), lambda point: self._text(node, point))

    def _check(self, node: expr.Checked) -> None:
        """Nothing lives on after a failure, so the call that reports it takes no registers."""
        for point in points(lanes_of(node.ok, *node.shown)):
            ok = self.name(node.ok, point)
            shown = (f"first_failed({self.name(x, point)}, {ok})" for x in node.shown)
            refusal = f"{_REFUSALS[node.fault]}({', '.join([string(node.about), *shown])})"
            self.out.line(f"if (__builtin_expect(any(~{ok}), 0)) return {refusal};")
            if isinstance(node.ok, expr.Apply):  # so that the masks and selects after it fold away
                self.out.line(f"{ok} = {literal(expr.const(True, DType.bool))};")

    def _bind(self, node: Node, kind: str, text: Callable[[Point], str]) -> None:
        stem, every = self.function.fresh(), points(self._counting_lanes(node))
        names = [stem + f"_{at}" * (len(every) > 1) for at in range(len(every))]
        for name, point in zip(names, every, strict=True):
            self.out.line(f"{kind} {name} = {text(point)};")
        self.scope[node] = names

    def _define_rarely(self, node: Rarely, every: Sequence[Point]) -> None:
        self._bind(node, vector_type(node.dtype), lambda point: self.name(node.usual, point))
        with self.block(f"if (__builtin_expect({self.test(node.condition)}, 0))"):
            self.emit(node.rare)
            for point in every:
                name, condition, rare = (self.name(x, point) for x in (node, *node.fields[1:3]))
                self.out.line(f"{name} = select({condition}, opaque({rare}), opaque({name}));")

    def _text(self, node: Expr, point: Point) -> str:
        kind = vector_type(node.dtype)
        match node:
            case expr.Load():
                return self.load_text(node, point)
            case expr.Parameter():
                return f"splat<{kind}>({self.function.names[node]})"
            case expr.IndexValue():
                return self._index_value(node, point)
            case expr.NonNegative(_, margin):
                return self._nonnegative(margin, point)
            case FirstLanes(_, _, count):
                return f"first_lanes<Mask>({self.index(count, point)})"
            case expr.Cast(_, operand):
                sign = "-" * (operand.dtype is DType.bool)
                return f"convert<{kind}>({sign}{self.name(operand, point)})"
            case expr.Bitcast(_, operand):
                return f"({kind}){self.name(operand, point)}"
            case PairProducts(_, left, right):
                return f"pair_products({self.name(left, point)}, {self.name(right, point)})"
            case AddProduct(_, operands):
                return f"add_product({', '.join(self.name(x, point) for x in operands)})"
            case Lookup(dtype, place, table):
                entries = ", ".join(map(number, table))
                kind = f"Vec<{element_type(dtype)}, 8>"
                return f"lookup({kind}{{{entries}}}, {self.name(place, point)})"
            case Native(_, function, operands):
                return f"{function}({', '.join(self.name(x, point) for x in operands)})"
            case Shuffle(_, operand, lane, sources, other):
                assert lane is self.lane, "registers are only picked"
                sources *= self.lanes // len(sources)
                places = (self.lanes + at if x < 0 else x for at, x in enumerate(sources))
                pair = f"{self.name(operand, point)}, {self.name(other, point)}"
                return f"__builtin_shufflevector({pair}, {', '.join(map(str, places))})"
        assert isinstance(node, expr.Apply), f"{node!r} has no C++"
        return _application(node, [self.name(operand, point) for operand in node.operands])

    def _index_value(self, node: expr.IndexValue, point: Point) -> str:
        kind, index = vector_type(node.dtype), node.index
        first, stride = self.index(index, point), index.stride(self.lane)
        if not self.varies(index):
            return f"splat<{kind}>({first})"
        rounds = node.dtype is DType.float32
        if stride is None or (rounds and not 0 < abs(stride.constant or 0) < 1 << 16):
            return f"from_lanes<{kind}>({self.per_lane(index, point)})"
        step = self.index(stride, point)
        if rounds:
            return f"rounded_ramp<{kind}>({first}, {step})"
        return f"splat<{kind}>({first}) + iota<{kind}>() * splat<{kind}>({step})"

    def _nonnegative(self, margin: Index, point: Point) -> str:
        if not self.varies(margin):
            return f"splat<Mask>(-({self.index(margin, point)} >= 0))"
        strides = {
            x: step.constant if (step := margin.stride(x)) else None for x in lanes_of(margin)
        }
        steps = {x: n for x, n in strides.items() if n is not None and abs(n) * x.count < 1 << 26}
        if len(steps) < len(strides):
            wide = f"from_lanes<I64>({self.per_lane(margin, point)})"
            return f"convert<Mask>({wide} >= 0)"
        # From the tile's first element, so that its registers share one broadcast.
        first = self.index(margin, dict.fromkeys(point, 0))
        skipped = sum(steps[lane] * point[lane] for lane in self._counting_lanes(margin))
        return f"ramp_nonnegative<Mask>({first}, {skipped}, {steps[self.lane]})"


def _application(node: expr.Apply, operands: Sequence[str]) -> str:
    if node.op is Op.SELECT:
        condition, first, second = node.operands
        if node.dtype in (DType.float32, DType.float64) and isinstance(condition, expr.Apply):
            sides = condition.operands if condition.op is Op.LT else ()
            if sides in ((first, second), (second, first)):
                name = "lesser" if sides[0] is first else "greater"
                return f"{name}({operands[1]}, {operands[2]})"
        arms = zip(node.operands[1:], operands[1:], strict=True)
        texts = (f"opaque({text})" if must_hide(x, node.operands[0]) else text for x, text in arms)
        operands = [operands[0], *texts]
    op, arguments = node.op, ", ".join(operands)
    if op in MATH_FUNCTIONS or (op is Op.REM and node.dtype.is_float):
        name = _LIBM_NAMES.get(op, str(op))
        return f"each_lane(::{name}{'f' * (node.dtype is DType.float32)}, {arguments})"
    if op in _OPERATORS:
        return f" {_OPERATORS[op]} ".join(operands)
    if op in COMPARISONS:
        return f"{op}<Mask>({arguments})"
    if op in (Op.NEG, Op.NOT):
        return ("-" if op is Op.NEG else "~") + arguments
    return f"{op}({arguments})"
