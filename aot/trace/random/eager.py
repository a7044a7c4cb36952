"""Gives eager PyTorch the draws that a built op makes, for the build's check."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from aot.dispatch_mode import DispatchMode
from aot.trace.random.distributions import draw, is_drawn
from aot.trace.random.stream import Stream

_WORD = 2**32


def philox(counter: Sequence[Any], key: Sequence[int]) -> list[Any]:
    """Of 2 or 4 words. It shares nothing with the compiler's, so that each checks the other."""
    multipliers = [0xD256D193] if len(key) == 1 else [0xD2511F53, 0xCD9E8D57]
    words = list(counter)
    for _ in range(10):
        products = [
            divmod(word * by, _WORD) for word, by in zip(words[::2], multipliers, strict=True)
        ]
        mixed = zip(reversed(products), words[1::2], key, strict=True)
        words = [x for (high, low), word, part in mixed for x in (high ^ word ^ part, low)]
        key = [
            (part + step) % _WORD for part, step in zip(key, (0x9E3779B9, 0xBB67AE85), strict=False)
        ]
    return words


class EagerStream(Stream):
    def checked(self, values: torch.Tensor, ok: torch.Tensor) -> torch.Tensor:
        return values  # eager's own op has run first

    def _bits(self, like: torch.Tensor, seed: torch.Tensor, number: int) -> torch.Tensor:
        with _disable_current_modes():
            key, *offsets, _ = philox([number, 0, 0, 0], divmod(int(seed) % _WORD**2, _WORD)[::-1])
            high, low = divmod(np.arange(like.numel(), dtype=np.uint64), _WORD)
            high, low = philox([low ^ offsets[0], high ^ offsets[1]], [key])
            bits = torch.from_numpy((high * _WORD + low).view(np.int64))
            return bits.view(like.shape).to(like.device)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with super().in_use(), _Drawing():
            yield


class _Drawing(DispatchMode):
    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not is_drawn(op):
            return op(*args, **(kwargs or {}))
        with _disable_current_modes():  # for its errors
            copies, named = tree_map_only(torch.Tensor, torch.clone, (args, kwargs or {}))
            op(*copies, **named)
        return draw(op, *args, **(kwargs or {}))
