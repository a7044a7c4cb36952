"""A peephole pass over PTX that joins float64 matrix instructions in pairs.

From sm_90 on, the instruction of 16 rows does twice the work of that of 8 in the same time. Some
releases of Triton emit only the smaller one. Two of those with the same right operand are exactly
one of the larger.
"""

import re
from dataclasses import dataclass

_SMALL = re.compile(r"mma\.sync\.aligned\.m8n8k4\.row\.col\.f64\.f64\.f64\.f64([^;]*);")
_LARGE = "mma.sync.aligned.m16n8k4.row.col.f64.f64.f64.f64"
_REGISTER = re.compile(r"%\w+")
# A label or a jump ends a run of instructions that always execute together.
_CONTROL = re.compile(r"\$L__|\bbra\b|\bret\b|\bcall\b")


@dataclass(frozen=True)
class _Product:
    span: tuple[int, int]
    # Each is a list of registers.
    result: str
    left: str
    right: str
    total: str


def with_doubles_paired(ptx: str) -> str:
    """The first of each pair moves down to the second, if nothing between them minds."""
    waiting: dict[str, _Product] = {}
    edits: dict[tuple[int, int], str] = {}
    for match in _SMALL.finditer(ptx):
        second = _Product(match.span(), *(x.strip() for x in re.findall(r"\{([^}]*)\}", match[1])))
        first = waiting.pop(second.right, None)
        if not (first and _may_move(first, second, ptx)):
            waiting[second.right] = second
            continue
        lists = (
            f"{first.result}, {second.result}",
            f"{first.left}, {second.left}",
            second.right,
            f"{first.total}, {second.total}",
        )
        edits[first.span] = ""
        edits[second.span] = f"{_LARGE} {', '.join(f'{{{x}}}' for x in lists)};"
    return _SMALL.sub(lambda match: edits.get(match.span(), match[0]), ptx)


def _may_move(first: _Product, second: _Product, ptx: str) -> bool:
    between = ptx[first.span[1] : second.span[1]]
    if _CONTROL.search(between):
        return False
    sums = _registers(first.result, first.total)
    # The other small products only read the factors. Anything else that names one might write it.
    results = " ".join(match[1].partition("}")[0] for match in _SMALL.finditer(between))
    others = _registers(_SMALL.sub("", between), results)
    return sums.isdisjoint(_registers(between)) and others.isdisjoint(
        _registers(first.left, first.right)
    )


def _registers(*texts: str) -> set[str]:
    return {register for text in texts for register in _REGISTER.findall(text)}
