"""Plants faults, and sees which of them the default check catches."""

import itertools
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

from aot.cpu.tiers import TIERS
from aot.driver.coverage import schedules_of
from aot.driver.lower import LoweredOp, LoweredVariant, lower
from aot.errors import AuthorError
from aot.fuse.plan import make_plan
from aot.reference.check import check_built_op, check_op
from aot.reference.interpreted import interpreted
from aot.store.cache import Cache
from tests.harness import build
from tests.mutation.faults import Fault, faults_of, schedule_faults_of
from tests.mutation.programs import PROGRAMS, SCHEDULED
from tests.mutation.witness import can_change_a_result
from tests.trace.tracing import trace

CAUGHT, MISSED, HARMLESS = "caught", "missed", "harmless"


@dataclass(frozen=True)
class Outcome:
    program: str
    kind: str
    fault: str
    verdict: str


def in_programs(each, seed=0, names=PROGRAMS, tier=None):
    """So many faults in each program. With a tier they are compiled, and else interpreted."""
    for name in names:
        table = PROGRAMS[name]
        traced, function = trace(**table), table["function"]
        chosen = _evenly(faults_of(traced), random.Random(f"{name} {seed}"))
        found = ((x, _changes_interpreted(traced, x)) for x in chosen)
        faults = dict(itertools.islice((x for x in found if x[1] is not None), each))
        if tier is None:
            check_op(traced, function, {"the sound program": interpreted(traced)})
        else:
            built = _compiled(table, [None, *faults], tier)
            assert not _is_caught(built, 0, function, tier), f"{name} fails with no fault"
        for at, (fault, changes) in enumerate(faults.items(), 1):
            if tier is None:
                faulty = fault.planted_in(traced)
                caught = _fails(check_op, faulty, function, {"the mutant": interpreted(faulty)})
            else:
                kernels = built.module.op0, getattr(built.module, f"op{at}")
                changes = can_change_a_result(traced, *kernels, fault)
                caught = _is_caught(built, at, function, tier)
            verdict = HARMLESS if not changes else CAUGHT if caught else MISSED
            yield Outcome(name, fault.kind, fault.text, verdict)


def in_schedules(tier, names=SCHEDULED, every=1):
    """A fault in each schedule, and in each stride that it reads. These are always compiled."""
    for name in names:
        table = SCHEDULED[name]
        traced = trace(**table)
        plan = make_plan(traced.variants[0].program)
        op = LoweredOp(traced, (LoweredVariant(plan, None, {}),), None)
        # Less those that are proved never to be chosen.
        live = {x.label.partition(": ")[2] for x in schedules_of(op, [tier])}
        faults = [x for x in schedule_faults_of(plan, TIERS[tier]) if x.schedule in live][::every]
        built = _compiled(table, [None, *faults], tier)
        assert not _is_caught(built, 0, table["function"], tier), f"{name} fails with no fault"
        for at, fault in enumerate(faults, 1):
            caught = _is_caught(built, at, table["function"], tier)
            yield Outcome(name, fault.kind, fault.text, CAUGHT if caught else MISSED)


def _evenly(faults, rng):
    """In a random order that takes each kind in turn."""
    rng.shuffle(faults)
    kinds = dict.fromkeys(fault.kind for fault in faults)
    turns = itertools.zip_longest(*([x for x in faults if x.kind == kind] for kind in kinds))
    return [fault for turn in turns for fault in turn if fault]


def _changes_interpreted(traced, fault):
    """None for a fault that reads out of bounds, which could do anything."""
    try:
        faulty = interpreted(fault.planted_in(traced))
        return can_change_a_result(traced, interpreted(traced), faulty, fault)
    except AssertionError as error:
        if "out of bounds" not in str(error):
            raise
        return None


def _compiled(table, faults, tier):
    """A package with an op for each fault."""
    by_name = {f"op{at}": fault for at, fault in enumerate(faults)}

    def lower_with_fault(project, traced, tiers, cache, jobs):
        fault = by_name[traced.declaration.name]
        if fault is None or isinstance(fault, Fault):
            planted = fault.planted_in(traced) if fault else traced
            return lower(project, planted, tiers, cache, jobs)
        # The program is the sound one, so its code must stay out of the real cache.
        with (
            tempfile.TemporaryDirectory() as scratch,
            mock.patch("aot.cpu.scheduled.variants_of", fault.variants_of),
        ):
            return lower(project, traced, tiers, Cache(Path(scratch)), jobs)

    with mock.patch("aot.pipeline.lower", lower_with_fault):
        return build(dict.fromkeys(by_name, table), cpu=(tier,))


def _is_caught(built, at, function, tier):
    op, kernels = built.ops[f"op{at}"], {tier: getattr(built.module, f"op{at}")}
    return _fails(check_built_op, op.traced, function, kernels, "cpu", schedules_of(op, [tier]))


def _fails(check, *arguments):
    try:
        check(*arguments)
    except AuthorError as error:
        if "differs from eager" not in error.cause:
            raise
        return True
    return False
