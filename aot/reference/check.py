"""Checks a built op against eager: every variant and schedule, on plain and hard values."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from aot.errors import AuthorError
from aot.ir.tensor import LEADING_PARTS, Role
from aot.manifest.forms import LEADING_EXTENTS, Form, given_extent, ranks_of
from aot.reference.expected import Arguments, Expected, must_raise
from aot.reference.forms import degenerate_forms, gradient_forms
from aot.reference.layouts import Layout, Padded, Swapped, Transposed
from aot.reference.schedules import Schedule
from aot.reference.trials import HardValues, Trial, Trials
from aot.trace.functions import Function
from aot.trace.model import Returns, TracedOp, Variant
from aot.trace.samples import fails_on_samples

__all__ = ["Coverage", "Expected", "check_built_op", "check_op"]

_SPREAD = Form(len(LEADING_PARTS))
# For a variant's calls, in the units of `Costs.total`. The variants of a model share one.
_BUDGET, _FEWEST_CALLS = 1 << 30, 2


@dataclass
class Coverage:
    """What a check ran."""

    # That each kernel took, not counting other layouts and gradients.
    calls: int = 0
    # Variants that took no call: too large for one, or with no sizes at which eager ran.
    too_large: list[Variant] = field(default_factory=list)
    without_sizes: list[Variant] = field(default_factory=list)
    reached: set[Schedule] = field(default_factory=set)


def check_op(
    traced: TracedOp, function: Function, kernels: Mapping[str, Function], device: str = "cpu"
) -> int:
    """Raises AuthorError at the first wrong answer. Returns how many calls each kernel took."""
    return _Check(traced, function, kernels, device, (), is_built=False).run().calls


def check_built_op(
    traced: TracedOp,
    function: Function,
    kernels: Mapping[str, Function],
    device: str,
    schedules: Sequence[Schedule] = (),
) -> Coverage:
    """The same for a package's own functions, which also take `out=`."""
    return _Check(traced, function, kernels, device, schedules, is_built=True).run()


