"""Matrix products and their kin, as sums that fuse."""

import functools
import math
from collections.abc import Hashable, Sequence

from aot.ir.dtypes import DType
from aot.ir.expr import (
    FALSE,
    TRUE,
    Expr,
    apply,
    at_least,
    cast,
    const,
    index_value,
    round_to,
    select,
)
from aot.ir.index import ONE, Index, maximum, product
from aot.ir.ops import Op
from aot.trace.dtypes import Scalar, convert
from aot.trace.refusal import refuse
from aot.trace.rules.build import (
    broadcast,
    broadcast_shapes,
    element,
    elementwise,
    fold_with,
    reduce_dims,
    with_unit_dims,
    wrap_dim,
)
from aot.trace.rules.movement.views import reshape, transpose
from aot.trace.rules.pointwise.arithmetic import constant_power, plus, times
from aot.trace.rules.rows.reductions import mapped
from aot.trace.rules.table import Step, rule
from aot.trace.tensors.maps import Position, spliced
from aot.trace.tensors.view import View, generate

# A tensor, and a name for each of its dimensions. Dimensions of one name broadcast.
Term = tuple[View, Sequence[Hashable]]

# With fewer multiplications in each matrix, eager runs a loop of its own.
_SMALL_BATCHED_PRODUCT = 400


def contract(step: Step, terms: Sequence[Term], kept: Sequence[Hashable]) -> View:
    """The product of the terms, summed over the names that are not kept."""
    if len(terms) > 2:  # pair by pair, so that a chain of matrices costs a sum, not a product
        later = {name for _, names in terms[2:] for name in names} | set(kept)
        names = [name for name in dict.fromkeys((*terms[0][1], *terms[1][1])) if name in later]
        return contract(step, [(contract(step, terms[:2], names), names), *terms[2:]], kept)
    extents: dict[Hashable, Index] = {}
    for x, labels in terms:
        for name, extent in zip(labels, x.shape, strict=True):
            (extents[name],) = broadcast_shapes(step.path, (extents.get(name, ONE),), (extent,))
    summed = [name for name in extents if name not in kept]
    spread = [(broadcast(step.path, x, tuple(map(extents.__getitem__, n))), n) for x, n in terms]

    def term(outer: Position, inner: Position) -> Expr:
        at = dict(zip((*kept, *summed), outer + inner, strict=True))
        factors = (element(x, tuple(at[n] for n in labels), step.working) for x, labels in spread)
        return functools.reduce(times, factors)

    return fold_with(
        Op.ADD, step.working, [extents[n] for n in kept], [extents[n] for n in summed], term
    )


@rule("matmul", "mm", "bmm", "mv", "dot", "vdot")
def matmul(step: Step, a: View, b: View) -> View:
    step.path.require_equal([a.shape[-1]], [b.shape[max(b.rank - 2, 0)]])
    if step.name.endswith("bmm"):
        step.path.require_equal(a.shape[:1], b.shape[:1])
    left: list[Hashable] = [*range(2 - a.rank, 0), *["row"] * (a.rank > 1), "inner"]
    right: list[Hashable] = [*range(2 - b.rank, 0), "inner", *["column"] * (b.rank > 1)]
    batch = range(2 - max(a.rank, b.rank), 0)
    kept = [*batch, *(name for name in ("row", "column") if name in left + right)]
    return contract(step, [(a, left), (b, right)], kept)


@rule("_int_mm")
def _integer_product(step: Step, a: View, b: View) -> View:
    return matmul(step, a, b)


@rule("_scaled_mm")
def _scaled_product(
    step: Step,
    a: View,
    b: View,
    row_scale: View,
    column_scale: View,
    bias: View | None,
    result_scale: View | None,
    *_: object,
) -> View:
    """The scales apply to the sums, so that both operands stay in 8 bits."""
    if result_scale is not None and step.dtype.itemsize == 1:
        raise refuse(
            "eager applies `scale_result` on some devices and not on others",
            "Ask for a wider `out_dtype`, then scale and cast the result.",
        )
    result = matmul(step, a, b)
    rows, columns = result.shape
    scales = row_scale, column_scale
    if all(step.path.is_equal(product(scale.shape), 1) for scale in scales):
        scales = reshape(row_scale, []), reshape(column_scale, [])
    else:
        step.path.require_equal(row_scale.shape + column_scale.shape, [rows, 1, 1, columns])
    result = elementwise(
        step, lambda x, row, column: x * row * column, result, *scales, dtypes=[step.working] * 3
    )
    if bias is None:
        return result
    step.path.require_equal([product(bias.shape)], [columns])
    return elementwise(step, plus, result, reshape(bias, [columns]), dtypes=[step.working] * 2)


