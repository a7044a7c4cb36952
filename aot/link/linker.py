"""Runs a link. Zig builds support libraries at its first one, which our cache then keeps.

Zig trusts its own cache blindly, so each build gives it a private one, from a checked entry.
"""

import contextlib
import io
import zipfile
from collections.abc import Sequence
from pathlib import Path

from aot.link.toolchain import ZIG_CACHE, Toolchain, run
from aot.runtime.sources import LINK_FLAGS
from aot.store.cache import Cache, digest

# Zig's parsed sources, which are twenty times the rest and serve only to build it, and its drafts.
_NOT_KEPT = ("z", "tmp")


def link(
    toolchain: Toolchain, cache: Cache, command: Sequence[str], words: Sequence[str], folder: Path
) -> None:
    """`command` is one of the toolchain's two, and `words` are its arguments."""
    # Without -O2, zig first builds its sanitizer's library.
    whole = [*command, "-O2", *words, *LINK_FLAGS]
    if not toolchain.is_zig:
        run(whole, folder)
        return
    key, support = _key(toolchain, command), folder / ZIG_CACHE
    with contextlib.ExitStack() as held:
        if (stored := cache.get(key)) is None:
            held.enter_context(cache.locked(key))  # whoever is building them will be done sooner
            stored = cache.get(key)
        if stored:
            zipfile.ZipFile(io.BytesIO(stored)).extractall(support)
        before = _kept_files(support)
        run(whole, folder)
        if (after := _kept_files(support)) != before or not stored:
            cache.put(key, _archive(support, after))


def _key(toolchain: Toolchain, command: Sequence[str]) -> str:
    return digest("support libraries", toolchain.identity, *command[1:])


def _kept_files(support: Path) -> list[Path]:
    folders = (folder for folder in support.glob("*") if folder.name not in _NOT_KEPT)
    return sorted(file for folder in folders for file in folder.rglob("*") if file.is_file())


def _archive(support: Path, files: Sequence[Path]) -> bytes:
    with zipfile.ZipFile(data := io.BytesIO(), "w", strict_timestamps=False) as archive:
        for file in files:
            archive.write(file, file.relative_to(support))
    return data.getvalue()
