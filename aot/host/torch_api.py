"""The package's `torch.py`: each op's schema, and its results' shapes for tracing."""

import ast
import json
import re
from collections.abc import Sequence

from aot.emit.writer import Writer
from aot.host.conditions import condition_text
from aot.host.python_api import defaults_of, table
from aot.host.signature import Kind, Parameter, Signature, distinct, literal
from aot.ir.index import Atom, Index, Minimum, Quotient, Size, Symbol
from aot.ir.printer import polynomial_text
from aot.ir.tensor import LEADING, Buffer, Program
from aot.manifest.forms import given_extent
from aot.manifest.model import ArrayType
from aot.trace.model import Returns, Variant

_TYPES = {Kind.ARRAY: "Tensor", Kind.REAL: "float", Kind.INTEGER: "SymInt", Kind.BOOL: "bool"}
# Words that torch's schema parser keeps for itself, beyond Python's.
_RESERVED = ("Ellipsis", "NoneType", "out")


def torch_module(prefix: str, signatures: Sequence[Signature]) -> str:
    out = Writer("    ")
    out.line(f'"""Importing this registers each op as `torch.ops.{prefix}.<name>`."""')
    out.line()
    out.line("from typing import Any\n\nfrom ._operators import Sizes, register")
    for position, signature in enumerate(signatures):
        out.line("\n")
        _write_results(out, f"_results{position}", signature)
        out.line("\n")
        spelled = {
            p.name: table({str(choice): literal(choice) for choice in p.choices})
            for p in signature.parameters
            if p.choices and _choice_type(p) is None
        }
        with out.indented("register(", ")"):
            out.line(f"{signature.name!r}, {_schema(signature)!a},")
            out.line(f"{table(defaults_of(signature))}, {table(spelled)}, _results{position},")
    return out.text()


def _choice_type(parameter: Parameter) -> str | None:
    """None where torch has no type for all the values, which are then passed as strings."""

    def type_of(value: object) -> str | None:
        if isinstance(value, list | tuple):
            return "int[]" if all(type(item) is int for item in value) else None
        return type(value).__name__ if type(value) in (str, int, float, bool) else None

    first, *others = {type_of(value) for value in parameter.choices if value is not None} or {None}
    return None if others or first is None else first + "?" * (None in parameter.choices)


def _trailing_defaults(signature: Signature) -> dict[str, str]:
    """Every parameter of a schema is positional, so only the last ones can keep defaults."""
    defaults = defaults_of(signature)
    kept: dict[str, str] = {}
    for parameter in reversed(signature.parameters):
        value = defaults.get(parameter.name)
        if value is None or "e999" in value or "\\" in value:
            break
        if parameter.choices and _choice_type(parameter) is None:
            break
        kept = {parameter.name: value} | kept
    return kept


def _schema(signature: Signature) -> str:
    kept = _trailing_defaults(signature)
    names = [re.sub(r"[^A-Za-z0-9_]", "x", parameter.name) for parameter in signature.parameters]
    listed = []
    named = zip(signature.parameters, distinct(names, _RESERVED), strict=True)
    for at, (parameter, name) in enumerate(named):
        text = _TYPES.get(parameter.kind) or _choice_type(parameter) or "str"
        text += f"(a{at}!)" * parameter.written + "?" * (parameter.optional or parameter.is_added)
        text += f" {name}"
        if parameter.name in kept:
            value = ast.literal_eval(kept[parameter.name])
            text += f"={json.dumps(value) if isinstance(value, str | tuple) else value}"
        listed.append(text)
    # A gradient has no result for an absent argument.
    counts = {len(x.program.results) - signature.has_report for x in signature.traced.variants}
    if signature.traced.returns is Returns.ARRAY:
        returned = "Tensor"
    elif len(counts) > 1 or counts == {1}:
        returned = "Tensor[]"
    else:
        returned = f"({', '.join(['Tensor'] * counts.pop())})"
    return f"({', '.join(listed)}) -> {returned}"


def _index_text(index: Index) -> str:
    def atom_text(atom: Atom) -> str:
        match atom:
            case Symbol(name):
                return f"sizes[{name!a}]"
            case Quotient(left, right) | Minimum(left, right):
                method = "divide" if isinstance(atom, Quotient) else "minimum"
                return f"sizes.{method}({_index_text(left)}, {_index_text(right)})"
        raise TypeError(f"{atom!r} varies during a call")

    return polynomial_text(index, atom_text)


