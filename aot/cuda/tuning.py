"""`aot-tuning.json`: schedules that timed better than the defaults, and where."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from aot.cuda.routes import Step
from aot.cuda.schedule import Schedule
from aot.errors import AuthorError, Origin
from aot.ir.expr import Expr, all_of, at_least
from aot.store.graphs import graph_digest

FORMAT = 1


@dataclass(frozen=True)
class Entry:
    op: str
    # Of the kernel's content, so that an edit of the op leaves its entries stale.
    kernel: str
    architecture: str
    # The points in the outer and the inner domain, where it was timed.
    rows: int
    length: int
    schedule: Schedule
    default_us: float
    tuned_us: float

    @property
    def key(self) -> tuple[str, str, int, int]:
        return self.kernel, self.architecture, self.rows, self.length


def kernel_key(step: Step) -> str:
    return graph_digest(step.strided)[:16]


def near(step: Step, entry: Entry) -> Expr:
    """The calls that an entry speaks for: about as many rows, of a little more or less length."""
    return all_of(
        at_least(step.rows, entry.rows // 2),
        at_least(entry.rows * 4, step.rows),
        at_least(step.length, entry.length * 3 // 4),
        at_least(entry.length * 5 // 4, step.length),
    )


def read(file: Path | None) -> list[Entry]:
    if file is None or not file.exists():
        return []
    way_out, origin = "Delete it, and run `aot tune` again.", Origin(str(file), 1)
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] != FORMAT:
            cause = (
                f"the tuning file has format {stored['format']}, and this aotwheel reads {FORMAT}"
            )
            raise AuthorError(cause, way_out, origin)
        return [_entry(fields) for fields in stored["entries"]]
    except (ValueError, KeyError, TypeError) as error:
        cause = f"the tuning file is damaged ({type(error).__name__}: {error})"
        raise AuthorError(cause, way_out, origin) from None


def _entry(fields: dict[str, str]) -> Entry:
    return Entry(
        *(str(fields[name]) for name in ("op", "kernel", "architecture")),
        *(int(fields[name]) for name in ("rows", "length")),
        Schedule.parse(str(fields["schedule"])),
        *(float(fields[name]) for name in ("default_us", "tuned_us")),
    )


def write(file: Path, entries: Iterable[Entry]) -> None:
    """One entry on a line. The file is whole at every moment."""
    ordered = sorted(entries, key=lambda entry: (entry.op, entry.key))
    lines = (json.dumps(vars(entry) | {"schedule": str(entry.schedule)}) for entry in ordered)
    draft = file.with_name(f".{file.name}.new")
    body = ",".join(f"\n  {line}" for line in lines)
    draft.write_text(f'{{"format": {FORMAT}, "entries": [{body}\n]}}\n')
    draft.replace(file)
