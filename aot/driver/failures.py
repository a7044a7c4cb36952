"""Failures are gathered op by op, so that one run reports them all."""

import textwrap
import traceback
from collections.abc import Mapping

from aot.errors import AuthorError


class InternalError(AuthorError):
    """A fault of the compiler's own."""

    @classmethod
    def of(cls, details: str | Exception) -> "InternalError":
        text = details if isinstance(details, str) else "".join(traceback.format_exception(details))
        way_out = "This is a bug in aotwheel: please report it, with the op's function and table."
        return cls(f"internal error:\n{text.rstrip()}", way_out)


class FailedOpsError(AuthorError):
    def __init__(self, failures: Mapping[str, AuthorError]) -> None:
        count = f"{len(failures)} ops" if len(failures) > 1 else "1 op"
        reports = (f"{op}:\n{textwrap.indent(str(error), '  ')}" for op, error in failures.items())
        super().__init__("\n\n".join([f"{count} failed", *reports]))
        self.failures = failures
