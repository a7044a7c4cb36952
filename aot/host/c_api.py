"""The C functions: their header, and their definitions."""

import re
import textwrap
from collections.abc import Sequence

from aot.emit.writer import Writer
from aot.errors import AuthorError
from aot.host.python_api import documentation
from aot.host.signature import Kind, Parameter, Signature, distinct, literal
from aot.manifest.model import Project

_SCALARS = {Kind.REAL: "double", Kind.INTEGER: "int64_t", Kind.BOOL: "bool"}
# Keywords of C and C++ that Python allows as names, common macros, and our own types.
_RESERVED = """
    alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t
    co_await co_return co_yield compl complex concept const const_cast consteval constexpr
    constinit decltype default delete do double dynamic_cast enum errno explicit export extern
    false float friend goto imaginary inline int linux long mutable namespace new noexcept noreturn
    not_eq nullptr operator or_eq private protected public register reinterpret_cast requires
    restrict short signed sizeof static static_assert static_cast stderr stdin stdout struct switch
    template this thread_local throw true typedef typeid typename typeof union unix unsigned using
    virtual void volatile wchar_t xor xor_eq int64_t size_t aot_call call workspace_bytes
""".split()  # noqa: SIM905

# Each is a comment, a return type, a name, parameters and a value.
_LIBRARY_FUNCTIONS = (
    ("Loads the GPU code now, and not at the first call.", "int", "load", "int cuda_device",
     "aot::load(cuda_device)"),
    ("Why this thread's last failed call failed.", "const char*", "last_error", "void",
     "aot::last_error()"),
    ("AOT_ABI_VERSION, as it was when the library was built.", "uint32_t", "abi_version", "void",
     "AOT_ABI_VERSION"),
    ("The most threads that a call uses; 0 restores the default.", "int", "set_num_threads",
     "int count", "aot::set_num_threads(count)"),
    ("The CPU tier in use, such as avx2; NULL if AOT_CPU names none.", "const char*", "cpu_tier",
     "void", "aot::cpu_tier()"),
)  # fmt: skip
_WEIGHTS_FUNCTIONS = (
    ("Reads a safetensors file, an index of shards, or a folder with either, for aot_call.weights."
     "\nThe checkpoint's names have the prefix in front, which may be NULL.", "int", "load_weights",
     "const char* path, const char* prefix, aot_weights** weights",
     "aot::checkpoint_loader.load_file(path, prefix, weights)"),
    ("The same from named arrays in the CPU's memory, which it copies.", "int", "load_arrays",
     "size_t count, const char* const* names, const DLTensor* arrays, const char* prefix, "
     "aot_weights** weights", "aot::load_tensors(count, names, arrays, prefix, weights)"),
    ("Frees a set, or NULL. No call may be using it, nor be queued on a GPU.", "void",
     "free_weights", "aot_weights* weights", "aot::checkpoint_loader.release(weights)"),
)  # fmt: skip

# A program that lists the first release's four fields of aot_call must compile without a warning.
_WITHOUT_WEIGHTS = """\
#define AOT_CALL_WITHOUT_WEIGHTS 1
#include "aot/abi.h"
"""
_WITH_WEIGHTS = """\
#include "aot/abi.h"

#ifndef AOT_CALL_HAS_WEIGHTS
#error "include this header before those of libraries that load no weights"
#endif
"""

_PREFACE = """\
Each op has two functions, which return AOT_OK or an aot_status.

_plan fills in each output's device, dtype and ndim, its shape and strides where those are not
NULL, and the workspace that the call needs. It reads no array's data.

The other runs the op, and is reentrant. On the CPU, call may be NULL."""


def declarations(project: Project, signatures: Sequence[Signature], comments: bool = True) -> str:
    """The enums and prototypes."""
    out, prefix = Writer(), project.name

    def comment(text: str) -> None:
        if comments:
            out.line()
            out.line(_comment(text))

    refuse_shared_names(prefix, signatures)
    for text, returned, name, parameters, _ in _own_functions(project):
        comment(text)
        out.line(f"{returned} {prefix}_{name}({parameters});")
    for signature in signatures:
        for parameter in () if signature.forward else signature.parameters:
            if parameter.kind is Kind.CHOICE:
                comment(f"{parameter.name}: {', '.join(map(literal, parameter.choices))}")
                enum = _enum(prefix, signature, parameter)
                values = _enumerators(enum, parameter)
                out.line(f"typedef enum {{ {', '.join(values)} }} {enum};")
        comment(documentation(signature))
        typed = [*zip(_types(prefix, signature), _names(signature), strict=True)]
        listed = "".join(f"{type_} {name}, " for type_, name in typed)
        out.line(f"int {prefix}_{signature.name}_plan({listed}size_t* workspace_bytes);")
        out.line(f"int {prefix}_{signature.name}({listed}const aot_call* call);")
    return out.text()


