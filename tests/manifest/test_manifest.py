import datetime

import pytest

from aot.errors import AuthorError, Origin
from aot.ir.dtypes import DType
from aot.ir.expr import FALSE, TRUE
from aot.ir.index import Size, Symbol, as_index
from aot.ir.node import substitute
from aot.ir.tensor import LEADING
from aot.manifest.load import load_project, parse_op
from aot.manifest.model import ArrayType, Dimension, ScalarType
from aot.manifest.targets import parse_cpu, parse_cuda

M, K = Size("M"), Size("K")
MANIFEST = """\
[project]
name = "my-kernels"
description = '''
[tool.aot.ops.scale]
'''

[tool.aot.ops.scale]
function = "ops:scale"
sizes = [
  { N = 8 },
]
args = { x = "T[N]", by = "float" }
dtypes = { T = ["float32"] }
"""


def declare(args, **table):
    return parse_op("f", {"function": "ops:f", "args": args, **table}, Origin("manifest", 1))


def array(dtype, *extents, **marks):
    return ArrayType(dtype, tuple(Dimension(as_index(extent)) for extent in extents), **marks)


def load(folder, text):
    (folder / "pyproject.toml").write_bytes(text.encode())
    return load_project(folder)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("float", ScalarType(float)),
        ("bool ?", ScalarType(bool, optional=True)),
        ("int = K", ScalarType(int, K)),
        ("float32[]", array(DType.float32)),
        ("float32[M, 3]", array(DType.float32, M, 3)),
        (" torch.float32 [ M + 2 , 2*K, ] ", array(DType.float32, M + 2, 2 * K)),
        ("bf16[..., K]!", array(DType.bfloat16, LEADING, K, written=True)),
        ("torch.long[K, M*K]!?", array(DType.int64, K, M * K, written=True, optional=True)),
        ("np.uint8[M, (M+1)//2]", array(DType.uint8, M, (M + 1) // 2)),
        ("Half[M | 1]", ArrayType(DType.float16, (Dimension(as_index(M), True),))),
    ],
)
def test_types(text, expected):
    assert declare({"x": text}).args["x"] == expected


def test_each_dtype_table_gives_its_own_combinations():
    tables = [{"A": ["f32", "f16"], "B": "int8"}, {"B": ["int8", "int64"], "A": "float32"}]
    choices = declare({"a": "A[]", "b": "B[]"}, dtypes=tables).dtypes
    assert [f"{choice['A']} {choice['B']}" for choice in choices] == [
        "float32 int8",
        "float16 int8",
        "float32 int64",
    ]


def test_constants_keep_equal_values_of_different_types():
    constants = declare({}, constants={"a": [1, 1.0, True, 1], "b": [[0, 1]], "c": "x"}).constants
    assert repr(dict(constants)) == "{'a': (1, 1.0, True), 'b': ((0, 1),), 'c': ('x',)}"


@pytest.mark.parametrize(
    "text",
    [
        "M <= 2**2",
        "M % K == 0",
        "1 < M <= K",
        "M in (2, 5) or not K != 3",
        "M not in [1, K] and M // 2 > shift",
        "M * K >= 6 - shift",
    ],
)
def test_conditions_mean_what_python_says(text):
    (requirement,) = declare({"x": "float32[M, K]", "shift": "int"}, require=text).require
    for m, k, shift in ((m, k, s) for m in range(7) for k in range(1, 5) for s in (-1, 2)):
        values = {M: as_index(m), K: as_index(k), Symbol("shift"): as_index(shift)}
        expected = eval(text, {"M": m, "K": k, "shift": shift})
        assert substitute(requirement.condition, values) is (TRUE if expected else FALSE)


