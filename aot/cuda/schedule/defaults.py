"""The schedules that a kernel gets with no tuning, and the sizes that each is for.

Each function lists its choices in the order that a call tries them.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from aot.cuda.schedule import access
from aot.cuda.schedule.access import Addressings
from aot.cuda.schedule.base import MAX_WARPS, Schedule
from aot.cuda.schedule.folds import Columns, Rows, resident_rows
from aot.cuda.schedule.pointwise import Flat, Pairwise, Tiles
from aot.cuda.schedule.recurrence import recurrence_schedules
from aot.cuda.schedule.stacks import in_stacks
from aot.cuda.schedule.target import TARGET
from aot.cuda.schedule.words import in_words
from aot.ir.control.recurrence import recurrence_of
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Apply, Expr, at_least
from aot.ir.index import Axis, Index, place_in, points_in
from aot.ir.kernel import Kernel
from aot.ir.node import find
from aot.ir.ops import MATH_FUNCTIONS
from aot.ir.reduce import Scan

Choice = tuple[Schedule, Expr]
Choices = Iterator[Choice]

_FUNCTION_COSTS = {DType.float32: 16, DType.float64: 24}


def default_schedules(kernels: Addressings) -> Choices:
    """The last is right for every call."""
    kernel = kernels.dense
    if recurrence_of(kernel):
        return recurrence_schedules(kernel)
    # Each pass of a loop recomputes what it needs.
    cost = _cost(kernel) * max(len(kernel.passes) // 2, 1)
    thinning = 1 if cost < TARGET.costly else 2
    if cost >= TARGET.very_costly:
        choices = _plain(kernels)
    elif not kernel.inner:
        choices = _pointwise(kernels, thinning)
    elif access.runs_down_columns(kernel):
        choices = itertools.chain(_pairwise(kernel), _columns(kernels, thinning))
    else:
        choices = itertools.chain(_pairwise(kernel), _RowChoices(kernels, thinning).all())
    may_split = len(kernel.passes) <= TARGET.most_split_passes
    return (x for x in choices if may_split or not x[0].has("split"))


def _cost(kernel: Kernel) -> int:
    operations = find(Apply, kernel)
    return sum(_FUNCTION_COSTS[x.dtype] if x.op in MATH_FUNCTIONS else 1 for x in operations)


def between(size: Index, low: int, high: int) -> Expr:
    return at_least(size, low) & at_least(high, size)


def _few_long_rows(kernels: Addressings) -> Expr:
    """Whether a block for each row would leave much of a large GPU idle."""
    stores_rows = kernels.dense.passes[-1].stores
    most = TARGET.few_stored_rows if stores_rows else TARGET.few_reduced_rows
    return between(kernels.rows, 1, most) & at_least(kernels.length, TARGET.long_row + 1)


def _few_long_columns(kernels: Addressings) -> Expr:
    are_few = between(kernels.rows, 1, TARGET.few_columns)
    return are_few & at_least(kernels.length, TARGET.long_column)


def _plain(kernels: Addressings) -> Choices:
    if not kernels.dense.inner:
        yield Flat(wide=True), TRUE
    elif access.runs_down_columns(kernels.dense):
        yield Columns(8, 32, warps=8, wide=True, split=True), _few_long_columns(kernels)
        yield Columns(8, 32, warps=8, wide=True), TRUE
    else:
        yield Rows(1, 256, warps=8, wide=True, split=True), _few_long_rows(kernels)
        yield Rows(4, 64, resident=True), between(kernels.length, 1, 64)
        yield Rows(1, 256, warps=8, wide=True), TRUE


def _pointwise(kernels: Addressings, thinning: int) -> Choices:
    kernel = kernels.dense
    is_heavy = len(kernel.loads) >= TARGET.many_loads or thinning > 1
    scalar = Flat(
        fast=128 if len(kernel.loads) >= TARGET.very_many_loads else 256 if is_heavy else 512
    )
    if fastest := access.fastest_outer(kernel):
        if access.merges_collisions(kernel) or len(kernel.loads) >= TARGET.very_many_loads:
            yield scalar, TRUE
        else:
            yield from _words(kernel, scalar, thinning)
            yield from _stacks(kernels, thinning)
            yield from _transposes(kernels, fastest, thinning)
            yield from _stencils(kernels, fastest, thinning)
            yield from _runs(kernels, fastest, scalar, thinning)
    yield replace(scalar, wide=True), TRUE


def _streams(kernel: Kernel) -> list[access.Access]:
    return [x for x in access.accesses(kernel) if x.offset.free.issuperset(kernel.outer)]


def _vectors(kernel: Kernel, thinning: int) -> Flat:
    """Enough of them that each thread has 32 bytes on their way, and four elements."""
    fastest = access.fastest_outer(kernel)
    vector = access.vector_along(kernel, fastest)
    if fastest and access.has_wide_gaps(kernel, fastest, vector):
        vector = 1
    loaded = vector * sum(x.itemsize for x in _streams(kernel) if not x.is_store)
    repeats = next((n for n in (1, 2) if n * loaded >= 32 or thinning > 1), 4)
    return Flat(fast=128 * max(repeats, 4 // vector // thinning), vector=vector)


def _words(kernel: Kernel, scalar: Flat, thinning: int) -> Choices:
    if worded := in_words(kernel):
        yield replace(_vectors(worded[0], thinning), words=True, dense=True), TRUE
        yield replace(scalar, words=True, dense=True), TRUE


def _stacks(kernels: Addressings, thinning: int) -> Choices:
    if len(kernels.dense.loads) < TARGET.many_loads and in_stacks(kernels.dense):
        fills = at_least(kernels.rows, TARGET.many_results)
        vector = _vectors(kernels.dense, thinning).vector
        yield Flat(vector=vector, stacked=True, dense=True), fills


def _transposes(kernels: Addressings, fastest: Axis, thinning: int) -> Choices:
    """Where the fast axis is short, flat lanes waste nothing and the L1 cache transposes."""
    kernel = kernels.dense
    if not (crossing := access.crossing_axis(kernel)):
        return
    aligned, down, across = _vectors(kernel, thinning), crossing.extent, fastest.extent
    # A few narrow channels are cheaper to read again than to transpose.
    crossed = sum(x.itemsize for x in _streams(kernel) if x.is_contiguous_along(crossing))
    reread = (down.constant or access.VECTOR_BYTES) * crossed * aligned.vector
    if aligned.vector > 1 and reread <= access.VECTOR_BYTES:
        yield replace(aligned, dense=True), TRUE
    tile = Tiles(warps=4 * thinning, dense=len(kernel.outer) < len(kernels.strided.outer))
    yield replace(tile, slow=4, fast=256), between(down, 2, 6) & at_least(across, 128)
    yield replace(tile, slow=16, fast=64), between(down, 7, 16) & at_least(across, 40)
    if thinning == 1:
        slow, warps = (64, 4) if aligned.vector > 4 else (32, 8)
        largest = replace(tile, slow=slow, fast=128, warps=warps)
        yield largest, at_least(down, 17) & at_least(across, 80)
    yield replace(tile, slow=32, fast=64 // thinning), at_least(down, 17) & at_least(across, 40)
    strided = access.crossing_axis(kernels.strided), access.fastest_outer(kernels.strided)
    if tile.dense and strided[0] and strided[1]:
        both_long = at_least(strided[0].extent, 12) & at_least(strided[1].extent, 24)
        yield replace(tile, slow=32, fast=32, dense=False), both_long


def _stencils(kernels: Addressings, fastest: Axis, thinning: int) -> Choices:
    """Neighbouring rows in one block find each other's elements in the L1 cache."""
    kernel = kernels.dense
    if not access.crossing_axis(kernel) and (stencil := access.stencil_axis(kernel)):
        has_many_loads = len(kernel.loads) >= TARGET.many_loads
        # Their addresses take the time, and a vector has only one.
        if has_many_loads and (vectors := _vectors(kernel, thinning)).vector > 1:
            yield replace(vectors, dense=True), TRUE
        slow = 4 if has_many_loads else 8
        is_joined = fastest.extent is not kernels.strided.outer[-1].extent
        large = at_least(stencil.extent, 6) & at_least(fastest.extent, 96)
        yield Tiles(slow, 128, warps=4 * thinning, dense=is_joined), large


