"""What the callees of `ir/sort.py` and `SegmentSums` give, on NumPy."""

from typing import Any

import numpy as np

from aot.ir.sort import Ranking


def ranked(order: Ranking, count: int, values: Any, first: Any) -> tuple[Any, Any]:
    if order.descending:
        places = values.shape[-1] - 1 - np.argsort(values[..., ::-1], kind="stable")[..., ::-1]
    else:
        places = np.argsort(values, kind="stable")
    places = np.take_along_axis(places, _ranks(count, values, first), -1)
    return np.take_along_axis(values, places, -1), places


def sorted_keys(count: int, keys: Any, first: Any = 0) -> Any:
    """What is unspecified is made wrong."""
    ordered, ranks = np.sort(keys), _ranks(count, keys, first)
    result = ~ordered
    np.put_along_axis(result, ranks, np.take_along_axis(ordered, ranks, -1), -1)
    return result


def segment_sums(terms: Any, bounds: Any) -> Any:
    assert ((bounds >= 0) & (bounds <= terms.shape[-1])).all(), "a bound is outside its row"
    sums = np.zeros(bounds[..., 1:].shape, terms.dtype)
    for *row, at in np.ndindex(sums.shape):
        sums[*row, at] = terms[*row, bounds[*row, at] : bounds[*row, at + 1]].sum()
    return sums


def _ranks(count: int, rows: Any, first: Any) -> Any:
    ranks = np.broadcast_to(first, rows.shape[:-1])[..., None] + np.arange(count)
    assert ((ranks >= 0) & (ranks < rows.shape[-1])).all(), "a rank does not exist"
    return ranks
