"""The pass that decides which loads and stores are vectors, and what a call must prove for that."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from aot.cuda.arguments import coefficients
from aot.cuda.nodes import Addressing, GlobalLoad, GlobalWrite
from aot.cuda.schedule.lanes import Vectors
from aot.ir.expr import Apply, Expr, Load, NonNegative, all_of, at_least, links
from aot.ir.index import ONE, ZERO, Index, Minimum, axes_of, total
from aot.ir.node import Node, substitute, walk
from aot.ir.ops import Op
from aot.ir.tensor import Buffer
from aot.loops.statements import Routine, Write
from aot.loops.tiles import Lane, memory_of


class Vectorizer(ABC):
    def __init__(self) -> None:
        # As `Lowered` has them.
        self.multiples: dict[Index, int] = {}
        self.aligned: dict[Buffer, int] = {}

    @abstractmethod
    def addressing(
        self, buffer: Buffer, offset: Index, mask: Expr, is_store: bool
    ) -> Addressing: ...

    def load_mask(self, mask: Expr, addressing: Addressing) -> Expr:
        return mask

    def __call__(self, routine: Routine) -> Routine:
        new: dict[Node, Any] = {}
        for node in walk(routine):
            new[node] = done = node.with_children(new)
            if isinstance(node, Load) and isinstance(done, Load):
                how = self._decided(node, node.tensor, node.index[0], new)
                kind, eviction = GlobalLoad, ""
                if isinstance(node, GlobalLoad):
                    kind, eviction = type(node), node.eviction
                mask = self.load_mask(done.mask, how)
                new[node] = kind.build(*done.fields[:3], mask, how, eviction)
            elif isinstance(node, Write) and isinstance(done, Write):
                how = self._decided(node, node.buffer, node.offset, new)
                new[node] = GlobalWrite.build(*done.fields[:5], done.merge, how)
        vectorized: Routine = new[routine]
        return vectorized

    def _decided(
        self, access: Load | Write, buffer: Node, offset: Index, new: Mapping[Node, Node]
    ) -> Addressing:
        """`new` has what the loads within the offset have become."""
        assert isinstance(buffer, Buffer)
        array = memory_of(buffer)
        how = self.addressing(buffer, offset, access.mask, isinstance(access, Write))
        if (width := how.vector * buffer.dtype.itemsize) > array.dtype.itemsize:
            self.aligned[array] = max(self.aligned.get(array, 0), width)
        base = how.base.with_children(new)
        assert isinstance(base, Index)
        return Addressing(how.vector, how.lane, base)

    def require_multiple(self, index: Index, by: int) -> bool:
        """Has the call prove that an index is always a multiple, unless it never could."""
        if (factors := factors_to_prove(index, by)) is None:
            return False
        for factor in factors:
            self.multiples[factor] = max(self.multiples.get(factor, 1), by)
        return True


def factors_to_prove(index: Index, by: int) -> list[Index] | None:
    """Fixed values that make the index a multiple if they all are, or None if there are none."""
    factors = []
    for atoms, factor in coefficients(index).items():
        rest = Index(tuple(term for term in factor.terms if term[1] % by))
        if rest is ZERO:
            continue
        if len(atoms) == 1 and isinstance(atoms[0], Minimum):
            left, right = (factors_to_prove(side, by) for side in atoms[0].fields)
            if left is None or right is None:
                return None
            factors += left + right
        elif rest.terms[-1][0]:
            factors.append(rest)
        else:
            return None
    return factors


class AlongFastLanes(Vectorizer):
    """For the schedules whose vectors all lie along one lane of a block."""

    def __init__(self, vectors: Vectors) -> None:
        super().__init__()
        self._vectors = vectors
        # Of a peeled row: where it starts, and how far from there its first vector is.
        self.row_start = self.head = ZERO
        # What varies within a row, and whether the rest of an offset is added in 64 bits.
        self.has_wide_rows = False
        self.within_row: set[Node] = set()

    def addressing(self, buffer: Buffer, offset: Index, mask: Expr, is_store: bool) -> Addressing:
        lane, base = self._vectors.contiguous.atom, self._row_part(offset)
        if isinstance(lane, Lane) and self._is_vector(offset, lane):
            return Addressing(self._vectors.size, lane, base)
        return Addressing(1, None, base)

    def _is_vector(self, offset: Index, lane: Lane) -> bool:
        if offset.stride(lane) is not ONE:
            return False
        rest = offset - lane
        if self.head is not ZERO:
            if self._row_part(rest - self.head).free.isdisjoint(axes_of(self.row_start)):
                return False  # all rows read it, so it cannot be aligned with each of them
            rest -= self.head + self.row_start
        return self.require_multiple(rest, self._vectors.size)

    def _row_part(self, offset: Index) -> Index:
        terms = (Index((term,)) for term in offset.terms if self.has_wide_rows)
        return total(term for term in terms if term.free.isdisjoint(self.within_row))

    def load_mask(self, mask: Expr, addressing: Addressing) -> Expr:
        """Triton splits a load whose mask may change within a vector, so seams must be aligned."""
        element = self._vectors.element.atom
        if addressing.vector == 1 or not isinstance(element, Lane):
            return mask
        if isinstance(mask, Apply) and mask.op is Op.AND:
            return all_of(*(self.load_mask(x, addressing) for x in links(Op.AND, mask)))
        if isinstance(mask, NonNegative):
            step, first = mask.index.stride(element), substitute(mask.index, {element: ZERO})
            seam = first if step is ONE else first + 1
            if step in (ONE, -ONE) and self.require_multiple(seam, addressing.vector):
                return at_least(first, 0)
        return mask
