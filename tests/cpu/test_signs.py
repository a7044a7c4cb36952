"""A sign that is copied under a mask, which AVX-512 can do in one instruction."""

import torch
import torch.nn.functional as F

from tests.cpu.tiers import RUNNABLE
from tests.harness import build, op


def test_a_copied_sign_survives_a_where():
    tier = [x for x in ("baseline", "avx2", "avx512") if x in RUNNABLE][-1]
    elu = build({"elu": op(lambda x: F.elu(x), {"x": "bfloat16[N]"})}, cpu=(tier,)).module.elu
    for size in (5, 20, 32, 100):
        x = torch.randn(size).bfloat16()
        torch.testing.assert_close(elu(x), F.elu(x))
