"""Says how far a build is: a live bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int, int], None]

_SECONDS_BETWEEN_LINES = 10
_BAR_WIDTH = 24


def size_text(size: int) -> str:
    if size < 1000:
        return f"{size} bytes"
    return f"{size / 1e3:.1f} kB" if size < 1e6 else f"{size / 1e6:.1f} MB"


class Progress:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._live = sys.stderr.isatty()

    @contextmanager
    def stage(self, title: str) -> Iterator[Advance]:
        """Yields what to call with the parts done and their total. With no parts it is silent."""
        start = shown = time.monotonic()
        line = ""

        def advance(done: int, total: int) -> None:
            nonlocal line, shown
            now, filled = time.monotonic(), _BAR_WIDTH * done // max(total, 1)
            line = f"{title:<24}{done:>5}/{total:<5}" if total else ""
            if self._live:
                self._write(f"\r{line} {'━' * filled:<{_BAR_WIDTH}} {now - start:.0f} s")
            elif now - shown > _SECONDS_BETWEEN_LINES and done < total:
                self._write(f"{line}{now - start:6.1f} s\n")
                shown = now

        try:
            yield advance
        finally:
            self._write("\r\x1b[K" if self._live else "")
            self._write(line and f"{line}{time.monotonic() - start:6.1f} s\n")

    def _write(self, text: str) -> None:
        if not self._quiet:
            print(text, end="", file=sys.stderr, flush=True)
