"""Writes values and indices as Triton statements, each of them once in a scope."""

import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from aot.cuda.arguments import (
    Argument,
    Integer,
    Multiplier,
    Shift,
    coefficients,
    is_fixed,
    is_host_value,
)
from aot.cuda.legalize import expansion, in_32_bits
from aot.cuda.nodes import Assembly, Instruction, dimensions_of, shape_of
from aot.emit.scope import Scope
from aot.emit.writer import Writer
from aot.ir import expr
from aot.ir.dtypes import DType, Kind, signed
from aot.ir.expr import Expr
from aot.ir.index import (
    Atom,
    Axis,
    Index,
    Indirect,
    Minimum,
    Quotient,
    is_nonnegative,
    total,
)
from aot.ir.node import Node, find
from aot.ir.ops import Op
from aot.ir.printer import index_text
from aot.ir.reduce import Fold
from aot.ir.tensor import Buffer
from aot.loops.tiles import Cursor, Lane, Local, lanes_of

_FORMATS = {
    Op.ADD: "{} + {}",
    Op.SUB: "{} - {}",
    Op.MUL: "{} * {}",
    Op.NEG: "-{}",
    Op.ABS: "tl.abs({})",
    Op.AND: "{} & {}",
    Op.OR: "{} | {}",
    Op.XOR: "{} ^ {}",
    Op.NOT: "~{}",
    Op.SHL: "{} << {}",
    Op.SHR: "{} >> {}",
    Op.EQ: "{} == {}",
    Op.NE: "{} != {}",
    Op.LT: "{} < {}",
    Op.LE: "{} <= {}",
    Op.SELECT: "tl.where({}, {}, {})",
}
_INTEGER_FORMATS = _FORMATS | {
    Op.DIV: "{} // {}",
    Op.REM: "{} % {}",
    Op.MIN: "tl.minimum({}, {})",
    Op.MAX: "tl.maximum({}, {})",
}
# The others are libdevice's functions of the same names.
_FLOAT_FORMATS = _FORMATS | {
    Op.DIV: "libdevice.div_rn({}, {})",
    Op.REM: "libdevice.fmod({}, {})",
    Op.SQRT: "libdevice.sqrt_rn({})",
    Op.MIN: "tl.minimum({}, {}, tl.PropagateNan.ALL)",
    Op.MAX: "tl.maximum({}, {}, tl.PropagateNan.ALL)",
}


def type_name(dtype: DType) -> str:
    """8-bit floats are held as their bits."""
    if dtype.is_float and dtype.itemsize == 1:
        return "tl.uint8"
    return "tl.int1" if dtype is DType.bool else f"tl.{dtype}"


def _complaint(check: expr.Checked) -> str:
    """An assert's text is fixed, so it has the arguments' names and a bound, but no value."""
    details = [check.about] if check.about else []
    match check.shown:
        case (_, expr.Const(_, extent), _):
            details.append(f"into a dimension of {extent}")
        case (_, expr.IndexValue(_, size), _) if not find(Indirect, size):
            details.append(f"into a dimension of {index_text(size)}")
    fault = check.fault.name.lower().replace("_", " ")
    return f"{fault}: {', '.join(details)}" if details else fault


