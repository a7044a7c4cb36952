"""Traced tensors: a storage, whose contents writes replace, seen through index maps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from aot.ir.control.loop import Carried
from aot.ir.dtypes import DType
from aot.ir.expr import (
    TRUE,
    Checked,
    Expr,
    Fault,
    Tensor,
    bitcast,
    cast,
    checked,
    const,
    load,
    select,
)
from aot.ir.index import ZERO, IndexLike, Indirect, as_index
from aot.ir.ops import Op
from aot.ir.tensor import Buffer, Role, Scattered, compute, make_axes, positions
from aot.trace.tensors.maps import IndexMap, Position, Shape


@dataclass(eq=False)
class Storage:
    tensor: Tensor
    # The argument or captured constant that this is.
    home: Buffer | None = None
    # Torch takes it to share memory with another storage, which a write would not reach.
    has_hidden_alias: bool = False
    # The contents that `torch.empty` gave it, which nothing needs.
    blank: Tensor | None = None
    # The view that it was made as, and eager's strides for that. None means row-major.
    layout: tuple[View, tuple[int, ...]] | None = None
    # The loop in whose body the function made it, or 0. None if only a rule has seen it.
    loop: int | None = None

    def is_in_memory(self, written: Expr) -> bool:
        """Whether it is still an argument's own memory, with at most some elements replaced.

        A loop's state counts too, if the step's number decides which are written.
        """
        tensor = self.tensor
        while isinstance(tensor, Scattered):
            tensor = tensor.base
        if isinstance(tensor, Carried):
            return tensor.step in written.free
        return tensor is self.home and self.home.role is Role.ARGUMENT


@dataclass(frozen=True, eq=False)
class View:
    storage: Storage
    # Eager's dtype. The values of a narrow float are loaded as float32.
    dtype: DType
    shape: Shape
    maps: tuple[IndexMap, ...] = ()
    # If it reads the bits of its storage as another dtype: the storage's own, and that one.
    bits: tuple[DType, DType] | None = None

    @staticmethod
    def of(tensor: Tensor) -> View:
        home = tensor if isinstance(tensor, Buffer) else None
        return View(Storage(tensor, home), tensor.dtype, tensor.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def note_layout(self, strides: tuple[int, ...]) -> None:
        """Eager's strides. Those of a new storage's first view say how it lies in memory."""
        is_new = self.storage.layout is None and self.storage.home is None
        if is_new and all(strides) and all(index_map.has_inverse for index_map in self.maps):
            self.storage.layout = self, strides

    def typed(self, dtype: DType) -> View:
        """The same values, which a narrow float is known to hold exactly."""
        assert dtype.widened is self.dtype.widened
        return replace(self, dtype=dtype)

    def mapped(self, shape: Sequence[IndexLike], index_map: IndexMap) -> View:
        return replace(self, shape=tuple(map(as_index, shape)), maps=(index_map, *self.maps))

    def reinterpreted(self, dtype: DType) -> View:
        """The same memory, as another dtype of the same width."""
        if dtype is self.dtype:
            return self
        stored = self.bits[0] if self.bits else self.dtype
        # With a map, nothing takes the view's values for those of its storage.
        same = self.mapped(self.shape, IndexMap())
        return replace(same, dtype=dtype, bits=None if dtype is stored else (stored, dtype))

    def locate(self, index: Sequence[IndexLike]) -> Position:
        """The position in the storage."""
        assert len(index) == self.rank
        position = tuple(map(as_index, index))
        for index_map in self.maps:
            position = index_map.source(position)
        return position

    def load(self, index: Sequence[IndexLike], mask: Expr = TRUE) -> Expr:
        tensor = self.storage.tensor
        if ZERO in self.shape:  # only a masked load, or an empty loop, gets here
            return const(0, self.dtype.widened)
        value = load(tensor, *self._access(index, mask))
        return _bits_as(value, *self.bits) if self.bits else cast(value, self.dtype.widened)

    def as_tensor(self) -> Tensor:
        """The present contents."""
        return compute(self.shape, self.load) if self.maps else self.storage.tensor

    def copy(self) -> View:
        tensor = self.as_tensor()
        if tensor.dtype.is_narrow_float:
            tensor = compute(self.shape, self.load)
        return View(Storage(tensor), self.dtype, self.shape)

    def assign(self, source: View) -> None:
        """Overwrite the elements with those of a view of the same shape and dtype."""
        if ZERO in self.shape or (source.storage, source.maps) == (self.storage, self.maps):
            return
        if self.bits:
            stored, seen = self.bits
            values = generate(self.shape, lambda i: _bits_as(source.load(i), seen, stored))
            return replace(self, dtype=stored, bits=None).assign(values.typed(stored))
        self.storage.blank = None
        if not self.maps:
            self.storage.tensor = source.as_tensor()
            return
        if all(index_map.has_inverse for index_map in self.maps):
            old = View.of(self.storage.tensor)
            _, covered = self.find(positions(make_axes("i", old.shape)))

            def merged(index: Position) -> Expr:
                position, inside = self.find(index)
                return select(inside, source.load(position, inside), old.load(index, ~inside))

            if covered is TRUE or not self.storage.is_in_memory(covered):
                self.storage.tensor = compute(old.shape, merged)
                return
        self.scatter(self.shape, lambda index: (index, source.load(index), TRUE))

    def scatter(
        self,
        domain: Sequence[IndexLike],
        at: Callable[[Position], tuple[Sequence[IndexLike], Expr, Expr]],
        combine: Op | None = None,
    ) -> None:
        """At each point of the domain, write a value at a position, where a mask holds."""
        base, axes = self.storage.tensor, make_axes("i", domain)
        if any(axis.extent is ZERO for axis in axes):
            return
        if self.bits:
            whole = View(self.storage, self.bits[0], base.shape).reinterpreted(self.bits[1])
            copy = whole.copy()
            replace(self, storage=copy.storage, bits=None).scatter(domain, at, combine)
            return whole.assign(copy)
        self._refuse_repeats()
        position, value, mask = at(positions(axes))
        # No two positions of this view share an element, so an axis that one spells out is safe.
        parallel = tuple(axis for axis in axes if as_index(axis) in map(as_index, position))
        position, mask = self._access(position, mask)
        write = (axes, position, cast(value, base.dtype), mask, combine, parallel)
        self.storage.tensor = Scattered(base.dtype, base.shape, base, *write)

    def _refuse_repeats(self) -> None:
        """A map that repeats elements refuses when it is asked for the way back."""
        position = positions(make_axes("i", self.shape))
        for index_map in self.maps:
            position = index_map.source(position)
            if index_map.has_inverse:
                index_map.inverse(position)

    def _access(self, index: Sequence[IndexLike], mask: Expr) -> tuple[Position, Expr]:
        """The position in the storage, and the mask, which keeps the check of a dropped index."""
        position = self.locate(index)
        kept = {atom for place in position for atom in place.atoms}
        for atom in (atom for place in index for atom in as_index(place).atoms):
            if isinstance(atom, Indirect) and atom not in kept and isinstance(atom.value, Checked):
                mask &= atom.value >= 0
        return position, mask

    def find(self, position: Position) -> tuple[Position, Expr]:
        """Where an element of the storage is in this view, and whether it is."""
        inside: Expr = TRUE
        for index_map in reversed(self.maps):
            position, present = index_map.inverse(position)
            inside &= present
        return position, inside


def _bits_as(value: Expr, old: DType, new: DType) -> Expr:
    value = cast(cast(value, old), DType.uint8 if old is DType.bool else old)
    if new is DType.bool:
        byte = bitcast(value, DType.uint8)
        return checked(byte, byte <= 1, Fault.VALUE_OUT_OF_DOMAIN).ne(0)
    return cast(bitcast(value, new), new.widened)


def generate(shape: Sequence[IndexLike], at: Callable[[Position], Expr]) -> View:
    """A fresh tensor."""
    return View.of(compute(shape, at))
