import json
import os
import re
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from aot.commands.main import main
from aot.driver.verify import import_package
from tests.commands.projects import HEAD, ROOT, aot, python, unpack, write

OPS = '''\
import torch
from helper import FACTOR

TABLE = torch.arange(500.0)


def scale(double, größe=2.0):
    """Awkward */ in "C" and \\""" in Python: \\\\ ??/ $HOME é"""
    return double * größe * FACTOR


def look_up(at):
    return TABLE[at]
'''
MANIFEST = f"""{HEAD.format(name="Awkward.Kernels")}
[tool.aot.ops.scale]
function = "ops:scale"
args = {{ double = "float32[N]", "größe" = "float" }}
sizes = [{{ N = 1000 }}]

[tool.aot.ops.look_up]
function = "ops:look_up"
args = {{ at = "int64[N]" }}
samples = {{ at = [0, 500] }}
"""
FILES = {"pyproject.toml": MANIFEST, "ops.py": OPS, "helper.py": "FACTOR = 3\n"}


def build(project, output, *flags, **variables):
    done = aot("build", project, "-o", output, "--cuda", "9.0", *flags, **variables)
    (wheel,) = output.iterdir()
    return wheel, done


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return write(tmp_path_factory.mktemp("commands") / "my $project é", FILES)


@pytest.fixture(scope="module")
def built(project):
    scratch = project.parent / "t $mp é"
    scratch.mkdir()
    return build(
        project, project.parent / "wheels", TMPDIR=str(scratch), PYTHONDONTWRITEBYTECODE=""
    )


def test_the_build_sums_up_and_leaves_the_project_alone(project, built):
    wheel, done = built
    assert re.fullmatch(r"awkward_kernels-1.0-cp311-abi3-manylinux_2_\d+_x86_64.whl", wheel.name)
    assert re.search(r"targets +baseline, sm_90, ptx\n", done.stdout)
    assert re.search(r"verified +baseline", done.stdout)
    assert "look_up embeds 2.0 kB of captured tensors" in done.stderr
    assert "\r" not in done.stderr
    assert sorted(os.listdir(project)) == sorted(FILES)


def test_the_wheel_needs_no_torch_and_no_tools(built, tmp_path):
    script = """if True:
        import sys
        sys.modules.update(torch=None, aot=None, triton=None, cffi=None)
        import numpy, Awkward_Kernels as kernels
        print(kernels.scale(numpy.ones(2, "float32"), größe=5), kernels.scale.__doc__)
    """
    output = python("-c", script, path=[unpack(built[0], tmp_path)], PATH="").stdout
    assert output.startswith("[15. 15.]")
    assert 'Awkward */ in "C" and """ in Python: \\ ??/ $HOME é' in output


@pytest.mark.skipif("CXX" in os.environ, reason="the tag follows that compiler's glibc")
def test_the_tag_is_true(built):
    wheel = built[0]
    assert "manylinux_2_17_x86_64" in wheel.name
    report = " ".join(python("-m", "auditwheel", "show", wheel).stdout.split())
    assert int(re.search(r'platform tag: "manylinux_2_(\d+)_x86_64"', report)[1]) <= 17
    python("-m", "abi3audit", "--strict", wheel)


def test_another_folder_gives_the_same_bytes_and_no_path(project, built, tmp_path):
    copy = shutil.copytree(project, tmp_path / "elsewhere")
    cold = {"AOT_CACHE_DIR": str(tmp_path / "cache"), "PYTHONHASHSEED": "7"}
    assert build(copy, tmp_path / "out", **cold)[0].read_bytes() == built[0].read_bytes()
    with zipfile.ZipFile(built[0]) as archive:
        contents = b"".join(map(archive.read, archive.namelist()))
    for path in (ROOT, project.parent, "site-packages"):
        assert os.fsencode(path) not in contents


def test_builds_at_once_see_their_own_helper_modules(built, tmp_path):
    import numpy as np

    def scaled_by(factor):
        folder = write(tmp_path / str(factor), FILES | {"helper.py": f"FACTOR = {factor}\n"})
        aot("build", folder, "-o", folder, "--format", "package", "--only", "scale", "--no-verify")
        return folder / "Awkward_Kernels"

    with ThreadPoolExecutor() as threads:
        modules = [import_package(folder) for folder in threads.map(scaled_by, (4, 5))]
    assert [module.scale(np.ones(1, np.float32))[0] for module in modules] == [8, 10]


def test_the_c_format_holds_nothing_of_python(project, built, tmp_path):
    assert "verified" in aot("build", project, "--format", "c", "-o", tmp_path).stdout
    files = {str(file.relative_to(tmp_path)) for file in tmp_path.rglob("*") if file.is_file()}
    headers = {f"include/{name}.h" for name in ("Awkward_Kernels", "aot/abi", "aot/extern")}
    notices = "share/doc/Awkward_Kernels/THIRD-PARTY-NOTICES.txt"
    library = {"lib/libAwkward_Kernels.so", "lib/libAwkward_Kernels.weights"}
    assert files == {*library, notices, *headers}
    assert "Triton" not in (tmp_path / notices).read_text()