@dataclass
class _Check:
    traced: TracedOp
    function: Function
    kernels: Mapping[str, Function]
    device: str
    schedules: Sequence[Schedule]
    is_built: bool
    coverage: Coverage = field(default_factory=Coverage)
    _met_leading_dimensions: set[Schedule] = field(default_factory=set)
    _met_hard_values: set[Schedule] = field(default_factory=set)
    # On each call of the present variant.
    _spent: list[int] = field(default_factory=list)

    def run(self) -> Coverage:
        for variant in self.traced.variants:
            self._check_variant(variant)
        return self.coverage

    def _check_variant(self, variant: Variant) -> None:
        trials, before = Trials(self.traced, variant), self.coverage.calls
        seeds, self._spent = itertools.count(), []
        errors = [(self._try(trials, trial, next(seeds)), trial) for trial in trials.plain]
        if self.coverage.calls == before:
            failure = next((x for x, trial in errors if 0 not in trial.sizes.values()), None)
            if isinstance(failure, AuthorError):
                raise failure
            if failure is not None:
                raise fails_on_samples(self.traced.declaration, failure)
            is_too_large = trials.is_too_large()
            (self.coverage.too_large if is_too_large else self.coverage.without_sizes).append(
                variant
            )
            return
        for source, further in self._further_trials(trials):
            for trial in further:
                self._try(source, trial, next(seeds))

    def _further_trials(self, trials: Trials) -> Iterator[tuple[Trials, Iterable[Trial]]]:
        variant = trials.variant
        yield trials, trials.hard()
        if self.is_built and variant.form == Form() and _SPREAD.rank in self._ranks(variant):
            spread = Trials(self.traced, variant, _SPREAD)
            yield spread, self._with_leading_dimensions(spread, trials)
        yield trials, self._reaching_schedules(trials)
        own_forms = gradient_forms(self.traced, variant)
        for form in own_forms:
            other = Trials(self.traced, variant, form)
            yield other, itertools.chain(other.plain, other.hard(), self._reaching_schedules(other))
        for form in degenerate_forms(self.traced, variant):
            if form not in own_forms:
                other = Trials(self.traced, variant, form)
                yield other, other.plain[:1]

    def _ranks(self, variant: Variant) -> list[int | None]:
        args = self.traced.declaration.args
        return ranks_of({name: x for name, x in args.items() if name not in variant.absent})

    def _with_leading_dimensions(self, spread: Trials, flat: Trials) -> Iterator[Trial]:
        yield from spread.with_leading_dimensions(flat)
        for schedule in self._schedules_of(flat.variant):
            if schedule.variant.form == Form() and schedule not in self._met_leading_dimensions:
                yield from spread.with_leading_dimensions(flat, schedule)

    def _reaching_schedules(self, trials: Trials) -> Iterator[Trial]:
        for schedule in self._schedules_of(trials.variant):
            if schedule.variant.form == trials.form:
                if schedule not in self.coverage.reached:
                    yield from trials.reaching(schedule)
                if schedule not in self._met_hard_values:
                    yield from trials.hard_reaching(schedule)

    def _schedules_of(self, variant: Variant) -> list[Schedule]:
        return [schedule for schedule in self.schedules if schedule.belongs_to(variant)]

    def _try(self, trials: Trials, trial: Trial, seed: int) -> Exception | None:
        """Returns eager's error, if it has no answer: no index is valid in an empty array, say."""
        # Eager runs on the CPU. On a GPU it breaks some ties otherwise, and its errors are asserts.
        failure, cost = None, trials.costs.total(trial.sizes)
        budget = _BUDGET // (len(self.traced.variants) if trials.is_model else 1)
        if len(self._spent) >= _FEWEST_CALLS and sum(self._spent) + cost > budget:
            return None
        for hard_integers in (True, False) if trial.hard else (False,):
            arguments = None
            try:
                arguments = trials.arguments(trial, seed, hard_integers)
                answers = list(self._answers(trials, trial, arguments))
            except Exception as error:
                failure = error
                if arguments and self.device == "cpu":
                    self._require_error(trials, trial, arguments, error)
                continue
            for expected in answers:
                self._judge(trials, trial, expected)
            self.coverage.calls += 1
            self._spent.append(cost)
            return None
        return failure

    def _answers(self, trials: Trials, trial: Trial, arguments: Arguments) -> Iterator[Expected]:
        expect = functools.partial(
            Expected, self.traced, self.function, arguments, hard=trial.hard is not None
        )
        yield expect()
        for left_out in trials.omissions(trial):
            if not left_out or trial.padded or trial.hard == HardValues():
                yield expect(True, left_out=left_out)

    def _judge(self, trials: Trials, trial: Trial, expected: Expected) -> None:
        variant = trials.variant
        schedules = [
            x
            for x in self._schedules_of(variant)
            if x.is_gradient == expected.gradients
            and x.left_out == expected.left_out
            and x.variant.form in (Form(), trials.form)
        ]
        ranks = {x.name: rank for each in schedules for x, rank in each.dense_ranks.items()}
        layouts: dict[str, Any] = {"": lambda: None}
        if trial.padded:
            layouts["with gaps between rows"] = lambda: Padded(ranks)
        if trial.padded and (swapped := {x.swapped.name for x in schedules if x.swapped}):
            layouts["with its last two dimensions swapped"] = lambda: Swapped(ranks, swapped)
        if trial.transposed:
            layouts["transposed"] = Transposed
        arguments = tree_map_only(torch.Tensor, lambda x: x.to(self.device), expected.arguments)
        for how, make_layout in layouts.items():
            for target, kernel in self.kernels.items():
                try:
                    problem = self._mismatch(variant, expected, kernel, arguments, make_layout())
                except Exception as error:
                    if trial.hard and expected.may_raise():
                        return
                    problem = f"it raises {type(error).__name__}: {error}"
                if problem is not None:
                    raise self._difference(trials, trial, target, how, problem)
        if trials.is_telling(trial):
            self._note_reached(trials, trial, schedules)

    def _note_reached(self, trials: Trials, trial: Trial, schedules: Sequence[Schedule]) -> None:
        reached = self._met_hard_values if trial.hard else self.coverage.reached
        reached.update(x for x in schedules if trials.reaches(x, trial, padded=False))
        if trial.padded:
            strided = [x for x in schedules if trials.reaches(x, trial, padded=True)]
            reached.update(strided)
            self._met_leading_dimensions.update(strided if trials.form == _SPREAD else ())

    def _mismatch(
        self,
        variant: Variant,
        expected: Expected,
        kernel: Function,
        arguments: Arguments,
        layout: Layout | None,
    ) -> str | None:
        """Results are laid out as the arguments are, where the kernel takes `out=`."""
        if (
            not (layout and self.is_built and not expected.gradients and expected.results)
            or self.traced.declaration.reports_extents
        ):
            return expected.mismatch(kernel, arguments, layout)
        names = [x.name for x in variant.program.interface.arrays if x.role is Role.RESULT]
        out = tuple(
            layout.place(name, x.to(self.device), copy=False)
            for name, x in zip(names, expected.results, strict=True)
        )
        into = functools.partial(
            kernel, out=out[0] if self.traced.returns is Returns.ARRAY else out
        )
        problem = expected.mismatch(into, arguments, layout)
        return problem or ("it writes beside `out`" if any(map(layout.overrun, names)) else None)

    def _require_error(
        self, trials: Trials, trial: Trial, arguments: Arguments, error: Exception
    ) -> None:
        if not must_raise(self.traced, self.function, arguments):
            return
        for target, kernel in self.kernels.items():
            try:
                kernel(**tree_map_only(torch.Tensor, torch.clone, dict(arguments)))
            except (IndexError, ZeroDivisionError, ValueError, RuntimeError):
                continue
            message = str(error).partition("\n")[0]
            problem = f"it raises nothing, and eager raises {type(error).__name__}: {message}"
            raise self._difference(trials, trial, target, "", problem)

    def _difference(
        self, trials: Trials, trial: Trial, target: str, layout: str, problem: str
    ) -> AuthorError:
        declaration, variant = self.traced.declaration, trials.variant
        settings: dict[str, Any] = {**variant.dtypes, **variant.choices, **trial.sizes}
        if trials.form.rank is not None:
            settings["..."] = tuple(
                settings.pop(x.name) for x in LEADING_EXTENTS[: trials.form.rank]
            )
        settings |= {given_extent(*place).name: 1 for place in sorted(trials.form.narrow)}
        parts = [f"{name} = {value}" for name, value in settings.items()]
        case = ", ".join(filter(None, [*parts, "hard values" * bool(trial.hard), layout]))
        return AuthorError(
            f"{declaration.name} differs from eager on {target} ({case}): {problem}",
            "If the function is undefined on the values drawn, bound them in `samples`; "
            "if at these sizes, rule them out in `require`; "
            "if it is ill-conditioned, give it a `tolerance`. "
            "Otherwise this is a fault in aotwheel: please report it.",
            declaration.origin,
        )
