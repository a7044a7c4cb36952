"""Any strides and alignment are right; common views are not copied; overlap is found exactly."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

SEEDED = settings(max_examples=200, deadline=None, derandomize=True, database=None)


@st.composite
def views(draw, shape, dtype, written=False):
    """Permuted, stepped, reversed and misaligned; for an input, also broadcast."""
    steps = [draw(st.sampled_from([1, 1, 1, 2, -1, *[0] * (not written)])) for _ in shape]
    strides, span = [0] * len(shape), np.dtype(dtype).itemsize + draw(st.sampled_from([0, 0, 0, 1]))
    order = draw(st.one_of(st.just(range(len(shape))), st.permutations(range(len(shape)))))
    for dim in reversed(order):
        strides[dim] = steps[dim] * span
        span *= max(abs(steps[dim]) * shape[dim], 1) + draw(st.sampled_from([0, 0, 1]))
    offset = draw(st.sampled_from([0, 0, 1, 8]))
    offset += sum(-step * max(n - 1, 0) for step, n in zip(strides, shape, strict=True) if step < 0)
    memory = np.random.default_rng(span).integers(0, 60, span + 16, np.uint8)
    return np.ndarray(shape, dtype, memory, offset, strides)


SHAPES = st.lists(st.sampled_from([0, 1, 1, 2, 2, 3, 3, 5, 35]), min_size=1, max_size=6).filter(
    lambda shape: math.prod(shape) < 20_000
)


@SEEDED
@given(st.data(), SHAPES, st.sampled_from(["u1", "i2", "f4", "i8"]))
def test_every_layout_is_copied_exactly_and_nothing_else_is_written(pkg, data, shape, dtype):
    x, out = data.draw(views(shape, dtype)), data.draw(views(shape, dtype, written=True))
    memory = out.base.copy()
    offset = out.ctypes.data - out.base.ctypes.data if out.size else 0
    np.ndarray(shape, dtype, memory, offset, out.strides)[...] = x
    pkg.same(x, out=out)
    np.testing.assert_array_equal(out.base, memory)


@SEEDED
@given(st.data(), SHAPES)
def test_leading_dimensions_are_coalesced_jointly(pkg, data, shape):
    x, y = data.draw(views(shape, "u1", written=True)), data.draw(views(shape, "u1"))
    expected = x + y
    pkg.bump(x, y)
    np.testing.assert_array_equal(x, expected)
    a, b = data.draw(views(shape, "f4")), data.draw(views(shape, "f4"))
    np.testing.assert_array_equal(pkg.add(a, b), a + b)


@pytest.mark.parametrize(
    "shape", [(1, 300_001), (1031, 517), (50_000, 3), (3, 50_000), (7, 33, 700)]
)
def test_large_copies(pkg, shape):
    x = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    for view in (x.T, x[..., ::-2], np.moveaxis(x, 0, -1)):
        np.testing.assert_array_equal(pkg.same(view), view)
        np.testing.assert_array_equal(pkg.same(x, out=np.empty_like(x, order="F")), x)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "i8"])
def test_transposed_copies_at_every_edge(pkg, dtype):
    for shape in itertools.product((2, 3, 8, 15, 16, 17, 64, 65, 83, 130), repeat=2):
        x = np.random.default_rng(0).integers(0, 256, shape).astype(dtype)
        np.testing.assert_array_equal(pkg.same(x.T), x.T)
        np.testing.assert_array_equal(pkg.same(x[::-1].T), x[::-1].T)


def workspace_for_add(pkg, x):
    ffi, tensor = pkg.runtime.ffi, pkg.runtime.tensor
    size, dense = ffi.new("size_t*"), tensor(np.ascontiguousarray(x))
    assert pkg.runtime.lib.calls_add_plan(tensor(x), dense, 1, ffi.NULL, size) == 0
    return size[0]


def test_slices_and_permuted_heads_run_in_place(pkg):
    x = np.zeros((4, 6, 10, 64), np.float32)
    for view in (x[..., 3:40], x.transpose(0, 2, 1, 3), x[::-1, 1:5, ::3], x[None, :, None, ::2]):
        assert workspace_for_add(pkg, view) == 0
    assert workspace_for_add(pkg, np.broadcast_to(x[0, 0, 0], x.shape)) == 0
    assert workspace_for_add(pkg, x[..., ::2]) >= x.nbytes // 2


def test_a_broadcast_that_must_be_repacked_is_copied_once(pkg):
    assert 0 < workspace_for_add(pkg, np.broadcast_to(np.float32(1), (1000, 64))) <= 512


def bytes_of(view):
    start = view.ctypes.data
    places = itertools.product(*map(range, view.shape), range(view.itemsize))
    return [start + int(np.dot(place, (*view.strides, 1))) for place in places]


@settings(SEEDED, max_examples=600)
@given(
    st.data(), st.lists(st.integers(1, 4), min_size=1, max_size=3), st.sampled_from(["u1", "f4"])
)
def test_overlap_is_refused_exactly_when_bytes_are_shared(pkg, data, shape, dtype):
    memory = np.zeros(1000, np.uint8)
    layouts = st.tuples(st.integers(480, 520), st.tuples(*[st.integers(-40, 40)] * len(shape)))
    x, out = (np.ndarray(shape, dtype, memory, *data.draw(layouts)) for _ in range(2))
    read, written = bytes_of(x), bytes_of(out)
    if len(set(written)) == len(written) and (read == written or set(read).isdisjoint(written)):
        pkg.same(x, out=out)
    else:
        with pytest.raises(ValueError, match="overlap"):
            pkg.same(x, out=out)


def test_disjoint_views_of_one_large_buffer(pkg):
    x = np.random.default_rng(0).random((600, 600), np.float32)
    for source, target in [
        (x[:, :300], x[:, 300:]),
        (x[:, ::2], x[:, 1::2]),
        (x[::2, :300].T, x[1::2, 300:]),
        (x[:400:2, :4], x[::3, 4:8]),
        (x.ravel()[:180_000:2], x.ravel()[1::4]),
    ]:
        np.testing.assert_array_equal(pkg.same(source, out=target), source)


def test_an_elementwise_op_may_write_its_own_argument(pkg):
    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    for view in (x, x.T):
        expected = 2 * view
        np.testing.assert_array_equal(pkg.add(view, view, out=view), expected)
