"""The best load or store for the way that an offset moves along the vector axis."""

from collections.abc import Collection, Mapping, Sequence

from aot.cpu.body import Body, vector_type
from aot.cpu.schedule import MOST_STRIDE, is_shuffled
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Expr, Load, Tensor
from aot.ir.index import ONE, ZERO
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

    def _address(self, buffer: Tensor, access: Load | Store, copy: int) -> str:
        return f"{self._pointers[buffer]} + ({self._body.index(access.index[0], copy)})"

    def _load(self, load: Load, copy: int) -> str:
        if load.dtype is DType.bool:
            return f"convert<Mask>(({self._load_bits(load, 'U8', copy)}) != 0)"
        return self._load_bits(load, vector_type(load.dtype), copy)

    def _load_bits(self, load: Load, kind: str, copy: int) -> str:
        body, (offset,), mask = self._body, load.index, load.mask
        stride, address = body.stride(offset), self._address(load.tensor, load, copy)
        if body.varies(mask):
            lanes = body.active(mask, copy)
            if stride is ZERO:
                return f"splat<{kind}>(any({lanes}) ? *({address}) : 0)"
            return self._load_lanes(load, kind, copy, lanes)
        tail = body.step.tail and load.tensor not in self._padded
        step = stride.constant if stride else None
        if stride is ZERO:
            text = f"splat<{kind}>(*({address}))"
        elif stride is ONE:
            text = f"load_first<{kind}>({address}, count)" if tail else f"load<{kind}>({address})"
        elif tail:
            text = self._load_lanes(load, kind, copy, "active")
        elif is_shuffled(step):
            text = f"load_strided<{kind}, {step}>({address})"
        else:
            text = f"gather<{kind}>({self._pointers[load.tensor]}, {body.per_lane(offset, copy)})"
        return text if mask is TRUE else f"{body.name(mask)}[0] ? {text} : {kind}{{}}"

    def _load_lanes(self, load: Load, kind: str, copy: int, lanes: str) -> str:
        stride, address = self._body.stride(load.index[0]), self._address(load.tensor, load, copy)
        if stride is ONE:
            return f"load_where<{kind}>({address}, {lanes})"
        if stride and is_shuffled(stride.constant):
            return f"load_strided_where<{kind}, {stride.constant}>({address}, {lanes})"
        offsets = self._body.per_lane(load.index[0], copy)
        return f"gather_where<{kind}>({self._pointers[load.tensor]}, {lanes}, {offsets})"

    def prefetch(self, loads: Sequence[Load]) -> None:
        body = self._body
        for load in () if body.step.tail else loads:
            body.emit(*load.index)
            size = body.step.copies * body.lanes * load.dtype.itemsize
            body.out.line(f"prefetch<{size}>({self._address(load.tensor, load, 0)});")

    def store(self, stores: Sequence[Store], merges: Mapping[Store, str]) -> None:
        """Emit the stores, after all their loads. `merges` names the function of each `combine`."""
        self._body.emit(*(child for store in stores for child in store.children))
        pending = list(stores)
        while pending:
            group = self._interleaved(pending) or pending[:1]
            if len(group) > 1:
                for copy in self._body.copies(group[0]):
                    values = ", ".join(self._bits(store.value, copy) for store in group)
                    address = self._address(group[0].buffer, group[0], copy)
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
        body, (offset,), line = self._body, store.index, self._body.out.line
        if not body.step.in_loop:
            value = self._bits(store.value, 0)
            address = self._address(store.buffer, store, 0)
            if merge:
                value = f"{merge}(splat<decltype({value})>(*({address})), {value})"
            guard = "" if store.mask is TRUE else f"if ({body.name(store.mask)}[0]) "
            line(f"{guard}*({address}) = {value}[0];")
            return
        copies = range(body.step.copies)
        tail = body.step.tail and store.buffer not in self._padded
        contiguous = body.stride(offset) is ONE
        if contiguous and store.mask is TRUE and not tail and not merge:
            values = ", ".join(self._bits(store.value, copy) for copy in copies)
            line(f"store({self._address(store.buffer, store, 0)}, {values});")
            return
        for copy in copies:
            value, lanes = self._bits(store.value, copy), body.active(store.mask, copy)
            address = self._address(store.buffer, store, copy)
            if not contiguous:
                arguments = [
                    self._pointers[store.buffer],
                    value,
                    lanes,
                    body.per_lane(offset, copy),
                ]
                line(f"scatter_where({', '.join(arguments + [merge] if merge else arguments)});")
                continue
            guard = (
                ""
                if body.varies(store.mask) or store.mask is TRUE
                else f"if ({body.name(store.mask)}[0]) "
            )
            if merge:
                value = f"{merge}(load_where<decltype({value})>({address}, {lanes}), {value})"
            if body.varies(store.mask):
                line(f"store_where({address}, {value}, {lanes});")
            else:
                line(
                    guard
                    + (
                        f"store_first({address}, {value}, count);"
                        if tail
                        else f"store({address}, {value});"
                    )
                )
