"""Where a program may trade the last bits of a value for speed.

Everything is exact unless this analysis shows that a small relative error in it stays one in every
result. It sees the whole program, before fusion, and writes its answer into the nodes. So a value
that several kernels compute has the same bits in each.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from aot.ir.dtypes import DType, Kind
from aot.ir.expr import (
    TRUE,
    Apply,
    Cast,
    Checked,
    Const,
    Expr,
    IndexValue,
    Leeway,
    Load,
    OptionalRound,
    Round,
    Tensor,
    apply,
    cast,
    index_value,
    load,
    round_to,
    with_leeway,
)
from aot.ir.index import axes_of, is_nonnegative, is_short, points_in
from aot.ir.node import Node
from aot.ir.ops import MATH_FUNCTIONS, Op
from aot.ir.reduce import Component, Fold, Reduce, elementary, is_elementary
from aot.ir.tensor import Computed, Program, Scattered, positions, sources_of

# A relative error in an operand of these is no larger in their result, whatever the operands are.
_SCALING = frozenset([Op.MUL, Op.DIV, Op.SQRT, Op.RSQRT, Op.MIN, Op.MAX])
_ODD = frozenset([Op.TANH, Op.ERF, Op.ATAN, Op.ASINH])
_WELL_CONDITIONED = _SCALING | _ODD | {Op.NEG, Op.ABS}
# And of these, as long as no operand is negative.
_ADDING = frozenset([Op.ADD, Op.FMA, Op.LOG1P])
_NEVER_NEGATIVE = frozenset(
    [Op.EXP, Op.EXP2, Op.ABS, Op.SQRT, Op.RSQRT, Op.COSH, Op.ERFC, Op.HYPOT]
)

# How many times over the results may feel an error: a rounding to 16 bits, or a far smaller one.
_MOST_ROUNDING_GAIN, _MOST_GAIN = 4, 16


def relaxed(program: Program) -> Program:
    """The program with each value's leeway set, and each optional rounding kept or dropped.

    A mean whose error could grow is summed in float64, as no order of float32 sums is eager's.
    """
    analysis = _Analysis(program)
    new: dict[Node, Any] = {}
    for node in analysis.nodes:
        new[node] = result = node.with_fields(new)
        if isinstance(node, OptionalRound):
            operand = new[node.operand]
            new[node] = operand if analysis.may_drop(node) else round_to(operand, node.precision)
        elif operands := analysis.contracted(node):
            new[node] = apply(Op.FMA, *(new[x] for x in operands))
        elif isinstance(node, Apply) and isinstance(result, Apply):
            new[node] = with_leeway(result, analysis.leeway(node))
        elif isinstance(result, Computed) and analysis.is_delicate_mean(node):
            new[node] = _summed_in_float64(result)
    outputs = {buffer: new[tensor] for buffer, tensor in program.outputs.items()}
    return replace(program, outputs=outputs)


class _Analysis:
    def __init__(self, program: Program) -> None:
        self.nodes = program.nodes()
        self._uses = Counter(x for node in self.nodes for x in sources_of(node))
        self._uses.update(program.outputs.values())
        self._nonnegative: set[Node] = set()
        # Values whose last bits a math function has already moved.
        self._inexact: set[Node] = set()
        for node in self.nodes:
            if self._is_nonnegative(node):
                self._nonnegative.add(node)
            is_function = isinstance(node, Apply) and node.op in MATH_FUNCTIONS
            if is_function or not self._inexact.isdisjoint(_carried(node)):
                self._inexact.add(node)
        # A bound on the results' relative error, over that of the value which causes it.
        self._gain: dict[Node, float] = defaultdict(float)
        # Values that reach a result of more than 16 bits.
        self._seen_wide: set[Node] = set()
        self._find_gains(program)
        self._unrounded = {x for node in self.nodes for x in self._unrounded_terms(node)}

    def may_drop(self, rounding: OptionalRound) -> bool:
        """Only bfloat16 has float32's range. To float16, a value may overflow or vanish."""
        is_harmless = self._is_coarse(rounding, _MOST_ROUNDING_GAIN) or rounding in self._unrounded
        return is_harmless and rounding.precision is DType.bfloat16

    def leeway(self, value: Apply) -> Leeway:
        if value.op is Op.MUL and value in self._unrounded:
            return Leeway.FUSED
        if self._gain[value] > _MOST_GAIN:
            return Leeway.NONE
        if value.op is Op.DIV and _shares_its_divisor(value):
            return Leeway.RECIPROCAL
        if value.dtype is not DType.float32:
            return Leeway.NONE
        if value.op is Op.DIV and value in self._inexact:
            return Leeway.APPROXIMATE
        has_short_form = value.op in (Op.EXP, Op.DIV, Op.SQRT) or erf_argument(value)
        is_coarse = self._is_coarse(value, _MOST_GAIN)
        return Leeway.APPROXIMATE if has_short_form and is_coarse else Leeway.NONE

    def contracted(self, node: Node) -> tuple[Expr, ...]:
        """A multiply-add's operands, if this is a sum whose product's rounding cannot matter."""
        if isinstance(node, Apply) and node.op is Op.ADD:
            for term, other in (node.operands, node.operands[::-1]):
                match product := self._in_place_of(term):
                    case Apply(_, Op.MUL, factors) if self._gain[product] <= _MOST_GAIN:
                        return *factors, other
        return ()

    def _in_place_of(self, value: Expr) -> Expr:
        """The body of a tensor that is read only here, at its own positions. Else the value."""
        match value:
            case Load(_, Computed(_, _, axes, body) as tensor, index, mask):
                is_alone = self._uses[value] == self._uses[tensor] == 1
                if is_alone and mask is TRUE and index == positions(axes):
                    return body
        return value

    def is_delicate_mean(self, tensor: Node) -> bool:
        """Whether it is one whose last bit can matter, as in `x - x.mean()` of equal values.

        A mean of squares is a scale, and not a centre to subtract from its terms.
        """
        if self._gain[tensor] <= _MOST_GAIN or not (found := _sum_of_mean(tensor)):
            return False
        term: Node = found[2].operands[0]
        while len(sources := _moved(term)) == 1:
            (term,) = sources
        return not (isinstance(term, Apply) and _is_product(term) and len({*term.operands}) == 1)

    def _is_coarse(self, node: Node, most_gain: float) -> bool:
        return self._gain[node] <= most_gain and node not in self._seen_wide

    def _find_gains(self, program: Program) -> None:
        for buffer, tensor in program.outputs.items():
            # 8-bit floats jump as integers do.
            is_smooth = buffer.dtype.is_float and buffer.dtype.itemsize > 1
            self._gain[tensor] += 1 if is_smooth else math.inf
            if buffer.dtype.itemsize > 2:
                self._seen_wide.add(tensor)
        for node in reversed(self.nodes):
            gain, passed = self._gain[node], self._passed_on(node)
            if (precision := _narrowed_to(node)) is not None:
                # A rounding may turn a small error into a whole step, and steps add up.
                is_hidden = precision.itemsize == 2 and node not in self._seen_wide
                gain = gain + 1 if is_hidden else math.inf
            for source in sources_of(node):
                self._gain[source] += gain * passed.count(source) if source in passed else math.inf
            if node in self._seen_wide:
                self._seen_wide.update(passed)

    def _passed_on(self, node: Node) -> Sequence[Node]:
        """The inputs whose relative error the node does not enlarge. What is not named here may."""
        match node:
            case Apply(dtype, op, operands) if dtype.is_float and op in _WELL_CONDITIONED:
                return operands
            case Apply(dtype, op, operands) if dtype.is_float and op in _ADDING:
                return operands if self._nonnegative.issuperset(operands) else ()
            case Fold(_, operands) if is_elementary(node, Op.ADD):
                return operands if self._nonnegative.issuperset(operands) else ()
            case Fold(_, operands) if is_elementary(node, Op.MIN, Op.MAX):
                return operands
        return _moved(node)

    def _is_nonnegative(self, node: Node) -> bool:
        match node:
            case Const(_, value):
                return value >= 0
            case IndexValue(_, index):
                return is_nonnegative(index) and node.dtype.is_float
            case Cast(_, source) if source.dtype.kind is Kind.UNSIGNED:
                return node.dtype.is_float
            case Apply(dtype) if not dtype.is_float:
                return False
            case Apply(_, op) if op in _NEVER_NEGATIVE:
                return True
            case Apply(_, Op.MUL, (left, right)) if left is right:
                return True
            case Apply(_, Op.MAX, parts):
                return not self._nonnegative.isdisjoint(parts)
            case Apply(_, op, parts) if op in _SCALING | _ODD | _ADDING:
                return self._nonnegative.issuperset(parts)
            case Fold(_, parts) if is_elementary(node, Op.ADD):
                return self._nonnegative.issuperset(parts)
        return bool(_moved(node)) and self._nonnegative.issuperset(_moved(node))

    def _unrounded_terms(self, node: Node) -> Iterator[Node]:
        """Products that a sum may take unrounded, and their roundings, as a dot product's are.

        That holds for all of its terms or none, so that equal ones still cancel.
        """
        match node:
            case Reduce(_, (term,)) if is_elementary(node, Op.ADD) and term.dtype.is_float:
                product, rounding = self._sole_source(term)
                if rounding and not self._is_coarse(node, _MOST_ROUNDING_GAIN):
                    return
                # Eager's own kernel does the same within one op. Elsewhere, an unrounded product
                # would not cancel a rounded one, but that of two 16-bit floats is exact.
                is_harmless = product is term or term in self._nonnegative or rounding
                if _is_product(product) and is_harmless:
                    yield from filter(None, (product, rounding))
            case Apply(_, Op.ADD | Op.SUB, terms) if self._is_coarse(node, _MOST_ROUNDING_GAIN):
                sources = [self._sole_source(term) for term in terms]
                roundings = [x for product, x in sources if x and _is_product(product)]
                if len(roundings) == len(terms):
                    yield from roundings

    def _sole_source(self, value: Expr) -> tuple[Expr, OptionalRound | None]:
        """What computes a value that nothing else reads, and the optional rounding on the way."""
        rounding = None
        while self._uses[value] == 1:
            match value:
                case Load(_, Computed(_, _, _, body) as tensor) if self._uses[tensor] == 1:
                    value = body
                case OptionalRound(_, operand) if rounding is None:
                    rounding, value = value, operand
                case _:
                    break
        return value, rounding


