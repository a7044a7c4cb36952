"""Programs that take each way to sort, and rows that are hard for them."""

import math

import torch

from tests.harness import op


def _rows(function, dtype, more=None, **table):
    return op(function, {"x": f"{dtype}[M, N]", **(more or {})}, **table)


K = {"k": "int"}
OPS = {
    "values": _rows(lambda x: (2 * x).sort().values + 1, "float32"),
    "pairs": _rows(lambda x: x.sort(descending=True, stable=True), "float32"),
    "wide_values": _rows(lambda x: x.sort(0, descending=True).values, "int64"),
    "wide_pairs": _rows(lambda x: x.sort(stable=True), "float64"),
    "narrow_places": _rows(lambda x: x.argsort(), "uint8"),
    "best": _rows(lambda x, k: x.topk(k), "bfloat16", K),
    "least_values": _rows(lambda x: x.topk(3, largest=False).values, "float32"),
    "wide_best": _rows(lambda x, k: x.topk(k), "float64", K),
    "kth": _rows(lambda x, k: x.kthvalue(k), "int64", K),
    "median": _rows(lambda x: x.median(-1), "float32"),
    "nanmedian": _rows(lambda x: x.nanmedian(-1), "float64"),
    "quantile": _rows(lambda x, q: x.nanquantile(q, -1), "float32", {"q": "float"}),
    "window": op(lambda x: x.unfold(1, 9, 1).median(-1).values, {"x": "float32[M, N+8]"}),
    "window_places": op(lambda x: x.unfold(1, 5, 2).nanmedian(-1), {"x": "float16[M, N+4]"}),
    "few": op(lambda x: x.sort(descending=True), {"x": "int16[M, 6]"}),
}


def hard_rows(length, dtype):
    """Random, tied, sorted, reversed, equal, rising and then falling, and of special values."""
    generator, ramp = torch.Generator().manual_seed(length), torch.arange(length)
    noise = torch.randn(length, generator=generator, dtype=torch.float64)
    picks = torch.randint(8, [length], generator=generator)
    rows = [noise * 2**40, picks - 3, ramp, -ramp, ramp * 0 + 7, ramp.minimum(length - ramp)]
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        special = torch.tensor([limits.min, limits.max, 0, 1, -1, 2**31, 2**32, -(2**31)])
        return torch.stack([x.long() for x in (*rows, special[picks])]).to(dtype)
    special = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -1.0])
    rows += [special[picks], special[picks % 2], special[picks % 2 + 4], 1 + noise * 1e-12]
    return torch.stack([x.double() for x in rows]).to(dtype)


def calls(name, lengths):
    """Arguments of one of the ops."""
    kinds = OPS[name]["args"]
    dtype = getattr(torch, kinds["x"].partition("[")[0])
    for length in {"few": [6], "window": [9, 77], "window_places": [5, 77]}.get(name, lengths):
        x = hard_rows(max(length, 3 * (name == "least_values")), dtype)
        x = x.T.contiguous() if name == "wide_values" else x
        if "k" in kinds:
            ks = {0 if "best" in name else 1, min(length, 4), length // 2 + 1, length}
            yield from ({"x": x, "k": k} for k in sorted(ks))
        elif "q" in kinds:
            yield from ({"x": x, "q": q} for q in (0.0, 0.37, 1.0))
        else:
            yield {"x": x}
