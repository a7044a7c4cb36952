"""The C++ compiler: Clang from the `ziglang` package, or the one that CXX names."""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from aot.errors import AuthorError
from aot.store.cache import digest

OLDEST_GLIBC = "2.17"
MACHINES = ("x86_64", "aarch64")
# Zig's cache of support libraries, within a build's scratch folder.
ZIG_CACHE = "zig-support"
# A distribution's compiler may assume a newer processor than a wheel's tag promises.
_BASELINES = {"x86_64": "-march=x86-64", "aarch64": "-march=armv8-a"}
_OLDEST_GCC = 12
_OTHER_COMPILER = f"Install GCC {_OLDEST_GCC} or later, or Clang, or unset CXX."


@dataclass(frozen=True)
class Toolchain:
    machine: str
    command: tuple[str, ...]
    # With a private copy of the C++ standard library, which only externs need, and without.
    link_command: tuple[str, ...]
    plain_link_command: tuple[str, ...]
    # Leaves out the compiler's support routines, where those would first have to be built.
    bare_link_command: tuple[str, ...]
    # Changes whenever the compiler's output may.
    identity: str
    is_clang: bool
    is_zig: bool
    # For every compile.
    flags: tuple[str, ...]
    launcher: tuple[str, ...]


def find_toolchain(compiler: str | None = None, machine: str | None = None) -> Toolchain:
    machine = machine or platform.machine()
    if platform.system() != "Linux" or machine not in MACHINES:
        way_out = f"Build on Linux, for {' or '.join(MACHINES)}."
        raise AuthorError(f"cannot build for {machine} on {platform.system()}", way_out)
    if named := (compiler or os.environ.get("CXX", "")).strip():
        command = _installed(named, "CXX", _OTHER_COMPILER)
        plain_link_command = (*command, "-Wl,--as-needed", "-static-libgcc")
        link_command = (*plain_link_command, "-static-libstdc++")
        bare_link_command = plain_link_command
        version = _checked_version(command, machine)
    else:
        zig, target = _zig(), ("-target", f"{machine}-linux-gnu.{OLDEST_GLIBC}")
        command = link_command = (zig, "c++", *target)
        plain_link_command = (zig, "cc", *target)
        bare_link_command = (*plain_link_command, "-rtlib=none")
        version = run([zig, "version"])
    launcher = os.environ.get("AOT_COMPILER_LAUNCHER", "")
    flags = (_BASELINES[machine],) if named else ()
    return Toolchain(
        machine,
        command,
        link_command,
        plain_link_command,
        bare_link_command,
        digest(version, *command[1:], *flags),
        not named or "clang" in version,
        not named,
        flags,
        _installed(launcher, "AOT_COMPILER_LAUNCHER", "Install it, or unset the variable."),
    )


def python_include_dirs() -> list[Path]:
    return list(dict.fromkeys(Path(sysconfig.get_path(n)) for n in ("include", "platinclude")))


def check_python_toolchain(toolchain: Toolchain) -> None:
    """Refuses at once what the Python extension, which is compiled last, would fail on."""
    if toolchain.machine != platform.machine():
        way_out = "Add --format c, or build the wheel on such a machine."
        raise AuthorError(f"only the C library can be built here for {toolchain.machine}", way_out)
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        way_out = "Build with a Python that has the GIL, or add --format c --no-verify."
        raise AuthorError("a package cannot be built for free-threaded Python", way_out)
    if not (header := python_include_dirs()[0] / "Python.h").is_file():
        raise AuthorError(
            f"there is no {header}",
            "Install Python's headers: python3-dev on Debian and Ubuntu, python3-devel on Fedora.",
        )


def environment_for(scratch: Path) -> dict[str, str]:
    """Keeps zig from writing anywhere else."""
    caches = {"ZIG_GLOBAL_CACHE_DIR": ZIG_CACHE, "ZIG_LOCAL_CACHE_DIR": "zig"}
    return os.environ | {variable: str(scratch / name) for variable, name in caches.items()}


def run(command: list[str], scratch: Path | None = None, cwd: Path | None = None) -> str:
    """The tool's output. If it fails, its own words go to the author."""
    done = subprocess.run(
        command,
        cwd=cwd or scratch,
        env=environment_for(scratch) if scratch else None,
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
    )
    if done.returncode:
        raise AuthorError(f"`{Path(command[0]).name}` failed:\n{done.stderr.rstrip()}")
    return done.stdout


def _checked_version(command: tuple[str, ...], machine: str) -> str:
    version, target, number = (
        run([*command, flag]).strip() for flag in ("--version", "-dumpmachine", "-dumpversion")
    )
    if target.partition("-")[0] != machine:
        way_out = "Name a cross-compiler, or unset CXX."
        raise AuthorError(f"CXX compiles for {target}, not for {machine}", way_out)
    major = number.partition(".")[0]
    if "clang" not in version and major.isdecimal() and int(major) < _OLDEST_GCC:
        raise AuthorError(f"CXX is GCC {number}, which is too old", _OTHER_COMPILER)
    return version + target


def _installed(command: str, variable: str, way_out: str) -> tuple[str, ...]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise AuthorError(f"cannot read {variable}: {error}", "Quote it as for a shell.") from None
    if not words:
        return ()
    if (path := shutil.which(words[0])) is None:
        raise AuthorError(f"{variable} names `{words[0]}`, which is not installed", way_out)
    return os.path.abspath(path), *words[1:]


def _zig() -> str:
    package = importlib.util.find_spec("ziglang")
    if package is None or package.origin is None:
        way_out = "Run `pip install ziglang`, or set CXX to GCC 12 or later, or to Clang."
        raise AuthorError("there is no C++ compiler", way_out)
    # The program itself: `python -m ziglang` would start an interpreter for every file.
    return str(Path(package.origin).with_name("zig"))
