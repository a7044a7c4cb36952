"""The ops that the runtime's tests call, in one package."""

import functools
import os
import subprocess
import sys
import textwrap

import torch

from tests.harness import build, op

TABLE = torch.arange(6.0).reshape(2, 3)


def add(x, y, alpha=1.0):
    """Adds `alpha` times y to x."""
    return x + alpha * y


def same(x):
    return x.clone()


def scale(x, factor):
    return x * factor


def row_sum(x):
    return x.sum(-1)


def total(x):
    return x.sum()


def peak(x):
    return x.amax(-1), x.argmax(-1)


def transposed(x):
    return x.T + 1


def bump(x, y):
    x.add_(y)


def take(x, index):
    return x[index]


def quotient(x, by):
    return x // by


def tall(x):
    return x.unsqueeze(-1) * 2


def outer_norm(x):
    """Needs a temporary, since every element depends on whole rows and columns."""
    return x / x.sum(0, keepdim=True) - x.sum(1, keepdim=True)


def masked(x, mask, bias=None, shift=None, negate=False):
    y = x * mask + (0 if bias is None else bias) + (0 if shift is None else shift)
    return -y if negate else y


def ramp(width, start):
    return torch.arange(width) + start


def heads(x, weight):
    return (x.reshape(x.shape[0], -1, weight.shape[0]) * weight).sum(-1)


def halves(x):
    return x[1:-1, ::2] - x[1:-1, 1::2]


def activate(x, kind="relu", dims=(0,)):
    return (x.relu() if kind == "relu" else x.neg()).sum(dims)


def branch(x):
    return x[:2] * 1 if x.shape[0] > 4 else x + 1


def lookup(x):
    return x + TABLE


def widen(x):
    return x.float()


def narrow(x):
    return x.to(torch.float8_e4m3fn), x.to(torch.uint16), x.to(torch.bfloat16)


def ones():
    return (torch.ones(2),)


def padded(x, before=None, fill=0, *, after):
    return torch.nn.functional.pad(x, (0, after), value=float(fill)) + (
        0 if before is None else before
    )


def awkward(int, größe, const, *, default=float("inf")):  # fmt: skip
    r'''Ends a comment */ and a """string""", has a \ and ??/ and is café.'''
    return (int + größe * const).clamp(max=default)


FLOATS = {"T": ["float32", "float64", "bfloat16"]}
BY_ITEMSIZE = {"T": ["uint8", "int16", "float32", "int64"]}
STORED = {"T": ["uint16", "uint32", "float8_e4m3fn", "float8_e5m2", "float16", "bool"]}

OPS = {
    "add": op(add, {"x": "T[..., D]", "y": "T[..., D]", "alpha": "float"}, dtypes=FLOATS),
    "same": op(same, {"x": "T[..., D]"}, dtypes=BY_ITEMSIZE),
    "scale": op(scale, {"x": "float32[N]", "factor": "float32[]"}),
    "row_sum": op(row_sum, {"x": "float32[..., D]"}),
    "total": op(total, {"x": "T[N]"}, dtypes={"T": ["uint8", "float32"]}),
    "peak": op(peak, {"x": "float32[M, N]"}),
    "transposed": op(transposed, {"x": "float32[M, N]"}),
    "bump": op(bump, {"x": "uint8[...]!", "y": "uint8[...]"}),
    "take": op(take, {"x": "float32[N]", "index": "int64[M]"}),
    "quotient": op(quotient, {"x": "int32[N]", "by": "int"}),
    "tall": op(tall, {"x": "float32[..., D]"}),
    "outer_norm": op(outer_norm, {"x": "float32[M, N]"}),
    "masked": op(
        masked,
        {
            "x": "float32[B, S]",
            "mask": "float32[B|1, S|1]",
            "bias": "float32[S]?",
            "shift": "float?",
            "negate": "bool",
        },
    ),
    "ramp": op(ramp, {"width": "int=W", "start": "int"}),
    "heads": op(heads, {"x": "float32[M, H*D]", "weight": "float32[D]"}, require=["D >= 1"]),
    "halves": op(halves, {"x": "float32[M+2, 2*K]"}, require=["K <= 100", "M % 2 == 0"]),
    "activate": op(
        activate, {"x": "float32[M, N]"}, constants={"kind": ["relu", "neg"], "dims": [[0], [1]]}
    ),
    "branch": op(branch, {"x": "float32[N]"}),
    "lookup": op(lookup, {"x": "float32[2, 3]"}),
    "widen": op(widen, {"x": "T[N]"}, dtypes=STORED),
    "narrow": op(narrow, {"x": "float32[N]"}),
    "ones": op(ones, {}),
    "padded": op(
        padded,
        {"x": "float32[N]", "before": "int?", "after": "int=A"},
        constants={"fill": [0, 0.5, "-inf"]},
    ),
    "awkward": op(
        awkward, {"int": "float32[I]", "größe": "float32[I]", "const": "float", "default": "float"}
    ),
}


@functools.cache
def built():
    return build(OPS, name="calls")


def only(*names):
    return {name: OPS[name] for name in names}


def run_python(code, *packages, python=(sys.executable,), **environment):
    """What the code prints in a new process, which can import the packages."""
    path = os.pathsep.join(str(package.folder.parent) for package in packages or [built()])
    ours = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    done = subprocess.run(
        [*python, "-c", textwrap.dedent(code)],
        env={**ours, "AOT_CPU": "", "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", **environment},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
