"""Prints what works across a tile's lanes: reductions, scans and matrix products."""

from collections.abc import Sequence

from aot.cuda.emit.values import Values as Printer
from aot.cuda.emit.values import type_name
from aot.cuda.nodes import Exchanged, Transposed, dimensions_of
from aot.emit.writer import Writer
from aot.ir.dtypes import DType, signed
from aot.ir.expr import TRUE, Apply, Expr, bitcast, cast, const, select
from aot.ir.node import Node, find
from aot.ir.ops import Op
from aot.ir.reduce import Combiner, Component, Fold, Scan, Values, combiner, elementary
from aot.loops.tiles import Mma, lanes_of

_EXACT = (Op.SELECT, Op.MIN, Op.MAX, Op.NEG, Op.ABS)


class Folds(Printer):
    def __init__(self, out: Writer, bits: int) -> None:
        super().__init__(out, bits)
        self._functions: dict[Combiner, str] = {}

    def functions(self) -> str:
        """The source of the combiners that were used."""
        out = Writer("    ")
        for how, name in self._functions.items():
            out.line("@triton.jit")
            with out.indented(f"def {name}({', '.join(x.name for x in how.left + how.right)}):"):
                printer = Printer(out, 64, has_arguments=False)
                out.line(f"return {', '.join([printer(result) for result in how.results])}")
            out.line()
            out.line()
        return out.text() if self._functions else ""

    def _text(self, value: Node) -> str:
        match value:
            case Fold():
                return self._fold(value)
            case Component(dtype, fold, position):
                text = self(fold) + f"[{position}]" * (len(fold.operands) > 1)
                return f"{text} != 0" if dtype is DType.bool else text
            case Mma():
                return self._dot(value)
            case Exchanged(dtype, operand, lane, distance):
                # The compiler cancels the two exclusive ors, and leaves a move or a shuffle.
                shape, xor = (lane.count // distance // 2, 2, distance), elementary(Op.XOR, dtype)
                pairs = self.let(f"tl.reshape({self(operand)}, {shape})")
                both = f"tl.reduce({pairs}, 1, {self._function(xor)}, keep_dims=True)"
                return f"tl.reshape({pairs} ^ {both}, ({lane.count},))"
            case Transposed(_, operand, lane, rows):
                matrix = f"tl.reshape({self(operand)}, ({rows}, {lane.count // rows}))"
                halves = f"tl.trans(tl.reshape(tl.trans({matrix}), (2, {lane.count // 2})))"
                # Left alone, Triton would move no data and only rename the positions. To split
                # off the highest bit, it has to lay the tile out anew. It would cancel a plain
                # join, so the first half goes through a minimum that only LLVM sees through.
                both = self.let(f"tl.split({halves})")
                first = f"tl.minimum({both}[0], tl.maximum({both}[0], {both}[1]))"
                return f"tl.reshape(tl.trans(tl.join({first}, {both}[1])), ({lane.count},))"
        return super()._text(value)

    def _function(self, how: Combiner) -> str:
        return self._functions.setdefault(how, f"combine{len(self._functions)}")

    def _fold(self, fold: Fold) -> str:
        is_scan, lanes = isinstance(fold, Scan), lanes_of(*fold.operands, *fold.axes)
        how = _on_bytes(fold.combiner if is_scan else either_way_round(fold.combiner))
        function = self._function(how)
        names = [self.over(value, lanes) for value in _as_bytes(fold.operands)]
        text = names[0] if len(names) == 1 else f"({', '.join(names)})"
        dimensions, kept = dimensions_of(lanes), dimensions_of(lanes_of(fold))
        for dim, lane in reversed(list(enumerate(dimensions))):
            if is_scan and lane in fold.axes:
                text = self.let(f"tl.associative_scan({text}, {dim}, {function})")
            elif lane in fold.axes or not kept:
                keeps = len(kept) == len(dimensions)
                text = self.let(f"tl.reduce({text}, {dim}, {function}, keep_dims={keeps})")
        return text

    def _dot(self, product: Mma) -> str:
        """float32 operands are taken as TF32."""
        row, column = dimensions_of(lanes_of(product))
        assert row and column
        assert dimensions_of([row, product.depth, column]) == (row, product.depth, column)
        left = self.over(product.left, [row, product.depth])
        right = self.over(product.right, [product.depth, column])
        total = self.over(product.accumulator, [row, column])
        precision = ', input_precision="tf32"' * (product.left.dtype is DType.float32)
        return f"tl.dot({left}, {right}, {total}, out_dtype={type_name(product.dtype)}{precision})"


def _on_bytes(how: Combiner) -> Combiner:
    """Booleans travel between threads as bytes."""

    def combine(left: Values, right: Values) -> Values:
        return _as_bytes(how(_as_declared(how, left), _as_declared(how, right)))

    identity = [
        x if x.dtype is not DType.bool else const(x.value, DType.int8) for x in how.identity
    ]
    return combiner(identity, combine)


def either_way_round(how: Combiner) -> Combiner:
    """The combiner, made to give the same bits whichever operand comes first.

    Threads exchange values in pairs, and Triton then takes the result from any one of them.
    """
    pairs = zip(how.results, how.left, how.right, strict=True)
    if all(isinstance(x, Apply) and x.operands == (a, b) for x, a, b in pairs):
        return how
    if not any(x.dtype.is_float and x.op not in _EXACT for x in find(Apply, *how.results)):
        return how

    def combine(left: Values, right: Values) -> Values:
        in_order = TRUE
        for a, b in zip(map(_bits, left), map(_bits, right), strict=True):
            in_order = select(a.eq(b), in_order, a < b)
        first, second = (
            [select(in_order, a, b) for a, b in zip(one, other, strict=True)]
            for one, other in ((left, right), (right, left))
        )
        return how(first, second)

    return combiner(how.identity, combine)


def _bits(value: Expr) -> Expr:
    return (bitcast if value.dtype.is_float else cast)(value, signed(value.dtype.itemsize))


def _as_bytes(values: Sequence[Expr]) -> Values:
    return tuple(cast(x, DType.int8) if x.dtype is DType.bool else x for x in values)


def _as_declared(how: Combiner, values: Sequence[Expr]) -> Values:
    return tuple(cast(x, like.dtype) for x, like in zip(values, how.identity, strict=True))
