"""Wheels, sdists and metadata, made by setuptools without a write to the project's folder."""

import contextlib
import importlib.metadata
import logging
import os
import re
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from setuptools import Distribution
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.command.egg_info import egg_info
from setuptools.command.sdist import sdist
from setuptools.errors import BaseError

from aot.errors import AuthorError
from aot.link.folder import RECORD_FILE, publish
from aot.link.platform_tag import platform_tag
from aot.manifest.model import TUNING_FILE, Project
from aot.manifest.table import read_toml

_PYTHON_TAG = ("cp311", "abi3")
_PRODUCTS = {"sdist": "*.tar.gz", "dist_info": "*.dist-info"}
_FIRST_ZIP_TIME = "315532800"
_SOURCE_NAME = re.compile(r".*\.(py|[ch](pp|xx)?|cc|hh|inc|inl|[it]pp)")
_NOT_SOURCE_FOLDERS = ("build", "dist", "wheels", "node_modules", "__pycache__")


class _PlainEggInfo(egg_info):  # type: ignore[misc]
    """Skips other packages' plug-ins, whose imports an author's `kernels.py` can break."""

    def run(self) -> None:
        self.mkpath(self.egg_info)
        entry_points = importlib.metadata.distribution("setuptools").entry_points
        for writer in entry_points.select(group="egg_info.writers"):
            writer.load()(self, writer.name, os.path.join(self.egg_info, writer.name))
        self.find_sources()


def check_metadata(project: Project) -> None:
    """Finds a mistake under [project] before anything is compiled."""
    with _distribution(project) as (distribution, _):
        if not distribution.metadata.name:
            way_out = "Add a [project] table with `name` and `version`, or use --format package."
            raise AuthorError(f"{project.root / 'pyproject.toml'}: a wheel needs a name", way_out)
        _refuse_replacing_own_code(distribution, project)


def _refuse_replacing_own_code(distribution: Any, project: Project) -> None:
    command = distribution.get_command_obj("build_py")
    command.ensure_finalized()
    for package, module, file in command.find_all_modules():
        name = f"{package}.{module}".lstrip(".")
        if f"{name}.".startswith(f"{project.module}.") and _is_source(Path(file)):
            raise AuthorError(
                f"the kernels would take the place of {file} in the wheel",
                f'Give them a name of their own: module = "{project.name}._kernels".',
                read_toml(project.root / "pyproject.toml").locate(("tool", "aot", "module")),
            )


def make_wheel(project: Project, package: Path, machine: str, partial: bool, folder: Path) -> Path:
    class BuildWithKernels(build_py):  # type: ignore[misc]
        def run(self) -> None:
            super().run()
            place = Path(self.build_lib, *project.module.split("."))
            shutil.rmtree(place, ignore_errors=True)  # what an editable install left
            publish(package, place)

    class TaggedWheel(bdist_wheel):  # type: ignore[misc]
        def get_tag(self) -> tuple[str, str, str]:
            return *_PYTHON_TAG, platform_tag(package, machine)

    with _distribution(project, partial) as (distribution, scratch):
        distribution.cmdclass |= {"build_py": BuildWithKernels, "bdist_wheel": TaggedWheel}
        distribution.has_ext_modules = distribution.has_pure_modules = lambda: True
        return _run(distribution, "bdist_wheel", scratch, folder)


def make_editable_wheel(
    project: Project, package: Path, machine: str, partial: bool, folder: Path
) -> Path:
    """The author's Python files stay where they are, and the kernels are put beside them."""
    parent, _, name = project.module.rpartition(".")
    if not parent:
        return make_wheel(project, package, machine, partial, folder)
    with _distribution(project, partial) as (distribution, scratch):
        distribution.get_command_obj("build_py").ensure_finalized()
        place = project.root / distribution.get_command_obj("build_py").get_package_dir(parent)
        publish(package, place / name)
        (place / name / ".gitignore").write_text("*\n")
        return _run(distribution, "editable_wheel", scratch, folder)


def make_sdist(project: Project, folder: Path) -> Path:
    class WithKernelSources(sdist):  # type: ignore[misc]
        def make_distribution(self) -> None:
            listed = [file for file in self.filelist.files if _is_source(Path(file))]
            staging = Path(self.dist_dir).with_name("tree")
            name = self.distribution.get_fullname()
            for file in sorted({*listed, *_kernel_sources(project)}):
                (staging / name / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, staging / name / file)
            self.distribution.metadata.write_pkg_info(staging / name)
            archive = shutil.make_archive(f"{self.dist_dir}/{name}", "gztar", staging, name)
            self.archive_files = [archive]

    with _distribution(project) as (distribution, scratch):
        distribution.cmdclass["sdist"] = WithKernelSources
        return _run(distribution, "sdist", scratch, folder)


def make_dist_info(project: Project, partial: bool, folder: Path) -> Path:
    with _distribution(project, partial) as (distribution, scratch):
        (scratch / "dist").mkdir()
        command = distribution.get_command_obj("dist_info")
        command.output_dir = scratch / "dist"
        return _run(distribution, "dist_info", scratch, folder)


