"""Opens what an earlier build wrote."""

import json
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from aot.errors import AuthorError
from aot.link.folder import RECORD_FILE, RECORD_FORMAT


@contextmanager
def open_built(path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """The package folder and the record of a wheel, or of a folder from `--format package`."""
    with tempfile.TemporaryDirectory(prefix="aot-") as scratch:
        try:
            if not path.is_dir():
                with zipfile.ZipFile(path) as archive:
                    archive.extractall(scratch)
            files = list((path if path.is_dir() else Path(scratch)).rglob(RECORD_FILE))
            if len(files) != 1:
                way_out = "Name one wheel, or one package folder, that `aot build` wrote."
                raise AuthorError(f"{path} holds {len(files) or 'no'} built packages", way_out)
            record = json.loads(files[0].read_bytes())
            version = record["format"]
        except (zipfile.BadZipFile, zlib.error, ValueError, KeyError, TypeError) as error:
            raise AuthorError(f"{path} is no wheel, or is damaged: {error}") from None
        if version != RECORD_FORMAT:
            cause = f"{path} has format {version!r}, and this aotwheel reads {RECORD_FORMAT}"
            raise AuthorError(cause, "Upgrade aotwheel.")
        yield files[0].parent, record
