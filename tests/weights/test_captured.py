"""Captured tensors: the data file, and the constants that are derived from them."""

import shutil

import pytest
import torch
import torch.nn.functional as F

from aot.driver.verify import import_package
from aot.ir.derived import Derived
from tests.harness import build, op

GENERATOR = torch.Generator().manual_seed(0)
LARGE = torch.randn(384, 256, generator=GENERATOR)
SMALL = torch.randn(2, 64, 4, generator=GENERATOR)
NORMS = [torch.nn.BatchNorm1d(40).eval() for _ in range(3)]
for norm in NORMS:
    norm.running_var.uniform_(0.5, 2, generator=GENERATOR)


def quantized(x):
    groups = LARGE.view(384, 8, 32)
    scale = groups.abs().amax(-1, keepdim=True).half() / 7
    codes = ((groups / scale).round() + 8).to(torch.uint8)
    packed = codes[..., :16] | codes[..., 16:] << 4
    weight = (torch.cat([packed & 15, packed >> 4], -1).float() - 8) * scale
    return F.linear(x, weight.view(384, 256))


def normalized(x):
    for norm in NORMS:
        x = norm(x).tanh()
    return x


OPS = {
    "look_up": op(lambda i: LARGE[i], {"i": "int64[N]"}, samples={"i": [0, 384]}),
    "shifted": op(lambda x: x + LARGE[5], {"x": "T[256]"}, dtypes={"T": ["float32", "float64"]}),
    "quantized": op(quantized, {"x": "float32[N, 256]"}),
    "normalized": op(normalized, {"x": "float32[N, 40]"}),
    "low_rank": op(lambda x: x * (SMALL[0] @ SMALL[1].T), {"x": "float32[64, 64]"}),
    "whole": op(lambda: SMALL.exp(), {}),
    "empty": op(lambda x: torch.cat([x, SMALL[0, :0, 0], torch.tensor([])]), {"x": "float32[N]"}),
}


@pytest.fixture(scope="module")
def built():
    return build(OPS, verify=True, jobs=1)


def constants_of(built, name):
    (unit,) = built.ops[name].variants[0].units.values()
    return unit.constants


def test_a_tensor_is_stored_once_and_not_in_the_library(built):
    data = built.library.with_suffix(".weights").read_bytes()
    row = LARGE[0].numpy().tobytes()
    assert data.count(row) == 1 and len(data) < 1.05 * LARGE.nbytes
    assert row not in built.library.read_bytes()


def test_quantizing_is_done_once_and_dequantizing_at_each_call(built):
    constants = constants_of(built, "quantized")
    assert all(isinstance(x, Derived) for x in constants)
    sizes = [x.dtype.itemsize * torch.Size(n.constant for n in x.shape).numel() for x in constants]
    assert sum(sizes) <= LARGE.numel() * (1 / 2 + 2 / 32)


def test_equal_layers_share_a_recipe(built):
    derived = [x for x in constants_of(built, "normalized") if isinstance(x, Derived)]
    assert len(derived) == 3 and len({x.recipe for x in derived}) == 1


def test_code_does_not_depend_on_the_values():
    def library(table):
        ops = {"f": op(lambda x: x * table.exp(), {"x": "float32[2, 64, 4]"})}
        return build(ops).ops["f"].variants[0].units

    assert library(SMALL) == library(SMALL + 1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: None, "No such file"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"", "not a file of aotwheel's"),
        (lambda data: data[:16] + b"\x09" + data[17:], "another version"),
        (lambda data: data[:40] + bytes(8) + data[48:], "another build"),
    ],
)
def test_a_damaged_data_file_is_an_error(built, tmp_path, spoil, message):
    folder = shutil.copytree(built.folder, tmp_path / "copy")
    (file,) = folder.glob("lib/*.weights")
    data = spoil(file.read_bytes())
    file.unlink() if data is None else file.write_bytes(data)
    with pytest.raises(RuntimeError, match=f"{file.name}: .*{message}"):
        import_package(folder).look_up(torch.tensor([383]))
