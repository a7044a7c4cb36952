"""Reads and writes at positions that come from data."""

from collections.abc import Callable, Sequence

from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Expr, all_of, at_least, cast, const, index_value, select, within
from aot.ir.index import ZERO, Index, Indirect, as_index, product, unravel
from aot.ir.ops import Op
from aot.ir.reduce import elementary
from aot.trace.dtypes import Scalar, convert
from aot.trace.rules.build import (
    Operand,
    at_least_1d,
    broadcast,
    broadcast_shapes,
    checked_index,
    element,
    elementwise,
    for_dtype,
    without_unit_dims,
    wrap_dim,
)
from aot.trace.rules.movement.views import flatten, reshape
from aot.trace.rules.pointwise.arithmetic import floor_divide, times, where
from aot.trace.rules.rows.reductions import vector_norm
from aot.trace.rules.table import Step, rule
from aot.trace.sizes.conditions import any_of
from aot.trace.tensors.maps import Position, Shape, dropped, spliced
from aot.trace.tensors.view import View, generate

# From a point of a loop to a position in a tensor, and the mask of the access.
Locator = Callable[[Position], tuple[Position, Expr]]

# A search over a length that varies is built for the first of these many bits that holds it.
_SEARCH_BITS = (10, 40)

_COMBINES = {"sum": Op.ADD, "add": Op.ADD, "mean": Op.ADD, "prod": Op.MUL, "multiply": Op.MUL}
_COMBINES |= {"amax": Op.MAX, "amin": Op.MIN}


def _read(x: View, shape: Shape, locate: Locator) -> View:
    return generate(shape, lambda index: x.load(*locate(index))).typed(x.dtype)


def _write(
    step: Step,
    x: View,
    shape: Shape,
    locate: Locator,
    value: Callable[[Position], Expr],
    combine: Op | None = None,
) -> None:
    def at(index: Position) -> tuple[Position, Expr, Expr]:
        position, mask = locate(index)
        return position, value(index), mask

    x.scatter(shape, at, combine and for_dtype(combine, x.dtype))
    is_widened = x.dtype.is_narrow_float and not x.storage.tensor.dtype.is_narrow_float
    if combine and is_widened and not x.bits:
        # Merged in float32, and then rounded like any other result.
        merged = step.roundings.cast(View.of(x.storage.tensor), x.dtype, required=False)
        x.storage.tensor = merged.storage.tensor


def _along(x: View, dim: int, labels: Callable[[Position], Expr], wraps: bool = False) -> Locator:
    """The same position, but for one dimension."""

    def locate(index: Position) -> tuple[Position, Expr]:
        place, ok = checked_index(labels(index), x.shape[dim], wraps=wraps)
        return spliced(index, dim, place), ok

    return locate


def _require_inside(step: Step, inner: Shape, outer: Shape, but: int | None = None) -> None:
    pairs = [pair for dim, pair in enumerate(zip(inner, outer, strict=False)) if dim != but]
    fits = all_of(*(at_least(b, a) for a, b in pairs))
    step.path.require(any_of(fits, at_least(0, product(inner))))  # eager skips an empty index


@rule("gather")
def _gather(step: Step, x: View, dim: int, labels: View, _: bool = False) -> View:
    if ZERO in labels.shape:
        return generate(labels.shape, lambda _: const(0, x.dtype.widened)).typed(x.dtype)
    x, dim, places = at_least_1d(x), wrap_dim(dim, x.rank), at_least_1d(labels)
    _require_inside(step, places.shape, x.shape, but=dim)
    return reshape(_read(x, places.shape, _along(x, dim, places.load)), labels.shape)


