"""Pickles and hashes values that hold IR, whose chains are too long for plain recursion."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from aot.ir.node import Node, postorder
from aot.store.cache import digest


def dump_graph(value: object) -> bytes:
    return pickle.dumps((_nodes_inputs_first(value), value))


def load_graph(data: bytes) -> Any:
    return pickle.loads(data)[1]


def graph_digest(value: object) -> str:
    """The same in every process for equal values, as long as they hold no sets."""
    numbers = {node: number for number, node in enumerate(_nodes_inputs_first(value))}
    table = [(type(node).__name__, node.fields) for node in numbers]
    return digest(_pickle_around_nodes((table, value), numbers.__getitem__))


def _nodes_inputs_first(value: object) -> list[Node]:
    roots: list[Node] = []

    def note(node: Node) -> int:
        roots.append(node)
        return 0

    _pickle_around_nodes(value, note)
    return postorder(roots, lambda node: _nodes_in(node.fields))


def _pickle_around_nodes(value: object, number: Callable[[Node], int]) -> bytes:
    class Pickler(pickle.Pickler):
        def persistent_id(self, item: object) -> int | None:
            return number(item) if isinstance(item, Node) else None

    pickler = Pickler(file := io.BytesIO())
    pickler.fast = True  # no memo, which would record which equal strings are one object
    pickler.dump(value)
    return file.getvalue()


def _nodes_in(fields: Iterable[object]) -> Iterator[Node]:
    for field in fields:
        if isinstance(field, Node):
            yield field
        elif isinstance(field, tuple):
            yield from _nodes_in(field)
