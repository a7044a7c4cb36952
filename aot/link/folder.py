"""The folders that a build leaves: an importable package, or a C library with its headers."""

import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from aot.errors import AuthorError
from aot.host.model import Host
from aot.link.objects import write_text
from aot.runtime.sources import EXTENSION_FILE, INCLUDE_FOLDER, LIBRARY_FOLDER

# What was built, for `aot inspect` and `aot verify`. It also marks a folder as ours to replace.
RECORD_FILE = "aot-build.json"
RECORD_FORMAT = 1


def write_folder(folder: Path, host: Host, library: Path, extension: Path | None) -> None:
    """With no extension, it holds nothing of Python."""
    _write_files(folder / INCLUDE_FOLDER, host.headers)
    (folder / LIBRARY_FOLDER).mkdir()
    shutil.copyfile(library, folder / LIBRARY_FOLDER / library.name)
    if extension:
        _write_files(folder, host.python)
        shutil.copyfile(extension, folder / EXTENSION_FILE)


def _write_files(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        write_text(folder / name, text)


def publish(source: Path, destination: Path) -> None:
    """Puts a file or a package folder in its place, whole or not at all."""
    is_folder = destination.is_dir()
    if is_folder and any(destination.iterdir()) and not (destination / RECORD_FILE).exists():
        way_out = "Choose another place with -o, or another `module` in the manifest."
        raise AuthorError(f"{destination} holds files that no build wrote", way_out)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".aot-", dir=destination.parent) as staging:
        draft = Path(staging, "new")
        if source.is_dir():
            # The check against eager leaves bytecode, which names the scratch folder.
            shutil.copytree(source, draft, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copyfile(source, draft)
        if is_folder:
            destination.rename(Path(staging, "old"))
        draft.replace(destination)
