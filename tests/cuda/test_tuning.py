"""`aot tune`, and what builds make of its file."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import aot
from aot.commands.main import main
from aot.cuda.dispatches import dispatches_of
from aot.cuda.generate import explain, generate
from aot.cuda.model import Request
from aot.cuda.toolchain.compile import Compiler
from aot.cuda.tune import tuning
from aot.cuda.tune.search import Case as TunedCase
from aot.cuda.tune.search import Search
from aot.driver.lower import trace, variant_label
from aot.errors import AuthorError
from aot.fuse.plan import make_plan
from aot.manifest.load import load_project
from aot.reference.check import Expected
from aot.store.cache import default_cache_folder
from tests.cuda import interpreter
from tests.cuda.cases import Case

CACHE = default_cache_folder() / "cuda"
DOUBLE = Case(lambda x: x * 2, {"x": "float32[N]"})
SCHEDULE = "flat 1x1024x4 warps=8 dense"
PROJECT = """
[project]
name = "tuned"
version = "1"
[tool.aot]
cuda = ["sm_80", "sm_90", "sm_100", "sm_120"]
[tool.aot.ops.norm]
function = "tuned_ops:norm"
args = { x = "float32[M, N]" }
sizes = [{ M = 4096, N = 300 }]
"""


def entry_for(trial):
    return tuning.Entry("double", trial.steps[0].key, "sm_90", 4000, 1, SCHEDULE, 9.0, 8.0)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "aot-tuning.json"


@pytest.fixture
def project(tmp_path):
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    (tmp_path / "tuned_ops.py").write_text("def norm(x):\n    return x / x.sum(-1, True)\n")
    return tmp_path


class ScriptedDevice:
    """Runs kernels in the interpreter. The larger a grid, the longer it is said to take."""

    def __init__(self, broken_grid=None):
        self.broken_grid = broken_grid

    def load(self, source, kernel):
        pass

    def start(self, launch, grid, values):
        self.blocks = grid[0]
        interpreter.start(launch, grid, values)
        if grid[0] == self.broken_grid:
            [x for x in values if isinstance(x, torch.Tensor)][-1][0] = 77

    def time(self, run, repeats):
        run()
        return 10.0 * self.blocks


def search_with(device):
    trial = DOUBLE.at({"N": 4000})
    expected = Expected(DOUBLE.traced, DOUBLE.function, trial.arguments)
    case = TunedCase(Request("double", trial.plan), trial.variant, trial.sizes, expected, "cpu")
    (outcome,) = Search("sm_90", device, None, 1).outcomes(case)
    return outcome


def test_the_fastest_candidate_wins():
    outcome = search_with(ScriptedDevice())
    assert outcome.entry == replace(entry_for(DOUBLE.at({"N": 9})), default_us=40, tuned_us=10)


def test_a_candidate_with_a_wrong_answer_is_passed_over():
    outcome = search_with(ScriptedDevice(broken_grid=1))
    assert outcome.wrong == (SCHEDULE,)
    assert outcome.entry.tuned_us == 20


def test_an_entry_serves_its_architecture_and_sizes_near_its_own(file):
    trial = DOUBLE.at({"N": 4000})
    tuning.write(file, [entry_for(trial)])
    assert tuning.read(file) == [entry_for(trial)]
    code = generate([Request("double", trial.plan)], ["sm_80", "sm_90"], CACHE, file, jobs=1)
    tuned, *defaults = code.kernels[0]
    assert (tuned.schedule, list(tuned.resources), code.notes) == (SCHEDULE, ["sm_90"], ())
    assert all(len(kernel.resources) == 2 for kernel in defaults)
    (route,) = tuning.routes(entry_for(trial), trial.steps[0])
    assert [DOUBLE.at({"N": n}).call().fits(route) for n in (400, 5000, 40000)] == [0, 1, 0]


@pytest.mark.parametrize("change", [{"kernel": "0" * 16}, {"schedule": "rows 3x3x3 warps=99"}])
def test_a_stale_entry_is_named_and_left_unused(file, change):
    trial = DOUBLE.at({"N": 4000})
    tuning.write(file, [replace(entry_for(trial), **change)])
    request = Request("double", trial.plan)
    (note,) = generate([request], ["sm_90"], CACHE, file, jobs=1).notes
    assert "double" in note and "aot tune" in note
    defaults = [route.schedule for route in trial.steps[0].default_routes(Compiler([]))]
    assert [kernel.schedule for kernel in explain(request, file)] == defaults


def test_tuning_again_keeps_other_sizes_and_gpus_and_drops_what_is_stale():
    entry = entry_for(DOUBLE.at({"N": 9}))
    kept = [replace(entry, rows=7), replace(entry, architecture="sm_80", kernel="old")]
    before = [entry, replace(entry, kernel="old"), *kept]
    assert tuning.revised(before, "double", "sm_90", {entry.key: None}) == kept


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{", "damaged"),
        ("[]", "damaged"),
        ('{"format": 2}', "format 2"),
        ('{"format": 1, "entries": [{}]}', "damaged"),
    ],
)
def test_an_unreadable_file_is_refused(file, text, cause):
    file.write_text(text)
    with pytest.raises(AuthorError, match=cause):
        tuning.read(file)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_the_command_says_that_it_needs_a_gpu(project, capsys):
    with pytest.raises(SystemExit):
        main(["tune", str(project), "--jobs", "0"])
    assert "needs an NVIDIA GPU" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_command_writes_a_file(project, file):
    assert main(["tune", str(project)]) == 0
    assert json.loads(file.read_text())["format"] == tuning.FORMAT


def test_the_first_releases_entries_still_apply():
    project = load_project(Path(aot.__file__).parents[1] / "kernels")
    entry = tuning.Entry(
        *("column_sum float32", "6b64884fd129c89c", "sm_90", 8192, 16384),
        *("columns 32x8x4 warps=8 unroll=8 split dense magic_zero", 139.9, 135.7),
    )
    for each in (entry, *tuning.read(project.root / "aot-tuning.json")):
        name = each.op.split()[0]
        traced = trace(project, name)
        (variant,) = (x for x in traced.variants if variant_label(name, traced, x) == each.op)
        dispatches = dispatches_of(make_plan(variant.program))
        (dispatch,) = (x for x in dispatches if tuning.applies(each, x))
        assert tuning.routes(each, dispatch)[0].schedule == each.schedule
