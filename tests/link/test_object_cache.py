import shutil
import subprocess
from dataclasses import replace

import pytest

from aot.errors import AuthorError
from aot.link import objects
from aot.link.folder import RECORD_FILE, publish
from aot.link.objects import Compiler, Source
from aot.link.toolchain import check_python_toolchain, find_toolchain
from aot.store.cache import Cache

SOURCE = Source("a.cpp", '#include "outer.h"\nint answer() { return kAnswer; }\n', ("-O1", "-g0"))


@pytest.fixture
def headers(tmp_path, monkeypatch):
    folder = tmp_path / "headers"
    folder.mkdir()
    (folder / "outer.h").write_text('#include "inner.h"\n')
    (folder / "inner.h").write_text("const int kAnswer = 42;\n")
    monkeypatch.setattr(objects, "INCLUDE_DIRS", (folder,))
    monkeypatch.setattr(objects, "_ROOT", folder)
    return folder


@pytest.fixture
def compile_one(tmp_path, tmp_path_factory, headers):
    """Gives the object's bytes or the compiler's words, and whether the compiler ran."""

    def run(source=SOURCE, toolchain=None):
        scratch = tmp_path_factory.mktemp("scratch") / "a $b é"
        scratch.mkdir()
        compiler = Compiler(toolchain or find_toolchain(), Cache(tmp_path / "cache"), scratch, 1)
        reports = []
        (result,) = compiler.compile([source], lambda *report: reports.append(report))
        return result.file.read_bytes() if result.file else result.messages, bool(reports)

    return run


def test_only_a_change_of_input_compiles_again(compile_one, headers):
    first, compiled = compile_one()
    assert compiled
    assert compile_one() == (first, False)
    assert compile_one(replace(SOURCE, flags=("-O1", "-g0", "-DPRICE=$5 '")))[1]
    assert compile_one(toolchain=replace(find_toolchain(), identity="newer"))[1]
    (headers / "inner.h").write_text("const int kAnswer = 43;\n")
    second, compiled = compile_one()
    assert compiled
    assert second != first


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-1] + b"?"])
def test_a_damaged_entry_is_made_again(compile_one, tmp_path, damage):
    first, _ = compile_one()
    (entry,) = (file for file in (tmp_path / "cache").rglob("*") if file.is_file())
    entry.write_bytes(damage(entry.read_bytes()))
    assert compile_one() == (first, True)
    assert compile_one() == (first, False)


def test_a_cache_that_cannot_be_written_only_costs_time(compile_one, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    first, _ = compile_one()
    assert compile_one() == (first, True)


def test_a_failure_is_not_kept(compile_one):
    for _ in range(2):
        messages, compiled = compile_one(replace(SOURCE, text="int f() { return missing; }"))
        assert compiled
        assert "missing" in messages


@pytest.mark.skipif(not shutil.which("ccache"), reason="needs ccache")
def test_ccache_serves_a_second_build(compile_one, tmp_path, monkeypatch):
    monkeypatch.setenv("AOT_COMPILER_LAUNCHER", "ccache")
    monkeypatch.setenv("CCACHE_DIR", str(tmp_path / "ccache"))
    first, _ = compile_one()
    shutil.rmtree(tmp_path / "cache")
    assert compile_one() == (first, True)
    lines = subprocess.check_output(["ccache", "--print-stats"], text=True).splitlines()
    counts = {name: int(count) for name, count in map(str.split, lines)}
    assert counts["cache_miss"] == 1
    assert counts["direct_cache_hit"] + counts["preprocessed_cache_hit"] == 1


def test_a_launcher_gets_a_compiler_that_another_machine_can_find(compile_one, monkeypatch):
    monkeypatch.setenv("AOT_COMPILER_LAUNCHER", "echo")
    assert compile_one(toolchain=find_toolchain("g++"))[0].split()[0] == shutil.which("g++")


def test_missing_tools_say_what_to_install(monkeypatch, tmp_path):
    with pytest.raises(AuthorError, match="Install GCC 12"):
        find_toolchain("no-such-compiler")
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    with pytest.raises(AuthorError, match="python3-dev"):
        check_python_toolchain(find_toolchain())


@pytest.mark.parametrize(
    ("answers", "message"),
    [("riscv64-linux-gnu", "compiles for riscv64"), ("$(uname -m)", "GCC 9.4.0, which is too old")],
)
def test_a_compiler_that_cannot_serve_is_refused(tmp_path, answers, message):
    (tmp_path / "cxx").write_text(f'[ "$1" = -dumpmachine ] && echo {answers} || echo 9.4.0')
    with pytest.raises(AuthorError, match=message):
        find_toolchain(f"sh {tmp_path / 'cxx'}")


def test_publishing_replaces_only_what_a_build_wrote(tmp_path):
    for folder, name in (("new", RECORD_FILE), ("old", RECORD_FILE), ("old", "x"), ("own", "x")):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / name).write_text(folder)
    publish(tmp_path / "new", tmp_path / "old")
    assert [file.read_text() for file in (tmp_path / "old").iterdir()] == ["new"]
    with pytest.raises(AuthorError, match="no build wrote"):
        publish(tmp_path / "new", tmp_path / "own")
    assert (tmp_path / "own" / "x").read_text() == "own"