class Values:
    def __init__(self, out: Writer, bits: int, has_arguments: bool = True) -> None:
        self.out = out
        # The width of indices.
        self.bits = bits
        self.arguments: dict[Argument, str] = {}
        self.names: Scope[str] = Scope()
        self._has_arguments = has_arguments
        self._expansion = expansion
        # By their code. That names no variable, so it means the same wherever it is in scope.
        self._computed: dict[str, str] = {}
        self._count = 0

    def fresh(self, prefix: str = "t") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def let(self, text: str) -> str:
        """A name for the result of code that has no effects."""
        if text.isidentifier():
            return text
        if text not in self._computed:
            self._computed[text] = self.now(text)
        return self._computed[text]

    def now(self, text: str) -> str:
        """A name for the result of code that runs here."""
        name = self.fresh()
        self.out.line(f"{name} = {text}")
        return name

    @contextmanager
    def scope(self, heading: str) -> Iterator[None]:
        outside = dict(self._computed)
        with self.out.indented(heading), self.names.nested():
            yield
        self._computed = outside

    def argument(self, argument: Argument) -> str:
        prefix = "array" if isinstance(argument, Buffer) else "fixed"
        return self.arguments.setdefault(argument, f"{prefix}{len(self.arguments)}")

    def expanded(self, text: str, spans: Sequence[Lane], lanes: Sequence[Lane]) -> str:
        """A value that spans some of the lanes, with the rank of a tile of them all."""
        dimensions = dimensions_of(lanes)
        if len(dimensions_of(spans)) in (0, len(dimensions)):
            return text
        return self.let(f"{text}[{', '.join(':' if x in spans else 'None' for x in dimensions)}]")

    def spread(self, text: str, spans: Sequence[Lane], lanes: Sequence[Lane]) -> str:
        """The same, with the whole shape of that tile."""
        if shape_of(spans) == shape_of(lanes):
            return text
        return self.let(f"tl.broadcast_to({self.expanded(text, spans, lanes)}, {shape_of(lanes)})")

    def among(self, value: Expr, lanes: Sequence[Lane]) -> str:
        return self.expanded(self(value), lanes_of(value), lanes)

    def over(self, value: Expr, lanes: Sequence[Lane]) -> str:
        return self.spread(self(value), lanes_of(value), lanes)

    def __call__(self, root: Node) -> str:
        for node in self.names.missing([root], self._needs):
            if isinstance(node, Expr | Fold) and node not in self.names:
                self.names[node] = self.let(self._text(node))
        return self.names[root]

    def _needs(self, node: Node) -> Sequence[Node]:
        if isinstance(node, Local | Axis) or self._is_argument(node):
            return ()
        if isinstance(node, Assembly):
            return node.operands
        return [other] if (other := self._expansion(node)) else node.children

    def _is_argument(self, node: Node) -> bool:
        if not self._has_arguments or not isinstance(node, Expr) or isinstance(node, expr.Const):
            return False
        return is_host_value(node)

    def _text(self, value: Node) -> str:
        if isinstance(value, Expr) and self._is_argument(value):
            return self.argument(value)
        if other := self._expansion(value):
            return self(other)
        match value:
            case expr.Parameter(_, name):
                return name
            case Local(_, name):
                return self.now(name)
            case expr.Const(dtype, number):
                return _constant(number, dtype)
            case expr.IndexValue(dtype, index):
                if is_fixed(index):
                    return f"{self.index(index, 64)}.to({type_name(dtype)})"
                return f"{self.index(index)}.to({type_name(dtype)})"
            case expr.NonNegative(_, index):
                # The lanes' own small terms stay on one side, where they are constants.
                by_lane = total(
                    Index(((atoms, factor),))
                    for atoms, factor in index.terms
                    if len(atoms) == 1 and atoms == lanes_of(*atoms) and -16 <= factor < 0
                )
                sides = (-by_lane, index - by_lane)
                return " <= ".join(self.index_among(side, lanes_of(index)) for side in sides)
            case expr.Cast(dtype, operand):
                return f"{self(operand)}.to({type_name(dtype)})"
            case expr.Bitcast(dtype, operand):
                if DType.bool in (dtype, operand.dtype):
                    return f"{self(operand)}.to({type_name(dtype)})"
                return f"{self(operand)}.to({type_name(dtype)}, bitcast=True)"
            case expr.Apply(_, op, operands):
                return self._applied(op, operands)
            case Instruction(_, name, operands):
                registers = ", ".join(f"${at}" for at in range(len(operands) + 1))
                return (
                    f'tl.inline_asm_elementwise("{name} {registers};", "=f{",f" * len(operands)}", '
                    f"[{', '.join(self._alike(operands))}], tl.float32, True, 1)"
                )
            case Assembly(dtype, text, constraints, pack, operands):
                inputs = f"[{', '.join(self._alike(operands))}], {type_name(dtype)}"
                return (
                    f'tl.inline_asm_elementwise("{text}", "{constraints}", {inputs}, True, {pack})'
                )
            case expr.Checked(_, operand, ok):
                self.out.line(f"tl.device_assert({self(ok)}, {_complaint(value)!r})")
                return self(operand)
        raise TypeError(f"{value!r} has no Triton form")

    def _alike(self, operands: Sequence[Expr]) -> list[str]:
        return [self.over(operand, lanes_of(*operands)) for operand in operands]

    def _applied(self, op: Op, operands: Sequence[Expr]) -> str:
        dtype = operands[-1].dtype
        if op is Op.ABS and dtype.kind is Kind.UNSIGNED:
            return self(operands[0])
        if op is Op.FMA:
            return f"tl.fma({', '.join(self._alike(operands))})"
        formats = _FLOAT_FORMATS if dtype.is_float else _INTEGER_FORMATS
        form = formats.get(op) or f"libdevice.{op}({', '.join(['{}'] * len(operands))})"
        return form.format(*(self.among(x, lanes_of(*operands)) for x in operands))

    def index_among(self, index: Index, lanes: Sequence[Lane], bits: int | None = None) -> str:
        return self.expanded(self.index(index, bits), lanes_of(index), lanes)

    def index(self, index: Index, bits: int | None = None) -> str:
        """Narrow sums may wrap on the way, which leaves a result that fits as it is."""
        bits = bits or self.bits
        if index.constant is not None:
            return self(expr.const(index.constant, signed(bits // 8)))
        if is_fixed(index):
            return self.argument(Integer(index, bits))
        # Terms of one shape are added first, and the smallest shapes before the others.
        groups: dict[tuple[Lane, ...], list[str]] = {}
        for atoms, factor in coefficients(index).items():
            lanes = lanes_of(*atoms)
            factors = [self.expanded(self._widened(x, bits), lanes_of(x), lanes) for x in atoms]
            if factor.constant is None:
                factors.append(self.index(factor, bits))
            elif factor.constant != 1 or not atoms:
                factors.append(str(expr.const(factor.constant, signed(bits // 8)).value))
            groups.setdefault(lanes, []).append(" * ".join(factors))
        sums = []
        for lanes in sorted(groups, key=lambda lanes: math.prod(shape_of(lanes))):
            text = " + ".join(groups[lanes])
            is_literal = text.removeprefix("-").isdigit()
            sums.append(
                text if is_literal else self.expanded(self.let(text), lanes, lanes_of(index))
            )
        return self.let(" + ".join(sums))

    def _widened(self, atom: Atom, bits: int) -> str:
        if atom not in self.names:
            self.names[atom] = self.let(self._atom(atom))
        name = self.names[atom]
        return name if bits == self.bits else self.let(f"{name}.to(tl.int{bits})")

    def _atom(self, atom: Atom) -> str:
        integer = f"tl.int{self.bits}"
        match atom:
            case Lane():
                picks = [":" if lane else "None" for lane in dimensions_of([atom])]
                picking = f"[{', '.join(picks)}]" if len(picks) > 1 else ""
                return f"tl.arange(0, {atom.count}){picking}{f'.to({integer})' * (self.bits > 32)}"
            case Axis(name) | Cursor(name):
                return self.now(f"tl.cast({name}, {integer})")
            case Indirect(value) if isinstance(value, Expr):
                narrow = in_32_bits(value) if self.bits == 32 else None
                return f"{self(narrow or value)}.to({integer})"
            case Minimum(left, right):
                sides = (self.index_among(side, lanes_of(atom)) for side in (left, right))
                return f"tl.minimum({', '.join(sides)})"
            case Quotient(dividend, divisor):
                lanes = lanes_of(atom)
                top = self.index_among(dividend, lanes)
                if is_nonnegative(dividend):
                    return self._quotient(top, divisor, lanes)
                # Flipping the bits of a negative dividend, and of its quotient, rounds down.
                sign = self.let(f"{top} >> {self.bits - 1}")
                return f"{self._quotient(self.let(f'{top} ^ {sign}'), divisor, lanes)} ^ {sign}"
        raise TypeError(f"{atom!r} has no Triton form")

    def _quotient(self, dividend: str, divisor: Index, lanes: Sequence[Lane]) -> str:
        bits = self.bits
        top = self.let(f"{dividend}.to(tl.uint{bits})")
        if divisor.constant is not None:
            quotient = f"{top} // {self(expr.const(divisor.constant, DType[f'uint{bits}']))}"
        elif is_fixed(divisor):
            multiplier = self.argument(Multiplier(divisor, bits))
            shift = self.argument(Shift(divisor, bits))
            quotient = f"tl.umulhi({top} + {top}, {multiplier}) >> {shift}"
        else:
            quotient = (
                f"{top} // tl.maximum({self.index_among(divisor, lanes)}, 1).to(tl.uint{bits})"
            )
        return self.let(f"({quotient}).to(tl.int{bits})")


def _constant(value: float, dtype: DType) -> str:
    if dtype.is_float and (not math.isfinite(value) or str(value) == "-0.0"):
        packed = struct.pack("<d" if dtype.bits == 64 else "<f", value)
        pattern = int.from_bytes(packed, "little", signed=True)
        return f"tl.full((), {pattern}, tl.int{dtype.bits}).to({type_name(dtype)}, bitcast=True)"
    return f"tl.full((), {value!r}, {type_name(dtype)})"
