"""An operand as a matrix, and the kernels that pack one that tensor cores cannot read in place.

Packing evaluates the prologue once, into aligned rows of the format's dtype, padded with zeros.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from aot.cuda.products.formats import Format, rounded_to_tf32
from aot.ir.derived import derive, is_constant
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Checked, Expr, Load, at_least, load, select
from aot.ir.index import (
    ONE,
    ZERO,
    Axis,
    Index,
    Indirect,
    as_index,
    axes_of,
    ceil_divide,
    exact_quotient,
    points_in,
    unravel,
)
from aot.ir.kernel import Kernel, filling
from aot.ir.node import Node, find, rewrite, walk
from aot.ir.tensor import Buffer, Computed, temporary
from aot.loops.placement import Placement

# Rows that start on a line of the cache are the quickest to fetch.
_LINE_BYTES = 128
_MOST_WINDOW_STEP = 64


@dataclass(frozen=True)
class Group:
    """Some axes, walked in row-major order as one."""

    axes: tuple[Axis, ...]
    flat: Axis

    @staticmethod
    def of(name: str, axes: Sequence[Axis]) -> "Group":
        return Group(tuple(axes), Axis(name, points_in(axes)))

    def positions(self, flat: Axis | None = None) -> dict[Axis, Index]:
        places = unravel(flat or self.flat, [axis.extent for axis in self.axes])
        return dict(zip(self.axes, places, strict=True))


@dataclass(frozen=True)
class Operand:
    """A function of the batch axes and of two groups' flat axes, whose loads have flat offsets."""

    format: Format
    # As the author's program has it, or else its parts in the format's dtype.
    values: tuple[Expr, ...]
    # Along these flat axes it may be read further than their extents, and is zero there.
    padded: Mapping[Axis, Index] = field(default_factory=dict)


class Packer:
    """Collects the kernels that pack operands."""

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []
        self.scratch: list[Buffer] = []

    def matrix(
        self, value: Expr, form: Format, slow: Group, fast: Group
    ) -> tuple[list[Expr], Index]:
        """Loads of the parts, from rows along `fast`, and the length that those are padded to."""
        line = _LINE_BYTES // form.dtype.itemsize
        known = fast.flat.extent.constant
        step = form.vector if known is not None and known < line else line
        along = Axis("packed", ceil_divide(fast.flat.extent, step) * step)
        value = zero_beyond(value, fast.positions(along), at_least(fast.flat.extent - 1, along))
        batch = [x for x in axes_of(value) if x not in (*slow.axes, along)]
        axes = [*batch, *slow.axes]
        places = [*map(as_index, axes), as_index(fast.flat)]
        return self._stored(value, form, [*axes, along], places), along.extent

    def windows(
        self, value: Expr, form: Format, windows: Sequence["Window"], channel: Axis
    ) -> list[Expr]:
        """Loads of the parts, from the padded image with its channels last."""
        for window in windows:
            value = window.at_place(value)
        places = {window.place: window.position for window in windows}
        others = [x for x in axes_of(value) if x not in places and x is not channel]
        axes = [*others, *places, channel]
        return self._stored(value, form, axes, [places.get(x, as_index(x)) for x in axes])

    def _stored(
        self, value: Expr, form: Format, axes: Sequence[Axis], places: Sequence[Index]
    ) -> list[Expr]:
        parts = form.parts(value)
        if isinstance(parts[0], Load) and parts[0].dtype is DType.float32:
            parts = (rounded_to_tf32(parts[0]),)
        shape = tuple(axis.extent for axis in axes)
        tensors = [Computed(part.dtype, shape, tuple(axes), part) for part in parts]
        if is_constant(*tensors):
            return [load(derive(tensor), tuple(places)) for tensor in tensors]
        names = (f"packed{len(self.scratch) + at}" for at in range(len(parts)))
        buffers = [temporary(form.dtype, name, *shape) for name in names]
        index = tuple(map(as_index, axes))
        stores = (filling(buffer, (), index, x) for buffer, x in zip(buffers, parts, strict=True))
        shares_loop = self.kernels and self.kernels[-1].outer == tuple(axes)
        earlier = self.kernels.pop().stores if shares_loop else ()
        self.kernels.append(Kernel(tuple(axes), (*earlier, *stores)))
        self.scratch += buffers
        return [load(buffer, tuple(places)) for buffer in buffers]


def zero_beyond(value: Expr, places: Mapping[Axis, Index], inside: Expr) -> Expr:
    """The value at new places of some axes. Outside their domain it is 0, and reads nothing."""
    others = {axis: as_index(axis) for axis in axes_of(value)}
    placed = Placement({**others, **places}, dict.fromkeys(places, inside))(value)
    return placed if inside is TRUE else select(inside, placed, 0)


@dataclass(frozen=True)
class Window:
    """Two axes that an operand depends on only through `step * outer + spacing * tap`."""

    outer: Axis
    tap: Axis
    step: int
    spacing: int

    @property
    def _lowest(self) -> Index:
        return (self.tap.extent - 1) * min(self.spacing, 0)

    @property
    def position(self) -> Index:
        """That sum, counted from its lowest value."""
        return self.outer * self.step + self.tap * self.spacing - self._lowest

    @property
    def place(self) -> Axis:
        span = (self.outer.extent - 1) * self.step + (self.tap.extent - 1) * abs(self.spacing)
        return Axis(f"place {self.outer.name}", span + 1)

    def slope(self, index: Index) -> Index | None:
        """How much a step of the sum adds to an index, if that is all that it sees of the axes."""
        by_outer, by_tap = (index.linear_in(axis) for axis in (self.outer, self.tap))
        if not (by_outer and by_tap and {self.outer, self.tap}.isdisjoint(by_outer[0].free)):
            return None
        slope = exact_quotient(by_outer[0], as_index(self.step))
        return slope if slope and slope * self.spacing is by_tap[0] else None

    def at_place(self, value: Expr) -> Expr:
        def rule(node: Node) -> Node:
            if isinstance(node, Index) and (slope := self.slope(node)) and slope is not ZERO:
                return node + slope * (self.place - self.position)
            return node

        return rewrite(value, rule)


def windows_of(value: Expr, outer: Sequence[Axis], summed: Sequence[Axis]) -> list[Window]:
    """Those of a convolution's image. Places in a stride's gaps must be safe to compute too."""
    if any(isinstance(node, Checked | Indirect) for node in walk(value)):
        return []
    indices, found = find(Index, value), list[Window]()
    for index in (at for access in find(Load, value) for at in access.index):
        match [x for x in index.atoms if x in outer], [x for x in index.atoms if x in summed]:
            case [Axis() as axis], [Axis() as tap]:
                step, spacing = ((index.stride(x) or ZERO).constant or 0 for x in (axis, tap))
                window = Window(axis, tap, step, spacing)
                is_new = all(axis is not x.outer and tap is not x.tap for x in found)
                is_short = 0 < step <= _MOST_WINDOW_STEP and 0 < abs(spacing) <= _MOST_WINDOW_STEP
                if is_new and is_short and all(map(window.slope, indices)):
                    found.append(window)
    return found


def is_along(value: Expr, group: Group) -> bool:
    """Whether the value's widest load is contiguous along the group's last axis."""
    loads = sorted(find(Load, value), key=lambda x: -len(axes_of(x)))
    return bool(loads and loads[0].index) and loads[0].index[-1].stride(group.axes[-1]) is ONE
