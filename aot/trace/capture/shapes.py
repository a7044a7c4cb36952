"""A shape that notices when the author's code learns from it how many dimensions there are."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from aot.trace.case import leading_dim
from aot.trace.record.standin import Traced


class WatchedShape(tuple[Any, ...]):
    """It passes for a `torch.Size`, which cannot be subclassed."""

    plain: torch.Size
    # How many extents at its end are there at every rank.
    _fixed: int
    _notice: Callable[[], None]

    def __new__(cls, extents: Iterable[Any], fixed: int, notice: Callable[[], None]) -> Any:
        shape = super().__new__(cls, plain := torch.Size(extents))
        shape.plain, shape._fixed, shape._notice = plain, fixed, notice
        return shape

    __class__: Any = property(lambda _: torch.Size)

    def __getitem__(self, key: Any) -> Any:
        if not _stays_within(key, len(self.plain)):
            self._notice()
        found = self.plain[key]
        if not isinstance(key, slice) or (type(key.start) is int and -self._fixed <= key.start < 0):
            return found
        return WatchedShape(found, 0, self._notice)

    def __add__(self, other: Any) -> Any:
        return WatchedShape(self.plain + unwatched(other), 0, self._notice)

    def __radd__(self, other: Any) -> Any:
        return WatchedShape(other + tuple(self.plain), self._fixed, self._notice)

    def numel(self) -> int:
        return self.plain.numel()


def _stays_within(key: Any, length: int) -> bool:
    """A key that reaches past a flat shape's end finds something there only at higher ranks."""
    if not isinstance(key, slice):
        return type(key) is int and -length <= key < length
    bounds = (x for x in (key.start, key.stop) if x is not None)
    return key.step is None and all(type(x) is int and abs(x) <= length for x in bounds)


def hides_rank(leaves: Sequence[Any], results: Sequence[Any]) -> bool:
    """Whether a torch call may act at a high rank as it does at no rank up to 3.

    It may if it takes a shape as data, or meets a `...` with a tensor of far more dimensions.
    """

    def ranks_with_leading(values: Sequence[Any]) -> list[int]:
        shapes = (x.traced.shape for x in values if isinstance(x, Traced))
        return [len(shape) for shape in shapes if leading_dim(shape) is not None]

    if any(type(x) is WatchedShape for x in leaves) and not ranks_with_leading(results):
        return True
    ranks = [x.traced.rank for x in (*leaves, *results) if isinstance(x, Traced)]
    return any(max(ranks) - rank >= 3 for rank in ranks_with_leading(leaves))


def unwatched(value: Any) -> Any:
    return value.plain if type(value) is WatchedShape else value


def _noticed(name: str) -> Callable[..., Any]:
    def method(shape: WatchedShape, *others: Any) -> Any:
        shape._notice()
        return getattr(shape.plain, name)(*map(unwatched, others))

    return method


for _name in (*vars(tuple), "__reduce_ex__"):
    if _name not in {*vars(WatchedShape), "__getattribute__", "__class_getitem__"}:
        setattr(WatchedShape, _name, _noticed(_name))
