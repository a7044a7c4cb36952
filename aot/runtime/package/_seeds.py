"""Seeds for the calls that name none."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

# In a child process: the seed that torch's generator came with, and what sets this child apart.
_inherited: list[int] = []


def _from_system() -> int:
    return int.from_bytes(os.urandom(8), "little") >> 1


def _note_fork() -> None:
    if torch := sys.modules.get("torch"):
        _inherited[:] = torch.initial_seed(), _from_system()


os.register_at_fork(after_in_child=_note_fork)


def _first_tensor(arguments: Iterable[Any]) -> Any:
    torch = sys.modules.get("torch")
    return torch and next((x for x in arguments if isinstance(x, torch.Tensor)), None)


def fresh_seed(op: str, arguments: Iterable[Any]) -> Any:
    """From torch's generator for a call on tensors, and from the system for any other."""
    if (tensor := _first_tensor(arguments)) is None:
        return _from_system()
    torch = sys.modules["torch"]
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{op}: a CUDA graph would repeat the same draws at each replay; "
            "pass seed= if that is meant, or call it outside the graph"
        )
    seed = torch.randint(2**63 - 1, (), device="cpu").item()
    return seed ^ _inherited[1] if _inherited and _inherited[0] == torch.initial_seed() else seed


def _is_traced(arguments: Iterable[Any]) -> bool:
    if _first_tensor(arguments) is None:
        return False
    name = f"{__package__}._tensors"
    return bool((sys.modules.get(name) or importlib.import_module(name)).is_traced())


def seeded(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with `seed` made optional, and taken modulo 2**64."""

    @functools.wraps(function)
    def call(*arguments: Any, seed: Any = None, **keywords: Any) -> Any:
        if seed is None:
            given = (*arguments, *keywords.values())
            if _is_traced(given):  # the graph draws one each time that it runs
                operators = importlib.import_module("._operators", __package__)
                importlib.import_module(".torch", __package__)
                return operators.TRACEABLE[function.__name__](*arguments, **keywords)
            seed = fresh_seed(function.__name__, given)
        elif type(seed) is int and 2**63 <= seed < 2**64:
            seed -= 2**64
        return function(*arguments, seed=seed, **keywords)

    return call
