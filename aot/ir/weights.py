"""The data behind a program's constants. It never goes into source text."""

from dataclasses import dataclass, field
from pickle import PickleBuffer
from typing import Any, SupportsIndex


@dataclass(frozen=True)
class Weight:
    """The row-major bytes of a captured tensor, which may be that tensor's own memory."""

    # Of the bytes.
    digest: str
    data: memoryview = field(compare=False, repr=False)
    # If `load` replaces it: its names in the module's state_dict. Tied weights have several.
    names: tuple[str, ...] = ()

    @property
    def identity(self) -> str:
        """Equal for two weights only if they hold the same bytes, also after any `load`."""
        return f"weight {self.names[0]}" if self.names else self.digest

    def __reduce_ex__(self, _: SupportsIndex) -> tuple[Any, ...]:
        return _restored, (self.digest, PickleBuffer(self.data), self.names)


def _restored(digest: str, data: bytes | memoryview, names: tuple[str, ...]) -> Weight:
    return Weight(digest, memoryview(data), names)