@pytest.mark.parametrize(
    ("args", "table", "words"),
    [
        ({"x": "flaot32[N]"}, {}, "Did you mean `float32`"),
        ({"x": "float[N]"}, {}, "`float32` or `float64`"),
        ({"x": "T[N]"}, {}, "dtypes = { T ="),
        ({"x": "float32"}, {}, "give an array its shape"),
        ({"x": "float32(N)"}, {}, "cannot read"),
        ({"x": "float32[2K]"}, {}, "cannot read `2K`"),
        ({"x": "float32[N/2]"}, {}, "is not a size"),
        ({"x": f"float32[+{'-' * 398}N]"}, {}, "is not a size"),
        ({"x": "float32[-1]"}, {}, "is negative"),
        ({"x": "float32[..., ...]"}, {}, "one `...`"),
        ({"x": "float32[M*N]"}, {}, "no argument tells the size `M`"),
        ({"x": "float32[M+N]", "y": "float32[N]?"}, {}, "args: without `y`, no argument tells"),
        ({"x": "float32[N|1]!"}, {}, "cannot be broadcast"),
        ({"x": f"float32[{'1,' * 11}]"}, {}, "limit of 10"),
        ({"x": "float32[9**99]"}, {}, "limit of 2**62"),
        ({"x": "float32[N]", "N": "int"}, {}, "int=N"),
        ({"x": "float32[N]"}, {"constants": {"k": [1, "1"]}}, "`1` is there as a string too"),
        ({"out": "float"}, {}, "reserved"),
        ({"x": 3}, {}, "args.x: expected a string"),
        ({f"b{n}": "bool" for n in range(9)}, {}, "512 variants"),
        ({f"a{n}": "float" for n in range(201)}, {}, "limit of 200"),
        ({f"a{n}": f"int8[..., N{n}]" for n in range(61)}, {}, "61 sizes"),
        ({"\u00b5": "float"}, {}, "Write `\u03bc`"),
        ({"x": "float32[\u00b5]", "n": "int=\u00b5"}, {}, "Write `\u03bc`"),
        ({}, {"constants": {"day": datetime.date(2020, 1, 1)}}, "a date"),
        ({"x": f"float32[{'-' * 398}N]"}, {"sizes": {"M": 1}}, "no size in `args`"),
        ({"x": "float32[N]"}, {"dtypes": {"T": "f32"}}, "no argument has the dtype `T`"),
        ({"x": "float32[N]"}, {"requires": []}, "Did you mean `require`"),
        ({"x": "float32[N]"}, {"require": ["n > 1"]}, "Did you mean `N`"),
        ({"x": "float32[N]"}, {"require": ["N"]}, "is not a condition"),
        ({"x": "float32[N]"}, {"require": ["N < 0"]}, "never holds"),
        ({"x": "float32[N]"}, {"require": "N < 9", "sizes": {"N": 9}}, "breaks `N < 9`"),
        ({"x": "float32[N]"}, {"samples": {"x": [1, 1]}}, "no value lies"),
        ({"x": "float32[N]"}, {"constants": {"x": 1}}, "in `args` too"),
        ({"x": "float32[N]"}, {"backward": ["y"]}, "`y` is not an array"),
        ({"x": "float32[N]"}, {"function": "ops.f"}, "module:attribute"),
    ],
)
def test_mistakes_name_the_cause(args, table, words):
    with pytest.raises(AuthorError) as caught:
        declare(args, **table)
    assert words in str(caught.value)


def test_targets_may_be_spelled_many_ways():
    assert parse_cuda(["SM_90", "9.0", 8.6, 120, "sm100a"]) == (
        "sm_86",
        "sm_90",
        "sm_100",
        "sm_120",
    )
    assert parse_cuda("none") == ()
    assert parse_cpu("AVX-512, avx2") == ("baseline", "avx2", "avx512")
    with pytest.raises(AuthorError, match="sm_80"):
        parse_cuda("7.5")


@pytest.mark.parametrize("text", [MANIFEST, "\ufeff" + MANIFEST.replace("\n", "\r\n")])
def test_defaults_and_lines(tmp_path, text):
    project = load(tmp_path, text)
    assert (project.module, project.name, project.path) == ("my_kernels", "my_kernels", tmp_path)
    assert project.cpu == ("baseline", "avx2", "avx512", "amx")
    assert project.cuda == ("sm_80", "sm_90", "sm_100", "sm_120")
    assert project.ops["scale"].origin.line == 7


def test_every_op_s_mistake_is_reported_at_its_line(tmp_path):
    with pytest.raises(AuthorError) as caught:
        load(tmp_path, MANIFEST.replace("T[N]", "T[N") + "[tool.aot.ops.other]\nargs = {}\n")
    assert "pyproject.toml:12: tool.aot.ops.scale.args.x: cannot read" in str(caught.value)
    assert "pyproject.toml:14: tool.aot.ops.other.function: this key is" in str(caught.value)


@pytest.mark.parametrize(
    ("addition", "words"),
    [
        ("[tool.aot]\nformat = 2", "Upgrade aotwheel"),
        ("[tool.aot]\nmodul = 'a'", "Did you mean `module`"),
        ("[tool.aot]\npath = 'nowhere'", "there is no"),
        ("[tool.aot.ops.scale_plan]", "own use for the name"),
        ("[tool.aot.ops.name]", "own use for the name"),
        ('[tool.aot]\npath = "a\\u0000"', "there is no"),
        ("[tool.aot.externs]\nmedian = {}", "namespace::op"),
        ("[tool.aot", "not valid TOML"),
        ("x =\u00a01", r"toml:14: not valid TOML.*\n.*'x =\\xa01'"),
        pytest.param("x = " + "[" * 5000, "not valid TOML", id="nested"),
    ],
)
def test_project_mistakes(tmp_path, addition, words):
    with pytest.raises(AuthorError, match=words):
        load(tmp_path, MANIFEST + addition)


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 14)])
def test_another_encoding_is_named(tmp_path, encoding, line):
    (tmp_path / "pyproject.toml").write_text(MANIFEST + "# café", encoding)
    with pytest.raises(AuthorError, match=f"toml:{line}: the text is not UTF-8"):
        load_project(tmp_path)


def test_lines_are_counted_past_a_long_list(tmp_path):
    text = MANIFEST.replace("  { N = 8 },\n", "  { N = 8 },\n" * 3000).replace("T[N]", "T[N")
    with pytest.raises(AuthorError, match="toml:3011: "):
        load(tmp_path, text)


def test_the_keys_of_the_check():
    declared = declare({"x": "float32[N]"}, tolerance=1e-9, verify=False)
    assert (declared.tolerance, declared.verify) == (1e-9, False)
    for table in ({"tolerance": -1e-3}, {"tolerance": 1}, {"tolerance": "1e-3"}, {"verify": 0}):
        with pytest.raises(AuthorError):
            declare({"x": "float32[N]"}, **table)