def test_the_wheel_carries_the_notices_of_what_it_embeds(built):
    with zipfile.ZipFile(built[0]) as archive:
        text = archive.read("Awkward_Kernels/THIRD-PARTY-NOTICES.txt").decode()
    assert "Philippe Tillet" in text and "NVIDIA" in text
    assert ("Zig contributors" in text) == ("Rich Felker" in text) == ("CXX" not in os.environ)


def test_inspect(built, capsys):
    main(["inspect", str(built[0])])
    text = capsys.readouterr().out
    assert "scale(double: float32[N], größe: float)" in text
    assert re.search(r"sm_90 +[\d.]+ kB +5\d\d\n", text)
    main(["inspect", "--json", str(built[0])])
    record = json.loads(capsys.readouterr().out)
    used = record["ops"]["scale"]["variants"][0]["gpu_kernels"][0]["resources"]["sm_90"]
    assert record["format"] == 1
    assert used["registers"] > 0
    assert used["spill_bytes"] == 0


def test_verify_finds_the_op_that_is_not_eager_s(built, tmp_path):
    changed = write(tmp_path, FILES | {"helper.py": "FACTOR = 3.01\n"})
    report = aot("verify", changed, built[0], status=1).stderr
    assert "1 op failed\n\nscale:" in report


def test_explain(project):
    text = aot("explain", project, "scale").stdout
    assert "scale: 1 kernel" in text
    assert "reads double: 4 * N bytes (4.0 kB)" in text
    assert "aot::Code" in text


def test_bench_times_every_contender(project, built, tmp_path):
    figures, chart = tmp_path / "figures.json", tmp_path / "chart.png"
    flags = ["--wheel", built[0], "--only", "scale", "--json", figures, "--plot", chart]
    # Inductor's own compile would take most of a minute.
    assert "1 case" in aot("bench", project, *flags, TORCHDYNAMO_DISABLE="1").stdout
    (case,) = json.loads(figures.read_text())["cases"]
    assert (case["case"], case["sizes"]) == ("scale", {"N": 1000})
    assert all(case[contender] > 0 for contender in ("copy", "eager", "inductor", "ours"))
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_every_failure_is_reported_and_may_be_left_out(tmp_path):
    functions = {
        "ordered": "a.mode().values",
        "noisy": "a + torch.poisson(a)",
        "product": "a @ a",
    }
    source = "import torch\n" + "".join(f"def {f}(a): return {x}\n" for f, x in functions.items())
    manifest = HEAD.format(name="mixed") + "".join(
        f'ops.{name} = {{ function = "ops:{name}", args = {{ a = "float32[N, N]" }} }}\n'
        for name in functions
    )
    write(tmp_path, {"ops.py": source, "pyproject.toml": manifest})
    checked = aot("check", cwd=tmp_path, status=1)
    built = aot("build", "--keep-going", cwd=tmp_path, status=1)
    for report in (checked.stderr, built.stderr):
        assert re.search(r"2 ops failed.*ops.py:2: .*mode.*ops.py:3: .*poisson", report, re.DOTALL)
        assert "Traceback" not in report
    assert checked.stdout.split()[:2] == ["ok", "product"]
    (wheel,) = (tmp_path / "wheels").iterdir()
    assert wheel.name.startswith("mixed-1.0+partial-")


def test_a_module_that_another_hides_is_named(tmp_path):
    tables = "".join(
        f'ops.{name} = {{ function = "{name}:f", args = {{ x = "float32[N]" }} }}\n'
        for name in ("signal", "mylib")
    )
    files = dict.fromkeys(["own/signal.py", "own/src/mylib.py", "site/mylib.py"], "f = abs")
    write(tmp_path, files | {"own/pyproject.toml": HEAD.format(name="hidden") + tables})
    report = aot("check", tmp_path / "own", path=[tmp_path / "site"], status=1).stderr
    assert "own/signal.py is hidden by" in report
    assert "src/mylib.py is hidden by" in report


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["check", "{}/nowhere"], "aot init"),
        (["build", "{}", "--only", "scael"], "Did you mean `scale`"),
        (["check", "{}", "--only", ","], "names no op"),
        (["build", "{}", "--cpu", "avx3"], "is not a CPU tier"),
        (["bench", "{}", "--plot", "chart.foo"], "cannot draw"),
        (["inspect", "{}/ops.py"], "is no wheel"),
        (["inspect", "{}/gone.whl"], "No such file"),
        (["init", "{}"], "exists already"),
    ],
)
def test_mistakes_get_a_message(project, capsys, words, message):
    with pytest.raises(SystemExit, match="1"):
        main([word.format(project) for word in words])
    assert message in capsys.readouterr().err
