"""Rules on hard values and arguments: a call gives eager's answer, or fails as it does."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import inf, nan, tensor

from aot.reference.interpreted import interpreted
from tests.trace.tracing import agrees, checked, trace

VECTOR, MATRIX = "float32[N]", "float32[M, N]"
HUGE = torch.finfo(torch.float32).max
SPECIAL = [0.0, -0.0, 0.3, -0.3, 1.0, -2.5, 1e-40, HUGE, -HUGE, inf, -inf, nan]


def with_gradients(function, **arguments):
    leaves = {name: x.detach().requires_grad_() for name, x in arguments.items()}
    result = function(**leaves)
    seed = torch.ones_like(result)
    return result, torch.autograd.grad(result, [*leaves.values()], seed, materialize_grads=True)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.logit(a, nan),
        lambda a, b: torch.logit(a, -1.0),
        lambda a, b: torch.logit(a, 0.25),
        lambda a, b: F.threshold(a, 0.3, 7),
        lambda a, b: F.celu(a.nan_to_num(), 3.0),
        lambda a, b: F.smooth_l1_loss(a, b, reduction="none"),
        lambda a, b: F.huber_loss(a, b, reduction="none"),
    ],
)
def test_special_values_and_their_gradients(function, dtype):
    """The arguments are strided, as eager's vector loops may treat a NaN otherwise."""
    values = tensor(SPECIAL).to(getattr(torch, dtype))
    arguments = dict(zip("ab", torch.cartesian_prod(values, values).unbind(1), strict=True))
    op = interpreted(trace(function, dict.fromkeys("ab", f"{dtype}[N]"), backward=True))
    found, expected = (with_gradients(x, **arguments) for x in (op, function))
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_integers_that_are_equal_only_as_floats():
    def function(a):
        return a.isclose(a + 1, 0, 0), torch.arange(2**53 + 1, 2**53 + 8, dtype=torch.int32)

    agrees(trace(function, {"a": "int64[N]"}), function, a=tensor([2**60]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, s: F.cross_entropy(x, x.nan_to_num().argmax(1), label_smoothing=s),
        lambda x, s: F.cross_entropy(x, x.isfinite().float(), reduction="none", label_smoothing=s),
        lambda x, s: torch.addmm(x.isnan().float(), x, x, alpha=s),
        lambda x, s: torch.addmv(x[1], x.isnan().float(), x[2], beta=s),
        lambda x, s: torch.baddbmm(x[2], x[None], x[None], alpha=s),
        lambda x, s: torch.addr(x, x[2], x[2], beta=s),
        lambda x, s: torch.addr(x[2], x[1], x[2], alpha=s),
        lambda x, s: F.multi_margin_loss(x, x.isnan().sum(1), reduction="none"),
        lambda x, s: torch.einsum("i,j->", x[0], x[2]),
        lambda x, s: F.scaled_dot_product_attention(x[2:], x, x[2:].expand_as(x), x[2:] > 1),
        lambda x, s: F.scaled_dot_product_attention(x[2:], x, x[2:].expand_as(x), is_causal=True),
    ],
)
def test_a_term_is_skipped_where_eager_skips_it(function):
    traced = trace(function, {"x": "float32[3, 3]", "s": "float"})
    x = tensor([[0, 1, -inf], [1, nan, 2], [2, 0, -1]])
    for s in (0.0, 0.5, -1.0):
        agrees(traced, function, x=x, s=s)
        agrees(traced, function, x=x.masked_fill(x.isnan(), 1), s=s)


def test_a_tap_that_a_transposed_convolution_skips_has_no_gradient():
    def function(x, w):
        return F.conv_transpose1d(x, w, stride=2)

    op = interpreted(
        trace(function, {"x": "float32[1, 1, N]", "w": "float32[1, 1, 3]"}, backward=True)
    )
    arguments = {"x": tensor([[[inf, 1, 2]]]), "w": tensor([[[1.0, 2, 3]]])}
    torch.testing.assert_close(*(with_gradients(f, **arguments) for f in (op, function)))


def test_labels_of_one_byte_among_more_classes():
    checked(lambda x, t: F.nll_loss(x, t), {"x": "float32[N, 400]", "t": "uint8[N]"}, backward=True)


def assert_same_outcome(op, function, **arguments):
    try:
        expected = function(**arguments)
    except (RuntimeError, ValueError):
        with pytest.raises(ValueError):
            op(**arguments)
    else:
        torch.testing.assert_close(op(**arguments), expected, equal_nan=True, msg=str(arguments))


FLOATS = [0.0, 0.5, 1.0, -1.0, 2.0, 127.5, -300.0, 7e4, 1e19, -1e39, inf, -inf, nan]
INTS = [0, 1, -1, 127, 128, -128, -129, 255, 256, -255, -256, 70000, 2**31, 2**63 - 1]


