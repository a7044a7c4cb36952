"""Mistakes that an author can mend, reported without a traceback."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Origin:
    """A place in the author's files."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class AuthorError(Exception):
    """What is wrong, where, and a way out."""

    def __init__(self, cause: str, way_out: str = "", origin: Origin | None = None) -> None:
        super().__init__(cause, way_out, origin)
        self.cause = cause
        self.way_out = way_out
        self.origin = origin

    def __str__(self) -> str:
        message = f"{self.origin}: {self.cause}" if self.origin else self.cause
        return f"{message}\n  {self.way_out}" if self.way_out else message
