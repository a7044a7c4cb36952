"""The values that emitted code has already computed, and for how long they stay right."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from aot.ir.expr import Load
from aot.ir.node import Node, walk
from aot.loops.statements import State
from aot.loops.tiles import Cursor, Local, memory_of

T = TypeVar("T")


class Scope(Generic[T]):
    """A name for each node. Forget a statement's `changes` after it, and a loop's before it too."""

    def __init__(self) -> None:
        self._names: dict[Node, T] = {}
        self._defined: list[list[Node]] = [[]]
        self._reads: dict[Node, frozenset[State]] = {}
        self._readers: dict[State, list[Node]] = defaultdict(list)

    def __contains__(self, node: Node) -> bool:
        return node in self._names

    def __getitem__(self, node: Node) -> T:
        return self._names[node]

    def __setitem__(self, node: Node, name: T) -> None:
        self._names[node] = name
        self._defined[-1].append(node)
        for state in self._state_read_by(node):
            self._readers[state].append(node)

    def missing(
        self, roots: Sequence[Node], inputs: Callable[[Node], Iterable[Node]]
    ) -> list[Node]:
        """What the roots need that has no name here, inputs first."""
        nodes = walk(*roots, into=lambda node: () if node in self._names else inputs(node))
        return [node for node in nodes if node not in self._names]

    def forget(self, changed: Iterable[State]) -> None:
        for state in changed:
            for node in self._readers.pop(state, ()):
                self._names.pop(node, None)

    @contextmanager
    def nested(self) -> Iterator[None]:
        self._defined.append([])
        yield
        for node in self._defined.pop():
            self._names.pop(node, None)

    def _state_read_by(self, root: Node) -> frozenset[State]:
        reads = self._reads
        is_next = all(map(reads.__contains__, root.children))  # as it is when inputs come first
        for node in (
            [root] if is_next else walk(root, into=lambda x: () if x in reads else x.children)
        ):
            if node in reads:
                continue
            found: frozenset[State] = frozenset()
            if isinstance(node, Local | Cursor | Load):
                found = frozenset([memory_of(node.tensor) if isinstance(node, Load) else node])
            for child in node.children:
                found = reads[child] if found <= reads[child] else found | reads[child]
            reads[node] = found
        return reads[root]