@pytest.mark.parametrize(
    ("function", "dtype", "kind"),
    [
        (lambda x, s: F.pad(x, (1, 1), value=s), "float16", "float"),
        (lambda x, s: F.pad(x, (1, 1), value=s), "int8", "int"),
        (lambda x, s: x.masked_fill(x > 0, s), "int64", "float"),
        (lambda x, s: x.masked_fill(x > 0, s), "float16", "int"),
        pytest.param(
            *(lambda x, s: x.clamp(max=s), "float32", "float"),
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="it ignores a NaN bound"),
        ),
        (lambda x, s: x * torch.tensor(s), "float32", "float"),
        (lambda x, s: torch.sub(x, x, alpha=s), "int8", "int"),
        (lambda x, s: torch.sub(x, x, alpha=s), "uint8", "int"),
        (lambda x, s: F.hardtanh(x, s, 255), "uint8", "int"),
        (lambda x, s: F.softshrink(x, s), "float32", "float"),
        (lambda x, s: F.huber_loss(x, -x, delta=s), "float64", "float"),
        (lambda x, s: x.renorm(2, 0, s), "float32", "float"),
        (lambda x, s: F.cross_entropy(x, x.argmax(1), label_smoothing=s), "float64", "float"),
    ],
)
def test_a_scalar_that_eager_rejects(function, dtype, kind):
    op = interpreted(trace(function, {"x": f"{dtype}[M, N]", "s": kind}))
    for s in FLOATS if kind == "float" else INTS:
        assert_same_outcome(op, function, x=torch.eye(2).to(getattr(torch, dtype)), s=s)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_padding_that_crops(mode):
    def function(x, before, after):
        return F.pad(x, (before, after), mode)

    op = interpreted(trace(function, {"x": MATRIX, "before": "int", "after": "int"}))
    for before, after in itertools.product(range(-4, 5), repeat=2):
        assert_same_outcome(op, function, x=torch.randn(2, 3), before=before, after=after)


def test_circular_padding_reads_only_what_it_keeps():
    op = interpreted(trace(lambda x: F.pad(x, (-3, 2), "circular"), {"x": MATRIX}))
    assert op(x=torch.arange(5.0)[None]).tolist() == [[3, 4, 3, 4]]
    with pytest.raises(ValueError):
        op(x=torch.ones(1, 2))


def test_an_empty_index_may_have_any_shape():
    def function(x, at):
        return x.gather(1, at), x.scatter(1, at, 1.0)

    traced = trace(function, {"x": MATRIX, "at": "int64[P, Q]"})
    agrees(traced, function, x=torch.ones(2, 3), at=torch.zeros(5, 0, dtype=torch.int64))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: F.adaptive_max_pool1d(x, 3, return_indices=True), "C, W"),
        (lambda x: F.adaptive_max_pool2d(x, (None, 2), return_indices=True), "2, C, H, W"),
        (lambda x: torch.ops.aten.adaptive_max_pool3d(x, (2, 1, 3)), "C, 3, H, W"),
        (lambda x: (F.adaptive_max_pool2d(x, x.shape[0] + 1),), "C, H, W"),
    ],
)
def test_adaptive_max_pool_with_ties_and_nans(function, shape):
    traced = checked(function, {"x": f"float32[{shape}]"}, backward=True)
    sizes = {"C": 2, "H": 5, "W": 7}
    x = torch.randint(3, [sizes.get(name) or int(name) for name in shape.split(", ")]).float()
    x.view(-1)[::5], x.view(-1)[::3] = nan, -inf
    agrees(traced, function, x=x)


def test_a_dilated_window_that_misses_the_input():
    def function(x):
        return F.max_pool1d(x, 2, 1, 1, 3, return_indices=True)

    agrees(trace(function, {"x": MATRIX}), function, x=torch.ones(1, 2))


def read_before_a_write(x):
    bits = x.view(torch.int32) >> 3
    x.zero_()
    return bits


def writes_both_ways(x):
    bits = x.view(torch.int32)
    x.add_(1)
    bits[1::2] ^= 1 << 22
    return x * 2, bits + 1


def adds_at_places(x):
    places = (x > 0).long()
    x.view(torch.int32).index_add_(0, places, places.int() << 18)


def through_narrow_floats(x):
    half = x.bfloat16() / 3
    half.view(torch.int16)[1:] += 1
    return half, half.view(torch.float16).view(torch.int16)


def flips_truths(x):
    truths = x > 0
    truths.view(torch.uint8).bitwise_xor_(1)
    return truths


@pytest.mark.parametrize(
    "function",
    [read_before_a_write, writes_both_ways, adds_at_places, through_narrow_floats, flips_truths],
)
def test_a_view_as_another_dtype_shares_memory(function):
    agrees(trace(function, {"x": f"{VECTOR}!"}), function, x=torch.linspace(-2, 3, 9))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.avg_pool2d(x, 2),
        lambda x: F.max_pool2d(x, 2),
        lambda x: F.pad(x, (1, 1, 1, 1), "replicate"),
        lambda x: F.unfold(x, 2),
    ],
)
def test_an_image_with_no_batch_needs_a_channel(function):
    kernel = interpreted(trace(function, {"x": "float32[C, 4, 4]"}))
    with pytest.raises(RuntimeError):
        function(torch.ones(0, 4, 4))
    with pytest.raises(ValueError, match="no variant"):
        kernel(x=torch.ones(0, 4, 4))
