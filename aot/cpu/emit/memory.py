"""The best load or store for the way that an offset moves along the lanes."""

import math
from collections.abc import Sequence

from aot.cpu.emit.types import vector_type
from aot.cpu.emit.values import Point, Values, points
from aot.cpu.nodes import MOST_STRIDE, FirstLanes, is_shuffled
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Expr, Load, all_of, links
from aot.ir.index import ONE, ZERO, Axis, Index, Minimum, Quotient, is_nonnegative, product
from aot.ir.node import Node
from aot.ir.ops import Op
from aot.loops.statements import Write
from aot.loops.tiles import Lane, Scratch, lanes_of, memory_of


class Memory(Values):
    """Values, with loads and stores."""

    def address(self, buffer: Node, offset: Index, point: Point) -> str:
        return f"{self.function.pointer(buffer)} + ({self.index(offset, point)})"

    def load_text(self, load: Load, point: Point) -> str:
        if load.dtype is DType.bool:
            return f"convert<Mask>(({self._load_bits(load, 'U8', point)}) != 0)"
        return self._load_bits(load, vector_type(load.dtype), point)

    def inputs(self, node: Node) -> Sequence[Node]:
        if isinstance(node, Load | Write):
            return (*super().inputs(node), self._split(node.mask)[0])
        return super().inputs(node)

    def _split(self, mask: Expr) -> tuple[Expr, Expr]:
        """The part of a mask that is the same along a register, and the rest."""
        parts = links(Op.AND, mask)
        uniform = all_of(*(x for x in parts if not self.varies(x)))
        return uniform, all_of(*filter(self.varies, parts))

    def _load_bits(self, load: Load, kind: str, point: Point) -> str:
        (offset,), (uniform, lanes) = load.index, self._split(load.mask)
        stride, address = offset.stride(self.lane), self.address(load.tensor, offset, point)
        is_tail = isinstance(lanes, FirstLanes)
        if lanes is not TRUE and not (is_tail and stride in (ZERO, ONE)):
            return self._load_lanes(load, kind, point, is_tail)
        if stride is ZERO:
            text = f"splat<{kind}>(*({address}))"
        elif isinstance(lanes, FirstLanes) and not isinstance(memory_of(load.tensor), Scratch):
            # Scratch needs no mask, as it has a spare vector at its end.
            text = f"load_first<{kind}>({address}, {self.index(lanes.count, point)})"
        elif stride is ONE:
            text = f"load<{kind}>({address})"
        elif uniform is TRUE and (odd := self._alternating_lane(offset)):
            first = self.address(load.tensor, offset, {**point, odd: 0})
            text = f"load_alternate<{kind}, {point[odd]}>({first})"
        elif stride and is_shuffled(stride.constant):
            text = f"load_strided<{kind}, {stride.constant}>({address})"
        else:
            gather = "gather_run" if _is_mostly_contiguous(offset, self.lane) else "gather"
            pointer = self.function.pointer(load.tensor)
            text = f"{gather}<{kind}>({pointer}, {self.per_lane(offset, point)})"
        return text if uniform is TRUE else f"{self.name(uniform, point)}[0] ? {text} : {kind}{{}}"

    def _load_lanes(self, load: Load, kind: str, point: Point, is_tail: bool) -> str:
        (offset,), lanes = load.index, self.name(load.mask, point)
        stride, address = offset.stride(self.lane), self.address(load.tensor, offset, point)
        if stride is ZERO:
            return f"splat<{kind}>(any({lanes}) ? *({address}) : 0)"
        if stride is ONE:
            return f"load_where<{kind}>({address}, {lanes})"
        if stride and is_shuffled(stride.constant):
            return f"load_strided_where<{kind}, {stride.constant}>({address}, {lanes})"
        is_ends = not is_tail and _is_mostly_contiguous(offset, self.lane)
        gather, pointer = "gather_few" if is_ends else "gather_where", self.function.pointer
        return f"{gather}<{kind}>({pointer(load.tensor)}, {lanes}, {self.per_lane(offset, point)})"

    def _alternating_lane(self, offset: Index) -> Lane | None:
        """One whose two registers take the even and the odd elements of a run."""
        if offset.stride(self.lane) is not ONE * 2:
            return None
        return next((x for x in lanes_of(offset) if x.count == 2 and offset.stride(x) is ONE), None)

    def store(self, writes: Sequence[Write]) -> None:
        self.emit(*(operand for write in writes for operand in self.inputs(write)))
        pending = list(writes)
        while pending:
            group = self._interleaved(pending) or pending[:1]
            if len(group) > 1:
                self._store_interleaved(group)
            else:
                self._store(group[0])
            pending = [write for write in pending if write not in group]

    def _interleaved(self, writes: Sequence[Write]) -> list[Write]:
        """The writes that fill the gaps of the first one's stride, if all are there."""
        first, stride = writes[0], writes[0].offset.stride(self.lane)
        members = stride.constant if stride else None
        if members is None or not 2 <= members <= MOST_STRIDE:
            return []
        if not (first.mask is TRUE or isinstance(first.mask, FirstLanes)):
            return []
        alike = {
            write.offset: write
            for write in writes
            if write.buffer is first.buffer and write.mask is first.mask and not write.merge
        }
        offsets = [first.offset + member for member in range(members)]
        return [alike[at] for at in offsets] if all(at in alike for at in offsets) else []

    def _store_interleaved(self, group: Sequence[Write]) -> None:
        first = group[0]
        for point in points(first.lanes):
            values = ", ".join(self._bits(write.value, point) for write in group)
            address = self.address(first.buffer, first.offset, point)
            if isinstance(first.mask, FirstLanes):
                count = self.index(first.mask.count, point)
                self.out.line(f"store_interleaved_first({address}, {count}, {values});")
            else:
                self.out.line(f"store_interleaved({address}, {values});")

    def _bits(self, value: Expr, point: Point) -> str:
        name = self.name(value, point)
        return f"convert<U8>(-{name})" if value.dtype is DType.bool else name

    def _store(self, write: Write) -> None:
        every, merge = points(write.lanes), self._define_merge(write)
        if self.lane in write.lanes and (function := self._whole_store(write)):
            values = ", ".join(self._bits(write.value, point) for point in every)
            address = self.address(write.buffer, write.offset, every[0])
            self.out.line(f"{function}({address}, {values});")
            return
        for point in every:
            if self.lane not in write.lanes:
                self._store_element(write, merge, point)
            elif write.offset.stride(self.lane) is ONE:
                self._store_vector(write, merge, point)
            else:
                value, lanes = self._bits(write.value, point), self.name(write.mask, point)
                pointer, offsets = self.function.pointer, self.per_lane(write.offset, point)
                arguments = [pointer(write.buffer), value, lanes, offsets, merge]
                self.out.line(f"scatter_where({', '.join(filter(None, arguments))});")

    def _whole_store(self, write: Write) -> str | None:
        """The function that stores all its registers at once, if they make one run of memory."""
        if write.mask is not TRUE or write.merge:
            return None
        odd, run = self._alternating_lane(write.offset), ONE
        others = [lane for lane in write.lanes if lane is not odd]
        if odd and write.lanes[-2] is not odd:
            return None
        for lane in reversed([*others, odd] if odd else others):
            if write.offset.stride(lane) is not run:
                return None
            run *= lane.count
        return "store_alternate" if odd else "store"

    def _store_element(self, write: Write, merge: str | None, point: Point) -> None:
        value = self._bits(write.value, point)
        element = f"*({self.address(write.buffer, write.offset, point)})"
        if merge:
            value = f"{merge}(splat<decltype({value})>({element}), {value})"
        self.out.line(f"{self._guard(write.mask, point)}{element} = {value}[0];")

    def _store_vector(self, write: Write, merge: str | None, point: Point) -> None:
        value, mask = self._bits(write.value, point), self.name(write.mask, point)
        address = self.address(write.buffer, write.offset, point)
        if merge:
            value = f"{merge}(load_where<decltype({value})>({address}, {mask}), {value})"
        uniform, lanes = self._split(write.mask)
        guard = self._guard(uniform, point)
        if isinstance(lanes, FirstLanes):
            count = self.index(lanes.count, point)
            self.out.line(f"{guard}store_first({address}, {value}, {count});")
        elif lanes is TRUE:
            self.out.line(f"{guard}store({address}, {value});")
        else:
            self.out.line(f"store_where({address}, {value}, {mask});")

    def _guard(self, mask: Expr, point: Point) -> str:
        """For a mask that is the same in every lane."""
        return "" if mask is TRUE else f"if ({self.name(mask, point)}[0]) "

    def _define_merge(self, write: Write) -> str | None:
        """A lambda of two vectors, as they are in memory."""
        if not (how := write.merge):
            return None
        name, is_bool = self.function.fresh(), write.value.dtype is DType.bool
        kind = "U8" if is_bool else vector_type(write.value.dtype)
        with self.block(f"const auto {name} = [&]({kind} a, {kind} b) AOT_ALWAYS", closing="};"):
            for parameter, given in zip(how.left + how.right, "ab", strict=True):
                self.scope[parameter] = [f"convert<Mask>({given} != 0)" if is_bool else given]
            self.emit(*how.results)
            self.out.line(f"return {self._bits(how.results[0], {})};")
        return name


