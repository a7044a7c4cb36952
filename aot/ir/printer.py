"""The IR as text, for people."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from aot.ir import expr
from aot.ir.control.loop import ENDLESS
from aot.ir.control.recurrence import Carry, During, Final, Recurrence
from aot.ir.control.steps import Alternating, Control, Repeat, Test
from aot.ir.index import Atom, Axis, Index, Indirect, Minimum, Quotient, Variable
from aot.ir.kernel import Kernel, Store
from aot.ir.node import Node, walk
from aot.ir.reduce import Component, Fold
from aot.ir.tensor import Buffer, Computed, Program, inputs_of


def polynomial_text(index: Index, atom_text: Callable[[Atom], str]) -> str:
    """A sum of products, as C++ and Python both write it."""
    return sum_text(([*map(atom_text, atoms)], factor) for atoms, factor in index.terms)


def sum_text(terms: Iterable[tuple[Sequence[str], int]]) -> str:
    text = ""
    for atoms, factor in sorted(terms, key=lambda term: term[1] < 0):
        factors = [str(abs(factor))] * (abs(factor) != 1 or not atoms) + [*atoms]
        sign = (" - " if factor < 0 else " + ") if text else "-" * (factor < 0)
        text += sign + " * ".join(factors)
    return text or "0"


def index_text(index: Index, name: Callable[[Node], str] = repr) -> str:
    def atom_text(atom: Atom) -> str:
        match atom:
            case Variable(variable):
                return variable
            case Quotient(dividend, divisor):
                return f"({grouped(dividend)} // {grouped(divisor)})"
            case Minimum(left, right):
                return f"min({index_text(left, name)}, {index_text(right, name)})"
        assert isinstance(atom, Indirect)
        return name(atom.value)

    def grouped(part: Index) -> str:
        text = index_text(part, name)
        return text if part.atom or part.constant is not None else f"({text})"

    return polynomial_text(index, atom_text)


def axes_text(axes: tuple[Axis, ...]) -> str:
    return ", ".join(f"{axis.name} < {index_text(axis.extent)}" for axis in axes)


def control_text(step: Control) -> str:
    if isinstance(step, Repeat):
        count = "" if step.count is ENDLESS else f", for up to {index_text(step.count)} steps"
        return f"Loop {step.loop} begins{count}"
    if isinstance(step, Test):
        return f"Loop {step.loop} goes on only if {step.reads[0].name}"
    swapped = [x.name for x in step.reads if isinstance(x, Alternating) and not x.is_next]
    return f"Loop {step.loop} ends" + f", and swaps {', '.join(swapped)}" * bool(swapped)


def kernel_text(kernel: Kernel) -> str:
    listing = _Listing()
    for node in walk(*kernel.stores):
        listing.add(node)
    return "\n  ".join([f"for {axes_text(kernel.outer) or 'once'}:", *listing.lines])


def program_text(program: Program) -> str:
    """Each tensor, inputs first. Only one that is an expression of its indices shows its body."""
    names: dict[Node, str] = {}
    lines: list[str] = []
    for tensor in program.tensors():
        names[tensor] = tensor.name if isinstance(tensor, Buffer) else f"t{len(lines)}"
        if isinstance(tensor, Computed):
            listing = _Listing(names)
            for node in walk(tensor.body):
                listing.add(node)
            heading = f"{names[tensor]}[{axes_text(tensor.axes)}] = {listing.name(tensor.body)}"
            lines.append("\n  ".join([heading + " where" * bool(listing.lines), *listing.lines]))
        elif not isinstance(tensor, Buffer):
            sources = ", ".join(names[source] for source in inputs_of(tensor))
            lines.append(f"{names[tensor]} = {type(tensor).__name__.lower()}({sources})")
    return "\n".join(lines + [f"{x.name} = {names[value]}" for x, value in program.outputs.items()])


class _Listing:
    """One line for each value."""

    def __init__(self, tensors: Mapping[Node, str] | None = None) -> None:
        self.lines: list[str] = []
        self._names: dict[Node, str] = {}
        self._tensors = tensors or {}

    def name(self, node: Node) -> str:
        return self._tensors.get(node) or self._names[node]

    def add(self, node: Node) -> None:
        name = self.name
        match node:
            case expr.Const(_, value):
                self._names[node] = repr(value)
            case expr.Parameter(_, text) | Carry(_, text):
                self._names[node] = text
            case Component(_, fold, position):
                self._names[node] = f"{self._names[fold]}.{position}"
            case Final(_, recurrence, position):
                self._names[node] = f"final {recurrence.state[position].name}"
            case During(_, _, value):
                self._names[node] = name(value)
            case Recurrence(step, is_reversed, state, initial, following, proceeds):
                order = axes_text((step,)) + ", backwards" * is_reversed
                self.lines.append(f"at each {order}{_condition(proceeds, name)}:")
                for each in zip(state, following, initial, strict=True):
                    self.lines.append("  {} = {}, at first {}".format(*map(name, each)))
            case Index():
                self._names[node] = index_text(node, name)
            case Store(buffer, axes, index, value, mask, combine):
                loop = f"for {axes_text(axes)}: " if axes else ""
                assignment = f"{_element(buffer, index, name)} {combine or ''}= {name(value)}"
                self.lines.append(loop + assignment + _condition(mask, name))
            case expr.Expr() | Fold():
                self._names[node] = f"%{len(self.lines)}"
                dtype = f": {node.dtype}" if isinstance(node, expr.Expr) else ""
                self.lines.append(f"{self._names[node]}{dtype} = {value_text(node, name)}")


def value_text(node: Node, name: Callable[[Node], str]) -> str:
    """One operation, on its operands' names."""

    def names(nodes: Sequence[Node]) -> str:
        return ", ".join(map(name, nodes))

    match node:
        case expr.Load(_, tensor, index, mask):
            return _element(tensor, index, name) + _condition(mask, name)
        case expr.Apply(_, op, operands, leeway):
            note = "" if leeway is expr.Leeway.NONE else f" [{leeway.name.lower()}]"
            return f"{op}({names(operands)}){note}"
        case expr.NonNegative(_, margin):
            return f"{name(margin)} >= 0"
        case expr.Checked(_, operand, ok):
            return f"checked({names([operand, ok])})"
        case expr.Round(_, operand, precision):
            return f"round({name(operand)}, {precision})"
        case Fold(axes, operands, combiner):
            last = combiner.results[0]
            how = last.op if isinstance(last, expr.Apply) and len(operands) == 1 else "combine"
            return f"{type(node).__name__.lower()} {how}({names(operands)}) over {axes_text(axes)}"
    plain = (str(x) for x in node.fields if isinstance(x, str | int) or _is_numbers(x))
    return f"{type(node).__name__.lower()}({', '.join([*map(name, node.children), *plain])})"


def _is_numbers(field: object) -> bool:
    return isinstance(field, tuple) and all(isinstance(x, int) for x in field)


def _element(tensor: expr.Tensor, index: Sequence[Index], name: Callable[[Node], str]) -> str:
    place = ", ".join(map(name, index))
    return f"{tensor.name if isinstance(tensor, Buffer) else name(tensor)}[{place}]"


def _condition(mask: expr.Expr, name: Callable[[Node], str]) -> str:
    return "" if mask is expr.TRUE else f" if {name(mask)}"
