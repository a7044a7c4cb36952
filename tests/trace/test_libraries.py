"""Models and layers that an author takes from a library, unchanged."""

import importlib
import sys

import pytest
import torch
from torch import nn

from aot.reference.interpreted import interpreted
from tests.trace.tracing import agrees, checked, refusal, trace

LIBRARY = """
import torch

def attend(x, mask):
    if not torch.compiler.is_compiling() and mask.all():
        return x
    return x * mask

def outer(x):
    return inner(x) + 1

def inner(x):
    return x * x.max().item()
"""


@pytest.fixture
def library(tmp_path, monkeypatch):
    folder = tmp_path / "site-packages"
    folder.mkdir()
    (folder / "installed_layers.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("installed_layers")
    del sys.modules["installed_layers"]


def test_a_shortcut_that_reads_values_is_left_out(library):
    checked(lambda x, mask: library.attend(x, mask), {"x": "float32[N]", "mask": "bool[N]"})
    assert not torch.compiler.is_compiling()


def test_a_function_that_reads_no_values_is_told_what_eager_is():
    checked(lambda x: x + torch.compiler.is_compiling(), {"x": "float32[N]"})


def test_a_refusal_shows_the_calls_from_the_authors_line(library):
    def function(x):
        return library.outer(x)

    error = refusal(function, {"x": "float32[N]"})
    assert (error.origin.file, error.origin.line) == (
        __file__,
        function.__code__.co_firstlineno + 1,
    )
    assert [line.strip() for line in str(error).splitlines()[1:3]] == [
        "in outer, at installed_layers.py:10",
        "in inner, at installed_layers.py:13",
    ]


@pytest.mark.parametrize("checks_mask", [True, False])
def test_an_encoder_with_a_padding_mask(checks_mask):
    layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 1, nn.LayerNorm(8), mask_check=checks_mask).eval()
    nn.init.normal_(encoder.norm.bias)

    def encode(x, padding):
        return encoder(x, src_key_padding_mask=padding)

    traced = trace(encode, {"x": "float32[B, S, 8]", "padding": "bool[B, S]"})
    for rows in ([[0, 0, 1], [0, 0, 0]], [[0, 1, 0], [0, 0, 1]], [[1, 1, 1], [0, 0, 0]]):
        with torch.no_grad():
            agrees(traced, encode, x=torch.randn(2, 3, 8), padding=torch.tensor(rows).bool())


def test_a_decoder_with_a_mask_from_the_caller():
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(8, 2, 12), 1).eval()

    def decode(x, mask):
        return decoder(x, x, tgt_mask=mask)

    traced = trace(decode, {"x": "float32[S, 2, 8]", "mask": "float32[S, S]"})
    with torch.no_grad():
        for mask in (nn.Transformer.generate_square_subsequent_mask(3), torch.randn(3, 3)):
            agrees(traced, decode, x=torch.randn(3, 2, 8), mask=mask)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(("padding", "has_end"), [(None, False), (-1, True)])
def test_embedding_bags(mode, padding, has_end):
    bag = nn.EmbeddingBag(5, 3, mode=mode, padding_idx=padding, include_last_offset=has_end)
    checked(lambda words: bag(words), {"words": "int64[B, S]"}, samples={"words": [0, 5]})

    def ragged(words, offsets):
        return bag(words, offsets, words / 2 if mode == "sum" else None)

    traced = trace(ragged, {"words": "int64[N]", "offsets": "int64[B]"})
    words = torch.tensor([4, 4, 0, 2, 4, 1])
    agrees(traced, ragged, words=words, offsets=torch.tensor([0, 2, 2, 5, 6]))
    for offsets in ([1, 2, 6], [0, 3, 2, 6], [0, 7]):
        with pytest.raises((ValueError, IndexError)):
            interpreted(traced)(words=words, offsets=torch.tensor(offsets))


@pytest.mark.parametrize("offsets", [None, torch.tensor([0, 2, 2, 5])])
def test_a_bags_maximum_is_its_first_and_passes_over_a_later_nan(offsets):
    words = torch.tensor([0, 1, 3, 2, 0, 1, 2, 0]).view([4, 2] if offsets is None else [8])

    def maxima(table):
        return nn.functional.embedding_bag(words, table, offsets, mode="max", padding_idx=3)

    table = torch.tensor([[1, 2], [1, 3], [torch.nan, 0], [9, 9]], requires_grad=True)
    built = interpreted(trace(maxima, {"table": "float32[4, 2]"}, backward=True))
    found, wanted = (
        (x, *torch.autograd.grad(x.sum(), table)) for x in (built(table=table), maxima(table))
    )
    torch.testing.assert_close(found, wanted, equal_nan=True)


def test_a_cells_state_does_not_broadcast():
    cell = nn.GRUCell(3, 4)
    error = refusal(lambda x, h: cell(x, h), {"x": "float32[2, 3]", "h": "float32[1, 4]"})
    assert "batch size" in str(error)


def test_a_bilinear_form_of_integers_keeps_their_dtype():
    checked(lambda a, w: nn.functional.bilinear(a, a, w), {"a": "int32[3]", "w": "int32[2, 3, 3]"})


def test_a_bilinear_layer_and_its_gradient():
    layer = nn.Bilinear(3, 4, 5)
    arguments = {"a": "float32[..., 3]", "b": "float32[..., 4]"}
    checked(lambda a, b: layer(a, b), arguments, backward=True)


