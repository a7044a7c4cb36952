"""Small changes to a traced program, or to one of a kernel's CPU schedules."""

from dataclasses import dataclass, replace

from aot.cpu.schedule.variants import variants_of
from aot.ir import expr, node
from aot.ir.dtypes import DType
from aot.ir.expr import Apply, Const, Load, NonNegative, at_least, cast, const, select
from aot.ir.index import Minimum, as_index, minimum, row_major_strides
from aot.ir.kernel import Kernel
from aot.ir.layout import memory_shape, stride_symbols
from aot.ir.ops import COMPARISONS, Op
from aot.ir.reduce import Combiner, Fold
from aot.ir.tensor import Scattered

_RIVALS = {Op.LT: Op.LE, Op.LE: Op.LT, Op.EQ: Op.LE, Op.NE: Op.LT}
_NARROWER = {
    DType.int64: (DType.int32, DType.int16),
    DType.int32: (DType.int16,),
    DType.float64: (DType.float32,),
    DType.float32: (DType.float16,),
}


@dataclass(frozen=True)
class Fault:
    kind: str
    text: str
    # In this tensor, the node `old` becomes `new`.
    tensor: object
    old: object
    new: object

    def planted_in(self, traced):
        variants = tuple(replace(x, program=self._in_program(x.program)) for x in traced.variants)
        gradient = traced.gradient and self.planted_in(traced.gradient)
        return replace(traced, variants=variants, gradient=gradient)

    def _in_program(self, program):
        changed = {}

        def reloaded(x):
            if isinstance(x, Load):
                return expr.load(changed.get(x.tensor, x.tensor), x.index, x.mask)
            return x

        for tensor in program.tensors():
            new = node.replace(tensor, {self.old: self.new}) if tensor is self.tensor else tensor
            if isinstance(new, Scattered):
                new = Scattered(*(changed[x] if x is new.base else x for x in new.fields))
            changed[tensor] = node.rewrite(new, reloaded)
        return replace(program, outputs={x: changed[y] for x, y in program.outputs.items()})


def faults_of(traced):
    programs = [x.program for op in (traced, traced.gradient) if op for x in op.variants[:1]]
    tensors = dict.fromkeys(tensor for program in programs for tensor in program.tensors())
    return [
        Fault(kind, f"{text}, in tensor {at}", tensor, old, new)
        for at, tensor in enumerate(tensors)
        for old in node.walk(tensor)
        for kind, text, new in _changes(old)
        if new is not old
    ]


def _changes(old):
    match old:
        case Apply():
            yield from _changed_arithmetic(old)
        case NonNegative(_, margin):
            for step in (-1, 1):
                yield "bound", f"a mask's edge moves by {step}", at_least(margin, step)
        case Minimum(left, right):
            yield "bound", "an index is clamped 1 early", minimum(left - 1, right)
            yield "bound", "an index is clamped 1 early", minimum(left, right - 1)
        case Fold(axes, operands, combiner):
            inside = at_least(axes[-1].extent - 2, axes[-1])
            short = (select(inside, x, y) for x, y in zip(operands, combiner.identity, strict=True))
            yield "bound", "a loop ends 1 early", type(old)(axes, tuple(short), combiner)
            for kind, text, other in _changed_combiner(combiner):
                yield kind, text, type(old)(axes, operands, other)


def _changed_arithmetic(old):
    operands = old.operands
    if old.op in COMPARISONS and operands[0].dtype is not DType.bool:
        rival = _RIVALS[old.op]
        yield "comparison", f"{old.op} becomes {rival}", expr.apply(rival, *operands)
    for at, operand in enumerate(operands):
        if not isinstance(operand, Const) or operand.dtype is DType.bool:
            continue
        value = operand.value
        others = (value * 1.05 if value else 0.01, 0) if operand.dtype.is_float else (value + 1,)
        for other in (const(x, operand.dtype) for x in others):
            changed = expr.apply(old.op, *operands[:at], other, *operands[at + 1 :])
            if other is not operand and (other.value or old.op not in (Op.MUL, Op.DIV)):
                yield "constant", f"{value} becomes {other.value} in {old.op}", changed
        if old.op in (Op.MIN, Op.MAX):
            yield "bound", f"no clamp at {value}", operands[1 - at]
    for narrow in _NARROWER.get(old.dtype, ()) if old.op is not Op.SELECT else ():
        yield "width", f"{old.op} gives {narrow}", cast(cast(old, narrow), old.dtype)


def _changed_combiner(combiner):
    identity, left, right, results = combiner.fields
    for at, start in enumerate(identity):
        is_extreme = abs(start.value) > 1e9
        for value in (0, 1000 if start.value > 0 else -1000) if is_extreme else (not start.value,):
            others = (*identity[:at], const(value, start.dtype), *identity[at + 1 :])
            text = f"a reduction starts at {value}, not {start.value}"
            yield "identity", text, Combiner(others, left, right, results)
    for old in node.find(Apply, *results):
        for kind, text, new in _changed_arithmetic(old):
            changed = tuple(node.replace(result, {old: new}) for result in results)
            yield kind, f"{text} in a combiner", Combiner(identity, left, right, changed)


@dataclass(frozen=True)
class ScheduleFault:
    """Each changes the result of some call by construction: the schedule's condition can hold."""

    kind: str
    schedule: str
    # The stride that the schedule takes to be a contiguous array's. With none, it adds 1.
    stride: object = None

    @property
    def text(self):
        return f"`{self.schedule}` " + (f"ignores {self.stride.name}" if self.stride else "adds 1")

    def variants_of(self, kernel, plan, target):
        return [
            replace(x, schedules=self._changed(x.schedules, plan)) if x.name == self.schedule else x
            for x in variants_of(kernel, plan, target)
        ]

    def _changed(self, schedules, plan):
        if self.stride:
            dense = {self.stride: _contiguous_strides(plan)[self.stride]}
            return tuple(replace(x, kernel=node.substitute(x.kernel, dense)) for x in schedules)
        *first, last = schedules
        stores = (type(x)(*x.fields[:3], x.value + 1, *x.fields[4:]) for x in last.kernel.stores)
        return (*first, replace(last, kernel=Kernel(last.kernel.outer, tuple(stores))))


def schedule_faults_of(plan, target):
    (kernel,) = plan.steps
    for variant in variants_of(kernel, plan, target):
        yield ScheduleFault("constant", variant.name)
        used = {symbol for each in variant.schedules for symbol in each.kernel.free}
        for stride in _contiguous_strides(plan):
            if stride in used:
                yield ScheduleFault("stride", variant.name, stride)


def _contiguous_strides(plan):
    return {
        symbol: as_index(stride)
        for array in plan.interface.arrays
        for symbol, stride in zip(
            stride_symbols(array), row_major_strides(memory_shape(array)), strict=True
        )
    }
