"""Pickles and hashes values that hold IR, whose chains are too long for plain recursion."""

import io
import mmap
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from aot.ir.node import Node, postorder
from aot.ir.weights import Weight
from aot.store.cache import digest


def dump_graph(value: object, spool: IO[bytes] | None = None) -> bytes:
    """With a `spool`, the data of weights is appended to that file, and not held in memory."""
    buffers: list[pickle.PickleBuffer] = []
    graph = pickle.dumps(
        (_nodes_inputs_first(value), value), 5, buffer_callback=buffers.append if spool else None
    )
    spans = []
    if spool:
        for buffer in buffers:
            spans.append(slice(spool.tell(), spool.tell() + spool.write(buffer)))
        spool.write(b"\0")  # an empty file cannot be mapped
        spool.flush()
    return pickle.dumps((graph, spans))


def load_graph(data: bytes, spool: IO[bytes] | None = None) -> Any:
    graph, spans = pickle.loads(data)
    mapped = memoryview(b"")
    if spool and spans:
        mapped = memoryview(mmap.mmap(spool.fileno(), 0, access=mmap.ACCESS_READ))
    return pickle.loads(graph, buffers=[mapped[span] for span in spans])[1]


def graph_digest(value: object) -> str:
    """The same in every process for equal values."""
    numbers = {node: number for number, node in enumerate(_nodes_inputs_first(value))}

    def stand_in(item: object) -> object:
        if isinstance(item, Node):
            return numbers[item]
        return _plain(item)

    table = [(type(node).__name__, node.fields) for node in numbers]
    return digest(_pickled((table, value), stand_in))


def _nodes_inputs_first(value: object) -> list[Node]:
    roots: list[Node] = []

    def note(item: object) -> object:
        if isinstance(item, Node):
            roots.append(item)
            return 0
        return _plain(item)

    _pickled(value, note)
    return postorder(roots, lambda node: _nodes_in(node.fields))


def _plain(item: object) -> object:
    if isinstance(item, Weight):
        return item.digest, item.names
    return _in_order(item) if isinstance(item, set | frozenset) else None


def _in_order(members: Iterable[object]) -> list[object]:
    """Sets go as lists: their order varies, and with no memo CPython fails on the 50th one."""
    return sorted(members, key=_sort_key)


def _sort_key(item: object) -> str:
    if isinstance(item, tuple):
        return repr([*map(_sort_key, item)])
    return str(item.digest) if isinstance(item, Node) else repr(item)


def _pickled(value: object, stand_in: Callable[[object], object]) -> bytes:
    """Where `stand_in` gives anything but None, that is written in the item's place."""

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: object) -> object:
            return stand_in(item)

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
