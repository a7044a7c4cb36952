"""Products and attention on a real GPU, at sizes that reach each of their default schedules."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from aot.driver.options import available_cpus
from aot.reference.check import Expected
from tests.cuda.products import PRODUCTS
from tests.harness import build, op

pytestmark = pytest.mark.gpu

MATRICES = ((1800, 1800, 136), (1801, 1795, 67), (200, 328, 264), (5, 3000, 520), (3, 3001, 259))
SMALL_TILES = ((1000, 520, 72), (12, 520, 264), (5, 520, 2504))
LONG = ((40, 24, 5000), (17, 35, 4099))
IMAGES = ((3, 72, 136, 22, 24), (2, 5, 40, 31, 29), (1, 300, 17, 3, 5), (5, 16, 131, 13, 13))
LARGE_IMAGES = ((8, 16, 72, 24, 24), (12, 16, 136, 40, 40), (20, 8, 40, 40, 40))
HEADS = ((2, 2, 300, 520), (3, 1, 1, 3001), (1, 2, 7, 700))


def sizes_for(name):
    case = PRODUCTS[name]
    first = case.sizes[0]
    yield from case.sizes
    if name == "int8":
        yield from ({"M": m, "N": n, "K": k} for m, n, k in ((1800, 220, 18), (190, 31, 33)))
    elif name == "int4":
        yield from ({"M": m, "N": n, "G": 9} for m, n in ((1, 1001), (40, 200), (300, 328)))
    elif name == "constant":
        yield {"M": 5000}
    elif "S" in first:
        depths = [{"D": x} for x in (40, 128, 200, 264)] if "D" in first else [{}]
        yield from (dict(zip("BHMS", x, strict=True)) | y for x in HEADS for y in depths)
    elif "C" in first:
        yield from (dict(zip("BCOHW", x, strict=True)) for x in IMAGES + LARGE_IMAGES)
    else:
        names = ("..." if "..." in first else "M", "N", "K")
        yield from (first | dict(zip(names, x, strict=True)) for x in MATRICES + SMALL_TILES + LONG)


@pytest.fixture(scope="module")
def built():
    ops = {name: op(x.function, x.args, samples=x.samples or {}) for name, x in PRODUCTS.items()}
    architectures = {"sm_80", "sm_{}{}".format(*torch.cuda.get_device_capability())}
    return build(ops, cuda=tuple(architectures), jobs=available_cpus(), keep_going=True)


@pytest.mark.parametrize("name", PRODUCTS)
def test_each_gives_eagers_answer_and_repeats_its_bits(built, name):
    """Run it with AOT_CUDA=ptx too, for the schedules that every GPU has."""
    assert name not in built.failures, built.failures[name]
    case, kernel, problems = PRODUCTS[name], getattr(built.module, name), []
    for sizes in sizes_for(name):
        arguments = case.at(sizes).arguments
        on_gpu = tree_map_only(torch.Tensor, torch.Tensor.cuda, arguments)
        if problem := Expected(case.traced, case.function, arguments).mismatch(kernel, on_gpu):
            problems.append((sizes, problem))
        if name != "accumulate":
            torch.testing.assert_close(
                kernel(**on_gpu), kernel(**on_gpu), rtol=0, atol=0, equal_nan=True
            )
    assert not problems
