"""A chain of kernels as one product, whose whole result never goes to memory.

The columns of the first product are called keys here. What follows it may reduce along them, as a
loss over a vocabulary does, or also sum along them in a second product, as attention does.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from aot.cuda.products.formats import Format, Precision, format_for
from aot.cuda.products.matmul import Axes, Matmul, Sum, matmul_of
from aot.cuda.schedule.online import follows_peak, in_fewer_passes
from aot.fuse.products.chain import offset_in_row
from aot.ir.dtypes import DType, signed
from aot.ir.expr import (
    TRUE,
    Apply,
    Checked,
    Const,
    Expr,
    Load,
    Round,
    apply,
    at_least,
    bitcast,
    checked,
    fused_factors,
    index_value,
    select,
)
from aot.ir.index import Axis, Index, as_index, axes_of
from aot.ir.kernel import Chain, Kernel, Store
from aot.ir.node import Node, find, rewrite, walk
from aot.ir.node import replace as replace_nodes
from aot.ir.ops import Op
from aot.ir.reduce import Contract, Fold, Reduce, Scan, elementary, is_elementary
from aot.ir.tensor import make_axes
from aot.passes.reindex import reindex

# What each `Sum` of an attention stands for. The sums of `Attention.weights` follow the last.
SCORE, EXPONENTIAL, PEAK, FIRST_TOTAL = range(4)

Finish = Callable[[Expr], Expr]


@dataclass(frozen=True)
class Attention:
    """For each row, sums along the keys of weights, and of one weight times the keys' values.

    A weight may hold `exp(logit - peak)`, where the peak is the row's largest logit, or 0 for -inf.
    """

    scores: Matmul
    # The second product's own axes.
    widths: Axes
    # A function of the score. None if no weight holds an exponential of it.
    logit: Expr | None
    # The first is the one that multiplies the values.
    weights: tuple[Expr, ...]
    value: Expr
    format: Format
    # Whether the program rounds the first weight to the format's dtype.
    rounds_weight: bool
    stores: tuple[Store, ...]

    @property
    def key(self) -> Axis:
        return self.scores.columns[0]


def fused_chain(chain: Chain, precision: Precision) -> Matmul | Attention | None:
    first, rows = chain.kernels[0], chain.rows
    key = Axis("key", first.outer[-1].extent)
    depths = make_axes("depth", [axis.extent for axis in first.inner])
    renamed = dict(zip((first.outer[-1], *first.inner), (key, *depths), strict=True))
    matmul = matmul_of(reindex(first, renamed, (*rows, key), depths), precision)
    if not matmul or not (stores := _inlined(chain, matmul.stores, key)):
        return None
    if find(Scan, *stores) or any(key in store.free for store in stores):
        return None
    if find(Contract, *stores):
        is_seen_wide = any(isinstance(x, Contract) for x in precision.seen_wide(chain.kernels[-1]))
        return _attention(matmul, stores, is_seen_wide, precision.allows_tf32)
    kernel = in_fewer_passes(Kernel(rows, stores))
    if len(kernel.passes) != 1 or {*axes_of(*kernel.stores)} - {*rows}:
        return None
    return replace(matmul, stores=kernel.stores, folds=kernel.passes[0].reductions)


def _inlined(chain: Chain, first: Sequence[Store], key: Axis) -> tuple[Store, ...]:
    """The stores that others read, in terms of the first product. Empty if they cannot be."""
    rows, stores = chain.rows, list(first)
    for kernel in chain.kernels[1:]:
        own = kernel.outer[len(rows) :]
        if [axis.extent for axis in kernel.inner] not in ([], [key.extent]):
            return ()
        # A kernel with no fold may be a pointwise one over the keys.
        is_over_keys = not kernel.inner and [axis.extent for axis in own] == [key.extent]
        outer = (key,) if is_over_keys else make_axes("width", [axis.extent for axis in own])
        renamed = {**dict(zip(own, outer, strict=True)), **dict.fromkeys(kernel.inner, key)}
        kernel = reindex(kernel, renamed, (*rows, *outer), (key,) * len(kernel.inner))
        written = {store.buffer: store for store in stores}
        values: dict[Node, Expr] = {}
        for access in (x for x in kernel.loads if x.tensor in written):
            source = written[access.tensor]  # type: ignore[index]
            if not (value := _stored_value(replace_nodes(access, values), source, rows, key)):
                return ()
            values[access] = value
        stores += replace_nodes(kernel, values).stores
    return tuple(store for store in stores if store.buffer not in chain.private)


def _stored_value(access: Load, store: Store, rows: Axes, key: Axis) -> Expr | None:
    (read, _), (written, _) = (offset_in_row(x, rows) or (None, None) for x in (access, store))
    if read is None or store.mask is not TRUE:
        return None
    if read is written:
        return store.value
    return _picked(store.value, key, read) if written is key + 0 and key not in read.free else None


def _picked(value: Expr, key: Axis, at: Index) -> Expr | None:
    """The value at one key, as a reduction that joins its bits with zeros from the others."""
    if not value.dtype.is_float:
        return None
    # An assert in a loop would stop its loads from running ahead, so the checks come afterwards.
    checks = find(Checked, at)
    at = rewrite(at, lambda node: node.operand if isinstance(node, Checked) else node)
    bits = bitcast(value, signed(value.dtype.itemsize))
    alone = select(index_value(key, DType.int32).eq(index_value(at, DType.int32)), bits, 0)
    (joined,) = Reduce((key,), (alone,), elementary(Op.OR, bits.dtype)).components
    for check in checks:
        joined = checked(joined, *check.fields[2:])
    return bitcast(joined, value.dtype)


def _attention(
    scores: Matmul, stores: tuple[Store, ...], is_seen_wide: bool, allows_tf32: bool
) -> Attention | None:
    (key,), outer = scores.columns, (*scores.batch, *scores.rows)
    widths = tuple(x for x in axes_of(*stores) if x not in outer)
    contract, *others = find(Contract, *stores)
    factors = sorted(fused_factors(contract.operands[0]), key=lambda x: not find(Sum, x))
    if (
        others
        or len(scores.sums) > 1
        or not (factors and widths and is_elementary(contract, Op.ADD))
    ):
        return None
    weight, value = factors
    if any(isinstance(x, Sum | Fold) for x in walk(value)) or not weight.free.isdisjoint(widths):
        return None
    form = format_for(factors, is_seen_wide, allows_tf32)
    if not form or DType.float32 is not form.total or DType.float32 is not scores.format.total:
        return None
    softmax = _Softmax(key, outer)
    reductions = [x for x in find(Reduce, *stores) if x is not contract]
    sums = [x for x in reductions if is_elementary(x, Op.ADD) and x.free.isdisjoint(widths)]
    factored = [softmax.factored(x) for x in (weight, *(x.operands[0] for x in sums))]
    found = [x for x in factored if x]
    if len(found) < len(factored) or {*reductions} - {*sums, softmax.peak_fold}:
        return None
    # Every sum is rescaled as the peak grows, which is right only for one of its exponentials.
    if softmax.logit and not all(softmax.exponential in walk(x) for x, _ in found):
        return None
    # Without the peak, a weight that is divided only at the end could overflow float16.
    if form.dtype is DType.float16 and not softmax.logit and found[0][0] is not weight:
        return None
    results: dict[Expr, Expr] = {x.components[0]: softmax.peak for x in reductions if x not in sums}
    totals = dict(zip((contract, *sums), enumerate(found), strict=True))
    for reduce in (x for x in find(Reduce, *stores) if x in totals):
        number, (_, finish) = totals[reduce]
        total = Sum(DType.float32, FIRST_TOTAL + number, _place(*outer, *widths * (number == 0)))
        finished = replace_nodes(finish(total), results)
        results[reduce.components[0]] = select(at_least(key.extent, 1), finished, 0)
    # Rows must share their values as well as their keys.
    rows = tuple(x for x in scores.rows if x not in value.free)
    scores = replace(scores, batch=tuple(x for x in outer if x not in rows), rows=rows)
    weights, rounds = tuple(x for x, _ in found), len(form.parts(weight)) == 1
    stores = tuple(replace_nodes(store, results) for store in stores)
    parts = widths, softmax.logit, weights, value, form, rounds
    return Attention(scores, *parts, stores) if rows else None


def _place(*axes: Axis) -> tuple[Index, ...]:
    return tuple(map(as_index, axes))


class _Softmax:
    """Takes out of a sum along the keys whatever depends on the whole row."""

    def __init__(self, key: Axis, outer: Axes) -> None:
        self._key = key
        self.peak = Sum(DType.float32, PEAK, _place(*outer))
        self.exponential = Sum(DType.float32, EXPONENTIAL, _place(*outer, key))
        self.logit: Expr | None = None
        self.peak_fold: Reduce | None = None

    def factored(self, term: Expr) -> tuple[Expr, Finish] | None:
        """A weight that needs no reduction, and what makes the term's sum of the weight's sum."""
        if term.dtype is not DType.float32:
            return None
        if not find(Reduce, term):
            return term, lambda total: total
        match term:
            case Round(_, operand):
                return self.factored(operand)
            case Apply(_, Op.EXP, (Round(_, difference) | difference,)):
                return self._shifted(difference)
            case Apply(_, Op.MUL, (left, right)):
                return self._through(term, left, right) or self._through(term, right, left)
            case Apply(_, Op.DIV, (inner, other)) | Apply(
                _, Op.SELECT, (other, inner, Const(_, 0)) | (other, Const(_, 0), inner)
            ):
                return self._through(term, inner, other)
        return None

    def _through(self, term: Apply, inner: Expr, other: Expr) -> tuple[Expr, Finish] | None:
        """The term is linear in `inner`. Its other operand goes to the weight or to the sum."""
        needs_row = bool(find(Reduce, other))
        if (needs_row and self._key in other.free) or not (found := self.factored(inner)):
            return None

        def around(new: Expr) -> Expr:
            return apply(term.op, *(new if x is inner else x for x in term.operands))

        weight, finish = found
        return (weight, lambda x: around(finish(x))) if needs_row else (around(weight), finish)

    def _shifted(self, difference: Expr) -> tuple[Expr, Finish] | None:
        if not (isinstance(difference, Apply) and difference.op is Op.SUB):
            return None
        logit, centre = difference.operands
        fold = Reduce((self._key,), (logit,), elementary(Op.MAX, logit.dtype))
        if find(Reduce, logit) or self._key in centre.free or self.logit not in (None, logit):
            return None
        if not follows_peak(centre, fold.components[0]):
            return None
        self.logit, self.peak_fold = logit, fold
        if centre is centred(fold.components[0]):
            return self.exponential, lambda total: total
        return self.exponential, lambda total: total * apply(Op.EXP, centred(self.peak) - centre)


def centred(peak: Expr) -> Expr:
    """What is subtracted from a row's logits, so that those of a masked row give 0 and not NaN."""
    return select(peak.eq(-math.inf), 0, peak)
