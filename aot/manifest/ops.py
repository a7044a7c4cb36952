"""One table under `[tool.aot.ops]`."""

import datetime
import itertools
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from aot.errors import AuthorError
from aot.ir.dtypes import DType
from aot.ir.expr import FALSE
from aot.ir.index import Index, Size, Symbol, as_index
from aot.ir.node import substitute
from aot.ir.tensor import LEADING
from aot.manifest import names
from aot.manifest.model import ArrayType, OpDeclaration, Requirement, ScalarType
from aot.manifest.signature import named_integers, parse_dtype, parse_type
from aot.manifest.sizes import among, parse_condition, parse_size
from aot.manifest.table import Table, expect, listed, suggestion

MAX_VARIANTS = 256
# These two leave the runtime's tables room for results, and for the parts of a `...`.
MAX_ARGUMENTS = 200
MAX_INTEGERS = 60

_KEYS = (
    "function args dtypes constants require sizes samples backward cuda_function tolerance verify"
    " style precision"
)

Arguments = Mapping[str, ArrayType | ScalarType]
Integers = Mapping[str, Symbol]


def read_op(name: str, table: Table) -> OpDeclaration:
    table.allow_only(*_KEYS.split())
    function = table.read_required("function", names.function_reference, f'"ops:{name}"')
    table.read_required("args", lambda value: value, '{ x = "float32[N]" }')
    dtypes = table.read("dtypes", _dtype_choices, _dtype_choices({}))
    args = table.table("args").read_each(partial(_argument, dtypes[0]))
    with table.blaming("args"):
        _limit(len(args), MAX_ARGUMENTS, "arguments")
        integers = named_integers(args)
        _limit(len(set(integers.values()) - {LEADING}), MAX_INTEGERS, "sizes and `int` arguments")
    with table.blaming("dtypes"):
        _check_variables_used(dtypes[0], args)
    constants = table.table("constants").read_each(partial(_constant, args))
    with table.blaming():
        switches = sum(map(_switch_count, args.values()))
        _limit_variants(len(dtypes) * math.prod(map(len, constants.values())) * 2**switches)
    with table.blaming("args"):
        _check_sizes_without_optionals(args)
    require = table.read("require", partial(_requirements, integers), ())
    return OpDeclaration(
        name=name,
        origin=table.origin,
        function=function,
        args=args,
        dtypes=dtypes,
        constants=constants,
        require=require,
        sizes=table.read("sizes", partial(_typical_sizes, integers, require), ()),
        samples=_samples(table, args, integers),
        backward=table.read("backward", partial(_backward, args), False),
        cuda_function=table.read("cuda_function", names.function_reference, None),
        tolerance=table.read("tolerance", _tolerance, 0.0),
        verify=table.read("verify", lambda value: expect(value, bool), True),
        style=table.read("style", _style, None),
        precision=table.read("precision", _precision, None),
    )


def _argument(variables: Mapping[str, DType], name: str, text: Any) -> ArrayType | ScalarType:
    names.parameter_name(name)
    return parse_type(expect(text, str), variables)


def _dtype_choices(value: Any) -> tuple[dict[str, DType], ...]:
    tables = [expect(table, dict) for table in listed(value)] or [{}]
    choices: dict[tuple[DType, ...], None] = {}
    for table in tables:
        if table.keys() != tables[0].keys():
            way_out = f"Give {', '.join(tables[0])} in each, and no others."
            raise AuthorError("the tables name different variables", way_out)
        values = [[parse_dtype(expect(x, str)) for x in listed(table[key])] for key in tables[0]]
        if not all(values):
            raise AuthorError("a dtype variable has no values", 'Give it some: ["float32"].')
        _limit_variants(math.prod(map(len, values)))
        choices |= dict.fromkeys(itertools.product(*values))
    return tuple(dict(zip(tables[0], choice, strict=True)) for choice in choices)


def _check_variables_used(variables: Mapping[str, DType], args: Arguments) -> None:
    used = {declared.dtype for declared in args.values() if isinstance(declared, ArrayType)}
    for variable in variables:
        if variable not in used:
            way_out = f"Write `{variable}[...]` in `args`, or remove it."
            raise AuthorError(f"no argument has the dtype `{variable}`", way_out)


def _check_sizes_without_optionals(args: Arguments) -> None:
    optional = [name for name, declared in args.items() if declared.optional]
    for count in range(1, len(optional) + 1):
        for absent in itertools.combinations(optional, count):
            try:
                named_integers({name: args[name] for name in args if name not in absent})
            except AuthorError as error:
                cause = f"without `{'` and `'.join(absent)}`, {error.cause}"
                raise AuthorError(cause, error.way_out) from None


def _switch_count(declared: ArrayType | ScalarType) -> int:
    return declared.optional + (isinstance(declared, ScalarType) and declared.kind is bool)


