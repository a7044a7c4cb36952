"""C++ for what is fixed during a call: sizes, conditions on them, and the frame's contents."""

import hashlib
from collections import ChainMap, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from aot.emit.writer import Writer
from aot.ir.control.steps import Alternating
from aot.ir.expr import TRUE, Apply, Const, Expr, NonNegative, Parameter
from aot.ir.index import Atom, Index, Minimum, Quotient, Symbol, ceil_divide, product
from aot.ir.layout import stride_symbols
from aot.ir.node import find
from aot.ir.ops import Op
from aot.ir.printer import polynomial_text
from aot.ir.tensor import Buffer, Interface, Role

WORKSPACE_ALIGNMENT = 256
_LONGEST_REPEATED = 300
_ESCAPES = [
    chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\?' else f"\\{byte:03o}"
    for byte in range(256)
]
_START = """\
uint32_t start(const Frame& given) {
  const Slots slots(given);
  Frame frame = given;
  frame.slot_starts = slots.starts;
  return run(frame);
}
"""


@dataclass(frozen=True)
class Unit:
    """C++ that defines one symbol: an `aot::Code`, or the function of a CPU kernel.

    The symbol is a hash of the code, so equal variants share one unit. Units may be concatenated.
    """

    symbol: str
    source: str
    # What it reads as `frame.constants`.
    constants: tuple[Buffer, ...] = ()
    # The units of the functions that it calls, which other units may share.
    callees: tuple["Unit", ...] = ()

    @property
    def with_callees(self) -> tuple["Unit", ...]:
        return (*self.callees, self)


def _symbol(prefix: str, text: str) -> str:
    return f"aot_{prefix}_{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def make_function(prefix: str, header: str, text: str) -> Unit:
    """Name the parameters and body of an `aot::Tasks`."""
    symbol = _symbol(prefix, text)
    return Unit(symbol, f'#include "{header}"\n\nnamespace aot {{\nuint32_t {symbol}{text}}}\n')


def string(text: str | bytes) -> str:
    data = text.encode() if isinstance(text, str) else text
    return '"' + "".join(map(_ESCAPES.__getitem__, data)) + '"'


def make_unit(
    prefix: str, header: str, body: str, constants: Iterable[Buffer], callees: Iterable[Unit] = ()
) -> Unit:
    """Wrap a body that defines `Slots`, and the functions `workspace_bytes` and `run`."""
    symbol, callees = _symbol(prefix, body), tuple(callees)
    scope = f"{symbol}_code"
    declared = "".join(f"uint32_t {x.symbol}(const Word*, int64_t, int64_t);\n" for x in callees)
    return Unit(
        symbol,
        f'#include "{header}"\n\n'
        f"namespace aot {{\n{declared}namespace {{\nnamespace {scope} {{\n\n"
        f"{body}\n{_START}\n}}\n}}\n}}\n\n"
        f"extern const aot::Code {symbol} = {{\n"
        f"    aot::{scope}::workspace_bytes, aot::{scope}::start}};\n",
        tuple(constants),
        callees,
    )


def index_text(index: Index, name: Callable[[Symbol], str]) -> str:
    """An int64 expression of an index that depends on symbols alone. It goes in a function."""
    texts: dict[Atom, str] = {}
    definitions: list[str] = []
    for atom in find(Atom, index):
        texts[atom] = text = _atom_text(atom, name, texts)
        # Written out wherever it is used, a nest of quotients would grow exponentially.
        if len(text) > _LONGEST_REPEATED:
            texts[atom] = f"part{len(definitions)}"
            definitions.append(f"const auto {texts[atom]} = {text}; ")
    text = polynomial_text(index, texts.__getitem__)
    return f"[&] {{ {''.join(definitions)}return {text}; }}()" if definitions else text


def _atom_text(atom: Atom, name: Callable[[Symbol], str], texts: Mapping[Atom, str]) -> str:
    match atom:
        case Symbol():
            return name(atom)
        case Quotient(a, b) | Minimum(a, b):
            function = "floor_divide" if isinstance(atom, Quotient) else "minimum"
            operands = (polynomial_text(x, texts.__getitem__) for x in (a, b))
            return f"aot::{function}({', '.join(operands)})"
    raise TypeError(f"{atom!r} varies during a call")