@rule("addmm", "addmv", "baddbmm")
def _add_product(step: Step, x: View, a: View, b: View, beta: Scalar, alpha: Scalar) -> View:
    is_unused = at_least(0, a.shape[-1])
    if isinstance(alpha, int | float) and math.isfinite(alpha):
        is_unused = FALSE  # an empty sum stays 0
    if step.dtype in (DType.float32, DType.float64):  # a BLAS reads no operand that it scales by 0
        work = product((*a.shape[-2:], b.shape[-1]))
        by_blas = at_least(work, _SMALL_BATCHED_PRODUCT) if "bmm" in step.name else TRUE
        is_unused |= by_blas & convert(alpha, step.dtype).eq(0)

    def scaled(value: Expr, alpha: Expr) -> Expr:
        return select(is_unused, 0, times(value, alpha))

    return _plus_scaled(step, elementwise(step, scaled, matmul(step, a, b), alpha), x, beta)


@rule("addr")
def _add_outer(step: Step, x: View, a: View, b: View, beta: Scalar, alpha: Scalar) -> View:
    column = with_unit_dims(elementwise(step, times, a, alpha), [1])
    return _plus_scaled(step, elementwise(step, times, column, b), x, beta)


def _plus_scaled(step: Step, result: View, x: View, beta: Scalar) -> View:
    """Where beta is 0, x is not read, even for its NaNs."""

    def added(result: Expr, x: Expr, beta: Expr) -> Expr:
        return select(beta.eq(0), result, plus(result, times(x, beta)))

    return elementwise(step, added, result, broadcast(step.path, x, result.shape), beta)


@rule("linear")
def _linear(step: Step, x: View, weight: View, bias: View | None) -> View:
    result = matmul(step, x, transpose(step, weight))
    return result if bias is None else elementwise(step, plus, result, bias)


@rule("inner")
def _inner(step: Step, a: View, b: View) -> View:
    if not (a.rank and b.rank):
        return elementwise(step, times, a, b)
    step.path.require_equal(a.shape[-1:], b.shape[-1:])
    left, right = range(a.rank - 1), range(a.rank, a.rank + b.rank - 1)
    return contract(step, [(a, [*left, "inner"]), (b, [*right, "inner"])], [*left, *right])


@rule("einsum")
def _einsum(step: Step, equation: str, tensors: Sequence[View], _: object) -> View:
    inputs, arrow, output = equation.replace(" ", "").partition("->")

    def names(text: str, rank: int) -> list[Hashable]:
        before, _, after = text.partition("...")
        return [*before, *range(len(before + after) - rank, 0), *after]

    terms = [(x, names(text, x.rank)) for x, text in zip(tensors, inputs.split(","), strict=True)]
    for x, labels in terms:
        step.path.require_equal(x.shape, [x.shape[labels.index(name)] for name in labels])
    unnamed = max(sum(isinstance(name, int) for name in labels) for _, labels in terms)
    if not arrow:
        output = "..." + "".join(sorted(x for x in inputs if x.isalpha() and inputs.count(x) == 1))
    rank = len(output.replace("...", "")) + unnamed * ("..." in output)
    kept = names(output, rank)
    return contract(step, [_summed_alone(step, terms, at, kept) for at in range(len(terms))], kept)


def _summed_alone(step: Step, terms: Sequence[Term], at: int, kept: Sequence[Hashable]) -> Term:
    """Eager first sums a term over the names that no other has, which matters to an infinity."""
    others = (zip(labels, x.shape, strict=True) for x, labels in (*terms[:at], *terms[at + 1 :]))
    needed = {*kept, *(name for pairs in others for name, extent in pairs if extent is not ONE)}
    names = [name for name in dict.fromkeys(terms[at][1]) if name in needed]
    if len(terms) == 1 or needed.issuperset(terms[at][1]):
        return terms[at]
    return contract(step, [terms[at]], names), names


@rule("linalg_cross", "cross")
def _cross(step: Step, a: View, b: View, dim: int | None) -> View:
    if dim is None:
        dim = next(at for at, extent in enumerate(a.shape) if step.path.is_equal(extent, 3))
    along = wrap_dim(dim, a.rank)
    step.path.require_equal([a.shape[along], b.shape[along]], [3, 3])
    shape = broadcast_shapes(step.path, a.shape, b.shape)
    a, b = broadcast(step.path, a, shape), broadcast(step.path, b, shape)

    def at(index: Position) -> Expr:
        second, third = (spliced(index, along, (index[along] + n) % 3) for n in (1, 2))
        return a.load(second) * b.load(third) - a.load(third) * b.load(second)

    return generate(shape, at)


