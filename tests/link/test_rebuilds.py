"""A second build, with the first one's cache, must see whatever changed."""

import numpy as np
import pytest
import torch

from aot.driver.failures import FailedOpsError
from aot.link.objects import Compiler
from aot.manifest.model import Extern
from aot.store import cache
from tests.harness import build, op


def test_a_reordered_write_changes_what_may_alias():
    def read_first(x, y):
        doubled = y * 2
        x.add_(1)
        return doubled

    def write_first(x, y):
        x.add_(1)
        return y * 2

    args, x = {"x": "float32[N]!", "y": "float32[N]"}, np.ones(3, np.float32)
    assert build({"f": op(read_first, args)}).module.f(x, x).tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="same array"):
        build({"f": op(write_first, args)}).module.f(x, x)


def test_a_pass_is_not_reused_when_only_eager_changes():
    def two_faced(x, by):
        return x * by if hasattr(by, "node") else x + 1

    args = {"x": "float32[N]", "by": "float"}
    build({"f": op(lambda x, by: x * by, args)}, name="faces", verify=True)
    with pytest.raises(FailedOpsError, match="differs from eager"):
        build({"f": op(two_faced, args)}, name="faces", verify=True)


def test_a_module_edited_during_a_build_has_a_key_of_its_own(tmp_path, monkeypatch):
    (file := tmp_path / "stage.py").write_text("new")
    during = cache.digest_of_modules([file])
    monkeypatch.setattr(cache, "_IMPORTED_AT", file.stat().st_ctime + 1)
    assert cache.digest_of_modules([file]) == cache.digest("new") != during


def test_adding_an_extern_recompiles_no_other_op(tmp_path, monkeypatch):
    @torch.library.custom_op("rebuilds::nothing", mutates_args=())
    def nothing(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    nothing.register_fake(torch.empty_like)
    (source := tmp_path / "nothing.c").write_text("int nothing(void) { return 0; }")
    keys, compile_ = [], Compiler.compile

    def noting_keys(compiler, sources, *rest):
        results = compile_(compiler, sources, *rest)
        keys.extend(x.key for each, x in zip(sources, results, strict=True) if each.about == "f")
        return results

    monkeypatch.setattr(Compiler, "compile", noting_keys)
    ops = {"f": op(lambda x: x * 2, {"x": "float32[N]"})}
    build(ops, compiler="g++")  # zig would first spend a minute on its C++ library
    ops["g"] = op(lambda x: nothing(x), {"x": "float32[N]"})
    build(ops, externs=[Extern("rebuilds::nothing", "nothing", (source,))], compiler="g++")
    assert len(keys) == 2 and keys[0] == keys[1]
