"""How a kernel's points are laid over a block of threads."""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum

MAX_WARPS = 32
# A thread adds a product's terms one by one, which is accurate enough for this many.
LONGEST_PRODUCT = 4096
_FLAGS = ("resident", "peeled", "split", "joint", "words", "dense", "wide", "magic_zero")
_TEXT = re.compile(r"(\w+) (\d+)x(\d+)x(\d+) warps=(\d+)(?: unroll=(\d+))?((?: \w+)*)")


class Style(Enum):
    # With no inner domain:
    FLAT = "flat"  # all axes as one run
    TILES = "tiles"  # two axes, along each of which some operand is contiguous
    # With one, named for what lies along the fast lanes:
    ROWS = "rows"  # the inner axes
    COLUMNS = "columns"  # the outer axes
    PRODUCT = "product"  # some outer axes; the others lie along the slow lanes


@dataclass(frozen=True)
class Schedule:
    """A block works on a tile of `slow` x `fast` x `vector` points at a time."""

    style: Style
    slow: int = 1
    fast: int = 128
    # The elements in one load or store. More than one needs alignment, which the call must prove.
    vector: int = 1
    warps: int = 4
    # How many tiles one step along the inner domain takes. A product's lie side by side.
    unroll: int = 1
    # One step covers the inner domain, whose values stay in registers from pass to pass.
    resident: bool = False
    # Vectors start at the first aligned element, and the elements at both ends go one by one.
    peeled: bool = False
    # Several blocks share each inner domain.
    split: bool = False
    # A block takes many rows, and sums what they merge into memory before it stores that.
    joint: bool = False
    # Interleaved elements move together.
    words: bool = False
    # Every array is contiguous.
    dense: bool = False
    # Indices are 64 bits wide.
    wide: bool = False
    # Unrolled indices and predicates include a zero that the assembler cannot fold.
    magic_zero: bool = False

    @property
    def step(self) -> int:
        """The inner points that one step covers."""
        across = self.slow if self.style is Style.COLUMNS else self.fast * self.vector
        return across * self.unroll

    def __str__(self) -> str:
        words = [self.style.value, f"{self.slow}x{self.fast}x{self.vector}", f"warps={self.warps}"]
        words += [f"unroll={self.unroll}"] * (self.unroll > 1)
        return " ".join(words + [flag for flag in _FLAGS if getattr(self, flag)])

    @staticmethod
    def parse(text: str) -> Schedule:
        """The inverse of `str`. Raises ValueError."""
        if not (match := _TEXT.fullmatch(text)) or not {*match[7].split()} <= {*_FLAGS}:
            raise ValueError(f"{text!r} is not a schedule")
        slow, fast, vector, warps, unroll = (int(match[at] or 1) for at in range(2, 7))
        flags = dict.fromkeys(match[7].split(), True)
        return Schedule(Style(match[1]), slow, fast, vector, warps, unroll, **flags)


def resident_rows(width: int, vector: int, per_thread: int) -> Schedule:
    """For rows of up to `width` elements. Short ones share a block, each within one warp."""
    vectors = max(width // vector, 1)
    if vectors % 96 == 0:
        slow, warps = max(384 // vectors, 1), max(vectors // 96, 4)
        return Schedule(Style.ROWS, slow, vectors // 3, vector, warps, unroll=3, resident=True)
    if width >= 32 * per_thread:
        warps = width // (32 * per_thread)
        return Schedule(Style.ROWS, 1, vectors, vector, warps, resident=True)
    unroll = max(min(per_thread // 2 // vector, vectors // 2, 4), 1)
    threads = vectors // unroll
    slow = max(128 // threads, 1)
    return Schedule(Style.ROWS, slow, threads, vector, 4, unroll, resident=True)
