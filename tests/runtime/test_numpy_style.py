"""`style = "numpy"`, against NumPy's own ufuncs and gufuncs where it has one."""

import array
import importlib
import inspect
import itertools
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

from aot.errors import AuthorError
from tests.harness import build, op

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64".split()  # noqa: SIM905
FLOATS = {"T": ["float64", "float32"]}


def dot(a, b):
    """The inner product."""
    return (a * b).sum(-1)


def weighted(x, mode, weight=None, shift=0.0):
    y = x * (1 if weight is None else weight) + shift
    return y.cumsum(-1) if mode == "running" else y


def extremes(x):
    return x.amin(-1), x.amax(-1, keepdim=True)


def turned(x, place):
    return x.movedim(-1, place) + 1


def accumulate(total, x):
    total += x


def awkward(type, _result, axis):
    return type * _result + axis


def styled(*given, **table):
    return op(*given, style="numpy", **table)


ROWS = {"a": "T[..., N]", "b": "T[..., N]"}
OPS = {
    "add": styled(
        torch.add, {"a": "T[...]", "b": "T[...]"}, dtypes={"T": ["int32", "float32", "float64"]}
    ),
    "dot": styled(dot, ROWS, dtypes=FLOATS, backward=True),
    "weighted": styled(
        weighted,
        {"x": "float32[..., N]", "weight": "float32[N]?", "shift": "float"},
        constants={"mode": ["each", "running"]},
    ),
    "extremes": styled(extremes, {"x": "float32[..., N]"}),
    "turned": styled(turned, {"x": "float32[..., N]"}, constants={"place": [-1, 0]}),
    "accumulate": styled(accumulate, {"total": "float32[..., N]!", "x": "float32[..., N]"}),
    "planes": styled(lambda a, b: a + b, {"a": "int32[C, ...]", "b": "int32[C, ...]"}),
    "trace": styled(lambda x: x.diagonal(0, -2, -1).sum(-1), {"x": "float32[..., N, N]"}),
    "count": styled(lambda n: torch.arange(n).sum(), {"n": "int=N"}),
    "TypeError": styled(awkward, {"type": "float32[N]", "_result": "float32[]", "axis": "int"}),
    "strict": op(lambda x: x + 1, {"x": "float32[N]"}),
}


@pytest.fixture(scope="module")
def built():
    return build(OPS, name="styled", verify=True)


@pytest.fixture(scope="module")
def pkg(built):
    return built.module


def values(*shape, dtype="float32"):
    return (np.arange(np.prod(shape, dtype=int)) % 7 - 2).reshape(shape).astype(dtype)


def assert_same(found, expected):
    assert type(found) is type(expected)
    np.testing.assert_array_equal(found, expected, strict=True)


def test_safe_casts_are_numpys(pkg):
    casts_safely = importlib.import_module("styled._casting").casts_safely
    for pair in itertools.product(DTYPES, repeat=2):
        assert casts_safely(*pair) == np.can_cast(*pair), pair


def test_the_narrowest_built_dtype_that_loses_nothing_is_taken(pkg):
    for pair in itertools.product(DTYPES, repeat=2):
        built = ("int32", "float32", "float64")
        wanted = next(x for x in built if all(np.can_cast(each, x) for each in pair))
        a, b = (np.arange(3).astype(dtype) for dtype in pair)
        assert_same(pkg.add(a, b), a.astype(wanted) + b.astype(wanted))
    narrow = values(3).astype(ml_dtypes.bfloat16)
    assert_same(pkg.add(narrow, narrow), 2 * values(3))


class Column:
    def __array__(self, dtype=None, copy=None):
        return values(3)


@pytest.mark.parametrize(
    "a", [values(3), values(2, 1, dtype=">f8"), values(), np.float32(2), 0.1, values(0, 1), [[1.0]]]
)
@pytest.mark.parametrize(
    "b",
    [2, 0.1, True, [0.1], (1, 2, 3), range(3), np.float64(0.1), array.array("f", [1]), Column()],
)
def test_arguments_are_converted_and_broadcast_as_by_a_ufunc(pkg, a, b):
    assert_same(pkg.add(a, b), np.add(a, b))