@rule("take_along_dim")
def _take_along_dim(step: Step, x: View, labels: View, dim: int | None) -> View:
    if dim is None:
        return _gather(step, flatten(step, x), 0, flatten(step, labels))
    dim = wrap_dim(dim, x.rank)
    x, places = at_least_1d(x), at_least_1d(labels)
    shape = broadcast_shapes(step.path, spliced(x.shape, dim, 1), places.shape)
    x, places = (
        broadcast(step.path, x, spliced(shape, dim, x.shape[dim])),
        broadcast(step.path, places, shape),
    )
    result = _read(x, shape, _along(x, dim, places.load, wraps=True))
    return result if labels.rank else without_unit_dims(result, [0])


def _by_slices(x: View, dim: int, labels: View, wraps: bool = False) -> tuple[Shape, Locator]:
    labels = at_least_1d(labels)
    locate = _along(x, dim, lambda index: labels.load([index[dim]]), wraps)
    return spliced(x.shape, dim, labels.shape[0]), locate


@rule("index_select")
def _index_select(step: Step, x: View, dim: int, labels: View) -> View:
    result = _read(at_least_1d(x), *_by_slices(at_least_1d(x), wrap_dim(dim, x.rank), labels))
    if not x.rank:
        step.path.require_equal(result.shape, [1])
    return result if x.rank else without_unit_dims(result, [0])


def _by_rows(table: View, labels: View, needed: Callable[[Expr], Expr] = lambda _: TRUE) -> Locator:
    def locate(index: Position) -> tuple[Position, Expr]:
        label = labels.load(index[: labels.rank])
        row, ok = checked_index(label, table.shape[0], needed=needed(label))
        return (row, *index[labels.rank :]), ok

    return locate


@rule("embedding")
def _embedding(step: Step, table: View, labels: View, *_of_gradient: object) -> View:
    return _read(table, (*labels.shape, *table.shape[1:]), _by_rows(table, labels))


@rule("embedding_renorm", writes=True)
def _embedding_renorm(step: Step, table: View, labels: View, limit: Scalar, order: Scalar) -> None:
    values = _renorm(step, _embedding(step, table, labels), order, [-1], limit)
    _write(step, table, values.shape, _by_rows(table, labels), values.load)


def _renorm(step: Step, x: View, order: Scalar, dims: Sequence[int], limit: Scalar) -> View:
    def shrunk(x: Expr, norm: Expr, limit: Expr) -> Expr:
        return select(norm > limit, x * (limit / (norm + 1e-7)), x)

    return elementwise(step, shrunk, x, vector_norm(step, x, order, dims, True), limit)


@rule("renorm")
def _renorm_slices(step: Step, x: View, order: Scalar, dim: int, limit: Scalar) -> View:
    return _renorm(step, x, order, [n for n in range(x.rank) if n != dim % x.rank], limit)


@rule("embedding_dense_backward")
def _embedding_backward(
    step: Step, grad: View, labels: View, rows: Index | int, padding: int, by_frequency: bool
) -> View:
    if by_frequency:
        return NotImplemented  # type: ignore[no-any-return]
    table = generate((rows, grad.shape[-1]), lambda _: const(0, step.working))
    _write(
        step, table, grad.shape, _by_rows(table, labels, lambda x: x.ne(padding)), grad.load, Op.ADD
    )
    return table


@rule("narrow.Tensor")
def _narrow_at(step: Step, x: View, dim: int, start: View, length: Index | int) -> View:
    """A copy, where eager gives a view."""
    dim = wrap_dim(dim, x.rank)
    step.path.require(within(length, 0, x.shape[dim] + 1))

    def locate(index: Position) -> tuple[Position, Expr]:
        first = cast(start.load(()), DType.int64)
        first = select(first < 0, first + index_value(x.shape[dim]), first)
        place, ok = checked_index(first, x.shape[dim] - length + 1)
        return spliced(index, dim, place + index[dim]), ok

    return _read(x, spliced(x.shape, dim, length), locate)


def _by_flat_place(x: View, labels: View) -> Locator:
    def locate(index: Position) -> tuple[Position, Expr]:
        flat, ok = checked_index(labels.load(index), product(x.shape), wraps=True)
        return unravel(flat, x.shape), ok

    return locate


