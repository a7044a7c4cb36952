"""What the interpreter cannot show: the PTX, the assembler's reports, and the images."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from aot.cuda.generate import generate
from aot.cuda.model import Request, Resources
from aot.cuda.schedule.text import parse_schedule
from aot.cuda.toolchain.compile import PTX, Compiled, Compiler, _to_ptx, assembler_for
from aot.errors import AuthorError
from aot.store.cache import Cache, default_cache_folder
from tests.cuda.programs import PROGRAMS

CACHE = default_cache_folder() / "cuda"
COMPILER = Compiler(["sm_90", PTX], Cache(CACHE))


def first_step(name):
    return PROGRAMS[name].at(PROGRAMS[name].sizes[0]).steps[0]


def ptx_of_default(name, sizes, step=0):
    trial = PROGRAMS[name].at(sizes)
    route = next(trial.steps[step].default_routes(COMPILER, trial.call().fits))
    return COMPILER.compile(route.launches[0].source).images[PTX].decode()


def accesses(ptx, kind):
    return re.findall(rf"\b{kind}\.global\S*", ptx)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("rms_norm", {"M": 3, "N": 4096}),
        ("rms_norm", {"M": 3, "N": 64}),
        ("gelu", {"...": 3, "N": 72}),
        ("rotate", {"M": 3, "N": 64}),
        ("rotate_normalized", {"M": 3, "N": 64}),
        ("softmax_cumsum", {"M": 3, "N": 4000}),
    ],
)
def test_aligned_rows_move_in_sixteen_bytes(name, sizes):
    ptx = ptx_of_default(name, sizes)
    assert all(".v4.b32" in access for access in accesses(ptx, "ld") + accesses(ptx, "st"))


@pytest.mark.parametrize("length", [1001, 50257])
def test_odd_rows_do_too_but_for_their_ends(length):
    ptx = ptx_of_default("softmax_infinite", {"M": 200, "N": length})
    for kind in ("ld", "st"):
        narrow = [access for access in accesses(ptx, kind) if ".v4.b32" not in access]
        assert len(narrow) < min(3, len(accesses(ptx, kind)))  # Triton 3.6 loads the ends twice


def test_short_rows_need_no_shared_memory():
    assert ".shared" not in ptx_of_default("rms_norm", {"M": 3, "N": 64}).partition(".entry")[2]


def test_float32_keeps_subnormals_nans_and_exact_division():
    assert "max.NaN.f32" in ptx_of_default("pool", {"M": 9, "N": 9})
    ptx = ptx_of_default("softmax", {"M": 3, "N": 1000})
    assert not re.search(r"(add|sub|mul|fma\.rn|max)\S*\.ftz|div\.(full|approx)", ptx)


def test_only_16_bit_results_take_approximate_instructions():
    assert "ex2.approx.f32" in ptx_of_default("softmax_infinite", {"M": 4, "N": 1000})
    assert "ex2.approx.f32" not in ptx_of_default("softmax", {"M": 4, "N": 1000})


def test_an_assert_is_kept_and_names_no_path():
    ptx = ptx_of_default("gather", {"M": 5, "N": 24, "K": 9})
    texts = [bytes(map(int, x.split(","))) for x in re.findall(r"\] = \{([\d, ]+)\}", ptx)]
    assert "__assertfail" in ptx and b"index out of range: from i, into a dimension of M" in texts
    assert not any(b"/" in text for text in texts) and str(Path.cwd()) not in ptx
    assert ".version 8.0" in ptx and ".target sm_80" in ptx


@pytest.mark.parametrize(
    "name", ["scatter_amax_uint8", "scatter_prod_float32", "float8", "functions_float64", "cummax"]
)
def test_the_general_route_compiles(name):
    for step in PROGRAMS[name].at(PROGRAMS[name].sizes[0]).steps:
        *_, general = step.default_routes(Compiler([]))
        assert COMPILER.compile(general.launches[0].source).resources["sm_90"].registers > 0


def test_the_address_and_each_predicate_get_a_magic_zero_of_their_own():
    schedule = parse_schedule("rows 1x128x4 warps=4 unroll=4 magic_zero")
    source = first_step("sum").route(schedule).launches[0].source
    assert re.search(r"\n    zero\d+, zero\d+ = ", source.body.partition("for step")[2])
    plain = first_step("sum").route(replace(schedule, magic_zero=False)).launches[0].source
    assert COMPILER.compile(source).images[PTX] != COMPILER.compile(plain).images[PTX]


@pytest.mark.parametrize("name", ["softmax", "gelu"])
def test_the_passes_that_are_left_out_change_nothing(name):
    source = next(first_step(name).default_routes(Compiler([]))).launches[0].source
    authored = SimpleNamespace(
        triton_input=lambda: replace(source.triton_input(), is_authored=True)
    )
    assert _to_ptx(source).text == _to_ptx(authored).text


def test_a_schedule_that_spills_gives_way():
    class SpillsIfUnrolled:
        def compile(self, source):
            spilled = 0 if "for step" in source.body and source.body.count("tl.load") < 3 else 512
            return Compiled("", 0, 0, False, {}, {"sm_90": Resources(255, spilled, 0)})

    schedules = [x.schedule for x in first_step("sum").default_routes(SpillsIfUnrolled())]
    assert schedules and not any("resident" in schedule for schedule in schedules)
    assert not any("unroll" in schedule for schedule in schedules)


def test_the_oldest_assembler_is_used_and_an_unknown_gpu_is_refused():
    assert {assembler_for(x).version[0] for x in ("sm_80", "sm_90", "sm_100", "sm_120")} == {12}
    with pytest.raises(AuthorError, match="cannot assemble for sm_990"):
        assembler_for("sm_990")


def test_equal_kernels_are_stored_once():
    plan = PROGRAMS["negate"].at({"N": 9}).plan
    one, two = (
        generate([Request(x, plan) for x in labels], ["sm_90"], CACHE, jobs=1)
        for labels in ("a", "ab")
    )
    assert two.images == one.images and two.units[0] == two.units[1]
    assert one.oldest_drivers == {"sm_90": 525, "ptx": 525}
