"""Prints addresses, loads, stores and atomic updates."""

from collections.abc import Sequence

from aot.cuda.arguments import coefficients
from aot.cuda.emit.folds import Folds
from aot.cuda.emit.values import type_name
from aot.cuda.nodes import (
    ONE_BY_ONE,
    Addressing,
    GlobalLoad,
    GlobalWrite,
    TileLoad,
    TileStore,
    ZeroFilled,
    dimensions_of,
)
from aot.ir.dtypes import DType, unsigned
from aot.ir.expr import TRUE, Expr, Load, bitcast, cast, select
from aot.ir.index import ONE, ZERO, Index, as_index
from aot.ir.node import Node
from aot.ir.ops import Op
from aot.ir.reduce import Combiner, elementary
from aot.ir.tensor import Buffer
from aot.loops.statements import Write
from aot.loops.tiles import Lane, Local, lanes_of, memory_of

_ATOMICS = {Op.ADD: "add", Op.MIN: "min", Op.MAX: "max", Op.AND: "and", Op.OR: "or"}
# Well within the room that `schedule/width.py` leaves below 2 ** 31.
_LARGEST_LITERAL = 1 << 16


class Memory(Folds):
    def _text(self, value: Node) -> str:
        if isinstance(value, TileLoad):
            return self._load_tile(value)
        if not isinstance(value, Load):
            return super()._text(value)
        assert isinstance(value.tensor, Buffer)
        how, eviction = value.fields[4:] if isinstance(value, GlobalLoad) else (ONE_BY_ONE, "")
        lanes = lanes_of(value)
        options = self._mask(value.mask, lanes, how)
        options += ", other=0" * (isinstance(value, ZeroFilled) and value.mask is not TRUE)
        options += f', eviction_policy="{eviction}"' * bool(eviction)
        address = self._address(value.tensor, value.index[0], lanes, how)
        name = self.now(f"tl.load({address}{options})")
        return f"{name} != 0" if value.dtype is DType.bool else name

    def _load_tile(self, load: TileLoad) -> str:
        shape = load.descriptor.tile
        tile = self.now(f"{self.argument(load.descriptor)}.load({self._corner(load.corner)})")
        tile += f".reshape({shape[-2:]})" * (len(shape) > 2)
        return tile + ".T" * (load.lanes != dimensions_of(load.lanes))

    def store_tile(self, store: TileStore) -> None:
        shape = store.descriptor.tile
        tile = self.over(store.value, store.lanes) + ".T" * (
            store.lanes != dimensions_of(store.lanes)
        )
        tile += f".reshape({shape})" * (len(shape) > 2)
        self.out.line(
            f"{self.argument(store.descriptor)}.store({self._corner(store.corner)}, {tile})"
        )

    def _corner(self, corner: Sequence[Index]) -> str:
        return f"[{', '.join(self.index(at, 32) for at in corner)}]"

    def _needs(self, node: Node) -> Sequence[Node]:
        return (*node.index, node.mask) if isinstance(node, Load) else super()._needs(node)

    def _pointer(self, buffer: Buffer) -> str:
        name = self.argument(memory_of(buffer))
        if buffer is memory_of(buffer):
            return name
        return self.let(f"{name}.to(tl.pointer_type({type_name(buffer.dtype)}))")

    def _address(
        self, buffer: Buffer, offset: Index, lanes: Sequence[Lane], how: Addressing
    ) -> str:
        if len(dimensions_of(lanes)) == 2:
            return self._matrix_address(buffer, offset, lanes, how)
        along, spans = as_index(how.lane or 0), lanes_of(offset)
        terms, rest = [self._pointer(buffer)], offset - how.base - along
        # Added to the pointer last, a literal goes into the instruction, and a stencil's loads
        # share their addresses.
        literal = sum(factor for atoms, factor in rest.terms if not atoms)
        if literal % how.vector or abs(literal) > _LARGEST_LITERAL:
            literal = 0
        for part, bits in ((how.base, 64), (rest - literal, self.bits)):
            if part is not ZERO:
                terms.append(self.index_among(part, spans, bits))
                factors = (factor.constant for factor in coefficients(part).values())
                if how.vector > 1 and any(x is None or x % how.vector for x in factors):
                    # The same value, in a form from which Triton sees that it is a multiple.
                    shift = how.vector.bit_length() - 1
                    terms[-1] = self.let(f"({terms[-1]} >> {shift}) * {how.vector}")
        terms += [self.index_among(along, spans)] * (how.vector > 1)
        address = self.let(" + ".join(terms))
        address = self.spread(
            self.let(f"{address} + {literal}") if literal else address, spans, lanes
        )
        return self.let(_with_fast_lanes_first(address, offset, lanes, how))

    def _matrix_address(
        self, buffer: Buffer, offset: Index, lanes: Sequence[Lane], how: Addressing
    ) -> str:
        """Hints tell Triton what it cannot see through the divisions of a flattened axis."""
        address = self.let(f"{self._pointer(buffer)} + {self.index(offset)}")
        address = self.spread(address, lanes_of(offset), lanes)
        slopes = {lane: offset.linear_in(lane) for lane in lanes}
        along = how.lane or next((x for x, by in slopes.items() if by and by[0] is ONE), None)
        if along is None or (how.vector == 1 and offset.stride(along) is ONE):
            return address
        # Without the alignment, a claim of two elements only puts neighbouring threads there.
        address = f"tl.max_contiguous({address}, {_along(along, max(how.vector, 2), lanes)})"
        if how.vector > 1:
            sizes = tuple(n * buffer.dtype.itemsize for n in _along(along, how.vector, lanes))
            address = f"tl.multiple_of({address}, {sizes})"
        return self.let(address)

    def _mask(self, mask: Expr, lanes: Sequence[Lane], how: Addressing) -> str:
        if mask is TRUE:
            return ""
        text = self.among(mask, lanes)
        if how.lane in mask.free and len(dimensions_of(lanes)) == 2:
            text = f"tl.max_constancy({text}, {_along(how.lane, how.vector, lanes)})"
        return f", mask={text}"

    def write(self, write: Write) -> None:
        how = write.addressing if isinstance(write, GlobalWrite) else ONE_BY_ONE
        value, lanes = write.value, write.lanes
        address = self._address(write.buffer, write.offset, lanes, how)
        if write.merge is None:
            stored = self.among(
                cast(value, DType.uint8) if value.dtype is DType.bool else value, lanes
            )
            self.out.line(f"tl.store({address}, {stored}{self._mask(write.mask, lanes, how)})")
        elif name := _atomic_name(write.merge):
            operands = f"{address}, {self.over(value, lanes)}{self._mask(write.mask, lanes, how)}"
            self.out.line(f'tl.atomic_{name}({operands}, sem="relaxed")')
        else:
            self._swap_until_merged(write, write.merge, address)

    def _held(self, dtype: DType, name: str, lanes: tuple[Lane, ...]) -> Local:
        value = Local(dtype, name, lanes)
        self.names[value] = name
        return value

    def _swap_until_merged(self, write: Write, how: Combiner, address: str) -> None:
        # The swap takes no mask, so an idle lane offers a word the value that it has.
        # It takes no bytes either: a byte goes with its neighbour.
        value, mask, lanes, line = write.value, write.mask, write.lanes, self.out.line
        bits, word = unsigned(value.dtype.itemsize), unsigned(max(value.dtype.itemsize, 2))
        old = Local(word, self.fresh("old"), lanes)
        waiting = Local(DType.bool, self.fresh("waiting"), lanes)
        first = self._pointer(write.buffer)
        place = self.let(f"tl.where({self.among(mask, lanes)}, {address}, {first}).to(tl.int64)")
        pointer = self.let(f"({place} & -{word.itemsize}).to(tl.pointer_type({type_name(word)}))")
        shift = self._held(word, self.let(f"(({place} & 1) * 8).to({type_name(word)})"), lanes)
        current = cast(old >> shift, bits)
        typed = current.ne(0) if value.dtype is DType.bool else bitcast(current, value.dtype)
        (merged,) = how([typed], [value])
        change = current ^ (cast if value.dtype is DType.bool else bitcast)(merged, bits)
        offered = select(waiting, old ^ (cast(change, word) << shift), old)

        line(f"{waiting.name} = {self.over(mask, lanes)}")
        line(f"{old.name} = tl.load({pointer}, mask={waiting.name})")
        with self.scope(f"while {anywhere(waiting.name, lanes)}:"):
            swap = f'tl.atomic_cas({pointer}, {old.name}, {self(offered)}, sem="relaxed")'
            seen = self._held(word, self.now(swap), lanes)
            line(f"{waiting.name} = {self(offered.ne(old) & seen.ne(old))}")
            line(f"{old.name} = {seen.name}")


