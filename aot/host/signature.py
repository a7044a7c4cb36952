"""An op as its callers see it, in C and in Python alike."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

from aot.host.model import CompiledOp
from aot.ir.index import Symbol, as_index
from aot.ir.printer import index_text
from aot.ir.tensor import Buffer, Role
from aot.manifest.model import ArrayType, Dimension, ScalarType
from aot.trace.model import TracedOp, Variant


class Kind(Enum):
    """By the runtime's names."""

    ARRAY = "kArray"
    REAL = "kReal"
    INTEGER = "kInteger"
    BOOL = "kBool"
    CHOICE = "kChoice"


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    optional: bool = False
    written: bool = False
    # What an integer's value is called in formulas.
    symbol: Symbol | None = None
    choices: tuple[object, ...] = ()
    # A seed or a capacity. Python's callers may leave it out, and one is then chosen.
    is_added: bool = False


@dataclass(frozen=True)
class Shape:
    dimensions: tuple[Dimension, ...]
    leading: int | None

    def __str__(self) -> str:
        return ", ".join(map(dimension_text, self.dimensions))


@dataclass(frozen=True)
class Signature:
    name: str
    compiled: CompiledOp
    parameters: tuple[Parameter, ...]
    # The op that this is the gradient of.
    forward: Signature | None

    @property
    def traced(self) -> TracedOp:
        return self.compiled.traced

    @property
    def result_count(self) -> int:
        if self.forward:
            return len(self.forward.traced.differentiable)
        return len(self.traced.variants[0].program.results) - self.has_report

    @property
    def has_report(self) -> bool:
        """Whether one more result follows, with the true extents of the others."""
        return self.traced.declaration.reports_extents

    @property
    def has_numpy_style(self) -> bool:
        return not self.forward and self.traced.declaration.style == "numpy"

    @property
    def picks_a_seed(self) -> bool:
        return not self.forward and self.traced.declaration.is_seeded

    @property
    def has_axis(self) -> bool:
        """Whether a call takes `axis=`, to say where each array has its one named dimension."""
        layouts = self.layouts()
        arguments = layouts[: len(layouts) - self.result_count]
        return (
            self.has_numpy_style
            and "axis" not in self.traced.parameters
            and any(named for _, named in arguments)
            and all(map(_has_one_place, self._columns()))
        )

    def layouts(self) -> list[tuple[int | None, int]]:
        """For each array, then each result: where its `...` is, and how many others it has."""
        return [_layout(max(arrays, key=lambda x: len(x.shape))) for arrays in self._columns()]

    def _columns(self) -> list[list[Buffer]]:
        """Each array, then each result, in every variant that has it."""
        columns = zip(*map(self.operands, self.traced.variants), strict=True)
        found = [arrays for column in columns if (arrays := [x for x in column if x])]
        return found[: len(found) - self.has_report]

    def positional_count(self, defaults: Collection[str]) -> int:
        """Constants are picked by keyword, as is all from a required parameter after a default."""
        names = itertools.takewhile(
            lambda p: p.kind is not Kind.CHOICE and not p.is_added, self.parameters
        )
        return in_python_order([parameter.name for parameter in names], defaults)

    def operands(self, variant: Variant) -> list[Buffer | None]:
        """The variant's array for each parameter and then each result, where it has one."""
        arrays = variant.program.interface.arrays
        arguments = {array.name: array for array in arrays if array.role is Role.ARGUMENT}
        results: Sequence[Buffer | None] = variant.program.results
        if self.forward:
            names, given = self.forward.traced.differentiable, iter(results)
            results = [None if name in variant.absent else next(given) for name in names]
            results += given
        return [*(arguments.get(parameter.name) for parameter in self.parameters), *results]

    def shape(self, array: Buffer) -> Shape:
        """As declared, for one of the author's arguments; as traced, for any other array."""
        declared = (self.forward or self).traced.declaration.args.get(array.name)
        if array.role is Role.ARGUMENT and isinstance(declared, ArrayType):
            return Shape(declared.dimensions, array.leading)
        return Shape(tuple(Dimension(as_index(extent)) for extent in array.shape), array.leading)

    def choice(self, parameter: Parameter, variant: Variant) -> int | None:
        """The position of the variant's value of a bool or a constant; None if it is absent."""
        if parameter.name in variant.absent:
            return None
        if parameter.kind is Kind.BOOL:
            value = variant.choices.get(parameter.name)
            return None if value is None else int(bool(value))
        if parameter.kind is Kind.CHOICE:
            spelled = [literal(choice) for choice in parameter.choices]
            return spelled.index(literal(variant.choices[parameter.name]))
        return 0


def _layout(array: Buffer) -> tuple[int | None, int]:
    return array.leading, len(array.shape) - (array.leading is not None)


def _has_one_place(arrays: Sequence[Buffer]) -> bool:
    """Whether none has two named dimensions, and all that have one keep it on one side of `...`."""
    layouts = set(map(_layout, arrays))
    return all(named <= 1 for _, named in layouts) and not layouts >= {(0, 1), (1, 1)}


def signatures(ops: Sequence[CompiledOp]) -> Iterator[Signature]:
    """Each op, and after it its gradient."""
    for op in ops:
        name = op.traced.declaration.name
        forward = Signature(name, op, _parameters(op.traced), None)
        yield forward
        if op.gradient:
            gradient = op.gradient.traced
            cotangents = [p for p in _parameters(gradient) if p.name not in op.traced.parameters]
            parameters = (*forward.parameters, *cotangents)
            yield Signature(f"{name}_backward", op.gradient, parameters, forward)


def in_python_order(names: Sequence[str], defaults: Collection[str]) -> int:
    """How many parameters come before the first that is required and yet follows a default."""
    late = (
        at for at in range(1, len(names)) if names[at - 1] in defaults and names[at] not in defaults
    )
    return next(late, len(names))


def dimension_text(dimension: Dimension) -> str:
    text = index_text(dimension.extent).replace(" * ", "*")
    return f"{text}|1" if dimension.may_broadcast else text


def literal(value: object) -> str:
    """Python that gives the value, with lists as tuples."""
    if isinstance(value, list | tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float):
        text = repr(float(value))
        return {"inf": "1e999", "-inf": "-1e999", "nan": "1e999 - 1e999"}.get(text, text)
    return ascii(value)


def distinct(names: Sequence[str], reserved: Sequence[str] = ()) -> list[str]:
    """The names, with a number after each that repeats or is reserved."""
    taken: dict[str, None] = dict.fromkeys(reserved)
    chosen = []
    for name in names:
        candidates = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
        chosen.append(next(candidate for candidate in candidates if candidate not in taken))
        taken[chosen[-1]] = None
    return chosen


def _parameters(op: TracedOp) -> tuple[Parameter, ...]:
    def parameter(name: str) -> Parameter:
        match op.declaration.args.get(name):
            case ArrayType(written=written, optional=optional):
                return Parameter(name, Kind.ARRAY, optional, written)
            case ScalarType(kind, size, optional) if kind is int:
                return Parameter(
                    name,
                    Kind.INTEGER,
                    optional,
                    symbol=size or Symbol(name),
                    is_added=name in op.declaration.added,
                )
            case ScalarType(kind, _, optional):
                return Parameter(name, Kind.REAL if kind is float else Kind.BOOL, optional)
        return Parameter(name, Kind.CHOICE, choices=op.declaration.constants[name])

    return tuple(map(parameter, op.parameters))
