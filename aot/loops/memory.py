"""The workspace's plan: which temporaries share memory, by their lifetimes."""

from collections.abc import Sequence
from typing import Protocol

from aot.ir.control.steps import Alternating
from aot.ir.tensor import Buffer, Role

Slots = tuple[tuple[Buffer, ...], ...]


class UsesMemory(Protocol):
    @property
    def reads(self) -> Sequence[Buffer]: ...

    @property
    def writes(self) -> Sequence[Buffer]: ...


def share_slots(steps: Sequence[UsesMemory]) -> Slots:
    """Give temporaries that are never live together the same memory, alike ones first."""
    last_use = {x: at for at, step in enumerate(steps) for x in (*step.reads, *step.writes)}
    slots: list[list[Buffer]] = []
    alone: list[tuple[Buffer, ...]] = []
    placed: set[Buffer] = set()
    for now, step in enumerate(steps):
        for buffer in (*step.reads, *step.writes):
            if buffer.role is not Role.TEMPORARY or buffer in placed:
                continue
            placed.add(buffer)
            if isinstance(buffer, Alternating):  # its memory is at times the other one's
                alone.append((buffer,))
                continue
            free = [slot for slot in slots if last_use[slot[-1]] < now]
            free.sort(key=lambda slot: slot[-1].shape != buffer.shape)
            if free:
                free[0].append(buffer)
            else:
                slots.append([buffer])
    return (*map(tuple, slots), *alone)
