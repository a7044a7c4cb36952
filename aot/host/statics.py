"""C++ constants and small functions, each defined once however often it is asked for."""

from collections.abc import Iterable

from aot.ir.dtypes import DType


def dtype_text(dtype: DType) -> str:
    return f"DType::{'bool_' if dtype is DType.bool else dtype.name}"


def braces(*fields: object) -> str:
    def spelled(field: object) -> str:
        if field is None:
            return "nullptr"
        return str(field).lower() if isinstance(field, bool) else str(field)

    return "{" + ", ".join(map(spelled, fields)) + "}"


class Statics:
    def __init__(self) -> None:
        self._names: dict[tuple[str, str], str] = {}

    def _define(self, stem: str, before: str, after: str) -> str:
        return self._names.setdefault((before, after), f"{stem}{len(self._names)}")

    def pointer(self, type_: str, *fields: object) -> str:
        return "&" + self._define(type_.lower(), f"const {type_}", f" = {braces(*fields)};")

    def array(self, type_: str, items: Iterable[object]) -> str:
        values = list(items)
        if not values:
            return "nullptr"
        return self._define("items", f"{type_} const", f"[] = {braces(*values)};")

    def list(self, type_: str, items: Iterable[object]) -> str:
        """The runtime's `List`."""
        values = tuple(items)
        return braces(self.array(type_, values), len(values))

    def function(self, type_: str, value: str) -> str:
        """A function of `integers`."""
        parameters = "([[maybe_unused]] const int64_t* integers)"
        return self._define("formula", type_, f"{parameters} {{ return {value}; }}")

    def text(self) -> str:
        return "".join(f"{before} {name}{after}\n" for (before, after), name in self._names.items())
