"""Builds kernels/, which checks every op against eager, and runs the examples on it."""

import json
import re

import pytest
import torch

from aot.driver.verify import import_package
from aot.manifest.load import load_project
from tests.commands.projects import ROOT, aot, python


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    flags = ["--cpu", "baseline", "--cuda", "none", "--format", "package", "-o", folder]
    aot("build", ROOT / "kernels", *flags)
    return folder


@pytest.fixture(scope="module")
def kernels(site):
    return import_package(site / "aot_kernels")


def test_the_check_ran_every_schedule(site):
    accounts = json.loads((site / "aot_kernels/aot-build.json").read_text())["check"]["ops"]
    assert list(accounts) == list(load_project(ROOT / "kernels").ops)
    # The check does not take these to a `k`, or to a number of boxes, in the tens of thousands.
    for name in ("non_maximum_suppression", "nearest_neighbours"):
        left = accounts.pop(name)["schedules_not_run"]
        assert all(label.endswith(("split", "in parts")) for label in left)
    assert all(x["schedules_run"] == x["schedules"] > 0 for x in accounts.values())


def test_every_op_is_documented(kernels):
    listed = re.findall(r"^\| `(\w+)\(", (ROOT / "kernels/README.md").read_text(), re.MULTILINE)
    assert listed == list(load_project(ROOT / "kernels").ops)
    assert all(getattr(kernels, name).__doc__ for name in listed)


def test_adamw_follows_torch_s_optimizer(kernels):
    torch.manual_seed(0)
    theirs = torch.randn(100, requires_grad=True)
    ours, mean, square = theirs.detach().clone(), torch.zeros(100), torch.zeros(100)
    optimizer = torch.optim.AdamW([theirs], lr=0.1)
    for step in range(1, 6):
        theirs.grad = torch.randn(100)
        optimizer.step()
        kernels.adamw_step(ours, theirs.grad, mean, square, step, lr=0.1)
    torch.testing.assert_close(ours, theirs.detach())


def test_the_recurrence_follows_a_loop(kernels):
    torch.manual_seed(0)
    decay, x = torch.rand(2, 3, 70)
    states = [torch.zeros(3)]
    for step in range(70):
        states.append(decay[:, step] * states[-1] + x[:, step])
    torch.testing.assert_close(kernels.linear_recurrence(decay, x), torch.stack(states[1:], -1))


def test_the_sampler_keeps_the_fewest_tokens_that_hold_top_p(kernels):
    logits = torch.tensor([0.1, 0.4, 0.05, 0.3, 0.15] + [0] * 200).log().expand(4000, -1)
    shares = kernels.sample(logits, top_k=5, top_p=0.6, seed=1).bincount(minlength=5) / 4000
    torch.testing.assert_close(shares, torch.tensor([0, 4 / 7, 0, 3 / 7, 0]), atol=0.03, rtol=0)
    assert shares.count_nonzero() == 2


def test_a_suppressed_box_suppresses_no_other(kernels):
    boxes = torch.tensor([[4.0, 0, 14, 9], [0, 0, 10, 9], [2, 0, 12, 9]])
    assert kernels.non_maximum_suppression(boxes, torch.tensor([1.0, 3, 2])).tolist() == [1, 0]


def test_first_call(site):
    output = python(ROOT / "examples/first_call.py", path=[site]).stdout
    assert output.startswith("softmax on baseline:\n[[0.0900")


def test_the_image_pipeline_agrees_with_numpy(site):
    output = python(ROOT / "examples/edges.py", path=[site]).stdout
    assert re.match(r"largest difference: [01] of 255", output)


def test_the_language_model_gives_the_same_tokens(site):
    hub = pytest.importorskip("huggingface_hub")
    try:
        patterns = ["*.json", "model.safetensors"]
        model = hub.snapshot_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns
        )
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    flags = ["--model", model, "--tokens", 12, "--rounds", 1]
    output = python(ROOT / "examples/llama.py", *flags, path=[site], OMP_NUM_THREADS="1").stdout
    assert "the same 12 tokens" in output
