"""What the schedules of products share: reading tiles, multiplying them, and storing results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from aot.cuda.arguments import coefficients
from aot.cuda.nodes import Descriptor, GlobalLoad, Lowered, TileLoad, TileStore, ZeroFilled
from aot.cuda.products.codes import with_quick_codes
from aot.cuda.products.formats import Format, added, part_products
from aot.cuda.products.operands import Operand
from aot.cuda.products.vectors import AlongEitherLane
from aot.cuda.schedule import width
from aot.cuda.schedule.access import VECTOR_BYTES
from aot.cuda.schedule.base import BlockBuilder, placed_write
from aot.cuda.schedule.lanes import Cover, Tile
from aot.cuda.schedule.vectors import factors_to_prove
from aot.ir.dtypes import signed
from aot.ir.expr import TRUE, Apply, Const, Expr, Load, all_of, at_least, const, index_value, select
from aot.ir.index import (
    ONE,
    ZERO,
    Atom,
    Axis,
    Index,
    IndexLike,
    Indirect,
    as_index,
    minimum,
    unravel,
)
from aot.ir.kernel import Store
from aot.ir.node import Node, find, rewrite
from aot.ir.ops import Op
from aot.ir.tensor import Buffer
from aot.loops.statements import Barrier
from aot.loops.tiles import Lane, Mma, lanes_of

_MOST_DESCRIPTOR_RANK = 5
_LARGEST_COORDINATE, _LONGEST_STRIDE = 2**31 - 1024, 2**36


@dataclass(frozen=True)
class Span:
    """The part of a flat axis that a tile covers."""

    axis: Axis
    lane: Lane
    start: Index
    # Whether it is known to end within the axis.
    is_inside: bool = False

    @property
    def position(self) -> Index:
        return self.start + self.lane

    def inside(self, extent: Index | None = None) -> Expr:
        extent = extent or self.axis.extent
        if self.is_inside:
            return TRUE
        is_whole = factors_to_prove(extent - self.start, self.lane.count) == []
        return at_least(extent - 1, self.start if is_whole else self.position)

    def cover(self, extent: Index | None = None) -> Cover:
        return Cover({self.axis: self.position}, self.inside(extent))


def matrix_lane(name: str, count: int) -> Lane:
    return Lane(name, as_index(count))


class MatrixBlock(BlockBuilder):
    def __init__(self, aligned: bool, descriptors: bool, wide: bool) -> None:
        super().__init__()
        self._descriptors, self._wide = descriptors, wide
        self._vectorizer = AlongEitherLane(aligned)
        self._aligned = aligned
        self._condition: Expr = TRUE

    def lowered(self, warps: int, target: str | None) -> Lowered:
        vectorizer = self._vectorizer
        routine, condition = vectorizer(self.routine([self.block])), self._condition
        if not self._wide:
            condition &= width.routine_fits_32_bits(routine)
        needs = condition, vectorizer.multiples, vectorizer.aligned
        return Lowered(routine, warps, 64 if self._wide else 32, *needs, target)

    def store_one_by_one(self) -> None:
        self._vectorizer.asks_for_stores = False

    def require(self, condition: Expr) -> None:
        self._condition &= condition

    def known_below(self, value: Index | Expr, limit: IndexLike) -> Index:
        """A number that is computed here. Indices that use it see only its range."""
        if isinstance(value, Index) and value.constant is not None:
            return value
        dtype = signed(8 if self._wide else 4)
        (held,) = self.hold([index_value(value, dtype) if isinstance(value, Index) else value])
        return as_index(Indirect(held, as_index(limit)))

    def point(self, flat: Index, axes: Sequence[Axis]) -> Cover:
        places = zip(axes, unravel(flat, [axis.extent for axis in axes]), strict=True)
        return Cover({axis: self.known_below(at, axis.extent) for axis, at in places})

    def in_bands(self, flat: Index, down: Index, across: Index, band: int) -> tuple[Index, Index]:
        """A place in a grid that is walked in bands of rows, so that neighbours share operands."""
        first = flat // (band * across) * band
        height = self.known_below(minimum(down - first, band), band + 1)
        within = self.known_below(flat - first * across, band * across)
        column = self.known_below(within // height, across)
        return self.known_below(first + within - column * height, down), column

    def read(self, operand: Operand, batch: Cover, kept: Span, summed: Span) -> tuple[Expr, ...]:
        """The parts of a tile. They are zero past the end of the summed axis."""
        extents = {x: operand.padded.get(x.axis, x.axis.extent) for x in (kept, summed)}
        tile = Tile(batch, *(span.cover(extent) for span, extent in extents.items()))
        inside = summed.inside(extents[summed])
        parts: list[Expr] = []
        for value in operand.values:
            plain = as_plain_load(value, operand.format)
            if plain and (described := self._described(plain, batch, extents, self._descriptors)):
                parts.append(TileLoad(plain.dtype, *described))
                continue
            is_whole = len(exact := operand.format.parts(value)) == 1
            placed = tile(exact[0] if is_whole else value)
            placed = with_quick_codes(_zero_outside(placed, inside, value, summed.axis))
            parts += [placed] if is_whole else operand.format.parts(placed)
        return tuple(parts)

    def whole(self, operand: Operand, batch: Cover, kept: Span, summed: Span) -> Expr:
        """A tile that is not in parts. Past the end of the kept axis, it repeats the last row."""
        (value,), last = operand.values, kept.axis.extent - 1
        tile = Tile(batch, Cover({kept.axis: minimum(kept.position, last)}), summed.cover())
        return _zero_outside(tile(value), summed.inside(), value, summed.axis)

    def multiplied(
        self,
        form: Format,
        total: Expr,
        terms: Iterable[tuple[Sequence[Expr], Sequence[Expr]]],
        depth: Lane,
    ) -> Expr:
        """The total, plus the products of pairs of tiles, each of which is given in parts."""
        result = self.zeros(form, lanes_of(total)) if form.adds_outside else total
        for term in terms:
            for left, right in part_products(*term):
                result = Mma(form.total, left, right, result, depth)
        return added(total, result) if form.adds_outside else result

    def zeros(self, form: Format, lanes: Sequence[Lane]) -> Expr:
        return self.declare("zeros", [const(0, form.total)], lanes)[0]

    def store_tile(
        self,
        stores: Sequence[Store],
        tile: Tile,
        batch: Cover,
        spans: Sequence[Span],
        by_descriptors: bool,
        in_place: bool,
    ) -> None:
        writes = [placed_write(store, tile) for store in stores]
        self.let(*(write.value for write in writes))
        if in_place and len(stores) > 1:
            self.add(Barrier())
        extents = {span: span.axis.extent for span in spans}
        for store, write in zip(stores, writes, strict=True):
            is_plain = store.mask is TRUE and store.buffer.dtype.is_float
            if described := self._described(store, batch, extents, by_descriptors and is_plain):
                self.add(TileStore(*described, write.value))
            else:
                self.store(write)

    def _described(
        self, access: Load | Store, batch: Cover, extents: Mapping[Span, Index], is_wanted: bool
    ) -> tuple[Descriptor, tuple[Index, ...], tuple[Lane, ...]] | None:
        """A tensor descriptor for the access, the tile's corner in that, and its lanes there."""
        buffer = access.tensor
        assert isinstance(buffer, Buffer)
        slopes = dict(coefficients(access.index[0]))
        base = slopes.pop((), ZERO)
        strides = {span: slopes.pop((span.axis,), ZERO) for span in extents}
        slow, fast = sorted(strides, key=lambda span: strides[span] is ONE)
        is_matrix = strides[fast] is ONE and strides[slow] is not ZERO
        is_batched = all(len(x) == 1 and not _is_irregular(x[0], extents) for x in slopes)
        if not (is_wanted and is_matrix and is_batched) or len(slopes) + 2 > _MOST_DESCRIPTOR_RANK:
            return None
        steps, vector = (*slopes.values(), strides[slow]), VECTOR_BYTES // buffer.dtype.itemsize
        proofs = [factors_to_prove(x, vector) for x in (base, *steps)]
        if None in proofs or (any(proofs) and not self._aligned):
            return None
        for index in (base, *steps):
            self._vectorizer.require_multiple(index, vector)
        self._vectorizer.aligned[buffer] = VECTOR_BYTES
        shape = (*(width.largest(x) + 1 for (x,) in slopes), extents[slow], extents[fast])
        self._condition &= all_of(*_between(shape, _LARGEST_COORDINATE))
        self._condition &= all_of(*_between(steps, _LONGEST_STRIDE))
        box = (*[1] * len(slopes), slow.lane.count, fast.lane.count)
        corner = (*(Tile(batch)(as_index(x)) for (x,) in slopes), slow.start, fast.start)
        return Descriptor(buffer, base, shape, (*steps, ONE), box), corner, (slow.lane, fast.lane)


