"""The folders that a build leaves: an importable package, or a C library with its headers."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from aot.errors import AuthorError
from aot.host.model import Host
from aot.link.notices import NOTICES_FILE
from aot.link.objects import write_text
from aot.processes import scratch_folder
from aot.runtime.sources import EXTENSION_FILE, INCLUDE_FOLDER, LIBRARY_FOLDER

# What was built, for `aot inspect` and `aot verify`. It also marks a folder as ours to replace.
RECORD_FILE = "aot-build.json"
RECORD_FORMAT = 1


def write_folder(
    folder: Path, host: Host, library: Path, extension: Path | None, notices: str
) -> None:
    """With no extension, it holds nothing of Python."""
    _write_files(folder / INCLUDE_FOLDER, host.headers)
    write_text(folder / NOTICES_FILE, notices)
    (folder / LIBRARY_FOLDER).mkdir()
    shutil.copyfile(library, folder / LIBRARY_FOLDER / library.name)
    if host.data:
        with (folder / LIBRARY_FOLDER / host.data.name).open("wb") as file:
            file.writelines(host.data.parts)
    if extension:
        _write_files(folder, host.python)
        shutil.copyfile(extension, folder / EXTENSION_FILE)


def _write_files(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        write_text(folder / name, text)


def check_destination(output: Path, module: str | None) -> None:
    """Refuses at once an output folder, or a package folder in it, that `publish` would."""
    place = output.absolute().joinpath(*module.split(".") if module else ())
    nearest = next(path for path in (place, *place.parents) if os.path.lexists(path))
    way_out = "Give -o a folder that you can write to. The build names what it puts there."
    if not nearest.is_dir():
        raise AuthorError(f"{nearest} is not a folder", way_out)
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise AuthorError(f"{nearest} cannot be written to", way_out)
    if module:
        _refuse_replacing_others(place)


def _refuse_replacing_others(place: Path) -> None:
    if place.is_dir() and any(place.iterdir()) and not (place / RECORD_FILE).exists():
        way_out = "Choose another place with -o, or another `module` in the manifest."
        raise AuthorError(f"{place} holds files that no build wrote", way_out)


def publish(source: Path, destination: Path) -> None:
    """Puts a file or a package folder in its place, whole or not at all."""
    _refuse_replacing_others(destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with scratch_folder(destination.parent, prefix=".aot-") as staging:
        draft = Path(staging, "new")
        if source.is_dir():
            # The check against eager leaves bytecode, which names the scratch folder.
            shutil.copytree(source, draft, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copyfile(source, draft)
        if destination.is_dir():
            destination.rename(Path(staging, "old"))
        draft.replace(destination)
