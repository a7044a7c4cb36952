"""Ops that only change how a storage is indexed."""

from collections.abc import Sequence

from aot.ir.expr import TRUE, at_least, index_value, same_index, within
from aot.ir.index import (
    ONE,
    ZERO,
    Index,
    IndexLike,
    Indirect,
    Symbol,
    as_index,
    ceil_divide,
    exact_quotient,
    minimum,
    product,
    total,
)
from aot.ir.node import find
from aot.trace.refusal import refuse
from aot.trace.rules.build import (
    FAR,
    Dims,
    at_least_1d,
    broadcast,
    broadcast_shapes,
    checked_index,
    saturated,
    with_unit_dims,
    without_unit_dims,
    wrap_dim,
    wrap_dims,
)
from aot.trace.rules.table import Step, rule
from aot.trace.sizes.conditions import any_of, is_met
from aot.trace.sizes.path import Path
from aot.trace.tensors.maps import (
    Diagonal,
    Permuted,
    Reshaped,
    Selected,
    Shape,
    Sliced,
    Unfolded,
    dropped,
    spliced,
)
from aot.trace.tensors.view import View

# Past this, a constant step times an array's own strides may not fit int64.
_LONG_STEP = 1 << 24


@rule("alias", "detach", "clone", "contiguous", "lift_fresh", "positive", "resolve_conj")
@rule("resolve_neg", "conj", "conj_physical", "lift_fresh_copy")
def _same(step: Step, x: View) -> View:
    return x


@rule("permute")
def permute(step: Step, x: View, dims: Sequence[int]) -> View:
    order = [wrap_dim(dim, x.rank) for dim in dims]
    if order == sorted(order):
        return x
    return x.mapped([x.shape[dim] for dim in order], Permuted(tuple(order)))


@rule("transpose", "t")
def transpose(step: Step, x: View, first: int = 0, second: int = -1) -> View:
    first, second = wrap_dim(first, x.rank), wrap_dim(second, x.rank)
    swapped = {first: second, second: first}
    return permute(step, x, [swapped.get(dim, dim) for dim in range(x.rank)])


@rule("unsqueeze")
def unsqueeze(step: Step, x: View, dim: int) -> View:
    return with_unit_dims(x, [wrap_dim(dim, x.rank + 1)])


@rule("squeeze")
def _squeeze(step: Step, x: View, dims: Dims = None) -> View:
    listed = [] if dims == [] else wrap_dims(dims, x.rank)
    return without_unit_dims(x, [dim for dim in listed if step.path.is_equal(x.shape[dim], ONE)])


@rule("expand", "broadcast_to")
def expand(step: Step, x: View, sizes: Sequence[IndexLike], *_: bool) -> View:
    old = (ONE,) * (len(sizes) - x.rank) + x.shape
    shape = tuple(a if b == -1 else as_index(b) for a, b in zip(old, sizes, strict=True))
    step.path.require(*(at_least(extent, 0) for extent in shape))
    return broadcast(step.path, x, shape)


@rule("broadcast_tensors")
def _broadcast_tensors(step: Step, tensors: Sequence[View]) -> list[View]:
    shape = broadcast_shapes(step.path, *(x.shape for x in tensors))
    return [broadcast(step.path, x, shape) for x in tensors]


