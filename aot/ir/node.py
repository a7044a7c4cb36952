"""Immutable, interned nodes, and the traversals that every pass is built from.

Equal nodes are the same object, so `is` compares whole graphs and common subexpressions merge
by themselves. Traversals keep their own stack: a chain of operations may be very deep.
"""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, ClassVar, Self, TypeVar, cast, dataclass_transform
from weakref import WeakValueDictionary

N = TypeVar("N", bound="Node")
T = TypeVar("T", bound=Hashable)

_is_float = float.__instancecheck__
_height = attrgetter("height")


def _key(fields: tuple[Any, ...]) -> tuple[Any, ...]:
    """As keys, 0.0 equals -0.0 and NaN differs from itself; their text does neither."""
    return tuple([field.hex() if isinstance(field, float) else field for field in fields])


def _nodes_in(fields: tuple[Any, ...]) -> list[Node]:
    nodes = []
    for field in fields:
        if isinstance(field, Node):
            nodes.append(field)
        elif isinstance(field, tuple):
            nodes += _nodes_in(field)
    return nodes


def _digest(field: Any) -> int:
    if isinstance(field, Node):
        return field.digest
    if isinstance(field, tuple):
        return hash(tuple(map(_digest, field)))
    return zlib.crc32(str(field).encode())


@dataclass_transform(frozen_default=True, eq_default=False)
class Node:
    """Each subclass is a frozen dataclass that has one instance for each tuple of fields.

    Construct nodes with positional fields, and through their builder where they have one.
    """

    # A closed node (a tensor, a combiner) has variables of its own: traversals stop at it.
    closed: ClassVar[bool] = False

    fields: ClassVar[tuple[Any, ...]]
    children: ClassVar[tuple[Node, ...]]
    # How many nodes the longest way down through children has.
    height: ClassVar[int]
    # The variables that the value depends on. A set: sort it before its order can show.
    free: ClassVar[frozenset[Node]]

    _instances: ClassVar[WeakValueDictionary[Hashable, Any]]
    _names: ClassVar[list[str]]
    _defaults: ClassVar[list[Any]]
    _fewest: ClassVar[int]

    # A metaclass would do this too, but it would slow down every `isinstance` and `match`.
    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, init=False, eq=False, repr=False)(cls)
        declared = dataclasses.fields(cast(Any, cls))
        cls._instances = WeakValueDictionary()
        cls._names = [field.name for field in declared]
        cls._defaults = [field.default for field in declared]
        cls._fewest = cls._defaults.count(dataclasses.MISSING)

    def __new__(cls, *fields: Any) -> Self:
        # A last field that has its default is left out, so that both spellings are one node.
        if fields and fields[-1] is cls._defaults[len(fields) - 1]:
            fields = fields[:-1]
        key = _key(fields) if any(map(_is_float, fields)) else fields
        node: Self | None = cls._instances.get(key)
        if node is None:
            assert len(fields) >= cls._fewest, f"{cls.__name__} lacks a field"
            node = cls._instances[key] = object.__new__(cls)
            state = vars(node)
            state.update(zip(cls._names, fields, strict=False))
            state["fields"] = fields
            state["children"] = children = node.find_children()
            state["height"] = 1 + max(map(_height, children), default=0)
            state["free"] = node.find_free()
        return node

    @functools.cached_property
    def digest(self) -> int:
        """A structural hash that is the same in every process, for ordering."""

        def unhashed(node: Node) -> list[Node]:
            return [x for x in _nodes_in(node.fields) if "digest" not in vars(x)]

        for node in postorder([self], unhashed):
            vars(node)["digest"] = value = _digest((type(node).__name__, _key(node.fields)))
        return value

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.digest & 0xFFFFFF:06x}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.fields

    @property
    def bound(self) -> tuple[Node, ...]:
        """The variables that this node loops over."""
        return ()

    def find_children(self) -> tuple[Node, ...]:
        return tuple({x: None for x in _nodes_in(self.fields) if not x.closed})

    def find_free(self) -> frozenset[Node]:
        free: frozenset[Node] = frozenset()
        for child in self.children:
            free = child.free if free <= child.free else free | child.free
        return free.difference(self.bound) if self.bound else free

    @classmethod
    def build(cls, *fields: Any) -> Node:
        """The simplest node that means the same as `cls(*fields)`."""
        return cls(*fields)

    def with_children(self, new: Mapping[Node, Node]) -> Node:
        for child in self.children:
            if new.get(child, child) is not child:
                return self.build(*_replaced(self.fields, new))
        return self

    def with_fields(self, new: Mapping[Node, Node]) -> Node:
        """As `with_children`, and closed nodes are replaced too."""
        fields = _replaced(self.fields, new)
        return self if fields == self.fields else self.build(*fields)


def _replaced(fields: tuple[Any, ...], new: Mapping[Node, Node]) -> tuple[Any, ...]:
    replaced = list(fields)
    for at, field in enumerate(fields):
        if isinstance(field, Node):
            replaced[at] = new.get(field, field)
        elif isinstance(field, tuple):
            replaced[at] = _replaced(field, new)
    return tuple(replaced)


def postorder(roots: Iterable[T], inputs: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything that the roots reach, once each, inputs first."""
    order: list[T] = []
    seen: set[T] = set()
    stack: list[tuple[T | None, Iterator[T]]] = [(None, iter(roots))]
    while stack:
        for item in stack[-1][1]:
            if item not in seen:
                seen.add(item)
                if (needed := inputs(item)) != ():
                    stack.append((item, iter(needed)))
                    break
                order.append(item)
        else:
            if (finished := stack.pop()[0]) is not None:
                order.append(finished)
    return order


def walk(
    *roots: Node, into: Callable[[Node], Iterable[Node]] = attrgetter("children")
) -> list[Node]:
    return postorder(roots, into)


def find(kind: type[N], *roots: Node) -> list[N]:
    return [node for node in walk(*roots) if isinstance(node, kind)]


def rewrite(root: N, rule: Callable[[Node], Node]) -> N:
    """Apply the rule to every node, bottom up; it sees nodes whose children are rewritten."""
    new: dict[Node, Node] = {}
    for node in walk(root):
        new[node] = rule(node.with_children(new))
    return cast(N, new[root])


def replace(root: N, replacements: Mapping[Any, Node]) -> N:
    """Swap whole subexpressions at once. For variables, use `substitute`."""
    new: dict[Node, Node] = {}
    for node in walk(root, into=lambda node: () if node in replacements else node.children):
        new[node] = replacements[node] if node in replacements else node.with_children(new)
    return cast(N, new[root])


def substitute(root: N, values: Mapping[Any, Node]) -> N:
    """Give free variables their values, all at once."""
    variables = frozenset(values)

    def shadows(node: Node) -> bool:
        return not variables.isdisjoint(node.bound)

    def affected(node: Node) -> list[Node]:
        if node in values or shadows(node):
            return []
        return [child for child in node.children if not variables.isdisjoint(child.free)]

    new: dict[Node, Node] = {}
    for node in walk(root, into=affected):
        if node in values:
            new[node] = values[node]
        elif shadows(node):
            new[node] = substitute(node, {v: x for v, x in values.items() if v not in node.bound})
        else:
            new[node] = node.with_children(new)
    return cast(N, new[root])