def _zero_outside(placed: Expr, inside: Expr, value: Expr, along: Axis) -> Expr:
    if _is_zero_without_loads(value, along):
        return rewrite(placed, _zero_filled)
    return select(inside, placed, 0)


def _zero_filled(node: Node) -> Node:
    return ZeroFilled(*node.fields) if isinstance(node, GlobalLoad) else node


def _is_zero_without_loads(value: Expr, along: Axis) -> bool:
    """Whether it is 0 wherever its loads along the axis are, and so needs no mask of its own."""

    def rule(node: Node) -> Node:
        if isinstance(node, Load) and along in node.free:
            return const(0, node.dtype)
        is_shift = isinstance(node, Apply) and node.op is Op.SHR
        return node.children[0] if is_shift and _is_zero(node.children[0]) else node

    return _is_zero(rewrite(value, rule))


def _is_zero(value: Node) -> bool:
    return isinstance(value, Const) and value.value == 0


def _is_irregular(atom: Atom, spans: Iterable[Span]) -> bool:
    """Whether an atom varies within a tile, or comes from memory."""
    return any(span.axis in atom.free for span in spans) or bool(find(Indirect, atom))


def _between(sizes: Iterable[Index], most: int) -> Iterator[Expr]:
    return (at_least(size, 1) & at_least(most, size) for size in sizes)


def as_plain_load(value: Expr, form: Format) -> Load | None:
    """The load that is all there is to an operand, if there is one."""
    match form.parts(value):
        case (Load() as plain,) if plain.mask is TRUE:
            return plain
    return None
