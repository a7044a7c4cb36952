"""Ops for statistics. A table has one observation in each row."""

import torch
from torch import Tensor


def row_sum(x: Tensor) -> Tensor:
    """The sum of each row."""
    return x.sum(1)


def column_sum(x: Tensor) -> Tensor:
    """The sum of each column."""
    return x.sum(0)


def mean_var(x: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the unbiased variance along the last axis."""
    variance, mean = torch.var_mean(x, -1)
    return mean, variance


def standardize(table: Tensor, eps: float = 1e-12) -> Tensor:
    """Brings each column to mean 0 and population variance 1."""
    variance, mean = torch.var_mean(table, 0, correction=0)
    return (table - mean) * torch.rsqrt(variance + eps)


def logsumexp(x: Tensor) -> Tensor:
    """`log(sum(exp(x)))` along the last axis, without overflow."""
    return x.logsumexp(-1)


def cosine_similarity(a: Tensor, b: Tensor) -> Tensor:
    """The cosine of the angle between each row of `a` and that of `b`, which may have just one."""
    return torch.cosine_similarity(a, b, -1)


def rolling_statistics(x: Tensor, window: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The mean, population standard deviation, least and greatest of each window along a row."""
    windows = x.unfold(-1, window, 1)
    deviation, mean = torch.std_mean(windows, -1, correction=0)
    return mean, deviation, windows.amin(-1), windows.amax(-1)


def csr_product(offsets: Tensor, columns: Tensor, values: Tensor, x: Tensor) -> Tensor:
    """A sparse matrix times `x`. The arguments are SciPy's `indptr`, `indices` and `data`."""
    return torch.segment_reduce(values * x[columns], "sum", offsets=offsets)


def csr_samples(sizes: dict[str, int], dtypes: dict[str, torch.dtype]) -> dict[str, Tensor]:
    rows, width, count = sizes["M"], sizes["N"], sizes["K"]
    return {
        "offsets": torch.randint(count + 1, (rows + 1,)).sort().values.int(),
        "columns": torch.randint(width, (count,)).int(),
        "values": torch.randn(count).to(dtypes["T"]),
        "x": torch.randn(width).to(dtypes["T"]),
    }
