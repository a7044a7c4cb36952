"""Built ops whose results have shapes that depend on data, from Python and from C."""

import importlib
import subprocess

import numpy as np
import pytest
import torch

from tests.conformance.judge import best_tier
from tests.counted.programs import OPS
from tests.cpu.tiers import RUNNABLE
from tests.harness import build, op

_CALLER = """
#include <stdio.h>
#include "sized.h"

int main(void) {
  float x[] = {1, -2, -3, -4, 5, 0}, rows[6];
  int64_t labels[] = {4, 1, 1}, bins[9], shape[] = {3, 2}, three = 3, found[2];
  DLTensor in = {x, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape}, out = {.shape = found};
  if (sized_rows_plan(&in, &out, NULL)) return 1;
  printf("%ld ", found[0]);
  out.data = rows;
  if (sized_rows(&in, &out, NULL)) return 2;
  printf("%ld %ld ", found[0], found[1]);

  DLTensor given = {labels, {kDLCPU, 0}, 1, {kDLInt, 64, 1}, &three};
  for (int capacity = 4; capacity < 10; capacity += 5) {
    DLTensor counts = {.shape = found};
    if (sized_counts_plan(&given, capacity, &counts, NULL)) return 3;
    counts.data = bins;
    if (sized_counts(&given, capacity, &counts, NULL)) printf("%s; ", sized_last_error());
  }
  printf("%ld %ld", found[0], bins[1]);
}
"""


@pytest.fixture(scope="module")
def built():
    names = ["picked", "places", "rows", "largest", "counts", "repeated"]
    return build({name: OPS[name] for name in names}, cpu=[best_tier()], name="sized")


@pytest.mark.slow
def test_the_build_s_check_passes_every_op_on_every_schedule():
    assert build(OPS, cpu=[best_tier()], verify=True).ops.keys() == OPS.keys()


def test_arrays_of_each_kind_come_back_contiguous_and_hold_little_else(built):
    x = np.arange(-1000, 8, dtype=np.float32).reshape(-1, 2)
    for given in (x, torch.from_numpy(x)):
        places = built.module.places(given)
        assert type(places) is type(given)
        np.testing.assert_array_equal(places, np.argwhere(x > 0.5))
    assert places.is_contiguous() and places.untyped_storage().nbytes() == places.nbytes


@pytest.mark.parametrize("tier", [x for x in RUNNABLE if x != "portable16"])
def test_kept_elements_of_each_size_lie_side_by_side(tier):
    def kept(x):
        keep = x > 0
        return x[keep], x.double()[keep], x.to(torch.int16)[keep], (x > 9)[keep]

    function = build({"kept": op(kept, {"x": "float32[N]"})}, cpu=[tier]).module.kept
    for length, mean in ((37, 0), (37, 99), (37, -99), (70_001, 0)):
        x = torch.randn(length) * 9 + mean
        torch.testing.assert_close(function(x), kept(x), rtol=0, atol=0)


def test_an_unbounded_size_finds_its_room(built):
    labels = torch.tensor([70000, 2, 2])
    for room in ({}, {"capacity": 0}, {"capacity": 10**5}):
        assert torch.equal(built.module.counts(labels, **room), labels.bincount())
    x, times = torch.ones(2, 1, requires_grad=True), torch.tensor([5000, 3])
    built.module.repeated(x, times).sum().backward()
    assert x.grad.flatten().tolist() == [5000, 3]


def test_out_must_have_the_true_shape(built):
    x, out = torch.tensor([1.0, -1, 2]).bfloat16(), torch.zeros(2).bfloat16()
    assert built.module.picked(x, out=out) is out and out.tolist() == [1, 2]
    with pytest.raises(ValueError, match="out must have"):
        built.module.picked(x, out=torch.zeros(3).bfloat16())


def test_a_size_that_eager_refuses_fails_the_call(built):
    with pytest.raises(ValueError, match="largest: a size that depends on the data"):
        built.module.largest(torch.ones(5))


def test_through_torch_ops_and_torch_compile(built):
    importlib.import_module("sized.torch")
    x = torch.tensor([[1.0, 2], [-1, 0], [3, 3]], requires_grad=True)
    compiled = torch.compile(lambda x: built.module.rows(x) * 1, backend="aot_eager")
    for function in (torch.ops.sized.rows, compiled):
        found, expected = function(x), OPS["rows"]["function"](x)
        gradients = (torch.autograd.grad(y[:, 0].sum(), x) for y in (found, expected))
        torch.testing.assert_close((found, next(gradients)), (expected, next(gradients)))


def test_in_c_the_plan_gives_a_bound_and_the_call_the_shape(built, tmp_path):
    (tmp_path / "caller.c").write_text(_CALLER)
    command = ["gcc", "caller.c", f"-I{built.include_dir}", built.library, "-o", "caller"]
    subprocess.run([*command, f"-Wl,-rpath,{built.library.parent}"], cwd=tmp_path, check=True)
    printed = subprocess.check_output(tmp_path / "caller", text=True)
    assert printed == "3 2 2 counts: capacity is 4, but this call needs at least 5; 5 2"
