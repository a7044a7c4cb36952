"""Sizes and run-time scalars as torch sees them: `SymInt`s and `SymFloat`s over our own IR.

Torch asks the node inside such a number for all of its arithmetic, by the method names below.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import operator
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from aot.ir.control.loop import StepNumber
from aot.ir.dtypes import DType
from aot.ir.expr import (
    Const,
    Expr,
    Parameter,
    apply,
    at_least,
    cast,
    const,
    index_value,
    same_index,
    select,
)
from aot.ir.index import Index, as_index, product, total
from aot.ir.node import find, substitute
from aot.ir.ops import Op
from aot.ir.printer import index_text
from aot.trace.refusal import is_asked_by_torch, is_computed_by_author, refuse
from aot.trace.sizes.conditions import any_of, negated
from aot.trace.sizes.integers import Integers, check_constants
from aot.trace.sizes.nesting import check_nesting
from aot.trace.sizes.path import Path
from aot.trace.sizes.ratios import as_ratio, rounded_integers, share_of_gpu, whole_part

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# The functions of Python's `math` that leave a number symbolic.
MATH = {"sqrt": Op.SQRT, "exp": Op.EXP, "log": Op.LOG, "log2": Op.LOG2}
MATH |= {"sin": Op.SIN, "cos": Op.COS, "tanh": Op.TANH}


class Number:
    """An `Index` for an integer; otherwise an `Expr`, of float64 or bool."""

    shape_env = None
    expr = None

    def __init__(self, numbers: Numbers, value: Any, hint: Any) -> None:
        if isinstance(value, Index):
            check_nesting(value)
        self.numbers = numbers
        self.path = numbers.path
        self.value = value
        self.hint = hint

    def __getattr__(self, name: str) -> Callable[..., Number]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in _COMPARISONS:
            return lambda other: self._compare(name, other)
        if name in _ARITHMETIC:
            return lambda *others: self._calculate(name, *others)

        def unsupported(*_: object) -> Number:
            raise refuse(
                f"{name.removeprefix('sym_')} of a run-time number is not supported",
                "Make it a tensor first, as in torch.full((), n).",
            )

        return unsupported

    def is_int(self) -> bool:
        return isinstance(self.value, Index)

    def is_float(self) -> bool:
        return not self.is_int() and self.value.dtype.is_float

    def is_bool(self) -> bool:
        return not self.is_int() and not self.is_float()

    def is_nested_int(self) -> bool:
        return False

    def has_hint(self) -> bool:
        return True

    def is_constant(self) -> bool:
        return not self.is_float() and not self.is_symbolic()

    def is_symbolic(self) -> bool:
        return bool(self.value.children or self.value.free)

    def maybe_as_int(self) -> int | None:
        return self.value.constant if self.is_int() else None

    def __repr__(self) -> str:
        return index_text(self.value) if self.is_int() else f"<run-time {type(self.hint).__name__}>"

    _graph_repr = __repr__

    def text(self) -> str:
        """What `str` gives. A second run spells it otherwise, to show whether that matters."""
        self.numbers.first_loan = self.numbers.first_loan or self.numbers.pinned(self._reals())
        return repr(self.hint if self.numbers.is_distorted else self)

    def clone(self) -> Number:
        return self

    pos = clone

    def wrap_int(self, value: int) -> Number:
        return self._new(as_index(value), value)

    def wrap_float(self, value: float) -> Number:
        return self._new(const(value, DType.float64), value)

    def wrap_bool(self, value: bool) -> Number:
        return self._new(const(value, DType.bool), value)

    # Where torch needs a plain value.

    def guard_int(self, *_: object) -> int:
        return self.path.pin(self.value)

    int_ = guard_int

    def guard_float(self, file: str, _line: int) -> float:
        if not self.is_symbolic():
            return float(self.hint)
        if file and self.is_float():  # torch's C++, not float()
            return self.numbers.lend(self)
        if self._reals():
            raise self.numbers.pinned(self._reals())
        self._pin_sizes()
        if math.isnan(self.hint):
            raise ValueError("a number is outside its operator's domain")
        return float(self.hint)

    def _pin_sizes(self) -> None:
        for symbol in sorted(self.value.free, key=lambda node: node.digest):
            self.path.pin(symbol)

    def guard_bool(self, file: str = "", _line: int = 0) -> bool:
        if self.path.is_stepped(self.value) and not (file or is_asked_by_torch()):
            if self.path.knows(self.value if self.hint else negated(self.value)):
                return bool(self.hint)
            raise refuse(
                "this branches on a step's number, but a loop's body is traced once",
                "Write torch.cond(i == 0, ...), or torch.where(torch.tensor(i) == 0, a, b).",
            )
        if (
            self.path.is_counted(self.value)
            and self._is_on_sizes()
            and (file or is_asked_by_torch())
        ):
            return self.path.answer_torch(self.value)
        if not file and not self.value.free.isdisjoint(self.path.unknowns):
            raise refuse("this branches on a size that depends on the data", "Use torch.where.")
        if self._is_on_sizes():
            return self.path.holds(self.value)
        if is_asked_by_torch():
            truth = self.numbers.integers.as_value(cast(self.value, DType.bool))
            self.numbers.value_checks.append(truth if self.hint else ~truth)
        elif self._reals():
            raise refuse(
                "this branches on a run-time float",
                "Use torch.where, or list the argument's values under `constants`.",
            )
        else:
            self._pin_sizes()
        return bool(self.hint)

    bool_ = guard_size_oblivious = guard_bool

    def expect_true(self, *place: Any) -> bool:
        # Torch expects that a power's base is not negative, which Python does not.
        callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(sys._getframe()))
        if not {"__pow__", "__rpow__"}.isdisjoint(itertools.islice(callers, 5)):
            return True
        return self.guard_bool(*place)

    # Torch asks these where the default answer leads to code that is right either way.

    def guard_or_false(self, *place: Any) -> bool:
        return bool(self.hint) and self.guard_bool(*place)

    def guard_or_true(self, *place: Any) -> bool:
        return bool(self.hint) or self.guard_bool(*place)

    def statically_known_true(self, *_: object) -> bool:
        return self.path.knows(self.value)

    # Every traced tensor claims to be row-major; only the examples have eager's layouts.

    def is_contiguous(self, *_: object) -> Number:
        return self.wrap_bool(True)

    def is_channels_last_contiguous_2d(self, *_: object) -> Number:
        return self.wrap_bool(False)

    is_non_overlapping_and_dense = is_contiguous
    is_channels_last_contiguous_3d = is_channels_last_contiguous_2d
    is_channels_last_strides_2d = is_channels_last_strides_3d = is_channels_last_contiguous_2d

    def sym_not(self) -> Number:
        return self._new(negated(self.value), not self.hint)

    def sym_and(self, other: Number) -> Number:
        return self._new(self.value & other.value, self.hint and other.hint)

    def sym_or(self, other: Number) -> Number:
        return self._new(any_of(self.value, other.value), self.hint or other.hint)

    def sym_ite(self, if_true: Number, if_false: Number) -> Number:
        return if_true if self.guard_bool() else if_false

    def sym_sum(self, terms: Sequence[Number]) -> Number:
        return self._new(total(term.value for term in terms), sum(term.hint for term in terms))

    def sym_float(self) -> Number:
        if self.is_int():
            return self._new(index_value(self.value, DType.float64), float(self.hint))
        return self._new(cast(self.value, DType.float64), float(self.hint))

    def int_truediv(self, other: Number) -> Number:
        return self.sym_float().float_truediv(other.sym_float())

    def int_floordiv(self, other: Number) -> Number:
        if not self.path.holds(at_least(other.value, 0)):
            return self.neg().int_floordiv(other.neg())
        hint = self.hint // other.hint
        self.path.require(at_least(other.value, 1))
        return self._new(self.value // other.value, hint)

    floordiv = int_floordiv

    def mod(self, other: Number) -> Number:
        quotient = self.int_floordiv(other) if self.is_int() else self.float_mod(other)
        return self.sub(quotient.mul(other))

    def pow_by_natural(self, other: Number) -> Number:
        power = other.guard_int()
        return self._new(product([self.value] * power), self.hint**power)

    def through(self, function: Callable[[float], float]) -> Number:
        """One of `MATH`."""
        value = apply(MATH[function.__name__], self.sym_float().value)
        return self._new(value, _or_nan(function)(self.hint))

    def lshift(self, other: Number) -> Number:
        return self.mul(self.wrap_int(1 << other.guard_int()))

    def rshift(self, other: Number) -> Number:
        return self.int_floordiv(self.wrap_int(1 << other.guard_int()))

    def floor(self) -> Number:
        return self._whole(math.floor)

    def ceil(self) -> Number:
        return self._whole(math.ceil)

    def trunc(self) -> Number:
        return self._whole(math.trunc)

    def _whole(self, rounding: Callable[[float], int]) -> Number:
        found = self.value if self.is_int() else whole_part(self.value, rounding is math.ceil)
        if found is None:
            found = share_of_gpu(self.path, self.value, rounding is math.ceil)
        if found is None:
            return self.wrap_int(rounding(self.guard_float("", 0)))
        return self._new(found, rounding(self.hint))

    def _new(self, value: Index | Expr, hint: float) -> Number:
        return Number(self.numbers, value, hint)

    def _reals(self) -> list[Parameter]:
        return find(Parameter, self.value)

    def picks_variant(self) -> bool:
        """Whether a call knows this boolean before it runs any code."""
        is_late = self.path.is_stepped(self.value) or self.path.is_counted(self.value)
        return self._is_on_sizes() and not is_late

    def _is_on_sizes(self) -> bool:
        values = find(Expr, self.value)
        return all(value.dtype is DType.bool for value in values) or isinstance(self.value, Const)

    def _compare(self, name: str, other: Number) -> Number:
        on_indices, on_values = _COMPARISONS[name]
        hint = getattr(operator, name)(self.hint, other.hint)
        difference = self.value - other.value
        integers = self.numbers.integers
        if not self.is_int():
            for index in rounded_integers(self.value, other.value):
                integers.check_exact_in_float(index)
            if not (ratio := as_ratio(difference)):
                return self._new(on_values(self.value, other.value), hint)
            difference = ratio[0]
        constant = dict(difference.terms).get((), 0)
        if integers.stays_below(difference - constant, abs(constant)):
            return self.wrap_bool(hint)  # no call comes near the constant
        check_constants(*find(Index, difference))
        outcome = self._new(on_indices(difference, 0), hint)
        is_early = outcome.value.free.isdisjoint((*self.path.unknowns, *self.path.steps))
        if self.numbers.has_plain_bools and is_early and is_computed_by_author():
            return self.wrap_bool(outcome.guard_bool())
        return outcome

    def _calculate(self, name: str, *others: Number) -> Number:
        on_hints, on_values, on_indices = _ARITHMETIC[name]
        operands = (self, *others)
        hint = on_hints(*(operand.hint for operand in operands))
        if on_indices and all(operand.is_int() for operand in operands):
            return self._new(on_indices(self.path, *(operand.value for operand in operands)), hint)
        return self._new(on_values(*(operand.sym_float().value for operand in operands)), hint)

    def str(self) -> Any:
        return repr(self)


def _power(base: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, Const) and exponent.value in (2, 0.5, -0.5):
        root = apply(Op.SQRT, base)
        return {2: base * base, 0.5: root, -0.5: 1 / root}[exponent.value]
    return apply(Op.POW, base, exponent)


def _or_nan(function: Callable[..., float]) -> Callable[..., float]:
    """Python's error at the example's values says nothing about the other calls on this path."""

    def call(*operands: float) -> float:
        try:
            return function(*operands)
        except (ArithmeticError, ValueError):
            return math.nan

    return call


_COMPARISONS: dict[str, tuple[Callable[..., Expr], Callable[..., Expr]]] = {
    "eq": (same_index, Expr.eq),
    "ne": (lambda a, b: negated(same_index(a, b)), Expr.ne),
    "ge": (at_least, operator.ge),
    "gt": (lambda a, b: at_least(a, b + 1), operator.gt),
    "le": (lambda a, b: at_least(b, a), operator.le),
    "lt": (lambda a, b: at_least(b, a + 1), operator.lt),
}

# How each works on Python's numbers, on floats in the IR, and on indices.
_ARITHMETIC: dict[str, tuple[Callable[..., Any], Callable[..., Expr], Any]] = {
    "add": (operator.add, operator.add, lambda _, a, b: a + b),
    "sub": (operator.sub, operator.sub, lambda _, a, b: a - b),
    "mul": (operator.mul, operator.mul, lambda _, a, b: a * b),
    "neg": (operator.neg, operator.neg, lambda _, a: -a),
    "abs": (abs, abs, lambda path, a: path.maximum(a, -a)),
    "sym_min": (min, lambda a, b: select(b < a, b, a), Path.minimum),
    "sym_max": (max, lambda a, b: select(b > a, b, a), Path.maximum),
    "float_truediv": (_or_nan(operator.truediv), operator.truediv, None),
    "float_pow": (_or_nan(math.pow), _power, None),
    "sym_sqrt": (_or_nan(math.sqrt), lambda a: apply(Op.SQRT, a), None),
}
# The names that torch's C++ uses.
_ARITHMETIC |= {"truediv": _ARITHMETIC["float_truediv"], "pow": _ARITHMETIC["float_pow"]}


class Numbers:
    """Makes one run's numbers, and follows the floats that torch turns into C++ doubles."""

    def __init__(
        self, path: Path, integers: Integers, is_distorted: bool, has_plain_bools: bool
    ) -> None:
        self.path = path
        self.integers = integers
        self.is_distorted = is_distorted
        self.has_plain_bools = has_plain_bools
        # A lent float is known again by its example value, when that reaches a rule.
        self.lent: dict[float, Expr] = {}
        self.first_loan: Exception | None = None
        # Whether one was lent since the last op or torch call began.
        self.has_open_loan = False
        # What torch's own code assumed of run-time floats; a call fails where it is false.
        self.value_checks: list[Expr] = []
        self.loop_count = 0

    def integer(self, index: Index) -> Any:
        if index.constant is not None:
            return index.constant
        return torch.SymInt(Number(self, index, self.path.example(index)))

    @contextlib.contextmanager
    def stepping(self, count: Index) -> Iterator[StepNumber]:
        """While a loop's body is traced, at its first step. Its checks of values stay in it."""
        self.loop_count += 1
        path, step = self.path, StepNumber(f"step {self.loop_count}")
        path.steps[step], path.sizes[step.name] = count, 0
        outer_checks, self.value_checks = self.value_checks, []
        try:
            yield step
        finally:
            del path.steps[step], path.sizes[step.name]
            self.value_checks = outer_checks
            # No term of an int is larger at an earlier step.
            last = (substitute(x, {step: count}) for x in self.integers.checked)
            self.integers.checked = dict.fromkeys(x for x in last if x.free)

    def real(self, value: Expr, example: float) -> Any:
        return torch.SymFloat(Number(self, value, example))

    def lend(self, number: Number) -> float:
        # Nudged, off 0 too, so that the author's own constants are not taken for it.
        nudge = 2.0**-40 * (1 + number.value.digest % 251)
        hint = number.hint if math.isfinite(number.hint) else 1.0
        token: float = (hint * (1 + nudge) or nudge) * (15 / 16 if self.is_distorted else 1)
        self.lent[token] = self.integers.as_value(number.value)
        self.first_loan = self.first_loan or self.pinned(find(Parameter, number.value))
        self.has_open_loan = True
        return token

    def close_loans(self, makes_data: bool) -> None:
        """An op begins. A float that torch has stored in a tensor is lost, and may be rounded."""
        if makes_data and self.has_open_loan and self.first_loan:
            raise self.first_loan
        self.has_open_loan = False

    def pinned(self, reals: Sequence[Parameter]) -> Exception:
        what = f"the run-time float {reals[0].name}" if reals else "a size"
        return refuse(
            f"{what} is used as a plain number here, which would pin it to one value",
            "Use operators or tensor ops in place of float(), int() and str(), "
            "or list its values under `constants`.",
        )

    def lowered(self, value: object) -> object:
        """An argument of an op, as rules take it."""
        if isinstance(value, SYMBOLIC):
            inner = value.node.value
            is_known = value.node.maybe_as_int() is not None
            return inner.constant if is_known else self.integers.as_operand(inner)
        return self.lent.get(value, value) if isinstance(value, float) else value
