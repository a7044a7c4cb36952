"""Reductions and scans across a tile's lanes."""

from collections.abc import Sequence

from aot.cuda.tile import LANE_DIMENSIONS, Held, lanes_of
from aot.cuda.values import Values as Printer
from aot.emit.writer import Writer
from aot.ir.dtypes import DType, signed
from aot.ir.expr import TRUE, Apply, Expr, at_least, bitcast, cast, const, select
from aot.ir.index import Axis, total
from aot.ir.node import find
from aot.ir.ops import Op
from aot.ir.reduce import Combiner, Values, combiner, elementary

_EXACT = (Op.SELECT, Op.MIN, Op.MAX, Op.NEG, Op.ABS)


class Folds:
    def __init__(self, printer: Printer) -> None:
        self._print = printer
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

    def held(self, values: Sequence[Expr]) -> Values:
        """The values, computed here."""
        return tuple(Held(x.dtype, self._print(x), lanes_of(x)) for x in values)

    def variables(self, values: Sequence[Expr], lanes: tuple[Axis, ...]) -> Values:
        variables = tuple(Held(x.dtype, self._print.fresh("running"), lanes) for x in values)
        self.assign(variables, values)
        return variables

    def assign(self, variables: Values, values: Sequence[Expr]) -> None:
        pairs = zip(variables, values, strict=True)
        texts = [self._print.over(value, lanes_of(variable)) for variable, value in pairs]
        self._print.out.line(f"{', '.join(map(self._print, variables))} = {', '.join(texts)}")

    def gather(self, how: Combiner, items: Sequence[Values], lanes: Sequence[Axis]) -> Values:
        """Combines the items with each other, in pairs, and then across the lanes."""
        while len(items) > 1:
            pairs = zip(items[::2], items[1::2], strict=False)
            items = [*(how(*pair) for pair in pairs), *items[len(items) // 2 * 2 :]]
        if not lanes:
            return items[0]
        spanned = lanes_of(*items[0], *lanes)
        kept = tuple(axis for axis in spanned if axis not in lanes)
        dims = [LANE_DIMENSIONS[axis.name] for axis in lanes] if kept else [0, 1, 2]
        names, function = self._operands(either_way_round(how), items[0], spanned)
        for dim in sorted(dims, reverse=True):
            names = self._call("tl.reduce", names, f"{dim}, {function}, keep_dims={bool(kept)}")
        return self._results(how, names, kept)

    def scan(self, how: Combiner, values: Values, lanes: Sequence[Axis]) -> Values:
        if not lanes:
            return values
        spanned = lanes_of(*values, *lanes)
        names, function = self._operands(how, values, spanned)
        (axis,) = lanes
        dim = LANE_DIMENSIONS[axis.name]
        names = self._call("tl.associative_scan", names, f"{dim}, {function}")
        return self._results(how, names, spanned)

    def last(self, values: Values, lanes: Sequence[Axis]) -> Values:
        """The values of the last lane."""
        is_last = at_least(total(axis + 1 - axis.extent for axis in lanes), 0)

        def pick(value: Expr) -> Expr:
            bits = bitcast(value, signed(value.dtype.itemsize)) if value.dtype.is_float else value
            alone = (select(is_last, bits, 0),)
            return bitcast(
                self.gather(elementary(Op.OR, bits.dtype), [alone], lanes)[0], value.dtype
            )

        return tuple(map(pick, values))

    def _operands(
        self, how: Combiner, values: Values, lanes: Sequence[Axis]
    ) -> tuple[list[str], str]:
        """The operands and the combiner's name. Booleans travel between threads as bytes."""

        def combine(left: Values, right: Values) -> Values:
            return _as_bytes(how(_as_declared(how, left), _as_declared(how, right)))

        identity = [
            x if x.dtype is not DType.bool else const(x.value, DType.int8) for x in how.identity
        ]
        name = self._functions.setdefault(
            combiner(identity, combine), f"combine{len(self._functions)}"
        )
        return [self._print.over(value, lanes) for value in _as_bytes(values)], name

    def _call(self, function: str, names: Sequence[str], rest: str) -> list[str]:
        if len(names) == 1:
            return [self._print.let(f"{function}({names[0]}, {rest})")]
        results = self._print.let(f"{function}(({', '.join(names)}), {rest})")
        return [self._print.let(f"{results}[{at}]") for at in range(len(names))]

    def _results(self, how: Combiner, names: Sequence[str], lanes: tuple[Axis, ...]) -> Values:
        kinds = _as_bytes(how.left)
        held = [Held(x.dtype, name, lanes) for x, name in zip(kinds, names, strict=True)]
        return _as_declared(how, held)


def either_way_round(how: Combiner) -> Combiner:
    """The combiner, made to give the same bits whichever operand comes first.

    Threads exchange values in pairs, and Triton then lets any of them speak for all.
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
