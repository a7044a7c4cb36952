"""Vectors in the tiles of a matrix product, which may lie along either dimension."""

from collections.abc import Iterator

from aot.cuda.arguments import is_fixed
from aot.cuda.nodes import ONE_BY_ONE, Addressing
from aot.cuda.schedule.access import VECTOR_BYTES
from aot.cuda.schedule.vectors import Vectorizer, factors_to_prove
from aot.ir.expr import Expr, NonNegative, links
from aot.ir.index import ONE, ZERO, Axis, Index, Quotient
from aot.ir.ops import Op
from aot.ir.tensor import Buffer, Role
from aot.loops.tiles import lanes_of


class AlongEitherLane(Vectorizer):
    def __init__(self, may_ask: bool) -> None:
        """Unless it `may_ask` the call for alignment, it takes only what holds at every call."""
        super().__init__()
        self._may_ask = self.asks_for_stores = may_ask

    def addressing(self, buffer: Buffer, offset: Index, mask: Expr, is_store: bool) -> Addressing:
        lanes, may_ask = lanes_of(offset), self.asks_for_stores if is_store else self._may_ask
        for lane in lanes if len(lanes) == 2 else ():
            size = min(VECTOR_BYTES // buffer.dtype.itemsize, lane.count)
            needs = vector_needs(offset, mask, lane, size)
            is_sure = needs == [] and buffer.role in (Role.TEMPORARY, Role.CONSTANT)
            if needs is not None and (is_sure or may_ask):
                for index in needs:
                    self.require_multiple(index, size)
                return Addressing(size, lane, ZERO)
        return ONE_BY_ONE


def vector_needs(offset: Index, mask: Expr, along: Axis, size: int) -> list[Index] | None:
    """What must be multiples of the size for an access to be vectors, or None if it never is."""
    parts = offset.linear_in(along)
    if not parts or parts[0] is not ONE:
        return None
    needed = [parts[1], *_steady(parts[1], along)]
    for link in (x for x in links(Op.AND, mask) if along in x.free):
        if not (isinstance(link, NonNegative) and (parts := link.index.linear_in(along))):
            return None
        slope, rest = parts
        needed += _steady(rest, along)
        if slope is not ZERO:  # the condition must change between two vectors
            needed.append({ONE: rest, -ONE: rest + 1}.get(slope, ONE))
    proofs = [factors_to_prove(index, size) for index in needed]
    return None if None in proofs else [x for proof in proofs for x in proof or ()]


def _steady(index: Index, along: Axis) -> Iterator[Index]:
    """What must be multiples for the index to be the same within each vector. 1 never is."""
    for atom in (x for x in index.atoms if along in x.free):
        parts = atom.dividend.linear_in(along) if isinstance(atom, Quotient) else None
        if not (parts and isinstance(atom, Quotient) and is_fixed(atom.divisor)):
            yield ONE
            continue
        slope, rest = parts
        yield from _steady(rest, along)
        if slope is not ZERO:
            yield from (rest, atom.divisor) if slope is ONE else (ONE,)
