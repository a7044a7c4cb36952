"""Memory for the loop IR's interpreter. It knows who has touched each byte."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

Array = Any

_NOBODY, _SEVERAL = -1, -2


class ScheduleError(AssertionError):
    """A routine has done what no schedule may."""


class Region:
    def __init__(self, name: str, size: int) -> None:
        """Of so many bytes, none of them written."""
        self.name = name
        self.data = np.zeros(size, np.uint8)
        # False in the gaps of a strided array.
        self._belongs = np.ones(size, bool)
        self._is_written = np.zeros(size, bool)
        self._origin = 0
        self.synchronize()

    @staticmethod
    def of_tensor(name: str, tensor: torch.Tensor, is_written: bool = True) -> Region:
        """Shares the tensor's memory, with offsets from its first element."""
        whole = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        region = Region(name, len(whole))
        region.data, region._origin = whole.numpy(), int(tensor.storage_offset()) * tensor.itemsize
        offsets = np.zeros((), np.int64)
        for extent, stride in zip(tensor.shape, tensor.stride(), strict=True):
            offsets = offsets[..., None] + np.arange(extent) * stride
        region._belongs[:] = False
        region._belongs[region._bytes(offsets.ravel(), tensor.itemsize)] = True
        region._is_written[:] = is_written
        return region

    @property
    def is_whole(self) -> bool:
        return bool(self._is_written[self._belongs].all())

    def synchronize(self) -> None:
        """Forgets who has touched what, as at the end of a routine."""
        self._reader, self._writer, self._merger = np.full((3, len(self.data)), _NOBODY)

    def read(self, offsets: Array, itemsize: int, task: int) -> Array:
        """Each element's bytes."""
        at = self._checked(offsets, itemsize, "reads")
        if not self._is_written[at].all():
            raise ScheduleError(f"a task reads an element of {self.name} that was never written")
        self._touch(at, task, self._reader, self._writer, self._merger)
        return self.data[at]

    def write(self, offsets: Array, values: Array, task: int) -> None:
        at = self._checked(offsets, values.itemsize, "writes")
        self._touch(at, task, self._writer, self._reader, self._writer, self._merger)
        self.data[at] = np.ascontiguousarray(values).view(np.uint8).reshape(at.shape)
        self._is_written[at] = True

    def merge(self, offset: int, itemsize: int, task: int, merged: Any, atomic: bool) -> None:
        """Replaces one element's bytes with `merged` of them."""
        at = self._checked(np.array([offset]), itemsize, "merges")
        if not self._is_written[at].all():
            raise ScheduleError(f"a task merges into unwritten memory of {self.name}")
        rivals = [self._reader, self._writer] + [self._merger] * (not atomic)
        self._touch(at, task, self._merger, *rivals)
        self.data[at] = merged(self.data[at]).view(np.uint8)

    def _bytes(self, offsets: Array, itemsize: int) -> Array:
        return self._origin + offsets[:, None] * itemsize + np.arange(itemsize)

    def _checked(self, offsets: Array, itemsize: int, verb: str) -> Array:
        at = self._bytes(offsets, itemsize)
        inside = (at >= 0) & (at < len(self.data))
        inside[inside] = self._belongs[at[inside]]
        if not inside.all():
            offset = offsets[~inside.all(1)][0]
            raise ScheduleError(f"a task {verb} offset {offset}, which is outside {self.name}")
        return at

    def _touch(self, at: Array, task: int, mine: Array, *rivals: Array) -> None:
        for owners in (rival[at] for rival in rivals):
            if ((owners != _NOBODY) & (owners != task)).any():
                raise ScheduleError(f"two tasks race for an element of {self.name}")
        owners = mine[at]
        mine[at] = np.where((owners == _NOBODY) | (owners == task), task, _SEVERAL)
