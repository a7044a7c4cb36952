"""Runs a function on stand-in tensors, and lowers each ATen op that it calls.

Each op is also run eagerly on example tensors. That gives eager's own errors, dtypes and aliasing,
and a check of every rule's shapes.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from aot.errors import AuthorError, Origin
from aot.ir.dtypes import DType
from aot.ir.expr import Tensor, cast
from aot.ir.index import as_index, row_major_strides
from aot.ir.node import postorder
from aot.ir.tensor import Buffer, Role, inputs_of
from aot.ir.weights import Weight
from aot.trace import schema
from aot.trace.capture import autocast, unsupported
from aot.trace.capture.externs import call_extern, shape_function
from aot.trace.capture.limits import float_checks, within_limits
from aot.trace.dtypes import from_torch, to_torch
from aot.trace.mutation import overlap
from aot.trace.mutation.aliasing import COPY_IF_NEEDED, Aliasing
from aot.trace.mutation.shared_arrays import SharedArrays
from aot.trace.refusal import EagerError, current_line, refuse, watched
from aot.trace.rules.build import broadcast
from aot.trace.rules.table import Rule, Step
from aot.trace.sizes.numbers import SYMBOLIC, Numbers
from aot.trace.tensors.masks import Selections
from aot.trace.tensors.rounding import Roundings
from aot.trace.tensors.view import View
from aot.trace.weights import Weights

MAX_OPS = 200_000
_MOST_KNOWN_ELEMENTS = 1 << 22


class Traced(torch.Tensor):
    """A tensor with no data: a view in the IR, and an example of the same shape and dtype."""

    traced: View
    example: torch.Tensor
    tracer: Tracer
    # The stand-ins that are one Python object in eager, as `x` and `x.float()` may be.
    same_objects: list[weakref.ref[Traced]]
    # Its name, if it is an argument.
    argument: str | None = None
    # If it comes from constants alone: its values, and the storage's contents at that time.
    known: tuple[torch.Tensor, Tensor] | None = None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        if op is torch.ops.aten._has_compatible_shallow_copy_type.default:  # setting `.data`
            return True
        raise unsupported.leaked()

    @property
    def known_value(self) -> torch.Tensor | None:
        return self.known[0] if self.known and self.known[1] is self.traced.storage.tensor else None

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, _: torch.Tensor) -> None:
        raise unsupported.assigns_data()

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"<traced {self.traced.dtype} tensor of shape {list(self.shape)}>"


def _views_among(*values: Any) -> list[View]:
    return [x.traced for x in values if isinstance(x, Traced)]


class Tracer(TorchDispatchMode):
    def __init__(
        self, numbers: Numbers, externs: Collection[str], weights: Weights, example_device: str
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.numbers = numbers
        self.path = path = numbers.path
        self.roundings = Roundings()
        self.selections = Selections(path)
        self.aliasing = Aliasing(path)
        self.arrays = SharedArrays()
        self.externs = externs
        self.example_device = example_device
        self.weights = weights
        self.constants: dict[Buffer, Weight] = {}
        self.origins: dict[Tensor, Origin | None] = {}
        # The arguments that the op may write into.
        self.writable: set[Buffer] = set()
        # Those that it may write into a copy of, which is made only if it does.
        self.expendable: set[Buffer] = set()
        # Those written so far, and for `Program`, the others that are read afterwards.
        self.written: dict[Buffer, None] = {}
        self.reads_after_writes: set[tuple[Buffer, Buffer]] = set()
        # Torch's own code takes every tensor for row-major, so its views are really reshapes.
        self._inside_torch = False
        self.has_autograd = False
        self._is_autocasting = False
        # The author's line for each of autograd's nodes, by its sequence number.
        self.recorded_at: dict[int, Origin | None] = {}
        self._captured: dict[int, tuple[torch.Tensor, Traced]] = {}
        self.op_count = 0
        # A refusal to raise at the end, if torch raises nothing first.
        self.postponed: AuthorError | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which saves importing it

    def wrap(self, view: View, example: torch.Tensor) -> Traced:
        self.numbers.integers.check_shape(view.shape)
        sizes, strides = (
            [self.numbers.integer(extent) for extent in extents]
            for extents in (view.shape, row_major_strides(view.shape))
        )
        tensor = Traced._make_wrapper_subclass(Traced, sizes, strides, 0, dtype=example.dtype)
        assert isinstance(tensor, Traced)
        tensor.traced, tensor.example, tensor.tracer = view, example, self
        tensor.same_objects = [weakref.ref(tensor)]
        view.note_layout(example.stride())
        return tensor

    def stand_in(self, view: View) -> Traced:
        shape = [self.path.example(extent) for extent in view.shape]
        with _disable_current_modes():
            example = torch.zeros(shape, dtype=to_torch(view.dtype), device=self.example_device)
            return self.wrap(view, example)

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
        data = value.detach().cpu().resolve_neg().clone(memory_format=torch.contiguous_format)
        shape, name = tuple(map(as_index, data.shape)), f"constant{len(self.constants)}"
        buffer = Buffer(from_torch(data.dtype), shape, name, Role.CONSTANT, None)
        self.constants[buffer] = self.weights.of(value)
        constant = self.wrap(View.of(buffer), data.to(self.example_device, copy=True))
        constant.known = None if self.constants[buffer].names else (data, buffer)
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
            self.arrays.note_import(args[0], lifted.traced.storage)
            return lifted
        args, kwargs = tree_map(self.adopt, (tuple(args), kwargs or {}))
        self.op_count += 1
        if self.op_count > MAX_OPS:
            raise refuse(f"the function runs more than {MAX_OPS:,} ops", "Split it into several.")
        if op is torch.ops.aten.size.default:
            return self._plain_sizes(args[0])
        if self._is_autocasting:
            return self._under_autocast(op, args, kwargs)
        known = self._known_arguments(op, args, kwargs)
        if known:
            self.arrays.check_reads(x.storage for x in _views_among(*tree_leaves((args, kwargs))))
        if known and unsupported.is_uncompilable(op) and not op.is_view:
            return tree_map(self._folded, op(*known[0], **known[1]))
        with unsupported.naming(op, lambda: tree_map(self._example, (args, kwargs))):
            result = self._lower(op, args, kwargs)
        if known:
            self._note_known(result, op, *known)
        return result

    def _under_autocast(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        examples = tree_map(self._example, (args, kwargs))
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

    def _known_arguments(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        """Their values, if the op's results are the same at every call. Otherwise None."""

        def varies(x: Any) -> bool:
            if isinstance(x, Traced):
                return x.known_value is None
            return self.numbers.lowered(x) is not x

        is_pure = not (op._schema.is_mutable or torch.Tag.nondeterministic_seeded in op.tags)
        if op.namespace != "aten" or not is_pure or any(map(varies, tree_leaves((args, kwargs)))):
            return None
        return tree_map(lambda x: x.known_value if isinstance(x, Traced) else x, (args, kwargs))

    def _folded(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        constant = self._constant(value)
        folded = self.wrap(constant.traced.copy(), value.to(self.example_device, copy=True))
        folded.known = value, folded.traced.storage.tensor
        return folded

    def _note_known(self, result: Any, op: OpOverload, args: Sequence[Any], kwargs: Any) -> None:
        tensors = [x for x in tree_leaves(result) if isinstance(x, Traced)]
        if sum(x.example.numel() for x in tensors) <= _MOST_KNOWN_ELEMENTS:
            values = filter(torch.is_tensor, tree_leaves(op(*args, **kwargs)))
            for tensor, value in zip(tensors, values, strict=True):
                tensor.known = value, tensor.traced.storage.tensor

    def _lower(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        unsupported.refuse_early(op, self.externs)
        if self.has_autograd:
            self.recorded_at.setdefault(torch._C._autograd._get_sequence_nr() - 1, current_line())
        self.note_reads(_views_among(*tree_leaves((args, kwargs))))
        if op is torch.ops.aten.view.default and (self._inside_torch or self.has_autograd):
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
            inputs, results = (
                [*map(self._lowered, tree_leaves(x))] for x in ((args, kwargs), result)
            )
            self.selections.check_rows(
                schema.plain_name(op), torch.Tag.pointwise in op.tags, inputs, results
            )
        self.note_origin(_views_among(*tree_leaves(result)))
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
        self.note_reads([view])
        self.numbers.value_checks.append(cast(view.load(()), DType.bool))

    def note_reads(self, views: Collection[View]) -> None:
        self.arrays.check_reads(view.storage for view in views)
        self.aliasing.note_reads(view.storage for view in views)
        for home in (view.storage.home for view in views) if self.written else ():
            if home is not None and home.role is Role.ARGUMENT:
                self.reads_after_writes |= {(x, home) for x in self.written if x is not home}

    def note_origin(self, views: Sequence[View]) -> None:
        tensors = [view.storage.tensor for view in views]
        line = current_line()
        for tensor in postorder(tensors, lambda t: () if t in self.origins else inputs_of(t)):
            self.origins.setdefault(tensor, line)

    def _evaluate(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        """An op that writes into nothing."""
        eager = self._run_eagerly(op, args, kwargs)
        for result in filter(torch.is_tensor, tree_leaves(eager)):
            from_torch(result.dtype)  # refuses complex numbers by that name
        views: Any = NotImplemented
        if found := schema.find_rule(op):
            views = self._apply(found, op, args, kwargs, eager)
        elif schema.custom_name(op) in self.externs:
            views = self._call_extern(op, args, kwargs)
        if views is NotImplemented:
            if self.numbers.lent and isinstance(eager, torch.Tensor):
                given = schema.rule_arguments(op, args, kwargs)
                both = tree_map(self._lowered, given), tree_map(self._example, given)
                checks = float_checks(self.path, op, *both, from_torch(eager.dtype))
                self.numbers.value_checks += checks
            views = tree_map(self._lowered, self._decompose(op, args, kwargs))
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Traced)]
        if isinstance(eager, list | tuple):
            pairs = zip(views, eager, strict=True)
            return type(eager)([self._finish(op, *pair, inputs) for pair in pairs])
        return self._finish(op, views, eager, inputs)

    def _apply(
        self, rule: Rule, op: OpOverload, args: Sequence[Any], kwargs: Any, eager: Any
    ) -> Any:
        first = next((x for x in tree_leaves(eager) if isinstance(x, torch.Tensor)), None)
        dtype = DType.bool if first is None else from_torch(first.dtype)

        def promoted() -> DType:
            return from_torch(torch.result_type(*map(self._example, args[:2])))

        name = schema.plain_name(op)
        given = schema.rule_arguments(op, args, kwargs)
        operands, examples = tree_map(self._lowered, given), tree_map(self._example, given)
        context = self.path, self.roundings, self.selections
        step = Step(name, *context, dtype, promoted, self.assign, examples)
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
        results = call_extern(
            op, arguments, [x.traced for x in tree_leaves(blanks) if x is not None]
        )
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
            self.aliasing.note(inputs[0].traced, view)
        result = self.wrap(view, eager)
        if same := [x for x in inputs if x.example is eager]:
            same[0].same_objects += result.same_objects
            result.same_objects = same[0].same_objects
        return result

    def _mutate(
        self, op: OpOverload, args: Sequence[Any], kwargs: Any, written: Sequence[Traced]
    ) -> Any:
        for target in written:
            self.prepare_write(target.traced)
        found = schema.find_rule(op)
        twin = schema.functional_twin(op)
        if found and found.writes and schema.is_in_place(op):
            sources = _views_among(*tree_leaves((args[1:], kwargs)))
            is_fill = schema.fills_by_mask(op, args, kwargs)
            overlap.check_indexed_write(self.path, op, written[0].traced, sources, is_fill)
            self._apply(found, op, args, kwargs, self._run_eagerly(op, args, kwargs))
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
            results = tree_leaves(self._evaluate(twin, args, plain))
            shapes = [target.example.shape for target in written]
            self._run_eagerly(op, args, kwargs)
            if shapes != [target.example.shape for target in written]:
                raise refuse(
                    f"{op._opname} resizes a tensor", "Use the form that returns a new one."
                )
            operands = _views_among(*tree_leaves((args, plain)))
            for target, result in zip(written, results, strict=True):
                overlap.check_whole_write(self.path, op, target.traced, operands, result.traced)
            overlap.check_results(self.path, op, _views_among(*written))
            for target, result in zip(written, results, strict=True):
                self.assign(target.traced, result.traced)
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

    def assign(self, target: View, source: View) -> None:
        self.prepare_write(target)
        source = self.roundings.cast(source, target.dtype, required=False)
        target.assign(broadcast(self.path, source, target.shape))

    def prepare_write(self, view: View) -> None:
        if view.storage.home in self.expendable:
            view.storage.home = None
        home = view.storage.home
        if view.storage.has_hidden_alias:
            raise refuse(
                "this writes into a tensor that is shared by a view of another dtype or layout",
                "Take the view of a clone, or compute a new tensor.",
            )
        if home is not None and home.role is Role.CONSTANT:
            raise refuse(
                "this writes into a captured tensor",
                "Pass it as an argument marked `!`, write into a clone, or call .eval().",
            )
        if home is not None and home.role is Role.TEMPORARY:
            raise refuse("`combine` writes into one of its arguments", "Compute a new tensor.")
        if home is not None and home not in self.writable:
            way_out = "Put `!` after its type in `args`, or write into a clone."
            if self.aliasing.was_left_uncopied(view.storage):
                way_out += " Where a size is 1, say, contiguous() and reshape do not copy."
            raise refuse(f"this writes into the argument {home.name}", way_out)
        self.arrays.check_write(view.storage)
        self.aliasing.note_write(view.storage)
        if home is not None:
            self.written[home] = None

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

    def _run_eagerly(self, op: OpOverload, args: Sequence[Any], kwargs: Any) -> Any:
        examples = tree_map(self._example, (args, kwargs))
        errors = []
        # The examples' values mean nothing, but an index or a divisor must still be valid.
        for filler in (None, 0, 1):
            for x in tree_leaves((args, kwargs)):
                if filler is not None and isinstance(x, Traced):
                    x.example.fill_(filler)
            for mask in schema.index_masks(op, args):
                mask.example.fill_(1)  # so that every row is picked
            try:
                return op(*examples[0], **examples[1])
            except Exception as error:
                errors.append(error)
        message = str(errors[-1]).partition("\n")[0]
        raise watched(EagerError(f"{schema.plain_name(op)} fails: {message}", "", current_line()))

    def _example(self, value: Any) -> Any:
        if isinstance(value, SYMBOLIC):
            return value.node.hint
        if isinstance(value, torch.device) and value.type == "cpu":
            return torch.device(self.example_device)
        return value.example if isinstance(value, Traced) else value

    def _lowered(self, value: Any) -> Any:
        value = self.adopt(value)
        return value.traced if isinstance(value, Traced) else self.numbers.lowered(value)
