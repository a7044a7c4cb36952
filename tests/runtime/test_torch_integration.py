"""Autograd, `torch.ops` and `torch.compile`."""

import importlib

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from tests.harness import build, op
from tests.runtime import kernels


def norm(x, weight, eps=1e-6):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def affine(x, gain, bias=None):
    return x.sin() * gain + (0 if bias is None else bias)


def stats(x, weight):
    return (x * weight).sum(-1), x.argmax(-1), x.tanh()


@pytest.fixture(scope="module")
def trainable():
    ops = {
        "norm": op(
            norm, {"x": "float64[..., D]", "weight": "float64[D]", "eps": "float"}, backward=True
        ),
        "affine": op(
            affine,
            {"x": "float64[B, S]", "gain": "float64[B|1, S]", "bias": "float64[S]?"},
            backward=True,
        ),
        "stats": op(stats, {"x": "float64[M, N]", "weight": "float64[N]"}, backward=["x"]),
    }
    return build(ops).module


def registered(package):
    importlib.import_module(f"{package.__name__}.torch")
    return getattr(torch.ops, package.__name__)


@pytest.fixture(params=["plain", "torch.ops"])
def functions(request, trainable):
    return trainable if request.param == "plain" else registered(trainable)


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def test_gradcheck(functions):
    weight = leaf(4).detach()
    assert torch.autograd.gradcheck(functions.norm, (leaf(2, 3, 5), leaf(5), 0.1))
    assert torch.autograd.gradcheck(functions.norm, (leaf(5), leaf(5).detach()))
    assert torch.autograd.gradcheck(functions.affine, (leaf(3, 4), leaf(1, 4), leaf(4)))
    assert torch.autograd.gradcheck(functions.affine, (leaf(3, 4), leaf(3, 4)))
    assert torch.autograd.gradcheck(lambda x: functions.stats(x, weight)[::2], leaf(3, 4))


def test_a_second_derivative_raises(functions):
    x = leaf(2, 5)
    (gradient,) = torch.autograd.grad(functions.norm(x, leaf(5)).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="norm: has no second derivative"):
        (gradient.sum() + x.sum()).backward()


def test_a_gradient_that_was_not_built_raises(functions):
    x, weight = leaf(3, 4), leaf(4)
    with pytest.raises(RuntimeError, match="weight requires grad, but its gradient was not built"):
        functions.stats(x, weight)
    with torch.no_grad():
        torch.testing.assert_close(functions.stats(x, weight), stats(x, weight))


def test_an_op_without_gradients_raises(pkg):
    x = torch.ones(3, requires_grad=True)
    for function in (pkg.same, registered(pkg).same):
        with pytest.raises(RuntimeError, match="same: x requires grad"):
            function(x)


def test_an_argument_that_changed_since_the_call_is_noticed(trainable):
    weight = leaf(5).detach()
    result = trainable.norm(leaf(5), weight)
    trainable.norm(weight.clone(), weight.clone(), out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_out_and_forward_mode_cannot_record(trainable):
    plain = leaf(5).detach()
    with pytest.raises(RuntimeError, match="out= cannot record"):
        trainable.norm(leaf(5), plain, out=plain.clone())
    with forward_ad.dual_level():
        trainable.norm(plain, plain)
        with pytest.raises(RuntimeError, match="x has a tangent"):
            trainable.norm(forward_ad.make_dual(plain, plain), plain)


def test_torch_func_never_takes_a_gradient_for_zero(pkg, trainable):
    x = leaf(5).detach()
    for function in (registered(pkg).add, registered(trainable).norm):
        with pytest.raises(RuntimeError, match="x has a tangent"):
            torch.func.jvp(function, (x, x), (x, x))
    with pytest.raises(RuntimeError, match="its gradient was not built"):
        torch.func.grad(lambda x: registered(pkg).add(x, x).sum())(x)


def test_opcheck_with_gradients(trainable):
    ops = registered(trainable)
    torch.library.opcheck(ops.norm, (leaf(2, 3, 5), leaf(5)))
    torch.library.opcheck(ops.affine, (leaf(3, 4), leaf(1, 4)))


X = torch.randn(4, 6)
BYTES = torch.ones(2, 3, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("add", (X.double(), X.double(), 2.0)),
        ("peak", (X,)),
        ("bump", (BYTES, BYTES.clone())),
        ("masked", (X, X[:1], None, 0.5, True)),
        ("heads", (X, X[0, :3])),
        ("halves", (X,)),
        ("activate", (X, "neg", [1])),
        ("branch", (X[0],)),
        ("branch", (X[:, 0],)),
        ("ramp", (3, 1)),
    ],
)
def test_opcheck(pkg, name, arguments):
    operator = getattr(registered(pkg), name)
    torch.library.opcheck(operator, arguments)
    if name != "bump":
        torch.testing.assert_close(operator(*arguments), getattr(kernels, name)(*arguments))


