"""Any loop, as a call whose body is planned by itself and then run again and again."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from aot.fuse.stages import without_copies
from aot.ir.control.loop import ENDLESS, Loop, LoopResult, broadcast_load
from aot.ir.control.steps import Again, Assignments, Repeat, Repetition, Test, alternating
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, Cast, Load, Tensor, const, index_value, load, select
from aot.ir.index import ONE, ZERO, Indirect, Quotient, as_index, is_nonnegative
from aot.ir.kernel import ExternalCall, Kernel, Step, with_buffers
from aot.ir.node import N, Node, find, postorder, rewrite
from aot.ir.ops import Op
from aot.ir.reduce import Component, Reduce, elementary
from aot.ir.tensor import (
    Buffer,
    Call,
    Computed,
    Returned,
    Role,
    Scattered,
    compute,
    inputs_of,
    make_axes,
    positions,
    sources_of,
    temporary,
)

# The step's number is in memory, so that no choice of kernel or workspace depends on it.
_COUNTER = Buffer(DType.int64, (), "counter", Role.ARGUMENT, None)


def over_kernels(
    loop: Loop, results: Sequence[LoopResult], outside: Collection[Tensor]
) -> list[Tensor]:
    parts = _Parts(loop, outside)
    homes = parts.build([result.position for result in results])
    call = Call(parts.repetition(), tuple(parts.operands))
    forms = tuple(Tensor(x.dtype, x.shape) for x in parts.outputs)
    return [Returned(x.dtype, x.shape, call, forms, parts.outputs.index(x)) for x in homes]


def _buffer(like: Tensor, name: str, role: Role) -> Buffer:
    return Buffer(like.dtype, like.shape, name, role, None)


def _as_result(buffer: Buffer) -> Buffer:
    """A buffer is known by its name. A part that fills it afresh takes it for a result."""
    return _buffer(buffer, buffer.name, Role.RESULT)


def _whole(tensor: Tensor) -> Computed:
    return compute(tensor.shape, lambda index: load(tensor, index))


class _Parts:
    """Each part sees what is outside it, the state included, as its arguments."""

    def __init__(self, loop: Loop, outside: Collection[Tensor]) -> None:
        self._loop, self._outside = loop, outside
        self.operands: dict[Tensor, Buffer] = {}
        self.outputs: list[Buffer] = []
        self._start: dict[Buffer, Tensor] = {}
        self._test: dict[Buffer, Tensor] = {}
        self._body: dict[Buffer, Tensor] = {}
        self._finish: dict[Buffer, Tensor] = {}
        self._swaps: list[tuple[Buffer, Buffer]] = []
        self._taken = load(_COUNTER, ())
        # A count that an outer loop's step gives is not known to the host, and so is tested.
        self._count = ENDLESS if find(Load, loop.count) else loop.count
        taken = ZERO if loop.count is ONE else as_index(Indirect(self._taken, self._count))
        self._position = loop.count - 1 - taken if loop.is_reversed else taken
        self._new: dict[Node, Any] = {loop.step: self._position}
        self._new |= {x: _buffer(x, f"state{at}", Role.ARGUMENT) for at, x in enumerate(loop.state)}

    def build(self, wanted: Sequence[int]) -> list[Buffer]:
        """Returns the output that holds each of the wanted results."""
        loop, size = self._loop, len(self._loop.state)
        homes = {at: self._stack(loop.outputs[at - size]) for at in wanted if at >= size}
        needed = [(*loop.state, *loop.outputs)[at] for at in wanted]
        reached = postorder([*needed, *filter(None, [loop.condition])], self._inputs)
        read = {x for tensor in reached for x in inputs_of(tensor)}.union(loop.body)
        carried = [at for at, state in enumerate(loop.state) if state in reached]
        while carried:
            at = carried.pop(0)
            if pair := self._two_levels(at, carried):
                carried = [x for x in carried if x not in pair]
                self._leapfrog(*pair)
                homes |= {x: self._final(x) for x in pair if x in wanted}
            elif home := self._carry(at, loop.state[at] in read, at in wanted):
                homes[at] = home
        proceeds = load(_any(self._closed(loop.condition)), ()) if loop.condition else TRUE
        if self._count is not loop.count:
            proceeds &= self._taken < index_value(self._closed(loop.count))
        if proceeds is not TRUE:
            flag = compute((), lambda _: proceeds)
            self._test[_buffer(flag, "proceeds", Role.RESULT)] = flag
        if _COUNTER in postorder([*self._body.values(), *self._test.values()], inputs_of):
            self._start[_as_result(_COUNTER)] = compute((), lambda _: const(0, DType.int64))
            spare = _buffer(_COUNTER, "next counter", Role.RESULT)
            self._body[spare] = compute((), lambda _: self._taken + 1)
            self._swaps.append((_COUNTER, spare))
        return [homes[at] for at in wanted]

    def repetition(self) -> Repetition:
        start, test, body, finish = (
            tuple(part.items()) for part in (self._start, self._test, self._body, self._finish)
        )
        names = tuple(self.operands.values()), tuple(self.outputs)
        return Repetition(self._count, *names, start, test, body, tuple(self._swaps), finish)

    def _inputs(self, tensor: Tensor) -> Sequence[Tensor]:
        """A state's input is its value from the step before."""
        if tensor in self._loop.state:
            return [self._loop.next[self._loop.state.index(tensor)]]
        return () if tensor in self._outside else inputs_of(tensor)

    def _stack(self, output: Tensor) -> Buffer:
        shape, axes = (self._loop.count, *output.shape), make_axes("i", output.shape)
        home = Buffer(output.dtype, shape, f"stack{len(self.outputs)}", Role.ARGUMENT, None)
        index, value = (
            (self._position, *positions(axes)),
            load(self._closed(output), positions(axes)),
        )
        self._body[home] = Scattered(home.dtype, shape, home, axes, index, value, TRUE, None, axes)
        self.outputs.append(home)
        return home

    def _carry(self, at: int, is_read: bool, is_wanted: bool) -> Buffer | None:
        """Updates a state in place if it can, else by swapping. Returns its final home, if any."""
        loop = self._loop
        state, following = self._new[loop.state[at]], self._closed(loop.next[at])
        if loop.condition and loop.condition.shape:
            following, is_read = _where(self._closed(loop.condition), following, state), True
        self._start[_as_result(state)] = self._closed(loop.initial[at])
        if not is_read or _scattered_base(following) is state:
            self._body[state if is_read else _as_result(state)] = following
            self.outputs.append(state)
            return state  # type: ignore[no-any-return]
        spare = _buffer(state, f"next{at}", Role.RESULT)
        self._body[spare] = following
        self._swaps.append((state, spare))
        return self._final(at) if is_wanted else None

    def _two_levels(self, at: int, others: Sequence[int]) -> tuple[int, int] | None:
        """This state and another, if one only takes the other's last value. The older is first."""
        loop = self._loop
        is_uniform = not (loop.condition and loop.condition.shape)
        for old, new in (x for other in others for x in ((at, other), (other, at)) if is_uniform):
            if without_copies(loop.next[old]) is loop.state[new]:
                return old, new
        return None

    def _leapfrog(self, old: int, new: int) -> None:
        """The next value overwrites the older one, and the two change places."""
        loop = self._loop
        older, newer = (self._new[loop.state[at]] for at in (old, new))
        self._start[_as_result(older)] = self._closed(loop.initial[old])
        self._start[_as_result(newer)] = self._closed(loop.initial[new])
        self._body[older] = self._closed(loop.next[new])
        self._swaps.append((older, newer))

    def _final(self, at: int) -> Buffer:
        """For a state that is swapped."""
        state = self._new[self._loop.state[at]]
        self.outputs.append(final := _buffer(state, f"final{at}", Role.RESULT))
        self._finish[final] = _whole(state)
        return final

    def _closed(self, root: N) -> N:
        """With buffers in place of the state and of what it reads from outside the loop."""
        new = self._new

        def sources(node: Node) -> Sequence[Node]:
            return () if node in new or self._is_operand(node) else sources_of(node)

        for node in postorder(list[Node]([root]), sources):
            if node in new:
                continue
            if isinstance(node, Tensor) and self._is_operand(node):
                name = f"operand{len(self.operands)}"
                new[node] = self.operands[node] = _buffer(node, name, Role.ARGUMENT)
            else:
                new[node] = node.with_fields(new)
        return new[root]  # type: ignore[no-any-return]

    def _is_operand(self, node: Node) -> bool:
        """Weights stay what they are, and what costs nothing is computed where it is read."""
        match node:
            case Buffer(_, _, _, Role.CONSTANT):
                return False
            case Computed(_, _, _, Cast(_, body) | body) if not isinstance(body, Component):
                if find(Load, body) in ([], [body]):
                    return False
        return isinstance(node, Tensor) and node in self._outside