def _runs(kernels: Addressings, fastest: Axis, scalar: Flat, thinning: int) -> Choices:
    kernel, aligned = kernels.dense, _vectors(kernels.dense, thinning)
    if aligned.vector == 1:
        yield scalar, TRUE
        return
    # Vectors may run across the ends of rows if every stream does.
    streams, whole = _streams(kernel), place_in(kernel.outer)
    along = [x for x in streams if x.is_store or x.is_contiguous_along(fastest)]
    runs_across = all(x.offset is whole for x in along)
    peeled = replace(aligned, peeled=True, dense=True)
    if runs_across and len(kernel.outer) == 1:
        yield peeled, TRUE
    elif len(streams) > 3 and kernel is not kernels.strided:
        yield replace(aligned, dense=True), TRUE  # each stream's own strides would take time
    if not (runs_across and len(kernels.strided.outer) == 1):
        yield aligned, TRUE
    yield peeled if runs_across else scalar, TRUE


def _pairwise(kernel: Kernel) -> Choices:
    """Each thread reduces several results by itself, and uses a loaded value for many."""
    if not (axes := access.pairwise_axes(kernel)):
        return
    rows, columns, length, results = map(points_in, (*axes, kernel.inner, kernel.outer))
    fills = at_least(results, 1 << 17) | at_least(64, length)
    when = at_least(rows, 8) & at_least(columns, 32) & fills
    when &= between(length, 1, TARGET.most_pairwise_terms)
    if len(kernel.loads) >= TARGET.many_loads:
        yield Pairwise(32, 32, unroll=2, dense=True), when
    else:
        yield Pairwise(32, 32, unroll=2, dense=True), when & at_least(64, columns)
        yield Pairwise(32, 32, unroll=4, dense=True), when


