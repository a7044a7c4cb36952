"""The project as setuptools sees it, read without a write to the project's folder."""

import contextlib
import importlib.metadata
import logging
import os
import re
import runpy
import sys
import tempfile
import tomllib
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from setuptools import Distribution
from setuptools.command.egg_info import egg_info
from setuptools.errors import BaseError, CCompilerError

from aot.errors import AuthorError, Origin
from aot.link.own_extensions import setup_script
from aot.manifest.model import Project
from aot.manifest.table import read_toml
from aot.processes import scratch_folder

_FIRST_ZIP_TIME = "315532800"


class _PlainEggInfo(egg_info):  # type: ignore[misc]
    """Skips other packages' plug-ins, whose imports an author's `kernels.py` can break."""

    def run(self) -> None:
        self.mkpath(self.egg_info)
        entry_points = importlib.metadata.distribution("setuptools").entry_points
        for writer in entry_points.select(group="egg_info.writers"):
            writer.load()(self, writer.name, os.path.join(self.egg_info, writer.name))
        self.find_sources()


@contextlib.contextmanager
def open_distribution(project: Project, partial: bool = False) -> Iterator[tuple[Any, Path]]:
    """With a scratch folder, which its commands build in."""
    # Setuptools takes a `$` or a brace in its scratch folder's path for a variable.
    temporary = scratch_folder("/tmp" if {*"${}"} & {*tempfile.gettempdir()} else None)
    with temporary as scratch, contextlib.chdir(project.root), _reproducibly():
        keywords = _setup_keywords(project)
        keywords.update(script_name="setup.py", script_args=[])
        with _blaming(project, Exception), _decoding_as_we_do():
            distribution = keywords.pop("distclass", Distribution)(keywords)
            distribution.parse_config_files()  # a dynamic version may run the author's code
            _complete(distribution, project)
        if partial:
            separator = "." if "+" in distribution.metadata.version else "+"
            distribution.metadata.version += f"{separator}partial"
        distribution.get_command_obj("build").build_base = os.path.join(scratch, "build")
        distribution.cmdclass["egg_info"] = _PlainEggInfo
        distribution.get_command_obj("egg_info").egg_base = str(scratch)
        with _blaming(project, BaseError):
            try:
                yield distribution, scratch
            except CCompilerError as error:
                way_out = "The compiler's own words are above."
                raise AuthorError(f"an extension module does not build: {error}", way_out) from None


def requires(distribution: Any, name: str) -> bool:
    requirements = map(str, distribution.install_requires or ())
    return any(re.match(rf"(?i){name}(?![\w.-])", requirement) for requirement in requirements)


def _setup_keywords(project: Project) -> dict[str, Any]:
    """What the author's setup.py passes to `setup`."""
    keywords: dict[str, Any] = {}
    if (script := setup_script(project)) is None:
        return keywords
    with (
        mock.patch("setuptools.setup", keywords.update),
        mock.patch("distutils.core.setup", keywords.update),
        mock.patch.object(sys, "argv", [script.name, "bdist_wheel"]),
    ):
        try:
            runpy.run_path(str(script), run_name="__main__")
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.filename == str(script)]
            line = lines[-1] if lines else getattr(error, "lineno", None)
            is_missing = isinstance(error, ImportError)
            way_out = "Install it, and list it in [build-system] `requires`." if is_missing else ""
            cause = f"{type(error).__name__}: {error}"
            raise AuthorError(cause, way_out, Origin(str(script), line or 1)) from None
    return keywords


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


@contextlib.contextmanager
def _decoding_as_we_do() -> Iterator[None]:
    """Setuptools' own reader refuses a byte order mark, and so do plug-ins that read the file."""
    reader, loads = "setuptools.config.pyprojecttoml.load_file", tomllib.loads
    with (
        mock.patch(reader, lambda file: read_toml(Path(file)).values, create=True),
        mock.patch("tomllib.loads", lambda text, **rest: loads(text.lstrip("\ufeff"), **rest)),
    ):
        yield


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
    # `runtime.lib` needs it, and a manifest of format 1 need not say so.
    distribution.adds_cffi = not requires(distribution, "cffi")
    if distribution.adds_cffi:
        distribution.install_requires = [*map(str, distribution.install_requires or ()), "cffi"]
        distribution.metadata.install_requires = distribution.install_requires
    distribution.set_defaults()


def _home_of(project: Project, package: str) -> Path:
    for folder in (project.path, project.root / "src", project.root):
        if (folder / package).is_dir():
            return folder
    way_out = f"Create {package}/__init__.py, or give `module` a name with no dot."
    raise AuthorError(f"`module` is {project.module}, but there is no package {package}", way_out)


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