@rule("view.default", "reshape", "_unsafe_view")
def _reshape(step: Step, x: View, sizes: Sequence[IndexLike]) -> View:
    count = product(x.shape)
    known = product(size for size in sizes if size != -1)
    if -1 in sizes:
        step.path.require(at_least(known, 1))
    shape = tuple(count // known if size == -1 else as_index(size) for size in sizes)
    step.path.require(*(at_least(extent, 0) for extent in shape))
    groups = _groups(x.shape, shape)
    # The counts of a group can differ only where another group is empty.
    if len(groups) > 1 and not all(
        step.path.is_surely_equal(product(a), product(b)) for a, b in groups
    ):
        groups = [(x.shape, shape)]
    step.path.require(same_index(count, product(shape)) if len(groups) == 1 else TRUE)
    return _regrouped(x, groups)


def reshape(x: View, shape: Sequence[IndexLike]) -> View:
    """To a shape that is known to have as many elements."""
    return _regrouped(x, _groups(x.shape, tuple(map(as_index, shape))))


def _groups(old: Shape, new: Shape) -> list[tuple[Shape, Shape]]:
    """Runs of dimensions that have the same number of elements in both shapes."""
    for a in range(len(old) + 1):
        for b in range(len(new) + 1):
            is_part = 0 < a + b < len(old) + len(new)
            if is_part and product(old[:a]) is product(new[:b]) is not ZERO:
                return [(old[:a], new[:b]), *_groups(old[a:], new[b:])]
    if old and new and old[-1] is new[-1] is not ZERO and len(old) + len(new) > 2:
        return [*_groups(old[:-1], new[:-1]), (old[-1:], new[-1:])]
    return [(old, new)]


def _regrouped(x: View, groups: Sequence[tuple[Shape, Shape]]) -> View:
    shape = tuple(extent for _, new in groups for extent in new)
    return x if shape == x.shape else x.mapped(shape, Reshaped(tuple(groups)))


@rule("flatten.using_ints", "ravel")
def flatten(step: Step, x: View, first: int = 0, last: int = -1) -> View:
    x = at_least_1d(x)
    first, end = wrap_dim(first, x.rank), wrap_dim(last, x.rank) + 1
    return reshape(x, (*x.shape[:first], product(x.shape[first:end]), *x.shape[end:]))


@rule("unflatten.int")
def _unflatten(step: Step, x: View, dim: int, sizes: Sequence[IndexLike]) -> View:
    dim = wrap_dim(dim, x.rank)
    known = product(size for size in sizes if size != -1)
    step.path.require(at_least(known, 1) if -1 in sizes else TRUE)
    parts = [x.shape[dim] // known if size == -1 else size for size in sizes]
    step.path.require(same_index(product(parts), x.shape[dim]), *(at_least(n, 0) for n in parts))
    groups = [((extent,), (extent,)) for extent in x.shape]
    return _regrouped(
        x, [*groups[:dim], (x.shape[dim : dim + 1], spliced([0], 0, *parts)), *groups[dim + 1 :]]
    )


def window(x: View, dim: int, start: IndexLike, length: IndexLike, stride: IndexLike = 1) -> View:
    """A slice that is known to be in range."""
    if as_index(start) is ZERO and length is x.shape[dim] and as_index(stride) is ONE:
        return x
    index_map = Sliced(dim, as_index(start), as_index(length), as_index(stride))
    return x.mapped(spliced(x.shape, dim, length), index_map)


def _is_signed(at: IndexLike) -> bool:
    """Whether it depends on an `int` argument."""
    return not find(Indirect, as_index(at)) and any(type(x) is Symbol for x in as_index(at).free)


@rule("slice")
def sliced(
    step: Step,
    x: View,
    dim: int,
    start: Index | int | None,
    end: Index | int | None,
    stride: IndexLike,
) -> View:
    path, dim = step.path, wrap_dim(dim, x.rank)
    extent = x.shape[dim]

    def clamped(at: Index | int | None, default: Index) -> Index:
        if at is None or (isinstance(at, int) and abs(at) >= FAR):
            return default if at is None else extent if at > 0 else ZERO
        may_be_negative = path.is_counted(as_index(at)) and not path.knows(at_least(at, 0))
        if _is_signed(at) or may_be_negative:  # one variant serves every negative start and end
            at = at if path.optimistic else saturated(at)
            is_negative = path.minimum(1, path.maximum(-at, 0))
            return path.minimum(path.maximum(at + extent * is_negative, 0), extent)
        if path.holds(at_least(at, 0)):
            return path.minimum(at, extent)
        return path.maximum(extent + at, 0)

    path.require(at_least(stride, 1))
    first = clamped(start, ZERO)
    length = path.maximum(clamped(end, extent) - first, 0)
    return window(x, dim, first, ceil_divide(length, stride), _step_within(stride, extent))


def _step_within(stride: IndexLike, extent: Index) -> IndexLike:
    """Every step that leaves the dimension does the same."""
    is_long = isinstance(stride, int) and stride > _LONG_STEP
    return minimum(stride, extent + 1) if is_long else stride


@rule("narrow.default")
def _narrow(step: Step, x: View, dim: int, start: IndexLike, length: IndexLike) -> View:
    dim = wrap_dim(dim, x.rank)
    fits_from_end = within(start, -x.shape[dim], 0) & at_least(0, as_index(start) + length)
    first = x.shape[dim] + start if step.path.holds(fits_from_end) else start
    step.path.require(
        at_least(first, 0), at_least(length, 0), at_least(x.shape[dim], first + length)
    )
    return window(x, dim, first, length)


@rule("select.int")
def selected(step: Step, x: View, dim: int, at: IndexLike) -> View:
    dim = wrap_dim(dim, x.rank)
    if step.path.is_stepped(as_index(at)):
        place = _place_at_each_step(step.path, as_index(at), x.shape[dim])
        return x.mapped(spliced(x.shape, dim), Selected(dim, place))
    place = as_index(at) if step.path.holds(at_least(at, 0)) else x.shape[dim] + at
    if _is_signed(at):
        step.path.require_index(within(place, 0, x.shape[dim]), as_index(at), x.shape[dim])
    else:
        step.path.require(within(place, 0, x.shape[dim]))
    return x.mapped(spliced(x.shape, dim), Selected(dim, place))


def _place_at_each_step(path: Path, at: Index, extent: Index) -> Index:
    """An index that only rises is checked before the loop, and any other as it is used."""
    if path.knows(within(at, 0, extent)):
        return at
    if path.knows(within(at, -extent, 0)):
        return extent + at
    (step, count), *inner = path.steps.items()
    slope, rest = at.linear_in(step) or (ZERO, at)
    rises = (slope.constant or 0) > 0 and not path.is_stepped(rest)
    if rises and not inner and path.knows(at_least(rest, 0)):
        last = slope * (count - 1) + rest
        if is_met(in_range := any_of(at_least(0, count), at_least(extent - 1, last)), path.sizes):
            path.require_index(in_range, last, extent)
            return at
    path.require(at_least(extent, 1))
    return checked_index(index_value(at), extent, wraps=True)[0]


@rule("unbind.int")
def _unbind(step: Step, x: View, dim: int) -> list[View]:
    return [selected(step, x, dim, at) for at in range(step.path.pin(x.shape[dim]))]


@rule("split_with_sizes", "split.sizes", "unsafe_split_with_sizes")
def _split_with_sizes(step: Step, x: View, sizes: Sequence[IndexLike], dim: int) -> list[View]:
    dim = wrap_dim(dim, x.rank)
    step.path.require(same_index(total(sizes), x.shape[dim]), *(at_least(n, 0) for n in sizes))
    return [window(x, dim, total(sizes[:at]), size) for at, size in enumerate(sizes)]


def _pieces(x: View, dim: int, size: IndexLike, count: int) -> list[View]:
    lengths = [size] * (count - 1) + [x.shape[dim] - size * (count - 1)]
    return [window(x, dim, size * at, length) for at, length in enumerate(lengths)]


@rule("split.Tensor", "unsafe_split")
def _split(step: Step, x: View, size: IndexLike, dim: int) -> list[View]:
    dim, path = wrap_dim(dim, x.rank), step.path
    if path.is_equal(x.shape[dim], ZERO):
        return [x]
    path.require(at_least(size, 1))
    if (count := exact_quotient(x.shape[dim], as_index(size))) is None:
        count = ceil_divide(x.shape[dim], size)
    return _pieces(x, dim, size, path.pin(count))


@rule("chunk", "unsafe_chunk")
def _chunk(step: Step, x: View, count: int, dim: int) -> list[View]:
    dim = wrap_dim(dim, x.rank)
    size = ceil_divide(x.shape[dim], count)

    # A short dimension gives fewer chunks than were asked for.
    def reaches(pieces: int) -> bool:
        return step.path.holds(
            any_of(at_least(x.shape[dim], size * (pieces - 1) + 1), at_least(0, size))
        )

    if not reaches(count):
        count = min(count - 1, step.path.example(x.shape[dim]) + 1)
        step.path.holds(at_least(size * count, x.shape[dim]))
        while not reaches(count):
            count -= 1
    return _pieces(x, dim, size, count)


@rule("diagonal.default")
def diagonal(step: Step, x: View, offset: int, first: int, second: int) -> View:
    first, second = wrap_dim(first, x.rank), wrap_dim(second, x.rank)
    sides = (-offset, x.shape[first]), (offset, x.shape[second])
    row, column = (_step_within(min(max(n, 0), FAR), extent) for n, extent in sides)
    length = step.path.minimum(x.shape[first] - row, x.shape[second] - column)
    shape = (*dropped(x.shape, (first, second)), step.path.maximum(length, 0))
    return x.mapped(shape, Diagonal((first, second), (as_index(row), as_index(column))))


@rule("unfold")
def _unfold(step: Step, x: View, dim: int, size: IndexLike, stride: IndexLike) -> View:
    if not x.rank:
        return window(at_least_1d(x), 0, 0, size)
    dim = wrap_dim(dim, x.rank)
    step.path.require(within(size, 0, x.shape[dim] + 1), at_least(stride, 1))
    count = (x.shape[dim] - size) // stride + 1
    stride = _step_within(stride, x.shape[dim])
    index_map = Unfolded(dim, count, as_index(size), as_index(stride), step.path)
    return x.mapped((*spliced(x.shape, dim, count), size), index_map)


@rule("as_strided", "as_strided_scatter", "_reshape_alias", "set", "resize", "resize_as")
def _by_layout(step: Step, *_: object) -> View:
    raise refuse(
        f"{step.name} depends on memory layout, and arguments may have any",
        "Use slices, unfold, diagonal, expand or reshape.",
    )