def erf_argument(value: Apply) -> Expr | None:
    """x, if the value is 1 + erf(x)."""
    match value.op, value.operands:
        case Op.ADD, (Apply(_, Op.ERF, (x,)), Const(_, 1)) | (Const(_, 1), Apply(_, Op.ERF, (x,))):
            return x
    return None


def _moved(node: Node) -> tuple[Node, ...]:
    """The floats that the node only moves, picks from or rounds."""
    match node:
        case Expr(dtype) | Tensor(dtype) if not dtype.is_float:
            return ()
        case Cast(_, source) if source.dtype.is_float:
            return (source,)
        case Round(_, source) | Checked(_, source) | Computed(_, _, _, source):
            return (source,)
        case Load(_, tensor):
            return (tensor,)
        case Component(_, fold):
            return (fold,)
        case Apply(_, Op.SELECT, (_, *choices)):
            return tuple(choices)
        case Scattered(_, _, base, _, _, value, _, None):
            return base, value
    return ()


def _carried(node: Node) -> Sequence[Node]:
    return _moved(node) or (node.operands if isinstance(node, Apply | Fold) else ())


def _narrowed_to(node: Node) -> DType | None:
    match node:
        case Round(_, _, dtype) | Cast(dtype) if dtype.is_narrow_float:
            return dtype
    return None


