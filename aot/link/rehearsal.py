"""A trial link, at which zig builds the support library that its first real one would wait for."""

import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aot.link.toolchain import Toolchain
from aot.runtime.sources import LINK_FLAGS


@contextmanager
def rehearsing_a_link(toolchain: Toolchain) -> Iterator[None]:
    """In the background, while importing torch leaves cores idle. Its outcome does not matter."""
    with tempfile.TemporaryDirectory(prefix="aot-") as folder:
        Path(folder, "empty.cpp").touch()
        command = [
            *toolchain.plain_link_command,
            "empty.cpp",
            "-O2",
            "-s",
            *LINK_FLAGS,
            "-o",
            "out",
        ]
        quiet = subprocess.DEVNULL
        with subprocess.Popen(command, cwd=folder, stdout=quiet, stderr=quiet) as process:
            try:
                yield
            finally:
                process.kill()
