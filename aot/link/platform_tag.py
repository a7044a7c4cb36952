"""The widest platform tag that is true of a package's binaries."""

import re
from pathlib import Path

from aot.link.elf import dynamic_strings

_OLDEST_MINOR = 17
_GLIBC_LIBRARY = re.compile(r"(lib(c|m|dl|rt|pthread|util|resolv)|ld-linux-[\w-]+)\.so\.\d")


def foreign_libraries(folder: Path) -> list[str]:
    """What the binaries need besides glibc."""
    own = {file.name for file in folder.rglob("*.so")}
    named = {text for text in _strings(folder) if re.search(r"\.so(\.|$)", text)}
    return sorted(name for name in named - own if not _GLIBC_LIBRARY.fullmatch(name))


def platform_tag(folder: Path, machine: str) -> str:
    versions = (re.match(r"GLIBC_2\.(\d+)", text) for text in _strings(folder))
    minors = [int(version[1]) for version in versions if version]
    if foreign_libraries(folder) or not minors:
        return f"linux_{machine}"
    return f"manylinux_2_{max(_OLDEST_MINOR, *minors)}_{machine}"


def _strings(folder: Path) -> set[str]:
    return {text for file in folder.rglob("*.so") for text in dynamic_strings(file.read_bytes())}