@dataclass(frozen=True)
class _RowChoices:
    kernels: Addressings
    thinning: int

    @property
    def _is_dense(self) -> bool:
        """Whether contiguous arrays give longer rows, which is worth a condition."""
        return len(self.kernels.dense.inner) < len(self.kernels.strided.inner)

    @property
    def _kernel(self) -> Kernel:
        return self.kernels.dense if self._is_dense else self.kernels.strided

    @property
    def _vector(self) -> int:
        return access.vector_along(self._kernel, self._kernel.inner[-1])

    @property
    def _rereads(self) -> bool:
        return len(self._kernel.passes) > 1

    @property
    def _stores_rows(self) -> bool:
        return bool(self._kernel.passes[-1].stores)

    @property
    def _per_thread(self) -> int:
        """The points of a resident row that a thread takes."""
        stored = [store.buffer for store in self._kernel.passes[-1].stores]
        has_halves = len({*stored}) < len(stored)
        return 16 if has_halves else 32 // self.thinning

    @property
    def _short_shapes(self) -> list[tuple[int, int, int]]:
        return [*TARGET.short_rows, *[TARGET.short_narrow_rows] * (self._vector > 4)]

    def all(self) -> Choices:
        length, few, forms = self.kernels.length, _few_long_rows(self.kernels), self._forms()
        if not (self._stores_rows or access.reads_own_rows(self._kernel)):
            # What it reads comes from the cache in any order, so a thread may walk a row by itself.
            short = between(length, 1, 64) & at_least(self.kernels.rows, 1 << 15)
            unroll = 8 if len(self._kernel.inner) > 1 else 2
            yield Columns(1, 256, warps=8, unroll=unroll, dense=True), short
        splits_any_row = forms[-1].vector == 1 and not self._is_dense
        for form in forms[-1:] if forms[-1].peeled else forms:
            yield replace(self._looped(form, 8), split=True), few
        for form in forms[:-1]:
            yield from self._by_length(form, 1 if length.constant else 17, closely=True)
        yield from self._short_rows(with_vectors=len(forms) == 1)
        longest_short = self._short_shapes[-1][0]
        yield from self._by_length(forms[-1], longest_short + 1, closely=len(forms) == 1)
        if (self._is_dense or not self._rereads) and not splits_any_row:
            yield Rows(1, 1024 // self.thinning, warps=8, wide=True, split=True), few
        yield Rows(4, 32, unroll=4 // self.thinning, wide=True), TRUE

    def _forms(self) -> list[Rows]:
        """How vectors lie in a row. The last form takes rows of any alignment."""
        kernel, vector, dense = self._kernel, self._vector, self._is_dense
        peels = vector > 1 and access.can_peel(kernel)
        general = Rows(vector=vector if peels else 1, peeled=peels, dense=dense)
        # Peeling serves aligned rows too, but has its costs: what all rows share is loaded element
        # by element, and short work for each byte no longer hides behind memory.
        along = [x for x in access.accesses(kernel) if x.is_contiguous_along(kernel.inner[-1])]
        shares = any(not x.offset.free.issuperset(kernel.outer) for x in along)
        scans_wide = any(x.dtype is DType.float64 for y in find(Scan, kernel) for x in y.operands)
        is_busy = scans_wide or (vector > 4 and self._stores_rows)
        if vector > 1 and (shares or len(kernel.inner) > 1 or is_busy):
            return [Rows(vector=vector, dense=dense), general]
        return [general]

    def _short_rows(self, with_vectors: bool) -> Choices:
        length, dense = self.kernels.length, self._is_dense
        if with_vectors and self._vector > 1 and self.thinning == 1:
            for shortest, longest in ((1, 16), (17, 64), (65, 128)):
                shape = resident_rows(longest, self._vector, self._per_thread)
                yield replace(shape, dense=dense), between(length, shortest, longest)
        for longest, slow, threads in self._short_shapes:
            shape = Rows(slow, threads, unroll=longest // threads, resident=True, dense=dense)
            yield shape, between(length, 1, longest)

    def _by_length(self, form: Rows, shortest: int, closely: bool) -> Choices:
        length = self.kernels.length
        for longest in self._resident_lengths(form, closely):
            shape = resident_rows(longest, form.vector, self._per_thread)
            if shortest <= longest and shape.warps <= MAX_WARPS:
                shape = replace(shape, peeled=form.peeled, dense=form.dense)
                yield shape, between(length, shortest, longest)
                shortest = longest + 1
        if self._stores_rows and self._rereads:
            # The second pass finds the row in the cache only if few rows are open at once.
            warps = (16 if self._vector > 4 else 32) // (
                2 if _cost(self._kernel) >= TARGET.busy else 1
            )
            if shortest <= 16384:
                yield self._looped(form, 8), between(length, shortest, 16384)
            yield self._looped(form, warps), at_least(length, 16385)
            return
        if shortest <= 4096:
            # A warp for each row, if that fills the GPU or takes few steps.
            enough = at_least(self.kernels.rows, 8192) | at_least(1024, length)
            by_warps = replace(self._looped(form, 4), slow=4, fast=32)
            yield by_warps, between(length, shortest, 4096) & enough
        yield self._looped(form, 8), at_least(length, shortest)

    def _resident_lengths(self, form: Rows, closely: bool) -> list[int]:
        close = sorted([*TARGET.close_lengths, *[TARGET.narrow_length] * (form.vector == 8)])
        if known := self.kernels.length.constant:  # one schedule is enough, so it may as well fit
            lengths = [min((x for x in (16, 32, *close) if x >= known), default=known)]
        elif closely and self._rereads and self.thinning == 1:
            lengths = close
        else:
            lengths = [*TARGET.far_lengths, *[512] * (not self._rereads)]
        if self._stores_rows:
            most = 16384 if self._vector > 4 else 32768
        else:
            most = 4096 if self._rereads else 512
        return sorted(x for x in lengths if x <= most)

    def _looped(self, form: Rows, warps: int) -> Rows:
        fast = 32 * warps * (4 if form.vector == 1 else 1)
        return replace(form, fast=fast, warps=warps, unroll=4 // self.thinning)


def _columns(kernels: Addressings, thinning: int) -> Choices:
    kernel, columns, length = kernels.dense, kernels.rows, kernels.length
    dense = len(kernel.inner) < len(kernels.strided.inner)
    tile = Columns(8, 32, warps=8, unroll=4 // thinning, dense=dense)
    deeper = replace(tile, unroll=2 * tile.unroll)
    vector = access.vector_along(kernel, access.fastest_outer(kernel))
    plenty = at_least(columns, TARGET.many_columns) | at_least(16, length)
    few, full = _few_long_columns(kernels), at_least(columns, 24 * vector)
    yield replace(deeper, slow=64, fast=4, split=True), few & at_least(12, columns)
    if any(x.is_contiguous_along(kernel.inner[-1]) for x in _streams(kernel) if not x.is_store):
        # Some operands lie across the others, so both sides of a tile must be long.
        square = replace(tile, slow=64, fast=64 // thinning, unroll=1)
        yield replace(square, split=True), few & at_least(columns, 48)
        yield square, at_least(columns, TARGET.few_columns) & at_least(length, 48)
        vector = 1
    if vector > 1 and len(kernel.passes) > 1:  # a small block finds its columns in the cache again
        yield replace(deeper, slow=2, vector=vector, warps=2), plenty & at_least(length, 9)
    if vector > 1:
        yield replace(tile, slow=1, fast=256, vector=vector), plenty
        shared = replace(tile if vector > 4 else deeper, vector=vector, split=True)
        yield shared, few & full & at_least(columns * length, 1 << 24)
    yield replace(deeper, slow=1, fast=256), plenty
    yield replace(tile, split=True), few
    if find(Scan, kernel):  # across threads, a scan takes many exchanges
        yield replace(tile, slow=1, warps=1, unroll=8 * tile.unroll), at_least(columns, 1 << 14)
    if vector > 1:
        fast, warps = (16, 8) if vector > 4 else (8, 4)
        yield replace(tile, slow=16, fast=fast, vector=vector, warps=warps), full
    general = replace(tile, dense=False, wide=True)
    if dense:
        yield replace(general, split=True), few
    yield general, TRUE
