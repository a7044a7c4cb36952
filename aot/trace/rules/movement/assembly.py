"""Ops that copy elements into new places: joins, padding, flips and triangles."""

from collections.abc import Callable, Sequence

from aot.ir.expr import TRUE, Expr, all_of, at_least, same_index, select, within
from aot.ir.index import ONE, ZERO, Index, IndexLike, as_index, maximum, minimum, total
from aot.trace.dtypes import Scalar, convert
from aot.trace.refusal import EagerError, current_line
from aot.trace.rules.build import (
    FAR,
    broadcast,
    element,
    is_of_sizes,
    require_filled,
    saturated,
    with_unit_dims,
    wrap_dim,
)
from aot.trace.rules.movement.views import diagonal, flatten, reshape, selected, sliced, transpose
from aot.trace.rules.pointwise.creation import full
from aot.trace.rules.table import Step, rule
from aot.trace.sizes.conditions import any_of
from aot.trace.tensors.maps import Position, inserted, spliced
from aot.trace.tensors.view import View, generate


def gathered(
    x: View, shape: Sequence[IndexLike], source: Callable[[Position], Sequence[IndexLike]]
) -> View:
    return generate(shape, lambda index: x.load(source(index))).typed(x.dtype)


@rule("cat")
def cat(step: Step, tensors: Sequence[View], dim: int) -> View:
    # An empty vector may stand among tensors of any rank.
    rank = max(x.rank for x in tensors)
    step.path.require(*(at_least(0, x.shape[0]) for x in tensors if x.rank < rank))
    parts = [x for x in tensors if x.rank == rank]
    dim = wrap_dim(dim, rank)
    shape = spliced(parts[0].shape, dim, total(x.shape[dim] for x in parts))
    for x in parts:
        step.path.require_equal(spliced(x.shape, dim), spliced(shape, dim))
    parts = [x for x in parts if x.shape[dim] is not ZERO] or parts[:1]

    def at(index: Position) -> Expr:
        def among(parts: Sequence[View], start: Index, mask: Expr) -> Expr:
            if len(parts) == 1:
                return element(parts[0], spliced(index, dim, index[dim] - start), step.dtype, mask)
            low, high = parts[: len(parts) // 2], parts[len(parts) // 2 :]
            middle = start + total(x.shape[dim] for x in low)
            is_high = at_least(index[dim], middle)
            return select(
                is_high, among(high, middle, mask & is_high), among(low, start, mask & ~is_high)
            )

        return among(parts, ZERO, TRUE)

    return generate(shape, at).typed(step.dtype)


@rule("stack")
def stack(step: Step, tensors: Sequence[View], dim: int) -> View:
    dim = wrap_dim(dim, tensors[0].rank + 1)
    return cat(step, [with_unit_dims(x, [dim]) for x in tensors], dim)


def _margins(x: View, pads: Sequence[IndexLike]) -> list[tuple[Index, Index]]:
    pairs = [(as_index(a), as_index(b)) for a, b in zip(pads[::2], pads[1::2], strict=True)]
    return [(ZERO, ZERO)] * (x.rank - len(pairs)) + pairs[::-1]


def _padded_shape(step: Step, x: View, margins: Sequence[tuple[Index, Index]]) -> list[Index]:
    shape = [extent + a + b for extent, (a, b) in zip(x.shape, margins, strict=True)]
    step.path.require(*(at_least(extent, 0) for extent in shape))
    return shape


@rule("constant_pad_nd")
def pad_with_constant(step: Step, x: View, pads: Sequence[IndexLike], value: Scalar) -> View:
    margins = _margins(x, pads)
    for extent, (before, after) in zip(x.shape, margins, strict=True):  # eager crops first
        step.path.require(*(at_least(extent + n, 0) for n in (before, after)))

    def at(index: Position) -> Expr:
        source = [place - before for place, (before, _) in zip(index, margins, strict=True)]
        inside = all_of(*(within(a, 0, b) for a, b in zip(source, x.shape, strict=True)))
        return select(inside, x.load(source, inside), convert(value, x.dtype))

    return generate(_padded_shape(step, x, margins), at).typed(x.dtype)


@rule("pad")
def pad(step: Step, x: View, pads: Sequence[IndexLike], mode: str, value: Scalar | None) -> View:
    if mode == "constant":
        return pad_with_constant(step, x, pads, 0 if value is None else value)
    margins = _margins(x, pads)
    for extent, sides in zip(x.shape, margins, strict=True):
        if sides != (ZERO, ZERO):
            needs = [ONE] if mode == "replicate" else [side + (mode == "reflect") for side in sides]
            step.path.require(*(at_least(extent, need) for need in (ONE, *needs)))
            if mode == "circular":  # what is left after cropping must hold what wraps round
                kept = extent + total(minimum(side, 0) for side in sides)
                if not all(step.path.holds(at_least(kept, need)) for need in (ZERO, *sides)):
                    raise EagerError("the padding wraps more than it keeps", "", current_line())
    shape = _padded_shape(step, x, margins)
    if mode != "circular":
        require_filled(step, x, len(pads) // 2)
        step.path.require(any_of(*(at_least(n, 1) for n in shape[-(len(pads) // 2) :])))

    def folded(place: Index, extent: Index, before: Index, after: Index) -> Index:
        if before is after is ZERO:
            return place
        if mode == "replicate":
            return minimum(maximum(place - saturated(before), 0), extent - 1)
        if mode == "reflect":
            distance = maximum(place - before, before - place)
            return minimum(distance, 2 * (extent - 1) - distance)
        cropped = minimum(before, 0)
        return (place - before + cropped) % (extent + cropped + minimum(after, 0)) - cropped

    def source(index: Position) -> list[Index]:
        return [folded(at, n, *sides) for at, n, sides in zip(index, x.shape, margins, strict=True)]

    return gathered(x, shape, source)


for _rank in (1, 2, 3):
    rule(f"reflection_pad{_rank}d")(lambda step, x, pads: pad(step, x, pads, "reflect", None))
    rule(f"replication_pad{_rank}d")(lambda step, x, pads: pad(step, x, pads, "replicate", None))


@rule("flip")
def _flip(step: Step, x: View, dims: Sequence[int]) -> View:
    flipped = [wrap_dim(dim, x.rank) for dim in dims]

    def source(index: Position) -> list[Index]:
        return [x.shape[dim] - 1 - at if dim in flipped else at for dim, at in enumerate(index)]

    return gathered(x, x.shape, source)


@rule("rot90")
def _rot90(step: Step, x: View, turns: int, dims: Sequence[int]) -> View:
    for _ in range(turns % 4):
        x = transpose(step, _flip(step, x, dims[1:]), *dims)
    return x


@rule("roll")
def _roll(step: Step, x: View, shifts: Sequence[IndexLike], dims: Sequence[int]) -> View:
    if not dims:
        return reshape(_roll(step, flatten(step, x), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        x = _rolled(x, as_index(shift), wrap_dim(dim, x.rank)) if ZERO not in x.shape else x
    return x


def _rolled(x: View, shift: Index, dim: int) -> View:
    """Two contiguous runs, not a remainder in the index."""
    cut = shift % x.shape[dim]
    if abs(shift.constant or 0) >= 1 << 31 or not is_of_sizes(shift):
        # This changes no value, but is one atom: a huge shift stays out of later sums and products.
        cut = minimum(cut, FAR + shift // 16)

    def at(index: Position) -> Expr:
        is_late = at_least(index[dim], cut)
        late = x.load(spliced(index, dim, index[dim] - cut), is_late)
        early = x.load(spliced(index, dim, index[dim] - cut + x.shape[dim]), ~is_late)
        return select(is_late, late, early)

    return generate(x.shape, at).typed(x.dtype)


@rule("repeat")
def _repeat(step: Step, x: View, counts: Sequence[IndexLike]) -> View:
    step.path.require(*(at_least(count, 0) for count in counts))
    x = with_unit_dims(x, range(len(counts) - x.rank))
    shape = [extent * count for extent, count in zip(x.shape, counts, strict=True)]
    return gathered(x, shape, lambda index: [a % b for a, b in zip(index, x.shape, strict=True)])


@rule("repeat_interleave.self_int")
def _repeat_interleave(
    step: Step, x: View, count: IndexLike, dim: int | None, length: Index | int | None
) -> View:
    step.path.require(at_least(count, 0))
    x, along = (flatten(step, x), 0) if dim is None else (x, wrap_dim(dim, x.rank))
    shape = spliced(x.shape, along, x.shape[along] * count)
    step.path.require(TRUE if length is None else same_index(length, shape[along]))
    return gathered(x, shape, lambda index: spliced(index, along, index[along] // count))


@rule("tril", "triu")
def _triangle(step: Step, x: View, offset: IndexLike) -> View:
    offset = saturated(offset)

    def at(index: Position) -> Expr:
        above = index[-1] - index[-2]
        kept = at_least(offset, above) if step.name.startswith("tril") else at_least(above, offset)
        return select(kept, x.load(index), 0)

    return generate(x.shape, at).typed(x.dtype)


def _overwritten(step: Step, x: View, source: View, part: Callable[[View], View]) -> View:
    result = x.copy()
    target = part(result)
    source = step.roundings.cast(source, x.dtype, required=True)
    target.assign(broadcast(step.path, source, target.shape))
    return result


@rule("slice_scatter")
def _slice_scatter(step: Step, x: View, source: View, *where: int) -> View:
    return _overwritten(step, x, source, lambda whole: sliced(step, whole, *where))


@rule("select_scatter")
def _select_scatter(step: Step, x: View, source: View, *where: int) -> View:
    return _overwritten(step, x, source, lambda whole: selected(step, whole, *where))


@rule("diagonal_scatter")
def _diagonal_scatter(step: Step, x: View, source: View, *where: int) -> View:
    return _overwritten(step, x, source, lambda whole: diagonal(step, whole, *where))


for _name, _scatter in [
    ("slice", _slice_scatter),
    ("select", _select_scatter),
    ("diagonal", _diagonal_scatter),
]:
    rule(f"{_name}_backward")(
        lambda step, grad, shape, *where, scatter=_scatter: scatter(
            step, full(step, shape, 0), grad, *where
        )
    )


@rule("fill_diagonal", writes=True)
def _fill_diagonal(step: Step, x: View, value: Scalar, wraps: bool) -> None:
    if wraps or x.rank != 2:
        raise NotImplementedError
    target = diagonal(step, x, 0, 0, 1)
    step.write(target, full(step, target.shape, value))


@rule("diag_embed")
def _diag_embed(step: Step, x: View, offset: int, first: int, second: int) -> View:
    first, second = wrap_dim(first, x.rank + 1), wrap_dim(second, x.rank + 1)
    side = x.shape[-1] + abs(offset)
    shape = inserted(inserted(x.shape[:-1], min(first, second), side), max(first, second), side)
    return _diagonal_scatter(step, full(step, shape, 0), x, offset, first, second)


@rule("pixel_shuffle")
def _pixel_shuffle(step: Step, x: View, factor: int) -> View:
    *batch, channels, height, width = x.shape
    step.path.require_equal([channels % factor**2], [0])

    def source(index: Position) -> Position:
        *outer, c, y, z = index
        return (*outer, (c * factor + y % factor) * factor + z % factor, y // factor, z // factor)

    return gathered(x, (*batch, channels // factor**2, height * factor, width * factor), source)


@rule("pixel_unshuffle")
def _pixel_unshuffle(step: Step, x: View, factor: int) -> View:
    *batch, channels, height, width = x.shape
    step.path.require_equal([height % factor, width % factor], [0, 0])
    if factor > 1:  # eager gives an empty array one shape on the CPU, and another on a GPU
        step.path.require(*(at_least(extent, 1) for extent in x.shape))

    def source(index: Position) -> Position:
        *outer, c, y, z = index
        return (*outer, c // factor**2, y * factor + c // factor % factor, z * factor + c % factor)

    return gathered(x, (*batch, channels * factor**2, height // factor, width // factor), source)


@rule("channel_shuffle")
def _channel_shuffle(step: Step, x: View, groups: IndexLike) -> View:
    step.path.require(at_least(groups, 1))
    step.path.require_equal([x.shape[1] % groups], [0])
    grouped = reshape(x, spliced(x.shape, 1, groups, x.shape[1] // groups))
    return reshape(transpose(step, grouped, 1, 2), x.shape).copy()
