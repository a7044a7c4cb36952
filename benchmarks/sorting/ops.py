"""Sorting and selection, with the work around them. Where places are returned, ties are settled."""


def sorted_rows(x):
    return x.sort().values


def sort_all(x):
    return x.sort().values


def ranking(x):
    return x.argsort(descending=True, stable=True)


def best_logits(logits):
    return logits.float().log_softmax(-1).topk(50).values


def router_weights(scores):
    best = scores.softmax(-1).topk(8).values
    return best / best.sum(-1, keepdim=True)


def neighbour_distances(points, queries):
    return (queries[:, None] - points).square().sum(-1).topk(10, largest=False).values


def median_deviation(x):
    centre = x.median(-1, keepdim=True).values
    return (x - centre).abs().median(-1).values


def column_quantile(table):
    return table.nanquantile(0.9, dim=0)


def median_filter(image):
    return image.unfold(0, 3, 1).unfold(1, 3, 1).flatten(2).median(-1).values
