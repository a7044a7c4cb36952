"""The package's `__init__.py`, its stub, and the functions behind them."""

import inspect
import numbers
import re
from collections.abc import Mapping, Sequence

from aot.emit.writer import Writer
from aot.host.signature import Kind, Parameter, Signature, in_python_order, literal
from aot.ir.tensor import Buffer
from aot.manifest.model import CAPACITY, SEED, ArrayType
from aot.trace.model import Returns

_ADDED = {
    SEED: "which fixes the random draws",
    CAPACITY.name: "the room for sizes that no shape bounds; Python finds it by itself",
}
_SCALARS = {Kind.REAL: "float", Kind.INTEGER: "int", Kind.BOOL: "bool"}


def defaults_of(signature: Signature) -> dict[str, str]:
    """As literals."""
    defaults: dict[str, str] = {}
    for parameter in signature.parameters:
        if parameter.name not in signature.traced.defaults:
            continue
        value = signature.traced.defaults[parameter.name]
        if parameter.kind is Kind.CHOICE:
            defaults[parameter.name] = literal(value)
        elif value is None and (parameter.optional or parameter.is_added):
            defaults[parameter.name] = "None"
        elif parameter.kind is Kind.REAL and isinstance(value, numbers.Real):
            defaults[parameter.name] = literal(float(value))
        elif parameter.kind in _SCALARS and isinstance(value, numbers.Integral):
            defaults[parameter.name] = literal(
                (bool if parameter.kind is Kind.BOOL else int)(value)
            )
    return defaults


def documentation(signature: Signature) -> str:
    """The author's docstring, and then the types."""
    declaration = (signature.forward or signature).traced.declaration
    variants = [signature.operands(variant) for variant in signature.traced.variants]

    def array_text(at: int, dtype: object = None) -> str:
        arrays: list[Buffer] = [array for operands in variants if (array := operands[at])]
        dtypes = " or ".join(dict.fromkeys(str(array.dtype) for array in arrays))
        shapes = dict.fromkeys(f"[{signature.shape(array)}]" for array in arrays)
        return f"{dtype or (f'({dtypes})' if ' ' in dtypes else dtypes)}{' or '.join(shapes)}"

    def type_text(at: int, parameter: Parameter) -> str:
        if parameter.kind is Kind.CHOICE:
            return " or ".join(map(literal, parameter.choices))
        if parameter.is_added:
            return f"int, {_ADDED[parameter.name]}"
        declared = declaration.args.get(parameter.name)
        if parameter.kind is Kind.ARRAY:
            text = array_text(at, declared.dtype if isinstance(declared, ArrayType) else None)
        else:
            sized = parameter.symbol and parameter.symbol.name != parameter.name
            text = _SCALARS[parameter.kind]
            text += f", the size {parameter.symbol.name}" if sized and parameter.symbol else ""
        return text + ", written" * parameter.written + ", or None" * parameter.optional

    count = len(signature.parameters)
    lines = [f"{p.name}: {type_text(at, p)}" for at, p in enumerate(signature.parameters)]
    results = [array_text(count + at) for at in range(signature.result_count)]
    at_most = ", or less where a size depends on the data" * signature.has_report
    lines.append(f"Returns {', '.join(results) or 'nothing'}{at_most}.")
    if variables := list(declaration.dtypes[0]):
        tables = ("/".join(str(table[name]) for name in variables) for table in declaration.dtypes)
        lines.append(f"{'/'.join(variables)} is {' or '.join(tables)}.")
    if declaration.require:
        lines.append(f"Needs {' and '.join(need.text for need in declaration.require)}.")
    if signature.forward:
        names = ", ".join(signature.forward.traced.differentiable)
        summary = f"The gradients of {signature.forward.name}, for {names}."
    else:
        # What a C string in UTF-8 cannot hold.
        summary = re.sub(r"[\0\ud800-\udfff]", "", inspect.cleandoc(signature.traced.doc))
        if signature.traced.differentiable:
            lines.append(f"Has gradients for {', '.join(signature.traced.differentiable)}.")
    return "\n\n".join(filter(None, [summary, "\n".join(lines)]))


