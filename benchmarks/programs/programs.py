"""Programs chosen to find the cliffs of the schedules: odd axes, short rows, windows, gathers."""

import torch
import torch.nn.functional as F


def channel_softmax(x):
    return x.softmax(1)


def group_norm(x, weight, bias):
    return F.silu(F.group_norm(x, 32, weight, bias))


def batch_statistics(x):
    return torch.var_mean(x, dim=(0, 2, 3))


def max_pool(x):
    return F.max_pool2d(x, 3, stride=2, padding=1)


def average_pool(x):
    return F.avg_pool2d(x, 2)


def blur(x, taps):
    return F.conv2d(x[:, None], taps[None, None], padding=1)[:, 0]


def upsample(x):
    return F.interpolate(x, scale_factor=2.0, mode="nearest")


def pairwise_distances(a, b):
    return (a[:, None] - b[None]).square().sum(-1).sqrt()


def unit_vectors(points):
    return F.normalize(points, dim=-1)


def causal_softmax(scores, scale=0.125):
    rows = torch.arange(scores.shape[-2], device=scores.device)
    columns = torch.arange(scores.shape[-1], device=scores.device)
    return (scores * scale).masked_fill(columns > rows[:, None], float("-inf")).softmax(-1)


def embed(table, positions, tokens):
    return F.layer_norm(F.embedding(tokens, table) + positions, table.shape[-1:])


def interleaved_rope(x, cos, sin):
    even, odd = x[..., 0::2], x[..., 1::2]
    cos, sin = cos[:, None], sin[:, None]
    return torch.stack((even * cos - odd * sin, even * sin + odd * cos), dim=-1).flatten(-2)


def standardize_columns(x):
    return (x - x.mean(0)) / (x.std(0) + 1e-5)


def running_totals(x):
    return x.cumsum(0)


def logistic_loss(logits, labels):
    return F.binary_cross_entropy_with_logits(logits, labels)


def haversine(lat1, lon1, lat2, lon2):
    across = torch.sin((lat2 - lat1) / 2) ** 2
    around = torch.cos(lat1) * torch.cos(lat2) * torch.sin((lon2 - lon1) / 2) ** 2
    return 2 * 6371 * torch.asin(torch.sqrt(across + around))


def grayscale(pixels):
    rgb = pixels.float()
    return 0.299 * rgb[..., 0] + 0.587 * rgb[..., 1] + 0.114 * rgb[..., 2]


def dequantize(codes, scales):
    return (codes.float() * scales[..., None]).flatten(-2).to(torch.bfloat16)


def quantize_groups(x):
    groups = x.unflatten(-1, (-1, 32)).float()
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-8) / 127
    return (groups / scales).round().to(torch.int8).flatten(-2), scales[..., 0]


def normalized_rope(x, weight, cos, sin):
    x = F.rms_norm(x, x.shape[-1:], weight, 1e-6)
    left, right = x.chunk(2, -1)
    return x * cos[:, None] + torch.cat((-right, left), -1) * sin[:, None]


def window_softmax(scores, bias):
    return (scores + bias).softmax(-1)


def gravity(places, masses):
    apart = places - places[:, None]
    pull = masses * (apart.square().sum(-1) + 1e-3) ** -1.5
    return (apart * pull[..., None]).sum(1)


def nearest_centre(points, centres):
    return (points[:, None] - centres).square().sum(-1).argmin(1)


def enlarge(x):
    return F.interpolate(x, scale_factor=2.0, mode="bilinear")


def thumbnail(x):
    return F.adaptive_avg_pool2d(x, 7)


def narrow_layer(x, weight, bias):
    return F.relu(F.linear(x, weight, bias))


def coarse_peaks(x):
    return F.adaptive_max_pool2d(x, 6)


def mirrored_border(x):
    return F.pad(x, (1, 1, 1, 1), "reflect")


def wrapped_border(x):
    return F.pad(x, (2, 2, 2, 2), "circular")


def shifted_windows(x):
    return x.roll((-3, -3), (1, 2))


def rotated_rows(x):
    return x.roll(5, -1)


def periodic_laplacian(u):
    return u.roll(1, -1) + u.roll(-1, -1) + u.roll(1, -2) + u.roll(-1, -2) - 4 * u


def crossed_dots(a, b):
    return (a * b.T).sum(1)


def differences(x):
    return x[:, 1:] - x[:, :-1]


def unlabelled_softmax(table):
    return table[:, 1:].softmax(-1)


def shrink(x):
    return F.interpolate(x, (224, 224), mode="bilinear", antialias=True)


def depthwise(x, weight, bias):
    return F.conv2d(x, weight, bias, padding=1, groups=x.shape[1]).relu()


def wide_depthwise(x, weight):
    return F.conv2d(x, weight, padding=3, groups=x.shape[1])


def strided_depthwise(x, weight):
    return F.conv2d(x, weight, stride=2, padding=1, groups=x.shape[1])
