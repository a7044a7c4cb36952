"""A case that `aot bench` cannot time is still listed."""

from types import SimpleNamespace

from aot.driver import bench
from tests.trace.tracing import trace


def test_a_case_that_eager_lacks_is_named(monkeypatch):
    def lacking(x):
        raise NotImplementedError("no kernel for Half\nand a long list of back ends")

    monkeypatch.setattr(bench, "load_function", lambda project, name: lacking)
    monkeypatch.setattr(bench, "ops_of", lambda project, package: SimpleNamespace(function=abs))
    monkeypatch.setattr(bench.torch, "compile", lambda function, dynamic: function)
    monkeypatch.setattr(bench.torch.compiler, "reset", lambda: None)
    traced = trace(lambda x: x + 1, {"x": "T[N]"}, dtypes={"T": ["float16"]})
    assert [*bench.measure_op(None, traced, None, "cpu")] == [
        bench.Skipped("function float16", "eager cannot run it: no kernel for Half")
    ]
