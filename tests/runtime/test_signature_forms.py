"""Each form of the signature language, at the call."""

import ast
import inspect
import itertools
import pickle
import pydoc
import re

import pytest
import torch

from tests.harness import build, op
from tests.runtime import kernels


def agrees(pkg, name, *arguments, **keywords):
    expected = getattr(kernels, name)(*arguments, **keywords)
    torch.testing.assert_close(getattr(pkg, name)(*arguments, **keywords), expected)


def test_optional_broadcast_and_bool_arguments(pkg):
    x = torch.randn(3, 5)
    masks = [torch.randn(shape) for shape in ((3, 5), (1, 5), (3, 1), (1, 1))]
    for rest in itertools.product(masks, (None, x[0]), (None, 0.5), (False, True)):
        agrees(pkg, "masked", x, *rest)
    agrees(pkg, "masked", x[:0], masks[-1])
    with pytest.raises(ValueError, match=re.escape("must be [B|1, S|1], with B = 3 (from x)")):
        pkg.masked(x, x[:2])


def test_an_integer_that_is_a_size(pkg):
    assert pkg.ramp(3, -(2**40)).tolist() == kernels.ramp(3, -(2**40)).tolist()
    assert pkg.ramp(0, 5).shape == (0,)
    assert pkg.ramp(2, 1, out=torch.empty(2, dtype=torch.int64)).tolist() == [1, 2]


def test_derived_sizes(pkg):
    agrees(pkg, "halves", torch.randn(6, 10))
    agrees(pkg, "halves", torch.randn(2, 0))
    agrees(pkg, "heads", torch.randn(2, 12), torch.randn(4))
    for call, message in [
        (lambda: pkg.halves(torch.ones(1, 2)), "no size M makes M + 2 equal 1"),
        (lambda: pkg.halves(torch.ones(4, 5)), "no size K makes 2*K equal 5"),
        (lambda: pkg.heads(torch.ones(2, 12), torch.ones(5)), "no size H makes D*H equal 12"),
        (lambda: pkg.lookup(torch.ones(2, 4)), "x has shape (2, 4), but must be [2, 3]"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            call()


def test_require(pkg):
    with pytest.raises(ValueError, match=re.escape("halves: needs K <= 100, but got K = 101")):
        pkg.halves(torch.ones(4, 202))
    with pytest.raises(ValueError, match="needs M % 2 == 0, but got M = 1"):
        pkg.halves(torch.ones(3, 2))


def test_a_branch_on_a_size_picks_its_variant(pkg):
    for size in range(8):
        agrees(pkg, "branch", torch.randn(size))


def test_a_size_that_no_variant_serves(pkg):
    with pytest.raises(ValueError, match=r"peak: needs .*N >= 1.*N = 0"):
        pkg.peak(torch.ones(2, 0))


def test_constants_are_picked_by_keyword(pkg):
    x = torch.randn(3, 4)
    agrees(pkg, "activate", x)
    agrees(pkg, "activate", x, kind="neg", dims=[1])
    with pytest.raises(ValueError, match=r"kind is 'gelu', but must be one of .*'relu', 'neg'"):
        pkg.activate(x, kind="gelu")


def test_mixed_constants_and_keyword_only_arguments(pkg):
    x = torch.randn(3)
    agrees(pkg, "padded", x, after=2)
    agrees(pkg, "padded", x, -4, fill="-inf", after=1)
    agrees(pkg, "padded", x, fill=0.0, after=0)
    assert str(inspect.signature(pkg.padded)) == "(x, before=None, *, after, fill=0, out=None)"


def test_an_op_of_no_arguments(pkg):
    assert [result.tolist() for result in pkg.ones()] == [[1, 1]]


def test_captured_tensors_and_temporaries(pkg):
    agrees(pkg, "lookup", torch.randn(2, 3))
    agrees(pkg, "outer_norm", torch.rand(70, 90) + 1)


def test_awkward_names_and_docstrings(pkg):
    x = torch.randn(3)
    agrees(pkg, "awkward", int=x, größe=x, const=2.0)
    assert pkg.awkward.__doc__.startswith(kernels.awkward.__doc__)


def test_a_docstring_that_is_not_utf_8():
    def negate(x):
        return -x

    negate.__doc__ = "Neg\0ates\ud800."
    module = build({"negate": op(negate, {"x": "float32[N]"})}).module
    assert module.negate.__doc__.startswith("Negates.")


def test_help_shows_signatures_and_docstrings(pkg):
    assert str(inspect.signature(pkg.add)) == "(x, y, alpha=1.0, *, out=None)"
    assert str(inspect.signature(pkg.bump)) == "(x, y)"
    assert str(inspect.signature(pkg.activate)) == "(x, *, kind='relu', dims=[0], out=None)"
    text = pydoc.render_doc(pkg, renderer=pydoc.plaintext)
    for part in ("Adds `alpha` times y to x.", "x: T[..., D]", "T is float32 or float64 or"):
        assert part in text


def test_the_stub_has_every_op(pkg):
    folder = kernels.built().folder
    stub = ast.parse((folder / "__init__.pyi").read_text())
    functions = {node.name: node for node in stub.body if isinstance(node, ast.FunctionDef)}
    assert list(functions) == list(kernels.OPS)
    assert ast.get_docstring(functions["awkward"]).strip() == pkg.awkward.__doc__
    assert "kind: _t.Literal['relu', 'neg']" in ast.unparse(functions["activate"].args)
    assert (folder / "py.typed").exists()


def test_ops_pickle_by_name(pkg):
    data = pickle.dumps(pkg.add)
    code = f"import pickle, calls; print(pickle.loads({data!r}) is calls.add)"
    assert kernels.run_python(code) == "True"
