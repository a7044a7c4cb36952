"""A kernel's loops, as a C++ function that runs a range of its tasks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from aot.cpu.access import Memory
from aot.cpu.body import Body, Step, element_type
from aot.cpu.folds import Folds, lowered_results, merged_value
from aot.cpu.lower import lower_kernel
from aot.cpu.schedule import Axes, choose_width
from aot.cpu.staging import stage_tiles
from aot.cpu.stretches import straighten_loads, unmasked_stretches
from aot.cpu.tiers import Tier
from aot.emit.cxx import FrameLayout
from aot.emit.writer import Writer
from aot.ir.expr import FALSE, TRUE, Expr, NonNegative, Parameter, Tensor
from aot.ir.index import ZERO, Axis, Index, Symbol, axes_of, ceil_divide, minimum, product
from aot.ir.kernel import Kernel, Store
from aot.ir.node import Node, find
from aot.ir.reduce import Fold


class Nest:
    """What every loop order shares. A task is one block of each of the axes in `grid`."""

    def __init__(self, kernel: Kernel, axes: Axes, tier: Tier, thorough: bool) -> None:
        self.axes = axes
        self.tier = tier
        self.buffers = list(dict.fromkeys((*kernel.reads, *kernel.writes)))
        self._symbols = find(Symbol, kernel)
        self._given = find(Parameter, kernel)
        staged, self.tiles = stage_tiles(kernel, axes)
        if thorough and axes.vector:
            staged = straighten_loads(staged, axes.vector)
        self.kernel = lower_kernel(staged, axes.vector, tier)
        self.width = choose_width(self.kernel, axes, tier, thorough)
        self.out = Writer()
        self.body = Body(self.out, self.width.lanes, self.width.lane_bytes, axes.vector)
        self.folds = Folds(self.body, tier)
        self.pointers: dict[Tensor, str] = {x: f"p{at}" for at, x in enumerate(self.buffers)}
        self.padded: set[Tensor] = set()
        self.memory = Memory(self.body, self.pointers, self.padded)
        self._merges: dict[Store, str] = {}

    def grid(self) -> dict[Axis, int]:
        """The axes that tasks divide, slowest first, each with the length of its blocks."""
        raise NotImplementedError

    def allocate(self) -> None:
        """Declare what one thread keeps from task to task."""

    def task(self) -> None:
        raise NotImplementedError

    @property
    def task_count(self) -> Index:
        return product(ceil_divide(axis.extent, block) for axis, block in self.grid().items())

    def function_body(self, frame: FrameLayout) -> str:
        body, out, grid = self.body, self.out, self.grid()
        with out.block("(const Frame& frame, int64_t begin, int64_t end)"):
            self._declare(frame)
            self.allocate()
            body.hoist([axis.extent for axis in self.kernel.outer])
            counts = [body.scalar(ceil_divide(axis.extent, block)) for axis, block in grid.items()]
            out.line(f"Odometer<{len(counts) or 1}> tasks{{{{{', '.join(counts) or 1}}}}};")
            out.line("tasks.start(begin);")
            places = [f"tasks.at[{dim}]" for dim in range(len(counts) or 1)]
            # The last dimension is a plain loop, so that addresses advance by additions.
            with body.block("for (; begin < end; tasks.next_run())"):
                first, extent = places[-1], f"tasks.extent[{len(places) - 1}]"
                out.line(f"const int64_t run_end = minimum({extent}, {first} + end - begin);")
                out.line(f"begin += run_end - {first};")
                with body.block(f"for (int64_t task = {first}; task < run_end; ++task)"):
                    for place, (axis, block) in zip(
                        [*places[:-1], "task"], grid.items(), strict=False
                    ):
                        if axis in (self.axes.vector, self.axes.tile):
                            self.declare_block(axis, f"{place} * {block}", block)
                        else:
                            out.line(f"const int64_t {axis.name} = {place};")
                            body.bind(axis, axis.name)
                    self.task()
            out.line("return faults;")
        return out.text()

    def _declare(self, frame: FrameLayout) -> None:
        body, out, kernel = self.body, self.out, self.kernel
        combiners = dict.fromkeys(fold.combiner for fold in find(Fold, kernel))
        merging = [store for store in kernel.stores if store.combine]
        values = [x for combiner in combiners for x in lowered_results(combiner, self.tier)]
        values += [merged_value(store, self.tier)[-1] for store in merging]
        body.declare_types([x.dtype for x in find(Expr, kernel, *values)])
        for at, symbol in enumerate(self._symbols):
            out.line(f"const int64_t n{at} = {frame.index(symbol + 0)};")
            body.bind(symbol, f"n{at}")
        for at, real in enumerate(self._given):
            out.line(f"const F64 real{at} = splat<F64>({frame.real(real)});")
            body.bind(real, f"real{at}")
        for buffer in self.buffers:
            pointer = f"static_cast<{element_type(buffer.dtype)}*>({frame.pointer(buffer)})"
            out.line(f"auto* const {self.pointers[buffer]} = {pointer};")
        out.line("uint32_t faults = 0;")
        for combiner in combiners:
            self.folds.define_combiner(combiner)
        self._merges = {store: self.folds.define_merge(store) for store in merging}

    def declare_block(self, axis: Axis, start: str, length: int | None) -> None:
        """Declare `<axis>_begin` and `<axis>_end`."""
        extent, name = self.body.scalar(axis.extent), axis.name
        end = f"minimum({name}_begin + {length}, {extent})" if length else extent
        self.out.line(f"int64_t {name}_begin = {start}, {name}_end = {end};")

    @contextmanager
    def loops(self, axes: Sequence[Axis]) -> Iterator[None]:
        with ExitStack() as stack:
            for axis in axes:
                stack.enter_context(self.loop(axis, "0", self.body.scalar(axis.extent)))
            yield

    @contextmanager
    def loop(self, axis: Axis, begin: str = "", end: str = "") -> Iterator[None]:
        """A scalar loop, by default over the axis's block."""
        name = axis.name
        begin, end = begin or f"{name}_begin", end or f"{name}_end"
        with self.body.block(f"for (int64_t {name} = {begin}; {name} < {end}; ++{name})"):
            self.body.bind(axis, name)
            yield

    @contextmanager
    def blocks(self, axis: Axis, length: int) -> Iterator[None]:
        extent, at = self.body.scalar(axis.extent), f"{axis.name}_block"
        with self.body.block(f"for (int64_t {at} = 0; {at} < {extent}; {at} += {length})"):
            self.declare_block(axis, at, length)
            yield

    def vector_loop(self, roots: Sequence[Node], step: Callable[[], None], copies: int = 0) -> None:
        """Run one body over the vector axis's block: in whole vectors, and masked at the edges."""
        assert self.axes.vector
        axis, body, lanes = self.axes.vector, self.body, self.width.lanes
        name, copies = axis.name, copies or self.width.copies
        span = copies * lanes

        def whole_vectors(known: Sequence[NonNegative]) -> None:
            # Each condition is tested at whichever end of the span it would fail first.
            margins = [
                x.index + minimum((x.index.stride(axis) or ZERO) * (span - 1), 0) for x in known
            ]
            tests = [f"{name} + {span} <= {name}_end", *(f"{body.scalar(x)} >= 0" for x in margins)]
            whole = Step(copies, alternate=self.width.alternate, assumed=frozenset(known))
            with body.block(f"for (; {' && '.join(tests)}; {name} += {span})", whole):
                for condition in known:
                    body.bind(condition, body.name(TRUE))
                    body.bind(~condition, body.name(FALSE))
                step()

        with body.block():
            self.out.line(f"int64_t {name} = {name}_begin;")
            body.bind(axis, name)
            stretches = self._stretches(roots, axis)
            if not stretches:
                whole_vectors(())
                if axis.extent.constant is not None and axis.extent.constant % span == 0:
                    return
            with body.block(f"for (; {name} < {name}_end; {name} += {lanes})", Step(tail=True)):
                for bounds in stretches:
                    whole_vectors(bounds)
                if stretches:
                    self.out.line(f"if ({name} == {name}_end) break;")
                self.out.line(f"const int count = minimum({name}_end - {name}, {lanes});")
                self.out.line("[[maybe_unused]] const Mask active = first_lanes<Mask>(count);")
                step()

    def _stretches(self, roots: Sequence[Node], axis: Axis) -> list[tuple[NonNegative, ...]]:
        """With only those bounds that can be tested here."""
        if self.width.alternate:  # a kept row is in the order of its steps, the same in every pass
            return []
        testable = (
            tuple(x for x in bounds if all(map(self.body.is_known, axes_of(x))))
            for bounds in unmasked_stretches(roots, axis)
        )
        return list(dict.fromkeys(filter(None, testable)))

    @contextmanager
    def if_inner_points(self, roots: Sequence[Node]) -> Iterator[None]:
        """Guards a pass, since what is hoisted out of an empty loop may not be safe to load."""
        extents = [f"{self.body.scalar(axis.extent)} > 0" for axis in self.kernel.inner]
        with self.body.block(f"if ({' && '.join(extents)})"):
            self.hoist(roots, *self.kernel.inner)
            yield

    def hoist(self, roots: Sequence[Node], *loops: Axis) -> None:
        self.body.hoist([child for root in roots for child in root.children], *loops)

    def store(self, stores: Sequence[Store]) -> None:
        self.memory.store(stores, self._merges)
