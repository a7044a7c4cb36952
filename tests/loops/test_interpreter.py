"""The loop IR's checker and interpreter, on routines written by hand."""

import pytest
import torch

from aot.emit.listing import routine_text
from aot.ir.dtypes import DType
from aot.ir.expr import TRUE, at_least, const, load
from aot.ir.index import ZERO, Axis, Size, as_index, ceil_divide
from aot.ir.ops import Op
from aot.ir.reduce import Reduce, Scan, elementary
from aot.ir.tensor import temporary
from aot.loops.builder import Builder
from aot.loops.check import check_routine
from aot.loops.statements import Break, Write
from aot.loops.tiles import Lane, Mma, Stack, pick, shuffle
from aot.reference.loops import run_routine
from aot.reference.regions import Region, ScheduleError

N = Size("N")
F32 = DType.float32
X, Y = (temporary(F32, name, as_index(N)) for name in "xy")
LANE, ROW, DEPTH = (Lane(name, as_index(4)) for name in ("lane", "row", "depth"))
SUM = elementary(Op.ADD, F32)


def run(routine, x, y, **options):
    check_routine(routine)
    memory = {X: Region.of_tensor("x", x), Y: Region.of_tensor("y", y)}
    run_routine(routine, {"N": len(x)}, memory, **options)
    return y


def doubling(step=4, masked=True, merge=None):
    out, block = Builder(), Axis("block", ceil_divide(N, 4))
    at = block * step + LANE
    inside = at_least(N - 1, at) if masked else TRUE
    out.store(Write(Y, at, load(X, (at,), inside) * 2, inside, (LANE,), merge))
    return out.routine([block])


def test_a_sound_routine_runs():
    assert run(doubling(), torch.arange(10.0), torch.zeros(10)).tolist() == [*range(0, 20, 2)]


def test_a_planted_overrun_is_found():
    with pytest.raises(ScheduleError, match="reads offset 10, which is outside x"):
        run(doubling(masked=False), torch.arange(10.0), torch.zeros(10))


def test_a_gap_of_a_strided_array_is_outside_it():
    with pytest.raises(ScheduleError, match="writes offset 1, which is outside y"):
        run(doubling(), torch.arange(10.0), torch.zeros(20)[::2])


@pytest.mark.parametrize("merge", [None, SUM])
def test_a_planted_race_is_found(merge):
    with pytest.raises(ScheduleError, match="race for an element of y"):
        run(doubling(step=3, merge=merge), torch.arange(8.0), torch.zeros(8))


def test_atomic_merges_may_meet():
    got = run(doubling(step=3, merge=SUM), torch.ones(8), torch.zeros(8), atomic_merges=True)
    assert got.tolist() == [2, 2, 2, 4, 2, 2, 2, 0]


def test_a_read_of_unwritten_scratch_is_found():
    out = Builder()
    row = out.allocate("row", F32, 8)
    out.store(Write(row, LANE + 0, const(1, F32), TRUE, (LANE,)))
    out.store(Write(Y, LANE + 0, load(row, (LANE + 1,)), TRUE, (LANE,)))
    with pytest.raises(ScheduleError, match="never written"):
        run(out.routine([]), torch.zeros(4), torch.zeros(4))


def running_total():
    out = Builder()
    (total,), at = out.declare("total", [const(0, F32)], [LANE]), out.cursor("at", 0)
    with out.repeat_while(at_least(N, at + 4)):
        out.assign([total], [total + load(X, (at + LANE,))])
        out.move(at, at + 4)
        with out.only_if(total > 10):
            out.add(Break())
    out.store(Write(Y, ZERO, *Reduce((LANE,), (total,), SUM).components, TRUE, ()))
    return out.routine([])


def test_a_value_is_computed_again_once_what_it_reads_has_changed():
    assert run(running_total(), torch.arange(40.0), torch.zeros(1)).item() == sum(range(12))


def test_the_listing_shows_loops_and_tiles():
    text = routine_text(running_total())
    assert "var total0: float32[lane < 4] = 0.0" in text
    assert "while N - at1 - 4 >= 0:" in text


def test_operations_across_lanes():
    x = torch.arange(16.0)
    matrix, out = x.view(4, 4), Builder()
    left, right = load(X, (ROW * 4 + DEPTH,)), load(X, (DEPTH * 4 + LANE,))
    product = Mma(F32, left, right, const(1, F32), DEPTH)
    (running,) = Scan((LANE,), (product,), SUM).components
    flipped = Stack(F32, ROW, tuple(pick(running, ROW, 3 - at) for at in range(4)))
    moved = shuffle(flipped, LANE, [-1, 0, 1, 2], const(7, F32))
    out.store(Write(Y, ROW * 4 + LANE, moved, TRUE, (ROW, LANE)))
    wanted = torch.nn.functional.pad((matrix @ matrix + 1).cumsum(1).flip(0), (1, -1), value=7)
    assert torch.equal(run(out.routine([]), x, torch.zeros(16)).view(4, 4), wanted)


def test_the_checker_refuses_a_variable_out_of_scope():
    out = Builder()
    with out.loop("i", N) as at:
        out.store(Write(Y, at, const(0, F32), TRUE, ()))
    out.store(Write(Y, at, const(1, F32), TRUE, ()))
    with pytest.raises(AssertionError, match="out of scope"):
        check_routine(out.routine([]))


def test_the_checker_refuses_a_tile_that_does_not_fit_its_variable():
    out = Builder()
    out.declare("total", [load(X, (LANE,))], [])
    with pytest.raises(AssertionError, match="another type"):
        check_routine(out.routine([]))
