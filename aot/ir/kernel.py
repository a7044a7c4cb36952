"""Kernels: what fusion makes and the back ends take.

A kernel is an outer domain, whose points are independent, and passes over one inner domain at each
point. Its loads are all from buffers. A reduce in it depends on no inner axis, and no fold holds a
scan.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aot.ir.control.steps import Control, Repetition
from aot.ir.expr import TRUE, Expr, Load, apply, cast
from aot.ir.index import ONE, ZERO, Axis, Index, axes_of, points_in
from aot.ir.launch import TritonLaunch
from aot.ir.node import Node, find, substitute, walk
from aot.ir.ops import Op
from aot.ir.reduce import Fold, Reduce, SegmentSums, renamed_axes
from aot.ir.sort import Sorting
from aot.ir.tensor import Buffer, Interface, Role


class Store(Node):
    """Writes (or with `combine`, merges) a value wherever the mask holds.

    It runs at each point of the kernel's outer domain and of its own inner axes.
    """

    buffer: Buffer
    axes: tuple[Axis, ...]
    index: tuple[Index, ...]
    value: Expr
    mask: Expr
    combine: Op | None
    # The axes over which it is known to be one-to-one.
    parallel: tuple[Axis, ...] = ()

    @classmethod
    def build(cls, *fields: Any) -> Node:
        """The parts that an axis is split into take its place among the parallel ones."""
        parallel = (tuple(axes_of(*axes)) for axes in fields[6:])
        return cls(fields[0], renamed_axes(fields[1]), *fields[2:6], *parallel)

    @property
    def tensor(self) -> Buffer:
        """As a load calls it."""
        return self.buffer

    def is_parallel(self, axis: Axis) -> bool:
        """Whether two points that differ along the axis are known never to write one element."""
        return axis in self.parallel or axis.extent is ONE


def filling(
    buffer: Buffer, axes: tuple[Axis, ...], index: tuple[Index, ...], value: Expr, mask: Expr = TRUE
) -> Store:
    """A store into a buffer that has one element for each point of the index's axes."""
    return Store(buffer, axes, index, value, mask, None, tuple(axes_of(*index)))


def combined(op: Op, old: Expr, value: Expr) -> Expr:
    """What a store that combines leaves in memory."""
    wide = value.dtype.widened
    return cast(apply(op, cast(old, wide), cast(value, wide)), value.dtype)


@dataclass(frozen=True)
class Pass:
    """One loop nest over inner axes. At each point, every load comes before every store."""

    axes: tuple[Axis, ...]
    reductions: tuple[Reduce, ...]
    stores: tuple[Store, ...]


class Kernel(Node):
    outer: tuple[Axis, ...]
    stores: tuple[Store, ...]

    @classmethod
    def build(cls, *fields: Any) -> Node:
        return cls(renamed_axes(fields[0]), fields[1])

    @functools.cached_property
    def inner(self) -> tuple[Axis, ...]:
        """The axes of every fold, and of every store that has any."""
        loops: list[Store | Fold] = [*self.stores, *find(Fold, self)]
        return next((loop.axes for loop in loops if loop.axes), ())

    @property
    def most_inner_points(self) -> Index:
        """The inner domain's size. Where it depends on an outer axis, the first is the largest."""
        first = dict.fromkeys(self.outer, ZERO)
        return substitute(points_in(self.inner), first)

    @functools.cached_property
    def passes(self) -> tuple[Pass, ...]:
        """The loops in order. Stores follow all reductions, so a row may be written in place."""
        depth: dict[Node, int] = {}
        levels: dict[int, list[Reduce]] = {}
        for node in walk(self):
            depth[node] = max((depth[child] for child in node.children), default=0)
            if isinstance(node, Reduce):
                depth[node] += 1
                levels.setdefault(depth[node], []).append(node)
        passes = [Pass(self.inner, tuple(levels[level]), ()) for level in sorted(levels)]
        if stores := tuple(store for store in self.stores if store.axes):
            passes.append(Pass(self.inner, (), stores))
        return tuple(passes)

    @property
    def outer_stores(self) -> tuple[Store, ...]:
        """The stores that run once at each outer point, after the passes."""
        return tuple(store for store in self.stores if not store.axes)

    def is_parallel(self, axis: Axis) -> bool:
        """Whether the values of an outer axis may run at once."""
        return all(store.is_parallel(axis) for store in self.stores)

    def writes_once(self, *stores: Store) -> bool:
        """Whether each of the stores overwrites, at each point, an element of that point's own."""
        return all(
            store.combine is None and all(map(store.is_parallel, (*self.outer, *store.axes)))
            for store in stores
        )

    @functools.cached_property
    def loads(self) -> list[Load]:
        return find(Load, self)

    @property
    def accesses(self) -> list[Load | Store]:
        return [*self.stores, *self.loads]

    @functools.cached_property
    def reads(self) -> list[Buffer]:
        tensors = dict.fromkeys(load.tensor for load in self.loads)
        return [tensor for tensor in tensors if isinstance(tensor, Buffer)]

    @functools.cached_property
    def writes(self) -> list[Buffer]:
        return list(dict.fromkeys(store.buffer for store in self.stores))


