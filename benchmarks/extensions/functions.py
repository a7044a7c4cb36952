"""Functions that use what an author can supply: a reduction, a gradient and Triton kernels."""

import math

import torch

import aot


def argmin(x):
    return tuple(x.min(-1))


def own_argmin(x):
    def lesser(p, q):
        first = (p[0] < q[0]) | ((p[0] == q[0]) & (p[1] < q[1]))
        return torch.where(first, p[0], q[0]), torch.where(first, p[1], q[1])

    at = torch.arange(x.shape[-1], device=x.device).expand_as(x)
    return aot.reduce(lesser, (x, at), init=(math.inf, 2**62), dim=-1)


def rms_norm(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def softmax(x):
    return x.softmax(-1)


def linear(x, weight):
    return x @ weight.t()
