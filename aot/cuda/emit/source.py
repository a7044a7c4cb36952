"""A generated Triton kernel."""

import linecache
import textwrap
from dataclasses import dataclass
from typing import Any

from aot.cuda.arguments import Argument, Flag, Integer, Multiplier, Offset, Shift
from aot.cuda.nodes import Descriptor
from aot.cuda.toolchain.compile import PTX, TritonInput
from aot.ir.dtypes import DType, Kind
from aot.ir.tensor import Buffer

_IMPORTS = (
    "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
)
_OPTIONS: dict[str, object] = {
    "num_stages": 1,
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
    "debug": True,  # or asserts vanish
    "sanitize_overflow": False,
}


@dataclass(frozen=True)
class Source:
    functions: str
    # Each one's name, Triton type, and the bytes that it is aligned to, or 0.
    parameters: tuple[tuple[str, str, int], ...]
    body: str
    warps: int
    name: str = "kernel"
    # What Triton generates code for.
    target: str = PTX

    def text(self) -> str:
        heading = f"def {self.name}({', '.join(parameter for parameter, _, _ in self.parameters)}):"
        body = textwrap.indent(self.body, "    ")
        return f"{_IMPORTS}\n\n{self.functions}@triton.jit\n{heading}\n{body}"

    def triton_input(self) -> TritonInput:
        options = _OPTIONS | {"num_warps": self.warps}
        return TritonInput(self.define()[self.name], self.parameters, {}, options, self.target)

    def define(self) -> dict[str, Any]:
        """Runs the text as a module that has no file, so that no path gets into an image."""
        text, file = self.text(), f"<{self.name}>"
        linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
        namespace: dict[str, Any] = {"__name__": self.name}
        exec(compile(text, file, "exec"), namespace)
        return namespace


def signature_type(argument: Argument) -> str:
    match argument:
        case Integer(_, bits):
            return f"i{bits}"
        case Flag():
            return "u1"
        case Descriptor(buffer, tile=tile):
            return f"tensordesc<{_element_type(buffer.dtype)}{list(tile)}>"
        case Offset(buffer):
            return signature_type(buffer)
        case Multiplier(_, bits) | Shift(_, bits):
            return f"u{bits}"
    return "*" * isinstance(argument, Buffer) + _element_type(argument.dtype)


def _element_type(dtype: DType) -> str:
    if dtype.is_float and dtype.itemsize > 1:
        return "bf16" if dtype is DType.bfloat16 else f"fp{dtype.bits}"
    return f"{'i' if dtype.kind is Kind.SIGNED else 'u'}{dtype.bits}"
