"""What to tell a caller whose sizes fit none of the variants for their dtypes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from aot.host.conditions import condition_text
from aot.ir.expr import TRUE, Apply, Expr, NonNegative, all_of, at_least
from aot.ir.index import Index
from aot.ir.node import Node
from aot.ir.ops import Op
from aot.ir.printer import index_text
from aot.trace.model import BadIndex, Variant
from aot.trace.sizes.conditions import any_of, conjuncts, follows, negated, weakest


@dataclass(frozen=True)
class Need:
    text: str
    symbols: frozenset[Node]
    # Also true of the calls that the need is not about.
    condition: Expr


def needs(rivals: Sequence[Variant]) -> list[Need]:
    """The first that fails is the one to state.

    Those that every variant has come first, since a call must meet them. Then come those of the
    usual variant, which is the first one for the call's form.
    """
    ways = [conjuncts(way) for rival in rivals for way in _alternatives(rival.condition)]
    shared = [part for part in ways[0] if all(follows(part, way) for way in ways)]
    found = list(_stated(shared, TRUE))
    usual = {rival.forms: rival for rival in reversed(rivals)}
    for forms in dict.fromkeys(rival.forms for rival in rivals):
        parts = conjuncts(_alternatives(usual[forms].condition)[0])
        found += _stated([part for part in parts if part not in shared], forms)
    return [*found, *_stated(conjuncts(any_of(*usual)), TRUE)]


def bad_indices(rivals: Sequence[Variant]) -> list[BadIndex]:
    """One for each index, however many ways lead to it."""
    ways: dict[tuple[Index, Index], list[Expr]] = {}
    for bad in (bad for rival in rivals for bad in rival.bad_indices):
        ways.setdefault((bad.index, bad.extent), []).append(bad.condition)
    return [BadIndex(any_of(*conditions), *place) for place, conditions in ways.items()]


def _alternatives(condition: Expr) -> Sequence[Expr]:
    if isinstance(condition, Apply) and condition.op is Op.OR:
        return [way for operand in condition.operands for way in _alternatives(operand)]
    return [condition]


def _stated(parts: Sequence[Expr], scope: Expr) -> Iterator[Need]:
    """An equality is kept as two bounds, which would each mislead."""
    said = set()
    for part in parts:
        if part in said:
            continue
        first, *others = _alternatives(part)
        text = condition_text(part)
        if isinstance(part, NonNegative) and (other := at_least(0, part.index)) in parts:
            text, part = _compared(part.index, "=="), part & other
            said.add(other)
        elif isinstance(first, NonNegative) and others == [at_least(-2, first.index)]:
            text = _compared(first.index + 1, "!=")
        elif others and all(map(_is_upper_bound, others)):
            # The need lapses where an array is empty or a loop takes no step, which is no advice.
            yield from _stated(weakest(conjuncts(first)), all_of(scope, *map(negated, others)))
            continue
        yield Need(text, frozenset(part.free), any_of(negated(scope), part))


def _compared(difference: Index, relation: str) -> str:
    left = Index(tuple(term for term in difference.terms if term[1] > 0))
    sides = sorted((left, left - difference), key=lambda side: side.constant is not None)
    return f" {relation} ".join(map(index_text, sides))


def _is_upper_bound(condition: Expr) -> bool:
    terms = condition.index.terms if isinstance(condition, NonNegative) else ()
    return any(atoms and factor < 0 for atoms, factor in terms)
