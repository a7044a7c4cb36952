"""An op's arguments and results, which nest in lists. Torch's pytrees are several times slower."""

from collections.abc import Callable
from typing import Any


def leaves(*values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += leaves(*value)
        elif isinstance(value, dict):
            found += leaves(*value.values())
        else:
            found.append(value)
    return found


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        items = [mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: mapped(function, item) for key, item in value.items()}
    return function(value)