def _any(truths: Tensor) -> Tensor:
    axes = make_axes("r", truths.shape)
    value = load(truths, positions(axes))
    if looped := tuple(axis for axis in axes if axis.extent is not ONE):
        (value,) = Reduce(looped, (value,), elementary(Op.OR, DType.bool)).components
    return Computed(DType.bool, (), (), value)


def _where(truths: Tensor, if_true: Tensor, if_false: Tensor) -> Tensor:
    return compute(
        if_false.shape,
        lambda at: select(broadcast_load(truths, at), load(if_true, at), load(if_false, at)),
    )


def _scattered_base(tensor: Tensor) -> Tensor:
    while isinstance(tensor, Scattered):
        tensor = tensor.base
    return tensor


def without_needless_masks(step: Step) -> Step:
    """In a part's step. A mask on the counter would make each index of it differ among lanes."""

    def rule(node: Node) -> Node:
        if not isinstance(node, Load) or node.mask is TRUE:
            return node
        read = find(Load, *node.index, node.mask) if node.index else ()
        is_known = all(x is load(_COUNTER, ()) for x in read) and not _needs_its_mask(node)
        margins = (
            x for at, n in zip(node.index, node.tensor.shape, strict=True) for x in (at, n - 1 - at)
        )
        is_safe = is_known and all(map(is_nonnegative, margins))
        return load(node.tensor, node.index) if is_safe else node

    return rewrite(step, rule) if isinstance(step, Kernel) else step


