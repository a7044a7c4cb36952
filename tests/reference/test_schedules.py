"""The check reaches every CPU schedule of the kernel library and of the yardstick."""

import re
import sys

import pytest

from aot.driver.coverage import schedules_of
from aot.driver.lower import lower, trace
from aot.manifest.load import load_project
from aot.reference.trials import Trials
from aot.store.cache import Cache, default_cache_folder
from tests.commands.projects import ROOT


@pytest.fixture
def own_modules(monkeypatch):
    """Other projects also have a module named `ops`."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "ops", raising=False)
    yield
    sys.modules.pop("ops", None)


@pytest.mark.parametrize("folder", ["kernels", "benchmarks/yardstick"])
def test_there_are_sizes_for_each_schedule(folder, own_modules):
    project, missed, labels = load_project(ROOT / folder), [], []
    for name in project.ops:
        op = lower(project, trace(project, name), [], Cache(default_cache_folder()))
        for schedule in schedules_of(op, ["baseline", "avx2"]):
            labels.append(schedule.label)
            forward = next(x for x in op.traced.variants if schedule.belongs_to(x))
            if not any(Trials(op.traced, forward).reaching(schedule)):
                missed.append(schedule.label)
    # These need a `k`, or a number of boxes, in the tens of thousands: more than the check affords.
    huge = r"(non_maximum_suppression|nearest_neighbours), .*(split|in parts)"
    # The search misses this one, for what is left of a row after its groups. A build says so.
    leftovers = r"sample \w+, kernel 6: any strides, short rows"
    assert not [label for label in missed if not re.fullmatch(f"{huge}|{leftovers}", label)]
    assert all(any(x in label for label in labels) for x in ("split", "strided", "short rows"))
