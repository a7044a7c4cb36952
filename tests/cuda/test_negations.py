"""The assembler's faults with negations, and the fences against them, as the SASS shows them."""

import re
import subprocess

import pytest

from aot.cuda.emit.source import Source
from aot.cuda.toolchain.compile import PTX, Compiler, assemble, assembler_for, assemblers_for
from aot.cuda.toolchain.negations import has_risky_negation
from aot.errors import AuthorError
from aot.store.cache import Cache, default_cache_folder
from tests.cuda.cases import Case
from tests.cuda.test_compiled import accesses

CACHE = Cache(default_cache_folder() / "cuda")
# Each with the number of negations that its result needs.
FORMULAS = {
    "tl.maximum(tl.abs(a), tl.abs(b))": 2,
    "tl.minimum(tl.minimum(b, -a), c)": 1,
    "tl.maximum(tl.maximum(b, 0 - a), c)": 1,
    "tl.maximum(tl.maximum(b, a * -1), c)": 1,
    "tl.maximum(tl.maximum(b, ~a + 1), c)": 1,
    "tl.minimum(tl.where(b < -a, b, -a), c)": 1,
    "tl.minimum(tl.minimum(b, (-a.to(tl.int64)).to(tl.int32)), c)": 1,
    "tl.maximum(tl.maximum(b.to(tl.uint32), (-a).to(tl.uint32)), c.to(tl.uint32))": 1,
    "(tl.abs(a) <= c) & (tl.abs(b) <= c)": 2,
}


def kernel(formula, kind="i32", target=PTX, lanes=32):
    loads = [f"{x} = tl.load(x + {lanes * n} + at)" for n, x in enumerate("abc")]
    body = [f"at = tl.arange(0, {lanes})", *loads, f"tl.store(y + at, {formula})"]
    return Source("", (("x", f"*{kind}", 16), ("y", "*i32", 16)), "\n".join(body), 1, target=target)


def ptx_of(source):
    return Compiler([PTX], CACHE).compile(source).images[PTX].decode().rstrip("\0")


def sass_of(ptx, architecture, assembler, folder):
    suffix = "a" * (f".target {architecture}a" in ptx)
    cubin, _, _ = assemble(ptx, assembler, [f"--gpu-name={architecture}{suffix}"])
    (folder / "kernel.cubin").write_bytes(cubin)
    command = [assembler.path.with_name("nvdisasm"), "-c", folder / "kernel.cubin"]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def negations_in(sass):
    return len(re.findall(r"-U?R\d|IABS|VIADD\S* \S+, \S+, 0x1\b|IADD3 .*, 0x1, RZ", sass))


def test_with_no_fence_the_assembler_drops_a_negation(tmp_path):
    assembler = assembler_for("sm_90")
    if not (12, 8) <= assembler.version < (13, 4):
        pytest.skip("this assembler does not have the fault")
    ptx = """
        .version 8.0
        .target sm_80
        .address_size 64
        .visible .entry kernel(.param .u64 x) {
            .reg .b64 %rd; .reg .b32 %r<7>;
            ld.param.u64 %rd, [x];
            ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%rd];
            neg.s32 %r4, %r0; max.s32 %r5, %r1, %r4; max.s32 %r6, %r5, %r2;
            st.global.b32 [%rd], %r6;
        }
    """
    assert negations_in(sass_of(ptx, "sm_90", assembler, tmp_path)) == 0
    assert has_risky_negation(ptx)


@pytest.mark.parametrize(("formula", "count"), FORMULAS.items())
def test_negations_reach_the_gpu(formula, count, tmp_path):
    ptx = ptx_of(kernel(formula))
    for assembler in assemblers_for("sm_90"):
        assert negations_in(sass_of(ptx, "sm_90", assembler, tmp_path)) >= count


@pytest.mark.parametrize("target", ["sm_90", "sm_100"])
def test_so_do_those_of_a_kernel_for_one_gpu(target, tmp_path):
    ptx = ptx_of(kernel("tl.maximum(tl.abs(a), tl.abs(b))", target=target))
    assert negations_in(sass_of(ptx, target, assembler_for(target), tmp_path)) == 2


@pytest.mark.parametrize("target", [PTX, "sm_90"])
@pytest.mark.parametrize("kind", ["i8", "u8", "i16", "i64"])
def test_every_width_can_be_fenced(kind, target):
    formula = "tl.maximum(tl.maximum(tl.abs(a), -b), c).to(tl.int32) + (-c < a)"
    assert not has_risky_negation(ptx_of(kernel(formula, kind, target, lanes=256)))


@pytest.mark.parametrize("formula", ["-a", "tl.abs(a)"])
def test_a_negated_int16_is_extended_from_its_own_sign(formula, tmp_path):
    ptx = ptx_of(kernel(f"({formula}).to(tl.int32)", "i16"))
    sass = sass_of(ptx, "sm_80", assembler_for("sm_80"), tmp_path)
    assert re.search(r"(-R\d|IABS).*(PRMT [^;]*0x9910|SGXT)", sass, re.DOTALL)


def test_a_fenced_kernel_keeps_its_wide_loads():
    def compiled(function):
        trial = Case(function, dict.fromkeys("ab", "int32[N]")).at({"N": 4096})
        route = next(trial.steps[0].default_routes(Compiler([]), trial.call().fits))
        return ptx_of(route.launches[0].source)

    fenced, plain = (
        compiled(lambda a, b: a.maximum(-b).maximum(a * b)),
        compiled(lambda a, b: a + b),
    )
    assert "dynamic_smem_size" in fenced and any(".v4" in x for x in accesses(plain, "ld"))
    assert all(accesses(fenced, kind) == accesses(plain, kind) for kind in ("ld", "st"))


@pytest.mark.parametrize("formula", ["tl.abs(a) - b", "tl.maximum(tl.maximum(a - b, b), c)"])
def test_a_kernel_that_is_not_at_risk_gets_no_fence(formula):
    assert "dynamic_smem_size" not in ptx_of(kernel(formula))


def test_assembly_that_no_fence_reaches_is_refused():
    text = "{ .reg .b32 t; neg.s32 t, $1; max.s32 t, $2, t; max.s32 $0, t, $3; }"
    formula = f'tl.inline_asm_elementwise("{text}", "=r,r,r,r", [a, b, c], tl.int32, True, 1)'
    with pytest.raises(AuthorError, match="inline assembly"):
        ptx_of(kernel(formula))
