"""Reads a schedule back from its text, as a tuning file has it."""

import re

from aot.cuda.schedule.base import Schedule
from aot.cuda.schedule.folds import Columns, JointRows, Rows
from aot.cuda.schedule.pointwise import Flat, Pairwise, Tiles

_TEXT = re.compile(r"(\w+) (\d+)x(\d+)x(\d+) warps=(\d+)(?: unroll=(\d+))?((?: \w+)*)")
_KINDS = {kind.name: kind for kind in (Flat, Tiles, Pairwise, Rows, Columns)}


def parse_schedule(text: str) -> Schedule:
    """The inverse of `str`. Raises ValueError."""
    if match := _TEXT.fullmatch(text):
        flags = dict.fromkeys(match[7].split(), True)
        kind = JointRows if "joint" in flags else _KINDS.get(match[1])
        if kind and flags.keys() <= kind.__dataclass_fields__.keys():
            return kind(*(int(match[at] or 1) for at in range(2, 7)), **flags)
    raise ValueError(f"{text!r} is not a schedule")
