"""The dispatch mode that hands each ATen op to its rule, and checks the result against eager's."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from aot.dispatch_mode import DispatchMode
from aot.errors import AuthorError, Origin
from aot.ir.dtypes import DType
from aot.ir.expr import Tensor, cast
from aot.ir.index import as_index, product, row_major_strides
from aot.ir.node import postorder
from aot.ir.tensor import Buffer, Role, inputs_of
from aot.ir.weights import Weight
from aot.trace import schema
from aot.trace.counted.operations import counting_form
from aot.trace.dtypes import from_torch, to_torch
from aot.trace.mutation import overlap
from aot.trace.mutation.aliasing import COPY_IF_NEEDED
from aot.trace.mutation.writes import Writes
from aot.trace.record import autocast, unsupported
from aot.trace.record.arguments import leaves, mapped
from aot.trace.record.examples import Examples
from aot.trace.record.externs import call_extern, shape_function
from aot.trace.record.folding import Deferred, Known
from aot.trace.record.limits import float_checks, within_limits
from aot.trace.record.standin import Traced, stand_ins, views_of
from aot.trace.refusal import current_line, refuse
from aot.trace.rules.table import Rule, Step
from aot.trace.sizes.numbers import Numbers
from aot.trace.tensors.masks import Selections
from aot.trace.tensors.rounding import Roundings
from aot.trace.tensors.view import View
from aot.trace.weights import Weights

MAX_OPS = 200_000


class Tracer(DispatchMode):
    def __init__(
        self, numbers: Numbers, externs: Collection[str], weights: Weights, example_device: str
    ) -> None:
        super().__init__()
        self.numbers = numbers
        self.path = path = numbers.path
        self.roundings = Roundings()
        self.selections = Selections(path)
        self.writes = Writes(path, self.roundings)
        self.examples = Examples(example_device)
        self.externs = externs
        self.weights = weights
        self.constants: dict[Buffer, Weight] = {}
        self.origins: dict[Tensor, Origin | None] = {}
        self._inside_torch = False
        self.has_autograd = False
        # Whether the rows that a mask picks are moved together, and not left in their places.
        self.compacts = False
        self._is_autocasting = False
        # The author's line for each of autograd's nodes, by its sequence number.
        self.recorded_at: dict[int, Origin | None] = {}
        self._captured: dict[int, tuple[torch.Tensor, Traced]] = {}
        self.op_count = 0
        # A refusal to raise at the end, if torch raises nothing first.
        self.postponed: AuthorError | None = None

    def wrap(self, view: View, example: torch.Tensor) -> Traced:
        self.numbers.integers.check_shape(view.shape)
        sizes, strides = (
            [self.numbers.integer(extent) for extent in extents]
            for extents in (view.shape, row_major_strides(view.shape))
        )
        # Given the storage's size, torch does not work it out from the symbolic strides.
        size = self.numbers.integer(product(view.shape) * example.itemsize)
        make: Any = Traced._make_wrapper_subclass
        tensor = make(Traced, sizes, strides, 0, dtype=example.dtype, storage_size=size)
        assert isinstance(tensor, Traced)
        tensor.traced, tensor.example, tensor.tracer = view, example, self
        tensor.same_objects = [weakref.ref(tensor)]
        view.note_layout(example.stride())
        if view.storage.loop is None:
            view.storage.loop = self.writes.loop
        return tensor

    def stand_in(self, view: View) -> Traced:
        shape = [self.path.example(extent) for extent in view.shape]
        with _disable_current_modes():
            return self.wrap(view, self.examples.zeros(shape, to_torch(view.dtype)))

    def adopt(self, value: Any) -> Any:
        """A captured tensor becomes a constant; anything else stays as it is."""
        if isinstance(value, Traced) and value.tracer is not self:
            raise unsupported.leaked()
        if isinstance(value, Traced) or not isinstance(value, torch.Tensor):
            return value
        if id(value) not in self._captured:
            with _disable_current_modes():
                self._captured[id(value)] = value, self._constant(value)
        return self._captured[id(value)][1]

    def is_given(self, value: torch.Tensor) -> bool:
        """Whether it is an argument or a captured tensor itself, and not one made from them."""
        return not isinstance(value, Traced) or value.argument is not None

    def _constant(self, value: torch.Tensor) -> Traced:
        if value.layout is not torch.strided or value.is_meta:
            raise refuse("a captured tensor is sparse or has no data", "Capture a dense tensor.")
        if torch.nn.parameter.is_lazy(value):
            raise unsupported.assigns_data()
        data = value.detach()
        shape, name = tuple(map(as_index, data.shape)), f"constant{len(self.constants)}"
        buffer = Buffer(from_torch(data.dtype), shape, name, Role.CONSTANT, None)
        weight = self.constants[buffer] = self.weights.of(value)
        constant = self.wrap(View.of(buffer), self.examples.like(data))
        if not weight.names:
            constant.known = Known(Deferred(functools.partial(_values_of, weight, data)))
        return constant

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if op.name() in schema.VALUE_READS and not isinstance(args[0], Traced):
            self.weights.check_fixed(args[0])
            return op(*args)
        self.numbers.close_loans(op is torch.ops.aten.lift_fresh.default)
        if op is torch.ops.aten.lift_fresh.default:  # torch.tensor(...), which may be written
            lifted = self.__torch_dispatch__(torch.ops.aten.clone.default, (), args)
            self.writes.arrays.note_import(args[0], lifted.traced.storage)
            return lifted
        args, kwargs = mapped(self.adopt, (tuple(args), kwargs or {}))
        self.op_count += 1
        if self.op_count > MAX_OPS:
            raise refuse(f"the function runs more than {MAX_OPS:,} ops", "Split it into several.")
        if op is torch.ops.aten.size.default:
            return self._plain_sizes(args[0])
        if self._is_autocasting:
            return self._under_autocast(op, args, kwargs)
        if deferred := self._deferred(op, args, kwargs):
            self.writes.arrays.check_reads(x.storage for x in views_of(args, kwargs))
            if unsupported.is_folded(op) and not op.is_view:
                return mapped(self._folded, deferred.run())
        with unsupported.naming(op, lambda: self.examples.of((args, kwargs))):
            result = self._lower(op, args, kwargs)
        if deferred:
            for at, tensor in enumerate(stand_ins(result)):
                tensor.known = Known(deferred, at)
        return result

    def _under_autocast(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        examples = self.examples.of((args, kwargs))
        if autocast.may_act_inside(op) and autocast.acts_inside(op, *examples):
            with autocast.resumed():
                return self._decompose(op, args, kwargs)
        with self.autocasting(False):
            return self.__torch_dispatch__(op, (), args, kwargs)

    @contextlib.contextmanager
    def autocasting(self, is_on: bool) -> Iterator[None]:
        before, self._is_autocasting = self._is_autocasting, is_on
        try:
            yield
        finally:
            self._is_autocasting = before

    def _deferred(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Deferred | None:
        """The op on constants, if its results are the same at every call."""

        def varies(x: Any) -> bool:
            return x.known is None if isinstance(x, Traced) else self.numbers.lowered(x) is not x

        is_pure = not (op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags)
        if op.namespace != "aten" or not is_pure or any(map(varies, leaves(args, kwargs))):
            return None
        known = mapped(lambda x: x.known if isinstance(x, Traced) else x, (args, kwargs))
        return Deferred(torch.ops.aten.reshape.default if self._reshapes(op) else op, *known)

    def _folded(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        constant = self._constant(value)
        folded = self.wrap(constant.traced.copy(), value.to(constant.example.device, copy=True))
        folded.known = Known(Deferred(lambda: value))
        return folded

    def _reshapes(self, op: OpOverload) -> bool:
        """Torch's own code takes every tensor for row-major, so its views are really reshapes."""
        return op is torch.ops.aten.view.default and (self._inside_torch or self.has_autograd)

    def _lower(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        unsupported.refuse_early(op, self.externs)
        if self.has_autograd:
            self.recorded_at.setdefault(torch._C._autograd._get_sequence_nr() - 1, current_line())
        self.writes.note_reads(views_of(args, kwargs))
        if counting := counting_form(op, args, kwargs, self.compacts):
            with self, self.running_torch():
                result = counting()
        elif self._reshapes(op):
            result = self._evaluate(torch.ops.aten.reshape.default, args, kwargs)
            if self.has_autograd and result.traced.storage is not args[0].traced.storage:
                result.traced.storage.has_hidden_alias = True
                args[0].traced.storage.has_hidden_alias = True
        elif torch.Tag.inplace_view in op.tags:
            result = self._change_view(op, args, kwargs)
        elif written := schema.written_arguments(op, args, kwargs):
            result = self._mutate(op, args, kwargs, written)
        else:
            result = self._evaluate(op, args, kwargs)
        if self.selections.full_sizes:
            inputs, results = ([*map(self._lowered, leaves(x))] for x in ((args, kwargs), result))
            self.selections.check_rows(
                schema.plain_name(op), torch.Tag.pointwise in op.tags, inputs, results
            )
        self.note_origin(views_of(result))
        return result

    def _plain_sizes(self, tensor: Traced) -> list[int]:
        """Torch's C++ may want them only for an error's message, which says more than ours."""
        try:
            return [*map(self.path.pin, tensor.traced.shape)]
        except AuthorError as error:
            self.postponed = self.postponed or error
            return list(tensor.example.shape)

    def check_at_call(self, truth: torch.Tensor) -> None:
        """The call fails unless this tensor's one element is true."""
        view = self.adopt(truth.reshape(())).traced
        self.writes.note_reads([view])
        self.numbers.value_checks.append(cast(view.load(()), DType.bool))

    def note_origin(self, views: Sequence[View]) -> None:
        tensors = [x.storage.tensor for x in views if x.storage.tensor not in self.origins]
        line = current_line() if tensors else None
        for tensor in postorder(tensors, lambda t: () if t in self.origins else inputs_of(t)):
            self.origins.setdefault(tensor, line)

    def _evaluate(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        """An op that writes into nothing."""
        eager = self.examples.run(op, args, kwargs)
        for result in filter(torch.is_tensor, leaves(eager)):
            from_torch(result.dtype)  # refuses complex numbers by that name
        views: Any = NotImplemented
        if found := schema.find_rule(op):
            views = self._apply(found, op, args, kwargs, eager)
        elif schema.custom_name(op) in self.externs:
            views = self._call_extern(op, args, kwargs)
        if views is NotImplemented:
            if self.numbers.lent and isinstance(eager, torch.Tensor):
                given = schema.rule_arguments(op, args, kwargs)
                both = mapped(self._lowered, given), self.examples.of(given)
                checks = float_checks(self.path, op, *both, from_torch(eager.dtype))
                self.numbers.value_checks += checks
            views = mapped(self._lowered, self._decompose(op, args, kwargs))
        inputs = stand_ins(args, kwargs)
        if isinstance(eager, list | tuple):
            pairs = zip(views, eager, strict=True)
            return type(eager)([self._finish(op, *pair, inputs) for pair in pairs])
        return self._finish(op, views, eager, inputs)

    def _apply(
        self, rule: Rule, op: OpOverload, args: Sequence[Any], kwargs: Any, eager: Any
    ) -> Any:
        first = next((x for x in leaves(eager) if isinstance(x, torch.Tensor)), None)
        dtype = DType.bool if first is None else from_torch(first.dtype)

        def promoted() -> DType:
            return from_torch(torch.result_type(*self.examples.of(args[:2])))

        name = schema.plain_name(op)
        given = schema.rule_arguments(op, args, kwargs)
        operands, examples = mapped(self._lowered, given), self.examples.of(given)
        context = self.path, self.roundings, self.selections
        step = Step(name, *context, dtype, promoted, self.writes.assign, examples)
        operands = within_limits(self.path, op, operands, examples, dtype)
        if rule.writes and not schema.is_in_place(op):
            operands[0] = operands[0].copy()
        try:
            views = rule.lower(step, *operands)
        except AuthorError:
            raise
        except Exception as error:
            raise unsupported.refusal(op, "with these arguments") from error
        if isinstance(views, View) and not op.is_view:
            views = self.selections.unchecked_where_dropped(views)
        # Sums are left in float32, to be rounded like any other result.
        return operands[0].typed(dtype.widened) if rule.writes else views

    def _call_extern(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        with self:
            blanks = shape_function(op)(*args, **kwargs)
        arguments = [self._lowered(x) for x in schema.all_arguments(op, args, kwargs)]
        results = call_extern(op, arguments, [x.traced for x in leaves(blanks) if x is not None])
        return results if isinstance(blanks, tuple | list) or not results else results[0]

    def _finish(self, op: OpOverload, view: Any, eager: Any, inputs: Sequence[Traced]) -> Any:
        if not isinstance(eager, torch.Tensor):
            return eager if eager is None or view is None else view
        if [self.path.example(extent) for extent in view.shape] != list(eager.shape):
            raise unsupported.refusal(op, "with these arguments")
        view = self.roundings.cast(view, from_torch(eager.dtype), required=False)
        shared = {
            x.traced.storage
            for x in inputs
            if x.example.untyped_storage() is eager.untyped_storage()
        }
        if view.storage not in shared and any(x.traced.storage is view.storage for x in inputs):
            view = view.copy()
        elif shared and view.storage not in shared:
            view.storage.has_hidden_alias = shared.pop().has_hidden_alias = True
        if schema.plain_name(op) in COPY_IF_NEEDED:
            self.writes.aliasing.note(inputs[0].traced, view)
        result = self.wrap(view, eager)
        if same := [x for x in inputs if x.example is eager]:
            same[0].same_objects += result.same_objects
            result.same_objects = same[0].same_objects
        return result

    def _mutate(
        self, op: OpOverload, args: Sequence[Any], kwargs: Any, written: Sequence[Traced]
    ) -> Any:
        for target in written:
            self.writes.prepare(target.traced)
        found = schema.find_rule(op)
        twin = schema.functional_twin(op)
        if found and found.writes and schema.is_in_place(op):
            sources = views_of(args[1:], kwargs)
            is_fill = schema.fills_by_mask(op, args, kwargs)
            overlap.check_indexed_write(self.path, op, written[0].traced, sources, is_fill)
            self._apply(found, op, args, kwargs, self.examples.run(op, args, kwargs))
        elif schema.custom_name(op) in self.externs:
            raise refuse(
                f"the extern {schema.custom_name(op)} writes into an argument",
                "Have it return the new values, and copy them in with copy_.",
            )
        elif twin is None:
            return self._decompose(op, args, kwargs)
        else:
            plain = {name: x for name, x in kwargs.items() if name not in schema.out_names(op)}
            if plain.get("dtype") is None and schema.works_in_dtype_of_out(op, twin):
                plain["dtype"] = written[0].dtype
            results = leaves(self._evaluate(twin, args, plain))
            shapes = [target.example.shape for target in written]
            self.examples.run(op, args, kwargs)
            if shapes != [target.example.shape for target in written]:
                raise refuse(
                    f"{op._opname} resizes a tensor", "Use the form that returns a new one."
                )
            operands = views_of(args, plain)
            for target, result in zip(written, results, strict=True):
                overlap.check_whole_write(self.path, op, target.traced, operands, result.traced)
            overlap.check_results(self.path, op, views_of(written))
            for target, result in zip(written, results, strict=True):
                self.writes.assign(target.traced, result.traced)
        return written[0] if len(written) == 1 else tuple(written)

    def _change_view(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Traced:
        """An op such as `unsqueeze_`, which changes a tensor's shape and not its elements."""
        tensor, twin = args[0], schema.functional_twin(op)
        if twin is None or (tensor.traced.storage.home and not tensor.traced.maps):
            raise refuse(
                f"{schema.plain_name(op)} changes the layout of a tensor that it was given",
                "Use the form that returns a new view.",
            )
        changed = self._evaluate(twin, args, kwargs)
        for x in filter(torch.is_tensor, [reference() for reference in tensor.same_objects]):
            torch.Tensor.data.__set__(x, changed)  # type: ignore[attr-defined]
            x.traced, x.example, x.known = changed.traced, changed.example, None
        return tensor  # type: ignore[no-any-return]

    def _decompose(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        decomposition = schema.find_decomposition(op)
        if decomposition is None:
            raise unsupported.refusal(op)
        try:
            with self, self.running_torch():
                return decomposition(*args, **kwargs)
        except AuthorError:
            raise
        except Exception as error:
            # Eager has taken these arguments, so it is the symbolic sizes that torch cannot.
            raise unsupported.refusal(op, "with sizes that vary") from error

    @contextlib.contextmanager
    def running_torch(self) -> Iterator[None]:
        before, self._inside_torch = self._inside_torch, True
        try:
            yield
        finally:
            self._inside_torch = before

    def _lowered(self, value: Any) -> Any:
        value = self.adopt(value)
        return value.traced if isinstance(value, Traced) else self.numbers.lowered(value)


def _values_of(weight: Weight, like: torch.Tensor) -> torch.Tensor:
    """As they were when the tensor was captured, and row-major."""
    if not like.numel():
        return torch.empty(like.shape, dtype=like.dtype)
    return torch.frombuffer(weight.data, dtype=like.dtype).view(like.shape)