def test_numbers_and_lists_take_a_narrower_dtype_where_no_other_was_built(pkg):
    assert_same(pkg.weighted([0.1, 2], "each", [1, 2]), np.float32([0.1, 4]))
    assert_same(pkg.planes([[1], [2]], [[], []]), np.empty((2, 0), "int32"))
    assert_same(pkg.add(np.int32([1]), 2), np.int32([3]))
    assert_same(pkg.add(np.int32([1]), 0.1), np.float64([1.1]))
    assert_same(pkg.add([], 1), np.float64([]))
    assert_same(pkg.add(1.0, 2**70), np.float64(2**70))
    assert_same(pkg.weighted([1], "each", shift=np.array(2)), np.float32([3]))


@pytest.mark.parametrize("axis", [None, 0, 1, -1, -2, np.int64(1)])
@pytest.mark.parametrize("other", [(3, 3, 3), (3, 3), (3, 3, 3, 3)])
def test_axis_is_a_gufuncs(pkg, axis, other):
    a, b = values(3, 3, 3), values(*other) + 1
    keywords = {} if axis is None else {"axis": axis}
    assert_same(pkg.dot(a, b, axis=axis), np.vecdot(a, b, **keywords))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_axis_holds_for_results_targets_and_written_arguments(pkg, axis):
    x = values(2, 3, 4)
    weight = values(x.shape[axis])
    expected = np.moveaxis(np.moveaxis(x, axis, -1) * weight, -1, axis).cumsum(axis)
    assert_same(pkg.weighted(x, "running", weight, axis=axis), expected)
    for out in (np.empty_like(x), np.empty(x.shape, ">f8")):
        assert pkg.weighted(x, "running", weight, axis=axis, out=out) is out
        np.testing.assert_array_equal(out, expected)
    low, high = pkg.extremes(x, axis=axis)
    assert_same(low, x.min(axis))
    assert_same(high, x.max(axis, keepdims=True))
    total = x.copy()
    assert pkg.accumulate(total, x.astype("int8"), axis=axis) is None
    assert_same(total, 2 * x)


def test_a_leading_named_dimension_stays_in_front(pkg):
    a, b = values(2, 4, 3, dtype="int32"), values(2, 3, dtype="int32")
    assert_same(pkg.planes(a, b), a + b[:, None])
    assert_same(pkg.planes(a.T, b[:, 0], axis=-1), a.T + b[:, 0])


def test_results_of_no_dimensions_are_scalars_unless_they_are_out(pkg):
    x, out = values(3), np.empty((), "float32")
    assert_same(pkg.dot(x, x), np.float32(5))
    assert_same(pkg.count(4), np.int64(6))
    assert_same(pkg.trace([[1, 2], [3, 4]]), np.float32(5))
    for given in (x, x.tolist()):
        assert [type(each) for each in pkg.extremes(given)] == [np.float32, np.ndarray]
    assert pkg.dot(x, x, out=out) is pkg.dot(x, x, out=(out,)) is out
    low, high = pkg.extremes(x, out=(out, None))
    assert low is out and (low, high) == (-2, 0)


def test_out_may_overlap_an_argument(pkg):
    x = values(9)
    expected = x[:-1] + x[1:]
    assert_same(pkg.add(x[:-1], x[1:], out=x[1:]), expected)


def test_signatures_keep_the_functions_order(pkg, built):
    shown = "(x, mode, weight=None, shift=0.0, *, axis=None, out=None)"
    assert str(inspect.signature(pkg.weighted)) == shown
    assert str(inspect.signature(pkg.trace)) == "(x, *, out=None)"
    assert "axis: _b.int | None = None" in (built.folder / "__init__.pyi").read_text()
    assert pkg.dot.__doc__.startswith("The inner product.")
    assert pickle.loads(pickle.dumps(pkg.dot)) is pkg.dot
    assert_same(pkg.TypeError([1, 2], 3, axis=1), np.float32([4, 7]))
    assert_same(pkg.TypeError(values(1), values(), 1), np.float32([5]))


