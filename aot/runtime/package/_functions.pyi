from collections.abc import Callable
from typing import Any

FUNCTIONS: dict[str, Callable[..., Any]]
ROLES: dict[str, tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...], tuple[str, ...]]]
LINEAR: tuple[str, ...]
SEEDED: tuple[str, ...]

def bind(weights: object) -> dict[str, Callable[..., Any]]: ...
def public(functions: dict[str, Callable[..., Any]]) -> dict[str, Callable[..., Any]]: ...
