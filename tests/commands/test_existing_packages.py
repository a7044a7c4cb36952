"""Kernels inside a package that was there first."""

import sys
import sysconfig

import pytest

from aot.commands.main import main
from tests.commands.projects import HEAD, aot, python, unpack, write

FAST = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_fast", NULL, -1};
PyMODINIT_FUNC PyInit__fast(void) {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "FACTOR", 3);
  return module;
}
"""
INIT = """
import mylib._kernels.runtime
from ._fast import FACTOR
from ._kernels import *

runtime.set_num_threads(mylib._kernels.runtime.info()["threads"] * 0 + 3)
thrice = scaled
"""
MANIFEST = f"""{HEAD.format(name="mylib")}
module = "mylib._kernels"
ops.scaled = {{ function = "mylib.functions:scaled", args = {{ x = "int32[N]" }} }}
"""
FILES = {
    "pyproject.toml": MANIFEST,
    "mylib/__init__.py": INIT,
    "mylib/functions.py": "from ._fast import FACTOR\ndef scaled(x): return x * FACTOR\n",
    "mylib/fast.c": FAST,
}
SETUP = """
from setuptools import Extension, setup
from setuptools.command.build_py import build_py

class Stamping(build_py):
    def run(self):
        super().run()
        open(f"{self.build_lib}/mylib/stamp.txt", "w").close()

setup(ext_modules=[Extension("mylib._fast", ["mylib/fast.c"])], cmdclass={"build_py": Stamping})
"""
TABLE = '[tool.setuptools]\next-modules = [{ name = "mylib._fast", sources = ["mylib/fast.c"] }]'


@pytest.mark.parametrize("declared", [{"setup.py": SETUP}, {"pyproject.toml": MANIFEST + TABLE}])
def test_a_package_with_its_own_extension(tmp_path, declared):
    project = write(tmp_path / "project", FILES | declared)
    log = tmp_path / "compiles"
    write(tmp_path, {"cc.sh": f'echo "$*" >> {log}; exec gcc "$@"'})
    aot("build", project, "-o", tmp_path, CC=f"sh {tmp_path}/cc.sh")
    assert log.read_text().count("-c mylib/fast.c") == 1
    assert {str(x.relative_to(project)) for x in project.rglob("*.*")} == {*FILES, *declared}
    (wheel,) = tmp_path.glob("*.whl")
    version = f"cp3{sys.version_info.minor}"
    assert wheel.name.startswith(f"mylib-1.0-{version}-{version}-manylinux_2_")
    site = unpack(wheel, tmp_path / "site")
    assert (site / f"mylib/_fast{sysconfig.get_config_var('EXT_SUFFIX')}").exists()
    assert (site / "mylib/stamp.txt").exists() == ("setup.py" in declared)
    code = "import mylib, numpy; print(mylib.thrice(numpy.int32([2])), mylib.runtime.info())"
    output = python("-c", code, path=[site]).stdout
    assert output.startswith("[6]") and "'threads': 3" in output


def test_an_extension_that_does_not_compile_is_named(tmp_path):
    write(tmp_path, FILES | {"setup.py": SETUP, "mylib/fast.c": "not C"})
    report = aot("check", tmp_path, status=1).stderr
    assert "fast.c:1" in report and "an extension module does not build" in report
    assert "Traceback" not in report


NAMELESS = 'tool.aot = { module = "m", ops.f = { function = "torch:neg", args = { x = "i8[N]" } } }'
PLAIN = HEAD.format(name="plain") + 'ops.f = { function = "torch:neg", args = { x = "i8[N]" } }\n'


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"pyproject.toml": NAMELESS}, "a wheel needs a name"),
        ({"pyproject.toml": PLAIN.replace('"1.0"', '"one"')}, "must be pep440"),
        ({"pyproject.toml": PLAIN, "setup.py": "\nimport not_there"}, "setup.py:2: ModuleNot"),
        (
            {"pyproject.toml": PLAIN.replace("cuda = []", ""), "aot-tuning.json": "{"},
            "aot-tuning.json",
        ),
        (
            {
                "pyproject.toml": PLAIN.replace("} }", '}, samples = "drawn:make" }'),
                "drawn.py": "def make(sizes, dtypes): return {'y': 1}",
            },
            "returns `y`",
        ),
        (
            {
                "pyproject.toml": PLAIN.replace("torch:neg", "many:f"),
                "many.py": "def f(x): return tuple(x + 1 for _ in range(250))",
            },
            "past the limit of 250",
        ),
        (
            {
                "pyproject.toml": PLAIN.replace("ops.f", "ops.f_by_2")
                + 'ops.f = { function = "by:f", args.x = "i8[N]", constants.by = [1, 2] }',
                "by.py": "def f(x, by): return x + by",
            },
            "both need the C name",
        ),
    ],
)
def test_check_rejects_what_build_would(tmp_path, monkeypatch, capsys, files, message):
    monkeypatch.setattr(sys, "path", [*sys.path])
    with pytest.raises(SystemExit):
        main(["check", "-j0", str(write(tmp_path, files))])
    assert message in capsys.readouterr().err


def test_another_backend_keeps_its_metadata_and_its_setup_script(tmp_path):
    system = '\nbuild-system.build-backend = "setuptools.build_meta"'
    write(tmp_path, {"pyproject.toml": NAMELESS + system, "setup.py": "1 / 0"})
    assert main(["check", "-j0", str(tmp_path)]) == 0
    write(tmp_path, {"pyproject.toml": NAMELESS})
    assert main(["check", "-j0", "--format", "c", str(tmp_path)]) == 0
