"""The types in `args`: `T[..., 2*K]!`, `int=W`, `float?`."""

import re
from collections.abc import Collection, Mapping

from aot.errors import AuthorError
from aot.ir.dtypes import DType
from aot.ir.index import Index, Size, Symbol, as_index
from aot.ir.tensor import LEADING
from aot.manifest.model import ArrayType, Dimension, ScalarType
from aot.manifest.names import python_name
from aot.manifest.sizes import parse_size
from aot.manifest.table import suggestion

# With a `...` as three, this many dimensions fill a frame.
MAX_RANK = 10

_DTYPES = {dtype.name: dtype for dtype in DType if dtype is not DType.uint64}
_ALIASES = {
    "half": "float16",
    "double": "float64",
    "long": "int64",
    "short": "int16",
    "bf16": "bfloat16",
    "torch.float": "float32",
    "torch.int": "int32",
    **{f"{short}{bits}": f"float{bits}" for short in ("f", "fp") for bits in (16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32)},
}
_SCALARS: dict[str, type[float] | type[int] | type[bool]] = {
    "float": float,
    "int": int,
    "bool": bool,
}
_TYPE = re.compile(
    r"\s*(?P<element>[\w.]+)\s*(\[(?P<shape>[^]]*)\]|=\s*(?P<size>[^\W\d]\w*))?(?P<marks>[\s!?]*)"
)


def parse_dtype(text: str, variables: Collection[str] = ()) -> DType:
    spelled = text.strip().lower()
    name = re.sub(r"^(torch|numpy|np)\.", "", _ALIASES.get(spelled, spelled))
    if dtype := _DTYPES.get(_ALIASES.get(name, name)):
        return dtype
    if name in ("float", "int"):
        raise AuthorError(f"`{text}` does not say how wide", f"Write `{name}32` or `{name}64`.")
    way_out = suggestion(name, [*variables, *_DTYPES])
    if len(text) <= 2 and text.isupper():
        way_out = f'If it is a dtype variable, give its values: dtypes = {{ {text} = ["float32"] }}'
    raise AuthorError(f"`{text}` is not a supported dtype", way_out)


def parse_type(text: str, variables: Collection[str]) -> ArrayType | ScalarType:
    parts = _TYPE.fullmatch(text)
    if parts is None:
        way_out = "Write an array as `float32[M, N]`, or a scalar as `float`, `int` or `bool`."
        raise AuthorError(f"cannot read `{text}`", way_out)
    element, written, optional = parts["element"], "!" in parts["marks"], "?" in parts["marks"]
    if parts["shape"] is not None:
        dtype = element if element in variables else parse_dtype(element, variables)
        dimensions = _parse_shape(parts["shape"])
        if written and any(dimension.may_broadcast for dimension in dimensions):
            raise AuthorError("an array that is written cannot be broadcast", "Remove the `|1`.")
        return ArrayType(dtype, dimensions, written, optional)
    if element not in _SCALARS:
        way_out = f"Write `float`, `int` or `bool`, or give an array its shape: `{element}[N]`."
        raise AuthorError(f"`{element}` is not a scalar type", way_out)
    if written:
        raise AuthorError("a scalar cannot be written", "Remove the `!`, or make it an array.")
    if parts["size"] and (element != "int" or optional):
        raise AuthorError("only a plain `int` can be a size", f"Write `int={parts['size']}`.")
    size = Size(python_name(parts["size"])) if parts["size"] else None
    return ScalarType(_SCALARS[element], size, optional)


def _parse_shape(text: str) -> tuple[Dimension, ...]:
    text = text.strip().removesuffix(",")
    items = text.split(",") if text else []
    if len(items) > MAX_RANK:
        way_out = "Write leading dimensions as `...`, or merge some."
        raise AuthorError(f"{len(items)} dimensions are past the limit of {MAX_RANK}", way_out)
    dimensions = tuple(map(_parse_dimension, items))
    if sum(dimension.extent.atom is LEADING for dimension in dimensions) > 1:
        raise AuthorError("an array may have one `...`", "Name the other dimensions.")
    return dimensions


def _parse_dimension(text: str) -> Dimension:
    if text.strip() in ("...", "…"):
        return Dimension(as_index(LEADING))
    size, broadcasts = re.subn(r"\|\s*1\s*$|^\s*1\s*\|", "", text)
    extent = parse_size(size)
    if LEADING in extent.free:
        raise AuthorError(f"`...` stands alone, not in `{text.strip()}`", "Name that dimension.")
    if extent.terms and all(factor < 0 for _, factor in extent.terms):
        raise AuthorError(f"the size `{text.strip()}` is negative", "For any size, write a name.")
    return Dimension(extent, bool(broadcasts))


def named_integers(args: Mapping[str, ArrayType | ScalarType]) -> dict[str, Symbol]:
    """The sizes and `int` arguments that `require`, `sizes` and `samples` may speak of."""
    extents = [extent for declared in args.values() for extent in _extents(declared)]
    sizes = {size.name: size for extent in extents for size in _sizes_in(extent)}
    _check_deducible(extents)
    integers: dict[str, Symbol] = {name: sizes[name] for name in sorted(sizes)}
    for name, declared in args.items():
        if isinstance(declared, ScalarType) and declared.kind is int:
            if name in sizes and declared.size is not sizes[name]:
                way_out = f"If they are the same, write `int={name}`; if not, rename the size."
                raise AuthorError(f"`{name}` is both an argument and a size", way_out)
            if not declared.optional:
                integers[name] = declared.size or Symbol(name)
    return integers


def _extents(declared: ArrayType | ScalarType) -> list[Index]:
    if isinstance(declared, ArrayType):
        return [dimension.extent for dimension in declared.dimensions]
    return [as_index(declared.size)] if declared.size else []


def _sizes_in(extent: Index) -> set[Size]:
    return {size for size in extent.free if isinstance(size, Size)}


def _check_deducible(extents: list[Index]) -> None:
    """A call must be able to work each size out from its arguments, one after another."""
    unknown = {size for extent in extents for size in _sizes_in(extent)}
    while solved := {size for size in unknown if any(_gives(e, size, unknown) for e in extents)}:
        unknown -= solved
    if unknown:
        name = min(size.name for size in unknown)
        raise AuthorError(
            f"no argument tells the size `{name}`",
            f"Let some dimension depend on `{name}` alone, or add an argument of `int={name}`.",
        )


def _gives(extent: Index, size: Size, unknown: set[Size]) -> bool:
    parts = extent.linear_in(size) if _sizes_in(extent) & unknown == {size} else None
    return parts is not None and all(size not in part.free for part in parts)
