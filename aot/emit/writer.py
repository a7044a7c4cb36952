"""Indented source text."""

from collections.abc import Iterator
from contextlib import contextmanager


class Writer:
    def __init__(self, indent: str = "  ") -> None:
        self._indent = indent
        self._depth = 0
        self._lines: list[str] = []

    def line(self, text: str = "") -> None:
        self._lines.append(self._indent * self._depth + text if text else "")

    @contextmanager
    def indented(self, opening: str, closing: str | None = None) -> Iterator[None]:
        self.line(opening)
        self._depth += 1
        yield
        self._depth -= 1
        if closing is not None:
            self.line(closing)

    @contextmanager
    def block(self, heading: str = "", closing: str = "}") -> Iterator[None]:
        """A C++ block."""
        with self.indented(f"{heading} {{".lstrip(), closing):
            yield

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"
