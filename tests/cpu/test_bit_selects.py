"""A choice of bits under a mask, which AVX-512 can do in one instruction."""

import torch
import torch.nn.functional as F

from tests.cpu.tiers import RUNNABLE
from tests.harness import build, op


def signs(x, y):
    return F.elu(x), torch.where(x > y + 1, x, y.copysign(x)), torch.where(y > 1, y, y.copysign(x))


def fields(x, y, z):
    masked = (x & ~255) | (y & 255)
    shifted = (y >> 16 << 16) + (z & 65535)
    swapped = ((x ^ z) & 0x0F0F) ^ z
    return tuple(
        torch.where(other % 3 == 0, kept, mixed)
        for other, kept, mixed in ((z, x, masked), (x, z, shifted), (y, x, swapped))
    )


def test_bits_that_are_chosen_under_a_where():
    tier = [x for x in ("baseline", "avx2", "avx512") if x in RUNNABLE][-1]
    ops = {
        "signs": op(signs, dict.fromkeys("xy", "bfloat16[N]")),
        "fields": op(fields, dict.fromkeys("xyz", "int32[N]")),
    }
    module = build(ops, cpu=(tier,)).module
    for size in (5, 20, 32, 100):
        floats = torch.randn(2, size).bfloat16()
        torch.testing.assert_close(module.signs(*floats), signs(*floats))
        integers = torch.randint(-(2**31), 2**31, (3, size), dtype=torch.int32)
        torch.testing.assert_close(module.fields(*integers), fields(*integers))
