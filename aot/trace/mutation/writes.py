"""Which storages a function may write into, and what it reads once it has."""

import contextlib
import itertools
from collections.abc import Collection, Iterator

from aot.ir.tensor import Buffer, Role
from aot.trace.mutation.aliasing import Aliasing
from aot.trace.mutation.shared_arrays import SharedArrays
from aot.trace.refusal import refuse
from aot.trace.rules.build import broadcast
from aot.trace.sizes.path import Path
from aot.trace.tensors.rounding import Roundings
from aot.trace.tensors.view import View


class Writes:
    def __init__(self, path: Path, roundings: Roundings) -> None:
        self._path, self._roundings = path, roundings
        self.aliasing = Aliasing(path)
        self.arrays = SharedArrays()
        # The arguments that the op may write into.
        self.writable: set[Buffer] = set()
        # Those that it may write into a copy of, which is made only if it does.
        self.expendable: set[Buffer] = set()
        # Those written so far, and for `Program`, the others that are read afterwards.
        self.written: dict[Buffer, None] = {}
        self.reads_after_writes: set[tuple[Buffer, Buffer]] = set()
        # How many loops have begun, and which of them is the innermost now.
        self._loops = itertools.count(1)
        self.loop = 0

    @contextlib.contextmanager
    def only_into_new_tensors(self) -> Iterator[None]:
        """For a loop's body, which is traced once however often it runs."""
        outer, self.loop = self.loop, next(self._loops)
        try:
            yield
        finally:
            self.loop = outer

    def note_reads(self, views: Collection[View]) -> None:
        self.arrays.check_reads(view.storage for view in views)
        self.aliasing.note_reads(view.storage for view in views)
        for home in (view.storage.home for view in views) if self.written else ():
            if home is not None and home.role is Role.ARGUMENT:
                self.reads_after_writes |= {(x, home) for x in self.written if x is not home}

    def assign(self, target: View, source: View) -> None:
        self.prepare(target)
        source = self._roundings.cast(source, target.dtype, required=False)
        target.assign(broadcast(self._path, source, target.shape))

    def prepare(self, view: View) -> None:
        """Comes before each write, and refuses one that the caller would not see as in eager."""
        if view.storage.home in self.expendable:
            view.storage.home = None
        home = view.storage.home
        if view.storage.has_hidden_alias:
            raise refuse(
                "this writes into a tensor that is shared by a view of another dtype or layout",
                "Take the view of a clone, or compute a new tensor.",
            )
        if home is not None and home.role is Role.CONSTANT:
            raise refuse(
                "this writes into a captured tensor",
                "Pass it as an argument marked `!`, write into a clone, or call .eval().",
            )
        if view.storage.loop not in (None, self.loop):
            raise refuse(
                "a loop's step, or a branch, writes into a tensor from outside it",
                "Make the tensor part of the state, or write into a clone.",
            )
        if home is not None and home.role is Role.TEMPORARY:
            raise refuse("`combine` writes into one of its arguments", "Compute a new tensor.")
        if home is not None and home not in self.writable:
            way_out = "Put `!` after its type in `args`, or write into a clone."
            if self.aliasing.was_left_uncopied(view.storage):
                way_out += " Where a size is 1, say, contiguous() and reshape do not copy."
            raise refuse(f"this writes into the argument {home.name}", way_out)
        self.arrays.check_write(view.storage)
        self.aliasing.note_write(view.storage)
        if home is not None:
            self.written[home] = None
