"""Mistakes that an author can mend, reported without a traceback."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Origin:
    """A place in the author's files."""

    file: str
    line: int
    # The calls that lead from here into a library, outermost first: a place, and its function.
    calls: tuple[tuple["Origin", str], ...] = field(default=(), compare=False, repr=False)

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
        calls = self.origin.calls if self.origin else ()
        lines = [message, *(f"  in {function}, at {place}" for place, function in calls)]
        return "\n  ".join([*lines, self.way_out] if self.way_out else lines)
