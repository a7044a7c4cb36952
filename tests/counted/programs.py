"""Programs with sizes that depend on data, as results and as steps."""

import torch

from tests.harness import op

LINE, TABLE = {"x": "float32[N]"}, {"x": "float32[M, N]"}
LABELS = {"x": "int64[N]"}
SMALL = {"x": [0, 9]}


def _rewritten(x):
    y, keep = x.clone(), x > 0
    y[keep] = x[keep].cumsum(0).flip(0)
    return y


def _grouped(keys, x):
    labels, group = keys.unique(return_inverse=True)
    return labels, x.new_zeros(labels.shape[0]).index_add(0, group, x)


def _run_sums(keys, x):
    lengths = keys.unique_consecutive(return_counts=True)[1]
    return torch.segment_reduce(x.float(), "mean", lengths=lengths, unsafe=True)


def _lengths(sizes, _):
    cuts = torch.randint(sizes["N"] + 1, [sizes["S"]]).sort().values
    cuts[-1:] = sizes["N"]
    return {"lengths": cuts.diff(prepend=cuts.new_zeros(1))}


OPS = {
    "picked": op(lambda x: x[x > 0], {"x": "bfloat16[..., N]"}),
    "places": op(lambda x: (x > 0.5).nonzero(), TABLE),
    "rows": op(lambda x: x[x[:, 0] > 0].softmax(-1), TABLE, require=["N > 0"], backward=True),
    "columns": op(lambda x: x[:, x.sum(0) > 0].t().reshape(-1), TABLE),
    "statistics": op(lambda x: (x[x > 0].mean(), x[x < 0].var(), x[x > 1].sum()), LINE),
    "largest": op(lambda x: x[x < 0].max(), LINE),
    "ordered": op(lambda x: (*x[x > 0].sort(descending=True), x[x > 0].nanmedian()), LINE),
    "best": op(lambda x: x[x < 1].topk(2), LINE),
    "twice": op(lambda x: (y := x[x > -1] * 2)[y < 1][1:-1].square(), LINE, backward=True),
    "gaps": op(lambda x: torch.where(x > 1)[0].diff(), LINE),
    "joined": op(lambda x: torch.cat([x[x > 0], x, x.masked_select(x < 0)]), LINE, backward=True),
    "outer": op(lambda x: x[x > 1][:, None] * x[x < -1], LINE),
    "rewritten": op(_rewritten, LINE),
    "distinct": op(lambda x: x.unique(return_inverse=True, return_counts=True), LABELS),
    "runs": op(lambda x: x.unique_consecutive(return_counts=True), LABELS, samples={"x": [0, 2]}),
    "distinct_rows": op(lambda x: x.unique(dim=0), {"x": "int32[N, 2]"}, samples=SMALL),
    "grouped": op(_grouped, {"keys": "int32[N]", "x": "float32[N]"}),
    "counts": op(lambda x: x.bincount(minlength=3), LABELS, samples=SMALL),
    "share": op(
        lambda x: 100 // (x.bincount().sum() + (x.shape[0] == 0)), {"x": "int64[9]"}, samples=SMALL
    ),
    "repeated": op(
        lambda x, times: x.repeat_interleave(times, 0),
        TABLE | {"times": "int64[M]"},
        samples={"times": [0, 4]},
        backward=True,
    ),
    "histogram": op(lambda x: (x.histc(7), x.histc(5, -1, 2)), LINE),
    "run_sums": op(_run_sums, {"keys": "int32[N]", "x": "bfloat16[N]"}, samples={"keys": [0, 3]}),
    "segments": op(
        lambda x, lengths: torch.segment_reduce(x, "max", lengths=lengths),
        {"x": "float32[N, 2]", "lengths": "int64[S]"},
        require=["S > 0"],
        samples=_lengths,
    ),
}
