"""Runs random programs on a target, and says whether each is right, refused, wrong or crashed."""

import re
import shutil
import traceback
from dataclasses import dataclass

import torch

from aot.driver.failures import FailedOpsError, InternalError
from aot.errors import AuthorError
from aot.reference.expected import Expected, must_raise
from aot.reference.interpreted import interpreted
from tests.conformance.judge import package_for
from tests.fuse.planned import planned
from tests.fuzz.calls import Call, random_calls
from tests.fuzz.programs import Program, simpler_programs
from tests.trace.tracing import trace

RIGHT, REFUSED, WRONG, CRASHED = STATUSES = "right", "refused", "wrong", "crashed"
INTERPRETERS = {"interpreter": interpreted, "plan": planned}
TARGETS = [*INTERPRETERS, "baseline", "portable16", "avx2", "avx512", "amx", "portable_amx", "cuda"]

_FAILURES = (ValueError, IndexError, ZeroDivisionError, RuntimeError)
# The manual says that a bad index or divisor from an array fails a call only if a result needs it.
_BAD_VALUE = re.compile("out of (DATA )?bounds|out of range|ZeroDivisionError|Class values")
_FROM_ARRAYS = re.compile(r"whole\(|places\(")
# And that an int which the dtype cannot hold may wrap, a Python float becomes NaN or infinite, and
# a harmless overlap is computed where eager, for dense tensors alone, declines to.
_EXCUSED = re.compile(
    "overflow|too (big|large)|math domain|: (float )?division by zero|cannot be raised"
    "|single memory location",
    re.IGNORECASE,
)
# A ValueError that is no accident starts so.
_REFUSAL = re.compile(r"op\d+|no variant|needs")


@dataclass(frozen=True)
class Verdict:
    status: str
    detail: str = ""
    call: Call | None = None
    # How many calls were compared with eager's results.
    compared: int = 0


def judge(program, target="plan", calls=None):
    (verdict,) = verdicts([program], target, calls)
    return verdict


def verdicts(programs, target, calls=None):
    """One for each program, as they come. A compiled target puts them all in one package."""
    device = "cuda" if target == "cuda" else "cpu"
    ops = _interpreted(programs, target) if target in INTERPRETERS else _built(programs, target)
    effort = (6, 1 << 16) if target in INTERPRETERS else (12, 1 << 20)
    for op, program in zip(ops, programs, strict=True):
        if isinstance(op, Exception):
            yield _failure(op)
        else:
            # Eager takes each step of a loop in Python.
            count, most = (effort[0], 1 << 11) if "loops" in program.kind else effort
            chosen = calls or random_calls(program, op[0], program.source, count, most)
            yield _Trial(program, *op, device).run(chosen)


def _failure(error):
    if isinstance(error, AuthorError) and not isinstance(error, InternalError):
        return Verdict(REFUSED, error.cause)
    return Verdict(CRASHED, "".join(traceback.format_exception(error, limit=-4)))


def _interpreted(programs, target):
    for program in programs:
        try:
            traced = trace(**program.table)
        except Exception as error:
            yield error
        else:
            yield traced, INTERPRETERS[target](traced)


def _built(programs, target):
    tables = {f"op{at}": program.table for at, program in enumerate(programs)}
    try:
        built = package_for(tables, target, "cuda" if target == "cuda" else "cpu")
    except FailedOpsError as error:
        yield from (error.failures.get(name, AuthorError("a bad table")) for name in tables)
        return
    try:
        for name in tables:
            yield built.failures.get(name) or (built.ops[name].traced, getattr(built.module, name))
    finally:
        shutil.rmtree(built.project.root)


@dataclass
class _Trial:
    program: Program
    traced: object
    kernel: object
    device: str

    def run(self, calls):
        refusal, compared = None, 0
        for call in calls:
            try:
                verdict = self._judge(call)
            except Exception as error:
                return Verdict(CRASHED, _failure(error).detail, call)
            if verdict.status == WRONG:
                return verdict
            refusal = refusal or (verdict if verdict.status == REFUSED else None)
            compared += verdict.compared
        status, detail, call = (
            (REFUSED, refusal.detail, refusal.call) if refusal else (RIGHT, "", None)
        )
        return Verdict(status, detail, call, compared)

    def _arguments(self, call):
        """With a seed and a capacity, if the op takes them."""
        return call.arguments(self.program) | dict.fromkeys(
            self.traced.declaration.added, call.seed % 99
        )

    def _judge(self, call):
        arguments, function = self._arguments(call), self.program.function
        try:
            answers = [Expected(self.traced, function, arguments, hard=call.hard)]
        except Exception as error:
            return self._judge_error(call, arguments, error)
        if self.traced.gradient:
            floats = [at for at, x in enumerate(answers[0].results) if x.is_floating_point()]
            for left_out in [[], [floats[call.seed % len(floats)]]] if len(floats) > 1 else [[]]:
                try:
                    options = {"hard": call.hard, "left_out": left_out}
                    answers.append(Expected(self.traced, function, arguments, True, **options))
                except (RuntimeError, IndexError):  # a saved value was written, say
                    break
        moved = {x: v.to(self.device) if torch.is_tensor(v) else v for x, v in arguments.items()}
        for expected in answers:
            try:
                problem = expected.mismatch(self.kernel, moved, call.make_layout())
            except _FAILURES as error:
                if expected.may_raise():
                    continue
                if not (isinstance(error, ValueError) and _REFUSAL.match(str(error))):
                    raise
                return Verdict(REFUSED, f"at a call: {error}", call)
            if problem:
                return Verdict(WRONG, problem, call)
        return Verdict(RIGHT, compared=1)

    def _judge_error(self, call, arguments, error):
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        frames = traceback.extract_tb(error.__traceback__)
        line = next(self.program.lines[x.lineno - 2] for x in frames if x.name == "program")
        is_bad_value = _BAD_VALUE.search(cause) and _FROM_ARRAYS.search(line)
        # A device assert would end the process's use of the GPU.
        if _EXCUSED.search(cause) or self.device == "cuda":
            return Verdict(RIGHT)
        try:
            with torch.no_grad():
                self.kernel(**self._arguments(call))
        except _FAILURES:
            return Verdict(RIGHT)
        if is_bad_value and not must_raise(self.traced, self.program.function, arguments):
            return Verdict(RIGHT)
        return Verdict(WRONG, f"it returns, where eager raises {cause}", call)


def shrunk(program, verdict, target, tries):
    """A simpler program that fails too, and how it fails."""
    candidates = simpler_programs(program)
    while tries and (simpler := next(candidates, None)):
        tries -= 1
        found = judge(simpler, target, [verdict.call] if verdict.call else None)
        if found.status == verdict.status:
            program, verdict, candidates = simpler, found, simpler_programs(simpler)
    return program, verdict


def reproduction(program, verdict, target):
    """A script that shows it again."""
    notes = "".join(f"# {line}\n" for line in verdict.detail.splitlines())
    calls = f", [{verdict.call}]" * bool(verdict.call)
    return (
        f"{notes}from tests.fuzz.judge import Call, Program, judge\n"
        f"program = {program}\nprint(judge(program, {target!r}{calls}))\n"
    )