def test_constants_of_mixed_types_are_strings_in_a_schema(pkg):
    torch.library.opcheck(registered(pkg).padded, (X[0], None, 2, "0.5"))
    assert registered(pkg).padded(X[0], 1, 2, "0.5")[-1] == 1.5
    assert registered(pkg).ones()[0].tolist() == [1, 1]


def test_schemas_and_meta_tensors(pkg):
    ops = registered(pkg)
    assert (
        str(ops.add.default._schema) == "calls::add(Tensor x, Tensor y, float alpha=1.) -> Tensor"
    )
    assert ops.bump.default._schema.arguments[0].alias_info.is_write
    assert ops.tall(torch.empty(2, 3, 4, device="meta")).shape == (2, 3, 4, 1)
    with pytest.raises(TypeError, match=r"was not built for x=torch\.int8"):
        ops.tall(torch.empty(2, dtype=torch.int8, device="meta"))


def test_torch_compile_runs_through_the_ops(pkg, trainable, functions):
    registered(trainable)
    bump = pkg.bump if registered(pkg) and functions is trainable else registered(pkg).bump
    torch.compiler.reset()

    def step(x, weight, count, norm=functions.norm):
        bump(count, torch.ones_like(count))
        return norm(x + 1, weight).square().sum()

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    count = torch.zeros(2, dtype=torch.uint8)
    for shape in ((3, 5), (4, 7)):
        inputs = leaf(*shape), leaf(shape[-1])
        got, expected = compiled(*inputs, count), step(*inputs, count, norm)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(*(torch.autograd.grad(y, inputs) for y in (got, expected)))
    assert count.tolist() == [4, 4]


def test_torch_compile_takes_keywords_and_out(pkg):
    registered(pkg)

    def step(x, out):
        pkg.activate(pkg.add(x, alpha=2, y=x), dims=(1,), out=out)
        return pkg.peak(x)

    out = torch.empty(4)
    got = torch.compile(step, fullgraph=True, backend="aot_eager")(X, out)
    torch.testing.assert_close((got, out), (kernels.peak(X), (3 * X).relu().sum(1)))


def test_export_and_vmap(pkg):
    ops = registered(pkg)

    class Model(torch.nn.Module):
        def forward(self, x):
            return ops.row_sum(x)

    exported = torch.export.export(Model(), (X,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    torch.testing.assert_close(exported.module()(X[:3]), X[:3].sum(-1))
    torch.testing.assert_close(torch.vmap(ops.row_sum)(X), X.sum(-1))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda function, *samples: make_fx(function)(*samples),
        lambda function, *samples: make_fx(function, pre_dispatch=True)(*samples),
        lambda function, *samples: torch.jit.trace(function, samples, check_trace=False),
    ],
    ids=["make_fx", "pre_dispatch", "jit"],
)
def test_tracers_record_a_plain_call(pkg, trace):
    def step(x, count):
        pkg.bump(count, torch.ones_like(count))
        return pkg.peak(pkg.add(x, x, alpha=2, out=torch.empty_like(x)))

    traced, count = trace(step, torch.zeros(4, 6), BYTES.clone()), BYTES.clone()
    torch.testing.assert_close(traced(X, count), kernels.peak(3 * X))
    assert count.tolist() == (BYTES + 1).tolist()


def test_a_tracer_needs_no_import_of_the_torch_module():
    code = """
        import calls, torch
        print(torch.jit.trace(lambda x: calls.add(x, x), torch.zeros(2))(torch.ones(2)).tolist())
    """
    assert kernels.run_python(code) == "[2.0, 2.0]"


def test_a_mode_that_records_nothing_leaves_the_call_alone(pkg):
    with FlopCounterMode(display=False):
        assert torch.equal(pkg.add(X, X.numpy()), 2 * X)


def test_a_view_with_no_storage_is_refused(pkg):
    view = torch.ones(9)[1:]
    with pytest.raises(ValueError, match="no memory"):
        torch.func.functionalize(lambda x: pkg.same(x[1:], out=view))(torch.ones(9))
    view.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="no memory"):
        pkg.same(view)


def test_a_torch_from_before_the_exchange_api():
    code = """
        import calls, torch
        del torch.Tensor.__dlpack_c_exchange_api__
        x, out = torch.ones(2, 2), torch.zeros(2, 2)
        print(calls.add(x, x.T).tolist(), calls.same(x, out=out).tolist(), out._version)
    """
    assert kernels.run_python(code) == "[[2.0, 2.0], [2.0, 2.0]] [[1.0, 1.0], [1.0, 1.0]] 1"