def _run(distribution: Any, command: str, scratch: Path, folder: Path) -> Path:
    distribution.get_command_obj(command).dist_dir = str(scratch / "dist")
    distribution.run_command(command)
    (made,) = (scratch / "dist").glob(_PRODUCTS.get(command, "*.whl"))
    publish(made, folder / made.name)
    return folder / made.name


@contextlib.contextmanager
def _distribution(project: Project, partial: bool = False) -> Iterator[tuple[Any, Path]]:
    # Setuptools takes a `$` or a brace in its scratch folder's path for a variable.
    temporary = tempfile.TemporaryDirectory(
        dir="/tmp" if {*"${}"} & {*tempfile.gettempdir()} else None
    )
    with temporary as scratch, contextlib.chdir(project.root), _reproducibly():
        distribution = Distribution({"script_name": "setup.py", "script_args": []})
        with _blaming(project, Exception), _decoding_as_we_do():
            distribution.parse_config_files()  # a dynamic version may run the author's code
            _complete(distribution, project)
        if partial:
            separator = "." if "+" in distribution.metadata.version else "+"
            distribution.metadata.version += f"{separator}partial"
        distribution.get_command_obj("build").build_base = os.path.join(scratch, "build")
        distribution.cmdclass["egg_info"] = _PlainEggInfo
        distribution.get_command_obj("egg_info").egg_base = scratch
        with _blaming(project, BaseError):
            yield distribution, Path(scratch)


@contextlib.contextmanager
def _blaming(project: Project, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except AuthorError:
        raise
    except kind as error:
        cause = str(error).partition("\nDESCRIPTION")[0].strip()
        if not isinstance(error, ValueError | BaseError):
            cause = f"setuptools cannot read it: {type(error).__name__}: {cause}"
        key = re.search(r"`((?:project|tool)[\w.-]*)", cause)
        manifest = read_toml(project.root / "pyproject.toml")
        origin = manifest.locate(tuple(key[1].split(".")) if key else ("project",))
        raise AuthorError(cause, origin=origin) from None


def _decoding_as_we_do() -> contextlib.AbstractContextManager[Any]:
    """Setuptools' own reader refuses a byte order mark."""
    reader = "setuptools.config.pyprojecttoml.load_file"
    return mock.patch(reader, lambda file: read_toml(Path(file)).values, create=True)


def _complete(distribution: Any, project: Project) -> None:
    """Only the author's own package is shipped unasked: the functions need torch."""
    if distribution.packages is None and distribution.py_modules is None:
        top = project.module.partition(".")[0]
        distribution.packages = []
        if top != project.module:
            home = _home_of(project, top)
            if home != project.root:  # with ".", setuptools would drop MANIFEST.in's data files
                distribution.package_dir = {"": os.path.relpath(home, project.root)}
            folders = {file.parent for file in (home / top).rglob("*.py")}
            distribution.packages = sorted(".".join(f.relative_to(home).parts) for f in folders)
    requirements = [*map(str, distribution.install_requires or ()), "cffi"]
    distribution.metadata.install_requires = list(dict.fromkeys(requirements))
    distribution.install_requires = distribution.metadata.install_requires
    distribution.set_defaults()


def _home_of(project: Project, package: str) -> Path:
    for folder in (project.path, project.root / "src", project.root):
        if (folder / package).is_dir():
            return folder
    way_out = f"Create {package}/__init__.py, or give `module` a name with no dot."
    raise AuthorError(f"`module` is {project.module}, but there is no package {package}", way_out)


def _kernel_sources(project: Project) -> Iterator[str]:
    """What a build may read. Data files go in MANIFEST.in, as ever."""
    for folder, subfolders, files in os.walk(project.root):
        subfolders[:] = [name for name in subfolders if _holds_sources(Path(folder, name))]
        for name in files:
            if _SOURCE_NAME.fullmatch(name) or name == TUNING_FILE:
                yield os.path.relpath(os.path.join(folder, name), project.root)


def _is_source(file: Path) -> bool:
    """Not setuptools' scratch, nor what an editable install built."""
    return not (file.is_absolute() or any((f / RECORD_FILE).exists() for f in file.parents))


def _holds_sources(folder: Path) -> bool:
    generated = any((folder / mark).exists() for mark in ("pyvenv.cfg", RECORD_FILE))
    return not (generated or folder.name.startswith(".") or folder.name in _NOT_SOURCE_FOLDERS)


@contextlib.contextmanager
def _reproducibly() -> Iterator[None]:
    """Fixes the times and permissions that go into an archive, and quiets setuptools."""
    with contextlib.ExitStack() as undo:
        undo.callback(os.umask, os.umask(0o022))
        undo.callback(logging.disable, logging.NOTSET)
        logging.disable(logging.WARNING)
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "setup.py install is deprecated")
        epoch = os.environ.get("SOURCE_DATE_EPOCH") or _FIRST_ZIP_TIME
        if not epoch.isdecimal():
            raise AuthorError(f"SOURCE_DATE_EPOCH is `{epoch}`", "Give it in seconds since 1970.")
        undo.enter_context(mock.patch.dict(os.environ, SOURCE_DATE_EPOCH=epoch))
        yield