def header(project: Project, signatures: Sequence[Signature]) -> str:
    guard = f"AOT_LIBRARY_{project.name}_H_"
    return (
        f"{_comment(_PREFACE)}\n#ifndef {guard}\n#define {guard}\n\n"
        f"{_WITH_WEIGHTS if project.weights else _WITHOUT_WEIGHTS}\n"
        '#ifdef __cplusplus\nextern "C" {\n#endif\n'
        f"{declarations(project, signatures)}\n#ifdef __cplusplus\n}}\n#endif\n\n#endif\n"
    )


def definitions(project: Project, signatures: Sequence[Signature]) -> str:
    out, prefix = Writer(), project.name
    for _, returned, name, parameters, value in _own_functions(project):
        out.line(f"AOT_EXPORT {returned} {prefix}_{name}({parameters}) {{ return {value}; }}")
    out.line(f"AOT_EXPORT const aot::Library* {prefix}__library() {{ return &aot::library; }}")
    for position, signature in enumerate(signatures):
        count = len(signature.parameters)
        types = _types(prefix, signature, enums=False)
        listed = "".join(f"{type_} p{at}, " for at, type_ in enumerate(types))
        pointers = [
            f"p{at}, " if type_[-1] == "*" else f"&p{at}, " for at, type_ in enumerate(types)
        ]
        for suffix, last, function in (
            ("_plan", "size_t*", "plan_from_c"),
            ("", "const aot_call*", "call_from_c"),
        ):
            with out.block(
                f"AOT_EXPORT int {prefix}_{signature.name}{suffix}({listed}{last} last)"
            ):
                out.line(f"const void* arguments[] = {{{''.join(pointers[:count])}nullptr}};")
                out.line(f"DLTensor* results[] = {{{''.join(pointers[count:])}nullptr}};")
                op = f"*aot::package.ops[{position}]"
                out.line(f"return aot::{function}({op}, arguments, results, last);")
    return out.text()


def _own_functions(project: Project) -> Sequence[tuple[str, str, str, str, str]]:
    return (*_LIBRARY_FUNCTIONS, *(_WEIGHTS_FUNCTIONS if project.weights else ()))


def _types(prefix: str, signature: Signature, enums: bool = True) -> list[str]:
    def type_of(parameter: Parameter) -> str:
        if parameter.kind is Kind.ARRAY:
            return "DLTensor*" if parameter.written else "const DLTensor*"
        if parameter.kind is Kind.CHOICE:
            return _enum(prefix, signature, parameter) if enums else "int"
        scalar = _SCALARS[parameter.kind]
        return f"const {scalar}*" if parameter.optional else scalar

    return [*map(type_of, signature.parameters), *["DLTensor*"] * signature.result_count]


def _names(signature: Signature) -> list[str]:
    count = signature.result_count
    results = ["out"] if count == 1 else [f"out{at}" for at in range(count)]
    if signature.forward:
        results = [f"grad_{name}" for name in signature.forward.traced.differentiable]
    # In lower case, since a name in capitals may be a macro, as `I` is.
    names = [parameter.name for parameter in signature.parameters] + results
    return distinct([_identifier(name.lower()).strip("_") or "x" for name in names], _RESERVED)


def _enum(prefix: str, signature: Signature, parameter: Parameter) -> str:
    names = distinct([_identifier(other.name) for other in signature.parameters])
    name = names[signature.parameters.index(parameter)]
    return f"{prefix}_{(signature.forward or signature).name}_{name}_t"


def _enumerators(enum: str, parameter: Parameter) -> list[str]:
    return distinct([f"{enum[:-1]}{_word(value)}" for value in parameter.choices])


def refuse_shared_names(prefix: str, signatures: Sequence[Signature]) -> None:
    """A value of `shift`'s constant `by` is named as an op `shift_by_1` is."""
    owners = {f"{prefix}_{signature.name}": f"`{signature.name}`" for signature in signatures}
    for signature in signatures:
        for parameter in () if signature.forward else signature.parameters:
            if parameter.kind is not Kind.CHOICE:
                continue
            enum = _enum(prefix, signature, parameter)
            owner = f"the constant `{parameter.name}` of `{signature.name}`"
            for name in (enum, *_enumerators(enum, parameter)):
                if owners.setdefault(name, owner) != owner:
                    cause = f"{owner} and {owners[name]} both need the C name {name}"
                    origin = signature.traced.declaration.origin
                    raise AuthorError(cause, "Rename one of them.", origin)


def _identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_]+|^(?=\d)", "x", text)


def _word(value: object) -> str:
    text = re.sub(r"-(?=\d)", "minus_", str(value))
    return re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_").upper() or "EMPTY"


def _comment(text: str) -> str:
    # No backslash or trigraph may splice lines, and nothing may open or close a comment.
    text = re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", text.replace("\\", "/"))
    text = "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)
    return "/* " + textwrap.indent(text, "   ").lstrip() + " */"