def _along(lane: Lane | None, count: int, lanes: Sequence[Lane]) -> tuple[int, ...]:
    return tuple(count if each is lane else 1 for each in dimensions_of(lanes))


def anywhere(condition: str, lanes: Sequence[Lane]) -> str:
    return f"tl.max({condition}.to(tl.int32)) > 0" if lanes else condition


def _atomic_name(how: Combiner) -> str | None:
    dtype = how.identity[0].dtype
    ops = [op for op in _ATOMICS if dtype.itemsize >= 4 and (dtype.is_integer or op is Op.ADD)]
    return next((_ATOMICS[op] for op in ops if how is elementary(op, dtype)), None)


def _with_fast_lanes_first(
    address: str, offset: Index, lanes: Sequence[Lane], how: Addressing
) -> str:
    """Tells Triton to put neighbouring threads on the fast lanes, and not on the slow ones.

    It orders dimensions by their contiguity, and its versions break a tie differently. The
    claim widens no access: that also takes alignment, which only a vector is known to have.
    """
    match dimensions_of(lanes):
        case (Lane() as slow, Lane(fast), element) if offset.stride(slow) is not ONE:
            if element is None and how.vector == 1 and fast != "edge":
                return f"tl.max_contiguous({address}, (1, 2, 1))"
            if element and offset.stride(element) is ONE:
                return f"tl.max_contiguous({address}, (1, 2, {max(element.count, 4)}))"
    return address