def functions_module(signatures: Sequence[Signature]) -> str:
    out = Writer("    ")
    out.line('"""Each op\'s function, and what autograd needs to know of it."""')
    out.line()
    out.line("from ._extents import trimming\nfrom ._seeds import seeded")
    out.line("from .runtime import _library\n")
    out.line("# The ops that draw random numbers.")
    out.line(f"SEEDED = {literal([x.name for x in signatures if x.picks_a_seed])}\n\n")
    with out.indented("def _native(weights):"), out.indented("return {", "}"):
        for position, signature in enumerate(signatures):
            defaults = defaults_of(signature)
            # Python misreads a tuple of one in a builtin's signature, so it is shown as a list.
            shown = {name: re.sub(r"^\((.*),\)$", r"[\1]", text) for name, text in defaults.items()}
            listed = _parameter_list(signature, {}, shown, "=")
            doc = f"{signature.name}({listed})\n--\n\n{documentation(signature)}"
            choices = {p.name: literal(p.choices) for p in signature.parameters if p.choices}
            with out.indented(f"{signature.name!r}: _library.make_function(", "),"):
                out.line(f"{position}, {signature.positional_count(defaults)}, {doc!a},")
                out.line(f"{table(defaults)}, {table(choices)}, weights,")
    out.line("\n")
    with out.indented("def bind(weights):"):
        out.line("functions = _native(weights)")
        for signature in (x for x in signatures if x.has_report):
            function, traced = f"functions[{signature.name!r}]", signature.traced
            settings = traced.returns is Returns.TUPLE, CAPACITY.name in traced.declaration.added
            out.line(f"{function} = trimming({function}, *{settings})")
        out.line("return functions | {name: seeded(functions[name]) for name in SEEDED}")
    out.line("\n")
    with out.indented("def public(functions):"):
        names = tuple(signature.name for signature in signatures if not signature.forward)
        styled = ""
        if any(signature.has_numpy_style for signature in signatures):
            out.line("from ._numpy_style import _styled\n")
            styled = " | _styled(functions)"
        out.line(f"return {{name: functions[name] for name in {names}}}{styled}")
    out.line("\n")
    out.line("FUNCTIONS = bind(None)")
    out.line("# The parameters, those that are written, those with gradients, and the cotangents.")
    cotangents = {
        gradient.forward.name: gradient.parameters[len(gradient.forward.parameters) :]
        for gradient in signatures
        if gradient.forward
    }
    with out.indented("ROLES = {", "}"):
        for signature in signatures:
            roles = (
                [parameter.name for parameter in signature.parameters],
                [parameter.name for parameter in signature.parameters if parameter.written],
                signature.traced.differentiable if signature.name in cotangents else (),
                [parameter.name for parameter in cotangents.get(signature.name, ())],
            )
            out.line(f"{signature.name!r}: {literal(roles)},")
    out.line("# The gradients that are linear in their cotangents.")
    out.line(f"LINEAR = {literal([x.name for x in signatures if x.traced.is_linear])}")
    return out.text()


def init_module(signatures: Sequence[Signature], can_load: bool) -> str:
    names = [signature.name for signature in signatures if not signature.forward]
    styled = [signature.name for signature in signatures if signature.has_numpy_style]
    return (
        '"""Kernels that were compiled ahead of time, for NumPy, torch, JAX and CuPy arrays."""\n\n'
        "from . import _functions, runtime\n"
        + "".join(f"from ._numpy_style import {name}\n" for name in styled)
        + "from ._weights import load\n" * can_load
        + "\n"
        + "".join(f"{x} = _functions.FUNCTIONS[{x!r}]\n" for x in names if x not in styled)
        + f"\n__all__ = {[*names, *['load'] * can_load, 'runtime']}\n"
    )