def with_buffers(kernel: Kernel, new: Mapping[Buffer, Buffer]) -> Kernel:
    """The same kernel on other memory."""
    rebuilt: dict[Any, Node] = dict(new.items())
    for node in walk(kernel):
        rebuilt[node] = node.with_fields(rebuilt)
    result = rebuilt[kernel]
    assert isinstance(result, Kernel)
    return result


@dataclass(frozen=True)
class ExternalCall:
    callee: str | TritonLaunch | Sorting | SegmentSums | Repetition
    operands: tuple[Buffer | Expr, ...]
    writes: tuple[Buffer, ...]

    @property
    def reads(self) -> list[Buffer]:
        tensors = [x.tensor if isinstance(x, Load) else x for x in self.operands]
        return [tensor for tensor in tensors if isinstance(tensor, Buffer)]


Step = Kernel | ExternalCall | Control


@dataclass(frozen=True)
class Chain:
    """Steps of a plan that may run a few rows at a time, so that a product is never stored whole.

    Running them one by one is always right too.
    """

    # The first one's place in the plan. The others follow it.
    start: int
    rows: tuple[Axis, ...]
    # The steps again, with the rows as their first outer axes. The first is a product, whose last
    # outer axis is its columns.
    kernels: tuple[Kernel, ...]
    # The temporaries that no other step uses. Each row has a part of them that it alone touches.
    private: frozenset[Buffer]

    @property
    def positions(self) -> range:
        return range(self.start, self.start + len(self.kernels))


@dataclass(frozen=True)
class Plan:
    """A program as steps that run in order. Here a load sees the buffer's latest contents."""

    interface: Interface
    steps: tuple[Step, ...]
    # How many trailing dimensions of each of the interface's arrays the steps take to be
    # contiguous, counting a `...` as three. The runtime repacks an array that is not.
    dense_ranks: Mapping[Buffer, int]
    # Pairs (written, argument) for which a call may pass the very same array.
    may_alias: frozenset[tuple[Buffer, Buffer]]
    chains: tuple[Chain, ...] = ()

    def may_overlap(self, written: Buffer, other: Buffer) -> bool:
        return written is other or not self.may_alias.isdisjoint(
            [(written, other), (other, written)]
        )

    @property
    def temporaries(self) -> list[Buffer]:
        """They are contiguous. A back end finds them room once it has scheduled the steps."""
        used = (buffer for step in self.steps for buffer in (*step.reads, *step.writes))
        return [buffer for buffer in dict.fromkeys(used) if buffer.role is Role.TEMPORARY]

    @property
    def kernel_count(self) -> int:
        return sum(not isinstance(step, Control) for step in self.steps)
