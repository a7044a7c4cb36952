"""The lines that random programs are made of.

{a} and {b} are earlier values, {d} a dimension, {n} a small number, {t} a dtype and {h} a 16-bit
float. {big} and {far} are large offsets, {huge} is near the end of an integer's range, {size} is
some size, and {k} and {s} are the run-time `int` and `float`.
"""

import math

import torch
import torch.nn.functional as F

import aot


def whole(x):
    return (x.nan_to_num().clamp(-100, 100) if x.is_floating_point() else x).to(torch.int32)


def as_type(x, dtype):
    return (x if dtype.is_floating_point else whole(x)).to(dtype)


def places(x, into, dim):
    return whole(x).long() % into.shape[dim]


def filters(x, outputs, inputs, *size):
    """A weight of fixed shape, from the first elements of any tensor."""
    count = math.prod((outputs, inputs, *size))
    return F.pad(x.flatten(), (0, count))[:count].reshape(outputs, inputs, *size)


def int8(x):
    return whole(x * 40).to(torch.int8)


_DRAWN = torch.randn(4, 6, 8, generator=torch.Generator().manual_seed(0))
# Captured tensors, of which the last is not contiguous.
W = _DRAWN[0], _DRAWN[1].bfloat16(), int8(_DRAWN[2]), _DRAWN[3].view(8, 6).T
_LEARNED = torch.randn(1 << 16, generator=torch.Generator().manual_seed(1)) / 8


def learned(x, *shape):
    """A captured weight for the layer that takes x."""
    return _LEARNED[: math.prod(shape)].view(shape).to(x.dtype)


