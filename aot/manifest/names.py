"""Which names an author may choose."""

import keyword
import re
import unicodedata
from collections.abc import Collection

from aot.errors import AuthorError
from aot.manifest.table import expect

RESERVED = ("out", "runtime", "torch")
# These follow the prefix in every library's C names, and those follow an op's name.
_LIBRARY_FUNCTIONS = ("load", "last_error", "abi_version", "set_num_threads", "cpu_tier")
WEIGHTS_FUNCTIONS = ("load_weights", "load_arrays", "free_weights")
_OP_SUFFIXES = ("_plan", "_backward", "_backward_plan")


def python_name(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise AuthorError(f"`{name}` is not a valid name in Python", "Choose another.")
    if (normal := unicodedata.normalize("NFKC", name)) != name:
        raise AuthorError(f"Python reads the name {name!a} as {normal!a}", f"Write `{normal}`.")
    return name


def c_name(value: object) -> str:
    name = expect(value, str)
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        way_out = "Use ASCII letters, digits and `_`, and no digit first."
        raise AuthorError(f"`{name}` is not a valid name in C", way_out)
    return name


def module_name(value: object) -> str:
    return ".".join(python_name(c_name(part)) for part in expect(value, str).split("."))


def parameter_name(name: str) -> str:
    if name in RESERVED:
        raise AuthorError(f"the name `{name}` is reserved", "Choose another.")
    return python_name(name)


def op_name(name: str, others: Collection[str] = ()) -> str:
    taken = [name.removesuffix(suffix) for suffix in _OP_SUFFIXES if name.endswith(suffix)]
    if name in _LIBRARY_FUNCTIONS or any(stem in others for stem in taken):
        raise AuthorError(f"the C library has its own use for the name `{name}`", "Choose another.")
    if name == "name":
        raise AuthorError("`torch.ops` has its own use for the name `name`", "Choose another.")
    if name.startswith("_"):
        raise AuthorError("an op's name may not start with `_`", "Choose another.")
    return parameter_name(c_name(name))


def function_reference(value: object) -> str:
    text = "".join(expect(value, str).split())
    module, _, attribute = text.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *attribute.split("."))):
        way_out = "For `def softmax` in ops.py, write `ops:softmax`."
        raise AuthorError(f"`{value}` is not of the form `module:attribute`", way_out)
    return text
