"""Finds the integer negations in PTX that NVIDIA's assembler may get wrong.

Before release 13.4 it has two faults, and so has the copy of it in a driver:

- From sm_90 on, it joins two minima or two maxima into one VIMNMX3, and drops an operand's minus.
- It takes the negation of a 16-bit number to be sign-extended, which that of -32768 is not.

`abs` reaches it as a negation and a maximum, and LLVM makes both out of much else, such as
`-x < n and y < n`. So only the PTX tells whether a kernel is at risk.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass

from aot.ir.node import postorder

_STATEMENT = re.compile(r"(?:@!?\S+\s+)?([a-z]\w*)((?:\.[\w:]+)+)\s+([^;]*);")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s]+")
_INTEGER = re.compile(r"[sub](8|16|32|64)(x2)?")
_ZERO = frozenset(["0", "0x0"])
_MINUS_ONE = frozenset(["-1", "65535", "4294967295"])
# These read a 16-bit operand's sign.
_SIGNED_READERS = frozenset(["cvt", "setp", "set", "min", "max", "abs", "shr", "div", "rem"])


@dataclass(frozen=True)
class _Instruction:
    name: str
    modifiers: tuple[str, ...]
    result: str
    operands: tuple[str, ...]

    @property
    def widths(self) -> list[int]:
        """Of its integer types, in bits. A conversion's result comes first."""
        return [int(x[1]) for x in map(_INTEGER.fullmatch, self.modifiers) if x]


def has_risky_negation(ptx: str) -> bool:
    """Errs toward yes. Registers are numbered anew in each function."""
    functions = re.split(r"\.(?:entry|func)\b", re.sub(r"//.*", "", ptx))
    return any(_Function(list(_instructions(text))).is_at_risk() for text in functions)


def _instructions(text: str) -> Iterator[_Instruction]:
    for name, modifiers, rest in _STATEMENT.findall(text):
        result, *operands = _OPERAND.findall(rest) or [""]
        instruction = _Instruction(name, tuple(modifiers.split(".")), result, tuple(operands))
        if instruction.widths:
            yield instruction


def _registers(operand: str) -> list[str]:
    return re.findall(r"[^{},\s|]+", operand)


class _Function:
    def __init__(self, instructions: Sequence[_Instruction]) -> None:
        self._instructions = instructions
        self._copies: dict[str, list[str]] = defaultdict(list)
        for x in instructions:
            is_cut = x.name == "cvt" and len(x.widths) == 2 and 8 < x.widths[0] <= x.widths[1]
            if x.name == "mov" or is_cut:
                self._copies[x.operands[0]] += _registers(x.result)[:1]
        # A masked load first sets its register to 0, which the assembler cannot count on.
        loaded = {y for x in instructions if x.name == "ld" for y in _registers(x.result)}
        self._zeros = self._with_copies(set(_ZERO), but=loaded)
        self._compared = {x.result: set(x.operands[:2]) for x in instructions if x.name == "setp"}
        # For the result of each negation, what it negates.
        self._negates = {x.result: y for x in instructions if (y := self._negated_by(x))}

    def is_at_risk(self) -> bool:
        return bool(self._negates or self._absolutes()) and (
            self._may_lose_minus() or self._may_lose_sign()
        )

    def _may_lose_minus(self) -> bool:
        negations = self._with_copies(set(self._negates))
        for kind in ("min", "max"):
            # A select between the two things that it compares is one or the other.
            extremes = [x for x in self._instructions if x.name == kind or self._picks(x)]
            extremes = [x for x in extremes if x.widths[0] <= 32]
            results = self._with_copies({x.result for x in extremes})
            exposed = [x for x in extremes if not negations.isdisjoint(x.operands[:2])]
            tainted = self._with_copies({x.result for x in exposed})
            if any(not results.isdisjoint(x.operands[:2]) for x in exposed) or any(
                not tainted.isdisjoint(x.operands[:2]) for x in extremes
            ):
                return True
        return False

    def _may_lose_sign(self) -> bool:
        absolutes = self._absolutes()
        narrow = {x.result for x in self._instructions if x.widths == [16]}
        negations = self._with_copies(narrow & {*self._negates, *(x.result for x in absolutes)})
        return any(
            x.modifiers[-1] == "s16"
            and (x.name in _SIGNED_READERS or {"wide", "hi"} & {*x.modifiers})
            and not negations.isdisjoint(x.operands)
            and x not in absolutes
            for x in self._instructions
        )

    def _absolutes(self) -> set[_Instruction]:
        """Those that give abs(x), or its negation. Their low 16 bits are right either way."""
        return {
            x
            for x in self._instructions
            if x.name == "abs"
            or (
                x.name in ("min", "max")
                and any(self._negates.get(a) == b for a, b in (x.operands, x.operands[::-1]))
            )
        }

    def _negated_by(self, x: _Instruction) -> str | None:
        match x.name, x.operands:
            case "neg", (operand,):
                return operand
            case "sub", (left, right) if left in self._zeros:
                return right
            case "mul", (left, right) if right in _MINUS_ONE:
                return left
            case "mad", (left, right, addend) if right in _MINUS_ONE and addend in self._zeros:
                return left
        return None

    def _picks(self, x: _Instruction) -> bool:
        return x.name == "selp" and self._compared.get(x.operands[2]) == set(x.operands[:2])

    def _with_copies(self, registers: set[str], but: Container[str] = ()) -> set[str]:
        def copies(register: str) -> list[str]:
            return [x for x in self._copies.get(register, ()) if x not in but]

        return set(postorder(registers, copies))