@rule("_cdist_backward")
def _distance_gradient(
    step: Step, grad: View, a: View, b: View, order: float, distances: View
) -> View:
    """Each point's, summed over the points of `b`. Two that coincide pass none."""

    def term(index: Position, other: Position) -> Expr:
        *batch, row, component = index
        gap = a.load(index) - b.load((*batch, *other, component))
        share, distance = (x.load((*batch, row, *other)) for x in (grad, distances))
        sign = cast(gap > 0, gap.dtype) - cast(gap < 0, gap.dtype)
        if order == 1:
            return share * sign
        if order == math.inf:
            is_elsewhere = apply(Op.MIN, apply(Op.CEIL, abs(abs(gap) - distance)), 1)
            return share * sign * (1 - is_elsewhere)
        if order == 2:
            return select(distance.eq(0), 0, gap * (share / distance))
        power = constant_power(abs(gap), order - 1)
        slope = sign * power * share / constant_power(distance, order - 1)
        return select(distance.eq(0) | (gap.eq(0) if order < 1 else FALSE), 0, slope)

    if order == 0:
        return generate(a.shape, lambda _: const(0, step.working))
    return fold_with(Op.ADD, step.working, a.shape, b.shape[-2:-1], term)


@rule("scaled_dot_product_attention")
def _attention(
    step: Step,
    query: View,
    key: View,
    value: View,
    mask: View | None,
    dropout: Scalar,
    is_causal: bool,
    scale: Scalar | None,
    is_grouped: bool,
) -> View:
    if dropout != 0:
        return NotImplemented  # type: ignore[no-any-return]
    if is_grouped:
        key, value = (_shared_heads(step, x, query.shape[-3]) for x in (key, value))
    # Outside its fused kernel, eager shrinks each product's factors first, and so overflows later.
    is_fused = query.rank == key.rank == value.rank == 4 and value.shape[-1] is query.shape[-1]
    shrinks = scale is None or (isinstance(scale, int | float) and abs(scale) < 1)
    if scale is None:
        scale = apply(Op.RSQRT, index_value(maximum(query.shape[-1], 1), step.working))
    if shrinks and not (is_fused or step.dtype.is_narrow_float):
        query, scale = elementwise(step, times, query, scale), 1
    products = elementwise(step, times, matmul(step, query, transpose(step, key, -2, -1)), scale)
    spread = mask and broadcast(step.path, mask, products.shape)

    def score(index: Position) -> Expr:
        """Eager adds its masks, so a NaN gets through. Only its fused kernel skips later keys."""

        def penalty(is_seen: Expr) -> Expr:
            return select(is_seen, const(0, step.working), -math.inf)

        x, is_earlier = products.load(index), at_least(index[-2], index[-1])
        if spread and spread.dtype.is_float:
            x += element(spread, index, step.working)
        elif spread:
            x += penalty(spread.load(index))
        if not is_causal:
            return x
        return select(is_earlier, x, -math.inf) if is_fused else x + penalty(is_earlier)

    scores, last = generate(products.shape, score), [products.rank - 1]
    # A row that is wholly masked gives zeros.
    peak = mapped(reduce_dims(Op.MAX, scores, last), lambda x: select(x.eq(-math.inf), 0, x))
    powers = elementwise(step, lambda x, peak: apply(Op.EXP, x - peak), scores, peak)
    sums = mapped(reduce_dims(Op.ADD, powers, last), lambda x: select(x.eq(0), 1, x))
    # No sum of float16 values overflows, and its smallest weights would not survive the division.
    divides_last = is_fused or step.dtype is DType.float16
    weights = powers if divides_last else elementwise(step, Expr.__truediv__, powers, sums)
    if step.dtype.is_narrow_float:  # as eager's fused kernels do, for the sake of matrix units
        weights = mapped(weights, lambda x: round_to(x, step.dtype))
    totals = matmul(step, weights, value)
    return elementwise(step, Expr.__truediv__, totals, sums) if divides_last else totals


def _shared_heads(step: Step, x: View, heads: Index) -> View:
    step.path.require(at_least(x.shape[-3], 1))
    step.path.require_equal([heads % x.shape[-3]], [0])
    dim, group = x.rank - 3, heads // x.shape[-3]
    return generate(
        spliced(x.shape, dim, heads), lambda i: x.load(spliced(i, dim, i[dim] // group))
    )
