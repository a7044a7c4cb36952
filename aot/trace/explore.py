"""Runs a function until its paths cover every size that eager takes."""

import contextlib
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from aot.errors import AuthorError
from aot.ir.expr import TRUE, Expr, all_of, same_index
from aot.ir.index import Size
from aot.ir.tensor import LEADING
from aot.manifest.forms import LEADING_EXTENTS
from aot.trace.case import Case
from aot.trace.equivalence import NormalForm
from aot.trace.model import BadIndex, Variant
from aot.trace.refusal import EagerError
from aot.trace.run import Outcome, run
from aot.trace.samples import example_sizes
from aot.trace.sizes.conditions import (
    Sizes,
    any_of,
    equalities,
    is_met,
    negated,
    solve,
    symbols_of,
    weakest,
)
from aot.trace.sizes.path import Fork, Path
from aot.trace.transform import specialised
from aot.trace.triton.gpu import EXAMPLE_GPU, TRUE_OF_EVERY_GPU

MAX_BRANCHES = 16
# A launcher has one for each block size, times its heuristics' answers.
MAX_LAUNCHER_BRANCHES = 64


class _TooManyWaysError(AuthorError):
    pass


@dataclass
class Branch:
    condition: Expr
    outcome: Outcome
    # Sizes that meet the condition.
    sizes: Mapping[str, int]
    bad_indices: tuple[BadIndex, ...]
    has_plain_bools: bool

    def as_variant(self, case: Case) -> Variant:
        given = case.dtypes, case.choices, case.absent
        checked = self.outcome.checked_integers
        return Variant(*given, self.condition, self.outcome.program, self.bad_indices, checked)


def explore(case: Case, examples: Iterable[Sizes] | None = None) -> list[Branch]:
    """The first is for the example sizes. Sizes that none covers are refused at the call."""
    examples, again = itertools.tee(examples or example_sizes(case.declaration))
    try:
        return _explore(case, examples)
    except _TooManyWaysError as error:
        # Comparisons that only go into tensors need not branch. They come second, since a
        # symbolic one is no flag for torch, and would pass no test by `is`.
        with contextlib.suppress(AuthorError):
            return _explore(replace(case, has_plain_bools=False), again)
        raise AuthorError(error.cause, error.way_out, error.origin) from None


def _explore(case: Case, examples: Iterable[Sizes]) -> list[Branch]:
    given = [requirement.condition for requirement in case.declaration.require]
    given += TRUE_OF_EVERY_GPU if case.launches_kernels else ()
    path, first = _first_run(case, given, examples)
    branches = [first]
    pending = deque(_alternatives(path))
    seen: set[frozenset[Expr]] = set()
    runs, limit = 0, MAX_LAUNCHER_BRANCHES if case.launches_kernels else MAX_BRANCHES
    while pending:
        fork, parent, optimistic = pending.popleft()
        if frozenset(fork.other_way) in seen:
            continue
        seen.add(frozenset(fork.other_way))
        sizes = _uncovered_sizes(fork, parent.sizes, branches)
        if sizes is None:
            continue
        path, runs = Path(sizes, given, optimistic), runs + 1
        try:
            _add(branches, _branch(case, path), path)
        except EagerError:  # and so the built op refuses such a call too
            pending += ((narrower, parent, optimistic) for narrower in _retries(fork, parent))
        pending += _alternatives(path)
        if len(branches) > limit or runs > 8 * limit:
            raise _TooManyWaysError(
                f"the function goes more than {limit} ways, depending on its sizes",
                "Rule out the cases that you do not need in `require`: "
                '["N > 1"], say, or one name for sizes that are always equal.',
                fork.origin or case.declaration.origin,
            )
    return branches


def check_repeatable(case: Case, first: Branch) -> None:
    given = [requirement.condition for requirement in case.declaration.require]
    case = replace(case, has_plain_bools=first.has_plain_bools)
    if _branch(case, Path(first.sizes, given, optimistic=True)).outcome != first.outcome:
        raise AuthorError(
            "the function does something else each time that it is called",
            "Pass in what changes: a counter, the time, or Python's or NumPy's random numbers.",
            case.declaration.origin,
        )


def _uncovered_sizes(
    fork: Fork, near: Mapping[str, int], branches: Sequence[Branch]
) -> Sizes | None:
    """None is no proof that there are none, but a call at such sizes would only be refused."""
    conditions = list(fork.other_way)
    while (sizes := solve(conditions, near)) is not None:
        covering = [branch.condition for branch in branches if is_met(branch.condition, sizes)]
        if not covering or TRUE in covering:
            return None if covering else sizes
        conditions += map(negated, covering)
    return None


def _retries(fork: Fork, parent: Path) -> Iterator[Fork]:
    """Parts of a fork's other way where eager may not raise, though it did at the sizes tried."""
    yield Fork((*parent.required, *fork.other_way), fork.origin)
    # It may take sizes that differ only if one of them is 1.
    symbols = symbols_of(fork.other_way[-1])
    for symbol in symbols if len(symbols) > 1 else ():
        yield Fork((*fork.other_way, same_index(symbol, 1)), fork.origin)


def _first_run(case: Case, given: Sequence[Expr], examples: Iterable[Sizes]) -> tuple[Path, Branch]:
    failures = []
    for sizes in examples:
        path = Path(sizes, given, optimistic=True)
        try:
            return path, _branch(case, path)
        except EagerError as error:
            failures.append((error, sizes))
    failure, sizes = failures[0]
    sizes = {name: size for name, size in sizes.items() if name not in EXAMPLE_GPU}
    tried = ", ".join(f"{name} = {size}" for name, size in sizes.items())
    hint = (
        f"It was run with {tried}. If it needs other sizes, say so in `args`, `require` or `sizes`."
    )
    raise AuthorError(failure.cause, hint if sizes else "", failure.origin) from failure


def _alternatives(path: Path) -> Iterator[tuple[Fork, Path, bool]]:
    for fork in path.forks:
        yield fork, path, path.optimistic
    for fork in path.shortcuts:
        yield fork, path, False


def _branch(case: Case, path: Path) -> Branch:
    outcome = _simplified(run(case, path), path)
    condition = all_of(*weakest(path.guards))
    return Branch(condition, outcome, path.sizes, tuple(path.bad_indices), case.has_plain_bools)


def _simplified(outcome: Outcome, path: Path) -> Outcome:
    program, ties = outcome.program, set[Size]()
    for size, value in equalities([*path.given, *path.guards]):
        # `...` keeps its name, by which it is known in memory.
        # And a size of an argument that is None has no value.
        is_leading = size is LEADING or size in LEADING_EXTENTS
        if not is_leading and {size, *value.free} <= {*program.interface.integers} - ties:
            ties.add(size)
            program = specialised(program, {size: value})
    return replace(outcome, program=program)


def _serves(old: Outcome, new: Outcome, path: Path) -> bool:
    """A function that asks about contiguity mostly does so to leave out a copy."""
    if path.asked_about_layout and replace(old, program=new.program) == new:
        return NormalForm(old.program).serves(NormalForm(new.program))
    return old == new


def _add(branches: list[Branch], new: Branch, path: Path) -> None:
    for branch in branches:
        if _serves(_simplified(branch.outcome, path), new.outcome, path):
            branch.condition = any_of(branch.condition, new.condition)
            branch.bad_indices += new.bad_indices
            return
    if new.outcome.form == branches[0].outcome.form:  # chunk, say, gives fewer at small sizes
        branches.append(new)