def _is_mostly_contiguous(offset: Index, axis: Axis) -> bool:
    """As a clamped, mirrored or wrapped index is. One that is divided moves too slowly."""
    divided = any(
        isinstance(x, Quotient) and x.divisor.constant and axis in x.free for x in offset.atoms
    )
    return _steps(offset, axis)[1] == 1 and not divided


def _steps(index: Index, axis: Axis) -> tuple[float, float]:
    """Bounds on what one step along the axis adds to an index."""
    low = high = 0.0
    for atoms, factor in index.terms:
        moving = [atom for atom in atoms if axis in atom.free]
        fixed = product(atom for atom in atoms if axis not in atom.free)
        match moving:
            case []:
                continue
            case [Axis()]:
                bounds = (1.0, 1.0)
            case [Minimum(left, right)]:
                sides = _steps(left, axis) + _steps(right, axis)
                bounds = (min(sides), max(sides))
            case [Quotient(dividend)]:
                least, most = _steps(dividend, axis)
                bounds = (min(least, 0), max(most, 0))
            case _:
                return -math.inf, math.inf
        if fixed is not ONE:
            if not is_nonnegative(fixed):
                return -math.inf, math.inf
            bounds = (-math.inf if bounds[0] < 0 else 0, math.inf if bounds[1] > 0 else 0)
        least, most = sorted(factor * bound for bound in bounds)
        low, high = low + least, high + most
    return low, high
