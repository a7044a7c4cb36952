"""For `style = "numpy"`: gives a call the habits of a generalized ufunc, around the plain op."""

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy

from . import _casting
from ._casting import library_of
from ._other_arrays import Jax


class Layout(NamedTuple):
    # How many dimensions come before the `...`, or None if there is none.
    before: int | None
    # How many it has besides.
    named: int

    def leading(self, array: Any) -> tuple[int, ...]:
        start = self.before or 0
        return tuple(array.shape[start : start + array.ndim - self.named])

    @property
    def place(self) -> int:
        """Of its one named dimension."""
        return 0 if self.before else -1


class Array(NamedTuple):
    name: str
    layout: Layout
    # A dtype variable, or a dtype.
    variable: str
    is_written: bool
    is_optional: bool


class Gufunc:
    def __init__(
        self,
        op: str,
        function: Callable[..., Any],
        arrays: Sequence[Array],
        dtypes: Sequence[tuple[str, ...]],
        scalars: Sequence[str],
        results: Sequence[Layout],
        returns_tuple: bool,
    ) -> None:
        """Each entry of `dtypes` is a combination that was built, with one for each array."""
        self._op, self._function = op, function
        self._arrays, self._dtypes, self._scalars = arrays, dtypes, scalars
        self._results, self._returns_tuple = results, returns_tuple
        # By the dtypes that came: the arrays that were passed, and the dtypes that they take.
        self._known: dict[tuple[Any, ...], tuple[list[Array], list[Any]]] = {}

    def call(self, given: dict[str, Any], axis: Any, out: Any) -> Any:
        if "jax" in sys.modules and any(map(_casting.is_jax, given.values())):
            with Jax.wide_dtypes():  # or each cast and each view of 64 bits would narrow to 32
                return self._call(given, axis, out)
        return self._call(given, axis, out)

    def _call(self, given: dict[str, Any], axis: Any, out: Any) -> Any:
        for name in self._scalars:
            if library_of(given[name]) is not None and not given[name].ndim:
                given[name] = _number_in(given[name])
        present = self._convert(given)
        if axis is not None:
            axis = self._move_arguments(present, given, axis)
        rank = self._broadcast(present, given)
        try:
            if out is not None:
                return self._into(self._targets(out), given, axis, rank)
            results = self._moved_results(self._function(**given), axis, rank)
        except ValueError as error:
            if axis is not None:
                error.add_note(f"Shapes are shown with axis {axis} moved to its declared place.")
            raise
        return self._packed([scalar_if_bare(result) for result in results])

    def _convert(self, given: dict[str, Any]) -> list[Array]:
        """Returns the arrays that were passed. For NumPy's own it works out the dtypes once."""
        values = [given[array.name] for array in self._arrays]
        if not all(type(x) is numpy.ndarray or type(x) is float or x is None for x in values):
            return self._convert_any(given)
        key = tuple([x.dtype if type(x) is numpy.ndarray else x is None for x in values])
        if key not in self._known:
            present = self._convert_any(given)
            self._known[key] = present, [given[array.name].dtype for array in present]
            return present
        present, dtypes = self._known[key]
        for at, array in enumerate(present):
            given[array.name] = numpy.asarray(given[array.name], dtypes[at])
        return present

    def _convert_any(self, given: dict[str, Any]) -> list[Array]:
        op, arrays = self._op, self._arrays
        places = [
            at for at, x in enumerate(arrays) if given[x.name] is not None or not x.is_optional
        ]
        present, built = [arrays[at] for at in places], self._dtypes
        if len(places) < len(arrays):
            built = [tuple([dtypes[at] for at in places]) for dtypes in built]
        read = [_casting.read(op, x.name, given[x.name], x.is_written, x.variable) for x in present]
        foreign = [x.value for x in read if library_of(x.value) not in (None, numpy)]
        chosen = _casting.choose(op, read, built)
        for at, argument in enumerate(read):
            model = foreign[0] if foreign else None
            given[argument.name] = _casting.convert(op, argument, chosen[at], model)
        return present

    def _move_arguments(self, present: Sequence[Array], given: dict[str, Any], axis: Any) -> int:
        """Puts each array's `axis` where its named dimension is declared."""
        if isinstance(axis, bool) or not (isinstance(axis, int) or hasattr(axis, "__index__")):
            raise TypeError(f"{self._op}: axis has type {type(axis).__name__}, but must be an int")
        position: int = axis if isinstance(axis, int) else operator.index(axis)
        named = [array for array in present if array.layout.named]
        # An array with no `...` has only the one dimension, wherever the others have theirs.
        for name, layout, *_ in [x for x in named if x.layout.before is not None] or named:
            given[name] = self._moved(name, given[name], position, layout.place)
        return position

    def _moved(self, name: str, array: Any, source: int, destination: int) -> Any:
        for axis in (source, destination):
            if not -array.ndim <= axis < array.ndim:
                error = getattr(numpy, "exceptions", numpy).AxisError
                raise error(axis, array.ndim, f"{self._op}: {name}")
        order = list(range(array.ndim))
        order.insert(destination % array.ndim, order.pop(source))
        return array.permute(order) if hasattr(array, "permute") else array.transpose(order)

    def _broadcast(self, present: Sequence[Array], given: dict[str, Any]) -> int:
        """Gives every `...` one shape, by views. Returns its rank."""
        # One with too few dimensions is left for the op to refuse.
        arrays = [
            x
            for x in present
            if x.layout.before is not None and given[x.name].ndim >= x.layout.named
        ]
        shapes = [x.layout.leading(given[x.name]) for x in arrays]
        rank = max([0, *[len(shape) for shape in shapes]])
        common = [1] * rank
        for shape in shapes:
            for dim, extent in enumerate(shape, rank - len(shape)):
                if common[dim] == 1:
                    common[dim] = extent
                elif extent not in (1, common[dim]):
                    came = ", ".join([f"{shapes[at]} in {x.name}" for at, x in enumerate(arrays)])
                    raise ValueError(f"{self._op}: the `...` do not broadcast together: {came}")
        for at, (name, layout, _, is_written, _) in enumerate(arrays):
            if shapes[at] == tuple(common):
                continue
            if is_written:
                raise ValueError(
                    f"{self._op}: {name} is written, so its `...` cannot be broadcast "
                    f"from {shapes[at]} to {tuple(common)}"
                )
            array, start = given[name], layout.before or 0
            shape = (*array.shape[:start], *common, *array.shape[start + len(shapes[at]) :])
            if start:
                array = array[(slice(None),) * start + (None,) * (rank - len(shapes[at]))]
            given[name] = library_of(array).broadcast_to(array, shape)
        return rank

    def _moved_results(self, returned: Any, axis: int | None, rank: int) -> list[Any]:
        results = list(returned) if self._returns_tuple else [returned][: len(self._results)]
        for at, layout in enumerate(self._results):
            if axis is not None and _has_axis(layout, results[at], rank):
                results[at] = self._moved("the result", results[at], layout.place, axis)
        return results

    def _targets(self, out: Any) -> list[Any]:
        targets = list(out) if isinstance(out, tuple) else [out]
        if len(targets) != len(self._results):
            count = len(self._results)
            raise ValueError(f"{self._op}: out must have one entry for each of {count} results")
        for target in targets:
            if target is not None and library_of(target) is None:
                raise TypeError(f"{self._op}: out must be an array, not {type(target)}")
        return targets

    def _into(self, targets: list[Any], given: dict[str, Any], axis: int | None, rank: int) -> Any:
        views = list(targets)
        for at, layout in enumerate(self._results):
            if axis is not None and views[at] is not None and _has_axis(layout, views[at], rank):
                views[at] = self._moved("out", views[at], axis, layout.place)
        try:
            self._function(**given, out=self._packed(views))
            return self._packed(targets)
        except (TypeError, ValueError):
            # Nothing is written yet. A copy serves another dtype, an overlap or a None.
            is_numpy = all(x is None or type(x) is numpy.ndarray for x in targets)
            if not is_numpy or any(array.is_written for array in self._arrays):
                raise
        results = self._moved_results(self._function(**given), axis, rank)
        pairs = [pair for pair in zip(targets, results, strict=True) if pair[0] is not None]
        for target, result in pairs:
            self._check_target(target, numpy.asarray(result))
        for target, result in pairs:
            numpy.copyto(target, numpy.asarray(result), "same_kind")
        return self._packed(
            [scalar_if_bare(results[at]) if x is None else x for at, x in enumerate(targets)]
        )

    def _check_target(self, target: Any, result: Any) -> None:
        if target.shape != result.shape:
            raise ValueError(
                f"{self._op}: out has shape {target.shape}, but must be {result.shape}"
            )
        if not target.flags.writeable:
            raise ValueError(f"{self._op}: out is read-only; pass a writable array")
        if not numpy.can_cast(result.dtype, target.dtype, "same_kind"):
            raise TypeError(
                f"{self._op}: out has dtype {target.dtype}, which cannot take {result.dtype}"
            )

    def _packed(self, results: Sequence[Any]) -> Any:
        return tuple(results) if self._returns_tuple else results[0] if results else None


def _number_in(array: Any) -> Any:
    """One that needs a gradient is left for the op to refuse, since it would get none."""
    if isinstance(array, numpy.ndarray):
        return array[()]
    return array if getattr(array, "requires_grad", False) else array.item()


def _has_axis(layout: Layout, array: Any, rank: int) -> bool:
    return layout.before is not None and layout.named == 1 and array.ndim == rank + 1


def scalar_if_bare(result: Any) -> Any:
    return result[()] if type(result) is numpy.ndarray and not result.ndim else result