def _write_results(out: Writer, name: str, signature: Signature) -> None:
    """A function from the arguments to each result's dtype and shape, or None if none fits."""
    with out.indented(f"def {name}(given: dict[str, Any]) -> Any:"):
        out.line("sizes = Sizes(given)")
        for parameter in signature.parameters:
            if parameter.symbol:
                out.line(f"sizes[{parameter.symbol.name!a}] = given[{parameter.name!a}]")
        for line in _bindings(signature):
            out.line(line)
        by_key: dict[str, list[Variant]] = {}
        for variant in signature.traced.variants:
            by_key.setdefault(_key(signature, variant), []).append(variant)
        for key, variants in by_key.items():
            answers = [_results(signature, variant.program) for variant in variants]
            with out.indented(f"if {key}:"):
                # A condition on symbolic sizes makes torch specialize, so only where it matters.
                for variant, answer in zip(variants, answers[:-1], strict=False):
                    if len(set(answers)) > 1:
                        with out.indented(f"if {condition_text(variant.applies, _index_text)}:"):
                            out.line(f"return {answer}")
                out.line(f"return {answers[-1]}")
        out.line("return None")


def _bindings(signature: Signature) -> list[str]:
    """Steps that solve for the sizes, ordered so that each has those that it needs."""
    lines = []
    pending = []
    for name, declared in (signature.forward or signature).traced.declaration.args.items():
        dimensions = declared.dimensions if isinstance(declared, ArrayType) else ()
        from_end = False
        for dim, dimension in enumerate(dimensions):
            if dimension.extent.atom is LEADING:
                lines.append(f"sizes.bind_leading({name!a}, {dim}, {len(dimensions) - dim - 1})")
                from_end = True
            else:
                pending.append((name, dim - len(dimensions) * from_end, dimension))
                if dimension.may_broadcast:
                    given = given_extent(name, dim).name
                    lines.append(f"sizes.bind({given!a}, {name!a}, {pending[-1][1]}, 1, 0, False)")
    known = {parameter.symbol for parameter in signature.parameters}
    while True:
        solved = set()
        # A dimension that may be 1 speaks last.
        for name, dim, dimension in sorted(pending, key=lambda item: item[2].may_broadcast):
            unknown = [size for size in dimension.extent.free if size not in known]
            if len(unknown) != 1 or not isinstance(size := unknown[0], Size):
                continue
            parts = dimension.extent.linear_in(size)
            if parts and all(size not in part.free for part in parts):
                fields = (ascii(size.name), ascii(name), dim, *map(_index_text, parts))
                lines.append(
                    f"sizes.bind({', '.join(map(str, fields))}, {dimension.may_broadcast})"
                )
                solved.add(size)
        if not solved:
            return lines
        known |= solved


def _key(signature: Signature, variant: Variant) -> str:
    tests = []
    for parameter, array in zip(signature.parameters, signature.operands(variant), strict=False):
        value = f"given[{parameter.name!a}]"
        if array:
            tests.append(f"sizes.has_dtype({parameter.name!a}, '{array.dtype}')")
        elif parameter.kind is Kind.ARRAY or signature.choice(parameter, variant) is None:
            tests.append(f"{value} is None")
        elif parameter.kind is Kind.CHOICE:  # by its text, since 1 equals 1.0 and NaN nothing
            tests.append(f"repr({value}) == repr({literal(variant.choices[parameter.name])})")
        elif parameter.kind is Kind.BOOL:
            tests.append(f"{value} == {literal(variant.choices[parameter.name])}")
        elif parameter.optional:
            tests.append(f"{value} is not None")
    return " and ".join(tests) or "True"


def _results(signature: Signature, program: Program) -> str:
    def extent(position: int, array: Buffer, dim: int) -> str:
        if (position, dim) in program.counted:
            return "sizes.from_data()"
        return "*sizes.leading" if dim == array.leading else _index_text(array.shape[dim])

    forms = (
        f"('{x.dtype}', [{', '.join(extent(at, x, dim) for dim in range(len(x.shape)))}])"
        for at, x in enumerate(program.results[: len(program.results) - signature.has_report])
    )
    return f"[{', '.join(forms)}]"
