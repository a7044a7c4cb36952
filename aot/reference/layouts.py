"""The same values elsewhere in memory: between gaps, off a vector's alignment, or transposed."""

from collections.abc import Collection, Mapping, Sequence

import torch

# What every byte of a gap holds: a large number in each dtype but bool, and a finite one.
_FILLER = 0x5A


def padded_strides(shape: Sequence[int], dense_rank: int, gap: int = 1) -> list[int]:
    """With a gap after each dimension but the last `dense_rank`, which kernels take as dense."""
    strides, step = [], 1
    for at, extent in enumerate(reversed(shape)):
        step += gap * (at >= dense_rank and extent > 1)
        strides.append(step)
        step *= max(extent, 1)
    return strides[::-1]


class Layout:
    """Copies the arrays of one call. This one keeps their strides."""

    def __init__(self) -> None:
        self._placed: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}

    def strides(self, name: str, array: torch.Tensor) -> Sequence[int]:
        return array.stride()

    def place(self, name: str, array: torch.Tensor, copy: bool = True) -> torch.Tensor:
        """One element into its memory, which no vector load is aligned to."""
        strides = self.strides(name, array)
        span = sum(step * max(n - 1, 0) for step, n in zip(strides, array.shape, strict=True))
        size = (span + 3) * array.itemsize
        filler = 1 if array.dtype is torch.bool else _FILLER
        memory = torch.full((size,), filler, dtype=torch.uint8, device=array.device)
        placed = memory.view(array.dtype).as_strided(array.shape, strides, 1)
        self._placed[name] = memory, placed
        return placed.copy_(array.detach()) if copy else placed

    def overrun(self, name: str) -> bool:
        """Whether anything was written beside the array's elements."""
        memory, placed = self._placed[name]
        filler, size = 1 if placed.dtype is torch.bool else _FILLER, placed.itemsize
        rest = memory.clone()
        steps = [step * size for step in placed.stride()]
        rest.as_strided([*placed.shape, size], [*steps, 1], size).fill_(filler)
        return not torch.equal(rest, torch.full_like(rest, filler))


class Padded(Layout):
    """Arrays get different gaps, so that one's strides do not serve for another."""

    def __init__(self, dense_ranks: Mapping[str, int]) -> None:
        super().__init__()
        self._dense_ranks = dense_ranks

    def strides(self, name: str, array: torch.Tensor) -> Sequence[int]:
        taken = [*self._placed, name].index(name)
        return padded_strides(array.shape, self._dense_ranks.get(name, 1), 1 + 2 * taken)


def swapped_strides(shape: Sequence[int]) -> list[int]:
    """Padded, with the last two dimensions swapped in memory."""
    *others, columns, rows = padded_strides([*shape[:-2], shape[-1], shape[-2]], 1)
    return [*others, rows, columns]


class Swapped(Padded):
    """Some of the arrays have their last two dimensions swapped."""

    def __init__(self, dense_ranks: Mapping[str, int], names: Collection[str]) -> None:
        super().__init__(dense_ranks)
        self._names = names

    def strides(self, name: str, array: torch.Tensor) -> Sequence[int]:
        is_swapped = name in self._names and array.ndim > 1
        return swapped_strides(array.shape) if is_swapped else super().strides(name, array)


class Transposed(Layout):
    """The first dimension is the fastest, and skips elements."""

    def strides(self, name: str, array: torch.Tensor) -> Sequence[int]:
        return padded_strides(array.shape[::-1], 0)[::-1]
