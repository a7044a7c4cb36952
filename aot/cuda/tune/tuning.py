"""`aot-tuning.json`: schedules that timed better than the defaults, and where."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from aot.cuda.routes import Dispatch, Route
from aot.errors import AuthorError, Origin
from aot.ir.expr import all_of, at_least

FORMAT = 1

# A kernel's digest, its rows and their length.
Key = tuple[str, int, int]


@dataclass(frozen=True)
class Entry:
    op: str
    # Of the kernel's content, so that an edit of the op leaves its entries stale.
    kernel: str
    architecture: str
    # Where it was timed.
    rows: int
    length: int
    schedule: str
    default_us: float
    tuned_us: float

    @property
    def key(self) -> Key:
        return self.kernel, self.rows, self.length


def applies(entry: Entry, dispatch: Dispatch) -> bool:
    return entry.kernel == dispatch.key and entry.schedule in dispatch.candidates(
        entry.rows, entry.length
    )


def routes(entry: Entry, dispatch: Dispatch) -> Sequence[Route]:
    """For calls of about as many rows, of a little more or less length."""
    rows, length = dispatch.shape
    near = all_of(
        at_least(rows, entry.rows // 2),
        at_least(entry.rows * 2, rows),
        at_least(length, entry.length * 3 // 4),
        at_least(entry.length * 5 // 4, length),
    )
    return dispatch.routes(entry.schedule, near, entry.architecture)


def revised(
    entries: Iterable[Entry], op: str, architecture: str, found: Mapping[Key, Entry | None]
) -> list[Entry]:
    """With what was just found for each kernel of an op, and without the op's stale entries."""
    kernels = {kernel for kernel, _, _ in found}
    kept = [
        entry
        for entry in entries
        if (entry.op, entry.architecture) != (op, architecture)
        or (entry.kernel in kernels and entry.key not in found)
    ]
    return kept + [entry for entry in found.values() if entry]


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
            raise AuthorError(cause, "Upgrade aotwheel.", origin)
        return [_entry(fields) for fields in stored["entries"]]
    except (ValueError, KeyError, TypeError) as error:
        cause = f"the tuning file is damaged ({type(error).__name__}: {error})"
        raise AuthorError(cause, way_out, origin) from None


def _entry(fields: Mapping[str, str]) -> Entry:
    return Entry(
        str(fields["op"]),
        str(fields["kernel"]),
        str(fields["architecture"]),
        int(fields["rows"]),
        int(fields["length"]),
        str(fields["schedule"]),
        float(fields["default_us"]),
        float(fields["tuned_us"]),
    )


def write(file: Path, entries: Iterable[Entry]) -> None:
    """One entry on a line. The file is whole at every moment."""
    ordered = sorted(entries, key=lambda entry: (entry.op, entry.architecture, entry.key))
    lines = (json.dumps(vars(entry)) for entry in ordered)
    draft = file.with_name(f".{file.name}.new")
    body = ",".join(f"\n  {line}" for line in lines)
    draft.write_text(f'{{"format": {FORMAT}, "entries": [{body}\n]}}\n')
    draft.replace(file)
