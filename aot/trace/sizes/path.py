"""The conditions under which one run of a function stands for other runs.

A function is run at example sizes. Whenever it, or a rule, depends on a size, the example decides
and the condition is kept. Each fork is then explored by a run at sizes that go the other way.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from aot.errors import Origin
from aot.ir.control.loop import StepNumber
from aot.ir.expr import FALSE, TRUE, Expr, NonNegative, all_of, at_least, same_index
from aot.ir.index import Index, IndexLike, Size, as_index, evaluate, is_nonnegative, minimum
from aot.ir.node import substitute
from aot.ir.printer import index_text
from aot.trace.model import BadIndex
from aot.trace.refusal import EagerError, current_line, refuse, watched
from aot.trace.sizes.advice import way_round_loop
from aot.trace.sizes.conditions import (
    conjuncts,
    follows,
    is_met,
    negated,
    solve,
    symbols_of,
    weakest,
)
from aot.trace.sizes.counts import Count
from aot.trace.sizes.prover import implies, is_impossible, projected
from aot.trace.sizes.steps import at_every_step

# A size that may take this many values can be used as a Python integer: each gets a variant.
MAX_PINNED_VALUES = 8
_AS_A_NUMBER = (
    "Write x.shape[0] for len(x), n for int(n) or float(n), torch.tensor(n) for other math, "
    "and a tensor op or aot.loop for a loop."
)


@dataclass(frozen=True)
class Fork:
    # What held before it, and what the other way needs.
    other_way: tuple[Expr, ...]
    origin: Origin | None


class Path:
    def __init__(self, sizes: Mapping[str, int], given: Sequence[Expr], optimistic: bool) -> None:
        self.sizes = dict(sizes)
        self.given = [part for condition in given for part in conjuncts(condition)]
        self.optimistic = optimistic
        self.guards: list[Expr] = []
        # Those without which eager raises.
        self.required: list[Expr] = []
        # Each way in which a call gets as far as an `int` index that is out of range.
        self.bad_indices: list[BadIndex] = []
        self.forks: list[Fork] = []
        # Guards that only keep `min` out of the indices. One other run covers all their failures.
        self.shortcuts: list[Fork] = []
        self.unknowns: set[Size] = set()
        # Those of them that are true sizes of tensors, and not stand-ins for a mask's.
        self.counts: dict[Size, Count] = {}
        # The loops whose bodies are being traced, outermost first, and their counts.
        self.steps: dict[StepNumber, Index] = {}
        self.asked_about_layout = False
        # The name of the function of torch's that is running, if the author has called one.
        self.callee = ""
        self._facts = dict.fromkeys(self.given)

    def example(self, index: IndexLike) -> int:
        return evaluate(as_index(index), self.sizes)

    def is_stepped(self, node: Expr | Index) -> bool:
        """Whether it differs from step to step of a loop."""
        return not node.free.isdisjoint(self.steps)

    def knows(self, condition: Expr) -> bool:
        condition = at_every_step(condition, self.steps) if self.steps else condition
        if self.counts and not self.is_counted(condition):  # a call learns of those too late
            return follows(condition, [x for x in self._facts if not self.is_counted(x)])
        is_counted = self.is_counted(condition)
        return follows(condition, self._facts) or (
            is_counted and implies([*self._facts], condition)
        )

    def is_counted(self, node: Expr | Index) -> bool:
        return not node.free.isdisjoint(self.counts)

    def has_witness(self, condition: Expr) -> bool:
        """Whether a search meets it on this path, with any new symbols. A miss shows nothing."""
        near = {symbol.name: 0 for symbol in symbols_of(condition)} | self.sizes
        conditions = [*self._facts, condition]
        return not is_impossible(*conditions) and solve(conditions, near) is not None

    def where_possible(self, condition: Expr) -> Expr:
        """At least the calls on this path in which values of its new symbols meet it."""
        if is_impossible(*self._facts, condition):
            return FALSE
        new = {x for x in symbols_of(condition) if x.name not in self.sizes}
        return projected([condition], new | self.unknowns)

    def holds(self, condition: Expr) -> bool:
        """Whether the condition holds on this path. The other answer is a path of its own."""
        if self.knows(condition) or self.knows(negated(condition)):
            return self.knows(condition)
        outcome = is_met(condition, self.sizes)
        taken = condition if outcome else negated(condition)
        if self.is_stepped(condition):
            self.holds(self._at_every_step(taken))
            return outcome
        if self.is_counted(condition):
            return self._assumed(taken) and outcome
        self.forks.append(self._fork(negated(taken)))
        self._learn(taken)
        return outcome

    def _at_every_step(self, condition: Expr) -> Expr:
        """Calls in which it holds at only some steps are refused, as those that eager fails are."""
        if is_met(always := at_every_step(condition, self.steps), self.sizes):
            return always
        cause = "this takes another form, or fails, at some steps of the loop; index by a tensor"
        raise watched(EagerError(cause, "", current_line()))

    def add_unknown(self, size: Size, example: int) -> None:
        """A size that depends on data. Torch asks whether it is 1 only in order to broadcast it."""
        self.sizes[size.name] = example
        self.unknowns.add(size)
        self._facts[negated(same_index(size, 1))] = None

    def add_count(self, count: Count, example: int) -> Index:
        """The same values give the same size."""
        known = (size for size, other in self.counts.items() if other.value is count.value)
        size = next(known, Size(f"count {len(self.counts)}"))
        self.counts.setdefault(size, count)
        self.sizes[size.name] = example
        self.unknowns.add(size)
        return as_index(size)

    def _assumed(self, condition: Expr) -> bool:
        """No call can choose its variant by a count. One where two lengths differ fails."""
        if not _is_equality(condition):
            raise refuse(
                "what this does depends on a size that depends on the data",
                "Name the dimension to squeeze, or keep the shape and mask with torch.where.",
            )
        self._learn(condition)
        return True

    def answer_torch(self, condition: Expr) -> bool:
        """On a count. A call that would go the other way fails, unless that is only a shortcut."""
        outcome = is_met(condition, self.sizes)
        taken = condition if outcome else negated(condition)
        large = substitute(taken, {size: size + 2 for size in self.counts})
        if not (large is TRUE and _is_equality(negated(taken))):  # such as "is it 1?"
            self._learn(taken)
        return outcome

    def take_conditions_on_counts(self) -> list[Expr]:
        """They are checked once a call has its counts."""
        taken = [guard for guard in self.guards if self.is_counted(guard)]
        self.guards = [guard for guard in self.guards if guard not in taken]
        return weakest(taken)

    def _fork(self, condition: Expr) -> Fork:
        facts = (fact for fact in self._facts if fact.free.isdisjoint(self.unknowns))
        return Fork((*facts, condition), current_line())

    def require(self, *conditions: Expr) -> None:
        """Eager raises unless these hold, so a call is refused."""
        for condition in conditions:
            if self.is_stepped(condition):
                condition = self._at_every_step(condition)
            assert is_met(condition, self.sizes), "eager took what a rule rules out"
            if condition.free.isdisjoint(self.unknowns):
                self.required.append(condition)
            self._learn(condition)

    def require_index(self, in_range: Expr, index: Index, extent: Index) -> None:
        """The same, where eager raises IndexError."""
        if in_range.free.isdisjoint(self.unknowns):
            reached = all_of(
                *weakest(x for x in self.guards if not self.is_counted(x)), negated(in_range)
            )
            self.bad_indices.append(BadIndex(reached, index, extent))
        self.require(in_range)

    def is_equal(self, left: IndexLike, right: IndexLike) -> bool:
        return left is right or self.holds(same_index(left, right))

    def is_surely_equal(self, left: Index, right: Index) -> bool:
        """For a shortcut, which a count does without unless it is known to fit."""
        same = same_index(left, right)
        return self.knows(same) if self.is_counted(same) else self.holds(same)

    def require_equal(self, left: Sequence[IndexLike], right: Sequence[IndexLike]) -> None:
        self.require(*(same_index(a, b) for a, b in zip(left, right, strict=True)))

    def minimum(self, left: IndexLike, right: IndexLike) -> Index:
        low, high = sorted((as_index(left), as_index(right)), key=self.example)
        if self.knows(at_least(low, high)):
            return high
        ordered = at_least(high, low)
        if self.knows(ordered):
            return low
        if self.is_stepped(ordered):
            for least, other in ((low, high), (high, low)):
                if is_met(always := at_every_step(at_least(other, least), self.steps), self.sizes):
                    self.holds(always)
                    return least
        if not self.optimistic or self.is_counted(ordered) or self.is_stepped(ordered):
            return minimum(low, high)
        self.shortcuts.append(self._fork(~ordered))
        self._learn(ordered)
        return low

    def maximum(self, left: IndexLike, right: IndexLike) -> Index:
        return -self.minimum(-left, -right)

    @contextmanager
    def calling(self, name: str) -> Iterator[None]:
        is_pythons = name.startswith("__") or name == "unbind"  # as in len(x), or `for row in x`
        outer, self.callee = self.callee, "" if is_pythons else name
        try:
            yield
        finally:
            self.callee = outer

    def pin(self, index: IndexLike) -> int:
        """The value as a Python integer, which is refused unless it can have only a few."""
        index = as_index(index)
        if index.constant is not None:
            return index.constant
        if self.is_stepped(index):
            raise refuse(
                "a step's number is used as a Python number here, but a loop's body is traced once",
                "Index a tensor with it, or compute with it. Nest aot.loop for range(i).",
            )
        conditions = list(self._facts)
        sizes: Mapping[str, int] | None = self.sizes
        for _ in range(MAX_PINNED_VALUES):
            assert sizes is not None
            conditions.append(negated(same_index(index, evaluate(index, sizes))))
            if (sizes := solve(conditions, sizes)) is None:
                self.holds(same_index(index, self.example(index)))
                return self.example(index)
        name = symbols_of(index)[0].name
        where = f"inside torch's {self.callee}" if self.callee else "here"
        instead = f"Write {self.callee} with other ops." if self.callee else _AS_A_NUMBER
        raise refuse(
            f"{index_text(index)} is used as a Python number {where}, "
            "which would pin it to one value",
            f"{way_round_loop(current_line()) or instead} "
            "Or fix it at build time: as a number in `args`, in `constants`, "
            f'or by require = ["{name} in (8, 32)"].',
        )

    def _learn(self, condition: Expr) -> None:
        for part in conjuncts(condition):
            if not self.knows(part):
                self.guards.append(part)
                self._facts[part] = None


def _is_equality(condition: Expr) -> bool:
    margins = [x.index for x in conjuncts(condition) if isinstance(x, NonNegative)]
    is_zero = len(margins) == 1 and is_nonnegative(-margins[0])
    return is_zero or (len(margins) == 2 and margins[0] is -margins[1])