def _limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        way_out = "Merge some, or split the op."
        raise AuthorError(f"{count} {what} are past the limit of {limit} for one op", way_out)


def _limit_variants(count: int) -> None:
    if count > MAX_VARIANTS:
        raise AuthorError(
            f"{count} variants are past the limit of {MAX_VARIANTS} for one op",
            "Dtypes, constants, `bool` and optional arguments multiply. List only the dtype"
            " combinations that you need, or split the op.",
        )


def _constant(args: Arguments, name: str, value: Any) -> tuple[object, ...]:
    if names.parameter_name(name) in args:
        raise AuthorError(f"`{name}` is in `args` too", "Keep it in one of the two.")
    if not listed(value):
        raise AuthorError("there is no value", "For an empty list as the one value, write [[]].")
    # By their text, since 1, 1.0 and True are equal and yet trace differently.
    values = tuple({repr(item): frozen(item) for item in listed(value)}.values())
    texts = [str(item) for item in values]
    if twice := next((text for text in texts if texts.count(text) > 1), None):
        cause = f"`{twice}` is there as a string too, and `torch.ops` could not tell the two apart"
        raise AuthorError(cause, "Keep one of them.")
    return values


def frozen(value: object) -> object:
    if isinstance(value, dict | datetime.date | datetime.time):
        cause = "a constant cannot be a table, a date or a time"
        raise AuthorError(cause, "Use a number, string, bool or list.")
    return tuple(map(frozen, value)) if isinstance(value, list) else value


def _requirements(integers: Integers, value: Any) -> tuple[Requirement, ...]:
    texts = [" ".join(expect(text, str).split()) for text in listed(value)]
    requirements = [Requirement(text, parse_condition(text, among(integers))) for text in texts]
    for requirement in requirements:
        if requirement.condition is FALSE:
            raise AuthorError(f"`{requirement.text}` never holds", "Mend it, or remove it.")
    return tuple(requirements)


def _typical_sizes(
    integers: Integers, require: tuple[Requirement, ...], value: Any
) -> tuple[dict[str, int], ...]:
    find, typical = among(integers), []
    for table in listed(value):
        sizes = {find(name): expect(size, int) for name, size in expect(table, dict).items()}
        if any(isinstance(symbol, Size) and size < 0 for symbol, size in sizes.items()):
            raise AuthorError(f"{table} has a negative size")
        known = {symbol: as_index(size) for symbol, size in sizes.items()}
        for requirement in require:
            if substitute(requirement.condition, known) is FALSE:
                raise AuthorError(f"{table} breaks `{requirement.text}`", "Change one of the two.")
        typical.append({symbol.name: size for symbol, size in sizes.items()})
    return tuple(typical)


def _samples(
    table: Table, args: Arguments, integers: Integers
) -> dict[str, tuple[Index | float, Index | float]] | str:
    if isinstance(table.values.get("samples"), str):
        return table.read("samples", names.function_reference, "")

    def bound(value: Any) -> Index | float:
        if isinstance(value, str):
            return parse_size(value, among(integers))
        if not isinstance(value, int | float) or not math.isfinite(value):
            raise AuthorError(f"{value!r} is neither a finite number nor a size")
        return value

    def bounds(name: str, value: Any) -> tuple[Index | float, Index | float]:
        if len(listed(value)) != 2:
            raise AuthorError(f"expected two bounds, not {value!r}", 'Write, say, [0, "V"].')
        low, high = map(bound, value)
        if not isinstance(low, Index) and not isinstance(high, Index) and low >= high:
            raise AuthorError(f"no value lies in {value}", "The upper bound is left out: raise it.")
        return low, high

    table.table("samples").allow_only(*args)
    return table.table("samples").read_each(bounds)


def _style(value: Any) -> str:
    if expect(value, str) != "numpy":
        raise AuthorError(f"`{value}` is not a style", 'Write "numpy", or leave the key out.')
    return "numpy"


def _precision(value: Any) -> str:
    if expect(value, str) != "tf32":
        raise AuthorError(f"`{value}` is not a precision", 'Write "tf32", or leave the key out.')
    return "tf32"


def _tolerance(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
        way_out = "Write, say, 1e-4. To skip the check, write `verify = false`."
        raise AuthorError(f"{value!r} is not a number from 0 up to 1", way_out)
    return float(value)


def _backward(args: Arguments, value: Any) -> bool | tuple[str, ...]:
    if isinstance(value, bool):
        return value
    arrays = [name for name, declared in args.items() if isinstance(declared, ArrayType)]
    for name in listed(value):
        if expect(name, str) not in arrays:
            raise AuthorError(f"`{name}` is not an array in `args`", suggestion(name, arrays))
    return tuple(dict.fromkeys(listed(value))) or False