def _needs_its_mask(access: Load) -> bool:
    """Whether its index has a part whose range, which the prover trusts, holds only under it."""
    values = (x.value for x in find(Indirect, *access.index))
    divisors = (x.divisor for x in find(Quotient, *access.index))
    is_from_data = any(x is not load(_COUNTER, ()) for x in values)
    return is_from_data or not all(is_nonnegative(x - 1) for x in divisors)


def flattened(
    steps: Sequence[Step], planned: Callable[[Assignments], list[Step]], numbers: Iterator[int]
) -> Iterator[Step]:
    """The steps, with those of each loop's parts in the place of its call."""
    for call in steps:
        if not (isinstance(call, ExternalCall) and isinstance(loop := call.callee, Repetition)):
            yield call
            continue
        number = next(numbers)
        homes = {x.name: y for x, y in zip(loop.operands, call.reads, strict=True)}
        homes |= {x.name: y for x, y in zip(loop.outputs, call.writes, strict=True)}
        for state, spare in loop.swaps:
            pair = alternating(state, f"loop{number} {state.name}", number)
            homes |= {state.name: pair, spare.name: pair.other}
        for x, _ in (*loop.start, *loop.test):
            homes.setdefault(x.name, temporary(x.dtype, f"loop{number} {x.name}", *x.shape))
        start, test, body, finish = (
            [_moved(step, homes, f"loop{number} {part}") for step in planned(getattr(loop, part))]
            for part in ("start", "test", "body", "finish")
        )
        yield from flattened(start, planned, numbers)
        lasting = tuple(dict.fromkeys(homes.values()))
        yield Repeat(number, lasting, loop.count)
        yield from flattened(test, planned, numbers)
        yield from (Test(number, (homes[flag.name],)) for flag, _ in loop.test)
        yield from flattened(body, planned, numbers)
        yield Again(number, lasting)
        yield from finish


def _moved(step: Step, homes: Mapping[str, Buffer], prefix: str) -> Step:
    """A part's step, on the plan's buffers."""
    new = {
        x: temporary(x.dtype, f"{prefix} {x.name}", *x.shape)
        if x.role is Role.TEMPORARY
        else homes[x.name]
        for x in (*step.reads, *step.writes)
        if x.role is not Role.CONSTANT
    }
    if isinstance(step, Kernel):
        return with_buffers(step, new)
    assert isinstance(step, ExternalCall)
    operands = (new.get(x, x) if isinstance(x, Buffer) else x for x in step.operands)
    return replace(step, operands=tuple(operands), writes=tuple(new[x] for x in step.writes))
