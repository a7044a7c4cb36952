"""The Python around the tensor ops: modules, contexts, constants and numbers."""

import itertools
import math
import numbers
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

from tests.trace.tracing import agrees, checked, refusal, trace

ROWS = {"x": "float32[N, 8]"}
MATRIX = {"x": "float32[M, N]"}
TABLE = torch.tensor([3.0, 1, 4, 1.5, 5, 9, 2, 6])
COUNTS = torch.tensor([3, 5])


def test_hooks_see_the_inputs():
    layer = nn.Identity()
    layer.register_forward_pre_hook(lambda _, inputs: tuple(2 * x for x in inputs))
    layer.register_forward_hook(lambda _, inputs, output: inputs[0] + output)
    traced = checked(layer, {"input": "float32[N]"})
    agrees(traced, lambda input: layer(input), input=TABLE)


@pytest.mark.parametrize("kind", ["weight_norm", "spectral_norm", "orthogonal"])
def test_parametrizations(kind):
    layer = getattr(parametrizations, kind)(nn.Linear(8, 8)).eval()
    checked(lambda x: layer(x), ROWS, backward=True)


def test_a_lazy_module_is_refused_and_left_whole():
    layer = nn.LazyLinear(3)
    assert "lazy module" in refusal(lambda x: layer(x), ROWS).way_out
    layer(torch.ones(1, 8))
    checked(lambda x: layer(x), ROWS)


def test_a_captured_tensor_keeps_its_memory():
    def function(x):
        TABLE.data = x.sum(0)

    assert ".data" in refusal(function, ROWS).cause
    assert TABLE[0] == 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript():
    layers = torch.jit.script(nn.Sequential(nn.Linear(8, 8), nn.ReLU()))
    checked(lambda x: layers(x), ROWS)


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x @ x.T,
        lambda x: torch.einsum("ij,kj->ik", x, x),
        lambda x: torch.tensordot(x, x, ([1], [1])),
        lambda x: torch.inner(x, x),
        lambda x: F.pad(x.bfloat16(), (1, 1), mode="replicate"),
        lambda x: F.layer_norm(x, (8,)).T.reshape(-1),
    ],
)
def test_autocast_reaches_inside_composite_ops(body):
    checked(torch.autocast("cpu", torch.bfloat16)(body), ROWS)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * TABLE[0].item(),
        lambda x: x[:, TABLE.argsort()],
        lambda x: x.split(COUNTS.tolist(), 1),
        lambda x: x[:, : COUNTS[0]],
        lambda x: x if (TABLE > 0).all() else -x,
        lambda x: x * torch.hann_window(8).mul_(2),
        lambda x: x * float((TABLE * 2).numpy().sum()),
    ],
)
def test_any_op_may_work_on_constants(function):
    checked(function, ROWS)


def test_a_constant_is_unknown_once_it_is_written():
    def function(x):
        table = torch.zeros(8)
        first = table[0]
        table += x[0]
        return x * first.item()

    assert ".item()" in refusal(function, ROWS).cause


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: x * F.leaky_relu(TABLE - 4, s).sort().values,
        lambda x, s: x * (TABLE * x.shape[0]).sort().values,
    ],
)
def test_what_depends_on_a_run_time_number_is_no_constant(function):
    checked(function, {**ROWS, "s": "float"})


@pytest.mark.parametrize("changing", [random.random, itertools.count(2).__next__])
def test_a_function_that_changes_between_calls_is_refused(changing):
    assert "each time" in refusal(lambda x: x * changing(), ROWS).cause


def test_a_refusal_cannot_be_caught():
    def function(x):
        try:
            return x / 2 if x.max() > 1000 else x
        except Exception:
            return x

    assert "a condition reads" in refusal(function, ROWS).cause


@pytest.mark.parametrize(
    "number",
    [
        lambda n, s: 2 if isinstance(n, int) else 3,
        lambda n, s: 2 if isinstance(s, float) and not isinstance(s, int) else 3,
        lambda n, s: 2 if isinstance(n, numbers.Integral) else 3,
        lambda n, s: 1 / math.sqrt(n),
        lambda n, s: math.exp(-math.log(10000) / n) + math.log(n, 3) * math.cos(s),
        lambda n, s: (n << 2) + (n >> 1),
    ],
)
def test_run_time_numbers_pass_for_pythons(number):
    def function(x, s):
        return x * number(x.shape[1], s)

    agrees(trace(function, {**MATRIX, "s": "float"}), function, x=torch.ones(2, 7), s=0.3)
    assert math.sqrt.__module__ == "math"


def test_a_branch_on_a_float_of_sizes_pins_them():
    def function(x):
        return x if math.log2(x.shape[1]) > 3 else -x

    assert "N is used as a Python number" in refusal(function, MATRIX).cause
    checked(function, MATRIX, require=["N in (4, 8, 32)"])


def test_arithmetic_on_a_comparison_of_floats_is_a_branch():
    assert "branches" in refusal(lambda x, s: x * ((s > 0) * 2.0), {**ROWS, "s": "float"}).cause


def test_a_list_of_tensors_makes_a_tensor():
    checked(lambda x: torch.tensor([[x.sum(), 1], [(x > 0).sum(), x.shape[0]]]), ROWS)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rms_norm_has_a_gradient_at_a_run_time_eps(dtype):
    args = {"x": f"{dtype}[M, N]", "w": f"{dtype}[N]", "eps": "float"}
    checked(lambda x, w, eps: F.rms_norm(x, w.shape, w, eps), args, backward=True)


def test_a_third_of_a_size():
    checked(lambda x: F.interpolate(x[None], scale_factor=1 / 3), MATRIX, backward=True)


def test_a_module_may_store_a_captured_tensor_that_it_moved_nowhere():
    state = {"hidden": (first := torch.arange(3.0))}

    def moved(x):
        state["hidden"] = state["hidden"].to(x.device).float()
        return x + state["hidden"]

    checked(moved, {"x": "float32[M, 3]"})
    assert state["hidden"] is first