def stub(signatures: Sequence[Signature], can_load: bool) -> str:
    out = Writer("    ")
    public = [signature for signature in signatures if not signature.forward]
    # An op may bear a builtin's name.
    out.line("import builtins as _b\n" + "import os as _os\n" * can_load + "import typing as _t\n")
    out.line("from . import runtime as runtime")
    for signature in public:
        out.line()
        _write_stub(out, signature)
    if can_load:
        out.line()
        with out.indented("class _Model:"):
            for signature in public:
                out.line("@_b.staticmethod")
                _write_stub(out, signature)
        source = "_b.str | _os.PathLike[_b.str] | _t.Mapping[_b.str, _t.Any]"
        out.line(f'\ndef load(source: {source}, prefix: _b.str = "") -> _Model: ...')
    return out.text()


def _write_stub(out: Writer, signature: Signature) -> None:
    types = {parameter.name: _annotation(parameter) for parameter in signature.parameters}
    returned = {
        Returns.NOTHING: "None",
        Returns.ARRAY: "_t.Any",
        Returns.TUPLE: f"_b.tuple[{', '.join(['_t.Any'] * signature.result_count) or '()'}]",
    }[signature.traced.returns]
    types["out"] = f"{returned} | None"
    listed = _parameter_list(signature, types, defaults_of(signature), " = ")
    if signature.has_numpy_style:
        listed = numpy_style_parameters(signature, {"axis": "_b.int | None"} | types, " = ")
    with out.indented(f"def {signature.name}({listed}) -> {returned}:"):
        out.line(_docstring(documentation(signature)))


def _docstring(text: str) -> str:
    lines = (repr(f"'\"{line}")[4:-1].replace("\\'", "'") for line in text.split("\n"))
    body = "\n".join(line and f"    {line}" for line in lines).lstrip().replace('"', '\\"')
    return f'"""{body}\n    """'


def _annotation(parameter: Parameter) -> str:
    if parameter.kind is Kind.CHOICE:
        if all(value is None or isinstance(value, str | int) for value in parameter.choices):
            return f"_t.Literal[{', '.join(map(literal, parameter.choices))}]"
        return "_t.Any"
    if parameter.kind is Kind.ARRAY:
        return "_t.Any"
    return f"_b.{_SCALARS[parameter.kind]}" + " | None" * (parameter.optional or parameter.is_added)


def numpy_style_parameters(signature: Signature, types: Mapping[str, str], equals: str) -> str:
    """Constants keep their places in the author's function."""
    formals = signature.traced.formals
    names = sorted(
        (parameter.name for parameter in signature.parameters),
        key=lambda name: formals.index(name) if name in formals else len(formals),
    )
    defaults = defaults_of(signature)
    keywords = ["axis"] * signature.has_axis + ["out"] * bool(signature.result_count)
    positional = min(
        in_python_order(names, defaults), len(names) - len(signature.traced.declaration.added)
    )
    defaults |= dict.fromkeys(keywords, "None")
    return _listed([*names, *keywords], positional, types, defaults, equals)


def _parameter_list(
    signature: Signature, types: Mapping[str, str], defaults: Mapping[str, str], equals: str
) -> str:
    names = [parameter.name for parameter in signature.parameters]
    if signature.result_count:
        names, defaults = [*names, "out"], {**defaults, "out": "None"}
    return _listed(names, signature.positional_count(defaults), types, defaults, equals)


def _listed(
    names: Sequence[str],
    positional: int,
    types: Mapping[str, str],
    defaults: Mapping[str, str],
    equals: str,
) -> str:
    listed = [
        name
        + (f": {types[name]}" if name in types else "")
        + (equals + defaults[name] if name in defaults else "")
        for name in names
    ]
    if positional < len(listed):
        listed.insert(positional, "*")
    return ", ".join(listed)


def table(literals: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{name!a}: {value}" for name, value in literals.items()) + "}"