def condition_text(condition: Expr, name: Callable[[Symbol], str]) -> str:
    """A condition made of `at_least`, `&`, `|` and `~`."""
    match condition:
        case Const(_, value):
            return "true" if value else "false"
        case NonNegative(_, index):
            return f"({index_text(index, name)} >= 0)"
        case Apply(_, Op.NOT, (operand,)):
            return f"!{condition_text(operand, name)}"
        case Apply(_, Op.AND | Op.OR as op, (left, right)):
            sign = "&&" if op is Op.AND else "||"
            return f"({condition_text(left, name)} {sign} {condition_text(right, name)})"
    raise TypeError(f"{condition!r} is not a condition on sizes")


class FrameLayout:
    """Where each symbol and buffer is found, given `const Frame& frame`.

    Only positions reach the generated code, never the author's names.
    """

    def __init__(
        self,
        interface: Interface,
        slots: Sequence[Sequence[Buffer]],
        needed_if: Mapping[Buffer, Expr] | None = None,
    ) -> None:
        """A temporary in `needed_if` takes no room in calls where its condition is false."""
        self._needed_if = needed_if or {}
        self._reals = {real: f"frame.reals[{at}]" for at, real in enumerate(interface.reals)}
        self._symbols = {
            symbol: f"frame.integers[{at}]" for at, symbol in enumerate(interface.integers)
        }
        self._pointers: dict[Buffer, str] = {}
        # Those that the code has asked for, which it may also have derived itself.
        self.constants: dict[Buffer, int] = {}
        for at, array in enumerate(x for x in interface.arrays if x.role is not Role.CONSTANT):
            self._pointers[array] = f"frame.arrays[{at}].data"
            for dim, stride in enumerate(stride_symbols(array)):
                self._symbols[stride] = f"frame.arrays[{at}].strides[{dim}]"
        self._slots = slots
        numbers = {buffer: at for at, slot in enumerate(slots) for buffer in slot}
        for buffer, at in numbers.items():
            start = f"frame.slot_starts[{at}]"
            if isinstance(buffer, Alternating):
                other = f"frame.slot_starts[{numbers[buffer.other]}]"
                start = f"(frame.swapped[{buffer.loop}] ? {other} : {start})"
            self._pointers[buffer] = f"static_cast<void*>(frame.workspace + {start})"

    def index(self, index: Index, own: Mapping[Symbol, str] | None = None) -> str:
        """`own` has the text of symbols that are not the frame's."""
        return index_text(index, ChainMap(dict(own or {}), self._symbols).__getitem__)

    def condition(self, condition: Expr) -> str:
        return condition_text(condition, self._symbols.__getitem__)

    def real(self, parameter: Parameter) -> str:
        return self._reals[parameter]

    def pointer(self, buffer: Buffer) -> str:
        """A `void*`."""
        if buffer.role is Role.CONSTANT:
            return f"frame.constants[{self.constants.setdefault(buffer, len(self.constants))}]"
        return self._pointers[buffer]

    def write_workspace(self, out: Writer) -> None:
        """Define `Slots` and `workspace_bytes`."""
        count = len(self._slots)
        with out.block("struct Slots", "};"):
            out.line(f"int64_t starts[{count + 1}];")
            with out.block("explicit Slots([[maybe_unused]] const Frame& frame)"):
                out.line("starts[0] = 0;")
                for at, slot in enumerate(self._slots):
                    out.line(f"starts[{at + 1}] = starts[{at}] + {self._largest(slot)};")
        with out.block("size_t workspace_bytes(const Frame& frame)"):
            out.line(f"return Slots(frame).starts[{count}];")

    def _largest(self, buffers: Iterable[Buffer]) -> str:
        sizes = deque(dict.fromkeys(map(self._padded_bytes, buffers)))
        while len(sizes) > 1:  # as a tree, since compilers limit how deeply brackets nest
            sizes.append(f"aot::maximum({sizes.popleft()}, {sizes.popleft()})")
        return sizes[0]

    def _padded_bytes(self, buffer: Buffer) -> str:
        size = product(buffer.shape) * buffer.dtype.itemsize
        text = self.index(ceil_divide(size, WORKSPACE_ALIGNMENT) * WORKSPACE_ALIGNMENT)
        condition = self._needed_if.get(buffer, TRUE)
        return text if condition is TRUE else f"({self.condition(condition)} ? {text} : 0)"
