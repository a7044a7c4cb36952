"""What a call costs the check, in elements that eager's ops give."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from aot.ir.control.loop import Loop, LoopResult, StepNumber, open_steps
from aot.ir.derived import varies
from aot.ir.expr import Load, Tensor
from aot.ir.index import ONE, Index, evaluate, maximum, minimum, product
from aot.ir.node import find, substitute, walk
from aot.ir.reduce import Reduce
from aot.ir.tensor import Computed, Program, Role, inputs_of

# A reduction takes time but no memory. One that reads each element many times is faster still.
_STEPS_PER_ELEMENT, _PRODUCT_STEPS_PER_ELEMENT = 16, 256
# What Python spends on a step of a loop, and a guess at the steps of one that its data ends.
_STEP_OVERHEAD, _STEPS_TO_CONVERGE = 1024, 16


def _steps_taken(loop: Loop, loops: Mapping[StepNumber, Loop]) -> Index:
    outer = {x: _steps_taken(loops[x], loops) for x in loop.count.free if isinstance(x, StepNumber)}
    count = maximum(substitute(loop.count, outer), 0)
    return minimum(count, _STEPS_TO_CONVERGE) if loop.condition else count


class Costs:
    def __init__(self, program: Program, symbols: Mapping[Any, Index]) -> None:
        """`symbols` gives the program's sizes in terms of those that it will be asked about."""
        self.weights = sum(evaluate(product(x.shape), {}) for x in program.constants)
        # No choice of sizes makes these cheaper.
        self._of_weights: set[Tensor] = set()
        given = [x for x in program.interface.arrays if x.role is not Role.CONSTANT]
        steps = open_steps(program.outputs.values())
        loops = {x.loop.step: x.loop for x in steps if isinstance(x, LoopResult)}
        counts: Counter[Index] = Counter()
        for tensor in dict.fromkeys([*program.tensors(), *given]):
            inputs = inputs_of(tensor)
            is_derived = inputs and self._of_weights.issuperset(inputs)
            if tensor in program.constants or (is_derived and not any(map(varies, walk(tensor)))):
                self._of_weights.add(tensor)
            else:
                times = product(_steps_taken(loops[x], loops) for x in steps.get(tensor, ()))
                counts.update(count * times for count in self._counts(tensor))
            if isinstance(tensor, LoopResult):
                around = (*steps[tensor], tensor.loop.step)
                counts[product(_steps_taken(loops[x], loops) for x in around) * _STEP_OVERHEAD] += 1
        # Eager derives them anew at each call.
        self._of_each_call = sum(evaluate(product(x.shape), {}) for x in self._of_weights)
        self._terms = [(substitute(count, symbols), times) for count, times in counts.items()]
        self._evaluated = functools.cache(self._evaluate)

    def peak(self, sizes: Mapping[str, int]) -> int:
        """Counts each shape once, and no weights."""
        return self._evaluated(*sizes.items())[0]

    def total(self, sizes: Mapping[str, int]) -> int:
        """Counts every layer, and the weights."""
        return self._evaluated(*sizes.items())[1] + self._of_each_call

    def _evaluate(self, *sizes: tuple[str, int]) -> tuple[int, int]:
        values = [(evaluate(count, dict(sizes)), times) for count, times in self._terms]
        return sum(value for value, _ in values), sum(value * times for value, times in values)

    def _counts(self, tensor: Tensor) -> Iterator[Index]:
        yield product(tensor.shape)
        for fold in find(Reduce, tensor):
            own = tensor.axes if isinstance(tensor, Computed) else ()
            axes = {axis for axis in (*own, *fold.axes) if axis.extent is not ONE}
            loads = [x for x in find(Load, fold) if x.tensor not in self._of_weights]
            is_product = loads and not any(axes <= load.free for load in loads)
            steps = product(tensor.shape) * product(axis.extent for axis in fold.axes)
            yield steps // (_PRODUCT_STEPS_PER_ELEMENT if is_product else _STEPS_PER_ELEMENT)
