"""The best load or store for the way that an offset moves along the vector axis."""

import math
from collections.abc import Collection, Mapping, Sequence

from aot.cpu.body import Body, vector_type
from aot.cpu.schedule import MOST_STRIDE, is_shuffled
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Expr, Load, Tensor
from aot.ir.index import ONE, ZERO, Axis, Index, Minimum, Quotient, is_nonnegative, product
from aot.ir.kernel import Store


class Memory:
    """Buffers in `padded` have room for a whole vector past their end, so tails need no mask."""

    def __init__(
        self, body: Body, pointers: Mapping[Tensor, str], padded: Collection[Tensor]
    ) -> None:
        self._body = body
        self._pointers = pointers
        self._padded = padded
        body.load_text = self._load

    def _address(self, access: Load | Store, copy: int) -> str:
        pointer, body = self._pointers[access.tensor], self._body
        if body.step.alternate and not self._alternates(access):
            return f"{pointer} + ({body.index(access.index[0])}) + {copy * body.lanes}"
        return f"{pointer} + ({body.index(access.index[0], copy)})"

    def _load(self, load: Load, copy: int) -> str:
        if load.dtype is DType.bool:
            return f"convert<Mask>(({self._load_bits(load, 'U8', copy)}) != 0)"
        return self._load_bits(load, vector_type(load.dtype), copy)

    def _load_bits(self, load: Load, kind: str, copy: int) -> str:
        body, (offset,) = self._body, load.index
        mask = TRUE if body.holds(load.mask) else load.mask
        stride, address = body.stride(offset), self._address(load, copy)
        if body.varies(mask):
            lanes = body.active(mask, copy)
            if stride is ZERO:
                return f"splat<{kind}>(any({lanes}) ? *({address}) : 0)"
            return self._load_lanes(load, kind, copy, lanes)
        tail = self._is_cut_short(load)
        step = stride.constant if stride else None
        if stride is ZERO:
            text = f"splat<{kind}>(*({address}))"
        elif self._alternates(load):
            text = f"load_alternate<{kind}, {copy % 2}>({self._address(load, copy - copy % 2)})"
        elif stride is ONE:
            text = f"load_first<{kind}>({address}, count)" if tail else f"load<{kind}>({address})"
        elif tail:
            text = self._load_lanes(load, kind, copy, "active")
        elif is_shuffled(step):
            text = f"load_strided<{kind}, {step}>({address})"
        else:
            gather = (
                "gather_run" if body.axis and _is_mostly_contiguous(offset, body.axis) else "gather"
            )
            text = f"{gather}<{kind}>({self._pointers[load.tensor]}, {body.per_lane(offset, copy)})"
        return text if mask is TRUE else f"{body.name(mask)}[0] ? {text} : {kind}{{}}"

    def _load_lanes(self, load: Load, kind: str, copy: int, lanes: str) -> str:
        stride, address = self._body.stride(load.index[0]), self._address(load, copy)
        if stride is ONE:
            return f"load_where<{kind}>({address}, {lanes})"
        if stride and is_shuffled(stride.constant):
            return f"load_strided_where<{kind}, {stride.constant}>({address}, {lanes})"
        offsets = self._body.per_lane(load.index[0], copy)
        axis = self._body.axis
        is_ends = axis and axis in load.mask.free and _is_mostly_contiguous(load.index[0], axis)
        gather = "gather_few" if is_ends else "gather_where"
        return f"{gather}<{kind}>({self._pointers[load.tensor]}, {lanes}, {offsets})"

    def prefetch(self, loads: Sequence[Load]) -> None:
        body = self._body
        for load in () if body.step.tail else loads:
            body.emit(*load.index)
            size = body.step.copies * body.lanes * load.dtype.itemsize
            body.out.line(f"prefetch<{size}>({self._address(load, 0)});")

    def store(self, stores: Sequence[Store], merges: Mapping[Store, str]) -> None:
        """Emit the stores, after all their loads. `merges` names the function of each `combine`."""
        self._body.emit(*(child for store in stores for child in store.children))
        pending = list(stores)
        while pending:
            group = self._interleaved(pending) or pending[:1]
            if len(group) > 1:
                for copy in self._body.copies(group[0]):
                    values = ", ".join(self._bits(store.value, copy) for store in group)
                    address = self._address(group[0], copy)
                    call = f"_first({address}, count" if self._body.step.tail else f"({address}"
                    self._body.out.line(f"store_interleaved{call}, {values});")
            else:
                self._store(group[0], merges.get(group[0]))
            pending = [store for store in pending if store not in group]

    def _interleaved(self, stores: Sequence[Store]) -> list[Store]:
        """The stores that fill the gaps of the first one's stride, if all are there."""
        first, stride = stores[0], self._body.stride(stores[0].index[0])
        members = stride.constant if stride else None
        if members is None or not 2 <= members <= MOST_STRIDE:
            return []
        plain = {
            store.index[0]: store
            for store in stores
            if store.buffer is first.buffer and store.mask is TRUE and store.combine is None
        }
        offsets = [first.index[0] + member for member in range(members)]
        return [plain[at] for at in offsets] if all(at in plain for at in offsets) else []

    def _bits(self, value: Expr, copy: int) -> str:
        name = self._body.name(value, copy)
        return f"convert<U8>(-{name})" if value.dtype is DType.bool else name

    def _store(self, store: Store, merge: str | None) -> None:
        body, step = self._body, self._body.step
        if not step.in_loop:
            self._store_one(store, merge)
        elif body.stride(store.index[0]) is not ONE:
            for copy in range(step.copies):
                lanes, offsets = body.active(store.mask, copy), body.per_lane(store.index[0], copy)
                arguments = [
                    self._pointers[store.buffer],
                    self._bits(store.value, copy),
                    lanes,
                    offsets,
                    merge,
                ]
                body.out.line(f"scatter_where({', '.join(filter(None, arguments))});")
        elif store.mask is TRUE and not (merge or self._is_cut_short(store)):
            values = ", ".join(self._bits(store.value, copy) for copy in range(step.copies))
            function = "store_alternate" if self._alternates(store) else "store"
            body.out.line(f"{function}({self._address(store, 0)}, {values});")
        else:
            for copy in range(step.copies):
                self._store_some(store, merge, copy)

    def _store_one(self, store: Store, merge: str | None) -> None:
        value, element = self._bits(store.value, 0), f"*({self._address(store, 0)})"
        if merge:
            value = f"{merge}(splat<decltype({value})>({element}), {value})"
        self._body.out.line(f"{self._guard(store)}{element} = {value}[0];")

    def _store_some(self, store: Store, merge: str | None, copy: int) -> None:
        """A contiguous store that is masked, merged or in a tail."""
        body = self._body
        value, address = self._bits(store.value, copy), self._address(store, copy)
        lanes = body.active(store.mask, copy)
        if merge:
            value = f"{merge}(load_where<decltype({value})>({address}, {lanes}), {value})"
        if body.varies(store.mask):
            body.out.line(f"store_where({address}, {value}, {lanes});")
        elif self._is_cut_short(store):
            body.out.line(f"{self._guard(store)}store_first({address}, {value}, count);")
        else:
            body.out.line(f"{self._guard(store)}store({address}, {value});")

    def _guard(self, store: Store) -> str:
        """For a mask that is the same in every lane."""
        return "" if store.mask is TRUE else f"if ({self._body.name(store.mask)}[0]) "

    def _alternates(self, access: Load | Store) -> bool:
        # A kept row is only ever read back by steps like the one that wrote it, in any order.
        return self._body.step.alternate and access.tensor not in self._padded

    def _is_cut_short(self, access: Load | Store) -> bool:
        return self._body.step.tail and access.tensor not in self._padded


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