def test_a_weights_transpose_can_be_flattened_under_autograd():
    weight = nn.Parameter(torch.randn(3, 4))
    checked(lambda x: x * weight.t().flatten(), {"x": "float32[12]"}, backward=True)


def test_a_value_is_folded_as_it_was_when_its_ops_ran():
    def function(x):
        table = torch.arange(4) / 3
        torch.set_default_dtype(torch.float64)
        try:
            return x * (table.sum() + torch.ones(())).item()
        finally:
            torch.set_default_dtype(torch.float32)

    agrees(trace(function, {"x": "float64[N]"}), function, x=torch.ones(2, dtype=torch.float64))


def test_the_product_of_a_mixture_of_experts():
    matrices = torch.randn(3, 8, 4)

    def experts(x, ends):
        return torch._grouped_mm(x, matrices, ends)

    traced = trace(experts, {"x": "float32[N, 8]", "ends": "int32[3]"})
    agrees(traced, experts, x=torch.randn(5, 8), ends=torch.tensor([2, 2, 5], dtype=torch.int32))


def test_a_comparison_of_sizes_serves_as_a_flag():
    def total(x):
        return x.sum(0, keepdim=x.shape[0] < 4) if x.shape[0] < 3 else x.sum(0)[None]

    args = {"x": "float32[N, 4]"}
    checked(total, args)
    traced = checked(lambda x: x.sort(1, descending=x.shape[0] > 3)[0], args, backward=True)
    assert len(traced.variants) == 2
    error = refusal(lambda x, s: x.sum(0, keepdim=s > 0), args | {"s": "float"})
    assert "`constants`" in error.way_out


def test_a_comparison_of_sizes_is_a_real_bool():
    def tested(x):
        is_long = x.shape[0] > 2
        return x * {True: 2, False: 3}[is_long] + (1 if is_long is True else 5)

    traced = trace(tested, {"x": "float32[N]"})
    for size in (1, 4):
        agrees(traced, tested, x=torch.ones(size))


def test_many_comparisons_that_only_go_into_tensors_need_no_variants():
    def counted(x):
        return x * torch.tensor([x.shape[0] > limit for limit in range(20)]).sum()

    assert len(checked(counted, {"x": "float32[N]"}).variants) == 1


def test_a_list_of_indices_may_hold_tensors_and_sizes():
    def pick(x, at, k):
        y = x.clone()
        y[:, [at, -1]] = 1.0
        return x[:, [at, 0]], x[[x.shape[0] - 1, k]], x[:, [[at, k], [0, 1]]], x[[at, 0]], y

    args = {"x": "float32[M, N]", "at": "int32[]", "k": "int"}
    checked(pick, args, samples={"at": [0, 2], "k": [0, 2]}, require=["M > 2", "N > 2"])


def test_a_gradient_at_a_nan_may_follow_either_of_eagers_loops():
    def kinks(x, eps):
        f = nn.functional
        return x.logit(eps) + f.hardswish(x) + f.elu(x) + f.hardshrink(x) + f.softshrink(x)

    checked(kinks, {"x": "float32[N]", "eps": "float"}, backward=True)
    checked(lambda x, eps: x.logit(eps), {"x": "float32[N]", "eps": "float"}, backward=True)


def test_a_padding_row_reaches_no_gradient():
    words = torch.tensor([[0, 1], [1, 1]])

    def bags(table, shares):
        return nn.functional.embedding_bag(
            words, table, mode="sum", per_sample_weights=shares, padding_idx=1
        )

    given = {
        "table": torch.tensor([[2], [torch.inf]]),
        "shares": torch.tensor([[3, torch.inf]] * 2),
    }
    traced = trace(bags, {"table": "float32[2, 1]", "shares": "float32[2, 2]"}, backward=True)
    total = interpreted(traced)(**{name: x.requires_grad_() for name, x in given.items()}).sum()
    gradients = [x.tolist() for x in torch.autograd.grad(total, [*given.values()])]
    assert gradients == [[[3], [0]], [[2, 0], [0, 0]]]


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: nn.functional.bilinear(x.double(), x, w),
        lambda x, w: nn.functional.bilinear(x, x, w, x[0].double()),
        lambda x, w: nn.functional.embedding_bag(
            x.long(), w[0], mode="sum", per_sample_weights=x.double()
        ),
        lambda x, w: nn.functional.embedding_bag(x.long(), w[0].long(), mode="sum"),
        lambda x, w: torch.segment_reduce(x[0].long(), "max", offsets=x[1].long()),
        lambda x, w: torch.segment_reduce(x[0], "sum", offsets=x[1]),
    ],
)
def test_a_layer_in_our_own_terms_refuses_what_eager_does(function):
    with pytest.raises((RuntimeError, IndexError)):
        function(torch.zeros(2, 2), torch.zeros(2, 2, 2))
    assert "raises" in refusal(function, {"x": "float32[2, 2]", "w": "float32[2, 2, 2]"}).cause


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention_outside_eagers_fused_kernel_keeps_eagers_range(dtype):
    def attend(q, v):
        return nn.functional.scaled_dot_product_attention(q, q, v)

    traced, kind = trace(attend, dict.fromkeys("qv", f"{dtype}[1, 4, 16]")), getattr(torch, dtype)
    ones = torch.ones(1, 4, 16, dtype=kind)
    agrees(traced, attend, q=ones, v=ones * 2e38)
    if dtype == "float32":
        agrees(traced, attend, q=ones * 2.0**62, v=ones)
