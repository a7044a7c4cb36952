"""Custom ops that are bound to the author's C++."""

from collections.abc import Sequence
from typing import Any


def call_extern(tracer: Any, op: Any, args: Sequence[Any], kwargs: Any) -> Any:
    return NotImplemented
