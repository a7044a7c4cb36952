"""What the first release reads and writes. Every later one must take `format1/` as it stands."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from aot import pipeline
from aot.commands.common import with_ops
from aot.commands.main import main
from aot.cuda.fused import kernel_key
from aot.cuda.tune import tuning
from aot.driver.options import Options
from aot.driver.progress import Progress
from aot.driver.record import built_part_of
from aot.driver.verify import import_package
from aot.errors import AuthorError
from aot.fuse.plan import make_plan
from aot.link.built import open_built
from aot.manifest.load import load_project
from tests.trace.tracing import trace

SAMPLE = Path(__file__).with_name("format1")
RECORD = json.loads((SAMPLE / "aot-build.json").read_text())


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    project = with_ops(load_project(SAMPLE), ["scale", "accumulate", "advance"])
    project = replace(project, cpu=("baseline",), cuda=())
    # Zig would first spend a minute on its C++ library.
    options = Options(verify=False, jobs=1, compiler="g++")
    with pipeline.build(project, options, Progress(quiet=True)) as built:
        return shutil.copytree(built.folder, tmp_path_factory.mktemp("format1") / "sample")


def test_the_manifest():
    project = load_project(SAMPLE)
    assert (project.module, project.name, project.path) == ("sample", "sample", SAMPLE)
    assert project.externs["sample::advance"].libraries == ("m",)
    scale, unbuilt = project.ops["scale"], project.ops["unbuilt"]
    assert (scale.backward, scale.sizes) == (("x",), ({"...": 8, "D": 64},))
    assert [need.text for need in scale.require] == ["D <= 65536"]
    assert (len(unbuilt.dtypes), unbuilt.backward) == (3, True)
    assert unbuilt.cuda_function == "sample_ops:unbuilt_on_gpu"
    assert unbuilt.samples == "sample_ops:unbuilt_samples"


def test_the_tuning_file():
    (entry,) = tuning.read(SAMPLE / "aot-tuning.json")
    assert entry.key == ("6b64884fd129c89c", 8192, 16384)
    assert (entry.op, entry.architecture, entry.tuned_us) == ("scale float32", "sm_90", 135.9)


def test_what_a_check_would_report_is_no_part_of_a_tuning_entrys_key():
    (variant,) = trace(lambda x, i: x[i], {"x": "float32[N]", "i": "int64[M]"}).variants
    assert kernel_key(*make_plan(variant.program).steps) == "d0fd8a25419264eb"


def test_the_record(capsys):
    assert main(["inspect", "--kernels", str(SAMPLE)]) == 0
    assert "scale(x: T[..., D], gain: T[D], shift: float?)  8 variants" in capsys.readouterr().out
    with open_built(SAMPLE) as (_, record):
        assert list(built_part_of(load_project(SAMPLE), record).ops) == ["scale", "accumulate"]


def test_today_s_record_keeps_every_key(package):
    with open_built(package) as (_, record):
        assert RECORD.keys() <= record.keys()
        assert RECORD["ops"]["scale"].keys() <= record["ops"]["scale"].keys()


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("pyproject.toml", load_project),
        ("aot-tuning.json", tuning.read),
        ("aot-build.json", lambda file: open_built(file.parent).__enter__()),
    ],
)
def test_a_newer_format_is_refused(tmp_path, name, read):
    text = (SAMPLE / name).read_text()
    for spelling in ("format = ", '"format": ', '"format":'):
        text = text.replace(f"{spelling}1", f"{spelling}2")
    (tmp_path / name).write_text(text)
    with pytest.raises(AuthorError, match=r"format.* 2\b"):
        read(tmp_path / name)


@pytest.mark.parametrize("text", [b"", b"[]", b"{}", b"\xff{"])
def test_a_damaged_record_is_refused(tmp_path, text):
    (tmp_path / "aot-build.json").write_bytes(text)
    with pytest.raises(AuthorError, match="damaged"), open_built(tmp_path):
        pass


def test_a_c_program_with_the_first_headers(package, tmp_path):
    library = [package / "lib/libsample.so", f"-Wl,-rpath,{package / 'lib'}"]
    subprocess.run(["gcc", SAMPLE / "caller.c", *library, "-o", tmp_path / "caller"], check=True)
    lines = subprocess.check_output([tmp_path / "caller"], text=True).splitlines()
    assert lines == ["1 baseline 0", "3.5 8.5", "3 8", "10 15", "1 1 1 1"]


def test_an_extern(package):
    assert import_package(package).advance(np.ones(2), 0.5, 4, True).tolist() == [-1, -1]