def _sum_of_mean(tensor: Node) -> tuple[Load, Computed, Reduce] | None:
    """If the tensor is a long float32 sum over its count: the load, the sums and their fold."""
    match tensor:
        case Computed(DType.float32, _, _, Apply(_, Op.DIV, (Load(_, sums) as total, count))):
            match sums:
                case Computed(_, _, _, Component(_, Reduce(axes, (Load(),)) as fold)):
                    points = points_in(axes)
                    is_mean = count is index_value(points, DType.float32)
                    if is_mean and is_elementary(fold, Op.ADD) and not is_short(points):
                        return total, sums, fold
    return None


def _summed_in_float64(mean: Computed) -> Computed:
    if not (found := _sum_of_mean(mean)):
        return mean
    (total, sums, fold), wide = found, DType.float64
    terms = tuple(cast(term, wide) for term in fold.operands)
    (body,) = Reduce(fold.axes, terms, elementary(Op.ADD, wide)).components
    wide_total = load(Computed(wide, sums.shape, sums.axes, body), total.index, total.mask)
    quotient = wide_total / index_value(points_in(fold.axes), wide)
    return Computed(mean.dtype, mean.shape, mean.axes, cast(quotient, mean.dtype))


def _is_product(value: Expr) -> bool:
    return isinstance(value, Apply) and value.op is Op.MUL


def _shares_its_divisor(division: Apply) -> bool:
    """Whether a whole row has one divisor. A mean is divided too seldom to gain by that."""
    dividend, divisor = division.operands
    match dividend:
        case Load(_, Computed(_, _, _, Component(_, Reduce()))):
            return False
    long_axes = [axis for axis in axes_of(division) if not is_short(axis.extent)]
    return bool(long_axes) and long_axes[-1] not in divisor.free
