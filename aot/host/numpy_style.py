"""The package's `_numpy_style.py`: a function around each op that has `style = "numpy"`."""

from collections.abc import Sequence

from aot.emit.writer import Writer
from aot.host.python_api import defaults_of, documentation, numpy_style_parameters, table
from aot.host.signature import Kind, Signature, literal
from aot.manifest.model import ArrayType
from aot.trace.model import Returns


def numpy_style_module(signatures: Sequence[Signature]) -> str:
    styled = [signature for signature in signatures if signature.has_numpy_style]
    # Our own names must hide neither an op nor a parameter, and theirs may hide the builtins.
    names = [parameter.name for signature in styled for parameter in signature.parameters]
    own = "_" * (1 + max((len(name) - len(name.lstrip("_")) for name in names), default=0))
    out = Writer("    ")
    out.line('"""The ops whose calls have the habits of NumPy\'s generalized ufuncs."""')
    out.line()
    out.line(f"from numpy import ndarray as {own}ndarray\n")
    out.line(f"from . import _gufunc as {own}gufunc")
    out.line(f"from ._functions import FUNCTIONS as {own}FUNCTIONS\n")
    out.line(f"{own}type, {own}refusals = type, (TypeError, ValueError)")
    out.line("\n")
    with out.indented(f"def _styled({own}FUNCTIONS):"):
        for position, signature in enumerate(styled):
            _write_description(out, signature, own, position)
            out.line()
            _write_function(out, signature, own, position)
            out.line()
            out.line(f"{signature.name}.__qualname__ = {signature.name!r}")
        out.line(f"return {table({x.name: x.name for x in styled})}")
    out.line("\n")
    out.line(f"{', '.join(x.name for x in styled)}, = _styled({own}FUNCTIONS).values()")
    return out.text()


def _write_description(out: Writer, signature: Signature, own: str, position: int) -> None:
    declaration = signature.traced.declaration
    declared = ((p.name, declaration.args.get(p.name)) for p in signature.parameters)
    arrays = {name: kind for name, kind in declared if isinstance(kind, ArrayType)}
    layouts = [f"{own}gufunc.Layout{layout}" for layout in signature.layouts()]
    built = (
        tuple(
            str(dtypes[x.dtype] if isinstance(x.dtype, str) else x.dtype) for x in arrays.values()
        )
        for dtypes in declaration.dtypes
    )
    numbers = (p for p in signature.parameters if p.kind not in (Kind.ARRAY, Kind.CHOICE))
    scalars = [p.name for p in numbers if not p.is_added]
    out.line(f"{own}plain{position} = {own}FUNCTIONS[{signature.name!r}]")
    with out.indented(f"{own}general{position} = {own}gufunc.Gufunc(", ")"):
        out.line(f"{signature.name!r},")
        out.line(f"{own}plain{position},")
        with out.indented("[", "],"):
            for (name, kind), layout in zip(arrays.items(), layouts, strict=False):
                fields = (ascii(name), layout, repr(str(kind.dtype)), kind.written, kind.optional)
                out.line(f"{own}gufunc.Array({', '.join(map(str, fields))}),")
        out.line(f"{literal(list(built))},")
        out.line(f"{literal(scalars)},")
        out.line(f"[{', '.join(layouts[len(arrays) :])}],")
        out.line(f"{signature.traced.returns is Returns.TUPLE},")


def _write_function(out: Writer, signature: Signature, own: str, position: int) -> None:
    """It tries the plain op first, which refuses a call before it writes anything."""
    names = [parameter.name for parameter in signature.parameters]
    axis, target = (
        "axis" if signature.has_axis else "None",
        "out" if signature.result_count else "None",
    )
    tests = ["axis is None"] * signature.has_axis
    for parameter in signature.parameters:
        if parameter.kind is Kind.ARRAY:
            test = f"{own}type({parameter.name}) is {own}ndarray"
            tests.append(f"({parameter.name} is None or {test})" if parameter.optional else test)
    by_position = signature.positional_count(defaults_of(signature))
    passed = [name if at < by_position else f"{name}={name}" for at, name in enumerate(names)]
    passed += ["out=out"] * bool(signature.result_count)
    listed = numpy_style_parameters(signature, {}, "=")
    with out.indented(f"def {signature.name}({listed}):"):
        out.line(ascii(documentation(signature)))
        with out.indented(f"if {' and '.join(tests) or 'True'}:"):
            with out.indented("try:"):
                out.line(f"{own}result = {own}plain{position}({', '.join(passed)})")
            with out.indented(f"except {own}refusals:"):
                out.line("pass")
            with out.indented("else:"):
                out.line(f"return {_finished(signature, own)}")
        given = ", ".join(f"{name!a}: {name}" for name in names)
        out.line(f"return {own}general{position}.call({{{given}}}, {axis}, {target})")


def _finished(signature: Signature, own: str) -> str:
    """The plain op's result, with a NumPy scalar for each fresh array of no dimensions."""
    result = f"{own}result"
    variants = signature.traced.variants
    arrays = (x for v in variants for x in signature.operands(v)[len(signature.parameters) :])
    if all(len(x.shape) > (x.leading is not None) for x in arrays if x):
        return result
    if signature.traced.returns is Returns.ARRAY:
        return f"{result} if out is not None or {result}.ndim else {result}[()]"
    scalars = f"(*[{own}gufunc.scalar_if_bare({own}each) for {own}each in {result}],)"
    return f"{result} if out is not None else {scalars}"