X = values(2, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m.extremes(np.ones(2)), TypeError, r"x: float64, which cannot be cast safely"),
        (lambda m: m.extremes([np.ones(2)]), TypeError, r"x: float64"),
        (lambda m: m.planes([1.5], [1]), TypeError, r"a: float64, b: int64.*\(int32, int32\)"),
        (lambda m: m.add(1j, 1), TypeError, "a: complex128"),
        (lambda m: m.add(None, 1), TypeError, "a: object"),
        (lambda m: m.add(np.ma.ones(2), 1), TypeError, "masked"),
        (lambda m: m.add([[1], [1, 2]], 1), ValueError, "add: a cannot be made an array"),
        (lambda m: m.add(np.int32([1]), 2**31), OverflowError, "b holds 2147483648"),
        (lambda m: m.planes([-(2**40)], [1]), OverflowError, "int32 cannot"),
        (lambda m: m.dot(X, values(3, 3)), ValueError, r"\(2,\) in a, \(3,\) in b"),
        (lambda m: m.dot(X, values(2, 1)), ValueError, r"b has shape \(2, 1\).*N = 3"),
        (lambda m: m.dot(X, X.T, axis=0), ValueError, "do not broadcast"),
        (lambda m: m.dot(X, X[:1], axis=0), ValueError, "with axis 0 moved"),
        (lambda m: m.dot(X, 1), ValueError, "at least 1 dimension"),
        (lambda m: m.dot(X, X, axis=2), np.exceptions.AxisError, "dot: a: axis 2"),
        (lambda m: m.dot(X, X, axis=(0,)), TypeError, "must be an int"),
        (lambda m: m.dot(X, X, out=np.ones(2, int)), TypeError, "int64, which cannot take"),
        (lambda m: m.dot(X, X, out=np.ones(3, "f")), ValueError, r"out has shape \(3,\)"),
        (lambda m: m.dot(X, X, out=[0, 0]), TypeError, "out must be an array"),
        (lambda m: m.accumulate([1.0], [1.0]), TypeError, "total is written"),
        (lambda m: m.accumulate(np.ones(3, "e"), X[0]), TypeError, r"float16 \(written\)"),
        (lambda m: m.accumulate(np.ones(3, ">f4"), X[0]), TypeError, "swapped byte order"),
        (lambda m: m.accumulate(values(3), X), ValueError, "cannot be broadcast"),
        (lambda m: m.weighted(X, "sum"), ValueError, "one of those built"),
        (lambda m: m.strict([1.0]), TypeError, "must be an array"),
    ],
)
def test_refusals(pkg, call, error, message):
    with pytest.raises(error, match=message):
        call(pkg)


def test_tensors_stay_tensors_with_gradients_and_compile(pkg):
    a, b = torch.randn(3, 4, requires_grad=True), torch.randn(3, requires_grad=True)

    def ours(a, b):
        return pkg.add(2, pkg.dot(a, b.half(), axis=0).detach()), pkg.dot(a, b, axis=0)

    importlib.import_module("styled.torch")
    for function in (ours, torch.compile(ours, fullgraph=True, backend="eager")):
        shifted, found = function(a, b)
        torch.testing.assert_close(shifted, 2 + b.half().float() @ a)
        gradients = [torch.autograd.grad(y.square().sum(), (a, b)) for y in (found, b @ a)]
        torch.testing.assert_close(*gradients)
    assert pkg.dot([1, 2], torch.ones(2)).dtype is torch.float64


def test_a_tensor_of_no_dimensions_is_a_number_unless_it_needs_a_gradient(pkg):
    assert pkg.weighted(torch.ones(2), "each", shift=torch.tensor(2.0)).tolist() == [3, 3]
    with pytest.raises(TypeError, match="must be a float"):
        pkg.weighted(torch.ones(2), "each", shift=torch.tensor(2.0, requires_grad=True))


def test_jax_arrays_widen_as_numpys_do_even_without_x64(pkg):
    jax = pytest.importorskip("jax")
    a, b = values(3, 4), np.int32([2**24 + 1, 1, 0])
    with jax.default_device(jax.devices("cpu")[0]):
        found = pkg.dot(jax.numpy.asarray(a), jax.numpy.asarray(b), axis=0)
    assert isinstance(found, jax.Array)
    assert_same(np.asarray(found), b @ a)


def test_an_unknown_style_is_refused():
    with pytest.raises(AuthorError, match="`numba` is not a style"):
        build({"f": op(abs, {"x": "float32[N]"}, style="numba")})


def test_no_axis_where_a_constant_moves_the_named_dimension(pkg):
    x = np.arange(9, dtype=np.float32).reshape(3, 3)
    np.testing.assert_array_equal(pkg.turned(x, 0), x.T + 1)
    with pytest.raises(TypeError, match="axis"):
        pkg.turned(x, 0, axis=0)
