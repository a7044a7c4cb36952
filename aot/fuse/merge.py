"""Joining kernels that walk the same rows, so that values pass between them in registers."""

from collections.abc import Iterator, Sequence

from aot.fuse.hazards import depends, is_safe_in_place
from aot.fuse.products.sides import product_of
from aot.ir.control.recurrence import is_one_loop, recurrence_of
from aot.ir.expr import TRUE, Expr, Load
from aot.ir.index import Axis, Index, axes_of
from aot.ir.kernel import Kernel, Step
from aot.ir.node import Node, find, replace, walk
from aot.ir.reduce import Contract, Fold, Scan
from aot.ir.tensor import Role
from aot.passes.reindex import rename

# These keep the search, and the code of any one kernel, linear in the size of the program.
_LOOK_BACK = 24
_MOST_PASSES = 6
_MOST_STORES = 16
_MOST_NODES = 4000


def merge_kernels(steps: Sequence[Step]) -> list[Step]:
    last_read = {buffer: at for at, step in enumerate(steps) for buffer in step.reads}
    done: list[Step] = []
    for now, step in enumerate(steps):
        done.append(step)
        at: int | None = len(done) - 1
        while at is not None and (at := _merge_backwards(done, at)) is not None:
            needed = {x for later in done[at + 1 :] for x in later.reads}
            merged = done[at]
            assert isinstance(merged, Kernel)
            live = tuple(
                store
                for store in merged.stores
                if store.buffer.role is not Role.TEMPORARY
                or store.buffer in needed
                or last_read.get(store.buffer, -1) > now
            )
            done[at] = Kernel(merged.outer, live)
    return _without_dead_steps(done)


def _without_dead_steps(steps: list[Step]) -> list[Step]:
    read = {buffer for step in steps for buffer in step.reads}
    return [s for s in steps if any(x.role is not Role.TEMPORARY or x in read for x in s.writes)]


def _merge_backwards(steps: list[Step], at: int) -> int | None:
    """Merge one step into an earlier one, in place. Returns where the merged kernel now is."""
    second = steps[at]
    if not isinstance(second, Kernel):
        return None
    for earlier in reversed(range(max(0, at - _LOOK_BACK), at)):
        first = steps[earlier]
        if not isinstance(first, Kernel) or {*first.reads, *first.writes}.isdisjoint(second.reads):
            continue
        before: list[Step] = []
        after: list[Step] = []
        for between in steps[earlier + 1 : at]:
            waits = any(depends(between, other) for other in (first, *after))
            (after if waits else before).append(between)
        if not any(depends(second, other) for other in after) and (
            merged := _merged(first, second)
        ):
            steps[earlier : at + 1] = [*before, merged, *after]
            return earlier + len(before)
    return None


def _merged(first: Kernel, second: Kernel) -> Kernel | None:
    if not set(first.writes).isdisjoint(second.writes):
        return None
    if len(first.stores) + len(second.stores) > _MOST_STORES:
        return None
    for shared in _shared_outer_axes(first, second):
        a, b = _over(first, list(shared)), _over(second, list(shared.values()))
        if not (a and b) or (a.inner and b.inner and a.inner != b.inner):
            continue
        # Only a fold justifies an inner domain: otherwise one side is a broadcast of the other.
        if (a.inner or b.inner) and not (first.inner or second.inner):
            continue
        if (merged := forwarded(a, b)) and _is_acceptable(merged):
            # A product must keep the shape that its schedules need.
            is_product = any(find(Contract, x) and product_of(x) for x in (first, second))
            if not is_product or product_of(merged):
                return merged
    return None


def _shared_outer_axes(first: Kernel, second: Kernel) -> Iterator[dict[Axis, Axis]]:
    """Ways to pair outer axes, suggested by the places where both touch one buffer."""
    seen = []
    for earlier in first.accesses:
        for access in second.loads:
            if access.tensor is earlier.tensor:
                pairs = dict(_paired_axes(earlier.index, access.index))
                shared = {x: pairs[x] for x in first.outer if pairs.get(x) in second.outer}
                if len(set(shared.values())) == len(shared) and shared not in seen:
                    seen.append(shared)
                    yield shared


def _paired_axes(left: Sequence[Index], right: Sequence[Index]) -> Iterator[tuple[Axis, Axis]]:
    for one, other in zip(left, right, strict=True):
        for a in axes_of(one):
            for b in axes_of(other):
                if a.extent is b.extent and one.stride(a) is other.stride(b) is not None:
                    yield a, b


def _over(kernel: Kernel, outer: list[Axis]) -> Kernel | None:
    """The kernel with this outer domain. Its other outer axes become the inner one."""
    rest = [axis for axis in kernel.outer if axis not in outer]
    return None if rest and kernel.inner else rename(kernel, outer, rest or kernel.inner)


def forwarded(first: Kernel, second: Kernel) -> Kernel | None:
    """Both in one, if the second reads of the first's stores only what was just computed."""
    written = set(first.writes)
    values: dict[tuple[Node, tuple[Index, ...]], Expr] = {
        (store.buffer, store.index): store.value
        for store in first.stores
        if store.mask is TRUE and first.writes_once(store)
        # In the second, an index that is read from a rewritten buffer names another element.
        if written.isdisjoint(x.tensor for x in find(Load, *store.index))
    }
    if any(x.tensor in written and (x.tensor, x.index) not in values for x in second.loads):
        return None
    joined = replace(
        second, {x: values[x.tensor, x.index] for x in second.loads if x.tensor in written}
    )
    return Kernel(first.outer, first.stores + joined.stores)


def _is_acceptable(kernel: Kernel) -> bool:
    return (
        is_safe_in_place(kernel)
        and (not recurrence_of(kernel) or is_one_loop(kernel))
        and len(kernel.passes) <= _MOST_PASSES
        and len(walk(kernel)) <= _MOST_NODES
        and not any(find(Scan, *fold.operands) for fold in find(Fold, kernel))
        # Rows go to different threads, also where the fold that made them rows is no longer read.
        and (not kernel.inner or kernel.writes_once(*kernel.stores))
    )
