"""Interleaved elements, such as a pixel's channels, moved together as one unsigned word.

One by one they would be strided accesses, which take no vectors and write parts of sectors.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import TypeVar

from aot.cuda.arguments import coefficients
from aot.ir.dtypes import DType, unsigned
from aot.ir.expr import Expr, Load, all_of, at_least, bitcast, cast, load
from aot.ir.index import Index, Indirect, product, total
from aot.ir.kernel import Kernel, Store
from aot.ir.node import find, replace
from aot.ir.tensor import Buffer
from aot.loops.tiles import reinterpreted

A = TypeVar("A", Load, Store)

_WORD_BYTES = (8, 4, 2)


def in_words(kernel: Kernel) -> tuple[Kernel, Expr] | None:
    """The rewritten kernel and the sizes that allow it, or None if nothing is interleaved."""
    if kernel.inner or not kernel.outer or find(Indirect, kernel):
        return None
    conditions: list[Expr] = []

    def place(group: Sequence[Load | Store]) -> tuple[Buffer, tuple[Index]]:
        buffer, count = group[0].tensor, len(group)
        assert isinstance(buffer, Buffer)
        factors = coefficients(group[0].index[0])
        conditions.extend(at_least(0, factor % count) for factor in factors.values())
        offset = total(product(atoms) * (factor // count) for atoms, factor in factors.items())
        dtype = unsigned(count * buffer.dtype.itemsize)
        return reinterpreted(buffer, dtype), (offset,)

    parts: dict[Load, Expr] = {}
    for loads in _neighbours(kernel, [x for x in kernel.loads if not find(Load, x.mask)]):
        word = load(*place(loads), loads[0].mask)
        parts |= {each: _part(word, at, each.dtype) for at, each in enumerate(loads)}
    stores = list(replace(kernel, parts).stores)
    for group in _neighbours(kernel, [store for store in stores if kernel.writes_once(store)]):
        words, index = place(group)
        value = _joined([store.value for store in group], words.dtype)
        stores = [store for store in stores if store not in group]
        stores.append(Store(words, (), index, value, group[0].mask, None, group[0].parallel))
    return (Kernel(kernel.outer, tuple(stores)), all_of(*conditions)) if conditions else None


def _neighbours(kernel: Kernel, accesses: Sequence[A]) -> Iterator[list[A]]:
    """Groups that fill a word, whichever point of the last axis they are at."""
    left = {(x.tensor, x.index[0], x.mask): x for x in accesses if x.tensor.dtype is not DType.bool}
    for word_bytes in _WORD_BYTES:
        for buffer, offset, mask in list(left):
            count, step = word_bytes // buffer.dtype.itemsize, offset.stride(kernel.outer[-1])
            keys = [(buffer, offset + at, mask) for at in range(count)]
            if count < 2 or not (step and step.constant) or not all(key in left for key in keys):
                continue
            start = sum(factor for atoms, factor in offset.terms if not atoms)
            if step.constant % count == 0 and start % count == 0:
                yield [left.pop(key) for key in keys]


def _part(word: Expr, at: int, dtype: DType) -> Expr:
    return bitcast(cast(word >> at * dtype.bits, unsigned(dtype.itemsize)), dtype)


def _joined(values: Sequence[Expr], word: DType) -> Expr:
    bits = unsigned(values[0].dtype.itemsize)
    shifted = (cast(bitcast(x, bits), word) << at * bits.bits for at, x in enumerate(values))
    return functools.reduce(Expr.__or__, shifted)