@rule("take")
def _take(step: Step, x: View, labels: View) -> View:
    return _read(x, labels.shape, _by_flat_place(x, labels))


@rule("put", writes=True)
def _put(step: Step, x: View, labels: View, source: View, accumulate: bool) -> None:
    step.path.require_equal([product(source.shape)], [product(labels.shape)])
    values = reshape(source, labels.shape)
    _write(
        step,
        x,
        labels.shape,
        _by_flat_place(x, labels),
        values.load,
        Op.ADD if accumulate else None,
    )


def _advanced(step: Step, x: View, indices: Sequence[View | None]) -> tuple[Shape, Locator]:
    """NumPy's advanced indexing. A mask's rows keep their places: see `Selections`."""
    given: dict[int, View] = {}
    dim = 0
    for labels in indices:
        if labels is not None and labels.dtype in (DType.bool, DType.uint8):
            step.path.require_equal(labels.shape, x.shape[dim : dim + labels.rank])
            given |= dict(enumerate(step.selections.places(labels), dim))
            dim += labels.rank
        else:
            given |= {} if labels is None else {dim: labels}
            dim += 1
    dims = list(given)
    common = broadcast_shapes(step.path, *(labels.shape for labels in given.values()))
    spread = {dim: broadcast(step.path, labels, common) for dim, labels in given.items()}
    start = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    others = dropped(x.shape, dims)

    def locate(index: Position) -> tuple[Position, Expr]:
        inner, rest = (
            index[start : start + len(common)],
            iter(index[:start] + index[start + len(common) :]),
        )
        needed = step.selections.is_kept(common, inner)
        found = {
            dim: step.selections.known_place(given[dim], inner, needed)
            or checked_index(labels.load(inner), x.shape[dim], wraps=True, needed=needed)
            for dim, labels in spread.items()
        }
        position = tuple(found[dim][0] if dim in found else next(rest) for dim in range(x.rank))
        return position, all_of(*(ok for _, ok in found.values()))

    return (*others[:start], *common, *others[start:]), locate


@rule("index.Tensor", "_unsafe_index")
def _index(step: Step, x: View, indices: Sequence[View | None]) -> View:
    return _read(x, *_advanced(step, x, indices))


def _fitted(step: Step, values: View, shape: Shape) -> View:
    extra = range(max(values.rank - len(shape), 0))
    step.path.require_equal(values.shape[: len(extra)], [1] * len(extra))
    return broadcast(step.path, without_unit_dims(values, extra), shape)


@rule("index_put", "_unsafe_index_put", "_index_put_impl", writes=True)
def _index_put(
    step: Step, x: View, indices: Sequence[View | None], values: View, accumulate: bool, *_: bool
) -> None:
    *skipped, mask = indices
    if mask and mask.dtype is DType.bool and not (any(skipped) or values.rank or accumulate):
        after = x.rank - len(skipped) - mask.rank
        step.path.require_equal(mask.shape, x.shape[len(skipped) : x.rank - after])
        step.write(x, where(step, reshape(mask, (*mask.shape, *[1] * after)), values, x))
        return
    shape, locate = _advanced(step, x, indices)
    spread = _fitted(step, values, shape)

    def value(index: Position) -> Expr:
        return element(spread, index, x.dtype, step.selections.is_kept(shape, index))

    _write(step, x, shape, locate, value, Op.ADD if accumulate else None)


def _slices_of(
    step: Step, x: View, dim: int, labels: View, source: View
) -> tuple[Shape, Locator, View]:
    shape, locate = _by_slices(x, dim, labels)
    source = at_least_1d(source)
    step.path.require_equal(source.shape, shape)
    return shape, locate, source


@rule("index_add", "index_copy", writes=True)
def _index_add(
    step: Step, x: View, dim: int, labels: View, source: View, alpha: Scalar = 1
) -> None:
    x, scale = at_least_1d(x), convert(alpha, x.dtype)
    shape, locate, source = _slices_of(step, x, wrap_dim(dim, x.rank), labels, source)
    combine = Op.ADD if step.name.startswith("index_add") else None
    _write(step, x, shape, locate, lambda index: times(source.load(index), scale), combine)


