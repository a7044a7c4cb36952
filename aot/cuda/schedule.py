"""How a kernel's points are laid over a block of threads."""

from dataclasses import dataclass
from enum import Enum


class Style(Enum):
    # With no inner domain:
    FLAT = "flat"  # all axes as one run
    TILES = "tiles"  # two axes, along each of which some operand is contiguous
    # With one, named for what lies along the fast lanes:
    ROWS = "rows"  # the inner axes
    COLUMNS = "columns"  # the outer axes


@dataclass(frozen=True)
class Schedule:
    """A block works on a tile of `slow` x `fast` x `vector` points at a time."""

    style: Style
    slow: int = 1
    fast: int = 128
    # The elements in one load or store. More than one needs alignment, which the call must prove.
    vector: int = 1
    warps: int = 4
    # How many tiles one step along the inner domain takes.
    unroll: int = 1
    # One step covers the inner domain, whose values stay in registers from pass to pass.
    resident: bool = False
    # Vectors start at the first aligned element, and the elements at both ends go one by one.
    peeled: bool = False
    # Several blocks share each inner domain.
    split: bool = False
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
        flags = ("resident", "peeled", "split", "dense", "wide", "magic_zero")
        words = [self.style.value, f"{self.slow}x{self.fast}x{self.vector}", f"warps={self.warps}"]
        words += [f"unroll={self.unroll}"] * (self.unroll > 1)
        return " ".join(words + [flag for flag in flags if getattr(self, flag)])