def layer(x, outputs, size, stride=1, padding=0, dilation=1, groups=1):
    weight = learned(x, outputs, x.shape[1] // groups, *[size] * (x.ndim - 2))
    convolve = (F.conv1d, F.conv2d, F.conv3d)[x.ndim - 3]
    return convolve(x, weight, learned(x, outputs), stride, padding, dilation, groups)


def repeated(count, step, *state):
    """The last of the state, after a few steps."""
    return aot.loop(count % 5, step, state)[-1]


def running(step, x, dim, reverse):
    """Each slice of the result is `step` of the one before and of x's own."""

    def carry(state, items):
        new = (step(*state, *items).to(x.dtype),)
        return new, new

    return aot.recur(carry, (torch.zeros_like(x.sum(dim), dtype=x.dtype),), (x,), dim, reverse)[1][
        0
    ]


HELPERS = {"aot": aot, "torch": torch, "F": F, "math": math, "W": W}
HELPERS |= {x.__name__: x for x in (repeated, running, learned, layer)}
HELPERS |= {x.__name__: x for x in (whole, as_type, places, filters, int8)}


def _steps(text):
    return [step.strip() for line in text.strip().splitlines() for step in line.split(";")]


POINTWISE = _steps("""
{a} + {b} ; {a} - {b} ; {a} * {b} ; {a} * {n} ; {a} / ({b}.abs() + 1) ; {a}.abs() ; -{a}
{a}.tanh() ; {a}.sigmoid() ; {a}.abs().sqrt() ; {a}.clamp(-2, 2).exp() ; F.gelu({a}) ; {a}.relu()
{a}.maximum({b}) ; {a} > {n} ; torch.where({a} > 1, {a}, {b}) ; {a} & {b} ; {a} >> {n} ; ~{a}
as_type({a}, torch.{t}) ; whole({a}) // (whole({b}) | 1) ; whole({a}) % ({n} + 1)
{a} + torch.arange({a}.shape[-1]) ; {a} * {b}.shape[-1] ; {a}.minimum(-{b}) ; {a} / {b}
{a}.abs().maximum({b}.abs()) ; {a}.log() ; {a}.square() ; {a} * {b} - {a} ; {a}.detach()
""")
LAYOUT = _steps("""
{a}.transpose({d}, -1) ; {a}.movedim(0, -1) ; {a}.flatten() ; {a}.flatten(-2) ; {a}.unsqueeze({d})
{a}.reshape({b}.shape) ; {a}.expand_as({b}) ; {a}.flip({d}) ; {a}.roll({n}, {d}) ; {a}[..., {n}:]
{a}[::2] ; {a}[..., :-1] ; {a}.select({d}, -1) ; {a}.diagonal({n} - 1) ; {a}.tril({n} - 1)
torch.cat(({a}, {b}), {d}) ; torch.stack(({a}, {b}), {d}) ; F.pad({a}, ({n}, 1))
F.pad({a}, (1, {n}), "replicate") ; {a}.unfold({d}, 3, {n} + 1) ; F.pad({a}, ({n}, 2), "reflect")
{a}.repeat_interleave(2, {d}) ; {a}.repeat(1, 1, 2) ; {a}.diff(dim={d})
""")
FOLDS = _steps("""
{a}.sum({d}) ; {a}.sum({d}, True) ; {a}.sum() ; {a}.sum((0, -1)) ; {a}.mean({d}, True)
{a} - {a}.amin({d}, True) ; {a}.any({d}) ; {a}.var({d}, correction=0) ; {a}.softmax({d})
{a}.logsumexp({d}) ; {a}.cumsum({d}) ; {a}.cummax({d})[0] ; {a}.argmax({d}) ; {a} @ {b}
F.layer_norm({a}, {a}.shape[-1:], eps=0.1) ; F.max_pool1d({a}, 3, 2, 1) ; F.avg_pool2d({a}, 2)
{a}.amax({d}) ; {a}.min({d})[1]
""")
INDEXING = _steps("""
{a}[places({b}, {a}, 0)] ; {a}.index_select({d}, places({b}, {a}, {d}).flatten())
{a}.gather({d}, places({b}, {a}, {d})) ; {a}.scatter_reduce({d}, places({a}, {a}, {d}), {b}, "amax")
whole({a}).scatter_add({d}, places({a}, {a}, {d}), whole({b}))
""")
WRITES = _steps("""
{a}.add_({b}.clone()) ; {a}[::2].mul_({n}) ; {a}.copy_({a}.flip({d}))
{a}.masked_fill_({b} > 1, {n}) ; {a}[..., 1:].copy_({a}[..., :-1].clone())
{a}.select({d}, 0).fill_({n}) ; {a}.clone() ; {a}.copy_({b}.clone()) ; {a}.diagonal({n} - 1).add_(1)
{a}.select({d}, -1).copy_({a}.sum({d})) ; {a}.index_fill_({d}, places({b}, {a}, {d}).flatten(), {n})
{a}.scatter_reduce_({d}, places({a}, {a}, {d}), {b}.clone(), "amin")
""")
# These read the rank, or reach into a `...`.
RANKS = _steps("""
{a} * {a}.ndim ; {a} + 1 if {a}.ndim < {n} + 3 else -{a} ; {a} * {a}.shape[0] ; {a} + {a}.numel()
{a}.sum(0) ; {a}.sum(tuple(range({a}.ndim - 1))) ; {a}.reshape(-1, {a}.shape[-1]) ; {a}[0]
{a}.flatten(0, -2).cumsum(0).view({a}.shape) ; {a}.reshape(*{a}.shape[:-1], -1, 1) ; {a}.squeeze(0)
{a}.flip(-2) ; {a}.tril({n}) ; {a}[..., {n}:, :] ; {a}.transpose(-1, -2) ; {a}.transpose(0, -1)
{a}.movedim(-1, 0) ; {a}.softmax(-2) ; {a} * {a}.shape[-2] ; {a}.cumsum({a}.ndim - 1) ; {a}[None]
{a}.new_ones({a}.shape[:-1]) ; {a} * len({a}.shape) ; {a}.roll(1) ; {a}.mean(-3, True)
{a}[..., {big}:, :].zero_() ; {a}.triu({big}) ; {a}[..., :{big}, :] ; {a}[{big}:].add_(1)
""")
OFFSETS = _steps("""
{a}[..., {big}:] ; {a}[{big}:] ; {a}[..., :-{big}] ; {a}[..., -{big}:] ; {a}[..., {big}:{far}]
{a}[..., ::{big}] ; {a}.roll({big}, {d}) ; {a}.tril({big}) ; {a}.triu(-{big}) ; {a}.diagonal({big})
{a}.select({d}, {big}) ; {a}.narrow({d}, {big}, {n}) ; F.pad({a}, (-{big}, {n})) ; {a}.tril({huge})
F.pad({a}, ({big}, 0)) ; {a}[..., {big}:].add_(1) ; {a}[:{big}].zero_() ; {a}[..., :{huge}]
{a}[..., {big}:] - {a}[..., :-{big}] ; {a} * 2 if {size} > {big} else {a} ; {a}.triu(-{huge})
{a}.unfold(-1, {big}, {far}).sum(-1) ; {a}.chunk(2, {d})[0] ; {a}.roll({huge}, {d})
{a} * (torch.arange({a}.shape[-1]) >= {big}) ; {a}[..., ::{huge}] ; {a}[..., -{huge}:]
""")
GATES = _steps("""
{a}.unflatten(-1, (2, -1))[..., 0, :].sigmoid() * {a}.unflatten(-1, (2, -1))[..., 1, :]
{a}.unflatten(-1, (3, -1))[..., 2, :] - {a}.unflatten(-1, (3, -1))[..., 0, :] ; F.glu({a}, {d})
{a}.unflatten(-1, (2, -1))[..., 1, :].add_(1) ; {a}.unflatten(-1, (2, -1)).sum(-2) ; {a} + {b}
{a}.unflatten(-1, (-1, 2))[..., 1] ; {a}.chunk(2, -1)[0] * {a}.chunk(2, -1)[-1]
""")
# With no clone, so eager may read what it has written.
OVERLAPS = _steps("""
{a}[..., {big}:].add_({a}[..., :-{big}]) ; {a}[..., :-{big}].copy_({a}[..., {big}:])
{a}[{big}:, {far}:].add_({a}[:-{big}, :-{far}]) ; {a}[..., :{big}].copy_({a}[..., -{big}:])
{a}[..., 1:].add_({a}[..., :-1]) ; {a}[..., :-1].sub_({a}[..., 1:]) ; {a}.add_({b}) ; {a}.mul_({a})
{a}.sub_({a}.select({d}, 0).unsqueeze({d})) ; {a}[..., 1::2].copy_({a}[..., :-1:2])
{a}.select({d}, 0).add_({a}.select({d}, -1)) ; {a}.select({d}, {k}).copy_({a}.select({d}, 0))
{a}[..., :{big}].add_({a}[..., {big}:2 * {big}]) ; {a}.copy_({b}) ; torch.add({a}, {b}, out={a})
{a}[:, 0].copy_({a}[0, :1]) ; {a}[..., {k}:].add_({a}[..., -1:]) ; {a}[:2, :2].add_({a}[:2, :2].mT)
""")
NUMBERS = _steps("""
{a} * {k} ; {a} + {k} ** 3 / 7 ; {a} * (1 - {k} ** 2 / ({size} ** 3 + 1)) ; {a} + {k} // 3
{a} + {k} % ({size} + 1) ; {a} + {size} // -2 ; {a} + {k} % -5 ; {a} * round({size} / 2)
{a} + round({size}, -1) ; {a} * math.sqrt({size}) ; {a} * min({size}, {k}) ; {a} + abs({k})
{a} * (6 / ({size} * ({size} ** 4 + 1) + 1)) ; {a} + ({k} << {n}) ; {a} + ({k} >> 1) ; {a} * {s}
{a} + ({size} & 3) ; {a} + math.ceil({size} / 3) ; {a} + math.floor({k} * 0.3) ; {a} > {k}
{a} * ({k} * {k} * {k} > {size}) ; {a} if {k} % 2 else -{a} ; {a} > {s}
{a}[..., {k}:] ; {a}[..., :{k}] ; {a}.roll({k}, {d}) ; {a}.tril({k}) ; {a}.clamp(max={k})
{a}[..., : {size} // 2] ; F.pad({a}, (0, -{size} % 4)) ; {a}.add({b}, alpha={s}) ; {a} / {size}
{a} * ({s} / ({size} + 1)) ; {a}.masked_fill({b} > 0, {k}) ; {a} - {s} * {k} ; {a} + {k} * {size}
{a} + torch.arange({a}.shape[-1]) * {k} ; {a} * {size} ** -0.5 ; {a} + {huge} // ({size} + 1)
""")
STATISTICS = _steps("""
{a}.var({d}) ; {a}.std({d}, keepdim=True) ; {a} - {a}.mean({d}, True) ; {a}.prod({d}) ; {a}.std()
({a} - {a}.mean({d}, True)) / ({a}.std({d}, keepdim=True) + 1e-8) ; {a}.cumprod({d}) ; {a}.prod()
F.layer_norm({a}, {a}.shape[-1:]) ; F.rms_norm({a}, {a}.shape[-1:]) ; {a}.norm(dim={d})
F.normalize({a}, dim={d}) ; torch.var_mean({a}, {d})[0] ; {a}.log_softmax({d}) ; {a}.nanmean({d})
{a}.logcumsumexp({d}) ; F.cosine_similarity({a}, {b}, {d}) ; (1 + {a} / 1024).cumprod({d})
F.group_norm({a}, 1) ; F.batch_norm({a}, None, None, training=True) ; {a} @ {b}.mT
({a} * {b}).sum({d}) ; {a}.square().mean({d}).sqrt()
""")
ROUNDINGS = _steps("""
{a}.to(torch.{h}) ; {a}.float() ; ({a} + {b}) - {a} ; {b} - (({a} + {b}).to(torch.{h}) - {a})
{a}.to(torch.{h}).float() - {a} ; ({a} * {b}).floor() ; {a} * 0.1 == {b} ; ({a} + 0.1).round()
({a} / 3).argmax({d}) ; {a} - 0.1 ; ({a} * 3).sign() ; {a}.clone().add_({b}) - {a} ; {a} * 7 % 2
{a}.clone().view(-1).mul_(1.01).view({a}.shape) - {a} ; ({a} * {a}).to(torch.{h}).view(torch.int16)
""")
# Eager raises at some sizes or values.
ERRORS = _steps("""
whole({a}) // whole({b}) ; whole({a}) % whole({b}) ; {a}.select({d}, {k}) ; {a}[..., {n} + 2]
{a}[..., whole({b}).long()] ; {a}.gather({d}, whole({a}).long().abs()) ; {a}.narrow({d}, {k}, 2)
{a}.index_select({d}, whole({b}).long().flatten()) ; {a}.reshape(-1, {size}) ; whole({a}) // {k}
{a}[..., :4] + {b}[..., :4] ; {a}.unflatten(-1, (-1, 7)) ; {a}.amax({d}) ; {a} + 12 // {k}
{a} * (1 / ({size} - 2)) ; whole({a}) ** ({k} % 5 - 1) ; F.one_hot(whole({a}).long(), 4)
""")
PRODUCTS = _steps("""
{a} @ {b} ; {a} @ {b}.mT ; {a}.mT @ {b} ; {a}.mT @ {a} ; F.linear({a}, {b}, {b}[:, 0]).relu()
({a} @ {b}.mT).amax(-1) ; ({a} @ {b}).logsumexp(-1) ; F.silu({a} @ {b}.mT) * ({a} @ {b}.abs().mT)
F.rms_norm({a}, {a}.shape[-1:], eps=0.1) @ {b}.mT ; ({a} @ {b}.mT).argmin(-1) ; {a}.tril() @ {b}
torch.einsum("bij,bkj->ik", {a}, {a}) ; torch.einsum("ijb,kjb->bik", {a}, {b}) ; {a}[::2] @ {b}
({a}[..., None, :] * {b}).sum(-1) ; torch.cdist({a}, {b}, 1) ; torch._int_mm(int8({a}), int8({b}))
torch.cdist({a}, {b}, 2, "donot_use_mm_for_euclid_dist") ; torch._int_mm(int8({a}), int8({b}).T)
F.layer_norm({a} @ {b}.mT @ {b} + {a}, {a}.shape[-1:], eps=0.1) ; {a} @ {b}.flip(-1).mT
{a} @ ((int8({b}) & 15) - 8).to({a}.dtype).mT ; torch.cat(({a}, {a}.abs()), -2) @ {b}
""")
CONVOLUTIONS = _steps("""
F.conv1d({a}, {b}[..., :3], padding={n}) ; F.conv1d({a}, {a}[..., :2], None, {n} + 1, 1, 2).relu()
F.conv2d({a}[None], {b}[None, :, :3, :2], padding={n}) ; F.conv1d({a}, {b}[..., :1])
F.conv2d({a}[:, None], filters({b}, 7, 1, 3, 3), None, {n} + 1, 1) ; F.conv1d({a}, {b}, padding=2)
F.conv2d({a}, filters({b}, 17, 4, 3, 3), padding="same") ; F.conv2d({a}, filters({b}, 4, 4, 1, 1))
F.conv2d({a}, filters({b}, 4, 1, 3, 5), None, 1, {n}, 1, 4) ; F.conv_transpose1d({a}.mT, {a}[:1].mT)
F.conv2d({a}, filters({b}, 6, 2, 2, 3), None, (1, 2), ({n}, 1), (2, 1), 2)
F.conv3d({a}[:, None], filters({b}, 3, 1, 2, 3, 3), None, 1, 1) ; F.max_pool2d({a}.relu(), 3, 2, 1)
F.conv_transpose2d({a}, filters({b}, 4, 4, 3, 3), None, {n} + 1, 1, {n})
F.conv_transpose2d({a}, filters({b}, 4, 2, 4, 2), None, 2, (1, 0), 0, 2, (1, {n} + 1))
F.conv_transpose1d({a}, {a}.transpose(0, 1)[..., :3], None, 2, {n})
F.conv2d(filters({a}, 2, 25, 21, 22), filters({b}, 41, 25, 3, 3), None, 1, {n})
""")
LAYERS = _steps("""
layer({a}, 16, 3, 1, 1).relu() ; layer({a}, 32, 3, {n} + 1, {n}) ; layer({a}, 30, 3, 1, 2, {n} + 1)
layer(layer({a}, 48, 2, 2, 1).tanh(), 16, 3, 1, {n}) ; layer(layer({a}, 32, 1), 32, 3, 2, 1)
layer(F.pad({a}, (1, {n}), value=0.5), 16, 3) ; layer({a}.flatten(2), 16, 5, {n} + 1, 4)
layer({a}[..., None, :], 16, 2, 2, 1) ; layer(F.pad({a}, (1, 1, 1, 1), "replicate"), 16, 3)
layer({a}, {a}.shape[1], 3, 1, 1, 1, {a}.shape[1]) ; layer({a}, {a}.shape[1], 3, 1, 1) + {a}
F.max_pool2d({a}, 3, 2, 1) ; F.avg_pool2d({a}, 2) ; {a} * {a}.mean((2, 3), True).sigmoid()
{a} * learned({a}, {a}.shape[1], 1, 1) ; F.interpolate({a}, scale_factor=2)
torch.cat(({a}, {b}), 1) ; layer(layer(layer({a}, 16, 3, 1, 1), 16, 3, 1, 1, 1, 16), 32, 1)
""")
ATTENTION = _steps("""
F.scaled_dot_product_attention({a}, {b}, {b}) ; ({a} @ {b}.mT).softmax(-1) @ {b}
F.scaled_dot_product_attention({a}, {b}, {b}.flip(-1), is_causal=True)
F.scaled_dot_product_attention({a}, {b}, {b}, {a}[..., :1] > {b}[..., :1].mT)
F.scaled_dot_product_attention({a}, {b}, {b}, {b}[..., :1].mT, scale=0.5)
F.scaled_dot_product_attention({a}, {b}[:, :2], {b}[:, 2:], enable_gqa=True)
F.scaled_dot_product_attention({a}[..., :1, :], {b}, {b}[..., :3])
F.scaled_dot_product_attention({a}, {b}, {b}, torch.arange({b}.size(2)) < {b}.argmax())
({a} @ {b}.mT).tanh().masked_fill({b}[..., :1].mT > {n}, -9).softmax(-1) @ {b}
({a} @ {a}.mT + torch.full_like({a} @ {a}.mT, -math.inf).triu({n} * 9 + 1)).softmax(-1) @ {a}
""")
# The lines that read `W` alone give values that later lines go on from, at no call's cost.
WEIGHTS = _steps("""
W[{n}].clone() ; W[{n}] * W[0] ; W[{n}].float().softmax({d}) ; W[0] @ W[3].mT ; W[{n}].mT + 1
(W[0] / W[0].abs().amax({d}, True).to(torch.{h}) * 7).round().to(torch.int8) ; W[{n}].cumsum({d})
torch.cat((W[0], W[3]), {d}) ; (W[2] & 15) * W[1][:, :1] ; F.pad(W[{n}], (1, {n}))
W[0].index_copy(0, torch.tensor([4, 1]), W[3][:2]) ; W[0][W[2].long() % 6] ; W[{n}].sort({d})[0]
filters({b}, 6, 8) * {a} ; filters({a}, 3, 8).float() @ (W[{n}] + 1).float().mT ; {a} + {b}.amax()
{a}[places({b}, {a}, 0)] ; filters({b}, 6, 8) + W[{n}].abs().sqrt() ; {a}.clone().add_({b}.sum())
F.linear({a}.float().sum(-1, True).expand(*{a}.shape[:-1], 8), W[3] * W[0].sigmoid(), W[0][:, 1])
F.linear(filters({a}, {n} * 4 + 1, 12).float(), filters(W[0].repeat(4, 7) + W[3].sum(), 110, 12))
""")
SORTING = _steps("""
{a}.sort({d}).values ; {a}.sort(dim={d}, stable=True, descending=True)[1] ; {a}.argsort({d})
{a}.topk({n}, {d}).values ; {a}.topk({k}, {d}, False).indices ; {a}.flatten().topk({n} + 1).indices
{a}.kthvalue({n} + 1, {d})[0] ; {a}.kthvalue({k}, {d}, True)[1] ; {a}.median({d})[0] ; {a}.median()
{a}.median({d}, True)[1] ; {a}.nanmedian({d})[0] ; {a}.nanmedian({d})[1] ; {a}.quantile(0.3, {d})
{a}.nanquantile({s}, {d}, True, interpolation="nearest") ; {a}.unfold({d}, 5, 1).median(-1)[0]
{a}.gather({d}, {a}.argsort({d})) ; {a} - {a}.sort({d}).values ; {a}[..., :4].sort(-1).values
""")
DRAWS = _steps("""
{a} + torch.rand_like({a}) ; {a} * torch.randn({a}.shape[-1:]) ; F.dropout({a}, 0.3)
{a} + torch.randint({n} + 2, {a}.shape) ; {a} * torch.bernoulli({b}.detach().nan_to_num().sigmoid())
{a} + torch.empty_like({a}).exponential_() ; {a}[..., torch.randperm({a}.shape[-1])]
{a} + torch.zeros({a}.shape).mT.uniform_(-1, 2).mT
""")
COUNTS = _steps("""
{a}[{a} > 0] ; {a}[{b} > 0] ; {a}.masked_select({b} < 2) ; {a}.nonzero() ; {a}[..., {b} > 0]
torch.where({a} > 0)[-1] ; whole({a}).unique() ; whole({a}).unique(return_inverse=True)[1]
whole({a}).unique_consecutive(return_counts=True)[1] ; (whole({a}).flatten() % 99).bincount()
{a}.flatten().repeat_interleave(whole({a}).flatten().long() % 3) ; {a}[{a} > 0].sum()
{a}.nan_to_num().histc(5, -2, 2) ; {a}[{a} > 0].sort().values ; {a}[{a}.flatten(1).amax(1) > 0]
{a}.masked_scatter({a} > 0, {a}.flip({d})) ; torch.cat(({a}[{a} > 0], {a}.flatten()))
""")
WINDOWS = _steps("""
{a}.unfold({d}, {big}, 1).sum(-1) ; {a}.unfold({d}, {big}, {n} + 1).amax(-1)
{a}.unfold({d}, {big}, 2).mean(-1) ; {a}.unfold(-1, {size} // 2, 1).amin(-1)
F.avg_pool1d({a}, {big}, 1, {big} // 2) ; F.max_pool1d({a}, {big}, 1, {n})
({a} > 2).unfold({d}, {big}, 1).any(-1) ; {a}.unfold(-1, {big}, 1).argmax(-1)
{a}.float().unfold(-1, {size} // 2, 1).var(-1) ; {a}.unfold(-1, {big}, 1).abs().sum(-1)
torch.segment_reduce({a}.float().flatten(), "sum", offsets=torch.arange(4) * {a}.numel() // 3)
""")
LOOPS = _steps("""
repeated({k}, lambda i, x: (x + i,), {a}) ; repeated({size}, lambda i, x, y: (y, x), {a}, -{a})
repeated({k}, lambda i, x: (x.roll(1, {d}),), {a}) ; repeated({k}, lambda i, x: (x * {b},), {a})
repeated({size}, lambda i, x: (x.maximum({b}.select({d}, i % 2).unsqueeze({d})),), {a})
repeated({k}, lambda i, x: (x - x.amax({d}, True),), {a}) ; repeated(3, lambda i, x: (x.mT,), {a})
repeated({k}, lambda i, x: (x.select_scatter(x.select({d}, -i), {d}, i),), {a})
repeated({k}, lambda i, x, y: (x + 1, y + x), {b}.sum(), {a})
repeated({k}, lambda i, x: (repeated(i, lambda j, y: (y + j,), x),), {a})
repeated({k}, lambda i, x: (running(torch.maximum, x, {d}, True) - 1,), {a})
repeated({k}, lambda i, x: (x.index_fill(0, places(torch.tensor([i]), x, 0), 1).cumsum({d}),), {a})
running(torch.add, whole({a}), {d}, False) ; running(torch.minimum, {a}, {d}, True)
running(lambda s, x: s / 2 + x, {a}.float(), {d}, {n} > 1) ; running(torch.ne, {a}, {d}, False)
running(lambda s, x: s.flip(-1).maximum(x), {a}, {d}, {n} > 1) * {b}
aot.recur(lambda s, x: ((s[0] * 3 + x[0],), ()), (whole({a}).amax({d}),), (whole({a}),), {d})[0][0]
aot.iterate(lambda x: (x / 2,), ({a},), until=lambda x: x.abs() < {b}.abs(), limit={k} % 9)[0]
aot.iterate(lambda x: (90 // x,), (whole({a}),), until=lambda x: x < 1, limit={n})[0]
aot.iterate(lambda x: ((90 // x[..., None])[..., 0],), (whole({a}),), lambda x: x < 1, {n})[0]
aot.iterate(lambda x: (x.flip({d}) - 1,), ({a},), until=lambda x: x.amax({d}, True) < 0, limit=4)[0]
aot.loop({k} % 5, lambda i, old, x: (x, x.roll(1, {d}) - old), (whole({a}), whole({a}) + 1))[0]
running(torch.maximum, running(torch.minimum, {a}, {d}, False).abs(), {d}, True)
aot.loop({k} % 4, lambda i, x: (x - x[x > i][::2].sum() % 5,), (whole({a}).long(),))[0]
torch.while_loop(lambda x: (x > 1).any(), lambda x: (x >> 1,), (whole({a}),))[0]
torch.cond(({b} > 1).any(), lambda x: x + 1, lambda x: x * 2, ({a},))
torch.cond(({b} > 0).all(), lambda x: x.cummax({d})[0], lambda x: x - x.amin(), ({a},))
""")
