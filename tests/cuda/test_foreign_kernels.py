"""Kernels that were written for Triton's JIT: their targets, options and gradients."""

import pytest
import torch

from aot.commands import inspect
from aot.cuda.dispatches import dispatches_of
from aot.cuda.toolchain.compile import PTX, Compiler
from aot.driver.options import Options, available_cpus
from aot.errors import AuthorError
from aot.fuse.plan import make_plan
from aot.store.cache import Cache
from tests.cuda.standin import runner
from tests.harness import build, op
from tests.trace import foreign_launchers
from tests.trace.tracing import trace

VECTOR, SCALAR = {"x": "float32[N]"}, {"x": "float32[]"}
DOUBLING = ("persistent", "by_capability", "waiting", "waiting_by_capability")


def twice(x):
    return 2 * x


@pytest.fixture(scope="module")
def built():
    ops = {x: op(twice, VECTOR, cuda_function=getattr(foreign_launchers, x)) for x in DOUBLING}
    ops["scale"] = op(
        lambda x, weight: x * weight,
        {"x": "float32[M, N]", "weight": "float32[N]"},
        cuda_function=foreign_launchers.Scale.apply,
        require=["64 < N <= 128"],
        backward=True,
    )
    return build(ops, cuda=("sm_90",), jobs=available_cpus())


@pytest.fixture(scope="module")
def launches(built, tmp_path_factory):
    run = runner(tmp_path_factory.mktemp("driver"))

    def lines(name, *capabilities):
        code = f"""
            capabilities[:{len(capabilities)}] = {capabilities}
            ctypes.c_int.in_dll(driver, "shows_grids").value = 1
            for device in range({len(capabilities)}):
                call(device, "{name}")
        """
        return [line for line in run(code, built) if not line.startswith("launch")]

    return lines


def compiled(launcher, target, args=SCALAR, function=twice):
    table = {"cuda_function": f"{foreign_launchers.__name__}:{launcher}"}
    (variant,) = trace(function, args, **table).variants
    *_, step = dispatches_of(make_plan(variant.cuda_program))
    compiler = Compiler([target], Cache(Options().cache / "cuda"))
    if error := step.refusal(target, compiler):
        raise error
    route = next(step.default_routes(compiler))
    return route, compiler.compile(route.launches[0].source)


def test_a_cooperative_grid_is_sized_for_each_device(launches):
    first, second = (["load sm_90", "attribute 2 = 1", f"grid {n}"] for n in (108, 132))
    assert launches("persistent", 90, 90) == first + second


def test_each_device_takes_the_launch_for_its_target(launches):
    assert launches("by_capability", 90, 89) == ["load sm_90", "grid 3", "load ptx", "grid 2"]


def test_other_gpus_run_the_function_where_a_kernel_needs_sm_90(launches):
    authors = ["load sm_90", "attribute 6 = 1", "grid 5"]
    assert launches("waiting", 90, 86) == [*authors, "load ptx", "grid 1"]
    assert launches("waiting_by_capability", 90, 86) == [
        "load sm_90",
        "grid 9",
        "load ptx",
        "grid 1",
    ]


def test_the_cpu_runs_the_function_whatever_the_launcher_asks(built):
    for name in DOUBLING:
        assert getattr(built.module, name)(torch.ones(3)).tolist() == [2, 2, 2]


def test_inspect_names_the_authors_kernels(built, capsys):
    inspect._print_resources(built.record, each_kernel=True)
    assert "scale backward: scale_backward_kernel BLOCK=128" in capsys.readouterr().out


@pytest.mark.parametrize(("launcher", "args"), [("narrowing", SCALAR), ("waiting", VECTOR)])
def test_there_is_no_ptx_that_a_driver_could_not_assemble(launcher, args):
    assert compiled(launcher, "sm_90", args)[1].images["sm_90"]
    with pytest.raises(AuthorError, match="does not compile for ptx"):
        compiled(launcher, PTX, args)


def test_a_kernel_that_no_target_runs_is_refused():
    table = op(twice, SCALAR, cuda_function=foreign_launchers.narrowing)
    with pytest.raises(AuthorError, match="narrow_kernel does not compile for sm_80"):
        build({"narrow": table}, cuda=("sm_80",))


def test_a_config_that_overflows_tensor_memory_is_passed_over():
    args = {"a": "float16[512, 16]", "b": "float16[16, 256]"}
    route, _ = compiled("product", "sm_100", args, lambda a, b: a @ b)
    assert route.schedule.startswith("ROWS=128")


def test_debug_keeps_the_asserts():
    assert b"__assertfail" in compiled("asserting", PTX)[1].images[PTX]


def test_the_assembler_gets_its_options():
    usual, slow = (compiled(x, "sm_90", VECTOR)[1] for x in ("by_capability", "unoptimized"))
    assert len(slow.images["sm_90"]) > len(usual.images["sm_90"])
    with pytest.raises(AuthorError, match="takes no ptx_options"):
        compiled("unoptimized", PTX, VECTOR)
    with pytest.raises(AuthorError, match="no-such-flag"):
        compiled("with_a_wrong_flag", "sm_90", VECTOR)


def test_a_kernel_is_told_the_target_that_it_is_compiled_for():
    assert b"54321" in compiled("by_target_info", PTX, {"x": "int32[]"})[1].images[PTX]
    cubin = compiled("by_target_info", "sm_90", {"x": "int32[]"})[1].images["sm_90"]
    assert (12345).to_bytes(4, "little") in cubin


@pytest.mark.gpu
@pytest.mark.parametrize("name", DOUBLING)
def test_they_run(built, name):
    x = torch.randn(100_003, device="cuda")
    assert torch.equal(getattr(built.module, name)(x), 2 * x)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "length"), [(0, 80), (3, 77), (1000, 128)])
def test_the_authors_backward_runs_and_spares_the_cotangent(built, rows, length):
    shapes = (rows, length), (length,), (rows, length)
    x, weight, seed = (torch.randint(-4, 5, shape, device="cuda").float() for shape in shapes)
    inputs, before = (x.requires_grad_(), weight.requires_grad_()), seed.clone()
    found = torch.autograd.grad(built.module.scale(*inputs), inputs, seed)
    assert torch.equal(seed, before)
    assert all(map(torch.equal, found, torch.autograd.grad(x * weight, inputs, seed)))