@rule("index_fill", writes=True)
def _index_fill(step: Step, x: View, dim: int, labels: View, value: Operand) -> None:
    x = at_least_1d(x)
    shape, locate = _by_slices(x, wrap_dim(dim, x.rank), labels, wraps=True)
    _write(step, x, shape, locate, lambda _: element(value, (), x.dtype))


@rule("scatter", "scatter_add", "scatter_reduce", writes=True)
def _scatter(
    step: Step,
    x: View,
    dim: int,
    labels: View,
    source: Operand,
    how: str | None = None,
    include_self: bool = True,
) -> None:
    if ZERO in labels.shape:
        return
    x, labels, dim = at_least_1d(x), at_least_1d(labels), wrap_dim(dim, x.rank)
    _require_inside(step, labels.shape, x.shape, but=dim)
    if isinstance(source, View):
        source = at_least_1d(source)
        _require_inside(step, labels.shape, source.shape)
    how = "sum" if step.name.startswith("scatter_add") else how
    combine, locate = _COMBINES[how] if how else None, _along(x, dim, labels.load)
    if combine and not include_self:
        (identity,) = elementary(for_dtype(combine, x.dtype), x.dtype.widened).identity
        _write(step, x, labels.shape, locate, lambda _: identity)
    _write(step, x, labels.shape, locate, lambda index: element(source, index, x.dtype), combine)
    if how == "mean":
        counts = generate(x.shape, lambda _: const(include_self, DType.int32))
        _write(step, counts, labels.shape, locate, lambda _: const(1, DType.int32), Op.ADD)
        divide = Expr.__truediv__ if x.dtype.is_float else floor_divide
        step.write(x, elementwise(step, lambda a, n: divide(a, select(n.eq(0), 1, n)), x, counts))


def _rank_in(
    step: Step, sequence: View, values: Operand, right: bool, sorter: View | None, dtype: DType
) -> View:
    """A binary search, with one step for each bit that the length can have."""
    shape = values.shape if isinstance(values, View) else ()
    if sequence.rank > 1:
        step.path.require_equal(sequence.shape[:-1], shape[:-1])
    if sorter is not None:
        step.path.require_equal(sorter.shape, sequence.shape)
        sequence = _gather(step, sequence, -1, sorter)
    length = sequence.shape[-1]
    bits = step.path.example(length).bit_length()
    if length.constant is None:
        short, long = _SEARCH_BITS
        is_short = not step.path.is_counted(length) and step.path.holds(
            at_least((1 << short) - 1, length)
        )
        bits = short if is_short else long
        step.path.require(at_least((1 << long) - 1, length))

    def at(index: Position) -> Expr:
        value, batch = element(values, index, dtype), index[:-1] if sequence.rank > 1 else ()
        low, high = index_value(0), index_value(length)
        for _ in range(bits):
            is_open, middle = low < high, (low + high) >> 1
            place = as_index(Indirect(select(is_open, middle, 0), length))
            found = element(sequence, (*batch, place), dtype, is_open)
            is_past = is_open & ~(found > value if right else found >= value)
            low, high = select(is_past, middle + 1, low), select(is_open & ~is_past, middle, high)
        return low

    return generate(shape, at)


@rule("searchsorted")
def _searchsorted(
    step: Step,
    sequence: View,
    values: Operand,
    _: bool,
    right: bool,
    side: str | None,
    sorter: View | None,
) -> View:
    return _rank_in(step, sequence, values, right or side == "right", sorter, step.promoted())


@rule("bucketize")
def _bucketize(step: Step, values: Operand, boundaries: View, _: bool, right: bool) -> View:
    return _rank_in(step, boundaries, values, right, None, step.promoted())
